"""Arithmetic, pools and activations on QTensors with 8-bit codes and one scale."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import as_int
from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.ops.eager import as_quantized, output_parameters, per_axis, run_operator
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


def add(
    a: QTensor,
    b: QTensor,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """a + b, broadcast: a QTensor with `output_scale`, or else float32."""
    output = output_parameters(as_quantized(a, "a"), output_scale, output_zero_point, output_dtype)
    return run_operator("Add", [a, as_quantized(b, "b")], {}, output)


def multiply(
    a: QTensor,
    b: QTensor,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """a * b, broadcast: a QTensor with `output_scale`, or else float32."""
    output = output_parameters(as_quantized(a, "a"), output_scale, output_zero_point, output_dtype)
    return run_operator("Mul", [a, as_quantized(b, "b")], {}, output)


def concat(
    tensors: Sequence[QTensor],
    axis: int = 0,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """Joins tensors whose scales may differ: a QTensor with `output_scale`, or else float32."""
    if not isinstance(tensors, list | tuple):
        raise InvalidTypeError(f"tensors is {type(tensors).__name__}; it must be a list")
    if not tensors:
        raise InvalidValueError("tensors is empty; it needs at least one QTensor")
    parts = [as_quantized(part, f"tensors[{index}]") for index, part in enumerate(tensors)]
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
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise InvalidValueError(f"name is {name!r}; it must be one of {', '.join(_ACTIVATIONS)}")
    output = output_parameters(as_quantized(x, "x"), output_scale, output_zero_point, output_dtype)
    bounds = [np.array(0.0), np.array(6.0)] if name == "relu6" else []
    slope: dict[str, Any] = {"alpha": 1 / 6} if name == "hardsigmoid" else {}
    return run_operator(_ACTIVATIONS[name], [x, *bounds], slope, output)


def _spatial_axes(x: QTensor) -> int:
    if not 3 <= as_quantized(x, "x").ndim <= 5:
        raise InvalidValueError(
            f"x has shape {list(x.shape)}; it must be [batch, channels] and 1 to 3 more axes"
        )
    return x.ndim - 2


def _pool_window(x: QTensor, size: Any, stride: Any, padding: Any, ceil: bool) -> dict[str, Any]:
    axes = _spatial_axes(x)
    kernel = per_axis(size, "kernel_size", axes, 1)
    pads = per_axis(padding, "padding", axes, 0)
    if any(pad >= taps for pad, taps in zip(pads, kernel, strict=True)):
        raise InvalidValueError(f"padding is {padding!r}; it must be less than kernel_size, {size}")
    return {
        "kernel_shape": kernel,
        "strides": kernel if stride is None else per_axis(stride, "stride", axes, 1),
        "pads": 2 * pads,
        "ceil_mode": int(bool(ceil)),
    }


def _given_or_own(x: QTensor, scale: Any, zero_point: Any) -> _core.Quantization:
    given = output_parameters(x, scale, zero_point, None)
    return x._core if given is None else given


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
    result: QTensor = run_operator("MaxPool", [x], window, x._core)
    return result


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
    window["count_include_pad"] = int(bool(count_include_pad))
    output = _given_or_own(x, output_scale, output_zero_point)
    result: QTensor = run_operator("AveragePool", [x], window, output)
    return result


def resize(x: QTensor, size: Any, mode: str = "nearest", align_corners: bool = False) -> QTensor:
    """Resizes the axes after the channels as PyTorch's interpolate does, by nearest or linear."""
    if mode not in ("nearest", "linear") or (align_corners and mode != "linear"):
        raise InvalidValueError(
            f"mode is {mode!r}; it must be 'linear', or 'nearest' without align_corners"
        )
    sizes = per_axis(size, "size", _spatial_axes(x), 1)
    linear_positions = "align_corners" if align_corners else "half_pixel"
    settings: dict[str, Any] = {
        "mode": mode,
        "nearest_mode": "floor",
        "coordinate_transformation_mode": linear_positions if mode == "linear" else "asymmetric",
    }
    shape = np.array([*x.shape[:2], *sizes])
    result: QTensor = run_operator("Resize", [x, None, None, shape], settings, x._core)
    return result
