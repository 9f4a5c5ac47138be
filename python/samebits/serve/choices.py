"""Replies as OpenAI's `choices`, whole or in the pieces of a stream."""

import hashlib
import json
from collections.abc import Sequence
from typing import Any

from samebits import _core
from samebits.tasks.generator import Generator
from samebits.tasks.reply import Reply


class Choice:
    """Each call of piece() gives what is new. One call at the end gives the whole."""

    def __init__(self, index: int, reply: Reply, generator: Generator) -> None:
        self.index, self.reply, self._generator = index, reply, generator
        self._pieces = self._tokens = 0
        self._has_begun = self._has_ended = False

    @property
    def has_news(self) -> bool:
        reply = self.reply
        has_text = len(reply.pieces) > self._pieces
        return not self._has_ended and (has_text or bool(reply.finish_reason))

    def piece(self, is_streamed: bool) -> dict[str, Any]:
        reply = self.reply
        text, events = "".join(reply.pieces[self._pieces :]), reply.written[self._tokens :]
        fields = self._fields(text, events, is_streamed)
        self._pieces, self._tokens = len(reply.pieces), len(reply.written)
        self._has_begun, self._has_ended = True, bool(reply.finish_reason)
        reason = reply.finish_reason or None
        return {"index": self.index, **fields, "finish_reason": reason, "seed": reply.options.seed}

    def _fields(self, text: str, events: list[_core.Event], is_streamed: bool) -> dict[str, Any]:
        raise NotImplementedError

    def _spelled(self, token: int) -> tuple[str, bytes]:
        """A token that is part of a character is named by its bytes, as OpenAI names it."""
        data = self._generator._grammars.bytes_of(token)
        try:
            return data.decode(), data
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in data), data


def _finite(logprob: float) -> float:
    """JSON has no infinity, and OpenAI gives this for it."""
    return max(logprob, -9999.0)


class ChatChoice(Choice):
    def _logprob(self, token: int, logprob: float) -> dict[str, Any]:
        text, data = self._spelled(token)
        return {"token": text, "logprob": _finite(logprob), "bytes": list(data)}

    def _calls(self, is_streamed: bool) -> list[dict[str, Any]]:
        """An id follows from the tokens, so that a repeated answer is the same throughout."""
        reply, calls = self.reply, []
        for index, call in enumerate(reply.tool_calls):
            digest = hashlib.sha256(str([reply.prompt, reply.tokens, index]).encode()).hexdigest()
            arguments = json.dumps(call["arguments"], ensure_ascii=False)
            function = {"name": call["name"], "arguments": arguments}
            place = {"index": index} if is_streamed else {}
            calls.append({**place, "id": digest[:9], "type": "function", "function": function})
        return calls

    def _fields(self, text: str, events: list[_core.Event], is_streamed: bool) -> dict[str, Any]:
        calls = self._calls(is_streamed)
        message: dict[str, Any] = {} if self._has_begun else {"role": "assistant"}
        message |= {"content": text or None, "tool_calls": calls} if calls else {"content": text}
        logprobs = None
        if self.reply.options.logprobs is not None:
            content = [
                self._logprob(event.token, event.logprob)
                | {"top_logprobs": [self._logprob(*each) for each in event.likeliest]}
                for event in events
            ]
            logprobs = {"content": content, "refusal": None}
        return {"delta" if is_streamed else "message": message, "logprobs": logprobs}


class TextChoice(Choice):
    """`echo` is the prompt's text, if it is to come first."""

    def __init__(self, index: int, reply: Reply, generator: Generator, echo: str | None) -> None:
        super().__init__(index, reply, generator)
        self._echo, self._offset = echo, 0

    def _logprobs(self, events: Sequence[_core.Event | int]) -> dict[str, list[Any]]:
        """A bare token is a prompt's first, which nothing predicts."""
        rows: list[tuple[Any, ...]] = []
        for event in events:
            text, data = self._spelled(event if isinstance(event, int) else event.token)
            if isinstance(event, int):
                rows.append((text, None, None, self._offset))
            else:
                # The likeliest comes last, so that it prevails if two tokens are spelled alike.
                ranked = [(event.token, event.logprob), *reversed(event.likeliest)]
                top = {self._spelled(token)[0]: _finite(logprob) for token, logprob in ranked}
                rows.append((text, _finite(event.logprob), top, self._offset))
            self._offset += sum(byte & 0xC0 != 0x80 for byte in data)  # characters begun
        names = ("tokens", "token_logprobs", "top_logprobs", "text_offset")
        return {name: [row[column] for row in rows] for column, name in enumerate(names)}

    def _fields(self, text: str, events: list[_core.Event], is_streamed: bool) -> dict[str, Any]:
        reply, listed = self.reply, list[_core.Event | int](events)
        if self._echo is not None and not self._has_begun:
            text, listed = self._echo + text, [reply.prompt[0], *reply.given, *listed]
        # Evaluations ask for one more token and drop the last entry, whatever that token is.
        if self._echo is not None and reply.end is not None:
            listed.append(reply.end)
        has_logprobs = reply.options.logprobs is not None
        return {"text": text, "logprobs": self._logprobs(listed) if has_logprobs else None}
