"""From texts to vectors."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, PathArgument, as_list, as_optional_int, as_text
from samebits._base.errors import InvalidValueError, ModelError, log
from samebits.data.tokenizer import TextEncoder, Tokens
from samebits.models.model import Model, open_model
from samebits.runtime.reloading import Reloading
from samebits.runtime.session import Session
from samebits.tasks.pooling import Head, read_head
from samebits.tasks.precision import Precision

Progress = Callable[[int], object]

_POOLED_OUTPUT = "sentence_embedding"
_TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")


class Embedder(Reloading):
    """Embeds texts as sentence-transformers does, with the same bytes for a text in any batch.

    `model` is a folder, an ONNX file with its tokenizer.json beside it, or a Hugging Face name.
    `pooling` (mean, cls, max or last) and `max_length` override the model's configuration.
    """

    def __init__(
        self,
        model: PathArgument | Model,
        *,
        pooling: str | None = None,
        max_length: int | None = None,
        threads: int | None = None,
        backend: str | None = None,
        revision: str | None = None,
    ) -> None:
        model = open_model(model, revision)
        self._remember(
            model, pooling=pooling, max_length=max_length, threads=threads, backend=backend
        )
        head = read_head(model, pooling)
        self._session = Session(model, threads, backend=backend)
        length = as_optional_int(max_length, "max_length")
        self._encoder = TextEncoder(model, self._session.get_inputs(), length)
        self._prompt_config = model.config("config_sentence_transformers.json")
        outputs = [port.name for port in self._session.get_outputs()]
        self._output = next((name for name in _TOKEN_OUTPUTS if name in outputs), outputs[0])
        if self._output.endswith("logits"):
            raise ModelError(
                f"'{model.path}' gives {self._output}, not vectors; use Classifier or Session"
            )
        if _POOLED_OUTPUT in outputs and (head is None or self._output == _POOLED_OUTPUT):
            self._output = _POOLED_OUTPUT
        elif head is None:
            log.warning(
                "the model has no pooling config: "
                "taking the mean and normalising (--pooling or pooling= overrides it)"
            )
            head = Head(["mean"], steps=[_core.normalize_rows])
        if self._output == _POOLED_OUTPUT and pooling is not None:
            raise InvalidValueError(
                f"pooling is {pooling!r}, but the model's graph pools by itself"
            )
        self._head = None if self._output == _POOLED_OUTPUT else head
        self._noted_prompts = False
        #: How many texts of the last call were cut to max_length.
        self.truncated = 0

    @property
    def max_length(self) -> int | None:
        return self._encoder.max_length

    def encode(
        self,
        texts: Iterable[str],
        *,
        prompt: str | None = None,
        prompt_name: str | None = None,
        precision: str = "float32",
        ranges: Any = None,
        progress: Progress | None = None,
    ) -> Array:
        """Returns a row for each text, in order: float32 [n, dim] by default.

        `prompt` goes before each text; `prompt_name` takes one from the model's configuration.
        `precision` int8 or uint8 gives a byte for each value, and binary or ubinary a bit. Bytes
        span `ranges`, two or more float vectors. With none, vectors are normalised and span a fixed
        range: one taken from the texts would make their bytes depend on each other.
        `progress` is called with the number of texts in each finished batch.
        """
        given = as_list(texts, "texts", "strings, such as [text]")
        listed = [as_text(text, f"texts[{index}]") for index, text in enumerate(given)]
        stored = Precision(precision, ranges)
        vectors = self._encode(listed, self._choose_prompt(prompt, prompt_name), stored, progress)
        self._encoder.note_truncated(self.truncated, len(listed))
        stored.note_clipped(vectors.size)
        return vectors

    def _encode(
        self, texts: Sequence[str], prefix: str, stored: Precision, progress: Progress | None = None
    ) -> Array:
        hides_prompt = prefix and self._head is not None and not self._head.includes_prompt
        unpooled = self._encoder.prefix_length(prefix) if hides_prompt else 0
        vectors, truncated = None, 0
        # With no texts, one empty text finds the dimension.
        tokenized = (self._encoder.tokenize(prefix + text) for text in texts or [""])
        for rows, batch in self._encoder.batches(tokenized, self._session.threads):
            truncated += sum(tokens.was_truncated for tokens in batch)
            found = stored.convert(self._embed(batch, unpooled))
            if vectors is None:
                vectors = np.empty((max(len(texts), 1), found.shape[1]), found.dtype)
            vectors[rows] = found
            if progress is not None and texts:
                progress(len(rows))
        self.truncated = truncated
        assert vectors is not None
        return vectors[: len(texts)]

    def _choose_prompt(self, prompt: str | None, name: str | None) -> str:
        if prompt is not None:
            if name is not None:
                raise InvalidValueError("give prompt or prompt_name, not both")
            return as_text(prompt, "prompt")
        prompts = self._prompt_config.get("prompts") or {}
        name = name or self._prompt_config.get("default_prompt_name")
        if name is not None:
            if as_text(name, "prompt_name") in prompts:
                return str(prompts[name])
            known = ", ".join(prompts) or "none"
            raise InvalidValueError(f"the model has no prompt named {name!r}; it has {known}")
        if (unused := [key for key in prompts if prompts[key]]) and not self._noted_prompts:
            self._noted_prompts = True
            log.warning(
                "using none of the model's prompts: %s (--prompt-name or prompt_name= takes one)",
                ", ".join(unused),
            )
        return ""

    def _embed(self, batch: Sequence[Tokens], unpooled: int) -> Array:
        feeds, mask = self._encoder.pad(batch)
        # Pooling reads no padded position, so none is computed.
        (output,) = self._session._core.run([self._output], self._session._feeds(feeds), True)
        if output.ndim != (2 if self._head is None else 3):
            raise ModelError(
                f"the output '{self._output}' has shape {list(output.shape)}; an embedding model "
                f"gives [batch, tokens, size], or [batch, size] as '{_POOLED_OUTPUT}'"
            )
        if self._head is not None:
            pooled = mask * (np.arange(mask.shape[1]) >= unpooled)
            output = self._head.pool(output, pooled, self._session._core)
        return output[: len(batch)]
