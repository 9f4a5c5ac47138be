"""How time and memory grow at ten times the usual batch, length and number of nodes."""

from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

import samebits as sb
from footprint import probe
from timing import PEAKS, alternate, median, run_at_limit

_WIDTH = 384
_HEADS = 12
# Layers, samples and tokens.
_USUAL = (6, 1, 128)
_GROWN = {"batch": (6, 10, 128), "length": (6, 1, 1280), "nodes": (60, 1, 128)}


def _encoder(layers: int) -> onnx.ModelProto:
    """MiniLM's layers, with no table of positions to limit the length."""
    rng = np.random.default_rng(0)
    nodes: list[onnx.NodeProto] = []
    constants = {
        "heads": np.array([0, 0, _HEADS, -1]),
        "joined": np.array([0, 0, -1]),
        "scale": np.array((_WIDTH / _HEADS) ** -0.5, np.float32),
        "gain": np.ones(_WIDTH, np.float32),
    }

    def add(op: str, *inputs: str, **attributes: Any) -> str:
        nodes.append(helper.make_node(op, inputs, [f"v{len(nodes)}"], **attributes))
        return f"v{len(nodes) - 1}"

    def linear(x: str, inputs: int = _WIDTH, outputs: int = _WIDTH) -> str:
        name = f"w{len(constants)}"
        constants[name] = rng.standard_normal((inputs, outputs), np.float32) * inputs**-0.5
        return add("MatMul", x, name)

    x = "x"
    for _ in range(layers):
        query, key, value = (
            add("Transpose", add("Reshape", linear(x), "heads"), perm=order)
            for order in ([0, 2, 1, 3], [0, 2, 3, 1], [0, 2, 1, 3])
        )
        weights = add("Softmax", add("Mul", add("MatMul", query, key), "scale"))
        context = add(
            "Reshape", add("Transpose", add("MatMul", weights, value), perm=[0, 2, 1, 3]), "joined"
        )
        x = add("LayerNormalization", add("Add", linear(context), x), "gain")
        inner = add("Gelu", linear(x, outputs=4 * _WIDTH))
        x = add("LayerNormalization", add("Add", linear(inner, 4 * _WIDTH), x), "gain")
    ports = [
        [helper.make_tensor_value_info(name, TensorProto.FLOAT, ["batch", "tokens", _WIDTH])]
        for name in ("x", x)
    ]
    weights_of = [numpy_helper.from_array(array, name) for name, array in constants.items()]
    graph = helper.make_graph(nodes, "encoder", ports[0], ports[1], weights_of)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 21)], ir_version=10)


def _files(work: Path, layers: int, samples: int, tokens: int) -> tuple[Path, Path]:
    model, inputs = work / f"growth-{layers}.onnx", work / f"growth-{samples}x{tokens}.npz"
    if not model.exists():
        source = work / "growth-float.onnx"
        onnx.save(_encoder(layers), source)
        sb.quantize_model(source, model)
        source.unlink()
    x = np.random.default_rng(0).standard_normal((samples, tokens, _WIDTH), np.float32)
    np.savez(inputs, x=x)
    return model, inputs


def measure(work: Path, rounds: int) -> list[dict[str, Any]]:
    files = {name: _files(work, *sizes) for name, sizes in {"usual": _USUAL, **_GROWN}.items()}
    runs = {
        name: (sb.Session(model, 1), dict(np.load(inputs)))
        for name, (model, inputs) in files.items()
    }
    calls = {name: partial(session.run, None, feeds) for name, (session, feeds) in runs.items()}
    times = alternate({**calls, **PEAKS}, rounds)
    probes = [{name: probe("samebits", *files[name]) for name in files} for _ in range(5)]
    found = {
        name: {
            "operations": median(run_at_limit(*runs[name], times)),
            "run": median(times[name]),
            **{key: median([run[name][key] for run in probes]) for key in ("load_ms", "own_mb")},
        }
        for name in files
    }
    usual = found.pop("usual")
    return [
        {"grown": name, **{key: figures[key] / usual[key] for key in usual}}
        for name, figures in found.items()
    ]
