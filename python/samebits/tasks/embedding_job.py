"""Embeds any number of texts into an .npy file, in constant memory, and resumes after a stop."""

import hashlib
import io
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.lib import format as npy

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import log
from samebits._base.progress import Progress
from samebits.data.samples import batched
from samebits.models.model import Model
from samebits.tasks.embedder import Embedder
from samebits.tasks.partial_file import open_partial_file
from samebits.tasks.tally import Tally

# A chunk ends at either limit. Only one chunk is in memory, and a kill loses only that chunk.
_CHUNK_TEXTS = 1024
_CHUNK_CHARACTERS = 2**19
# This text's vector reveals changes that the files' digest cannot, such as a new tokenizer library.
_PROBE = "The 2 ferries left İzmir at 7:05, naïvely; 雨."


def _header(shape: tuple[int, int], dtype: np.dtype[Any]) -> bytes:
    header = io.BytesIO()
    fields = {"descr": npy.dtype_to_descr(dtype), "fortran_order": False, "shape": shape}
    npy.write_array_header_1_0(header, fields)
    return header.getvalue()


def _digest(array: Array) -> str:
    return hashlib.sha256(array.tobytes()).hexdigest()


class Summary(NamedTuple):
    texts: int
    dimensions: int
    resumed: int
    truncated: int
    digest: str


class EmbeddingJob:
    """Reads the texts once, so that a bad record is found early.

    `loading` holds the Embedder's keywords, and `encoding` those of its encode.
    """

    def __init__(
        self, model: Model, texts: Iterable[str], loading: dict[str, Any], encoding: dict[str, Any]
    ) -> None:
        self._texts = texts
        self._embedder = Embedder(model, **loading)
        self._request = request = self._embedder._request(**encoding)
        self._probe = self._embedder._encode([_PROBE], request)
        whole = Tally(texts)
        whole.skip()
        self.count = whole.count
        ranges = encoding["ranges"]
        # All that decides the bytes. The backend and the threads do not.
        self._identity: dict[str, Any] = {
            "arithmetic version": _core.ARITHMETIC_VERSION,
            "model": model.first_digest(),
            "set of model files": model.digest(),
            "input": whole.digest,
            "--pooling": loading["pooling"],
            "--max-length": self._embedder.max_length,
            "--prompt": request.prompt,
            "--truncate-dim": request.truncate_dim,
            "--normalize-embeddings": request.normalize,
            "--precision": encoding["precision"],
            "--ranges": None if ranges is None else _digest(ranges),
            # samebits 0.1.0 stored no --normalize-embeddings, and one vector may not show it.
            "vector for the same text": _digest(self._probe) + " normalised" * request.normalize,
        }

    def run(self, output: Path, restart: bool, start: Callable[[int], Progress]) -> Summary:
        """`start` takes the number of texts done already, and returns a callback for more."""
        shape = (self.count, self._probe.shape[1])
        seen, stored = Tally(self._texts), self._request.precision
        header = _header(shape, self._probe.dtype)
        with open_partial_file(
            output, self._identity, restart, header, self._probe.nbytes
        ) as array:
            resumed = array.rows
            saved = array.progress or dict(texts=seen.digest, truncated=0, clipped=0, largest=0.0)
            seen.skip(resumed)
            seen.check_unchanged(saved["texts"])
            if resumed:
                log.warning("resuming after %d of %d texts", resumed, self.count)
            truncated, stored.clipped = saved["truncated"], saved["clipped"]
            stored.largest = saved.get("largest", 1.0)
            advance = start(resumed)
            for chunk in batched(seen, _CHUNK_TEXTS, (len, _CHUNK_CHARACTERS)):
                vectors = self._embedder._encode(chunk, self._request, advance)
                truncated += self._embedder.truncated
                counts = {
                    "truncated": truncated,
                    "clipped": stored.clipped,
                    "largest": stored.largest,
                }
                array.append(len(vectors), vectors.tobytes(), {"texts": seen.digest, **counts})
            seen.check_unchanged(self._identity["input"])
        self._embedder._note(self._request, truncated, *shape)
        return Summary(*shape, resumed, truncated, array.digest[:16])
