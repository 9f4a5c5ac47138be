"""Turns texts into the inputs of a language model that has a cache, to calibrate or compare on."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice
from typing import Any

import numpy as np

from samebits._base.arrays import Array
from samebits._base.errors import ModelError
from samebits.data.tokenizer import PiecewiseTokenizer, load_tokenizer
from samebits.models.architectures import context_length
from samebits.models.model import Model
from samebits.runtime.session import Port

_WINDOW = 256


def is_cache(name: str) -> bool:
    return name.startswith(("past_key_values", "present"))


def takes_cache(inputs: Sequence[Port]) -> bool:
    return any(is_cache(port.name) for port in inputs)


def window_size(model: Model) -> int:
    return min(_WINDOW, context_length(model.config()) or _WINDOW)


def feeds_for(ids: Array, inputs: Sequence[Port], past: int = 0) -> dict[str, Array]:
    """`ids` is [batch, tokens]. The cache is empty: a caller with a past replaces it."""
    rows, tokens = ids.shape
    known = {
        "input_ids": ids,
        "attention_mask": np.ones((rows, past + tokens), ids.dtype),
        "position_ids": np.tile(past + np.arange(tokens), (rows, 1)),
        "use_cache_branch": np.array([past > 0]),
    }
    for port in inputs:
        shape: Any = port.shape or ()
        if is_cache(port.name) and len(shape) == 4 and all(type(n) is int for n in shape[1::2]):
            known[port.name] = np.zeros((rows, shape[1], 0, shape[3]), port.dtype.removeprefix("b"))
        elif port.name not in known:
            raise ModelError(f"the model takes '{port.name}', which cannot be made from texts")
    return {port.name: known[port.name] for port in inputs}


def windows_of(
    texts: Iterable[str], model: Model, inputs: Sequence[Port]
) -> Iterator[dict[str, Array]]:
    """Joins the texts as lines, and cuts the tokens into windows that each have an empty cache."""
    tokenizer = PiecewiseTokenizer(load_tokenizer(model))
    window = window_size(model)
    ids = chain.from_iterable(tokenizer.ids(f"{text}\n") for text in texts)
    while own := list(islice(ids, window)):
        yield feeds_for(np.array([own]), inputs)
