from pathlib import Path
from typing import Literal

from typer import Argument, Option

from samebits._base.array_files import read_one_array
from samebits._base.files import check_not_an_input
from samebits._base.progress import progress_bar
from samebits.cli._options import Column, Json, MaxLength, Model, Revision, Threads
from samebits.cli._output import check_output_name, print_json, say, working
from samebits.data.texts import open_texts
from samebits.models.model import open_model
from samebits.tasks.embedding_job import EmbeddingJob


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
    prompt: str | None = Option(None, help="Text to put before each text."),
    prompt_name: str | None = Option(None, help="One of the prompts in the model's config."),
    precision: Literal["float32", "int8", "uint8", "binary", "ubinary"] = Option(
        "float32", help="A float, a byte or a bit for each value."
    ),
    ranges: Path | None = Option(
        None, help="An .npy file of float vectors that sets the range of int8 codes."
    ),
    max_length: MaxLength = None,
    restart: bool = Option(
        False, "--restart", help="Discards what a stopped run left, and starts again."
    ),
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
            spans = None if ranges is None else read_one_array(ranges)
            options = {"pooling": pooling, "max_length": max_length, "threads": threads}
            job = EmbeddingJob(files, records, prompt, prompt_name, precision, spans, **options)
        with progress_bar("embedding", job.count) as start:
            summary = job.run(output, restart, start)
    if as_json:
        print_json({"output": str(output), "precision": precision, **summary._asdict()})
    else:
        unit = "" if precision == "float32" else f" bytes ({precision})"
        count, size, digest = summary.texts, summary.dimensions, summary.digest
        say(f"wrote {output}: {count} vectors of {size}{unit}, digest {digest}")
