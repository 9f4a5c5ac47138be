"""From texts to vectors."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, PathArgument, as_list, as_optional_int, as_text
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits._base.progress import Progress
from samebits.data.tokenizer import TextEncoder, Tokens
from samebits.models.model import Model
from samebits.runtime.reloading import Reloading
from samebits.runtime.session import Session
from samebits.tasks import keywords
from samebits.tasks.modules import open_published
from samebits.tasks.pooling import POOLED_OUTPUT, TOKEN_OUTPUTS, Head, read_head, read_truncate_dim
from samebits.tasks.precision import Precision
from samebits.tasks.prompts import Prompts

PUBLISHER = "sentence-transformers"


class Request(NamedTuple):
    """How a call wants its texts embedded. The steps are in the order in which they apply."""

    prompt: str
    truncate_dim: int | None
    normalize: bool
    precision: Precision
    batch_size: int | None

    def finish(self, vectors: Array) -> Array:
        kept = vectors[:, : self.truncate_dim]
        return self.precision.convert(_core.normalize_rows(kept) if self.normalize else kept)


def _token_output(outputs: Sequence[str]) -> str:
    return next((name for name in TOKEN_OUTPUTS if name in outputs), outputs[0])


class _FirstTokenSession(Session):
    """Gives only each text's first token, which spares the last layer most of its work."""

    def _graph(self, model: Model) -> _core.Graph:
        graph = model.graph()
        graph.keep_first_token(_token_output([name for name, *_ in graph.outputs()]))
        return graph


class Embedder(Reloading):
    """Embeds texts as sentence-transformers does, with the same bytes for a text in any batch.

    `model` is a folder, an ONNX file with its tokenizer beside it, or a Hugging Face name.
    `pooling` (mean, cls, max or last), `max_length` and `truncate_dim` override the model's
    configuration.
    """

    def __init__(
        self,
        model: PathArgument | Model,
        *,
        pooling: str | None = None,
        max_length: int | None = None,
        truncate_dim: int | None = None,
        threads: int | None = None,
        backend: str | None = None,
        revision: str | None = None,
        **others: Any,
    ) -> None:
        keywords.check_foreign("Embedder", others, keywords.OF_CONSTRUCTORS)
        dimensions = keywords.as_limit(truncate_dim, "truncate_dim")
        model = open_published(model, revision, PUBLISHER)
        self._remember(
            model,
            pooling=pooling,
            max_length=max_length,
            truncate_dim=truncate_dim,
            threads=threads,
            backend=backend,
        )
        self._truncate_dim = dimensions or read_truncate_dim(model)
        self._prompts = Prompts(model)
        head = read_head(model, pooling)
        self._takes_first = head is not None and head.poolings == ["cls"] and head.includes_prompt
        self._session = (_FirstTokenSession if self._takes_first else Session)(
            model, threads, backend=backend
        )
        length = as_optional_int(max_length, "max_length")
        self._encoder = TextEncoder(model, self._session.get_inputs(), length)
        outputs = [port.name for port in self._session.get_outputs()]
        self._output = _token_output(outputs)
        if self._output.endswith("logits"):
            raise ModelError(
                f"'{model.path}' gives {self._output}, not vectors; use Classifier or Session"
            )
        if POOLED_OUTPUT in outputs and (head is None or self._output == POOLED_OUTPUT):
            self._output = POOLED_OUTPUT
        elif head is None:
            log.warning(
                "the model has no pooling config: "
                "taking the mean and normalising (--pooling or pooling= overrides it)"
            )
            head = Head(["mean"], steps=[_core.normalize_rows])
        if self._output == POOLED_OUTPUT and pooling is not None:
            raise InvalidValueError(
                f"pooling is {pooling!r}, but the model's graph pools by itself"
            )
        self._head = None if self._output == POOLED_OUTPUT else head
        self._pools_prompt = head is None or head.includes_prompt
        self._has_noted_decoding = False
        #: How many texts of the last call were cut to max_length.
        self.truncated = 0

    @property
    def max_length(self) -> int | None:
        return self._encoder.max_length

    def encode(
        self,
        texts: str | Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        truncate_dim: int | None = None,
        normalize_embeddings: bool = False,
        precision: str = "float32",
        ranges: Any = None,
        batch_size: int | None = None,
        show_progress_bar: bool | None = None,
        progress: Progress | None = None,
        **others: Any,
    ) -> Array:
        """Returns a row for each text, float32 [n, dim] by default; or [dim] for one string.

        `prompt` goes before each text; `prompt_name` takes one from the model's configuration.
        `truncate_dim` keeps a vector's first values, and `normalize_embeddings` then gives it
        length 1. `precision` int8 or uint8 gives a byte for each value, and binary or ubinary a
        bit. Bytes span one range around 0, so the dot product of int8 rows ranks texts; a number
        as `ranges` is that range's end. Two or more vectors as `ranges` give each dimension its
        own range, and such rows must be decoded before they are scored.
        `batch_size` is the most texts in a batch, and changes no result.
        `progress` is called with the number of texts in each finished batch.
        """
        keywords.check_foreign("Embedder.encode", others, keywords.OF_ENCODE)
        is_single = isinstance(texts, str)
        given = [texts] if is_single else as_list(texts, "texts", "strings, or one string")
        listed = [as_text(text, f"texts[{index}]") for index, text in enumerate(given)]
        request = self._request(
            prompt, prompt_name, truncate_dim, normalize_embeddings, precision, ranges, batch_size
        )
        with keywords.reporting("embedding", len(listed), show_progress_bar, progress) as reports:
            vectors = self._encode(listed, request, *reports)
        self._note(request, self.truncated, *vectors.shape)
        return vectors[0] if is_single else vectors

    def _request(
        self,
        prompt: str | None,
        prompt_name: str | None,
        truncate_dim: int | None,
        normalize_embeddings: bool,
        precision: str,
        ranges: Any,
        batch_size: int | None,
    ) -> Request:
        chosen = self._prompts.choose(prompt, prompt_name)
        if chosen and self._head is None and not self._pools_prompt:
            raise ModelError(
                "the model's include_prompt is false, but its graph pools by itself, prompt and "
                f"all; export it with the output {TOKEN_OUTPUTS[0]}"
            )
        return Request(
            chosen,
            keywords.as_limit(truncate_dim, "truncate_dim") or self._truncate_dim,
            keywords.is_set(normalize_embeddings, "normalize_embeddings"),
            Precision(precision, ranges),
            keywords.as_limit(batch_size, "batch_size"),
        )

    def _encode(self, texts: Sequence[str], request: Request, *reports: Progress) -> Array:
        hides_prompt = request.prompt and not self._pools_prompt
        unpooled = self._encoder.prefix_length(request.prompt) if hides_prompt else 0
        vectors, truncated = None, 0
        # With no texts, one empty text finds the dimension.
        tokenized = (self._encoder.tokenize(text, prompt=request.prompt) for text in texts or [""])
        threads = self._session.threads
        for rows, batch in self._encoder.batches(tokenized, threads, request.batch_size):
            truncated += sum(tokens.was_truncated for tokens in batch)
            found = request.finish(self._embed(batch, unpooled))
            if vectors is None:
                vectors = np.empty((max(len(texts), 1), found.shape[1]), found.dtype)
            vectors[rows] = found
            for report in reports if texts else ():
                report(len(rows))
        self.truncated = truncated
        assert vectors is not None
        return vectors[: len(texts)]

    def _note(self, request: Request, truncated: int, count: int, size: int) -> None:
        if count:
            self._encoder.note_truncated(truncated, count)
            request.precision.note_clipped(count * size)
        if request.precision.needs_decoding and not self._has_noted_decoding:
            self._has_noted_decoding = True
            request.precision.note_decoding()

    def _embed(self, batch: Sequence[Tokens], unpooled: int) -> Array:
        feeds, mask = self._encoder.pad(batch)
        # Pooling reads no padded position, so none is computed.
        (output,) = self._session._core.run([self._output], self._session._feeds(feeds), True)
        if output.ndim != (2 if self._head is None else 3):
            raise ModelError(
                f"the output '{self._output}' has shape {list(output.shape)}; an embedding model "
                f"gives [batch, tokens, size], or [batch, size] as '{POOLED_OUTPUT}'"
            )
        if self._head is not None:
            pooled = mask * (np.arange(mask.shape[1]) >= unpooled)
            pooled = pooled[:, : output.shape[1]] if self._takes_first else pooled
            output = self._head.pool(output, pooled, self._session._core)
        return output[: len(batch)]
