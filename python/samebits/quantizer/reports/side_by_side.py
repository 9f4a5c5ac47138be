"""Runs the float model and another on the same batches, and pairs their outputs by sample."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Protocol

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import ModelError
from samebits.models.model import Model
from samebits.quantizer.reports.data import Batch, chunks, samples_in
from samebits.quantizer.reports.ports import Ports

# One sample's part of an output, in the float model and in the other.
Pair = tuple[Array, Array]

# A language model's logits take hundreds of kilobytes a token.
_LANGUAGE_TOKENS = 256


class Collector(Protocol):
    """Is given the output of that name, batch by batch."""

    name: str

    def add(self, pairs: list[Pair], batch: Batch, position: int) -> None: ...


def _by_sample(output: Array, batch: Batch) -> list[Array]:
    """Splits an output into its samples, each with a first axis of 1 and no padded positions."""
    mask = batch.get("attention_mask")
    if mask is not None and output.ndim == 3 and mask.shape == output.shape[:2]:
        each = zip(output, mask, strict=True)
        return [rows[None] if kept.all() else rows[None, kept != 0] for rows, kept in each]
    if output.ndim > 1 and len(output) == samples_in(batch):
        return list(output[:, None])
    return [output[None]]


def _equally_long(ports: Ports, name: str, expected: Array, actual: Array) -> Pair:
    """A model may choose an output's length, as in speech. Zeros then extend the shorter one."""
    if expected.shape == actual.shape:
        return expected, actual
    if expected.ndim == actual.ndim:
        gaps = np.subtract(actual.shape, expected.shape)
        if ports.free_axes(name).issuperset(np.flatnonzero(gaps)):
            return (
                np.pad(expected, [(0, max(gap, 0)) for gap in gaps]),
                np.pad(actual, [(0, max(-gap, 0)) for gap in gaps]),
            )
    raise ModelError(
        f"the models' outputs do not correspond: '{name}' has shape "
        f"{list(expected.shape)} in the first and {list(actual.shape)} in the second"
    )


def _add_chunk(
    collectors: Sequence[Collector],
    ports: Ports,
    quantized: Model,
    chunk: list[Batch],
    positions: list[int],
) -> None:
    names = [collector.name for collector in collectors]
    results = [
        _core.run_layerwise(model.graph(), names, chunk) for model in (ports.model, quantized)
    ]
    for collector, *outputs in zip(collectors, *results, strict=True):
        for expected, actual, batch, position in zip(*outputs, chunk, positions, strict=True):
            both = _equally_long(ports, collector.name, expected, actual)
            pairs = zip(_by_sample(both[0], batch), _by_sample(both[1], batch), strict=True)
            collector.add(list(pairs), batch, position)


def run_side_by_side(
    ports: Ports,
    quantized: Model,
    batches: Iterable[tuple[int, Batch]],
    collectors: Sequence[Collector],
    progress: Callable[[int], object] = lambda _: None,
) -> None:
    """Each batch comes with its position in the data. `progress` is told how many are done.

    Both models run layer by layer, so that neither is whole in memory.
    """
    positions: list[int] = []

    def noted() -> Iterator[Batch]:
        for position, batch in batches:
            positions.append(position)
            yield batch

    done = 0
    for chunk in chunks(noted(), _LANGUAGE_TOKENS) if ports.is_language_model else chunks(noted()):
        progress(done)
        _add_chunk(collectors, ports, quantized, chunk, positions[done:])
        done += len(chunk)
    progress(done)
