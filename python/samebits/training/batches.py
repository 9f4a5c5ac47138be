"""Calibration data: how a batch becomes the arguments of a call, and how much of it is kept."""

import inspect
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits._base.errors import InvalidTypeError, InvalidValueError

# GPTQ gains little from more rows than this, and each kept batch is alive while it runs.
_ENOUGH_ROWS = 8192
_MOST_ELEMENTS = 3 << 24
_MOST_BATCHES = 128


class Batch(NamedTuple):
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]


def _as_batch(item: Any, parameters: Sequence[inspect.Parameter]) -> Batch:
    """Leaves out labels, and whatever else the model does not take."""
    if isinstance(item, Mapping):
        names = {parameter.name for parameter in parameters}
        takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)
        taken = [key for key in item if key in names] or list(item) * takes_any
        if taken:
            return Batch((), {key: item[key] for key in taken if key != "labels"})
    if not isinstance(item, tuple | list) or hasattr(item, "_fields"):
        return Batch((item,), {})
    if item and isinstance(item[0], Mapping):
        return _as_batch(item[0], parameters)
    needed = [
        parameter
        for parameter in parameters
        if parameter.default is parameter.empty
        and parameter.kind <= parameter.POSITIONAL_OR_KEYWORD
    ]
    return Batch(tuple(item[: max(len(needed), 1)]), {})


def batches_in(data: Any, forward: Callable[..., Any]) -> Iterator[Batch]:
    """One array or dictionary stands for a list of one batch."""
    items = [data] if hasattr(data, "shape") or isinstance(data, Mapping) else data
    if isinstance(items, str | bytes) or not hasattr(items, "__iter__"):
        raise InvalidTypeError(
            f"data is {type(data).__name__}; it must be a DataLoader, or any iterable of batches"
        )
    parameters = list(inspect.signature(forward).parameters.values())
    return (_as_batch(item, parameters) for item in items)


class Calibration:
    """The first batches, as many as `convert` needs. It is equal only to itself."""

    def __init__(self) -> None:
        self.batches: list[Batch] = []
        self._rows = self._elements = 0

    @property
    def is_full(self) -> bool:
        has_enough = self._rows >= _ENOUGH_ROWS or self._elements >= _MOST_ELEMENTS
        return has_enough or len(self.batches) >= _MOST_BATCHES

    def add(self, batch: Batch, inputs: Sequence[tuple[int, int]]) -> None:
        """`inputs` has the rows and the depth of each product in the batch's run."""
        rows, depth = max(inputs, key=math.prod, default=(0, 0))
        if rows * depth > 0 and not self.is_full:
            self.batches.append(batch)
            mask = real_rows(batch, rows)
            self._rows += rows if mask is None else int(mask.sum())
            self._elements += rows * depth

    def check_not_empty(self) -> None:
        if not self.batches:
            raise InvalidValueError(
                "the calibration data is empty: no batch brought a row to any layer. Pass a "
                "DataLoader or a list with at least one batch; an iterator can be read only once"
            )


def real_rows(batch: Batch, rows: int) -> Any:
    """Which of a layer's rows are no padding, if the batch's attention_mask has one for each."""
    mask = np.asarray(batch.keywords.get("attention_mask", ()))
    return mask.reshape(-1) != 0 if mask.ndim == 2 and mask.size == rows else None
