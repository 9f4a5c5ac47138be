"""Embeds any number of texts into an .npy file, in constant memory, and resumes after a stop."""

import hashlib
import logging
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError
from samebits.models.model import Model
from samebits.tasks.embedder import Embedder
from samebits.tasks.partial_array import open_partial_array
from samebits.tasks.precision import Precision

_log = logging.getLogger("samebits")

# A chunk ends at either limit. Only one chunk is in memory, and a kill loses only that chunk.
_CHUNK_TEXTS = 1024
_CHUNK_CHARACTERS = 2**19
# This text's vector reveals changes that the files' digest cannot, such as a new tokenizer library.
_PROBE = "The 2 ferries left İzmir at 7:05, naïvely; 雨."


class _Tally:
    """The number and the digest of the texts that have passed through it."""

    def __init__(self) -> None:
        self.count = 0
        self._hash = hashlib.sha256()

    def add(self, text: str) -> str:
        data = text.encode()
        self.count += 1
        self._hash.update(len(data).to_bytes(8, "little") + data)
        return text

    def add_all(self, texts: Iterable[str]) -> "_Tally":
        for text in texts:
            self.add(text)
        return self

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()


def _chunks(texts: Iterable[str]) -> Iterator[list[str]]:
    """Reads no text before its chunk is asked for."""
    chunk: list[str] = []
    characters = 0
    for text in texts:
        chunk.append(text)
        characters += len(text)
        if len(chunk) == _CHUNK_TEXTS or characters >= _CHUNK_CHARACTERS:
            yield chunk
            chunk, characters = [], 0
    if chunk:
        yield chunk


def _digest(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


@dataclass(frozen=True)
class Summary:
    texts: int
    dimensions: int
    resumed: int
    truncated: int
    digest: str


class EmbeddingJob:
    """Reads the texts once to check and count them, so that a bad record is found early."""

    def __init__(
        self,
        model: Model,
        texts: Iterable[str],
        *,
        pooling: str | None,
        max_length: int | None,
        prompt: str | None,
        prompt_name: str | None,
        precision: str,
        ranges: Array | None,
        threads: int | None,
    ) -> None:
        self._texts = texts
        self._stored = Precision(precision, ranges)
        whole = _Tally().add_all(texts)
        self.count = whole.count
        self._embedder = Embedder(model, pooling=pooling, max_length=max_length, threads=threads)
        self._prompt = self._embedder._choose_prompt(prompt, prompt_name)
        self._probe = self._embedder._encode([_PROBE], self._prompt, Precision(precision, ranges))
        # All that decides the bytes. The backend and the threads do not.
        self._identity: dict[str, Any] = {
            "arithmetic version": _core.ARITHMETIC_VERSION,
            "model": model.digest(),
            "input": whole.digest,
            "--pooling": pooling,
            "--max-length": self._embedder.max_length,
            "--prompt": self._prompt,
            "--precision": precision,
            "--ranges": None if ranges is None else _digest(ranges),
            "vector for the same text": _digest(self._probe),
        }

    def run(
        self,
        output: Path,
        restart: bool,
        start_progress: Callable[[int], Callable[[int], object]],
    ) -> Summary:
        """`start_progress` takes the number of texts done, and returns a callback for more."""
        shape = (self.count, self._probe.shape[1])
        seen = _Tally()
        texts = map(seen.add, self._texts)
        with open_partial_array(output, shape, self._probe.dtype, self._identity, restart) as array:
            resumed = array.rows
            saved = array.progress or {"texts": seen.digest, "truncated": 0, "clipped": 0}
            for _ in islice(texts, resumed):
                pass
            self._check_unchanged(seen, saved["texts"])
            if resumed:
                _log.warning("resuming after %d of %d texts", resumed, self.count)
            truncated, self._stored.clipped = saved["truncated"], saved["clipped"]
            advance = start_progress(resumed)
            for chunk in _chunks(texts):
                vectors = self._embedder._encode(chunk, self._prompt, self._stored, advance)
                truncated += self._embedder.truncated
                counts = {"truncated": truncated, "clipped": self._stored.clipped}
                array.append(vectors, {"texts": seen.digest, **counts})
            self._check_unchanged(seen, self._identity["input"])
        self._embedder._encoder.note_truncated(truncated, self.count)
        self._stored.note_clipped(shape[0] * shape[1])
        return Summary(*shape, resumed, truncated, array.digest)

    @staticmethod
    def _check_unchanged(seen: _Tally, expected: str) -> None:
        if seen.digest != expected:
            raise InvalidValueError(
                "the input changed while it was being embedded; start again with --restart"
            )
