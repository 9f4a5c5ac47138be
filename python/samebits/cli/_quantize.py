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
from samebits.quantizer.destination import KINDS
from samebits.quantizer.quantize import quantize_model
from samebits.quantizer.reports.compare import compare as compare_models
from samebits.quantizer.targets.gguf import MIXES
from samebits.rules.rules_file import WEIGHT_FORMATS

WeightFormat = Literal[(*WEIGHT_FORMATS, *MIXES)]  # type: ignore[valid-type]
Kind = Literal[KINDS]  # type: ignore[valid-type]


def quantize(
    model: Model,
    output: Path = Option(
        ...,
        "--output",
        "-o",
        help="A file that ends in .onnx or .gguf, or a folder, which also gets the tokenizer.",
    ),
    to: Kind | None = Option(
        None, help="The kind of file. By default the output's ending, or else onnx."
    ),
    weights: WeightFormat = Option(
        "int8",
        metavar="FORMAT",
        help="The weights' format: int2 to int8, uint2 to uint8, trellis2 to trellis5, nf4, mxfp4, "
        "mxfp8, nvfp4, e4m3 or e5m2. For GGUF: q8_0, q6_k, q5_k_m, q5_k, q5_1, q5_0, q4_k_m, "
        "q4_k, q4_1, q4_0, iq4_nl, iq4_xs or mxfp4.",
    ),
    bits: float | None = Option(
        None,
        help="The file's size in bits a weight, such as 3.5. Each layer gets the format that loses "
        "least in that size.",
    ),
    activations: Literal["dynamic", "static", "float"] = Option(
        "dynamic",
        help="dynamic: int8, scaled at run time; static: scaled once, on --data, which is "
        "fastest for convolutions; float: only the weights shrink.",
    ),
    cache: Literal["float32", "int8"] = Option(
        "float32",
        help="For a language model's keys and values. int8 takes a quarter of float32's memory, "
        "and is faster in long texts.",
    ),
    attention: Literal["int16", "float32"] | None = Option(
        None,
        help="By default int16, which is faster and halves a language model's cache; beside float "
        "activations, float32.",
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
        help="Some of smooth,bias,gptq,rotate, or none. By default the first two, gptq for weights "
        "under 8 bits if there is --data or a language model, and rotate for a text embedder.",
    ),
    seed: int = Option(
        0,
        min=0,
        help="For the text that a language model writes to be calibrated on, without --data.",
    ),
    page: Page = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Quantize a float model into standard ONNX, GGUF or compressed-tensors, and check it."""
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
            bits=bits,
            seed=seed,
            cache=cache,
            to=to,
            attention=attention,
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
