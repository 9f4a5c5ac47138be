"""Compares a quantized model with the float one."""

import dataclasses

from samebits._base.arrays import PathArgument
from samebits._base.errors import ModelError, log
from samebits.data.samples import Data
from samebits.data.tokenizer import has_tokenizer, load_tokenizer
from samebits.models.model import Model, open_model
from samebits.quantizer.reports.data import Ports, Samples
from samebits.quantizer.reports.layers import MEASUREMENTS, examine_layers, with_times
from samebits.quantizer.reports.outputs import tally_outputs
from samebits.quantizer.reports.report import Layer, Report

# If the quantized model is this many times the float one's size, the two were probably swapped.
_SWAPPED_RATIO = 1.5


def with_outputs(report: Report, quantized: Model, samples: Samples) -> Report:
    if samples.source is None:
        return report
    tallies = tally_outputs(samples.ports, quantized, samples.stream())
    model = samples.ports.model
    tokenizer = load_tokenizer(model) if has_tokenizer(model) else None
    return dataclasses.replace(
        report,
        checked_on=samples.source,
        samples=max((tally.samples for tally in tallies), default=0),
        outputs=[tally.result(tokenizer) for tally in tallies],
    )


def _merged(known: Layer, measured: Layer) -> Layer:
    return dataclasses.replace(known, **{name: getattr(measured, name) for name in MEASUREMENTS})


def with_layers(report: Report, quantized: Model, samples: Samples) -> Report:
    if samples.source is None:
        return report
    layers = [layer for layer, _ in examine_layers(samples.ports, quantized, samples.first)]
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
) -> Report:
    """Measures what `quantized` loses against the float model `source`, and in which layers.

    `data` is as for quantize_model. `revision` pins the float model.
    """
    files, other = open_model(source, revision), open_model(quantized)
    ports, other_ports = Ports(files), Ports(other)
    _check_correspondence(ports, other_ports)
    if other_ports.stored_bytes > _SWAPPED_RATIO * ports.stored_bytes:
        log.warning("'%s' is much the larger; the float model must come first", quantized)
    if not any(files.folder.glob("*.json")):  # the quantized model may have the tokenizer
        ports.model = dataclasses.replace(files, folder=other.folder)
    samples = Samples(data, ports, column)
    if samples.source is None:
        raise ModelError(
            f"'{source}' does not take texts, so comparing needs data: a folder of images, or an "
            ".npz file of inputs"
        )
    samples.warn_if_few()
    report = Report(str(other.path), ports.stored_bytes, other_ports.stored_bytes, [])
    report = with_layers(with_outputs(report, other, samples), other, samples)
    files.check_unchanged()
    other.check_unchanged()
    return report
