"""Whether weights stay as small as they are stored: in memory, and from training to the file."""

import subprocess
import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import snapshot_download

import samebits as sb
import samebits.torch
from footprint import probe
from timing import alternate, median, speedup

LANGUAGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
_RULE = sb.QtRule(weight_qtype="int4", act_qtype="int8", tile_size=32)
_ROWS = (1, 128)
_SAMPLE_SECONDS = 0.002


def _peak_unmapped_mb(command: list[str | Path]) -> float:
    """Runs a command, and returns the most resident memory it had that was not a mapped file.

    Linux records a peak only for all resident memory together, so this one is sampled.
    """
    peak_kb = 0
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as process:
        while process.poll() is None:
            lines = Path(f"/proc/{process.pid}/status").read_text().splitlines()
            unmapped = (line for line in lines if line.startswith(("RssAnon:", "RssShmem:")))
            peak_kb = max(peak_kb, sum(int(line.split()[1]) for line in unmapped))
            time.sleep(_SAMPLE_SECONDS)
    if process.returncode != 0:
        raise subprocess.CalledProcessError(process.returncode, command)
    return peak_kb * 1024 / 1e6


def checkpoint_memory(work: Path, folder: Path | None = None) -> list[dict[str, Any]]:
    """The memory to quantize a bfloat16 checkpoint, and to generate from it as it is."""
    files = ["config.json", "generation_config.json", "model.safetensors", "tokenizer*.json"]
    folder = folder or Path(snapshot_download(LANGUAGE_MODEL, allow_patterns=files))
    checkpoint_mb = (folder / "model.safetensors").stat().st_size / 1e6
    quantize: list[str | Path] = [sys.executable, "-m", "samebits", "quantize", folder]
    peaks = {
        "`quantize --weights int4 --cures smooth,bias`, without mapped files": _peak_unmapped_mb(
            [*quantize, "--weights=int4", "--cures=smooth,bias", "-o", work / "checkpoint-int4"]
        ),
        "`Generator` in bfloat16, with mapped files": probe("generate", folder, 16)["peak_mb"],
    }
    return [
        {"job": job, "checkpoint_mb": checkpoint_mb, "peak_mb": peak, "share": peak / checkpoint_mb}
        for job, peak in peaks.items()
    ]


def trained_layer(work: Path, rounds: int, width: int = 4096) -> list[dict[str, Any]]:
    """One linear layer, exported from training with int4 groups, and quantized afterwards."""
    torch.manual_seed(0)
    layer = torch.nn.Sequential(torch.nn.Linear(width, width, bias=False))
    example = torch.randn(2, width)
    paths = {kind: work / f"layer-{kind}.onnx" for kind in ("float", "trained", "quantized")}
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(
            layer,
            (example,),
            paths["float"],
            input_names=["x"],
            dynamic_axes={"x": [0]},
            dynamo=False,
        )
    sb.quantize_model(paths["float"], paths["quantized"], "int4")
    trained = samebits.torch.quantize_module(layer, [_RULE], quiet=True)
    samebits.torch.export(trained, example, paths["trained"])
    sizes = {kind: path.stat().st_size for kind, path in paths.items()}
    sessions = {kind: sb.Session(paths[kind], 1) for kind in ("trained", "quantized")}
    results = []
    for rows in _ROWS:
        x = np.random.default_rng(0).standard_normal((rows, width), np.float32)
        calls = {
            kind: partial(session.run, None, {session.get_inputs()[0].name: x})
            for kind, session in sessions.items()
        }
        times = alternate(calls, rounds)
        results.append(
            {
                "shape": f"{rows}×{width}×{width}",
                "size": sizes["trained"] / sizes["float"],
                "quantized_size": sizes["quantized"] / sizes["float"],
                "ms": 1e3 * median(times["trained"]),
                "vs_quantized": speedup(times["trained"], times["quantized"]),
            }
        )
    return results
