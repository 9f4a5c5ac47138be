"""Checks the keywords that users of sentence-transformers bring to Embedder and Classifier."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from samebits._base.arrays import as_optional_int
from samebits._base.errors import InvalidTypeError, check_type, check_value
from samebits._base.progress import Progress, progress_bar


class Foreign(NamedTuple):
    """A keyword for a choice that samebits does not offer."""

    advice: str
    # The values that ask for what samebits does anyway, as str() writes them.
    accepted: tuple[str, ...] = ("None",)


_DEVICE = Foreign("samebits runs on the CPU, with threads= threads", ("None", "cpu"))
_ACTIVATION = "give Classifier activation='softmax', 'sigmoid' or 'none'"
_ARRAY = "the result is a NumPy array, which torch.from_numpy takes"

OF_CONSTRUCTORS = {
    "device": _DEVICE,
    "trust_remote_code": Foreign("samebits never runs a model's own code", ("None", "False")),
    "cache_folder": Foreign("set the variable HF_HUB_CACHE"),
    "token": Foreign("set the variable HF_TOKEN"),
    "local_files_only": Foreign("set the variable HF_HUB_OFFLINE=1", ("None", "False")),
    "prompts": Foreign("give prompt= to each call"),
    "default_prompt_name": Foreign("give prompt_name= to each call"),
}
OF_CLASSIFIER = OF_CONSTRUCTORS | {"activation_fn": Foreign(_ACTIVATION)}
OF_ENCODE = {
    "device": _DEVICE,
    "convert_to_numpy": Foreign(_ARRAY, ("True",)),
    "convert_to_tensor": Foreign(_ARRAY, ("False",)),
    "output_value": Foreign("Session gives each token's vector", ("sentence_embedding",)),
}
OF_PREDICT = {
    "device": _DEVICE,
    "activation_fn": Foreign(_ACTIVATION),
    "apply_softmax": Foreign(_ACTIVATION),
    "convert_to_numpy": Foreign("the result is a list of dictionaries"),
    "convert_to_tensor": Foreign("the result is a list of dictionaries", ("False",)),
}


def check_foreign(function: str, given: Mapping[str, Any], known: Mapping[str, Foreign]) -> None:
    for name, value in given.items():
        if name not in known:
            raise InvalidTypeError(f"{function} has no keyword {name!r}; see help(sb.{function})")
        if str(value) not in known[name].accepted:
            raise InvalidTypeError(
                f"{function} does not take {name}={value!r}; {known[name].advice}"
            )


def as_limit(value: Any, name: str) -> int | None:
    limit = as_optional_int(value, name)
    check_value(name, limit, limit is None or limit >= 1, "at least 1, or None")
    return limit


def is_set(flag: Any, name: str) -> bool:
    check_type(name, flag, int | np.bool_ | None, "True or False")
    return bool(flag)


@contextmanager
def reporting(
    title: str, total: int | None, show_progress_bar: Any, progress: Any
) -> Iterator[list[Progress]]:
    """Yields the functions to call with the number of inputs in each finished batch."""
    if progress is not None:
        check_type("progress", progress, Callable, "a function that takes a count, or None")
    with progress_bar(title, total, is_set(show_progress_bar, "show_progress_bar")) as start:
        yield [start(0)] if progress is None else [start(0), progress]
