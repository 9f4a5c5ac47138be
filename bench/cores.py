"""Predicts the speed on 16 cores from one: each task of a run for 16 threads is timed alone."""

import heapq
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import samebits as sb
from samebits import _core
from samebits._base.arrays import Array
from timing import median

Work = Callable[[int], Callable[[], object]]

_CORES = 16
# An assumption: this many cores could not be measured.
_BARRIER_SECONDS = 2e-6
_PAST_TOKENS = 256


def _span(tasks: list[float]) -> float:
    """The time until the last task ends, if each goes to the first core that is free."""
    ends = [0.0] * _CORES
    for seconds in tasks:
        heapq.heapreplace(ends, ends[0] + seconds)
    return max(ends)


def _logged(work: Work) -> tuple[float, list[list[float]]]:
    call, spent = work(_CORES), []

    def timed() -> None:
        start = time.perf_counter()
        call()
        spent.append(time.perf_counter() - start)

    jobs = _core.log_jobs(timed)
    return spent[0] - sum(map(sum, jobs)), jobs


def predict(name: str, work: Work, tokens: int | None, rounds: int) -> dict[str, Any]:
    """`work(threads)` prepares one run, and returns it."""
    serial, speedups = [], []
    for _ in range(rounds + 1):
        call, start = work(1), time.perf_counter()
        call()
        alone = time.perf_counter() - start
        unshared, jobs = _logged(work)
        serial.append(unshared / alone)
        speedups.append(alone / (unshared + sum(_span(job) + _BARRIER_SECONDS for job in jobs)))
    row = {"work": name, "serial": median(serial[1:]), "speedup": median(speedups[1:])}
    return row | {"barriers": len(jobs)} | ({"per_token": len(jobs) / tokens} if tokens else {})


def running(path: Path, feeds: dict[str, Array]) -> Work:
    sessions = {threads: sb.Session(path, threads) for threads in (1, _CORES)}
    return lambda threads: partial(sessions[threads].run, None, feeds)


def generating(name: str, path: Path, rounds: int) -> Iterator[dict[str, Any]]:
    decoders = {threads: sb.Generator(path, threads=threads)._core for threads in (1, _CORES)}
    prompt = list(range(100, 100 + _PAST_TOKENS))
    states = {threads: _core.DecoderState() for threads in decoders}
    for threads, state in states.items():
        decoders[threads].feed(state, prompt, 1)

    def prefill(threads: int) -> Callable[[], object]:
        return partial(decoders[threads].feed, _core.DecoderState(), prompt, 1)

    def decode(threads: int) -> Callable[[], object]:
        return partial(decoders[threads].feed, states[threads], prompt[:1], 1)

    yield predict(f"{name}, a prompt of {_PAST_TOKENS}", prefill, _PAST_TOKENS, rounds)
    yield predict(f"{name}, decoding", decode, 1, rounds)
