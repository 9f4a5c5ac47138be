from pathlib import Path
from typing import Annotated, Literal

import typer

from samebits.cli._common import Column, Json, Model, Revision, say, working
from samebits.cli._report import Data, Page, check_page, show
from samebits.quantizer.quantize import quantize_model
from samebits.rules.rules_file import WEIGHT_FORMATS

WeightFormat = Literal[WEIGHT_FORMATS]  # type: ignore[valid-type]


def quantize(
    model: Model,
    output: Annotated[
        Path,
        typer.Option(
            "--output",
            "-o",
            help="A file that ends in .onnx, or a folder, which also gets the tokenizer.",
        ),
    ],
    weights: Annotated[WeightFormat, typer.Option(help="The weights' format.")] = "int8",
    activations: Annotated[
        Literal["dynamic", "static", "float"],
        typer.Option(
            help="dynamic: int8, scaled at run time; static: scaled once, on --data, which is "
            "fastest for convolutions; float: only the weights shrink."
        ),
    ] = "dynamic",
    data: Data = None,
    column: Column = None,
    rules: Annotated[
        Path | None, typer.Option(help="A TOML file of [[rule]] tables, for single layers.")
    ] = None,
    min_cosine: Annotated[
        float | None,
        typer.Option(help="Raises layers' precision until the mean cosine on --data reaches this."),
    ] = None,
    cures: Annotated[
        str | None,
        typer.Option(
            help="Some of smooth,bias,gptq, or none. By default the first two, and with --data "
            "also gptq for weights under 8 bits."
        ),
    ] = None,
    page: Page = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantize a float model into a standard ONNX file, and check it."""
    check_page(page)
    with working("quantizing"):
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
        )
    if not as_json:
        say(f"wrote    {report.output}")
    show(report, page, as_json, every_layer=False)
