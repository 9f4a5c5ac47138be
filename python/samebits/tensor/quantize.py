"""Makes quantized tensors from floats or from codes, and turns codes back into floats."""

import sys
from typing import Any

from samebits import _core
from samebits._base.arrays import Array, as_floats, as_int, as_integers, as_text
from samebits._base.errors import InvalidTypeError
from samebits.tensor.parameters import as_layout, make_quantization
from samebits.tensor.qtensor import QTensor


def _quantize_with(x: Any, dtype: str, *parameters: Any) -> QTensor:
    values = as_floats(x, "x")
    return QTensor(_core.quantize(values, make_quantization(dtype, values.shape, *parameters)))


def quantize_per_tensor(x: Any, scale: Any, zero_point: Any, dtype: str) -> QTensor:
    """code = clamp(round(x * (1 / scale)) + zero_point). NaN becomes the zero point."""
    return _quantize_with(x, dtype, scale, zero_point)


def quantize_per_channel(x: Any, scales: Any, zero_points: Any, axis: int, dtype: str) -> QTensor:
    """As quantize_per_tensor, with a scale and a zero point for each index of `axis`.

    Float zero points are added before rounding, as in PyTorch.
    """
    return _quantize_with(x, dtype, scales, zero_points, as_int(axis, "axis"))


def quantize(
    x: Any,
    dtype: str = "int8",
    axis: int | None = None,
    tile_size: int | None = None,
    calibration: str = "absmax",
) -> QTensor:
    """Chooses the parameters from x itself, which must be finite.

    `axis` keeps a scale for each of its indices. `tile_size`, the group size, splits the last axis
    into tiles with a scale each; the last tile may be short. `calibration` is "absmax[,f]",
    "minmax[,f]", "rms,f", "fixed,b", "fixed,lo,hi", "percentile,p" or "mse".

    `dtype` is an integer type, nf4, mxfp4, mxfp8, nvfp4, e4m3, e5m2, or trellis2 to trellis5.
    A matrix gets the only grouping that an MX format, nvfp4 or a trellis has without asking for it.
    """
    values, layout = as_floats(x, "x"), as_layout(dtype, axis, tile_size)
    method = as_text(calibration, "calibration")
    return QTensor(_core.calibrate_and_quantize(values, *layout, method))


def fake_quantize(
    x: Any,
    scale: Any,
    zero_point: Any,
    dtype: str,
    axis: int | None = None,
    tile_size: int | None = None,
) -> Array:
    """Quantizes and dequantizes: the float32 values that the codes would stand for."""
    return _quantize_with(x, dtype, scale, zero_point, axis, tile_size).dequantize()


def as_quantized_tensor(
    codes: Any,
    scale: Any,
    zero_point: Any,
    axis: int | None = None,
    dtype: str | None = None,
    tile_size: int | None = None,
) -> QTensor:
    """Gives integer codes their parameters. `dtype` defaults to the codes' own, or else int32."""
    integers = as_integers(codes, "codes")
    if dtype is None:
        is_narrow = integers.dtype.kind in "iu" and integers.itemsize <= 2
        dtype = integers.dtype.name if is_narrow else "int32"
    quantization = make_quantization(dtype, integers.shape, scale, zero_point, axis, tile_size)
    return QTensor(_core.from_codes(integers, quantization))


def dequantize_linear(
    codes: Any, scale: Any, zero_point: Any, axis: int | None = None, tile_size: int | None = None
) -> Array:
    """(codes - zero_point) * scale, as float32. For a graph, use samebits.torch or .jax."""
    if (torch := sys.modules.get("torch")) and torch.is_tensor(codes) and torch.jit.is_tracing():
        raise InvalidTypeError(
            "a trace would freeze this result; call samebits.torch.dequantize_linear instead"
        )
    return as_quantized_tensor(codes, scale, zero_point, axis, None, tile_size).dequantize()
