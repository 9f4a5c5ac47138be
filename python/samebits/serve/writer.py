"""A language model at work: one task steps its engine while any request has replies to write."""

import asyncio
import time
from collections.abc import AsyncIterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

from samebits.serve.errors import ApiError
from samebits.serve.metrics import Metrics
from samebits.tasks.generator import Generator
from samebits.tasks.reply import Reply

MOST_REPLIES = 1024


class Order:
    """One request's replies."""

    def __init__(self, replies: list[Reply]) -> None:
        self.replies, self.start = replies, time.monotonic()
        self.changed = asyncio.Event()
        self.error: Exception | None = None

    @property
    def unfinished(self) -> list[Reply]:
        return [] if self.error else [reply for reply in self.replies if not reply.finish_reason]

    def cancel(self, error: Exception | None = None) -> None:
        self.error = self.error or error
        self.changed.set()
        for reply in self.replies:
            reply.cancel()

    async def changes(self) -> AsyncIterator[None]:
        """Yields when replies have grown, and last when all have finished."""
        is_done = False
        while not is_done:
            await self.changed.wait()
            self.changed.clear()
            if self.error:
                raise self.error
            is_done = not self.unfinished
            yield


class Writer:
    def __init__(
        self, name: str, generator: Generator, defaults: dict[str, Any], metrics: Metrics
    ) -> None:
        self.name, self.generator, self.defaults = name, generator, defaults
        self.fingerprint = generator.fingerprint
        self._metrics = metrics
        self._orders: list[Order] = []
        self._thread = ThreadPoolExecutor(1, "samebits-engine")
        self._stepping: asyncio.Task[None] | None = None

    def check_room(self, count: int) -> None:
        if count + sum(len(order.unfinished) for order in self._orders) > MOST_REPLIES:
            raise ApiError(429, f"the queue has room for {MOST_REPLIES} replies; try again")

    def start(self, replies: list[Reply], cleanup: ExitStack) -> Order:
        self.check_room(len(replies))
        order = Order(replies)
        self._orders.append(order)
        cleanup.callback(self._end, order)
        for reply in replies:
            reply.start()
        if self._stepping is None or self._stepping.done():
            self._stepping = asyncio.create_task(self._step_while_needed())
        return order

    def _end(self, order: Order) -> None:
        self._orders.remove(order)
        order.cancel()
        for reply in order.replies:
            counts = len(reply.prompt), reply.cached_tokens, len(reply.written)
            for kind, count in zip(("prompt", "cached", "written"), counts, strict=True):
                self._metrics.tokens.labels(self.name, kind).inc(count)

    def _poll(self, order: Order) -> None:
        for reply in order.unfinished:
            had_tokens = bool(reply.written)
            if reply.poll():
                order.changed.set()
            if reply.written and not had_tokens:
                waited = time.monotonic() - order.start
                self._metrics.first_token_seconds.labels(self.name).observe(waited)

    def _step(self, work: list[tuple[Order, list[Reply]]]) -> dict[Order, Exception]:
        """On the engine's thread, so that a costly grammar does not hold up the event loop."""
        failures = {}
        for order, replies in work:
            try:
                for reply in replies:
                    reply.allow()
            except Exception as error:
                failures[order] = error
        try:
            self.generator._engine.step()
        except Exception as error:  # such as a lack of memory; the next request starts afresh
            return {order: error for order, _ in work}
        return failures

    async def _step_while_needed(self) -> None:
        loop = asyncio.get_running_loop()
        while work := [(order, order.unfinished) for order in self._orders if order.unfinished]:
            failures = await loop.run_in_executor(self._thread, self._step, work)
            for order, failure in failures.items():
                order.cancel(failure)
            for order in self._orders:
                try:
                    self._poll(order)
                except Exception as error:
                    order.cancel(error)
