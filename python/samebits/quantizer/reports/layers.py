"""Examines each layer of a quantized model, on as many samples as a fixed budget allows."""

import dataclasses
from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from samebits import _core
from samebits.data.samples import bytes_in
from samebits.models.model import Model
from samebits.quantizer.reports.data import Batch, samples_in, tokens_in
from samebits.quantizer.reports.outputs import decibels
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.report import Layer
from samebits.runtime.session import Session

# Examining one layer costs a run of the whole float model, so the total work grows as the model's
# size squared times the number of tokens. This bounds that product, with the size in bytes.
_BUDGET = 4e18
_MOST_TOKENS = 512
_FEWEST_TOKENS = 32
_TOKENS_IN_AN_IMAGE = 128
_BYTES_IN_A_TOKEN = 4096
_TIMED_RUNS = 3
_SUSPECTS = 24
MEASUREMENTS = ("snr_db", "effect", "input_outlier", "outlier_channel", "weight_outlier", "bytes")


def _can_split(ports: Ports, batch: Batch) -> bool:
    """Whether the model takes a part of the batch's samples too."""
    is_free = all(port.shape and not isinstance(port.shape[0], int) for port in ports.inputs)
    return is_free and len({len(x) for x in batch.values()}) == 1


def within_budget(ports: Ports, batches: Sequence[Batch], fewest: int = 1) -> list[Batch]:
    """The start of the batches, as much as examining every layer can afford."""
    left = int(np.clip(_BUDGET / ports.stored_bytes**2, _FEWEST_TOKENS, _MOST_TOKENS))
    return first_tokens(ports, batches, left, fewest)


def first_tokens(ports: Ports, batches: Sequence[Batch], left: int, fewest: int = 1) -> list[Batch]:
    """The start of the batches, with about `left` tokens or as much of other inputs."""
    kept = []
    for batch in batches:
        if ports.is_decoder:
            batch = {name: x[:, :left] if x.ndim == 2 else x for name, x in batch.items()}
        size = bytes_in(batch) // _BYTES_IN_A_TOKEN
        cost = tokens_in(batch) or max(min(size, _TOKENS_IN_AN_IMAGE * samples_in(batch)), 1)
        if cost > left and _can_split(ports, batch):
            batch = {name: x[: max(len(x) * left // cost, 1)] for name, x in batch.items()}
        kept.append(batch)
        left -= cost
        if left <= 0 and len(kept) >= fewest:
            break
    return kept


def _measured(error: _core.LayerError) -> Layer:
    identity = error.layer.name, error.layer.op, error.layer.shape
    if not error.weights:
        return Layer(*identity, "unknown", "unknown")
    figures = {name: getattr(error, name) for name in MEASUREMENTS if name != "snr_db"}
    snr_db = decibels(error.signal, error.noise)
    return Layer(*identity, error.weights, error.activations, snr_db=snr_db, **figures)


def examine_layers(
    ports: Ports, quantized: Model, batches: Sequence[Batch], traced: list[int] | None = None
) -> list[tuple[Layer, int]]:
    """Measures each layer of the float model, and counts how often the samples use its weights.

    If `traced` lists layers by their indices, only those get an effect.
    """
    graphs = ports.model.graph(), quantized.graph()
    errors = _core.layer_errors(*graphs, batches, ports.outputs, traced)
    return [(_measured(error), error.uses) for error in errors]


def find_suspects(ports: Ports, quantized: Model, batches: Sequence[Batch]) -> list[int]:
    """The indices of the layers whose own outputs are noisiest, found with one run of the model."""
    layers = [layer for layer, _ in examine_layers(ports, quantized, batches, traced=[])]
    known = [(layer.snr_db, at) for at, layer in enumerate(layers) if layer.snr_db is not None]
    return [index for _, index in sorted(known)[:_SUSPECTS]]


def with_times(layers: Sequence[Layer], quantized: Model, batch: Batch) -> list[Layer]:
    """Layers that run as one node share its time by their sizes."""
    core = Session(quantized, _core.num_threads())._core
    seconds = np.median([core.time_nodes(batch) for _ in range(_TIMED_RUNS)], axis=0)
    sizes = {layer.name: int(np.prod(layer.shape)) for layer in layers}
    times: dict[str, float] = defaultdict(float)
    for (_, joined, *_), own in zip(core.nodes(), seconds, strict=True):
        names = [joined] if joined in sizes else [n for n in joined.split(" + ") if n in sizes]
        for name in names:
            times[name] += 1e3 * float(own) * sizes[name] / sum(sizes[other] for other in names)
    return [dataclasses.replace(layer, ms=times.get(layer.name)) for layer in layers]
