"""Measures of accuracy that do not rest on samebits."""

import numpy as np

from samebits._base.arrays import Array


def cosines(a: Array, b: Array) -> Array:
    """One for each row."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    result: Array = (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))
    return result
