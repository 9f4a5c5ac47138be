"""Writes text with a language model."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import PathArgument, as_float, as_int, as_optional_int, as_text
from samebits._base.errors import InvalidValueError, ModelError, check_type, check_value, log
from samebits.data.chat import ChatTemplate
from samebits.data.tokenizer import PiecewiseTokenizer, load_tokenizer
from samebits.models.architectures import context_length
from samebits.models.model import Model, open_model
from samebits.runtime.reloading import Reloading
from samebits.tasks.generated_text import Detokenizer
from samebits.tasks.generation_config import GenerationConfig

Prompt = str | Sequence[Mapping[str, Any]]

# A long text is fed this many tokens at a time, which bounds the memory and changes no bit.
_CHUNK = 256


def _sampling(temperature: Any, top_k: Any, top_p: Any, seed: Any) -> tuple[float, int, float, int]:
    is_finite = 0 <= as_float(temperature, "temperature") < 1e30
    check_value("temperature", temperature, is_finite, "0 or more, and finite")
    check_value("top_k", top_k, top_k is None or as_int(top_k, "top_k") > 0, "1 or more, or None")
    check_value("top_p", top_p, 0 < as_float(top_p, "top_p") <= 1, "above 0 and at most 1")
    check_value("seed", seed, as_int(seed, "seed") >= 0, "0 or more")
    return float(temperature), int(top_k or 0), float(top_p), int(seed)


def _stops(stop: str | Iterable[str]) -> list[str]:
    listed = [stop] if isinstance(stop, str) or not np.iterable(stop) else stop
    texts = [as_text(text, "stop") for text in listed]
    if "" in texts:
        raise InvalidValueError("stop has an empty text, which would stop at once")
    return texts


def _variables(template_variables: Any, tools: Any) -> dict[str, Any]:
    check_type("template_variables", template_variables, Mapping | None, "a dictionary")
    variables = dict(template_variables or {})
    if tools is None:
        return variables
    if "tools" in variables:
        raise InvalidValueError("tools is given twice: by itself, and in template_variables")
    return variables | {"tools": tools}


class Generator(Reloading):
    """A float or quantized language model, with its tokenizer. Threads may share it.

    `model` is a folder, an ONNX file in one, or a Hugging Face name.
    """

    def __init__(
        self,
        model: PathArgument | Model,
        *,
        threads: int | None = None,
        backend: str | None = None,
        revision: str | None = None,
    ) -> None:
        model = open_model(model, revision)
        self._remember(model, threads=threads, backend=backend)
        self._tokenizer = load_tokenizer(model)
        self._piecewise = PiecewiseTokenizer(self._tokenizer)
        context = context_length(model.config())
        if context is None:
            raise ModelError(
                f"there is no config.json with max_position_embeddings beside '{model.path}', so "
                "the model's context is unknown"
            )
        self.context_length = context
        threads = as_optional_int(threads, "threads")
        backend = None if backend is None else as_text(backend, "backend")
        self._core = _core.Decoder(
            model.graph(for_generation=True), str(model.path), context, threads, backend
        )
        model.check_unchanged()
        if not self._core.grows_in_place:
            log.warning("this export's cache cannot grow in place, so long texts will be slow")
        self._template = ChatTemplate(model)
        self._config = GenerationConfig(model, self._tokenizer)
        self._detokenizer = Detokenizer(self._tokenizer)

    @property
    def has_chat_template(self) -> bool:
        return self._template.exists

    def _encode(self, prompt: Prompt, variables: Mapping[str, Any] | None = None) -> list[int]:
        check_type("prompt", prompt, str | list | tuple, "a string, or a list of messages")
        is_plain = isinstance(prompt, str)
        if is_plain and variables:
            raise InvalidValueError(
                "tools and template_variables are for the chat template, and a string does not go "
                "through it; give the prompt as a list of messages"
            )
        text = prompt if is_plain else self._template.render(prompt, variables=variables)
        counted = 2 * self.context_length  # enough to tell how much to cut from a near miss
        own = self._piecewise.first(as_text(text, "prompt"), counted + 1)
        ids = self._piecewise.with_special(own)[0] if is_plain else own
        if len(ids) > self.context_length:
            size = f"over {counted}" if len(own) > counted else len(ids)
            raise InvalidValueError(
                f"the prompt has {size} tokens, and the model's context holds {self.context_length}"
            )
        if not ids and not self._config.start:
            raise InvalidValueError("the prompt is empty, and the model has no token to start with")
        return list(ids or self._config.start)

    def _tokens(
        self, prompt: list[int], count: int, sampling: tuple[float, int, float, int]
    ) -> Iterator[int]:
        state, pending = _core.DecoderState(), prompt
        room = self.context_length - len(prompt) + 1
        for _ in range(min(count, room)):
            while len(pending) > _CHUNK:
                self._core.feed(state, pending[:_CHUNK], 0)
                pending = pending[_CHUNK:]
            pending = [self._core.next_token(state, pending, *sampling)]
            if pending[0] in self._config.ends:
                return
            yield pending[0]
        if room < count:
            log.warning(
                "the text ends because the context of %d tokens is full", self.context_length
            )

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Iterable[str] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> Iterator[str]:
        """Yields the new text piece by piece, until an end token, a `stop` text or `max_tokens`.

        A list of {"role", "content"} goes through the chat template, and a string does not. The
        template is also given `tools`, as JSON Schemas, and `template_variables`, such as
        {"enable_thinking": False}. With a temperature of 0 each token is the likeliest; otherwise
        the seed decides.
        """
        check_value("max_tokens", max_tokens, as_int(max_tokens, "max_tokens") >= 0, "0 or more")
        ids = self._encode(prompt, _variables(template_variables, tools))
        tokens = self._tokens(ids, max_tokens, _sampling(temperature, top_k, top_p, seed))
        self._config.note_unapplied()
        return self._detokenizer.stream(ids, tokens, _stops(stop))

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int = 0,
        stop: str | Iterable[str] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> str:
        """The whole of what `stream` yields."""
        pieces = self.stream(
            prompt,
            max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            tools=tools,
            template_variables=template_variables,
        )
        return "".join(pieces)

    def perplexity(self, text: str, window: int | None = None) -> float:
        """The text's perplexity over disjoint windows; all but a window's first token count.

        `window` is 512 by default, or the context if that is shorter.
        """
        most = self.context_length
        size = min(512, most) if window is None else as_int(window, "window")
        check_value("window", window, 2 <= size <= most, f"from 2 to {most}")
        ids = self._piecewise.ids(as_text(text, "text"))
        own = list(islice(ids, size))
        if len(own) < 2:
            raise InvalidValueError(f"the text has {len(own)} tokens; perplexity needs at least 2")
        total, count = 0.0, 0
        while own:
            state = _core.DecoderState()
            for start in range(0, len(own) - 1, _CHUNK):
                part = own[start : start + _CHUNK + 1]
                total += self._core.log_likelihood(state, part[:-1], part[1:])
                count += len(part) - 1
            own = list(islice(ids, size))
        return math.exp(-total / count) if -total / count < 700 else math.inf
