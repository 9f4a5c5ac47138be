import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

from typer import Argument, BadParameter, Option

from samebits._base.errors import FileError, InvalidValueError, log
from samebits._base.progress import progress_bar
from samebits.cli._options import Column, Json, MaxLength, Model, Revision, Threads
from samebits.cli._output import print_json, printable
from samebits.data.images import has_image_suffix, images_in
from samebits.data.texts import SUFFIXES, read_texts
from samebits.tasks.classifier import Classifier


def _texts_in(argument: str, column: str | None) -> list[str]:
    """The file's texts if the argument is spelled like a path, or else the argument itself."""
    path = Path(argument)
    exists = os.path.exists(argument)  # noqa: PTH110 (Path.exists raises on a long text)
    has_suffix = path.suffix.lower() in SUFFIXES
    if argument == "-" or column is not None or (exists and (has_suffix or os.sep in argument)):
        return read_texts(path, column)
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
        yield from zip(read_texts(Path(name), column), read_texts(Path(name), second), strict=True)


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
        None, min=1, help="Labels for each input; by default 1, or all with --json."
    ),
    activation: Literal["softmax", "sigmoid", "none"] | None = Option(
        None, help="Overrides what turns the model's logits into scores."
    ),
    max_length: MaxLength = None,
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Classify texts or images, or rank texts for a query.

    Each line of the result has a score, a label and the input, separated by tabs.
    """
    if pair_column is not None and (query is not None or are_texts):
        raise BadParameter("--pair-column goes with neither --query nor --text")
    classifier = Classifier(
        model, activation=activation, max_length=max_length, threads=threads, revision=revision
    )
    items: list[Any]
    if classifier.takes_images:
        if are_texts or (query, column, pair_column) != (None, None, None):
            raise BadParameter("the model takes images, so options for texts do not apply")
        items = [str(image) for name in inputs for image in images_in(Path(name))]
    elif pair_column is not None:
        items = list(_read_pairs(inputs, column, pair_column))
    else:
        items = inputs if are_texts else [t for name in inputs for t in _texts_in(name, column)]
    with progress_bar("classifying", len(items)) as start:
        predictions = classifier.predict(
            items if query is None else [(query, text) for text in items],
            top_k=None if query is not None else top_k or (None if as_json else 1),
            progress=start(0),
        )
    order = list(range(len(items)))
    if query is not None:
        if any(len(labels) > 1 for labels in predictions):
            raise InvalidValueError(
                f"--query ranks by a model's one score, and this one gives {len(predictions[0])}; "
                "classify pairs from a file with --column and --pair-column"
            )
        order.sort(key=lambda index: -predictions[index][0]["score"])
    if as_json:
        print_json([{"index": i, "input": items[i], "labels": predictions[i]} for i in order])
        return
    for index in order:
        shown = items[index] if isinstance(items[index], tuple) else [items[index]]
        for found in predictions[index]:
            label = found["label"] if query is None else f"#{index}"
            print("\t".join(map(printable, [f"{found['score']:.4f}", label, *shown])))
