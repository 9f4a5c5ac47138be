"""The quantized products on PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.torch._library import differentiable_product
from samebits.training import operators
from samebits.training.product import rule_text


class Call(operators.Call[Tensor]):
    def __init__(self, lhs: Any, rhs: Any, rule: Any, key: Any, act_range: Any) -> None:
        for name, x in (("lhs", lhs), ("rhs", rhs)):
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                held = x.dtype if isinstance(x, Tensor) else type(x).__name__
                raise InvalidTypeError(f"{name} is {held}; it must be a tensor of floats")
        device = lhs.device
        if rhs.device != device:
            raise InvalidValueError(f"lhs is on {device}, and rhs on {rhs.device}")
        super().__init__(lhs, rhs, rule, key, act_range)
        self._dtype = torch.promote_types(lhs.dtype, rhs.dtype)
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            self._dtype = torch.get_autocast_dtype(device.type)
        self._key = self._range = None
        if self.rule.bwd_stochastic_rounding:
            words = operators.key_words(key) if isinstance(key, int) else key
            self._key = self.integers(words, "key").to(torch.int32).flatten()
        if act_range is not None:
            self._range = torch.as_tensor(act_range, dtype=torch.float32, device=device).detach()
            operators.check_range_shape(self._range)

    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        ends = self.range_for(lhs, rhs, geometry)
        arrays = (lhs.float(), rhs.float(), sizes, ends, self._key)
        return differentiable_product(*arrays, rule_text(self.rule), geometry)

    def range_for(self, lhs: Tensor, rhs: Tensor, geometry: tuple[int, ...]) -> Tensor | None:
        return self._range

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        return x if list(order) == list(range(x.ndim)) else x.permute(order)

    def integers(self, value: Any, name: str) -> Tensor:
        if isinstance(value, (list, tuple)) and len(value) == 0:
            return torch.zeros(0, dtype=torch.int64, device=self.lhs.device)
        try:
            tensor = torch.as_tensor(value, device=self.lhs.device)
        except (TypeError, ValueError, RuntimeError):
            raise InvalidTypeError(f"{name} is {value!r}; it must hold integers") from None
        if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
            raise InvalidTypeError(f"{name} is {tensor.dtype}; it must hold integers")
        return tensor.to(torch.int64)

    def result(self, output: Any, is_conv: bool = False) -> Tensor:
        """As in PyTorch's convolutions, channels-last images give channels-last outputs."""
        lhs, last, cast = self.lhs, torch.channels_last, output.to(self._dtype)
        is_last = (
            lhs.ndim == 4 and not lhs.is_contiguous() and lhs.is_contiguous(memory_format=last)
        )
        return cast.contiguous(memory_format=last) if is_conv and is_last else cast.contiguous()


dot_general_qt = Call.dot_general_qt
einsum_qt = Call.einsum_qt
conv_general_qt = Call.conv_general_qt
ragged_dot_qt = Call.ragged_dot_qt
