"""How every speed is measured: contenders take turns, and each round gives one ratio."""

import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import samebits as sb
from samebits import _core

Times = dict[str, list[float]]

_PEAK_ROUNDS = 1000

_TURN_SECONDS = 0.06
# A call that takes more seconds than this overwrites the caches anyway, so it gets no warm-up.
_NEEDS_NO_WARM_UP = 0.15
# A peer's idle threads spin for a while, and would take the next contender's core.
_SETTLE_SECONDS = 0.06


def _turn(call: Callable[[], object]) -> float:
    start = time.perf_counter()
    call()
    if (first := time.perf_counter() - start) > _NEEDS_NO_WARM_UP:
        return first
    seconds: list[float] = []
    end = time.perf_counter() + _TURN_SECONDS
    while not seconds or time.perf_counter() < end:
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return float(np.median(seconds))


def alternate(
    contenders: Mapping[str, Callable[[], object]], rounds: int, threads: int = 1
) -> Times:
    """Each contender's seconds per call, for each round."""
    times: Times = {name: [] for name in contenders}
    for call in contenders.values():
        call()
    for _ in range(rounds):
        for name, call in contenders.items():
            times[name].append(_turn(call))
            if threads > 1:
                time.sleep(_SETTLE_SECONDS)
    return times


def run_peak() -> None:
    """A contender that does nothing but the int8 product's inner loop."""
    _core.int8_peak(_PEAK_ROUNDS)


def run_float_peak() -> None:
    _core.float_peak(_PEAK_ROUNDS)


PEAKS = {"int8": run_peak, "float32": run_float_peak}


def at_limit(
    peak_seconds: list[float], operations: float, peak: Callable[[int], int] = _core.int8_peak
) -> list[float]:
    """How long the operations would take in each round, at the peak rate measured in it."""
    return [seconds * operations / peak(1) / _PEAK_ROUNDS for seconds in peak_seconds]


def run_at_limit(
    session: sb.Session, feeds: Mapping[str, Any], times: Times, threads: int = 1
) -> list[float]:
    """at_limit for all the products in one run of a session. `times` must include PEAKS."""
    operations = {"int8": 0.0, "float32": 0.0}
    for node, (count, _) in zip(session._core.nodes(), session._core.work(feeds), strict=True):
        # A product of words takes the place of two of bytes.
        weight = 2 if node[2] == "int16" else 1
        operations["float32" if node[2] == "float32" else "int8"] += weight * count / threads
    integers = at_limit(times["int8"], operations["int8"])
    floats = at_limit(times["float32"], operations["float32"], _core.float_peak)
    return [a + b for a, b in zip(integers, floats, strict=True)]


def median(seconds: list[float]) -> float:
    return float(np.median(seconds))


def fastest(times: Times, prefix: str) -> list[float]:
    """The rounds of the best contender whose name starts with `prefix`."""
    return min((rounds for name, rounds in times.items() if name.startswith(prefix)), key=median)


def speedup(ours: list[float], peer: list[float]) -> list[float]:
    """The quartiles of the rounds' ratios: low, median, high."""
    return [round(float(q), 3) for q in np.percentile(np.divide(peer, ours), [25, 50, 75])]
