"""Quantizes MiniLM and embeds texts with an installed samebits, where no framework is installed."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

import samebits as sb

TEXTS = ["The ferry leaves at seven.", "A boat departs in the morning.", "Knead the dough."]


def command(folder: str, *arguments: str) -> str:
    program = Path(sys.executable).with_name("samebits")
    return subprocess.check_output([program, *arguments, "--json"], cwd=folder, text=True)


def main() -> None:
    package = Path(sb.__file__).parent
    assert package.is_relative_to(sys.prefix), f"samebits comes from {package}"
    for name in ("torch", "jax", "onnx", "onnxruntime", "pyarrow", "ray"):
        assert importlib.util.find_spec(name) is None, f"{name} is installed"
    for name in ("py.typed", "_core.pyi"):
        assert (package / name).is_file(), f"{name} is missing"

    with tempfile.TemporaryDirectory() as folder:
        model = "Xenova/all-MiniLM-L6-v2"
        report = json.loads(command(folder, "quantize", model, "-o", "int8", "--report", "r.html"))
        assert report["verdict"] == "good", report["problems"]
        Path(folder, "texts.txt").write_text("\n".join(TEXTS))
        result = command(folder, "embed", "int8", "texts.txt", "-o", "v.npy", "--pooling", "mean")
        vectors = np.load(Path(folder, "v.npy"))
        portable = sb.Embedder(Path(folder, "int8"), pooling="mean", backend="portable")
        assert portable.encode(TEXTS).tobytes() == vectors.tobytes(), "the backends differ"
        assert vectors[0] @ vectors[1] > vectors[0] @ vectors[2] + 0.2, "the vectors mean nothing"
    print(f"samebits {sb.__version__} works; digest {json.loads(result)['digest']}")


if __name__ == "__main__":
    main()
