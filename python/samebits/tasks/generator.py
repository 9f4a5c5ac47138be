"""Writes text with a language model."""

import hashlib
import math
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial, reduce
from itertools import islice
from typing import Any

from samebits import _core
from samebits._base.arrays import PathArgument, as_bytes, as_int, as_list, as_optional_int, as_text
from samebits._base.errors import Error, InvalidValueError, ModelError, check_value, log
from samebits.data.chat import ChatTemplate
from samebits.data.tokenizer import PiecewiseTokenizer, load_tokenizer
from samebits.models.architectures import completed, context_length
from samebits.models.attention import sliding_window_size
from samebits.models.model import Model
from samebits.models.resolve import open_model
from samebits.runtime.reloading import Reloading
from samebits.tasks.generated_text import Detokenizer, TextStream
from samebits.tasks.generation_config import GenerationConfig
from samebits.tasks.grammar import Grammars
from samebits.tasks.prompt_encoder import Prompt, PromptEncoder, as_tokens, is_chat, is_tokens
from samebits.tasks.reply import Reply, run_replies
from samebits.tasks.reply_options import ReplyOptions
from samebits.tasks.tool_calls import COMMON_FORMAT, find_format, with_tools_as_text

LOOKUP = "lookup"
# Perplexity adds its terms in runs of this many, which is part of its bytes.
_SUMMED_TOKENS = 256


def _context_of(model: Model) -> int:
    context = context_length(model.config())
    if context is None:
        raise ModelError(
            f"there is no config.json with max_position_embeddings beside '{model.path}', so "
            "the model's context is unknown"
        )
    return context


def _end_at_window(model: Model, decoder: _core.Decoder) -> None:
    """An ONNX file may lack the sliding window of its config.json, and is right only so far."""
    window = sliding_window_size(completed(model.config()))
    if window and not model.is_checkpoint and not decoder.has_window:
        decoder.limit_context(window)


class Generator(Reloading):
    """A float or quantized language model, with its tokenizer.

    `model` is a folder, an ONNX file in one, a GGUF file, or a Hugging Face name. Threads may share
    a generator, and their requests then run together. `cache_memory` limits the cache, in bytes or
    as "4GB". `draft` speculates: "lookup" from the prompt's own text, or else a smaller model with
    the same tokenizer. Neither option changes a result.
    """

    def __init__(
        self,
        model: PathArgument | Model,
        cache_memory: int | str | None = None,
        draft: PathArgument | Model | None = None,
        *,
        threads: int | None = None,
        backend: str | None = None,
        revision: str | None = None,
    ) -> None:
        memory = None if cache_memory is None else as_bytes(cache_memory, "cache_memory")
        model = open_model(model, revision)
        looks_up = isinstance(draft, str) and draft == LOOKUP
        smaller = None if draft is None or looks_up else open_model(draft).absolute()
        speed = {"cache_memory": memory, "draft": smaller or draft}
        self._remember(model, threads=threads, backend=backend, **speed)
        self._tokenizer = load_tokenizer(model)
        context = _context_of(model)
        threads = as_optional_int(threads, "threads")
        backend = None if backend is None else as_text(backend, "backend")
        graph = model.graph(for_generation=True)
        self._stamps = model.absolute().stamps()
        self._core = _core.Decoder(graph, str(model.path), context, threads, backend)
        _end_at_window(model, self._core)
        self.context_length = context = self._core.context_length
        model.check_unchanged()
        if not self._core.grows_in_place:
            log.warning("this export's cache cannot grow in place, so long texts will be slow")
        drafting = self._load_draft(smaller) if smaller else None
        self._new_engine = partial(_core.Engine, self._core, memory, looks_up, drafting)
        self._engines = {(os.getpid(), 0): self._new_engine()}
        self._config = GenerationConfig(model, self._tokenizer)
        self._prompts = PromptEncoder(
            PiecewiseTokenizer(self._tokenizer), ChatTemplate(model), context, self._config.start
        )
        self._detokenizer = Detokenizer(self._tokenizer)
        self._grammars = Grammars(self._tokenizer, self._config.ends)

    def _load_draft(self, draft: Model) -> _core.Decoder:
        own, other = (t.get_vocab(False) for t in (self._tokenizer, load_tokenizer(draft)))
        if own != other:
            raise InvalidValueError(
                f"the draft '{draft.path}' has another vocabulary; take a smaller model of the "
                f"same family, or '{LOOKUP}'"
            )
        graph = draft.graph(for_generation=True)
        return _core.Decoder(graph, str(draft.path), _context_of(draft), self._core)

    @property
    def _engine(self) -> _core.Engine:
        """A forked process or a signal's handler gets its own: a step may be unfinished."""
        key = os.getpid(), _core.interrupt_depth()
        return self._engines.get(key) or self._engines.setdefault(key, self._new_engine())

    @property
    def has_chat_template(self) -> bool:
        return self._prompts.template.exists

    @property
    def model_sampling(self) -> dict[str, Any]:
        """The sampling settings that the model's makers chose, as keywords for `complete`."""
        return self._config.sampling()

    @cached_property
    def _digest(self) -> str:
        model: Model = self._arguments["model"]
        try:
            digest = model.digest()
            if model.stamps() == self._stamps:
                return digest
        except Error:
            pass
        raise ModelError(
            f"the files of '{model.path}' have changed since they were loaded; read the "
            "fingerprint before changing them"
        )

    @property
    def fingerprint(self) -> str:
        """Equal fingerprints give equal bytes. The first use reads all the model's files."""
        digest = hashlib.sha256(self._digest.encode()).hexdigest()
        return f"sb{_core.ARITHMETIC_VERSION}-{digest[:24]}"

    def _replier(self, options: ReplyOptions) -> Callable[[Prompt], Reply]:
        """Does once what the replies to many prompts share."""
        variables, ends = options.variables(), sorted(self._config.ends)
        calls = None
        if options.tool_choice not in (None, "none"):
            spelled = filter(None, (self._detokenizer.spell([token]) for token in ends))
            calls = find_format(self._prompts.template.render, variables, spelled) or COMMON_FORMAT
        constraint = self._grammars.compile(options, calls)

        def reply_to(prompt: Any) -> Reply:
            given = variables
            if calls is COMMON_FORMAT and is_chat(prompt):
                prompt, given = with_tools_as_text(prompt, options.tools), given | {"tools": None}
            ids, seeded = self._prompts.encode(prompt, given), options.with_seed()
            return Reply(self._engine, self._detokenizer, ids, seeded, ends, constraint, calls)

        if options.max_tokens:
            self._config.note_unapplied(options.repetition_penalty != 1)
        return reply_to

    def _note_full(self, reply: Reply) -> None:
        if reply.finish_reason == "length" and len(reply.written) < reply.options.max_tokens:
            log.warning(
                "the text ends because the context of %d tokens is full", self.context_length
            )

    def complete(
        self,
        prompts: Any,
        max_tokens: int = 64,
        temperature: float = 0.0,
        seed: int | None = 0,
        logprobs: int | None = None,
        json_schema: Any = None,
        regex: str | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Any:
        """Writes for many prompts at once, and returns a Completion for each, in order.

        A prompt is a string, a list of messages, or token ids. One prompt alone gives one result.
        A result is the same in any batch. `seed=None` takes a fresh seed for each prompt.
        `logprobs=0` gives each token's log-probability, and a larger number also those of that many
        likeliest tokens. `json_schema` or `regex` constrains the text. With `tools`, calls are held
        to their schemas and parsed.

        Further keywords: top_k, top_p, min_p, repetition_penalty, frequency_penalty,
        presence_penalty, logit_bias, stop, tool_choice and parallel_tool_calls.
        """
        checked = ReplyOptions.of(
            max_tokens=max_tokens,
            temperature=temperature,
            seed=seed,
            logprobs=logprobs,
            json_schema=json_schema,
            regex=regex,
            tools=tools,
            template_variables=template_variables,
            **{"tool_choice": "auto" if tools else None} | options,
        )
        reply_to = self._replier(checked)
        is_single = isinstance(prompts, str) or is_chat(prompts) or is_tokens(prompts)
        listed = [prompts] if is_single else as_list(prompts, "prompts", "prompts, or one prompt")
        replies = []
        for index, prompt in enumerate(listed):
            try:
                replies.append(reply_to(prompt))
            except Error as error:
                raise error if is_single else type(error)(f"in prompts[{index}], {error}") from None
        results = [reply.completion() for reply in run_replies(replies)]
        return results[0] if is_single else results

    def stream(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = 0,
        stop: str | Iterable[str] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
    ) -> Iterator[str]:
        """Yields the new text piece by piece, until an end token, a `stop` text or `max_tokens`.

        A list of {"role", "content"} goes through the chat template, and a string does not. The
        template is also given `tools`, as JSON Schemas, and `template_variables`, such as
        {"enable_thinking": False}. With a temperature of 0 each token is the likeliest; otherwise
        the seed decides. It takes `complete`'s keywords too, but constrains calls of tools only if
        `tool_choice` is given.
        """
        checked = ReplyOptions.of(
            max_tokens=max_tokens,
            temperature=temperature,
            top_k=top_k,
            top_p=top_p,
            seed=seed,
            stop=stop,
            tools=tools,
            template_variables=template_variables,
            **options,
        )
        reply = self._replier(checked)(prompt)
        if seed is None:
            log.warning("the seed is %d", reply.options.seed)

        def pieces() -> Iterator[str]:
            yield from reply.stream()
            self._note_full(reply)

        return pieces()

    def generate(
        self,
        prompt: Prompt,
        max_tokens: int = 64,
        *,
        temperature: float = 0.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        seed: int | None = 0,
        stop: str | Iterable[str] = (),
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
        **options: Any,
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
            **options,
        )
        return "".join(pieces)

    def _logprobs(self, ids: list[int], count: int, replayed: int = 0) -> list[float]:
        """Of the last `count` tokens."""
        options = ReplyOptions(max_tokens=0, logprobs=0)
        (reply,) = run_replies(
            [
                Reply(
                    self._engine,
                    self._detokenizer,
                    ids,
                    options,
                    [],
                    scored=count,
                    replayed=replayed,
                )
            ]
        )
        return [event.logprob for event in reply.given]

    def score(
        self,
        prompt: Prompt,
        continuation: str | Sequence[int],
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        template_variables: Mapping[str, Any] | None = None,
    ) -> list[float]:
        """The log-probability of each token of `continuation`, a text or token ids, in one pass.

        For tokens that `complete` wrote, these are the bytes of its `logprobs`.
        """
        variables = ReplyOptions(tools=tools, template_variables=template_variables).variables()
        tokens = self._prompts.following(prompt, variables, continuation)
        ids = self._prompts.encode(prompt, variables) + tokens
        return self._logprobs(ids, len(tokens), replayed=len(tokens))

    def verify(
        self,
        prompt: Prompt,
        tokens: Sequence[int],
        temperature: float = 0.0,
        seed: int = 0,
        **options: Any,
    ) -> bool:
        """Whether `complete` with these keywords would begin with `tokens`. It takes one pass."""
        check_value("seed", seed, seed is not None, "the one that the result reports")
        choice = {"tool_choice": "auto" if options.get("tools") else None}
        checked = ReplyOptions.of(temperature=temperature, seed=seed, **choice | options)
        reply = self._replier(replace(checked, max_tokens=0))(prompt)
        claimed = as_tokens(tokens, "tokens")
        count, room = len(claimed), self.context_length + 1 - len(reply.prompt)
        if count > min(room, options.get("max_tokens", room)):
            return False
        text = TextStream(self._detokenizer, reply.prompt, list(checked.stop))
        for token in claimed[:-1]:
            text.push(token)
            if text.is_stopped or token in self._config.ends:
                return False
        (reply,) = run_replies(
            [replace(reply, prompt=reply.prompt + claimed, scored=count, replayed=count)]
        )
        return [event.drawn for event in reply.given] == claimed

    def perplexity(self, text: str, window: int | None = None) -> float:
        """The text's perplexity over disjoint windows; all but a window's first token count.

        `window` is 512 by default, or the context if that is shorter.
        """
        most = self.context_length
        size = min(512, most) if window is None else as_int(window, "window")
        check_value("window", window, 2 <= size <= most, f"from 2 to {most}")
        ids = self._prompts.tokenizer.ids(as_text(text, "text"))
        own = list(islice(ids, size))
        if len(own) < 2:
            raise InvalidValueError(f"the text has {len(own)} tokens; perplexity needs at least 2")
        total, count = 0.0, 0
        while own:
            logprobs = self._logprobs(own, len(own) - 1)
            for start in range(0, len(logprobs), _SUMMED_TOKENS):
                # Python's sum() adds in another way from one version to the next.
                total += reduce(operator.add, logprobs[start : start + _SUMMED_TOKENS])
            count += len(logprobs)
            own = list(islice(ids, size))
        return math.exp(-total / count) if -total / count < 700 else math.inf
