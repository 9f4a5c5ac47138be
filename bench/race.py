"""Times one model in every engine, to make a row of the speed table."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import peers
import samebits as sb
from openvino_peer import OpenVinoSession
from samebits._base.arrays import Array
from timing import PEAKS, alternate, fastest, median, run_at_limit, speedup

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
    for own in (ours, sessions["our float"]):
        own.run(None, feeds)  # so that the warm-up is the second run, which moves to huge pages
    sessions["ONNX Runtime's float"] = peers.open_session(files.source, threads)
    calls: dict[str, Callable[[], object]] = {
        name: partial(session.run, None, feeds) for name, session in sessions.items()
    }
    row, times = race(work, calls | PEAKS, threads, rounds)
    return row | {
        "share": speedup(times["ours"], run_at_limit(ours, feeds, times, threads)),
        "vs_float": speedup(times["our float"], times["ONNX Runtime's float"]),
    }
