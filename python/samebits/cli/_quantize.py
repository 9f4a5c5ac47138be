from collections import Counter
from pathlib import Path
from typing import Annotated, Literal

import typer

from samebits._quantize_model import quantize_model
from samebits.cli._common import Column, Json, Model, Revision, print_json, say, size_text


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
    weights: Annotated[Literal["int8"], typer.Option(help="The weights' type.")] = "int8",
    activations: Annotated[
        Literal["dynamic"], typer.Option(help="dynamic: a scale for each token, at run time.")
    ] = "dynamic",
    data: Annotated[
        Path | None,
        typer.Option(help="Texts or an .npz file of inputs, to measure the cosine to float on."),
    ] = None,
    column: Column = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantize a float model into a standard ONNX file."""
    report = quantize_model(
        model, output, weights, activations, data, column=column, revision=revision
    )
    if as_json:
        print_json(report.to_dict())
        return
    counts = Counter(layer.op for layer in report.layers if layer.reason is None)
    share = report.output_bytes / report.input_bytes
    say(f"wrote    {report.output}")
    before, after = size_text(report.input_bytes), size_text(report.output_bytes)
    say(f"size     {before} -> {after} ({share:.1%})")
    say(f"{weights:<8} {', '.join(f'{count} {op}' for op, count in counts.items())}")
    for layer in report.layers:
        if layer.reason is not None:
            say(f"float    {layer.name} {layer.shape}: {layer.reason}")
    if report.cosine_mean is None:
        say("cosine   unchecked; give --data to compare with the float model")
    else:
        say(f"cosine   mean {report.cosine_mean:.5f}, worst {report.cosine_min:.5f}")
