"""Arithmetic, pools and activations on QTensors with 8-bit codes and one scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits._base.arrays import as_flag, as_int, as_text
from samebits._base.errors import InvalidValueError, check_choice, check_type, check_value
from samebits.ops.eager import Attributes, output_parameters, per_axis, run_operator
from samebits.tensor.qtensor import QTensor

_ACTIVATIONS = {
    "elu": "Elu",
    "gelu": "Gelu",
    "hardsigmoid": "HardSigmoid",
    "hardswish": "HardSwish",
    "leaky_relu": "LeakyRelu",
    "relu": "Relu",
    "relu6": "Clip",
    "sigmoid": "Sigmoid",
    "silu": "Swish",
    "tanh": "Tanh",
}


def _as_quantized(value: QTensor, name: str) -> QTensor:
    check_type(name, value, QTensor, "a QTensor")
    return value


def add(
    a: QTensor,
    b: QTensor,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """a + b, broadcast: a QTensor with `output_scale`, or else float32."""
    output = output_parameters(_as_quantized(a, "a"), output_scale, output_zero_point, output_dtype)
    return run_operator("Add", [a, _as_quantized(b, "b")], {}, output)


def multiply(
    a: QTensor,
    b: QTensor,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """a * b, broadcast: a QTensor with `output_scale`, or else float32."""
    output = output_parameters(_as_quantized(a, "a"), output_scale, output_zero_point, output_dtype)
    return run_operator("Mul", [a, _as_quantized(b, "b")], {}, output)


def concat(
    tensors: Sequence[QTensor],
    axis: int = 0,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """Joins tensors whose scales may differ: a QTensor with `output_scale`, or else float32."""
    check_type("tensors", tensors, list | tuple, "a list")
    if not tensors:
        raise InvalidValueError("tensors is empty; it needs at least one QTensor")
    parts = [_as_quantized(part, f"tensors[{index}]") for index, part in enumerate(tensors)]
    output = output_parameters(parts[0], output_scale, output_zero_point, output_dtype)
    return run_operator("Concat", parts, {"axis": as_int(axis, "axis")}, output)


def activation(
    x: QTensor,
    name: str,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """Applies the function that torch.nn.functional has by that name, through a table of codes."""
    check_choice("name", name, _ACTIVATIONS)
    output = output_parameters(_as_quantized(x, "x"), output_scale, output_zero_point, output_dtype)
    bounds = [np.array(0.0), np.array(6.0)] if name == "relu6" else []
    slope = {"alpha": 1 / 6} if name == "hardsigmoid" else {}
    return run_operator(_ACTIVATIONS[name], [x, *bounds], slope, output)


def _spatial_axes(x: QTensor) -> int:
    if not 3 <= _as_quantized(x, "x").ndim <= 5:
        raise InvalidValueError(
            f"x has shape {list(x.shape)}; it must be [batch, channels] and 1 to 3 more axes"
        )
    return x.ndim - 2


def _pool_window(x: QTensor, size: Any, stride: Any, padding: Any, ceil: bool) -> Attributes:
    axes = _spatial_axes(x)
    kernel = per_axis(size, "kernel_size", axes, 1)
    pads = per_axis(padding, "padding", axes, 0)
    if any(pad >= taps for pad, taps in zip(pads, kernel, strict=True)):
        raise InvalidValueError(f"padding is {padding!r}; it must be less than kernel_size, {size}")
    return {
        "kernel_shape": kernel,
        "strides": kernel if stride is None else per_axis(stride, "stride", axes, 1),
        "pads": 2 * pads,
        "ceil_mode": int(as_flag(ceil, "ceil_mode")),
    }


def _run_to_codes(op: str, operands: list[Any], attributes: Attributes, output: Any) -> QTensor:
    """Without `output`, the result keeps the first operand's scale and zero point."""
    result: QTensor = run_operator(op, operands, attributes, output or operands[0]._core)
    return result


def max_pool(
    x: QTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
) -> QTensor:
    """The largest code of each window, over the axes after the channels."""
    window = _pool_window(x, kernel_size, stride, padding, ceil_mode)
    window["dilations"] = per_axis(dilation, "dilation", x.ndim - 2, 1)
    return _run_to_codes("MaxPool", [x], window, None)


def avg_pool(
    x: QTensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    output_scale: Any = None,
    output_zero_point: Any = 0,
) -> QTensor:
    """The mean of each window. Without `output_scale` it keeps x's scale and zero point."""
    window = _pool_window(x, kernel_size, stride, padding, ceil_mode)
    window["count_include_pad"] = int(as_flag(count_include_pad, "count_include_pad"))
    output = output_parameters(x, output_scale, output_zero_point, None)
    return _run_to_codes("AveragePool", [x], window, output)


def resize(x: QTensor, size: Any, mode: str = "nearest", align_corners: bool = False) -> QTensor:
    """Resizes the axes after the channels as PyTorch's interpolate does, by nearest or linear."""
    mode, align_corners = as_text(mode, "mode"), as_flag(align_corners, "align_corners")
    is_known = mode == "linear" or (mode == "nearest" and not align_corners)
    check_value("mode", mode, is_known, "'linear', or 'nearest' without align_corners")
    sizes = per_axis(size, "size", _spatial_axes(x), 1)
    linear_positions = "align_corners" if align_corners else "half_pixel"
    settings = {
        "mode": mode,
        "nearest_mode": "floor",
        "coordinate_transformation_mode": linear_positions if mode == "linear" else "asymmetric",
    }
    shape = np.array([*x.shape[:2], *sizes])
    return _run_to_codes("Resize", [x, None, None, shape], settings, None)
