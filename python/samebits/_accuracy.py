"""Compares a quantized model's outputs with the float model's, on the user's data."""

from collections.abc import Iterable
from pathlib import Path

import numpy as np

from samebits._arrays import Array, PathArgument
from samebits._errors import InvalidValueError
from samebits._model_files import ModelFiles
from samebits._samples import Feeds as Feeds
from samebits._samples import read_samples
from samebits._session import Session


def cosines(a: Array, b: Array) -> Array:
    """One for each row. Equal rows give 1, even of zeros; one that is not finite gives 0."""
    x, y = a.astype(np.float64), b.astype(np.float64)
    with np.errstate(all="ignore"):
        result = (x * y).sum(axis=1) / np.sqrt((x * x).sum(axis=1) * (y * y).sum(axis=1))
    equal = (x == y).all(axis=1)
    return np.where(equal, 1.0, np.nan_to_num(result, nan=0.0, posinf=0.0, neginf=0.0))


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
        for feeds in read_samples(data, files, reference.get_inputs(), column)
        for expected, actual in zip(
            reference.run(None, feeds), candidate.run(None, feeds), strict=True
        )
        if expected.dtype.kind == "f" and expected.size
    ]
    if not found:
        raise InvalidValueError("the model has no float output to compare")
    return np.concatenate(found)
