"""Compares a quantized model's outputs with the float model's, on the user's data."""

import os
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from samebits._arrays import Array, PathArgument
from samebits._errors import InvalidTypeError, InvalidValueError
from samebits._files import read_arrays
from samebits._model_files import ModelFiles
from samebits._session import Session
from samebits._texts import read_texts
from samebits._tokenizer import TextEncoder

Feeds = Mapping[str, Any]


def cosines(a: Array, b: Array) -> Array:
    """One for each row. Equal rows give 1, even of zeros; one that is not finite gives 0."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        result = (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))
    equal = (x == y).all(axis=1)
    return np.where(equal, 1.0, np.nan_to_num(result, nan=0.0, posinf=0.0, neginf=0.0))


def _samples(
    data: PathArgument | Iterable[Feeds], files: ModelFiles, session: Session, column: str | None
) -> Iterator[Feeds]:
    if not isinstance(data, str | os.PathLike):
        if isinstance(data, Mapping) or not isinstance(data, Iterable):
            raise InvalidTypeError(
                f"data is {type(data).__name__}; "
                f"it must be a path, or an iterable of {{input name: array}}"
            )
        yield from data
    elif Path(data).suffix.lower() == ".npz":
        yield read_arrays(Path(data))
    else:
        texts = read_texts(Path(data), column)
        encoder = TextEncoder(files, session.get_inputs(), None)
        for text in texts:
            yield encoder.pad([encoder.tokenize(text)])[0]


def _as_rows(output: Array, feeds: Feeds) -> Array:
    """A row for each sample, with padded positions set to zero."""
    mask = np.asarray(feeds.get("attention_mask", ()))
    if output.ndim == 3 and mask.shape == output.shape[:2]:
        output = np.where(mask[..., None] != 0, output, 0)
    return output.reshape(len(output) if output.ndim > 1 else 1, -1)


def measure_cosines(
    files: ModelFiles, quantized: Path, data: PathArgument | Iterable[Feeds], column: str | None
) -> Array:
    """The cosine of each sample of each floating output."""
    reference, candidate = Session(files.onnx), Session(quantized)
    found = [
        cosines(_as_rows(expected, feeds), _as_rows(actual, feeds))
        for feeds in _samples(data, files, reference, column)
        for expected, actual in zip(
            reference.run(None, feeds), candidate.run(None, feeds), strict=True
        )
        if expected.dtype.kind == "f" and expected.size
    ]
    if not found:
        raise InvalidValueError("data is empty, or the model has no float output to compare")
    return np.concatenate(found)
