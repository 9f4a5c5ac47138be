"""Writes a trained model as a quantized ONNX file.

PyTorch's exporter traces the model, and sees each quantized layer as one opaque node, so that none
of its rewrites can change that layer's arithmetic. The core then reads the traced file, puts the
layers in those nodes' places, and writes the result.
"""

import logging
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from samebits import _core
from samebits._base.arrays import PathArgument, as_path
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError, check_type
from samebits._base.files import check_replaceable, staging_folder
from samebits.rules.rule import resolve
from samebits.runtime.session import Session
from samebits.torch._engines import as_numpy
from samebits.torch._layer import is_sharded
from samebits.torch._modules import QtConv, QtLayer
from samebits.torch._ports import (
    as_arguments,
    check_names,
    free_axes,
    name_outputs,
    with_named_keywords,
)
from samebits.training.product import dilated

# What export_trained, in onnx/trained_layer.h, expects of the traced file.
_OPSET = 21
_STAND_IN = "samebits_export::Layer"
# These compute a layer's weight before each call.
_WEIGHT_HOOKS = (BasePruningMethod, SpectralNorm, WeightNorm)


def _trained(name: str, layer: Any) -> _core.TrainedLayer:
    def array(x: Tensor | None) -> Any:
        return None if x is None else as_numpy(x.float())

    for hook in layer._forward_pre_hooks.values():
        if isinstance(hook, _WEIGHT_HOOKS):  # the weight dates from before the last optimizer step
            hook(layer, ())
    if is_sharded(layer.weight):
        raise InvalidTypeError(
            f"'{name}' is sharded; load the full state dict into an unsharded model to export it"
        )
    if layer.weight.is_meta:
        raise InvalidValueError(f"'{name}' is on the meta device, so it has no weights to export")
    if layer.weight.dtype != torch.float32:
        raise InvalidTypeError(f"'{name}' is {layer.weight.dtype}; export model.float()")
    has_range = layer.rule.act_static_scale and layer.act_batches > 0
    attributes: dict[str, Any] | None = None
    if isinstance(layer, QtConv):
        attributes = {
            "strides": layer.stride,
            "dilations": layer.dilation,
            "group": layer.groups,
            "pads": [pair[end] for end in (0, 1) for pair in layer.zero_padding()],
        }
    weight = layer.weight if attributes else layer.matrix()
    ends = layer.act_range if has_range else None
    arrays = array(weight), array(layer.bias), array(ends)
    return _core.TrainedLayer(name, resolve(layer.rule), *arrays, attributes)


def _stand_in(layer: Any, number: int, input: Tensor) -> Tensor:
    if not isinstance(layer, QtConv):
        x, shape = input, [*input.shape[:-1], layer.matrix().shape[0]]
    else:
        x = layer.padded(input if input.ndim == layer.weight.ndim else input.unsqueeze(0))
        shape = [x.shape[0], layer.weight.shape[0]]
        for axis, pads in enumerate(layer.zero_padding()):
            reach = dilated(layer.weight.shape[2 + axis], layer.dilation[axis])
            shape.append((x.shape[2 + axis] + sum(pads) - reach) // layer.stride[axis] + 1)
    output = torch.onnx.ops.symbolic(
        _STAND_IN, [x], {"number": number}, dtype=x.dtype, shape=shape, version=1
    )
    return output if x.ndim == input.ndim else output.squeeze(0)


@contextmanager
def _prepared(model: nn.Module, layers: list[Any]) -> Iterator[None]:
    """Puts the model in eval mode, gives its layers stand-ins, and quietens PyTorch's exporter."""
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        for module in model.modules():
            undo.callback(setattr, module, "training", module.training)
        model.eval()
        for number, layer in enumerate(layers):
            stand_in = partial(_stand_in, layer, number)
            undo.enter_context(mock.patch.object(layer, "forward", stand_in))
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _trace(model: nn.Module, example_inputs: Any, shapes: Any, **options: Any) -> Any:
    in_order, by_name = as_arguments(model, example_inputs)
    options |= {"opset_version": _OPSET, "dynamo": True, "verbose": False}
    try:
        with mock.patch.object(model, "forward", with_named_keywords(model.forward, by_name)):
            shapes = free_axes(model, in_order, by_name) if shapes is None else shapes
            return torch.onnx.export(
                model, in_order, kwargs=by_name, dynamic_shapes=shapes, **options
            )
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"PyTorch cannot export the model: {reason}") from error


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
    and so is the second of an integer input; outputs that the model names keep their names. A
    layer that a file cannot hold is refused.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    wanted = "a tensor, or a tuple or dictionary of arguments"
    check_type("example_inputs", example_inputs, Tensor | tuple | list | Mapping, wanted)
    target = as_path(path, "path")
    check_replaceable(target)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, QtLayer)}
    if not any(layer.rule.weight_qtype or layer.rule.act_qtype for layer in layers.values()):
        raise InvalidValueError("the model has no quantized layer; call quantize_module first")
    names = {"input_names": input_names, "output_names": output_names}
    for keyword, given in names.items():
        check_names(keyword, given)
    with _prepared(model, list(layers.values())):
        trained = [_trained(name, layer) for name, layer in layers.items()]
        program = _trace(model, example_inputs, dynamic_shapes, **names)
    name_outputs(program, len(output_names or ()))
    with staging_folder(target) as staged:
        program.save(staged / "traced.onnx", external_data=True)
        _core.export_trained(staged / "traced.onnx", trained, target)
    try:
        Session(target, threads=1)
    except ModelError as error:
        warnings.warn(f"the file is written, but Session cannot run it: {error}", stacklevel=2)
