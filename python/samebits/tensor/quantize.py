"""Makes quantized tensors from floats or from codes, and turns codes back into floats."""

from typing import Any

from samebits import _core
from samebits._base.arrays import Array, as_floats, as_int, as_integers, as_optional_int, as_text
from samebits.tensor.parameters import make_quantization
from samebits.tensor.qtensor import QTensor


def quantize_per_tensor(x: Any, scale: Any, zero_point: Any, dtype: str) -> QTensor:
    """code = clamp(round(x * (1 / scale)) + zero_point). NaN becomes the zero point."""
    values = as_floats(x, "x")
    return QTensor(
        _core.quantize(values, make_quantization(dtype, values.shape, scale, zero_point))
    )


def quantize_per_channel(x: Any, scales: Any, zero_points: Any, axis: int, dtype: str) -> QTensor:
    """As quantize_per_tensor, with a scale and a zero point for each index of `axis`.

    Float zero points are added before rounding, as in PyTorch.
    """
    values = as_floats(x, "x")
    quantization = make_quantization(dtype, values.shape, scales, zero_points, as_int(axis, "axis"))
    return QTensor(_core.quantize(values, quantization))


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
    """
    return QTensor(
        _core.calibrate_and_quantize(
            as_floats(x, "x"),
            as_text(dtype, "dtype"),
            as_optional_int(axis, "axis"),
            as_optional_int(tile_size, "tile_size"),
            as_text(calibration, "calibration"),
        )
    )


def fake_quantize(
    x: Any,
    scale: Any,
    zero_point: Any,
    dtype: str,
    axis: int | None = None,
    tile_size: int | None = None,
) -> Array:
    """Quantizes and dequantizes: the float32 values that the codes would stand for."""
    values = as_floats(x, "x")
    return _core.quantize(
        values, make_quantization(dtype, values.shape, scale, zero_point, axis, tile_size)
    ).dequantize()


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
        dtype = (
            integers.dtype.name
            if integers.dtype.kind in "iu" and integers.itemsize <= 2
            else "int32"
        )
    return QTensor(
        _core.from_codes(
            integers, make_quantization(dtype, integers.shape, scale, zero_point, axis, tile_size)
        )
    )


def dequantize_linear(
    codes: Any, scale: Any, zero_point: Any, axis: int | None = None, tile_size: int | None = None
) -> Array:
    """(codes - zero_point) * scale, as float32."""
    return as_quantized_tensor(codes, scale, zero_point, axis, None, tile_size).dequantize()
