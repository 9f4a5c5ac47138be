"""Runs an engine's method on tensors: by the core on the CPU, else by PyTorch's own operations."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.dlpack import to_dlpack

from samebits import _core
from samebits.training.core import CoreEngine
from samebits.training.device import DeviceEngine
from samebits.training.operators import check_group_sizes
from samebits.training.product import Saved

# torch._int_mm wants more rows than this on CUDA, and its other sizes in multiples of 8.
_FEWEST_ROWS, _MULTIPLE = 16, 8
# float32 holds any sum of this many products of int8 codes.
_EXACT_DEPTH = 1024

_core.borrow_threads_of(torch._C.__file__)


class TorchArrays:
    np = torch

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(torch, dtype))

    def bitcast(self, x: Any, dtype: str) -> Any:
        return x.view(getattr(torch, dtype))

    def widen(self, x: Any) -> Any:
        return x.double() if self._device.type in ("cpu", "cuda") else x

    def arange(self, count: int) -> Any:
        return torch.arange(count, dtype=torch.int32, device=self._device)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        return torch.zeros(shape, dtype=getattr(torch, dtype), device=self._device)

    def floats(self, values: Any) -> Any:
        return torch.tensor(values, dtype=torch.float32, device=self._device)

    def divide(self, a: Any, b: Any) -> Any:
        a, b = (x if torch.is_tensor(x) else self.zeros((), "float32") + x for x in (a, b))
        return a / b

    def int8_product(self, a: Any, b: Any) -> Any:
        _, columns, depth = b.shape
        if self._device.type not in ("cpu", "cuda") or a.shape[1] <= _FEWEST_ROWS:
            chunks = zip(a.split(_EXACT_DEPTH, 2), b.split(_EXACT_DEPTH, 2), strict=True)
            return sum(self.float_product(x.float(), y.float()).int() for x, y in chunks)
        a = pad(a, (0, -depth % _MULTIPLE)).contiguous()
        b = pad(b, (0, -depth % _MULTIPLE, 0, -columns % _MULTIPLE)).contiguous()
        return torch.stack([torch._int_mm(x, y.T)[:, :columns] for x, y in zip(a, b, strict=True)])

    def float_product(self, a: Any, b: Any) -> Any:
        with torch.autocast(self._device.type, enabled=False):
            return a @ b.mT

    def longest_group(self, sizes: Any, rows: int) -> int:
        listed = sizes.tolist()
        check_group_sizes(listed, rows)
        return int(max(listed))


def uses_core(device: torch.device) -> bool:
    return bool(device.type == "cpu")


def _mapped(value: Any, convert: Callable[[Any], Any]) -> Any:
    """Converts an array, or those in a Saved or a tuple."""
    if isinstance(value, tuple):
        parts = [part if part is None else _mapped(part, convert) for part in value]
        return Saved(*parts) if isinstance(value, Saved) else parts
    return convert(value) if isinstance(value, (torch.Tensor, np.ndarray)) else value


def _dense(x: Any) -> Any:
    """x with the row-major strides that torch.compile expects, even along axes of size 1."""
    return x.ravel().reshape(x.shape)


def as_numpy(x: torch.Tensor) -> Any:
    """Tensor.numpy would forbid resizing x's storage for good, which is how FSDP frees a weight."""
    return np.from_dlpack(x.detach().cpu().resolve_neg().contiguous())


def for_core(x: Tensor | None) -> Any:
    """A CPU tensor as one argument of one call of the core, in far less time than as_numpy."""
    return None if x is None else to_dlpack(x.detach().resolve_neg())


def run(device: torch.device, method: str, *arguments: Any, needs_device: bool = False) -> Any:
    if needs_device or not uses_core(device):
        return _mapped(getattr(DeviceEngine(TorchArrays(device)), method)(*arguments), _dense)
    arrays = _mapped(arguments, as_numpy)
    return _mapped(getattr(CoreEngine(), method)(*arrays), lambda x: torch.from_numpy(_dense(x)))
