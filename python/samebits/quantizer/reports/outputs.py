"""Compares two models' outputs, sample by sample and channel by channel."""

import heapq
import math
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits.quantizer.reports.agreement import neighbour_recall, rank_correlation
from samebits.quantizer.reports.data import Batch, samples_in
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.report import Kind, Output
from samebits.quantizer.reports.side_by_side import Pair

# Decibels are clipped to this, because JSON cannot hold infinity.
_MOST_DB = 200.0
# A channel is lost if noise has more than a quarter of its power, over this many values at least.
_LOST_RATIO = 4
_FEWEST_VALUES = 8
_FEWEST_FOR_VARIANCE = 4
# A variance below this share of the power is only rounding.
_LEAST_VARIANCE = 1e-12
_LOWEST_R_SQUARED = -1e6
_MOST_VECTORS = 1024
_WORST_SAMPLES = 5
_SHOWN_TOKENS = 48
COSINE_BINS = 12
_SIDES = ("float", "quantized")


def decibels(signal: Any, noise: Any) -> Any:
    with np.errstate(all="ignore"):
        ratio = np.where(np.equal(noise, 0), np.inf, np.divide(signal, noise))
        exact = np.nan_to_num(10 * np.log10(ratio), nan=-_MOST_DB)
    return np.clip(exact, -_MOST_DB, _MOST_DB).round(2).tolist()


def _scores_apart(pairs: list[Pair], batch: Batch) -> list[Pair]:
    """An output with one axis, as long as a batch of rows, has a score for each row."""
    has_rows = any(array.ndim > 1 for array in batch.values())
    if has_rows and len(pairs) == 1 and pairs[0][0].shape == (1, samples_in(batch)):
        exact, rounded = (output.reshape(-1, 1, 1) for output in pairs[0])
        return list(zip(exact, rounded, strict=True))
    return pairs


def _channel_axes(sample: Array, batch: Batch) -> list[int]:
    """The axes that may hold channels. Of three axes, only a text model is sure to use the last."""
    if sample.ndim == 3:
        return [2] if "input_ids" in batch else [1, 2]
    return [1] if sample.ndim > 1 else []


def _text_of(ids: Array | None, tokenizer: Any) -> str | None:
    if ids is None or tokenizer is None:
        return None
    start: str = tokenizer.decode(ids.ravel()[:_SHOWN_TOKENS].tolist())
    return start + " ..." * (ids.size > _SHOWN_TOKENS)


class Tally:
    """One output's differences so far."""

    def __init__(self, name: str, ports: Ports) -> None:
        self.name, self._ports = name, ports
        self.kind: Kind = "values"
        self.samples = self.skipped = self._broken = 0
        self._sums = np.zeros(4)  # signal, noise, total and cosine
        self._lowest_cosine, self._divergence = 1.0, 0.0
        self._agreed = self._chosen = self._values = self._sample_size = self._width = 0
        # Each one's closeness, number, figures and tokens.
        self._worst: list[tuple[float, int, dict[str, float | None], Array | None]] = []
        self._counts = [0] * COSINE_BINS
        self._channels: dict[int, Array] = {}
        # The float model's scores or vectors, and the other model's.
        self._scores: tuple[list[float], list[float]] = [], []
        self._vectors: tuple[list[Array], list[Array]] = [], []

    def add(self, pairs: list[Pair], batch: Batch, position: int) -> None:
        """`position` counts the batches that come before this one in the data."""
        pairs = _scores_apart(pairs, batch)
        ids = batch.get("input_ids", ())
        for row, (exact, rounded) in enumerate(pairs):
            if exact.size and np.isnan(exact.max()):
                self.skipped += 1
            elif exact.size:
                self._note_kind(exact)
                self._count_agreement(exact, rounded)
                first, second = (np.ascontiguousarray(x, np.float32) for x in (exact, rounded))
                self._add_channels(first, second, _channel_axes(exact, batch))
                own_ids = ids[row] if len(ids) == len(pairs) else None
                self._add_sample(first, second, position * len(pairs) + row, own_ids)

    def _note_kind(self, sample: Array) -> None:
        """An output whose size varies may look like a score or a vector in single samples."""
        kind = self._ports.kind_of(self.name, sample)
        if self.samples == 0:
            self.kind, self._width = kind, sample.shape[-1]
        elif kind != self.kind or (kind == "embedding" and sample.shape[-1] != self._width):
            self.kind = "values"

    def _count_agreement(self, exact: Array, rounded: Array) -> None:
        if exact.dtype.kind != "f":
            agreed = exact == rounded
        elif self.kind in ("language", "classes") or (exact.ndim == 2 and exact.size > 1):
            axis = 1 if exact.ndim > 3 else -1  # an image's classes are its channels
            agreed = exact.argmax(axis) == rounded.argmax(axis)
        else:
            return
        self._agreed += int(agreed.sum())
        self._chosen += agreed.size

    def _add_channels(self, exact: Array, rounded: Array, axes: list[int]) -> None:
        """An axis whose size differs between samples does not hold channels, and is dropped."""
        for axis in axes:
            table = _core.compare_along(exact, rounded, axis)[:, :3]
            if self.samples == 0:
                self._channels[axis] = table
            elif axis in self._channels and len(self._channels[axis]) == len(table):
                self._channels[axis] += table
            else:
                self._channels.pop(axis, None)
        self._values += exact.size
        self._sample_size = max(self._sample_size, exact.size)

    def _add_sample(self, exact: Array, rounded: Array, number: int, ids: Array | None) -> None:
        signal, noise, total, cosine = _core.compare_along(exact, rounded, 0)[0].tolist()
        self._sums += (signal, noise, total, cosine)
        self._lowest_cosine = min(self._lowest_cosine, cosine)
        self._broken += not math.isfinite(noise)
        half_nines = -2 * math.log10(min(max(1 - cosine, 1e-30), 1))
        self._counts[min(int(half_nines), COSINE_BINS - 1)] += 1
        closeness, figures = cosine, {"cosine": cosine}
        if self.kind == "language":
            divergences = _core.kl_divergences(exact, rounded)
            self._divergence += math.fsum(divergences)
            figures["kl_mean"] = math.fsum(divergences) / len(divergences)
            closeness = -figures["kl_mean"]
        elif self.kind == "score":
            for scores, key, x in zip(self._scores, _SIDES, (exact, rounded), strict=True):
                scores.append(x.item())
                figures[key] = x.item() if math.isfinite(x.item()) else None
            closeness = -noise if math.isfinite(noise) else -math.inf
        elif self.kind == "embedding" and self.samples < _MOST_VECTORS:
            for vectors, x in zip(self._vectors, (exact, rounded), strict=True):
                vectors.append(self._ports.vector_of(self.name, x))
        listed = [*self._worst, (closeness, number, figures, ids)]
        self._worst = heapq.nsmallest(_WORST_SAMPLES, listed, key=lambda worst: worst[:2])
        self.samples += 1

    def _r_squared(self, table: Array) -> float | None:
        """1 - noise / the float model's variation about each channel's mean, if that is known."""
        count, signal = self._values // len(table), math.fsum(table[:, 0])
        fewest = 2 if self.kind == "score" else _FEWEST_FOR_VARIANCE
        if self.kind in ("language", "label") or count < fewest or math.isinf(signal):
            return None
        variation = signal - math.fsum(table[:, 2] * table[:, 2]) / count
        if variation <= _LEAST_VARIANCE * signal:
            return None
        exact = 1 - float(self._sums[1]) / variation
        return exact if exact > _LOWEST_R_SQUARED else _LOWEST_R_SQUARED

    def _lost(self, table: Array) -> list[int]:
        if self._values < _FEWEST_VALUES * len(table):
            return []
        # A channel that the float model never uses has nothing to lose.
        is_lost = ~(table[:, 0] >= _LOST_RATIO * table[:, 1]) & (table[:, 0] != 0)
        return np.flatnonzero(is_lost).tolist()

    def result(self) -> Output:
        lost = {axis: len(self._lost(table)) / len(table) for axis, table in self._channels.items()}
        axis = max(lost, key=lambda axis: (lost[axis], axis), default=None)
        table = np.zeros((0, 3)) if axis is None else self._channels[axis]
        return Output(
            self.name,
            float(self._sums[3] / self.samples),
            self._lowest_cosine,
            decibels(*self._sums[:2]),
            self._agreed / self._chosen if self._chosen else None,
            axis,
            decibels(table[:, 0], table[:, 1]),
            self._lost(table),
            [
                {"sample": number, **figures, "text": _text_of(ids, self._ports.tokenizer)}
                for _, number, figures, ids in self._worst
            ],
            self._counts,
            self.kind,
            self._sample_size,
            self._broken,
            self._r_squared(self._sums[None] if axis is None else table),
            self._divergence / self._chosen if self.kind == "language" else None,
            rank_correlation(*self._scores) if self.kind == "score" else None,
            neighbour_recall(*self._vectors) if self.kind == "embedding" else None,
        )
