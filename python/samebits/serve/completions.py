"""/v1/chat/completions and /v1/completions."""

import asyncio
import json
import time
import uuid
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from starlette.responses import Response, StreamingResponse

from samebits._base.arrays import as_int
from samebits.serve import bodies
from samebits.serve.choices import ChatChoice, Choice, TextChoice
from samebits.serve.errors import ApiError, as_api_error, event_of, json_response
from samebits.serve.writer import Order, Writer
from samebits.tasks.reply import Reply
from samebits.tasks.reply_options import ReplyOptions

_SAMPLING = {"temperature", "top_p", "top_k", "min_p"} | {
    f"{kind}_penalty" for kind in ("repetition", "frequency", "presence")
}
# The first would run a caller's own Jinja, and the second has a parameter of its own.
_REFUSED_VARIABLES = ("chat_template", "tools")
_COMPLETION_TOKENS = 16


def _schema(wanted: bodies.ResponseFormat) -> Any:
    if (wanted.type == "json_schema") != (wanted.json_schema is not None):
        message = "response_format has json_schema if, and only if, its type is json_schema"
        raise ApiError(400, message, "response_format")
    if wanted.json_schema is not None:
        return wanted.json_schema.schema_
    return {"type": "object"} if wanted.type == "json_object" else None


def _options(writer: Writer, body: bodies.GenerationBody, **own: Any) -> ReplyOptions:
    sampling = writer.defaults | body.model_dump(include=_SAMPLING, exclude_none=True)
    if (sampling.get("top_k") or 0) <= 0:
        sampling["top_k"] = None
    # A greedy reply draws nothing, so its whole body can be the same each time.
    usual_seed = None if sampling.get("temperature") else 0
    return ReplyOptions.of(
        seed=usual_seed if body.seed is None else body.seed % 2**63,
        logit_bias={int(token): bias for token, bias in body.logit_bias.items()},
        stop=body.stop,
        json_schema=_schema(body.response_format),
        regex=body.regex,
        **sampling,
        **own,
    ).with_seed()


def _copies(reply: Reply, count: int, max_tokens: int | None, **changes: Any) -> list[Reply]:
    """Choice i has the seed plus i."""
    most = reply.room() if max_tokens is None else as_int(max_tokens, "max_tokens")
    options = replace(reply.options, max_tokens=most)
    seeds = (((options.seed or 0) + index) % 2**63 for index in range(count))
    return [replace(reply, options=replace(options, seed=seed), **changes) for seed in seeds]


def _message(message: bodies.ChatMessage, place: str) -> dict[str, Any]:
    """As chat templates take it: one text, and arguments as data."""
    plain = message.model_dump(exclude_defaults=True, exclude={"tool_calls"})
    parts = message.content
    plain["content"] = parts if isinstance(parts, str) else "\n".join(part.text for part in parts)
    plain["role"] = "system" if message.role == "developer" else message.role
    for call in message.tool_calls:
        try:
            function = {
                "name": call.function.name,
                "arguments": json.loads(call.function.arguments),
            }
        except (ValueError, RecursionError):
            raise ApiError(400, f"a tool call's arguments in {place} are not JSON", place) from None
        calls = plain.setdefault("tool_calls", [])
        calls.append({"id": call.id, "type": "function", "function": function})
    return plain


def _chat_choices(writer: Writer, body: bodies.ChatBody) -> list[Choice]:
    for name in _REFUSED_VARIABLES:
        if name in body.chat_template_kwargs:
            raise ApiError(400, f"chat_template_kwargs cannot set {name}", "chat_template_kwargs")
    if body.top_logprobs is not None and not body.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", "top_logprobs")
    limits = {body.max_tokens, body.max_completion_tokens} - {None}
    if len(limits) > 1:
        raise ApiError(400, "max_tokens and max_completion_tokens differ; give one", "max_tokens")
    choice = body.tool_choice or "auto"
    options = _options(
        writer,
        body,
        logprobs=(body.top_logprobs or 0) if body.logprobs else None,
        tools=[tool.model_dump(exclude_none=True) for tool in body.tools] or None,
        tool_choice=(
            choice.model_dump(exclude_none=True)
            if isinstance(choice, bodies.Tool)
            else None
            if choice == "auto" and not body.tools
            else choice
        ),
        parallel_tool_calls=body.parallel_tool_calls,
        template_variables=body.chat_template_kwargs,
    )
    messages = [_message(each, f"messages.{index}") for index, each in enumerate(body.messages)]
    reply = writer.generator._replier(options)(messages)
    replies = _copies(reply, body.n, next(iter(limits), None), hides_calls=True)
    return [ChatChoice(index, each, writer.generator) for index, each in enumerate(replies)]


def _prompts(body: bodies.CompletionBody) -> Sequence[Any]:
    is_one = isinstance(body.prompt, str) or isinstance(body.prompt[0], int)
    return [body.prompt] if is_one else body.prompt


def _text_choices(writer: Writer, body: bodies.CompletionBody) -> list[Choice]:
    generator, choices = writer.generator, list[Choice]()
    reply_to = generator._replier(_options(writer, body, logprobs=body.logprobs))
    count = _COMPLETION_TOKENS if body.max_tokens is None else body.max_tokens
    for prompt in _prompts(body):
        reply, echo = reply_to(prompt), None
        if body.echo:
            echo = prompt if isinstance(prompt, str) else generator._detokenizer.spell(reply.prompt)
        scored = len(reply.prompt) - 1 if body.echo and body.logprobs is not None else 0
        for each in _copies(reply, body.n, count, scored=scored):
            choices.append(TextChoice(len(choices), each, generator, echo))
    return choices


def _usage(replies: list[Reply], n: int) -> dict[str, Any]:
    """A prompt counts once, however many choices it has."""
    prompt = sum(len(reply.prompt) for reply in replies[::n])
    written = sum(len(reply.written) for reply in replies)
    return {
        "prompt_tokens": prompt,
        "completion_tokens": written,
        "total_tokens": prompt + written,
        "prompt_tokens_details": {"cached_tokens": sum(r.cached_tokens for r in replies[::n])},
    }


async def _events(
    head: dict[str, Any], body: bodies.GenerationBody, order: Order, choices: list[Choice]
) -> AsyncIterator[str]:
    try:
        async for _ in order.changes():
            if pieces := [choice.piece(True) for choice in choices if choice.has_news]:
                yield "".join(event_of(head | {"choices": [piece]}) for piece in pieces)
    except Exception as error:  # the status has been sent
        yield event_of(as_api_error(error).body)
        return
    if body.stream_options.include_usage:
        yield event_of(head | {"choices": [], "usage": _usage(order.replies, body.n)})
    yield "data: [DONE]\n\n"


async def _answer(
    writer: Writer,
    body: bodies.GenerationBody,
    count: int,
    make_choices: Callable[[], list[Choice]],
    cleanup: ExitStack,
) -> Response:
    if count > bodies.MOST_CHOICES:
        message = f"the prompts times n are {count}; a request may have {bodies.MOST_CHOICES}"
        raise ApiError(400, message, "n")
    writer.check_room(count)

    def prepare() -> list[Choice]:
        choices = make_choices()
        if choices[0].reply.options.logprobs is not None:
            writer.generator._grammars.bytes_of(0)  # the first use reads the whole vocabulary
        return choices

    choices = await asyncio.to_thread(prepare)
    order = writer.start([choice.reply for choice in choices], cleanup)
    is_chat = isinstance(body, bodies.ChatBody)
    kind = "chat.completion.chunk" if body.stream else "chat.completion"
    head = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{uuid.uuid4().hex}",
        "object": kind if is_chat else "text_completion",
        "created": int(time.time()),
        "model": writer.name,
        "system_fingerprint": writer.fingerprint,
    }
    if body.stream:
        headers = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}
        events = _events(head, body, order, choices)
        return StreamingResponse(events, headers=headers, media_type="text/event-stream")
    async for _ in order.changes():
        pass

    def whole() -> Response:
        pieces = [choice.piece(False) for choice in choices]
        return json_response(head | {"choices": pieces, "usage": _usage(order.replies, body.n)})

    return await asyncio.to_thread(whole)


async def chat(writer: Writer, body: bodies.ChatBody, cleanup: ExitStack) -> Response:
    return await _answer(writer, body, body.n, lambda: _chat_choices(writer, body), cleanup)


async def complete(writer: Writer, body: bodies.CompletionBody, cleanup: ExitStack) -> Response:
    count = len(_prompts(body)) * body.n
    return await _answer(writer, body, count, lambda: _text_choices(writer, body), cleanup)
