from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Literal

import typer

from samebits._base.array_files import read_one_array
from samebits._base.files import check_not_an_input
from samebits.cli._common import (
    Column,
    Json,
    MaxLength,
    Model,
    Revision,
    Threads,
    check_output_name,
    print_json,
    progress_bar,
    say,
    working,
)
from samebits.data.texts import open_texts
from samebits.models.model import open_model
from samebits.tasks.embedding_job import EmbeddingJob


def embed(
    model: Model,
    texts: Annotated[
        Path,
        typer.Argument(
            metavar="TEXTS",
            help="One text a line, or .csv, .tsv, .jsonl or .parquet; - reads stdin.",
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
        Path | None,
        typer.Option(help="An .npy file of float vectors that sets the range of int8 codes."),
    ] = None,
    max_length: MaxLength = None,
    restart: Annotated[
        bool, typer.Option("--restart", help="Discards what a stopped run left, and starts again.")
    ] = False,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Embed texts: row i of the output is text i of the input.

    If the job is interrupted, run the same command again. It resumes, and gives the same bytes.
    """
    with open_texts(texts, column) as records:
        files = open_model(model, revision)
        check_not_an_input(output, texts, files.path, ranges or texts)
        check_output_name(output, ".npy")
        with working("reading"):
            job = EmbeddingJob(
                files,
                records,
                pooling=pooling,
                max_length=max_length,
                prompt=prompt,
                prompt_name=prompt_name,
                precision=precision,
                ranges=None if ranges is None else read_one_array(ranges),
                threads=threads,
            )
        with progress_bar("embedding", job.count) as start:
            summary = job.run(output, restart, start)
    digest = summary.digest[:16]
    if as_json:
        print_json(
            {"output": str(output), "precision": precision, **asdict(summary), "digest": digest}
        )
    else:
        unit = "" if precision == "float32" else f" bytes ({precision})"
        count, size = summary.texts, summary.dimensions
        say(f"wrote {output}: {count} vectors of {size}{unit}, digest {digest}")
