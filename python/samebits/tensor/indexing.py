"""Indexes a quantized tensor as NumPy would, wherever the scales can follow the codes."""

from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_array
from samebits._base.errors import InvalidIndexError, InvalidTypeError, InvalidValueError


def _spelled_out(key: Any, rank: int) -> list[Any]:
    """The key with an item for every axis, and None for each new one."""
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [place for place, item in enumerate(items) if item is Ellipsis]
    named = sum(item is not None for item in items) - len(ellipses)
    if named > rank or len(ellipses) > 1:
        raise InvalidIndexError(f"the index {key!r} does not fit a tensor of {rank} axes")
    place = ellipses[0] if ellipses else len(items)
    return [*items[:place], *[slice(None)] * (rank - named), *items[place + 1 :]]


def _positions(item: Any, axis: int, size: int) -> Array:
    if isinstance(item, slice):
        try:
            return np.arange(*item.indices(size))
        except (TypeError, ValueError) as error:
            raise InvalidValueError(f"the index {item!r} is not valid: {error}") from None
    positions = as_array(item, "an index")
    if positions.dtype.kind == "b" and positions.shape == (size,):
        return np.flatnonzero(positions)
    if positions.ndim > 1 or (positions.dtype.kind not in "iu" and positions.size):
        raise InvalidTypeError(
            f"the index {item!r} must be an integer, a slice, a list of integers or a "
            f"mask of {size}"
        )
    if (outside := positions[(positions < -size) | (positions >= size)]).size:
        raise InvalidIndexError(
            f"index {outside[0]} is out of range for axis {axis}, whose size is {size}"
        )
    return positions.astype(np.int64)


def index(q: _core.QTensor, key: Any) -> _core.QTensor:
    items = _spelled_out(key, len(q.shape))
    picks = [item for item in items if item is not None and not isinstance(item, slice)]
    if len(picks) > 1 and any(np.ndim(item) for item in picks):
        raise InvalidIndexError("a list or mask goes with slices only; index one axis at a time")
    shape = []
    axis = 0
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = q.shape[axis]
        if isinstance(item, slice) and item == slice(None):
            shape.append(size)
        else:
            positions = _positions(item, axis, size)
            q = q.take(axis, positions.reshape(-1))
            shape.extend(positions.shape)
        axis += 1
    return q.reshape(shape)
