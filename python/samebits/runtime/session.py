"""Runs ONNX models."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, PathArgument, as_array, as_int, as_optional_int, as_text
from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.models.model import Model
from samebits.models.resolve import open_model
from samebits.runtime.reloading import Reloading


class Port(NamedTuple):
    """An input or output. An axis is a size, a name, or None; so is an undeclared shape."""

    name: str
    dtype: str
    shape: tuple[int | str | None, ...] | None


def _convert(value: Any, name: str, dtype: str | None) -> Array:
    """Gives lists the model's dtype, and changes an array's only between integer types."""
    array = as_array(value, f"the input '{name}'")
    if dtype in (None, "bfloat16") or array.dtype == dtype:
        return array
    wanted = np.dtype(dtype)
    is_list = not hasattr(value, "dtype")
    if is_list and (wanted.kind == "f" or array.size == 0):
        return array.astype(wanted)
    if wanted.kind in "iub" and array.dtype.kind in "iub":
        converted = array.astype(wanted)
        if not np.array_equal(converted, array):
            raise InvalidValueError(
                f"the input '{name}' holds {array[converted != array][0]}, which the model's "
                f"{dtype} cannot"
            )
        return converted
    return array


def as_feeds(input_feed: Mapping[str, Any], dtypes: Mapping[str, str]) -> dict[str, Array]:
    if not isinstance(input_feed, Mapping):
        raise InvalidTypeError(
            f"input_feed is {type(input_feed).__name__}; it must map input names to arrays"
        )
    return {
        as_text(name, "an input name"): _convert(value, name, dtypes.get(name))
        for name, value in input_feed.items()
    }


def _as_seed(seed: Any) -> int:
    number = as_int(seed, "seed")
    if number < 0:
        raise InvalidValueError(f"seed is {number}; it must be 0 or more")
    return number


class Session(Reloading):
    """A float or quantized model, ready to run. Threads may share it.

    `path` is an ONNX file, a model's folder, or a Hugging Face name. `threads` defaults to
    SAMEBITS_THREADS, or else the CPUs that the process may use. With `skip_padding`, an output with
    a token axis holds zeros where `attention_mask` is 0, and those tokens cost nothing. A model's
    random operators draw from `seed`, and so give the same numbers in every run.
    """

    def __init__(
        self,
        path: PathArgument | Model,
        threads: int | None = None,
        *,
        backend: str | None = None,
        revision: str | None = None,
        skip_padding: bool = False,
        seed: int = 0,
    ) -> None:
        if not isinstance(skip_padding, bool):
            raise InvalidTypeError(f"skip_padding is {skip_padding!r}; it must be True or False")
        self._skip_padding = skip_padding
        self._seed = _as_seed(seed)
        model = open_model(path, revision)
        self._remember(
            model, threads=threads, backend=backend, skip_padding=skip_padding, seed=seed
        )
        backend = None if backend is None else as_text(backend, "backend")
        self._core = _core.Session(self._graph(model), as_optional_int(threads, "threads"), backend)
        model.check_unchanged()
        self._input_dtypes = {port.name: port.dtype for port in self.get_inputs()}
        if skip_padding and not self._core.has_padding_mask:
            raise InvalidValueError(
                "skip_padding needs an input attention_mask of [batch, tokens] in the model; "
                f"its inputs are {', '.join(self._input_dtypes)}"
            )

    def _graph(self, model: Model) -> _core.Graph:
        return model.graph()

    @property
    def backend(self) -> str:
        return self._core.backend

    @property
    def threads(self) -> int:
        return self._core.threads

    def get_inputs(self) -> list[Port]:
        return [Port(*port) for port in self._core.inputs()]

    def get_outputs(self) -> list[Port]:
        return [Port(*port) for port in self._core.outputs()]

    def run(
        self,
        output_names: Sequence[str] | None,
        input_feed: Mapping[str, Any],
        *,
        seed: int | None = None,
    ) -> list[Array]:
        """Returns the named outputs, or all of them for None. `seed` replaces the session's."""
        if output_names is not None and not isinstance(output_names, list | tuple):
            raise InvalidTypeError(
                f"output_names is {output_names!r}; it must be a list of names, or None"
            )
        names = [as_text(name, "an output name") for name in output_names or ()]
        own_seed = self._seed if seed is None else _as_seed(seed)
        return self._core.run(names, self._feeds(input_feed), self._skip_padding, own_seed)

    def _feeds(self, input_feed: Mapping[str, Any]) -> dict[str, Array]:
        return as_feeds(input_feed, self._input_dtypes)
