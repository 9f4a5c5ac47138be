"""Writes the fuzzers' first inputs: small models and tensor files, made here or by the tests.

Usage: seeds.py CORPUS [FOLDER_OF_MODELS...]
"""

import hashlib
import sys
import tempfile
import warnings
from pathlib import Path

import numpy as np
import onnx
import safetensors.numpy
from onnx.backend.test.loader import load_model_tests

import samebits as sb

DATA = Path(__file__).resolve().parents[1] / "data"
LARGEST_SEED = 25_000
SEEDS_OF_A_KIND = 2


def operator_cases():
    """ONNX's case for each operator, with all inputs but the first as constants."""
    with warnings.catch_warnings(action="ignore"):
        cases = load_model_tests(kind="node")
    for case in cases:
        graph = case.model.graph
        for port, value in list(zip(graph.input, case.data_sets[0][0], strict=False))[1:]:
            if isinstance(value, np.ndarray | np.generic):
                graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(value), port.name))
                graph.input.remove(port)
        yield case.model.SerializeToString()


def model_seeds(folders):
    files = [path for folder in folders for path in folder.rglob("*.onnx") if path.is_file()]
    contents = [path.read_bytes() for path in files if path.stat().st_size <= LARGEST_SEED]
    kinds = {}
    with tempfile.NamedTemporaryFile() as file:
        for content in sorted([*contents, *operator_cases()], key=len):
            Path(file.name).write_bytes(content)
            try:
                sb.Session(file.name, 1)
            except sb.Error:
                continue
            nodes = onnx.load_from_string(content).graph.node
            kind = frozenset((node.op_type, *(a.name for a in node.attribute)) for node in nodes)
            kinds.setdefault(kind, []).append(content)
    return [seed for seeds in kinds.values() for seed in seeds[:SEEDS_OF_A_KIND]]


def tensor_seeds():
    x = np.linspace(-1, 2, 24, dtype=np.float32).reshape(3, 8)
    items = [sb.pack_rowwise(x, bits) for bits in (2, 4, 8)]
    for dtype in ("int2", "uint4", "int8", "uint16"):
        items += [sb.quantize(x, dtype), sb.quantize(x, dtype, axis=0, tile_size=3)]
    for method in ("absmax", "minmax,0.5", "rms,3", "fixed,-1,2", "percentile,99", "mse"):
        yield method.encode()
        for axis in (None, 0):
            items.append(sb.Observer("int8", axis=axis, calibration=method))
            items[-1].update(x[:, :2])
    with tempfile.NamedTemporaryFile() as file:
        for item in items:
            sb.save({"é": item}, file.name)
            yield Path(file.name).read_bytes()

    yield safetensors.numpy.save({"wte.weight": x.astype(np.float16), "ln_f.weight": x[0]})


def write(folder, seeds):
    folder.mkdir(parents=True, exist_ok=True)
    for seed in seeds:
        if len(seed) <= LARGEST_SEED:
            (folder / hashlib.sha1(seed).hexdigest()).write_bytes(seed)


if __name__ == "__main__":
    corpus, *folders = map(Path, sys.argv[1:])
    write(corpus / "tensors", tensor_seeds())
    write(corpus / "model", model_seeds([DATA, *folders]))
