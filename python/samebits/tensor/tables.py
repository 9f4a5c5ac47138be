"""Embedding tables packed row by row, in PyTorch's format."""

import mmap
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_array, as_flag, as_floats, as_int, as_integers, as_text
from samebits._base.errors import InvalidValueError

# A table is packed in pieces of this many elements, so it may be larger than memory.
_PIECE_ELEMENTS = 1 << 22


def _shared_mapping(array: Any) -> mmap.mmap | None:
    """The file mapping behind an array, unless it is copy-on-write and may hold changes."""
    while isinstance(array, np.ndarray):
        if isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap):
            return None if array.mode == "c" else array.base
        array = array.base
    return None


def pack_rowwise(table: Any, bits: int, method: str = "minmax") -> Array:
    """Packs floats [rows, columns] at 8, 4 or 2 bits into uint8 [rows, bytes].

    "minmax" and "greedy" give PyTorch's bytes; "best" keeps the format and lowers the error.
    """
    bits, method = as_int(bits, "bits"), as_text(method, "method")
    # An array is converted a piece at a time, since converting may copy.
    is_array = hasattr(table, "dtype") and hasattr(table, "shape")
    rows = table if is_array else as_floats(table, "table")
    if len(rows.shape) != 2:
        raise InvalidValueError(f"table has shape {list(rows.shape)}; it must be [rows, columns]")
    row_bytes = _core.pack_rowwise(as_floats(rows[:0], "table"), bits, method, 0).shape[1]
    packed = np.empty((len(rows), row_bytes), np.uint8)
    mapping = _shared_mapping(rows)
    step = max(1, _PIECE_ELEMENTS // max(1, rows.shape[1]))
    for start in range(0, len(rows), step):
        piece = as_floats(rows[start : start + step], "table")
        packed[start : start + step] = _core.pack_rowwise(piece, bits, method, start)
        if mapping is not None:
            mapping.madvise(mmap.MADV_DONTNEED)  # the pages stay in the file, not in this process
    return packed


def unpack_rowwise(packed: Any, bits: int) -> Array:
    """float32 [rows, columns]. The bytes do not record `bits`, so keep it with the table."""
    return _core.unpack_rowwise(as_array(packed, "packed"), as_int(bits, "bits"))


def embedding_bag(
    packed: Any,
    bits: int,
    indices: Any,
    offsets: Any = None,
    mode: str = "sum",
    per_sample_weights: Any = None,
    include_last_offset: bool = False,
) -> Array:
    """The "sum" or "mean" of each bag's rows, as float32 [bags, columns]; zeros for an empty bag.

    `offsets` holds the bags' starts in `indices`, and with `include_last_offset` the last one's
    end too. Without offsets, `indices` is [bags, rows in a bag].
    """
    rows = as_integers(indices, "indices")
    weights = per_sample_weights
    weights = None if weights is None else as_floats(weights, "per_sample_weights")
    if offsets is None:
        if rows.ndim != 2:
            raise InvalidValueError(
                f"indices has shape {list(rows.shape)}; give offsets, or indices of two axes"
            )
        offsets, include_last_offset = np.arange(len(rows) + 1) * rows.shape[1], True
        if weights is not None and weights.shape == rows.shape:
            weights = weights.reshape(-1)
        rows = rows.reshape(-1)
    table, bits = as_array(packed, "packed"), as_int(bits, "bits")
    starts, mode = as_integers(offsets, "offsets"), as_text(mode, "mode")
    has_end = as_flag(include_last_offset, "include_last_offset")
    return _core.embedding_bag(table, bits, rows, starts, mode, weights, has_end)
