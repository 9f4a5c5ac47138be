"""The quantized tensor."""

from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_int
from samebits._base.errors import InvalidTypeError
from samebits.tensor import indexing, torch_tensors
from samebits.tensor.leaves import Leaves

# repr() shows only the least and the greatest of more parameters than this.
_SHOWN_PARAMETERS = 6


def _sizes(arguments: tuple[Any, ...], name: str) -> list[int]:
    """Takes f(2, 3) and f((2, 3)) alike."""
    is_packed = len(arguments) == 1 and isinstance(arguments[0], tuple | list)
    return [as_int(item, name) for item in (arguments[0] if is_packed else arguments)]


def _shown(parameters: Array) -> str:
    if parameters.size > 0 and parameters.min() == parameters.max():
        return f"{parameters.flat[0]:.6g}"
    if parameters.size > _SHOWN_PARAMETERS:
        return f"<{parameters.size} from {parameters.min():.6g} to {parameters.max():.6g}>"
    return f"[{', '.join(f'{value:.6g}' for value in parameters.flat)}]"


class QTensor:
    """Codes with their parameters. It never changes.

    For integers, x = (code - zero_point) * scale. Other formats give x = the code's value * scale.
    Make one with quantize, quantize_per_tensor, quantize_per_channel or as_quantized_tensor.
    Indexing, reshape and transpose work wherever the parameters can follow the codes.

    Once samebits.torch or samebits.jax is imported, it is a pytree of its codes, its scales and its
    zero points. Inside a transformed function, those and dequantize() are the framework's arrays.
    """

    # One that a framework has put together from a pytree's leaves has those instead of a core.
    __slots__ = ("_held",)

    def __init__(self, core: Any) -> None:
        if not isinstance(core, _core.QTensor):
            raise InvalidTypeError("a QTensor is made by samebits.quantize, not directly")
        self._held: _core.QTensor | Leaves = core

    @property
    def _core(self) -> _core.QTensor:
        held = self._held
        return held.to_core() if isinstance(held, Leaves) else held

    def _leaves(self) -> Leaves:
        held = self._held
        return held if isinstance(held, Leaves) else Leaves.of_core(held)

    @classmethod
    def _of_leaves(cls, leaves: Leaves) -> "QTensor":
        tensor = cls.__new__(cls)
        tensor._held = leaves
        return tensor

    @property
    def dtype(self) -> str:
        return self._held.dtype

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self._held.shape)

    @property
    def axis(self) -> int | None:
        """The axis whose indices have parameters of their own, if there is one."""
        return self._held.axis

    @property
    def tile_size(self) -> int | None:
        """The length of the tiles that split the last axis, if it is split."""
        return self._held.tile_size

    @property
    def scale(self) -> Array:
        """float32, of shape (), [channels] or [channels, tiles]."""
        return self._held.scale()

    @property
    def zero_point(self) -> Array:
        """int32, or float32 if it was given as floats; of the scale's shape."""
        return self._held.zero_point()

    def int_repr(self) -> Array:
        """The codes, one to an element. Codes of fewer than 8 bits come as int8 or uint8."""
        return self._held.int_repr()

    def dequantize(self) -> Array:
        return self._held.dequantize()

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def nbytes(self) -> int:
        """The bytes that the packed codes take, without the parameters."""
        return self._core.code_bytes

    def reshape(self, *shape: Any) -> "QTensor":
        return QTensor(self._core.reshape(_sizes(shape, "a size")))

    def transpose(self, *axes: Any) -> "QTensor":
        """As in NumPy: `axes` lists every axis in its new order, and by default reverses them."""
        return QTensor(self._core.transpose(_sizes(axes, "an axis") or range(self.ndim)[::-1]))

    @property
    def T(self) -> "QTensor":
        return self.transpose()

    @staticmethod
    def from_torch(tensor: Any) -> "QTensor":
        """From one of PyTorch's quantized tensors. Its scales are rounded to float32."""
        return QTensor(torch_tensors.from_torch(tensor))

    def to_torch(self) -> Any:
        return torch_tensors.to_torch(self._core)

    def __getitem__(self, key: Any) -> "QTensor":
        return QTensor(indexing.index(self._core, key))

    def __len__(self) -> int:
        if not self.shape:
            raise InvalidTypeError("a QTensor without axes has no length")
        return self.shape[0]

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        raise InvalidTypeError("a QTensor is not an array; call dequantize() or int_repr()")

    def __getstate__(self) -> bytes:
        return _core.item_to_bytes(self._core)

    def __setstate__(self, state: bytes) -> None:
        self._held = _core.item_from_bytes(state)

    def __repr__(self) -> str:
        if isinstance(self._held, Leaves):
            return f"QTensor({self._held})"
        values = np.array2string(
            self.dequantize(), precision=4, separator=", ", prefix="QTensor(", threshold=100
        )
        layout = {name: getattr(self, name) for name in ("shape", "dtype", "axis", "tile_size")}
        shown = ", ".join(f"{key}={value!r}" for key, value in layout.items() if value is not None)
        parameters = f"scale={_shown(self.scale)}, zero_point={_shown(self.zero_point)}"
        return f"QTensor({values},\n        {shown}, {parameters})"
