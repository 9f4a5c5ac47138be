"""Compares two models' outputs, sample by sample and channel by channel, in constant memory."""

import heapq
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import ModelError
from samebits.models.model import Model
from samebits.quantizer.reports.data import Batch, Ports, chunks, samples_in
from samebits.quantizer.reports.report import Output

# Decibels are clipped to this, because JSON cannot hold infinity.
_MOST_DB = 200.0
# A channel is lost if noise has more than a quarter of its power, over this many values at least.
_LOST_DB = 6.0
_FEWEST_VALUES = 8
_WORST_SAMPLES = 5
_SHOWN_TOKENS = 48
COSINE_BINS = 12
# A language model's logits take hundreds of kilobytes a token.
_DECODER_TOKENS = 256


def decibels(signal: Any, noise: Any) -> Any:
    with np.errstate(all="ignore"):
        ratio = np.where(np.equal(noise, 0), np.inf, np.divide(signal, noise))
        exact = np.nan_to_num(10 * np.log10(ratio), nan=-_MOST_DB)
    return np.clip(exact, -_MOST_DB, _MOST_DB).round(2).tolist()


def _by_sample(output: Array, batch: Batch) -> list[Array]:
    """Splits an output into its samples, each with a first axis of 1 and no padded positions."""
    mask = batch.get("attention_mask")
    if mask is not None and output.ndim == 3 and mask.shape == output.shape[:2]:
        return [rows[None, kept != 0] for rows, kept in zip(output, mask, strict=True)]
    if output.ndim > 1 and len(output) == samples_in(batch):
        return list(output[:, None])
    return [output[None]]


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

    def __init__(self, name: str) -> None:
        self.name = name
        self.samples = 0
        self._sums = np.zeros(4)  # signal, noise, cosine and its square
        self._agreed = self._chosen = self._values = 0
        self._worst: list[tuple[float, int, Array | None]] = []
        self._counts = [0] * COSINE_BINS
        self._channels: dict[int, Array] = {}

    def add(self, expected: Array, actual: Array, batch: Batch) -> None:
        if expected.shape != actual.shape:
            raise ModelError(
                f"the models' outputs do not correspond: '{self.name}' has shape "
                f"{list(expected.shape)} in the first and {list(actual.shape)} in the second"
            )
        pairs = list(zip(_by_sample(expected, batch), _by_sample(actual, batch), strict=True))
        ids = batch.get("input_ids", ())
        for row, (exact, rounded) in enumerate(pairs):
            if exact.size:
                self._count_agreement(exact, rounded)
                first, second = (np.ascontiguousarray(x, np.float32) for x in (exact, rounded))
                self._add_channels(first, second, _channel_axes(exact, batch))
                self._add_sample(first, second, ids[row] if len(ids) == len(pairs) else None)

    def _count_agreement(self, exact: Array, rounded: Array) -> None:
        if exact.dtype.kind != "f":
            agreed = exact == rounded
        elif exact.shape[-1] > 1 and (exact.ndim == 2 or "logit" in self.name.lower()):
            agreed = exact.argmax(-1) == rounded.argmax(-1)
        else:
            return
        self._agreed += int(agreed.sum())
        self._chosen += agreed.size

    def _add_channels(self, exact: Array, rounded: Array, axes: list[int]) -> None:
        """An axis whose size differs between samples does not hold channels, and is dropped."""
        for axis in axes:
            table = _core.compare_along(exact, rounded, axis)[:, :2]
            if self.samples == 0:
                self._channels[axis] = table
            elif axis in self._channels and len(self._channels[axis]) == len(table):
                self._channels[axis] += table
            else:
                self._channels.pop(axis, None)
        self._values += exact.size

    def _add_sample(self, exact: Array, rounded: Array, ids: Array | None) -> None:
        signal, noise, cosine = _core.compare_along(exact, rounded, 0)[0].tolist()
        self._sums += (signal, noise, cosine, cosine * cosine)
        half_nines = -2 * math.log10(min(max(1 - cosine, 1e-30), 1))
        self._counts[min(int(half_nines), COSINE_BINS - 1)] += 1
        self._worst = heapq.nsmallest(_WORST_SAMPLES, [*self._worst, (cosine, self.samples, ids)])
        self.samples += 1

    @property
    def mean(self) -> float:
        return float(self._sums[2] / self.samples)

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self._sums[3] / self.samples - self.mean * self.mean, 0))

    def _lost(self, table: Array) -> list[int]:
        if self._values < _FEWEST_VALUES * len(table):
            return []
        # A channel that the float model never uses has nothing to lose.
        is_lost = (np.array(decibels(*table.T)) < _LOST_DB) & (table[:, 0] != 0)
        return np.flatnonzero(is_lost).tolist()

    def result(self, tokenizer: Any) -> Output:
        lost = {axis: len(self._lost(table)) / len(table) for axis, table in self._channels.items()}
        axis = max(lost, key=lambda axis: (lost[axis], axis), default=None)
        table = np.zeros((0, 2)) if axis is None else self._channels[axis]
        return Output(
            self.name,
            self.mean,
            self._worst[0][0],
            decibels(*self._sums[:2]),
            self._agreed / self._chosen if self._chosen else None,
            axis,
            decibels(*table.T),
            self._lost(table),
            [
                {"sample": number, "cosine": cosine, "text": _text_of(ids, tokenizer)}
                for cosine, number, ids in self._worst
            ],
            self._counts,
        )


def tally_outputs(ports: Ports, quantized: Model, batches: Iterable[Batch]) -> Sequence[Tally]:
    """Compares the float model of `ports` with another, for each output that has elements.

    Both run layer by layer, so that neither is whole in memory.
    """
    tallies = [Tally(name) for name in ports.outputs]
    for chunk in chunks(batches, _DECODER_TOKENS) if ports.is_decoder else chunks(batches):
        graphs = ports.model.graph(), quantized.graph()
        results = (_core.run_layerwise(graph, ports.outputs, chunk) for graph in graphs)
        for tally, exact, rounded in zip(tallies, *results, strict=True):
            for arguments in zip(exact, rounded, chunk, strict=True):
                tally.add(*arguments)
    return [tally for tally in tallies if tally.samples]
