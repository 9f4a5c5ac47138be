"""Compares a quantized model with the float one."""

import dataclasses

from samebits._base.arrays import PathArgument
from samebits._base.errors import ModelError, log
from samebits._base.machine import using_threads
from samebits.data.samples import Data
from samebits.models.model import Model
from samebits.models.resolve import open_model
from samebits.quantizer.reports.budget import CheckedBatches, as_budget
from samebits.quantizer.reports.data import Samples
from samebits.quantizer.reports.layers import (
    MEASUREMENTS,
    examine_layers,
    find_suspects,
    with_times,
    within_budget,
)
from samebits.quantizer.reports.outputs import Tally
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.progress import OnStage, as_progress, each_note_once
from samebits.quantizer.reports.report import Layer, Report
from samebits.quantizer.reports.side_by_side import run_side_by_side

# If the quantized model is this many times the float one's size, the two were probably swapped.
_SWAPPED_RATIO = 1.5
# A layer's effect is a cosine across the samples, which for one score would be only its sign.
_FEWEST_SCORES = 4


def with_outputs(
    report: Report, quantized: Model, samples: Samples, budget: int | None, progress: OnStage
) -> Report:
    if samples.source is None:
        return report
    ports, batches = samples.ports, CheckedBatches(samples, budget)
    tallies = [Tally(name, ports) for name in ports.outputs]
    run_side_by_side(
        ports, quantized, batches, tallies, lambda done: progress("checking", done, batches.total)
    )
    for tally in tallies:
        if tally.skipped:
            message = "the float model has NaN in '%s' for %d samples, which are left out"
            log.warning(message, tally.name, tally.skipped)
    tallies = [tally for tally in tallies if tally.samples]
    return dataclasses.replace(
        report,
        checked_on=samples.source,
        samples=max((tally.samples for tally in tallies), default=0),
        outputs=[tally.result() for tally in tallies],
        tokens=batches.tokens,
        built_in_tokens=batches.built_in_tokens,
        is_partial=batches.left_some_out,
    )


def _merged(known: Layer, measured: Layer) -> Layer:
    return dataclasses.replace(known, **{name: getattr(measured, name) for name in MEASUREMENTS})


def with_layers(
    report: Report, quantized: Model, samples: Samples, progress: OnStage, traces_all: bool = True
) -> Report:
    """Tracing a layer's error to the outputs costs a run of the model."""
    if samples.source is None:
        return report
    progress("examining layers", 0, None)
    fewest = _FEWEST_SCORES if any(output.kind == "score" for output in report.outputs) else 1
    arguments = samples.ports, quantized, within_budget(samples.ports, samples.first, fewest)
    traced = None if traces_all else find_suspects(*arguments)
    layers = [layer for layer, _ in examine_layers(*arguments, traced)]
    if report.layers:
        layers = [_merged(*pair) for pair in zip(report.layers, layers, strict=True)]
    return dataclasses.replace(report, layers=with_times(layers, quantized, samples.first[0]))


def _check_correspondence(ours: Ports, theirs: Ports) -> None:
    inputs = [sorted(port.name for port in ports.inputs) for ports in (ours, theirs)]
    outputs = [sorted(ports.outputs) for ports in (ours, theirs)]
    for kind, (first, second) in (("outputs", outputs), ("inputs", inputs)):
        if first != second:
            raise ModelError(
                f"the models' {kind} do not correspond: the first has {', '.join(first)}, and "
                f"the second {', '.join(second)}"
            )


def compare(
    source: PathArgument,
    quantized: PathArgument,
    data: Data | None = None,
    *,
    column: str | None = None,
    revision: str | None = None,
    pair_column: str | None = None,
    check_samples: int | None = None,
    threads: int | None = None,
    progress: OnStage | None = None,
) -> Report:
    """Measures what `quantized` loses against the float model `source`, and in which layers.

    `revision` pins the float model. The other arguments are as for quantize_model.
    """
    budget, progress = as_budget(check_samples), as_progress(progress)
    with using_threads(threads), each_note_once():
        files, other = open_model(source, revision), open_model(quantized)
        ports, other_ports = Ports(files), Ports(other)
        _check_correspondence(ports, other_ports)
        if other_ports.stored_bytes > _SWAPPED_RATIO * ports.stored_bytes:
            log.warning("'%s' is much the larger; the float model must come first", quantized)
        # The quantized model may have the tokenizer.
        if not files.is_checkpoint and not any(files.folder.glob("*.json")):
            ports.model = dataclasses.replace(
                files, folder=other.folder, outer_folder=other.outer_folder
            )
        samples = Samples(data, ports, column, pair_column)
        if samples.source is None:
            raise ModelError(
                f"'{source}' does not take texts, so comparing needs data: a folder of images, "
                "or an .npz file of inputs"
            )
        samples.warn_if_few()
        report = Report(str(other.path), ports.stored_bytes, other_ports.stored_bytes, [])
        report = with_outputs(report, other, samples, budget, progress)
        report = with_layers(report, other, samples, progress)
    files.check_unchanged()
    other.check_unchanged()
    return report
