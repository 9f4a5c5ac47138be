"""ONNX Runtime, at its best documented settings."""

import logging
import math
import time
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper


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


def quantize_static(source: Path, output: Path, batches: Iterable[dict[str, Any]]) -> None:
    """uint8 activations and int8 weights by channel, after the preparation that it recommends."""
    from onnxruntime import quantization

    remaining = iter(batches)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    prepared = output.with_suffix(".prepared")
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared, output, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def quantize_decoder(source: Path, output: Path, includes_head: bool) -> None:
    """MatMulNBits in blocks of 32, on int8 activations. The input `rows` selects the logits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    graph = model.graph
    *_, turn, head = graph.node
    if includes_head:  # it quantizes only matrices that are stored as they are used
        (table,) = (tensor for tensor in graph.initializer if tensor.name == turn.input[0])
        graph.initializer.append(numpy_helper.from_array(numpy_helper.to_array(table).T, "head"))
        head.input[1] = "head"
    graph.input.append(helper.make_tensor_value_info("rows", onnx.TensorProto.INT64, [None]))
    selection = helper.make_node("Gather", [head.input[0], "rows"], ["selected"], axis=1)
    head.input[0] = "selected"
    graph.node.insert(len(graph.node) - 1, selection)
    if includes_head:
        graph.node.remove(turn)
    graph.output[0].type.tensor_type.shape.dim[1].Clear()
    logging.disable(logging.WARNING)
    quantizer = MatMulNBitsQuantizer(model, block_size=32, is_symmetric=True, accuracy_level=4)
    quantizer.process()
    logging.disable(logging.NOTSET)
    onnx.save(quantizer.model.model, output)


def count_operations(source: Path) -> int:
    """In a model's convolutions on one sample, two for each product."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(source)).graph
    weights = {tensor.name: math.prod(tensor.dims) for tensor in graph.initializer}
    pixels = {
        value.name: math.prod(axis.dim_value for axis in value.type.tensor_type.shape.dim[2:])
        for value in graph.value_info
    }
    layers = (node for node in graph.node if node.op_type == "Conv")
    return sum(2 * weights[node.input[1]] * pixels[node.output[0]] for node in layers)
