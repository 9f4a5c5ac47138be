"""Stores vectors in fewer bits, so that a vector's bytes never depend on the others."""

import math
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_floats
from samebits._base.errors import InvalidValueError, check_choice, check_value, log

PRECISIONS = ("float32", "int8", "uint8", "binary", "ubinary")
# Without `ranges`, the codes span ±_REACH / √size. A unit vector's values are about 1 / √size.
_REACH = 8


class Precision:
    """`ranges` is None, a number r for unit vectors in ±r, or vectors that span each dimension."""

    def __init__(self, name: str, ranges: Any) -> None:
        check_choice("precision", name, PRECISIONS)
        if ranges is not None and not name.endswith("int8"):
            raise InvalidValueError(f"ranges are for int8 and uint8, and precision is {name!r}")
        self._name = name
        self._reach: float | None = None
        self._ranges = None if ranges is None else as_floats(ranges, "ranges")
        if self._ranges is not None and self._ranges.ndim == 0:
            self._reach, self._ranges = float(self._ranges), None
            wanted = "above 0 and at most 1, as a unit vector's values are; or two or more vectors"
            check_value("ranges", self._reach, 0 < self._reach <= 1, wanted)
        if self._ranges is not None and self._ranges.ndim == 2 and len(self._ranges) > 1:
            self._ranges = np.stack([self._ranges.min(axis=0), self._ranges.max(axis=0)])
        self.clipped = 0
        #: The largest magnitude in any unit vector so far.
        self.largest = 0.0

    @property
    def needs_decoding(self) -> bool:
        """A dot product of codes is right only if all dimensions share one range around 0."""
        if self._ranges is None:
            return False
        low, high = self._ranges
        return bool((high != high[0]).any() or (low != -high).any())

    def convert(self, vectors: Array) -> Array:
        is_signed = not self._name.startswith("u")
        if self._name == "float32":
            return vectors.astype(np.float32, copy=False)
        if self._name.endswith("binary"):
            return _core.binarize_vectors(vectors, is_signed)
        ranges = self._ranges
        if ranges is None:
            size = vectors.shape[1]
            reach = self._reach or min(1, _REACH / math.sqrt(max(size, 1)))
            ranges = np.repeat(np.array([[-reach], [reach]], np.float32), size, axis=1)
            vectors = _core.normalize_rows(vectors)
            self.largest = float(np.abs(vectors).max(initial=self.largest))
        codes, clipped = _core.bucket_vectors(vectors, ranges, is_signed)
        self.clipped += clipped
        return codes

    def note_clipped(self, total: int) -> None:
        if not self.clipped:
            return
        if self._ranges is None:
            reach = min(1, math.floor(self.largest * 100 + 1) / 100)
            advice = f"--ranges {reach} or ranges={reach} would hold them all"
        else:
            advice = "more vectors in --ranges or ranges= would widen it"
        log.warning(
            "%d of %d values lay outside the %s range; %s",
            *(self.clipped, total, self._name, advice),
        )

    def note_decoding(self) -> None:
        log.warning(
            "ranges gives each dimension its own offset and step, so a dot product of these codes "
            "ranks texts badly. Leave ranges out, or give one number; or else score the decoded "
            "vectors, low + (codes + %s) * (high - low) / 255, where low and high are "
            "ranges.min(0) and ranges.max(0)",
            128.5 if self._name == "int8" else 0.5,
        )
