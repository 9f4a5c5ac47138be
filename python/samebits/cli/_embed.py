import hashlib
from pathlib import Path
from typing import Annotated, Literal

import numpy as np
import typer

from samebits._array_stream import read_one_array
from samebits._embedder import Embedder
from samebits._files import check_not_an_input, replacing
from samebits._model_files import find_model
from samebits._texts import read_texts
from samebits.cli._common import (
    Column,
    Json,
    MaxLength,
    Model,
    Revision,
    Threads,
    print_json,
    progress_bar,
    say,
)


def embed(
    model: Model,
    texts: Annotated[
        Path,
        typer.Argument(
            metavar="TEXTS", help="One text a line, or .csv, .tsv or .jsonl; - reads stdin."
        ),
    ],
    output: Annotated[
        Path,
        typer.Option("--output", "-o", help="The .npy file to write, with a row for each text."),
    ],
    column: Column = None,
    pooling: Annotated[
        Literal["mean", "cls", "max", "last"] | None,
        typer.Option(help="Overrides the model's pooling."),
    ] = None,
    prompt: Annotated[str | None, typer.Option(help="Text to put before each text.")] = None,
    prompt_name: Annotated[
        str | None, typer.Option(help="One of the prompts in the model's config.")
    ] = None,
    precision: Annotated[
        Literal["float32", "int8", "uint8", "binary", "ubinary"],
        typer.Option(help="A float, a byte or a bit for each value."),
    ] = "float32",
    ranges: Annotated[
        Path | None, typer.Option(help="An .npy file of float vectors, which int8 codes then span.")
    ] = None,
    max_length: MaxLength = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Embed texts: row i of the output is text i of the input."""
    lines = read_texts(texts, column)
    files = find_model(model, revision)
    check_not_an_input(output, texts, files.onnx, ranges or texts)
    spanned = None if ranges is None else read_one_array(ranges)
    embedder = Embedder(files, pooling=pooling, max_length=max_length, threads=threads)
    with replacing(output) as file, progress_bar("embedding", len(lines)) as advance:
        vectors = embedder.encode(
            lines,
            prompt=prompt,
            prompt_name=prompt_name,
            precision=precision,
            ranges=spanned,
            progress=advance,
        )
        np.save(file, vectors)
    digest = hashlib.sha256(vectors.data).hexdigest()[:16]
    count, size = vectors.shape
    if as_json:
        print_json(
            {
                "output": str(output),
                "texts": count,
                "dimensions": size,
                "precision": precision,
                "truncated": embedder.truncated,
                "digest": digest,
            }
        )
    else:
        unit = "" if precision == "float32" else f" bytes ({precision})"
        say(f"wrote {output}: {count} vectors of {size}{unit}, digest {digest}")
