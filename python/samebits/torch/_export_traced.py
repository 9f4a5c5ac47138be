"""Writes any model as one quantized ONNX file, by way of PyTorch's exporter."""

import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import nn

from samebits import _core
from samebits._base.errors import ModelError
from samebits._base.files import staging_folder
from samebits.torch._classes import restoring
from samebits.torch._float_kernels import drop_float_kernels
from samebits.torch._ports import as_arguments, free_axes, name_outputs, with_named_keywords
from samebits.torch._stand_ins import StandIns
from samebits.training.exports import OPSET


@contextmanager
def _quietly() -> Iterator[None]:
    with ExitStack() as undo, warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)
        warnings.filterwarnings("ignore", "# The axis name")  # several inputs have the same axes
        for logger in map(logging.getLogger, ("torch.onnx", "onnxscript", "onnx_ir")):
            undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        yield


def _trace(model: nn.Module, example_inputs: Any, shapes: Any, **options: Any) -> Any:
    in_order, by_name = as_arguments(model, example_inputs)
    options |= {"opset_version": OPSET, "dynamo": True, "verbose": False}
    vars(model)["forward"] = with_named_keywords(model.forward, by_name)
    try:
        shapes = free_axes(model, in_order, by_name) if shapes is None else shapes
        return torch.onnx.export(model, in_order, kwargs=by_name, dynamic_shapes=shapes, **options)
    except torch.onnx.OnnxExporterError as error:
        reason = str(error.__cause__ or error).strip().partition("\n")[0]
        raise ModelError(f"PyTorch cannot export the model: {reason}") from error


def export_traced(
    model: nn.Module, example_inputs: Any, path: Path, dynamic_shapes: Any = None, **names: Any
) -> None:
    """`names` are input_names and output_names."""
    with restoring(model), _quietly():
        drop_float_kernels(model.eval())
        stand_ins = StandIns(model)
        program = _trace(model, example_inputs, dynamic_shapes, **names)
    name_outputs(program, len(names.get("output_names") or ()))
    with staging_folder(path) as staged:
        program.save(staged / "traced.onnx", external_data=True)
        _core.export_traced(staged / "traced.onnx", stand_ins.uses, path)
