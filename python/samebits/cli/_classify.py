import heapq
import json
import os
import select
import sys
import textwrap
from collections.abc import Iterable, Iterator
from itertools import chain, tee
from pathlib import Path
from typing import Any, Literal

from typer import Argument, BadParameter, Option

from samebits._base.errors import FileError, InvalidValueError, log
from samebits._base.progress import progress_bar
from samebits.cli._options import (
    BatchSize,
    Column,
    Json,
    MaxLength,
    Model,
    Prompt,
    PromptName,
    Revision,
    Threads,
)
from samebits.cli._output import printable
from samebits.data.images import has_image_suffix, images_in
from samebits.data.samples import batched
from samebits.data.texts import SUFFIXES, stream_texts
from samebits.tasks.classifier import Classifier, Prediction

# A chunk's texts are sorted by length into batches. Only one chunk is in memory.
_CHUNK_TEXTS = 256
_CHUNK_CHARACTERS = 2**19
# An input's position, the input, and its labels.
_Result = tuple[int, Any, list[Prediction]]


def _texts_in(argument: str, column: str | None) -> Iterable[str]:
    """The file's texts if the argument is spelled like a path, or else the argument itself."""
    path = Path(argument)
    exists = os.path.exists(argument)  # noqa: PTH110 (Path.exists raises on a long text)
    has_suffix = path.suffix.lower() in SUFFIXES
    if argument == "-" or column is not None or (exists and (has_suffix or os.sep in argument)):
        return stream_texts(path, column)
    if has_image_suffix(path) and exists:
        raise InvalidValueError(f"'{argument}' is an image, but the model takes texts")
    if has_suffix and len(argument.split()) == 1:
        raise FileError(f"there is no file '{argument}'; --text takes it as a text")
    if exists:
        log.warning("taking '%s' as a text; write ./%s for the file", argument, argument)
    return [argument]


def _read_pairs(inputs: list[str], column: str | None, second: str) -> Iterator[tuple[str, str]]:
    for name in inputs:
        if column is None or not Path(name).is_file():
            raise InvalidValueError(
                f"--pair-column needs --column, and a regular file, which '{name}' must be"
            )
        path = Path(name)
        yield from zip(stream_texts(path, column), stream_texts(path, second), strict=True)


def _chunks(items: Iterable[Any], reads_stdin: bool) -> Iterator[list[Any]]:
    """A chunk also ends when standard input has nothing more yet, so no result waits for it."""

    def characters(item: str | tuple[str, str]) -> int:
        return len(item) if isinstance(item, str) else sum(map(len, item))

    def would_wait(_: object) -> bool:
        return reads_stdin and not select.select([sys.stdin], [], [], 0)[0]

    return batched(items, _CHUNK_TEXTS, (characters, _CHUNK_CHARACTERS), (would_wait, 1))


def _best_first(results: Iterable[_Result], most: int | None) -> list[_Result]:
    def loss(result: _Result) -> float:
        return -result[2][0]["score"]

    return sorted(results, key=loss) if most is None else heapq.nsmallest(most, results, loss)


def _print(results: Iterable[_Result], as_json: bool, shows_position: bool) -> None:
    if as_json:
        _print_json(results)
        return
    for index, item, labels in results:
        shown = item if isinstance(item, tuple) else [item]
        for found in labels:
            label = f"#{index}" if shows_position else found["label"]
            print("\t".join(map(printable, [f"{found['score']:.4f}", label, *shown])), flush=True)


def _print_json(results: Iterable[_Result]) -> None:
    """One list, an element at a time."""
    opening = "["
    for index, item, labels in results:
        element = json.dumps({"index": index, "input": item, "labels": labels}, indent=2)
        print(f"{opening}\n{textwrap.indent(element, '  ')}", end="", flush=True)
        opening = ","
    print("[]" if opening == "[" else "\n]")


def classify(
    model: Model,
    inputs: list[str] = Argument(
        metavar="INPUT",
        help="Images or folders of them; or texts, or files of texts (- reads stdin).",
    ),
    query: str | None = Option(
        None, help="Pairs this with each text, and lists the best match first."
    ),
    column: Column = None,
    pair_column: str | None = Option(None, help="The column that holds each pair's second text."),
    are_texts: bool = Option(False, "--text", help="Takes each INPUT as a text, never as a file."),
    top_k: int | None = Option(
        None,
        min=1,
        help="Labels for each input: by default 1, or all with --json. "
        "With --query, the matches to list: by default all.",
    ),
    activation: Literal["softmax", "sigmoid", "none"] | None = Option(
        None, help="Overrides what turns the model's logits into scores."
    ),
    prompt: Prompt = None,
    prompt_name: PromptName = None,
    max_length: MaxLength = None,
    batch_size: BatchSize = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Classify texts or images, or rank texts for a query.

    Each line of the result has a score, a label and the input, separated by tabs. Without
    --query, lines are printed as they are computed.
    """
    if pair_column is not None and (query is not None or are_texts):
        raise BadParameter("--pair-column goes with neither --query nor --text")
    classifier = Classifier(
        model, activation=activation, max_length=max_length, threads=threads, revision=revision
    )
    prefix = classifier._choose_prompt(prompt, prompt_name)
    items: Iterable[Any]
    if classifier.takes_images:
        if are_texts or (query, column, pair_column) != (None, None, None):
            raise BadParameter("the model takes images, so options for texts do not apply")
        items = [str(image) for name in inputs for image in images_in(Path(name))]
    elif pair_column is not None:
        items = _read_pairs(inputs, column, pair_column)
    else:
        items = inputs if are_texts else chain(*(_texts_in(name, column) for name in inputs))
    total = len(items) if isinstance(items, list) else None
    # `shown` lags behind by at most a chunk, which tee holds meanwhile.
    shown, given = tee(items)
    if query is not None:
        classifier._check_ranks(query)
        given = ((query, text) for text in given)
    chunks = _chunks(given, reads_stdin="-" in inputs and not are_texts)
    kept = top_k or (None if as_json else 1)
    # Lines that may reach the terminal show the progress themselves, and would break up a bar.
    with progress_bar("classifying", total, query is not None or sys.stdout.seekable()) as start:
        predictions = classifier._stream(chunks, prefix, kept, batch_size, start(0))
        results: Iterable[_Result] = (
            (index, next(shown), labels) for index, labels in enumerate(predictions)
        )
        if query is None:
            _print(results, as_json, shows_position=False)
            return
        results = _best_first(results, top_k)
    _print(results, as_json, shows_position=True)
