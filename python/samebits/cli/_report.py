"""Shows a report in the terminal, as JSON, or as a page."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Annotated

from typer import Option

from samebits._base.errors import InvalidValueError
from samebits._base.files import check_replaceable, replacing
from samebits._base.progress import progress_bar
from samebits.cli._output import print_json, print_table, say, size_text, working
from samebits.quantizer.reports.progress import OnStage
from samebits.quantizer.reports.report import Layer, Output, Report
from samebits.quantizer.reports.verdict import judges_channels
from samebits.quantizer.reports.wording import advice_on, extent_of, figures_of

Page = Annotated[
    Path | None, Option("--report", help="An .html page to write, with plots and every layer.")
]
Data = Annotated[
    Path | None, Option(help="A folder of images, a file of texts, or an .npz file of inputs.")
]
PairColumn = Annotated[
    str | None, Option(help="The column that holds each pair's second text, for a reranker.")
]
CheckSamples = Annotated[
    int | None,
    Option(
        min=1,
        help="How many samples of --data the check takes. By default 512, or fewer if they are "
        "long; for a language model, 16 windows of 256 tokens.",
    ),
]
_CHANNELS_SHOWN = 8


@contextmanager
def showing_stages(first: str) -> Iterator[OnStage]:
    """On a terminal, a bar for a stage whose length is known, and a spinner for any other."""
    with ExitStack() as shown:
        shown.enter_context(working(first))
        current: tuple[str, int | None] = first, None
        advance: Callable[[int], object] | None = None
        counted = 0

        def update(stage: str, done: int, total: int | None) -> None:
            nonlocal current, advance, counted
            if (stage, total) != current:
                shown.close()
                current, advance = (stage, total), None
                if total is None:
                    shown.enter_context(working(stage))
                else:
                    advance = shown.enter_context(progress_bar(stage, total))(done)
            elif advance is not None:
                advance(done - counted)
            counted = done

        yield update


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


def _print_output(output: Output, has_data: bool) -> None:
    lines = [", ".join(figures) for figures in figures_of(output)]
    if judges_channels(output) and (decibels := output.channel_snr_db):
        lines.append(f"worst channel {decibels.index(min(decibels))} at {min(decibels):.1f} dB")
    if judges_channels(output) and (lost := output.lost_channels):
        more = " and more" * (len(lost) > _CHANNELS_SHOWN)
        lines.append(f"lost channels: {', '.join(map(str, lost[:_CHANNELS_SHOWN]))}{more}")
    if has_data and output.kind != "language":
        numbers = ", ".join(str(worst["sample"]) for worst in output.worst_samples)
        lines.append(f"worst samples, counted from 0: {numbers}")
    say(f"output   {output.name}: {lines[0]}")
    for line in lines[1:]:
        say(f"         {line}")


def show(report: Report, page: Path | None, as_json: bool, every_layer: bool) -> None:
    if page is not None:
        with replacing(page) as file:
            file.write(report.to_html().encode(errors="replace"))
    if as_json:
        print_json(report.to_dict())
        return
    before, after = size_text(report.input_bytes), size_text(report.output_bytes)
    bits = "" if report.bits is None else f", {report.bits:.2f} bits a weight"
    say(f"size     {before} -> {after} ({report.output_bytes / report.input_bytes:.1%}){bits}")
    for weights in sorted({layer.weights for layer in report.layers} - {"float", "unknown"}):
        counts = Counter(layer.op for layer in report.layers if layer.weights == weights)
        say(f"{weights:<8} {', '.join(f'{count} {op}' for op, count in counts.items())}")
    for layer in report.layers:
        if layer.reason is not None:
            say(f"float    {layer.name} {layer.shape}: {layer.reason}")
    if cures := Counter(cure for layer in report.layers for cure in layer.cures):
        say(f"cures    {', '.join(f'{cure} in {count}' for cure, count in cures.items())}")
    if report.cache == "int8":
        say("cache    int8, with a scale for each head of each token")
    if report.seed is not None:
        say(f"text     written by the model, from the seed {report.seed}")
    if search := report.search:
        say(f"search   raised {search['raised_layers']} layers, and wrote {search['rules']}")
        cosine, count = search["held_out_cosine"], search["held_out_samples"]
        say(f"         cosine {cosine:.5f} on {count} samples that it did not use")
    for output in report.outputs:
        _print_output(output, report.checked_on == "data")
    say(f"verdict  {report.verdict}" + f", on {extent_of(report)}" * bool(report.checked_on))
    for line in report.problems + [advice_on(report)] * (report.verdict != "good"):
        say(f"         {line}")
    if every_layer or report.blamed:
        ranked = sorted(report.layers, key=lambda layer: -(layer.effect or 0))
        say()
        header = ["layer", "weights", "SNR dB", "effect", "outlier", "size", "ms"]
        print_table(header, map(_layer_row, ranked if every_layer else report.blamed))
