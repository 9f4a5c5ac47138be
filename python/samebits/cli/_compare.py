from typing import Annotated

import typer

from samebits.cli._common import Column, Json, Revision, working
from samebits.cli._report import Data, Page, check_page, show
from samebits.quantizer.reports import compare as comparing


def compare(
    source: Annotated[
        str,
        typer.Argument(
            metavar="FLOAT", help="The float model: an ONNX file, a folder, or a Hugging Face name."
        ),
    ],
    quantized: Annotated[
        str, typer.Argument(metavar="QUANTIZED", help="The quantized model that was made from it.")
    ],
    data: Data = None,
    column: Column = None,
    page: Page = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Show what a quantized model loses, and in which layers."""
    check_page(page)
    with working("comparing"):
        report = comparing.compare(source, quantized, data, column=column, revision=revision)
    show(report, page, as_json, every_layer=True)
