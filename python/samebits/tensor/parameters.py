"""Reads scales and zero points in any of the forms that callers have them in."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_array, as_optional_int, as_text
from samebits._base.errors import InvalidTypeError


def _as_parameter(value: Any, name: str) -> Array:
    if type(value) in (int, float) and abs(value) < 2**63:
        return np.array(value)
    if isinstance(value, list | tuple) and value and hasattr(value[0], "__dlpack__"):
        value = [as_array(item, name) for item in value]
    array = as_array(value, name)
    if array.dtype.kind == "b":
        raise InvalidTypeError(f"{name} is bool; it must hold numbers")
    return array


def as_layout(dtype: Any, axis: Any, tile_size: Any) -> tuple[str, int | None, int | None]:
    """The arguments that say what the codes are, and which of them share a scale."""
    name = as_text(dtype, "dtype")
    return name, as_optional_int(axis, "axis"), as_optional_int(tile_size, "tile_size")


def make_quantization(
    dtype: str,
    shape: Sequence[int],
    scale: Any,
    zero_point: Any,
    axis: int | None = None,
    tile_size: int | None = None,
    prefix: str = "",
) -> _core.Quantization:
    """Errors put `prefix` before the names "scale" and "zero_point"."""
    dtype, axis, tile_size = as_layout(dtype, axis, tile_size)
    scale = _as_parameter(scale, f"{prefix}scale")
    zero_point = _as_parameter(zero_point, f"{prefix}zero_point")
    return _core.Quantization(dtype, shape, axis, tile_size, scale, zero_point, prefix)
