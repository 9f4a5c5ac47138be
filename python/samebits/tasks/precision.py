"""Stores vectors in fewer bits, so that a vector's bytes never depend on the others."""

import math
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_floats
from samebits._base.errors import InvalidValueError, check_choice, log

PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")
# Without `ranges`, the codes span ±_REACH / √size. A unit vector's values are about 1 / √size.
_REACH = 8


class Precision:
    def __init__(self, name: str, ranges: Any) -> None:
        check_choice("precision", name, PRECISIONS)
        if ranges is not None and not name.endswith("int8"):
            raise InvalidValueError(f"ranges are for int8 and uint8, and precision is {name!r}")
        self._name = name
        self._ranges = None if ranges is None else as_floats(ranges, "ranges")
        if self._ranges is not None and self._ranges.ndim == 2 and len(self._ranges) > 2:
            self._ranges = np.stack([self._ranges.min(axis=0), self._ranges.max(axis=0)])
        self.clipped = 0

    def convert(self, vectors: Array) -> Array:
        is_signed = not self._name.startswith("u")
        if self._name == "float32":
            return vectors.astype(np.float32, copy=False)
        if self._name.endswith("binary"):
            return _core.binarize_vectors(vectors, is_signed)
        ranges = self._ranges
        if ranges is None:
            size = vectors.shape[1]
            reach = min(1, _REACH / math.sqrt(max(size, 1)))
            ranges = np.repeat(np.array([[-reach], [reach]], np.float32), size, axis=1)
            vectors = _core.normalize_rows(vectors)
        codes, clipped = _core.bucket_vectors(vectors, ranges, is_signed)
        self.clipped += clipped
        return codes

    def note_clipped(self, total: int) -> None:
        if self.clipped:
            log.warning(
                "%d of %d values lay outside the %s range (--ranges or ranges= sets it)",
                *(self.clipped, total, self._name),
            )
