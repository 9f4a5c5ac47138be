"""The samples that the accuracy check runs on: enough to judge by, however much data there is."""

import math
from collections.abc import Iterator
from itertools import islice
from typing import Any

import numpy as np

from samebits._base.arrays import as_optional_int
from samebits._base.errors import check_value
from samebits.data.samples import bytes_in
from samebits.data.spread import Spread
from samebits.quantizer.reports.data import Batch, Samples, samples_in, tokens_in
from samebits.quantizer.reports.sentences import checking_pairs, checking_prose, checking_texts

# By default the check takes this many samples, or fewer if they are long or large.
_SAMPLES = 512
_FEWEST_SAMPLES = 32
_TOKENS = 32768
_BYTES = 128 << 20
# A language model is judged by its tokens.
_LANGUAGE_TOKENS = 4096
_FEWEST_LANGUAGE_TOKENS = 2048


def as_budget(check_samples: Any) -> int | None:
    count = as_optional_int(check_samples, "check_samples")
    check_value("check_samples", count, count is None or count > 0, "1 or more, or None")
    return count


def _real_tokens(batch: Batch) -> int:
    mask = batch.get("attention_mask")
    is_padded = mask is not None and mask.size == tokens_in(batch)
    return int(np.count_nonzero(batch["attention_mask"])) if is_padded else tokens_in(batch)


def _most_batches(samples: Samples, check_samples: int | None) -> int:
    """Takes the batches at the data's start for typical ones."""

    def holding(amount: int, held: int) -> int:
        return math.ceil(amount * len(samples.first) / max(held, 1))

    count, tokens, size = (sum(map(f, samples.first)) for f in (samples_in, tokens_in, bytes_in))
    if check_samples is not None:
        return holding(check_samples, count)
    if samples.ports.is_language_model:
        return min(holding(_LANGUAGE_TOKENS, tokens), holding(_SAMPLES, count))
    affordable = max(min(holding(_TOKENS, tokens), holding(_BYTES, size)), _FEWEST_SAMPLES)
    return min(affordable, max(holding(_SAMPLES, count), _FEWEST_SAMPLES))


class CheckedBatches:
    """Yields each batch with its position in the data, once, and counts what it has yielded."""

    def __init__(self, samples: Samples, check_samples: int | None) -> None:
        self._samples, self._check_samples = samples, check_samples
        self._spread = Spread(_most_batches(samples, check_samples))
        # How many batches there will be at most, which is known once the first has been yielded.
        self.total = self.tokens = self.built_in_tokens = 0

    @property
    def left_some_out(self) -> bool:
        return self._spread.left_some_out

    def _of_data(self) -> Iterator[tuple[int, Batch]]:
        samples, spread = self._samples, self._spread
        if samples.can_reread:
            for index, batch in enumerate(samples.read(spread)):
                self.total = len(spread.positions)
                yield spread.positions[index], batch
            return
        self.total, batches = spread.most, samples.stream()
        yield from enumerate(islice(batches, spread.most))
        spread.left_some_out = samples.is_cut_short or next(batches, None) is not None

    def _built_in(self, done: int) -> list[Batch]:
        """All the batches if there is no data. Otherwise, those that a language model lacks."""
        samples, ports = self._samples, self._samples.ports
        room = None if self._check_samples is None else max(self._spread.most - done, 0)
        if not ports.is_language_model:
            texts = checking_pairs() if ports.takes_pairs else checking_texts()
            return [] if done else samples.built_in(texts)[:room]
        batches, missing = [], _FEWEST_LANGUAGE_TOKENS - self.tokens
        for batch in samples.built_in(checking_prose())[:room] if missing > 0 else ():
            if missing > 0:
                batches.append(batch)
                missing -= _real_tokens(batch)
        return batches

    def __iter__(self) -> Iterator[tuple[int, Batch]]:
        done, last = 0, -1
        for position, batch in self._of_data() if self._samples.source == "data" else ():
            done, last = done + 1, position
            self.tokens += _real_tokens(batch)
            yield position, batch
        added = self._built_in(done)
        self.total = done + len(added)
        self.built_in_tokens = sum(map(_real_tokens, added))
        self.tokens += self.built_in_tokens
        yield from enumerate(added, last + 1)
