"""Runs the inputs of many requests through an encoder together."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# A large request queues this many at a time, so that small ones get their turns in between.
_PIECE = 32
_BATCH = 64

_Piece = tuple[Sequence[Any], asyncio.Future[Sequence[Any]]]


class Batcher:
    """It never waits for a batch to fill: a batch is what came while the last one ran."""

    def __init__(self, run: Callable[[list[Any]], Sequence[Any]]) -> None:
        self._run = run
        self._queue: deque[_Piece] = deque()
        self._thread = ThreadPoolExecutor(1, "samebits-encoder")
        self._working: asyncio.Task[None] | None = None

    async def results(self, inputs: Sequence[Any]) -> list[Any]:
        results: list[Any] = []
        for start in range(0, len(inputs), _PIECE):
            done: asyncio.Future[Sequence[Any]] = asyncio.get_running_loop().create_future()
            self._queue.append((inputs[start : start + _PIECE], done))
            if self._working is None or self._working.done():
                self._working = asyncio.create_task(self._work())
            results.extend(await done)
        return results

    async def _work(self) -> None:
        while self._queue:
            batch: list[_Piece] = []
            while self._queue and sum(len(inputs) for inputs, _ in batch) < _BATCH:
                if not (piece := self._queue.popleft())[1].cancelled():
                    batch.append(piece)
            if batch:
                await self._settle(batch)

    async def _settle(self, batch: list[_Piece]) -> None:
        joined = [each for inputs, _ in batch for each in inputs]
        try:
            results = await asyncio.get_running_loop().run_in_executor(
                self._thread, self._run, joined
            )
        except Exception as error:
            if len(batch) > 1:  # alone, only the guilty one fails
                for piece in batch:
                    await self._settle([piece])
            elif not batch[0][1].cancelled():
                batch[0][1].set_exception(error)
            return
        for inputs, done in batch:
            if not done.cancelled():
                done.set_result(results[: len(inputs)])
            results = results[len(inputs) :]
