import os
from contextlib import suppress
from pathlib import Path
from typing import Literal

import numpy as np
from typer import Argument, Option

from samebits._base.array_files import read_one_array
from samebits._base.arrays import Array
from samebits._base.files import check_not_an_input
from samebits._base.progress import progress_bar
from samebits.cli._options import (
    BatchSize,
    Column,
    Json,
    MaxLength,
    Model,
    Prompt,
    PromptName,
    Restart,
    Revision,
    Threads,
)
from samebits.cli._output import check_output_name, print_json, say, working
from samebits.data.texts import open_texts
from samebits.tasks.embedder import PUBLISHER
from samebits.tasks.embedding_job import EmbeddingJob
from samebits.tasks.modules import open_published


def _read_ranges(argument: Path) -> Array:
    with suppress(ValueError):
        if not os.path.lexists(argument):
            return np.array(float(str(argument)))
    return read_one_array(argument)


def embed(
    model: Model,
    texts: Path = Argument(
        metavar="TEXTS", help="One text a line, or .csv, .tsv, .jsonl or .parquet; - reads stdin."
    ),
    output: Path = Option(
        ..., "--output", "-o", help="The .npy file to write, with a row for each text."
    ),
    column: Column = None,
    pooling: Literal["mean", "cls", "max", "last"] | None = Option(
        None, help="Overrides the model's pooling."
    ),
    prompt: Prompt = None,
    prompt_name: PromptName = None,
    truncate_dim: int | None = Option(None, min=1, help="Keeps this many of each vector's values."),
    normalize_embeddings: bool = Option(
        False, "--normalize-embeddings", help="Scales each vector to length 1, after cutting it."
    ),
    precision: Literal["float32", "int8", "uint8", "binary", "ubinary"] = Option(
        "float32", help="A float, a byte or a bit for each value."
    ),
    ranges: Path | None = Option(
        None,
        metavar="NUMBER|FILE",
        help="The largest value that int8 codes hold; or an .npy file of float vectors that gives "
        "each dimension its own range, whose codes must be decoded before they are scored.",
    ),
    max_length: MaxLength = None,
    restart: Restart = False,
    batch_size: BatchSize = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Embed texts: row i of the output is text i of the input.

    If the job is interrupted, run the same command again. It resumes, and gives the same bytes.
    """
    with open_texts(texts, column) as records:
        files = open_published(model, revision, PUBLISHER)
        check_not_an_input(output, texts, files.path, ranges or texts)
        check_output_name(output, ".npy")
        with working("reading"):
            loading = {"pooling": pooling, "max_length": max_length, "threads": threads}
            encoding = {
                "prompt": prompt,
                "prompt_name": prompt_name,
                "truncate_dim": truncate_dim,
                "normalize_embeddings": normalize_embeddings,
                "precision": precision,
                "ranges": None if ranges is None else _read_ranges(ranges),
                "batch_size": batch_size,
            }
            job = EmbeddingJob(files, records, loading, encoding)
        with progress_bar("embedding", job.count) as start:
            summary = job.run(output, restart, start)
    if as_json:
        print_json({"output": str(output), "precision": precision, **summary._asdict()})
    else:
        unit = "" if precision == "float32" else f" bytes ({precision})"
        count, size, digest = summary.texts, summary.dimensions, summary.digest
        say(f"wrote {output}: {count} vectors of {size}{unit}, digest {digest}")
