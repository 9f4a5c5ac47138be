"""Convolutions as eager calls, in PyTorch's layouts."""

from typing import Any

from samebits._base.arrays import as_int
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_value
from samebits.ops.eager import Operand, as_operand, output_parameters, per_axis, run_operator
from samebits.tensor.qtensor import QTensor

_Window = dict[str, Any]


def _window(axes: int, stride: Any, padding: Any, dilation: Any, groups: Any) -> _Window:
    attributes = {
        "strides": per_axis(stride, "stride", axes, 1),
        "dilations": per_axis(dilation, "dilation", axes, 1),
        "group": as_int(groups, "groups"),
    }
    if not isinstance(padding, str):
        return attributes | {"pads": 2 * per_axis(padding, "padding", axes, 0)}
    check_value("padding", padding, padding in ("same", "valid"), "sizes, 'same' or 'valid'")
    return attributes | {"auto_pad": "SAME_UPPER" if padding == "same" else "VALID"}


def _convolve(op: str, x: Operand, weight: Any, bias: Any, window: _Window, *output: Any) -> Any:
    """`output` is the result's scale, zero point and dtype."""
    parameters = output_parameters(x, *output)
    weight = as_operand(weight, "weight")
    if isinstance(x, QTensor) and not isinstance(weight, QTensor):
        raise InvalidTypeError(
            "x is a QTensor and the weight is float; quantize the weight, or pass x.dequantize()"
        )
    if isinstance(bias, QTensor):
        raise InvalidTypeError("bias is a QTensor; it must be floats")
    if weight.ndim != x.ndim:
        raise InvalidValueError(
            f"weight has shape {list(weight.shape)}; beside x of shape {list(x.shape)} it must "
            f"have {x.ndim} axes"
        )
    offsets = None if bias is None else as_operand(bias, "bias")
    return run_operator(op, [x, weight, offsets], window, parameters)


def _images(value: Any, ranks: tuple[int, ...], layout: str) -> Operand:
    x = as_operand(value, "x")
    if x.ndim not in ranks:
        raise InvalidValueError(f"x has shape {list(x.shape)}; it must be {layout}")
    return x


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """conv2d along one axis."""
    x = _images(x, (3,), "[batch, channels, length]")
    window = _window(1, stride, padding, dilation, groups)
    return _convolve("Conv", x, weight, bias, window, output_scale, output_zero_point, output_dtype)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """Convolves x, [batch, in, height, width], with a weight of [out, in / groups, height, width].

    Beside a QTensor weight, a float x is quantized with a scale for each sample. With
    `output_scale` the result is a QTensor, of x's dtype or uint8; otherwise it is float32.
    """
    x = _images(x, (4,), "[batch, channels, height, width]")
    window = _window(2, stride, padding, dilation, groups)
    return _convolve("Conv", x, weight, bias, window, output_scale, output_zero_point, output_dtype)


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    groups: int = 1,
    dilation: Any = 1,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """The transposed convolution, along one or two axes.

    The weight is [in, out / groups, kernel...], with one scale or one for each index of axis 1.
    """
    x = _images(x, (3, 4), "[batch, channels, length] or [batch, channels, height, width]")
    axes = x.ndim - 2
    window = _window(axes, stride, padding, dilation, groups)
    window["output_padding"] = per_axis(output_padding, "output_padding", axes, 0)
    output = output_scale, output_zero_point, output_dtype
    return _convolve("ConvTranspose", x, weight, bias, window, *output)
