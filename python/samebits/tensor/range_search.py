"""PyTorch's greedy search for the range that quantizes a row best."""

from typing import Any

from samebits import _core
from samebits._base.arrays import Array, as_float, as_floats, as_int


def _settings(n_bins: int, ratio: float, bit_width: int) -> tuple[int, float, int]:
    return as_int(n_bins, "n_bins"), as_float(ratio, "ratio"), as_int(bit_width, "bit_width")


def _in_dtype_of(given: Any, values: Array, ranges: tuple[Array, Array]) -> tuple[Any, Any]:
    dtype = str(getattr(given, "dtype", ""))
    if dtype == "torch.bfloat16":  # NumPy has no such type, so these stay tensors
        return given.new_tensor(ranges[0]), given.new_tensor(ranges[1])
    wanted = given.dtype if dtype == "bfloat16" else values.dtype
    return ranges[0].astype(wanted, copy=False), ranges[1].astype(wanted, copy=False)


def choose_qparams_optimized(
    x: Any, numel: int, n_bins: int, ratio: float, bit_width: int
) -> tuple[Any, Any]:
    """Returns (max, min) for the first `numel` elements: arrays of shape [1] and of x's dtype.

    The range shrinks in steps of 1 / n_bins of its width, by at most `ratio` of it.
    """
    values, count = as_floats(x, "x"), as_int(numel, "numel")
    ranges = _core.choose_qparams_optimized(values, count, *_settings(n_bins, ratio, bit_width))
    return _in_dtype_of(x, values, ranges)


def choose_qparams_rowwise(
    table: Any, n_bins: int, ratio: float, bit_width: int
) -> tuple[Any, Any]:
    """choose_qparams_optimized for each row of a matrix: (max, min), each of shape [rows]."""
    values = as_floats(table, "table")
    ranges = _core.choose_qparams_rowwise(values, *_settings(n_bins, ratio, bit_width))
    return _in_dtype_of(table, values, ranges)
