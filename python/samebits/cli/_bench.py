import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from typer import Option

from samebits import _core
from samebits._base.array_files import read_arrays
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError
from samebits.cli._inspect import operator_label
from samebits.cli._options import Json, Model, Revision, Threads
from samebits.cli._output import print_json, print_table, say
from samebits.runtime.session import Port, Session

_WARM_UP_RUNS = 2
_FEWEST_RUNS = 5
_MOST_PROFILES = 100
_PEAK_ROUNDS = 200
_PEAK_SECONDS = 0.003
_COPIED_BYTES = 1 << 17


def _made_up_input(port: Port, batch: int, tokens: int) -> Array:
    if port.shape is None:
        raise InvalidValueError(
            f"the input '{port.name}' declares no shape; give real inputs with --inputs"
        )
    length = 0 if port.name.startswith("past_key_values.") else tokens
    shape = [
        size if isinstance(size, int) else (length if axis else batch)
        for axis, size in enumerate(port.shape)
    ]
    if "float" in port.dtype:
        return np.random.default_rng(0).standard_normal(shape).astype(port.dtype.removeprefix("b"))
    # A mask of ones hides no token. Other integers are 0, which is a valid index into any table.
    return np.full(shape, "mask" in port.name.lower(), port.dtype)


def _time_runs(session: Session, feeds: dict[str, Array], seconds: float) -> list[float]:
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _WARM_UP_RUNS + _FEWEST_RUNS or time.perf_counter() < end:
        start = time.perf_counter()
        session.run(None, feeds)
        times.append(1e3 * (time.perf_counter() - start))
    return times[_WARM_UP_RUNS:]


def _rate(work: Callable[[], float]) -> float:
    """Work done per second in the best of several calls, since vector units start slowly."""
    best, end = 0.0, time.perf_counter() + _PEAK_SECONDS
    while not best or time.perf_counter() < end:
        start = time.perf_counter()
        best = max(best, work() / (time.perf_counter() - start))
    return best


def _limits() -> tuple[float, float, float]:
    """One core's peak rates per second: int8 operations, float32 operations, and cached bytes."""
    source, target = np.ones((2, _COPIED_BYTES), np.uint8)

    def copy() -> float:
        for _ in range(_PEAK_ROUNDS):
            np.copyto(target, source)
        return 2 * _PEAK_ROUNDS * _COPIED_BYTES

    return (
        _rate(lambda: _core.int8_peak(_PEAK_ROUNDS)),
        _rate(lambda: _core.float_peak(_PEAK_ROUNDS)),
        _rate(copy),
    )


def _profile(session: Session, feeds: dict[str, Array], runs: int) -> list[dict[str, Any]]:
    checked = session._feeds(feeds)
    # The limits are measured between the runs, so that a busy machine slows both alike.
    count = min(runs, _MOST_PROFILES)
    rounds = [(session._core.time_nodes(checked), _limits()) for _ in range(count)]
    medians, limits = (np.median(column, axis=0) for column in zip(*rounds, strict=True))
    integer_rate, float_rate, byte_rate = limits * session.threads
    totals: dict[str, Array] = defaultdict(lambda: np.zeros(2))
    for (op, _, precision, fused, layers), (operations, moved), seconds in zip(
        session._core.nodes(), session._core.work(checked), medians, strict=True
    ):
        rate = {"float32": float_rate, "int16": integer_rate / 2}.get(precision, integer_rate)
        at_limit = max(operations / rate, moved / byte_rate)
        totals[f"{operator_label(op, fused, layers)}, {precision}"] += (seconds, at_limit)
    return [
        {"operator": name, "ms": 1e3 * seconds, "of_limit": least / seconds if least else None}
        for name, (seconds, least) in sorted(totals.items(), key=lambda item: -item[1][0])
        if seconds
    ]


def _profile_row(total: float, operator: str, ms: float, of_limit: float | None) -> list[str]:
    return [operator, f"{ms:.3f}", f"{ms / total:.1%}", f"{of_limit:.0%}" if of_limit else ""]


def bench(
    model: Model,
    batch: int = Option(1, min=1, help="The size of a free first axis."),
    tokens: int = Option(128, min=1, help="The size of any other free axis."),
    inputs: Path | None = Option(
        None, help="An .npz file of real inputs, in place of made-up ones."
    ),
    seconds: float = Option(2.0, min=0, help="How long to measure."),
    profile: bool = Option(
        False, "--profile", help="Also time each kind of operator, against the CPU's limit."
    ),
    threads: Threads = None,
    revision: Revision = None,
    as_json: Json = False,
) -> None:
    """Time a model on this machine."""
    session = Session(model, threads, revision=revision)
    if inputs is not None:
        feeds = read_arrays(inputs)
    else:
        feeds = {port.name: _made_up_input(port, batch, tokens) for port in session.get_inputs()}
    times = _time_runs(session, feeds, seconds)
    low, median, high = np.percentile(times, [25, 50, 75]).tolist()
    shapes = {name: list(array.shape) for name, array in feeds.items()}
    operators = _profile(session, feeds, len(times)) if profile else []
    if as_json:
        machine = {"cpu": _core.cpu_name(), "backend": session.backend, "threads": session.threads}
        timing = {"runs": len(times), "median_ms": median, "quartiles_ms": [low, high]}
        print_json({**machine, "inputs": shapes, **timing, "profile": operators})
        return
    say(f"machine  {_core.cpu_name()}, {session.backend}, threads: {session.threads}")
    say(f"inputs   {', '.join(f'{name} {shape}' for name, shape in shapes.items())}")
    say(f"time     {median:.2f} ms (median of {len(times)}; quartiles {low:.2f} to {high:.2f})")
    if operators:
        total = sum(row["ms"] for row in operators)
        say()
        header = ["operator", "ms", "of the time", "of the limit"]
        print_table(header, (_profile_row(total, **row) for row in operators))
