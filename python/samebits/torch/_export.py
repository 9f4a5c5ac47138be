"""Writes a trained model as a quantized ONNX file.

PyTorch's exporter handles all but the quantized layers. It sees each of those as one opaque node,
which is then replaced, so that none of its rewrites can change their arithmetic.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from samebits import _core
from samebits._base.arrays import PathArgument, as_path
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits._base.files import check_replaceable, publish, staging_folder
from samebits.runtime.session import Session
from samebits.torch._modules import QtConv, QtLayer
from samebits.training.product import dilated

if TYPE_CHECKING:
    from samebits.training.onnx_layers import TrainedLayer

_OPSET = 21
_STAND_IN_DOMAIN = "samebits_export"
# Protobuf's limit, less room for the graph.
_LARGEST_WEIGHTS = 2**31 - 2**26


def _trained(name: str, layer: Any) -> "TrainedLayer":
    from samebits.training.onnx_layers import TrainedLayer

    def array(x: Tensor | None) -> Any:
        return None if x is None else x.float().contiguous().numpy(force=True)

    has_range = layer.rule.act_static_scale and layer.act_batches > 0
    attributes = None
    if isinstance(layer, QtConv):
        attributes = {
            "strides": layer.stride,
            "dilations": layer.dilation,
            "group": layer.groups,
            "pads": [pair[end] for end in (0, 1) for pair in layer.zero_padding()],
        }
    weight = layer.weight if attributes else layer.matrix()
    ends = layer.act_range if has_range else None
    return TrainedLayer(name, layer.rule, array(weight), array(layer.bias), array(ends), attributes)


def _stand_in(layer: Any, number: int, input: Tensor) -> Tensor:
    if not isinstance(layer, QtConv):
        x, shape = input, [*input.shape[:-1], layer.matrix().shape[0]]
    else:
        x = layer.as_batch(input)
        shape = [x.shape[0], layer.weight.shape[0]]
        for axis, pads in enumerate(layer.zero_padding()):
            reach = dilated(layer.weight.shape[2 + axis], layer.dilation[axis])
            shape.append((x.shape[2 + axis] + sum(pads) - reach) // layer.stride[axis] + 1)
    output = torch.onnx.ops.symbolic(
        f"{_STAND_IN_DOMAIN}::Layer", [x], {"number": number}, dtype=x.dtype, shape=shape, version=1
    )
    return output if x.ndim == input.ndim else output.squeeze(0)


@contextmanager
def _prepared(model: nn.Module, layers: list[Any]) -> Iterator[None]:
    """In eval mode, with stand-ins, and without the exporter's remarks about its own insides."""
    modes = [(module, module.training) for module in model.modules()]
    loggers = [logging.getLogger(name) for name in ("torch.onnx", "onnxscript", "onnx_ir")]
    levels = [logger.level for logger in loggers]
    try:
        model.eval()
        for number, layer in enumerate(layers):
            layer.forward = partial(_stand_in, layer, number)
        for logger in loggers:
            logger.setLevel(logging.ERROR)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", FutureWarning)
            yield
    finally:
        for layer in layers:
            vars(layer).pop("forward", None)
        for module, mode in modes:
            module.training = mode
        for logger, level in zip(loggers, levels, strict=True):
            logger.setLevel(level)


def _free_axes(x: Any) -> Any:
    """The batch, and the tokens of ids and masks, wherever the model lets them vary."""
    if not isinstance(x, Tensor):
        return None
    free = min(x.ndim, 1 if x.is_floating_point() else 2)
    return dict.fromkeys(range(free), torch.export.Dim.AUTO)


def _trace(model: nn.Module, example_inputs: Any, options: dict[str, Any]) -> Any:
    by_name = dict(example_inputs) if isinstance(example_inputs, Mapping) else {}
    in_order = (example_inputs,) if isinstance(example_inputs, Tensor) else tuple(example_inputs)
    if options["dynamic_shapes"] is None:
        named = {name: _free_axes(x) for name, x in by_name.items()}
        options["dynamic_shapes"] = named or tuple(map(_free_axes, in_order))
    try:
        program = torch.onnx.export(
            model,
            () if by_name else in_order,
            kwargs=by_name,
            opset_version=_OPSET,
            dynamo=True,
            verbose=False,
            **options,
        )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"PyTorch cannot export the model: {reason}") from error
    return program.model_proto


def _replace_stand_ins(proto: Any, layers: list["TrainedLayer"], scratch: Path) -> None:
    import onnx

    from samebits.training.onnx_layers import DOMAIN, LayerWriter

    writer = LayerWriter()
    graph = proto.graph
    for node in graph.node:
        if node.domain == _STAND_IN_DOMAIN:
            writer.write(layers[node.attribute[0].i], node.input[0], node.output[0])
        else:
            writer.nodes.append(node)
    used = {name for node in writer.nodes for name in node.input} | {y.name for y in graph.output}
    constants = [tensor for tensor in graph.initializer if tensor.name in used] + writer.constants
    # Made anew, because the exporter's notes on every part hold the paths of this machine.
    nodes = onnx.helper.make_graph(writer.nodes, "trained", graph.input, graph.output, constants)
    for part in (*nodes.node, *nodes.input, *nodes.output, *nodes.initializer):
        part.ClearField("metadata_props")
    graph.CopyFrom(nodes)
    _core.write_layer_functions(scratch)
    called = {node.op_type for node in graph.node if node.domain == DOMAIN}
    proto.functions.extend(f for f in onnx.load(scratch).functions if f.name in called)
    scratch.unlink()
    for opset in proto.opset_import:
        if opset.domain == _STAND_IN_DOMAIN:
            opset.domain = DOMAIN


def _save(proto: Any, staged: Path, target: Path) -> None:
    import onnx

    is_large = sum(len(tensor.raw_data) for tensor in proto.graph.initializer) > _LARGEST_WEIGHTS
    data = f"{target.name}.data"
    onnx.save(
        proto, staged / target.name, "protobuf", save_as_external_data=is_large, location=data
    )
    names = [data, target.name] if is_large else [target.name]
    publish({staged / name: target.with_name(name) for name in names})


def export(
    model: nn.Module,
    example_inputs: Tensor | Sequence[Any] | Mapping[str, Any],
    path: PathArgument,
    *,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_shapes: Any = None,
) -> None:
    """Writes a model from `quantize_module` with the codes and ranges that it has in eval mode.

    The keywords are those of `torch.onnx.export`. By default the first axis of each input is free,
    and so is the second of an integer input. A rule that a file cannot hold is refused.
    """
    from samebits.training.onnx_layers import check_exportable

    if not isinstance(model, nn.Module):
        raise InvalidTypeError(f"model is {type(model).__name__}; it must be a torch.nn.Module")
    if not isinstance(example_inputs, Tensor | tuple | list | Mapping):
        raise InvalidTypeError(
            f"example_inputs is {type(example_inputs).__name__}; it must be a tensor, or a tuple "
            "or dictionary of arguments"
        )
    target = as_path(path, "path")
    check_replaceable(target)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QtLayer)}
    if not any(layer.rule.weight_qtype or layer.rule.act_qtype for layer in layers.values()):
        raise InvalidValueError("the model has no quantized layer; call quantize_module first")
    for name, layer in layers.items():
        if layer.weight.dtype != torch.float32:
            raise InvalidTypeError(f"'{name}' is {layer.weight.dtype}; export model.float()")
    trained = [_trained(name, layer) for name, layer in layers.items()]
    for exported in trained:
        check_exportable(exported)
    options = {
        "input_names": input_names,
        "output_names": output_names,
        "dynamic_shapes": dynamic_shapes,
    }
    with _prepared(model, list(layers.values())):
        proto = _trace(model, example_inputs, options)
    with staging_folder(target) as staged:
        _replace_stand_ins(proto, trained, staged / f"{target.name}.functions")
        _save(proto, staged, target)
    try:
        Session(target, threads=1)
    except ModelError as error:
        warnings.warn(f"the file is written, but Session cannot run it: {error}", stacklevel=2)
