"""ONNX Runtime, at its best documented settings."""

import logging
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import onnx
import onnxruntime
from onnx import helper, numpy_helper

from samebits.models.export import cached_export, export, local_key
from samebits.models.resolve import open_model

_VARIANTS = ("plain", "optimized", "per-channel")
TIMED_VARIANTS = _VARIANTS[:2]


def float_file(name: str) -> Path:
    """The published ONNX file, or else PyTorch's export, which is what the peers' users have."""
    model = open_model(name)
    if not model.is_checkpoint:
        return model.path
    folder = cached_export(f"for-peers-{local_key(model.folder, model.root)}")
    if not (folder / "model.onnx").is_file():
        export(model.folder, model.root, folder, name)
    return folder / "model.onnx"


def open_session(model: Path | bytes, threads: int, exact: bool = False) -> Any:
    """`exact` avoids the saturating int8 kernel that is the default on a CPU without VNNI."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    options.log_severity_level = 3
    if exact:
        options.add_session_config_entry("session.x64quantprecision", "1")
    return onnxruntime.InferenceSession(model, options, providers=["CPUExecutionProvider"])


def quantize(
    source: Path, folder: Path, variants: Iterable[str] = _VARIANTS, family: str = "bert"
) -> dict[str, Path]:
    """quantize_dynamic's models by variant. Those that the folder has are reused."""
    from onnxruntime.quantization import quantize_dynamic
    from onnxruntime.transformers.optimizer import optimize_model

    logging.disable(logging.WARNING)
    folder.mkdir(exist_ok=True)
    files = {variant: folder / f"ort-{variant}.onnx" for variant in variants}
    for variant, path in files.items():
        if path.exists():
            continue
        if variant == "optimized":
            optimize_model(str(source), family, opt_level=0).save_model_to_file(
                str(fused := path.with_suffix(".float"))
            )
            quantize_dynamic(fused, path, extra_options={"DefaultTensorType": 1})
            fused.unlink()
        else:
            quantize_dynamic(source, path, per_channel=variant == "per-channel")
    logging.disable(logging.NOTSET)
    return files


def quantize_static(source: Path, output: Path, batches: Iterable[dict[str, Any]]) -> None:
    """uint8 activations and int8 weights by channel, after ONNX Runtime's own preparation."""
    from onnxruntime import quantization

    remaining = iter(batches)
    reader = SimpleNamespace(get_next=lambda: next(remaining, None))
    prepared = output.with_suffix(".prepared")
    quantization.quant_pre_process(source, prepared, skip_symbolic_shape=True)
    quantization.quantize_static(
        prepared, output, reader, per_channel=True, activation_type=quantization.QuantType.QUInt8
    )


def _fold_into_float32(graph: onnx.GraphProto) -> None:
    """Applies each weight's Cast and Transpose, except the Transpose that a tied head reads."""
    stored = {tensor.name: tensor for tensor in graph.initializer}
    for node in list(graph.node)[:-2]:
        if node.op_type in ("Cast", "Transpose") and node.input[0] in stored:
            tensor = stored[node.output[0]] = stored.pop(node.input[0])
            values = numpy_helper.to_array(tensor).astype("float32")
            folded = values if node.op_type == "Cast" else values.T
            tensor.CopyFrom(numpy_helper.from_array(folded, node.output[0]))
            graph.node.remove(node)


def quantize_decoder(source: Path, output: Path, includes_head: bool) -> None:
    """MatMulNBits in blocks of 32, on int8 activations. The input `rows` selects the logits."""
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    model = onnx.load(source)
    graph = model.graph
    _fold_into_float32(graph)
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
