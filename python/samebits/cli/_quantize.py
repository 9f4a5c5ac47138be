"""The two commands that end in a report: quantize and compare."""

from pathlib import Path
from typing import Literal

from typer import Argument, Option

from samebits.cli._options import Column, Json, Model, Revision, Threads
from samebits.cli._output import say
from samebits.cli._report import (
    CheckSamples,
    Data,
    Page,
    PairColumn,
    check_page,
    show,
    showing_stages,
)
from samebits.quantizer.quantize import quantize_model
from samebits.quantizer.reports.compare import compare as compare_models
from samebits.rules.rules_file import WEIGHT_FORMATS

WeightFormat = Literal[WEIGHT_FORMATS]  # type: ignore[valid-type]


def quantize(
    model: Model,
    output: Path = Option(
        ...,
        "--output",
        "-o",
        help="A file that ends in .onnx, or a folder, which also gets the tokenizer.",
    ),
    weights: WeightFormat = Option("int8", help="The weights' format."),
    activations: Literal["dynamic", "static", "float"] = Option(
        "dynamic",
        help="dynamic: int8, scaled at run time; static: scaled once, on --data, which is "
        "fastest for convolutions; float: only the weights shrink.",
    ),
    data: Data = None,
    column: Column = None,
    pair_column: PairColumn = None,
    check_samples: CheckSamples = None,
    rules: Path | None = Option(None, help="A TOML file of [[rule]] tables, for single layers."),
    min_cosine: float | None = Option(
        None, help="Raises layers' precision until the mean cosine on --data reaches this."
    ),
    cures: str | None = Option(
        None,
        help="Some of smooth,bias,gptq, or none. By default the first two, and with --data "
        "also gptq for weights under 8 bits.",
    ),
    page: Page = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantize a float model into a standard ONNX file, and check it."""
    check_page(page)
    with showing_stages("reading") as progress:
        report = quantize_model(
            model,
            output,
            weights,
            activations,
            data,
            rules or (),
            min_cosine=min_cosine,
            cures=cures,
            examine=page is not None,
            column=column,
            revision=revision,
            pair_column=pair_column,
            check_samples=check_samples,
            threads=threads,
            progress=progress,
        )
    if not as_json:
        say(f"wrote    {report.output}")
    show(report, page, as_json, every_layer=False)


def compare(
    source: str = Argument(
        metavar="FLOAT", help="The float model: an ONNX file, a folder, or a Hugging Face name."
    ),
    quantized: str = Argument(
        metavar="QUANTIZED", help="The quantized model that was made from it."
    ),
    data: Data = None,
    column: Column = None,
    pair_column: PairColumn = None,
    check_samples: CheckSamples = None,
    page: Page = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show what a quantized model loses, and in which layers."""
    check_page(page)
    with showing_stages("reading") as progress:
        report = compare_models(
            source,
            quantized,
            data,
            column=column,
            revision=revision,
            pair_column=pair_column,
            check_samples=check_samples,
            threads=threads,
            progress=progress,
        )
    show(report, page, as_json, every_layer=True)
