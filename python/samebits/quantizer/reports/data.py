"""The samples that a model is fitted and judged on."""

import os
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits.data.decoder_inputs import is_cache, takes_cache
from samebits.data.samples import Data, batched, read_samples
from samebits.data.tokenizer import has_tokenizer
from samebits.models.model import Model
from samebits.quantizer.reports.sentences import CHECKING, FITTING
from samebits.runtime.session import Port, as_feeds

Batch = dict[str, Array]

# A model is run layer by layer on one chunk of batches at a time. These limit a chunk's size.
_MOST_TOKENS = 8192
_MOST_BYTES = 16 << 20
_MOST_BATCHES = 1024
_FEWEST_SAMPLES = 16
_FEWEST_TOKENS = 512


def tokens_in(batch: Batch) -> int:
    return batch["input_ids"].size if "input_ids" in batch else 0


def samples_in(batch: Batch) -> int:
    return next((len(array) for array in batch.values() if array.ndim), 1)


def bytes_in(batch: Batch) -> int:
    return sum(array.nbytes for array in batch.values())


def chunks(batches: Iterable[Batch], most_tokens: int = _MOST_TOKENS) -> Iterator[list[Batch]]:
    """Groups copies of the batches, since callers reuse their arrays, in chunks of bounded size."""
    copies = ({name: array.copy() for name, array in batch.items()} for batch in batches)
    return batched(copies, _MOST_BATCHES, (tokens_in, most_tokens), (bytes_in, _MOST_BYTES))


class Ports:
    """A model with its inputs, and the outputs that are judged. No weight is loaded."""

    def __init__(self, model: Model) -> None:
        self.model, graph = model, model.graph()
        self.stored_bytes = graph.stored_bytes
        self.inputs = [Port(*port) for port in graph.inputs()]
        self.is_decoder = takes_cache(self.inputs)
        names = dict.fromkeys(name for name, *_ in graph.outputs())
        self.outputs = [name for name in names if not (self.is_decoder and is_cache(name))]


class Samples:
    """The user's data; without any, built-in texts if the model takes texts; or nothing."""

    def __init__(self, data: Data | None, ports: Ports, column: str | None) -> None:
        if data is None and column is not None:
            raise InvalidValueError(f"column is {column!r}, but there is no data")
        self._data, self.ports, self._column = data, ports, column
        self._rest: Iterator[Batch] | None = None
        self._all: list[Batch] = []
        # The start of the data, which the cures learn from.
        self.first: list[Batch] = []
        if data is not None:
            self._rest = self._read(data)
            self.first = next(chunks(self._rest))
        elif has_tokenizer(ports.model):
            try:
                self.first, self._all = list(self._read(FITTING)), list(self._read(CHECKING))
            except (ModelError, InvalidValueError):
                self.first = []  # the model takes other inputs beside texts
        self.source = "data" if data is not None else "built-in sentences" if self.first else None

    def _read(self, data: Data) -> Iterator[Batch]:
        inputs = self.ports.inputs
        for feeds in read_samples(data, self.ports.model, inputs, self._column):
            yield as_feeds(feeds, {port.name: port.dtype for port in inputs})

    def keep_all(self) -> None:
        """Holds the data in memory if it can be read only once, as a generator can."""
        if self._rest is not None and not self._can_reopen():
            self._all = [batch for chunk in chunks(self.stream()) for batch in chunk]

    def _can_reopen(self) -> bool:
        if isinstance(self._data, str | os.PathLike):
            return Path(self._data).is_dir() or Path(self._data).is_file()
        return isinstance(self._data, list | tuple)

    def stream(self) -> Iterator[Batch]:
        """All the data. A generator that has been read already gives only its first batches."""
        if self._data is None or self._all:
            return iter(self._all)
        rest, self._rest = self._rest, None
        if rest is not None:
            return chain(self.first, rest)
        return self._read(self._data) if self._can_reopen() else iter(self.first)

    def warn_if_few(self) -> None:
        count, tokens = sum(map(samples_in, self.first)), sum(map(tokens_in, self.first))
        is_all = self._data is not None and sum(map(bytes_in, self.first)) < _MOST_BYTES
        if is_all and count < _FEWEST_SAMPLES and tokens < _FEWEST_TOKENS:
            log.warning(
                "the data has only %d samples, which is too little to calibrate or judge on; "
                "give 100 or so",
                count,
            )
