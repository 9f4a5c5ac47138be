"""Whether two models put samples in the same order, and near the same other samples."""

import math
from collections.abc import Sequence

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits.ops.eager import run_operator

# With fewer samples, one near tie would decide the figure.
_FEWEST_SCORES = 8
_FEWEST_VECTORS = 16
_NEIGHBOURS = 10
# At most one vector in this many is a neighbour, so that chance finds few of them.
_VECTORS_FOR_A_NEIGHBOUR = 8
# Distances are tied if they differ by less than this share of a typical one.
_TIE = 0.002


def _centred_ranks(values: Sequence[float]) -> list[int]:
    """Twice each value's distance from the middle rank. Equal values share their mean rank."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks: list[int] = (2 * np.cumsum(counts) - counts - len(values))[group].tolist()
    return ranks


def rank_correlation(expected: Sequence[float], actual: Sequence[float]) -> float | None:
    """Spearman's. It is 0 if `actual` is constant, and None if `expected` has no order to keep."""
    if len(expected) < _FEWEST_SCORES or len(set(expected)) == 1:
        return None
    first, second = _centred_ranks(expected), _centred_ranks(actual)
    product = sum(x * y for x, y in zip(first, second, strict=True))
    squares = sum(x * x for x in first) * sum(y * y for y in second)
    return product / math.sqrt(squares) if squares else 0.0


def _distances(vectors: Sequence[Array]) -> Array:
    """Twice 1 - cosine, for each two vectors. A vector is infinitely far from itself."""
    unit = _core.normalize_rows(np.nan_to_num(np.stack(vectors), posinf=0, neginf=0))
    # Vectors that all point nearly one way would lose their differences to rounding.
    moved = unit - unit[0]
    products = run_operator("MatMul", [moved, moved.T], {}, None)
    distances: Array = products.diagonal()[:, None] + products.diagonal() - 2 * products
    np.fill_diagonal(distances, np.inf)
    return distances


def neighbour_recall(expected: Sequence[Array], actual: Sequence[Array]) -> float | None:
    """The share of each vector's nearest neighbours in `actual` that are so in `expected` too.

    It is None if there are too few vectors, or most of them are the same.
    """
    if len({vector.tobytes() for vector in expected}) < _FEWEST_VECTORS:
        return None
    count = min(_NEIGHBOURS, len(expected) // _VECTORS_FOR_A_NEIGHBOUR)
    exact = _distances(expected)
    ordered = np.sort(exact, axis=1)
    reach = ordered[:, count - 1] + np.float32(_TIE) * ordered[:, len(expected) // 2]
    found = np.argsort(_distances(actual), axis=1, kind="stable")[:, :count]
    kept = np.take_along_axis(exact, found, axis=1) <= reach[:, None]
    return float(kept.mean())
