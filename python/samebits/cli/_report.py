"""Shows a report in the terminal, as JSON, or as a page."""

from collections import Counter
from pathlib import Path
from typing import Annotated

from typer import Option

from samebits._base.errors import InvalidValueError
from samebits._base.files import check_replaceable, replacing
from samebits.cli._output import print_json, print_table, say, size_text
from samebits.quantizer.reports.page import ADVICE
from samebits.quantizer.reports.report import Layer, Report

Page = Annotated[
    Path | None, Option("--report", help="An .html page to write, with plots and every layer.")
]
Data = Annotated[
    Path | None, Option(help="A folder of images, a file of texts, or an .npz file of inputs.")
]
_CHANNELS_SHOWN = 8


def check_page(page: Path | None) -> None:
    """Checks --report before any work. Requiring .html keeps a slip from overwriting a model."""
    if page is not None:
        check_replaceable(page)
        if page.suffix.lower() not in (".html", ".htm"):
            raise InvalidValueError(f"--report is '{page}'; its name must end in .html")


def _cell(value: float | None, form: str) -> str:
    return "" if value is None else format(value, form)


def _layer_row(layer: Layer) -> list[str]:
    losses = (
        _cell(layer.snr_db, ".1f"),
        _cell(layer.effect, ".1e"),
        _cell(layer.input_outlier, ".0f"),
    )
    size = "" if layer.bytes is None else size_text(layer.bytes)
    return [layer.name, layer.weights, *losses, size, _cell(layer.ms, ".2f")]


def _print_outputs(report: Report) -> None:
    for output in report.outputs:
        top1 = "" if output.top1 is None else f", top-1 agreement {output.top1:.1%}"
        cosines = f"mean {output.cosine_mean:.5f}, worst {output.cosine_min:.5f}"
        say(f"output   {output.name}: cosine {cosines}")
        say(f"         signal to noise {output.snr_db:.1f} dB{top1}")
        if decibels := output.channel_snr_db:
            say(f"         worst channel {decibels.index(min(decibels))} at {min(decibels):.1f} dB")
        if lost := output.lost_channels:
            more = " and more" * (len(lost) > _CHANNELS_SHOWN)
            say(f"         lost channels: {', '.join(map(str, lost[:_CHANNELS_SHOWN]))}{more}")
        if report.checked_on == "data":
            numbers = ", ".join(str(worst["sample"]) for worst in output.worst_samples)
            say(f"         worst samples, counted from 0: {numbers}")


def show(report: Report, page: Path | None, as_json: bool, every_layer: bool) -> None:
    if page is not None:
        with replacing(page) as file:
            file.write(report.to_html().encode(errors="replace"))
    if as_json:
        print_json(report.to_dict())
        return
    before, after = size_text(report.input_bytes), size_text(report.output_bytes)
    say(f"size     {before} -> {after} ({report.output_bytes / report.input_bytes:.1%})")
    for weights in sorted({layer.weights for layer in report.layers} - {"float", "unknown"}):
        counts = Counter(layer.op for layer in report.layers if layer.weights == weights)
        say(f"{weights:<8} {', '.join(f'{count} {op}' for op, count in counts.items())}")
    for layer in report.layers:
        if layer.reason is not None:
            say(f"float    {layer.name} {layer.shape}: {layer.reason}")
    if cures := Counter(cure for layer in report.layers for cure in layer.cures):
        say(f"cures    {', '.join(f'{cure} in {count}' for cure, count in cures.items())}")
    if search := report.search:
        say(f"search   raised {search['raised_layers']} layers, and wrote {search['rules']}")
        cosine, count = search["held_out_cosine"], search["held_out_samples"]
        say(f"         cosine {cosine:.5f} on {count} samples that it did not use")
    _print_outputs(report)
    source = "your data" if report.checked_on == "data" else report.checked_on
    samples = f"{report.samples} sample{'s' * (report.samples != 1)}"
    say(f"verdict  {report.verdict}" + f", on {samples} of {source}" * bool(source))
    for line in report.problems + [ADVICE[report.verdict]] * (report.verdict != "good"):
        say(f"         {line}")
    if every_layer or report.blamed:
        ranked = sorted(report.layers, key=lambda layer: -(layer.effect or 0))
        say()
        header = ["layer", "weights", "SNR dB", "effect", "outlier", "size", "ms"]
        print_table(header, map(_layer_row, ranked if every_layer else report.blamed))
