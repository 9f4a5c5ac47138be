"""quantize_linear and dequantize_linear in a framework's operations, with ONNX's arithmetic."""

from collections.abc import Sequence
from typing import Any

from samebits import _core
from samebits._base.errors import InvalidValueError, check_choice
from samebits.training.device_codes import Arrays

_TYPES = [f"{sign}int{bits}" for sign in ("", "u") for bits in (*range(2, 9), 16)]


def code_format(dtype: str) -> _core.Format:
    check_choice("dtype", dtype, _TYPES)
    return _core.quantized_format(dtype)


def container_of(format: _core.Format) -> str:
    """The name of the smallest dtype that holds a code."""
    return f"{'int' if format.lowest < 0 else 'uint'}{max(format.bits, 8)}"


def parameter_shape(
    name: str, given: Sequence[int], shape: Sequence[int], axis: int | None
) -> list[int]:
    """The shape in which a scale or a zero point is broadcast against a tensor of `shape`."""
    if axis is not None and not -len(shape) <= axis < len(shape):
        raise InvalidValueError(f"axis is {axis}, and the tensor has the shape {tuple(shape)}")
    if all([size == 1 for size in given]):
        return []
    if axis is None or len(given) != 1 or given[0] != shape[axis]:
        wanted = "one number, as axis is None" if axis is None else f"of shape ({shape[axis]},)"
        raise InvalidValueError(f"{name} has shape {tuple(given)}; it must be {wanted}")
    return [given[0], *[1] * (len(shape) - 1 - axis % len(shape))]


def are_usable(xp: Arrays, scale: Any, zero_point: Any, lowest: int, highest: int) -> Any:
    np = xp.np
    has_scales = np.all((scale > 0) & np.isfinite(scale))
    return has_scales & np.all((zero_point >= lowest) & (zero_point <= highest))


def refusal(scale: Any, zero_point: Any, lowest: int, highest: int) -> InvalidValueError:
    scales, zeros = (x.flatten()[:6].tolist() for x in (scale, zero_point))
    return InvalidValueError(
        f"scale is {scales} and zero_point {zeros}; {unusable(lowest, highest)}"
    )


def unusable(lowest: int, highest: int) -> str:
    return (
        "each scale must be positive and finite in float32, and each zero point from "
        f"{lowest} to {highest}"
    )


def quantize(xp: Arrays, x: Any, scale: Any, zero_point: Any, format: _core.Format) -> Any:
    """NaN becomes the zero point."""
    steps = xp.np.round(xp.divide(xp.cast(x, "float32"), scale))
    codes = xp.np.where(xp.np.isnan(steps), 0.0, steps) + xp.cast(zero_point, "float32")
    return xp.cast(xp.np.clip(codes, format.lowest, format.highest), container_of(format))


def dequantize(xp: Arrays, codes: Any, scale: Any, zero_point: Any) -> Any:
    return xp.cast(xp.cast(codes, "int32") - xp.cast(zero_point, "int32"), "float32") * scale
