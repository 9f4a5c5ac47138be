"""quantize_linear and dequantize_linear as operators, which graphs record and passes can match."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import InvalidTypeError
from samebits.torch._engines import TorchArrays
from samebits.torch._layer import define_whole
from samebits.training import linear_codes

_ONNX_TYPES = {
    torch.float32: 1,
    torch.uint8: 2,
    torch.int8: 3,
    torch.uint16: 4,
    torch.int16: 5,
    torch.int32: 6,
}


@torch.library.custom_op("samebits::checked_zero_point", mutates_args=())
def _checked_zero_point(zero_point: Tensor, scale: Tensor, lowest: int, highest: int) -> Tensor:
    """An operator, so that a compiled graph looks at the numbers when it runs."""
    if not linear_codes.are_usable(TorchArrays(scale.device), scale, zero_point, lowest, highest):
        raise linear_codes.refusal(scale, zero_point, lowest, highest)
    return zero_point.clone()


_checked_zero_point.register_fake(lambda zero_point, *_: torch.empty_like(zero_point))
_checked_zero_point.register_vmap(lambda _, axes, *inputs: (_checked_zero_point(*inputs), axes[0]))


def _is_exporting(x: Tensor) -> bool:
    """Whether torch.onnx.export is at work by way of torch.export, whose tensors are not real."""
    return type(x) not in (Tensor, torch.nn.Parameter) and torch.onnx.is_in_onnx_export()


def _parameters(x: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None, *ends: int) -> Any:
    if zero_point.is_floating_point() or zero_point.dtype == torch.bool:
        raise InvalidTypeError(f"zero_point is {zero_point.dtype}; it must hold integers")
    scale, zero_point = (
        given.reshape(linear_codes.parameter_shape(name, given.shape, x.shape, axis)).to(x.device)
        for name, given in (("scale", scale.float()), ("zero_point", zero_point.long()))
    )
    if _is_exporting(x):
        return [x.flatten() if x.ndim else x for x in torch.broadcast_tensors(scale, zero_point)]
    return scale, _checked_zero_point(zero_point, scale.detach(), *ends)


def _onnx_node(op: str, inputs: list[Tensor], axis: int | None, dtype: torch.dtype) -> Tensor:
    attributes = {"axis": axis} if inputs[1].ndim else {}
    return torch.onnx.ops.symbolic(op, inputs, attributes, dtype=dtype, shape=inputs[0].shape)


def _quantize(x: Tensor, scale: Tensor, zero_point: Tensor, dtype: str, axis: int | None) -> Tensor:
    format = linear_codes.code_format(dtype)
    if not x.is_floating_point():
        raise InvalidTypeError(f"x is {x.dtype}; it must hold floats")
    scale, zero_point = _parameters(x, scale, zero_point, axis, format.lowest, format.highest)
    if not _is_exporting(x):
        return linear_codes.quantize(TorchArrays(x.device), x, scale, zero_point, format)
    container = getattr(torch, linear_codes.container_of(format))
    codes = _onnx_node(
        "QuantizeLinear", [x.float(), scale, zero_point.to(container)], axis, container
    )
    return codes.clamp(format.lowest, format.highest) if format.bits < 8 else codes


def _dequantize(codes: Tensor, scale: Tensor, zero_point: Tensor, axis: int | None) -> Tensor:
    if codes.is_floating_point() or codes.dtype in (torch.bool, torch.int64):
        raise InvalidTypeError(f"codes is {codes.dtype}; it must hold integers of at most 32 bits")
    ends = torch.iinfo(codes.dtype)
    scale, zero_point = _parameters(codes, scale, zero_point, axis, ends.min, ends.max)
    if not _is_exporting(codes):
        return linear_codes.dequantize(TorchArrays(codes.device), codes, scale, zero_point)
    inputs = [codes, scale, zero_point.to(codes.dtype)]
    return _onnx_node("DequantizeLinear", inputs, axis, torch.float32)


def _scripted_node(g: Any, op: str, inputs: Sequence[Any], axis: Any, dtype: torch.dtype) -> Any:
    """For the older exporter, which works on TorchScript's graph."""
    x, scale, zero_point = inputs
    zeros = g.op("Cast", zero_point, to_i=_ONNX_TYPES[dtype])
    parameters = g.op("Cast", scale, to_i=_ONNX_TYPES[torch.float32]), zeros
    if axis.node().mustBeNone():
        return g.op(op, x, *(g.op("Squeeze", own) for own in parameters))
    shape = g.op("Shape", g.op("Add", scale, g.op("CastLike", zero_point, scale)))
    expanded = (g.op("Expand", own, shape) for own in parameters)
    return g.op(op, x, *expanded, axis_i=int(axis.node().t("value")))


def _scripted_quantize(g: Any, x: Any, scale: Any, zero_point: Any, dtype: Any, axis: Any) -> Any:
    format = linear_codes.code_format(dtype.node().s("value"))
    container = getattr(torch, linear_codes.container_of(format))
    codes = _scripted_node(g, "QuantizeLinear", (x, scale, zero_point), axis, container)
    ends = (torch.tensor(end, dtype=container) for end in (format.lowest, format.highest))
    return (
        g.op("Clip", codes, *(g.op("Constant", value_t=x) for x in ends))
        if format.bits < 8
        else codes
    )


def _scripted_dequantize(g: Any, codes: Any, scale: Any, zero_point: Any, axis: Any) -> Any:
    inputs = codes, scale, zero_point
    return _scripted_node(g, "DequantizeLinear", inputs, axis, codes.type().dtype())


torch.onnx.register_custom_op_symbolic("samebits::quantize_linear", _scripted_quantize, 15)
torch.onnx.register_custom_op_symbolic("samebits::dequantize_linear", _scripted_dequantize, 15)
define_whole("quantize_linear", _quantize)
define_whole("dequantize_linear", _dequantize)


def _as_tensor(value: Tensor | int | float) -> Tensor:
    if isinstance(value, Tensor):
        return value
    if isinstance(value, int):
        return torch.tensor(value)
    return torch.tensor(value)


def _name_of(dtype: str | int) -> str:
    """In TorchScript, a dtype is a number."""
    if not torch.jit.is_scripting():
        return str(dtype).removeprefix("torch.").replace("qu", "u").replace("qi", "i")
    if isinstance(dtype, str):
        return dtype
    names = {torch.uint8: "uint8", torch.int8: "int8", torch.int16: "int16"}
    return names.get(dtype, "another dtype")


def quantize_linear(
    x: Tensor,
    scale: Tensor | int | float,
    zero_point: Tensor | int | float,
    dtype: str | int,
    axis: int | None = None,
) -> Tensor:
    """clamp(round(x / scale) + zero_point), as ONNX's QuantizeLinear, to which it exports.

    `dtype` is int2 to int8, uint2 to uint8, int16 or uint16, as a name or as PyTorch's dtype. With
    `axis`, each of its indices has a scale and a zero point.
    """
    parameters = _as_tensor(scale), _as_tensor(zero_point)
    return torch.ops.samebits.quantize_linear(x, *parameters, _name_of(dtype), axis)


def dequantize_linear(
    codes: Tensor,
    scale: Tensor | int | float,
    zero_point: Tensor | int | float,
    axis: int | None = None,
) -> Tensor:
    """(codes - zero_point) * scale in float32, as ONNX's DequantizeLinear, to which it exports."""
    return torch.ops.samebits.dequantize_linear(
        codes, _as_tensor(scale), _as_tensor(zero_point), axis
    )
