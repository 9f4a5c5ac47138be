"""The samples that a model is fitted and judged on."""

from collections.abc import Iterable, Iterator

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits.data.samples import Data, Feeds, batched, bytes_in, can_reread, read_samples
from samebits.data.spread import Spread
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.sentences import FITTING
from samebits.runtime.session import as_feeds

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


def chunks(batches: Iterable[Batch], most_tokens: int = _MOST_TOKENS) -> Iterator[list[Batch]]:
    """Groups copies of the batches, since callers reuse their arrays, in chunks of bounded size."""
    copies = ({name: array.copy() for name, array in batch.items()} for batch in batches)
    return batched(copies, _MOST_BATCHES, (tokens_in, most_tokens), (bytes_in, _MOST_BYTES))


class Samples:
    """The user's data; without any, built-in texts if the model takes texts; or nothing."""

    def __init__(
        self, data: Data | None, ports: Ports, column: str | None, pair_column: str | None
    ) -> None:
        for name, value in (("column", column), ("pair_column", pair_column)):
            if data is None and value is not None:
                raise InvalidValueError(f"{name} is {value!r}, but there is no data")
        self._data, self.ports, self._columns = data, ports, (column, pair_column)
        self.can_reread = data is not None and can_reread(data)
        self._rest = None if data is None else self.read()
        # The start of the data, which the cures learn from.
        self.first = self.built_in(FITTING) if self._rest is None else next(chunks(self._rest))
        # What remains of data that can be read only once, and whether that is less than all.
        self._kept, self.is_cut_short = self.first, False
        self.source = "data" if data is not None else "built-in sentences" if self.first else None

    def as_batches(self, batches: Iterable[Feeds]) -> Iterator[Batch]:
        dtypes = {port.name: port.dtype for port in self.ports.inputs}
        return (as_feeds(feeds, dtypes) for feeds in batches)

    def read(self, spread: Spread | None = None) -> Iterator[Batch]:
        assert self._data is not None
        model, inputs = self.ports.model, self.ports.inputs
        return self.as_batches(read_samples(self._data, model, inputs, *self._columns, spread))

    def built_in(self, texts: Data) -> list[Batch]:
        """No batches if the model cannot be run on texts alone."""
        model, inputs = self.ports.model, self.ports.inputs
        if self.ports.takes_texts:
            try:
                return list(self.as_batches(read_samples(texts, model, inputs, None)))
            except (ModelError, InvalidValueError) as error:
                log.warning("the built-in sentences are not used: %s", error)
        return []

    def twice_first(self) -> list[Batch]:
        """Only `first`, of data that can be read only once."""
        return next(chunks(self.read(), 2 * _MOST_TOKENS)) if self.can_reread else self.first

    def keep_all(self) -> None:
        """Holds the data in memory if it can be read only once, as a generator can."""
        if self._rest is not None and not self.can_reread:
            self._kept = [batch for chunk in chunks(self.stream()) for batch in chunk]
            self.is_cut_short = False

    def stream(self) -> Iterator[Batch]:
        """All the data. A generator that has been read already gives only its first batches."""
        rest, self._rest = self._rest, None
        if rest is None:
            yield from self.read() if self.can_reread else self._kept
            return
        yield from self.first
        for batch in rest:
            self.is_cut_short = True
            yield batch

    def warn_if_few(self) -> None:
        count, tokens = sum(map(samples_in, self.first)), sum(map(tokens_in, self.first))
        is_all = self._data is not None and sum(map(bytes_in, self.first)) < _MOST_BYTES
        if is_all and count < _FEWEST_SAMPLES and tokens < _FEWEST_TOKENS:
            log.warning(
                "the data has only %d samples, which is too little to calibrate or judge on; "
                "give 100 or so",
                count,
            )
