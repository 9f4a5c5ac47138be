"""One model in every engine: a row of the speed table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import peers
import samebits as sb
from openvino_peer import OpenVinoSession
from samebits import _core
from samebits._arrays import Array
from timing import alternate, at_limit, fastest, median, run_float_peak, run_peak, speedup

Feeds = Mapping[str, Array]


@dataclass
class Files:
    source: Path
    ours: Path
    onnx_runtime: list[Path]
    openvino: Path


def int8_peers(files: Files, threads: int, feeds: Feeds | None = None) -> dict[str, Any]:
    sessions = {
        f"{mode} {path.name}": peers.open_session(path, threads, exact=mode == "exact")
        for path in files.onnx_runtime
        for mode in ("default", "exact")
    }
    return sessions | {"openvino": OpenVinoSession(files.openvino, threads, feeds)}


def race(
    work: str, calls: Mapping[str, Callable[[], object]], threads: int, rounds: int
) -> tuple[dict[str, Any], dict[str, list[float]]]:
    """`calls` has "ours" and those of int8_peers. Returns the row, and everyone's times."""
    times = alternate(calls, rounds, threads)
    row = {"work": work, "threads": threads, "ms": 1e3 * median(times["ours"])}
    ratios = {
        f"vs_{peer}": speedup(times["ours"], fastest(times, peer))
        for peer in ("exact", "default", "openvino")
    }
    return row | ratios, times


def race_on(work: str, files: Files, feeds: Feeds, threads: int, rounds: int) -> dict[str, Any]:
    ours = sb.Session(files.ours, threads)
    sessions = {"ours": ours, **int8_peers(files, threads, feeds)}
    sessions["our float"] = sb.Session(files.source, threads)
    sessions["its float"] = peers.open_session(files.source, threads)
    calls: dict[str, Callable[[], object]] = {
        name: partial(session.run, None, feeds) for name, session in sessions.items()
    }
    row, times = race(work, calls | {"int8": run_peak, "float32": run_float_peak}, threads, rounds)
    operations = {"int8": 0.0, "float32": 0.0}
    for node, (count, _) in zip(ours._core.nodes(), ours._core.work(feeds), strict=True):
        operations["float32" if node[2] == "float32" else "int8"] += count / threads
    limit = np.add(
        at_limit(times["int8"], operations["int8"]),
        at_limit(times["float32"], operations["float32"], _core.float_peak),
    )
    return row | {
        "share": speedup(times["ours"], limit.tolist()),
        "vs_float": speedup(times["our float"], times["its float"]),
    }
