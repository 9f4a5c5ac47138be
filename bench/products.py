"""The dynamic int8 linear layer, floats in and floats out, against the limit and the peers."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from onnx import TensorProto, helper, numpy_helper

import peers
import samebits as sb
from timing import alternate, at_limit, median, run_peak, speedup

_TORCH_ENGINES = ("fbgemm", "onednn")
SHAPES = [
    (1, 768, 3072),
    (1, 4096, 4096),
    (16, 384, 1536),
    (128, 384, 384),
    (128, 768, 3072),
    (128, 3072, 768),
    (1024, 1024, 1024),
]


def _peer_model(weight: sb.QTensor, bias: Any) -> bytes:
    node = helper.make_node(
        "DynamicQuantizeMatMul", ["x", "w", "scale", "", "bias"], ["y"], domain="com.microsoft"
    )
    constants = {"w": weight.int_repr().T.copy(), "scale": weight.scale, "bias": bias}
    graph = helper.make_graph(
        [node],
        "product",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, None)],
        [helper.make_tensor_value_info("y", TensorProto.FLOAT, None)],
        [numpy_helper.from_array(array, name) for name, array in constants.items()],
    )
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    return bytes(helper.make_model(graph, opset_imports=opsets, ir_version=10).SerializeToString())


def _torch_layer(engine: str, weight: sb.QTensor, bias: Any, x: Any) -> Callable[[], object]:
    torch.backends.quantized.engine = engine
    packed = torch.ops.quantized.linear_prepack(weight.to_torch(), torch.from_numpy(bias))
    return partial(torch.ops.quantized.linear_dynamic, torch.from_numpy(x), packed)


def _measure_shape(rows: int, depth: int, columns: int, rounds: int) -> dict[str, Any]:
    rng = np.random.default_rng(0)
    x = rng.standard_normal((rows, depth), np.float32)
    weight = sb.quantize(rng.standard_normal((columns, depth), np.float32), axis=0)
    bias = rng.standard_normal(columns, np.float32)
    model = _peer_model(weight, bias)
    times = alternate(
        {
            "samebits": partial(sb.Linear(weight, bias), x),
            "limit": run_peak,
            "ort": partial(peers.open_session(model, 1).run, None, {"x": x}),
            **{engine: _torch_layer(engine, weight, bias, x) for engine in _TORCH_ENGINES},
        },
        rounds,
    )
    operations = 2 * rows * depth * columns
    limit = at_limit(times["limit"], operations)
    return {
        "shape": f"{rows}×{depth}×{columns}",
        "gops": operations / median(times["samebits"]) / 1e9,
        "limit_gops": operations / median(limit) / 1e9,
        "share": speedup(times["samebits"], limit),
        "vs_default": speedup(times["samebits"], times["ort"]),
        **{f"vs_{engine}": speedup(times["samebits"], times[engine]) for engine in _TORCH_ENGINES},
    }


def measure(rounds: int) -> list[dict[str, Any]]:
    sb.set_num_threads(1)
    torch.set_num_threads(1)
    return [_measure_shape(*shape, rounds) for shape in SHAPES]
