"""One request in the engine, from its tokens to its text."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.tasks.generated_text import Detokenizer, TextStream
from samebits.tasks.grammar import Constraint
from samebits.tasks.reply_options import ReplyOptions
from samebits.tasks.tool_calls import CallFormat, ToolCall

# Enough to keep the engine's batch full while an earlier, longer reply is awaited.
_MOST_AHEAD = 256


class RunError(InvalidValueError):
    """The model failed on a valid request, as when its logits are NaN or memory runs out."""


@dataclass(frozen=True)
class Completion:
    """What a model wrote for one prompt. Only `cached_tokens` depends on other requests.

    `tokens` has no end token. `logprobs` has each token's log-probability, and `top_logprobs` those
    of the likeliest tokens in its place, by id; both are None unless they were asked for.
    `finish_reason` is "stop", "length" or "tool_calls".
    """

    text: str
    tokens: list[int]
    logprobs: list[float] | None
    top_logprobs: list[dict[int, float]] | None
    finish_reason: str
    tool_calls: list[ToolCall]
    seed: int
    prompt_tokens: int
    cached_tokens: int = field(compare=False)


@dataclass
class Reply:
    """Call start(), then allow() before each step and poll() after it, until a finish_reason."""

    engine: _core.Engine
    detokenizer: Detokenizer
    prompt: list[int]
    options: ReplyOptions
    ends: list[int]
    # Shared with other replies; each works on a copy.
    constraint: Constraint | None = None
    calls: CallFormat | None = None
    # How many of the prompt's last tokens to report on in `given`, and to treat as already written.
    scored: int = 0
    replayed: int = 0
    # Whether the text ends where the calls begin.
    hides_calls: bool = False

    def __post_init__(self) -> None:
        self.given: list[_core.Event] = []
        self.written: list[_core.Event] = []
        self.end: _core.Event | None = None
        self.pieces: list[str] = []
        self.finish_reason = ""
        self.tool_calls: list[ToolCall] = []
        self.cached_tokens = 0
        self._id = 0

    @property
    def tokens(self) -> list[int]:
        return [event.token for event in self.written]

    def room(self) -> int:
        """The most tokens that the context and the cache leave for it."""
        return max(self.engine.longest_sequence + 1 - len(self.prompt), 1)

    def start(self) -> None:
        options = self.options
        opener = [self.calls.opener] if self.calls and self.hides_calls else []
        self._text = TextStream(self.detokenizer, self.prompt, [*options.stop, *opener])
        self._is_calling = False
        self._place: Constraint | None = None
        self._owes_mask = self.constraint is not None
        request = _core.Request(
            self.prompt,
            options.max_tokens,
            options.sampling(),
            options.penalties(),
            self.ends,
            self.scored,
            self.replayed,
            options.logprobs,
            self.constraint is not None,
        )
        self._id = self.engine.add(request)

    def allow(self) -> None:
        """Gives the engine the masks that it waits for, which can take a while."""
        if not self._owes_mask or self.constraint is None:
            return
        self._owes_mask = False
        replayed = self.prompt[len(self.prompt) - self.replayed :]
        self._place = place = self._place or self.constraint.copy()
        self.engine.allow(self._id, mask := place.mask())
        for token in replayed:
            # After a token that the grammar forbids, the last mask serves as well as any.
            self.engine.allow(self._id, mask := place.mask() if place.accept(token) else mask)

    def cancel(self) -> None:
        self.engine.cancel(self._id)

    def poll(self) -> bool:
        """Takes in what the engine has for it, and returns whether there was anything."""
        events = self.engine.take(self._id)
        for event in events:
            if self.finish_reason:  # a stop text came among several speculated tokens
                break
            self.cached_tokens = event.cached_tokens
            if event.finish == _core.Finish.ERROR:
                raise RunError(event.error)
            if event.finish == _core.Finish.END_TOKEN:
                self.end = event
                self._finish("stop")
            elif event.finish == _core.Finish.LENGTH:
                self._finish("length")
            elif len(self.given) < self.scored:
                self.given.append(event)
            else:
                self._write(event)
        return bool(events)

    def _write(self, event: _core.Event) -> None:
        self.written.append(event)
        if not self._is_calling:
            self._add(self._text.push(event.token))
            self._is_calling = self._text.is_stopped and self.hides_calls and self._has_call()
        if self._text.is_stopped and not self._is_calling:
            self._finish("stop", is_whole=False)
        elif self._place:
            self._place.accept(event.token)
            self._owes_mask = not self._place.is_complete
            if not self._owes_mask:
                self._finish("stop")

    def _has_call(self) -> bool:
        return self.calls is not None and self.calls.opener in self.detokenizer.spell(self.tokens)

    def _add(self, piece: str) -> None:
        if piece:
            self.pieces.append(piece)

    def _finish(self, reason: str, is_whole: bool = True) -> None:
        self.cancel()
        self._add(self._text.flush())
        if self.calls and self._has_call():
            spelled = self.detokenizer.spell(self.tokens)
            if reason == "stop" and is_whole:
                self.tool_calls = self.calls.read(spelled)
            if self._is_calling and not self.tool_calls:  # it was cut short, and stays text
                self._add(spelled[spelled.index(self.calls.opener) :])
        self.finish_reason = "tool_calls" if self.tool_calls else reason

    def completion(self) -> Completion:
        top = self.options.logprobs
        return Completion(
            "".join(self.pieces),
            self.tokens,
            None if top is None else [event.logprob for event in self.written],
            None if top is None else [dict(event.likeliest) for event in self.written],
            self.finish_reason,
            self.tool_calls,
            int(self.options.seed or 0),
            len(self.prompt),
            self.cached_tokens,
        )

    def stream(self) -> Iterator[str]:
        try:
            self.start()
            while not self.finish_reason:
                shown = len(self.pieces)
                if not self.poll():
                    self.allow()
                    self.engine.step()
                yield from self.pieces[shown:]
        finally:
            self.cancel()


def run_replies(
    replies: Iterable[Reply], before_step: Callable[[], None] = lambda: None
) -> Iterator[Reply]:
    """Runs many at once, and yields each in its turn when it has finished."""
    unstarted, window = iter(replies), deque[Reply]()
    try:
        while True:
            for reply in islice(unstarted, _MOST_AHEAD - len(window)):
                window.append(reply)
                reply.start()
            if not window:
                return
            running = [reply for reply in window if not reply.finish_reason]
            if not sum(reply.poll() for reply in running):
                for reply in running:
                    reply.allow()
                before_step()
                window[0].engine.step()
            while window and window[0].finish_reason:
                yield window.popleft()
    finally:
        for reply in window:
            reply.cancel()
