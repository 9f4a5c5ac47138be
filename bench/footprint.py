"""Does one job in a process of its own, and prints its time and peak memory as JSON."""

import json
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import numpy as np

_FIRST_TOKENS = 16


def _peak_mb() -> float:
    # getrusage would include the peak of the parent process, and VmHWM does not.
    return int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]) * 1024 / 1e6


def run_model(engine: str, model: Path, inputs: Path) -> dict[str, float]:
    feeds = dict(np.load(inputs))
    if engine == "samebits":
        from samebits import Session

        before_mb, start = _peak_mb(), time.perf_counter()
        session = Session(model, threads=1)
    else:
        import onnxruntime

        before_mb, start = _peak_mb(), time.perf_counter()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        session = onnxruntime.InferenceSession(model, options)
    load_seconds = time.perf_counter() - start
    session.run(None, {name: array[:1, :_FIRST_TOKENS] for name, array in feeds.items()})
    first_seconds = time.perf_counter() - start
    for _ in range(3):
        session.run(None, feeds)
    return {
        "load_ms": 1e3 * load_seconds,
        "first_ms": 1e3 * first_seconds,
        "peak_mb": _peak_mb(),
        "own_mb": _peak_mb() - before_mb,
    }


def pack_table(path: Path, columns: int) -> dict[str, float]:
    import samebits

    table = np.memmap(path, np.float32, "r").reshape(-1, columns)
    output_mb = samebits.pack_rowwise(table, 4).nbytes / 1e6
    return {
        "table_mb": table.nbytes / 1e6,
        "output_mb": output_mb,
        "beside_mb": _peak_mb() - output_mb,
    }


def quantize(source: Path, options: dict[str, Any]) -> dict[str, float]:
    import samebits

    start = time.perf_counter()
    samebits.quantize_model(source, **options)
    return {"peak_mb": _peak_mb(), "seconds": time.perf_counter() - start}


def generate(model: Path, tokens: int) -> dict[str, float]:
    import samebits

    samebits.Generator(model).generate("The ferry to the island leaves at", tokens)
    return {"peak_mb": _peak_mb()}


def probe(job: str, path: Path, detail: object) -> dict[str, float]:
    """Runs this file in a new process. `job` is "pack", "quantize", "generate" or an engine."""
    output = subprocess.check_output([sys.executable, __file__, job, path, str(detail)])
    figures: dict[str, float] = json.loads(output)
    return figures


if __name__ == "__main__":
    job, path, detail = sys.argv[1:]
    if job == "pack":
        result = pack_table(Path(path), int(detail))
    elif job == "quantize":
        result = quantize(Path(path), json.loads(detail))
    elif job == "generate":
        result = generate(Path(path), int(detail))
    else:
        result = run_model(job, Path(path), Path(detail))
    print(json.dumps(result))
