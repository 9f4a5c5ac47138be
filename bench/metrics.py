"""Measures of accuracy that are computed without samebits."""

import numpy as np

from samebits._base.arrays import Array


def cosines(a: Array, b: Array) -> Array:
    """The cosine between each row of a and the same row of b."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    result: Array = (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))
    return result
