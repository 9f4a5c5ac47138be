"""ONNX Runtime, at its best documented settings."""

import logging
import time
from pathlib import Path
from typing import Any

import onnxruntime


def open_session(model: Path | bytes, threads: int, exact: bool = False) -> Any:
    """`exact` avoids the saturating int8 kernel that is the default on a CPU without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def quantize(source: Path, folder: Path) -> tuple[dict[str, Path], float]:
    """quantize_dynamic's models by variant, and the seconds that the plain one took."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    files = {name: folder / f"ort-{name}.onnx" for name in ("plain", "optimized", "per-channel")}
    start = time.perf_counter()
    quantize_dynamic(source, files["plain"])
    seconds = time.perf_counter() - start
    quantize_dynamic(source, files["per-channel"], per_channel=True)
    fused = folder / "ort-float-optimized.onnx"
    optimize_model(str(source), "bert", opt_level=0).save_model_to_file(str(fused))
    quantize_dynamic(fused, files["optimized"], extra_options={"DefaultTensorType": 1})
    logging.disable(logging.NOTSET)
    return files, seconds
