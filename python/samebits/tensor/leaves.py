"""A QTensor taken apart into a pytree's leaves, which may be traced arrays of PyTorch or JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits import _core
from samebits._base.arrays import as_array

LEAF_NAMES = ("codes", "scale", "zero_point")


class Layout(NamedTuple):
    dtype: str
    axis: int | None
    tile_size: int | None
    tensor_scale: float


@dataclass(frozen=True, eq=False)
class Leaves:
    """It has the members of the core's QTensor that need no look at an element."""

    # As LEAF_NAMES lists them. The codes are one to an element.
    arrays: tuple[Any, ...]
    layout: Layout
    # The framework's way to the values.
    compute: Callable[["Leaves"], Any] | None = None

    @classmethod
    def of_core(cls, q: _core.QTensor) -> "Leaves":
        layout = Layout(q.dtype, q.axis, q.tile_size, q.tensor_scale)
        return cls((q.int_repr(), q.scale(), q.zero_point()), layout)

    def to_core(self) -> _core.QTensor:
        arrays = (as_array(x, "a QTensor that is being traced") for x in self.arrays)
        return _core.from_parts(*self.layout, *arrays)

    dtype = property(lambda self: self.layout.dtype)
    axis = property(lambda self: self.layout.axis)
    tile_size = property(lambda self: self.layout.tile_size)
    shape = property(lambda self: self.arrays[0].shape)

    def int_repr(self) -> Any:
        return self.arrays[0]

    def scale(self) -> Any:
        return self.arrays[1]

    def zero_point(self) -> Any:
        return self.arrays[2]

    def dequantize(self) -> Any:
        return self.compute(self) if self.compute else self.to_core().dequantize()

    def __repr__(self) -> str:
        return ", ".join([*map(repr, self.arrays), f"dtype={self.dtype!r}"])
