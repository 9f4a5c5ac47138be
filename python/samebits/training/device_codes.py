"""Quantizing and multiplying in a framework's own operations, for devices that the core cannot use.

This module follows train/operand.cpp and train/product.cpp.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import Any, Protocol

import numpy

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits._core import Format, OperandRule
from samebits.training.product import MASK_BITS

_SMALLEST_SCALE = 2.0**-126
# int32 holds this many products of codes, whatever their zero points.
_CHUNK_DEPTH = 32768
_FP8 = {"mxfp8": "float8_e4m3fn"}
_EXPONENT_BITS = 0x7F800000
_LARGEST_E4M3, _SMALLEST_E4M3 = 448.0, 2.0**-9
_HADAMARD_ORDER = 32
_MIXERS = (0x85EBCA6B - 2**32, 0xC2B2AE35 - 2**32)


class Arrays(Protocol):
    """What the frameworks spell differently. `np`, torch or jax.numpy, has the rest."""

    np: Any

    def cast(self, x: Any, dtype: str) -> Any: ...
    def bitcast(self, x: Any, dtype: str) -> Any: ...
    def widen(self, x: Any) -> Any:
        """To float64, if the device has it."""

    def arange(self, count: int) -> Any:
        """0 to count - 1, in int32."""

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any: ...
    def floats(self, values: Sequence[float]) -> Any: ...
    def divide(self, a: Any, b: Any) -> Any:
        """Correctly rounded, and so never through a reciprocal. Either may be a number."""

    def int8_product(self, a: Any, b: Any) -> Any:
        """[B, M, K] and [B, N, K] give int32 [B, M, N]."""

    def float_product(self, a: Any, b: Any) -> Any: ...
    def longest_group(self, sizes: Any, rows: int) -> int: ...


@dataclass(frozen=True)
class Operand:
    """Every array is [batch, rows, tiles, tile's length], or broadcasts to that."""

    values: Any
    format: Format | None = None
    scale: Any = None
    zero_point: Any = None
    is_affine: bool = False

    @property
    def is_integer(self) -> bool:
        return self.format is not None and self.format.is_integer

    def moved(self, move: Callable[[Any], Any]) -> "Operand":
        arrays = {name: getattr(self, name) for name in ("values", "scale", "zero_point")}
        return replace(self, **{name: move(x) for name, x in arrays.items() if x is not None})


def tiled(xp: Arrays, x: Any, tile_size: int) -> Any:
    """Cuts the last axis in two, and fills the last tile with zeros."""
    *lead, depth = x.shape
    length = min(tile_size or depth, depth)
    if missing := -depth % length:
        x = xp.np.concatenate([x, xp.np.zeros_like(x[..., :missing])], axis=-1)
    return x.reshape(*lead, x.shape[-1] // length, length)


def _mix(x: Any) -> Any:
    x = (x ^ ((x >> 16) & 0xFFFF)) * _MIXERS[0]
    x = (x ^ ((x >> 13) & 0x7FFFF)) * _MIXERS[1]
    return x ^ ((x >> 16) & 0xFFFF)


def noise(xp: Arrays, key: Any, stream: int, shape: tuple[int, int]) -> Any:
    """See train/noise.h."""
    state = xp.arange(2) + (2 * stream + 1)
    for index in range(key.shape[0]):
        state = _mix(_mix(state) + key[index])
    bits = _mix(_mix(xp.arange(math.prod(shape)) + state[0]) + state[1])
    return (xp.cast((bits >> 8) & 0xFFFFFF, "float32") * 2.0**-24 - 0.5).reshape(shape)


def _butterflies(xp: Arrays, x: Any, distances: Sequence[int]) -> Any:
    for distance in distances:
        pairs = x.reshape(-1, 2, distance)
        x = xp.np.stack([pairs[:, 0] + pairs[:, 1], pairs[:, 0] - pairs[:, 1]], 1).reshape(x.shape)
    return x


def rotate(xp: Arrays, x: Any, is_back: bool) -> Any:
    """See kernels/hadamard.h."""
    gain, signs = (xp.floats(part.tolist()) for part in _core.plain_rotation(x.shape[-1]))
    within = [1, 2, 4, 8, 16]
    across = [distance * x.shape[-1] // _HADAMARD_ORDER for distance in within]
    if is_back:
        return _butterflies(xp, _butterflies(xp, x, across) * signs, within) * gain
    return _butterflies(xp, _butterflies(xp, x * gain, within) * signs, across)


def _root_mean_square(xp: Arrays, x: Any, largest: Any, counts: Any, axes: tuple[int, ...]) -> Any:
    """The squares are of x / largest, so that small gradients do not underflow."""
    unit = xp.widen(xp.np.where(largest > 0, largest, 1.0))
    total = xp.np.sum(xp.np.square(x / unit), axis=axes, keepdims=True)
    number = xp.np.sum(counts, axis=axes, keepdims=True)
    return xp.cast(xp.np.sqrt(total / xp.np.clip(number, 1, None)) * unit, "float32")


def calibrate(xp: Arrays, x: Any, rule: OperandRule, counts: Any) -> tuple[Any, Any]:
    """The ends of each range of a finite x, whose tiles have `counts` real elements."""
    np = xp.np
    axes = (3,) if rule.channelwise else (0, 1, 3)
    low = np.clip(np.amin(x, axis=axes, keepdims=True), None, 0.0)
    high = np.clip(np.amax(x, axis=axes, keepdims=True), 0.0, None)
    method = rule.method
    if method.name == "minmax":
        return low * method.factor, high * method.factor
    if method.name == "fixed":
        ends = [-method.factor, *method.numbers][-2:]
        return np.full_like(low, ends[0]), np.full_like(high, ends[1])
    bound = np.maximum(high, -low)
    if method.name == "rms":
        bound = _root_mean_square(xp, x, bound, counts, axes)
    elif method.name != "absmax":
        raise InvalidValueError(
            f"the calibration {method.text!r} runs on the CPU only; on this device use absmax, "
            "minmax, rms or fixed"
        )
    return -bound * method.factor, bound * method.factor


def _parameters(
    xp: Arrays, format: Format, is_symmetric: bool, low: Any, high: Any
) -> tuple[Any, Any]:
    np = xp.np
    half = 2 ** (format.bits - 1)
    if is_symmetric:
        scale = xp.divide(high, half - 0.5 if format.is_integer else format.largest)
    else:
        scale = xp.divide(high - low, 2 * half - 1.0)
    scale = np.where(scale < _SMALLEST_SCALE, 1.0, scale)
    if is_symmetric:
        return scale, np.zeros_like(scale)
    return scale, np.clip(-half - np.round(xp.divide(low, scale)), -half, half - 1)


def _block_scales(xp: Arrays, rule: OperandRule, format: Format, values: Any, high: Any) -> Any:
    """See calib/table_scales.cpp."""
    np = xp.np
    if not format.has_tensor_scale:
        exponents = xp.bitcast(high * 2.0 ** -math.floor(math.log2(format.largest)), "int32")
        return np.clip(xp.bitcast(exponents & _EXPONENT_BITS, "float32"), _SMALLEST_SCALE, None)
    bound = np.amax(np.abs(values), axis=(0, 1, 2, 3) if rule.is_weight else (2, 3), keepdims=True)
    whole = xp.divide(bound, format.largest * _LARGEST_E4M3)
    whole = np.where(whole < _SMALLEST_SCALE, 1.0, whole)
    own = np.clip(xp.divide(xp.divide(high, format.largest), whole), _SMALLEST_E4M3, _LARGEST_E4M3)
    return xp.cast(xp.cast(own, "float8_e4m3fn"), "float32") * whole


def _nearest_in_table(xp: Arrays, format: Format, x: Any) -> Any:
    ladder = sorted({value: format.nearest(value) for value in format.values}.items())
    codes = xp.np.full_like(x, ladder[0][1])
    for (below, _), (above, code) in pairwise(ladder):
        middle = float(numpy.float32(below + above) / 2)
        is_above = x >= middle if format.values[format.nearest(middle)] == above else x > middle
        codes = xp.np.where(is_above, code, codes)
    return xp.cast(codes, "int8")


def _encode(xp: Arrays, format: Format, scaled: Any, zero_point: Any) -> Any:
    if format.is_integer:
        half = 2 ** (format.bits - 1)
        return xp.cast(xp.np.clip(xp.np.round(scaled) + zero_point, -half, half - 1), "int8")
    if format.bits < 8:
        return _nearest_in_table(xp, format, scaled)
    clipped = xp.np.clip(scaled, -format.largest, format.largest)
    return xp.bitcast(xp.cast(clipped, _FP8.get(format.name, format.name)), "int8")


def quantize(
    xp: Arrays,
    x: Any,
    rule: OperandRule,
    act_range: Any = None,
    dither: Any = None,
    real: Any = None,
    keeps_mask: bool = False,
) -> tuple[Operand, Any]:
    """x is [batch, rows, depth], and zero where `real` is false. Also returns the clipping mask.

    A format with blocks is dequantized at once, since another operand's tiles may differ.
    """
    np = xp.np
    values = tiled(xp, x, rule.tile_size)
    if rule.format is None:
        return Operand(values), None
    if rule.format.is_trellis:
        raise InvalidValueError(
            f"{rule.format.name} is searched on the CPU only; on this device use another type"
        )
    finite = np.all(np.isfinite(values), axis=3, keepdims=True)
    values = np.where(finite, values, 0.0)
    if act_range is None:
        ones = np.ones_like(x[:1, :1]) if real is None else xp.cast(real, "float32")
        counts = np.sum(tiled(xp, ones, rule.tile_size), axis=3, keepdims=True) * finite
        low, high = calibrate(xp, values, rule, counts)
    elif rule.is_symmetric:
        high = np.maximum(-act_range[0], act_range[1])
        low = -high
    else:
        low, high = act_range[0], act_range[1]
    scale, zero_point = _parameters(xp, rule.format, rule.is_symmetric, low, high)
    if rule.format.has_blocks:
        scale = _block_scales(xp, rule, rule.format, values, high)
    scaled = values * xp.divide(1.0, scale)
    if dither is not None:
        scaled = scaled + tiled(xp, dither, rule.tile_size)
    codes = _encode(xp, rule.format, scaled, zero_point)
    if rule.channelwise and not rule.is_constant:
        scale = np.where(np.any(values != 0, axis=3, keepdims=True), scale, 0.0)
    usable = finite & np.isfinite(scale)
    operand = Operand(
        codes,
        rule.format,
        np.where(usable, scale, math.nan),
        xp.cast(np.where(usable, zero_point, 0.0), "int8"),
        not rule.is_symmetric,
    )
    if rule.format.has_blocks:
        operand = Operand(dequantize(xp, operand).reshape(*x.shape[:2], 1, -1)[..., : x.shape[2]])
    return operand, (values < low) | (values > high) if keeps_mask else None


def dequantize(xp: Arrays, operand: Operand) -> Any:
    if operand.format is None:
        return operand.values
    if operand.is_integer:
        steps = xp.cast(operand.values, "float32") - xp.cast(operand.zero_point, "float32")
    elif operand.format.bits < 8:
        steps = xp.floats(operand.format.values)[xp.cast(operand.values, "int32")]
    else:
        name = operand.format.name
        steps = xp.cast(xp.bitcast(operand.values, _FP8.get(name, name)), "float32")
    return steps if operand.scale is None else steps * operand.scale


def alike(xp: Arrays, a: Operand, b: Operand) -> tuple[Operand, Operand]:
    if a.is_integer and b.is_integer:
        return a, b
    return Operand(dequantize(xp, a)), Operand(dequantize(xp, b))


def _exact_sums(xp: Arrays, a: Operand, b: Operand, chunk: slice) -> Any:
    """a and b are [batch, tiles, rows, depth]. b's zero points lie along its rows or its depth."""
    np = xp.np
    left, right = a.values[..., chunk], b.values[..., chunk]
    batch, tiles, rows, depth = left.shape
    sums = xp.int8_product(
        left.reshape(batch * tiles, rows, depth), right.reshape(batch * tiles, -1, depth)
    ).reshape(batch, tiles, rows, -1)
    left_zero = xp.cast(a.zero_point, "int32")
    if a.is_affine:
        sums = sums - left_zero * np.sum(xp.cast(right, "int32"), axis=3)[:, :, None, :]
    if b.is_affine:
        centred, zeros = xp.cast(left, "int32") - left_zero, xp.cast(b.zero_point, "int32")
        if zeros.shape[3] > 1:
            return sums - np.sum(centred * zeros[..., chunk], axis=3, keepdims=True)
        return sums - np.sum(centred, axis=3, keepdims=True) * np.swapaxes(zeros, 2, 3)
    return sums


def multiply(xp: Arrays, a: Operand, b: Operand) -> Any:
    """The products of a's rows with b's rows, as [batch, a's rows, b's rows]."""
    np = xp.np
    a, b = alike(xp, a, b)
    if not a.is_integer:
        left, right = (x.values.reshape(*x.values.shape[:2], -1) for x in (a, b))
        depth = min(left.shape[2], right.shape[2])  # the last tile of either may be filled up
        return xp.float_product(left[..., :depth], right[..., :depth])
    a, b = (operand.moved(lambda x: np.swapaxes(x, 1, 2)) for operand in (a, b))
    sums, *rest = (
        xp.cast(_exact_sums(xp, a, b, slice(first, first + _CHUNK_DEPTH)), "float32")
        for first in range(0, a.values.shape[3], _CHUNK_DEPTH)
    )
    scale = a.scale if b.scale is None else a.scale * np.swapaxes(b.scale, 2, 3)
    return np.sum(sum(rest, sums) * scale, axis=1)


def pack_mask(xp: Arrays, outside: Any) -> Any:
    padding = xp.zeros((outside.shape[0], -outside.shape[1] % MASK_BITS), "int32")
    bits = xp.np.concatenate([xp.cast(outside, "int32"), padding], axis=1)
    return xp.cast(xp.np.sum(tiled(xp, bits, MASK_BITS) << xp.arange(MASK_BITS), axis=2), "uint8")


def unpack_mask(xp: Arrays, mask: Any, depth: int) -> Any:
    bits = (xp.cast(mask, "int32")[:, :, None] >> xp.arange(MASK_BITS)) & 1
    return bits.reshape(mask.shape[0], -1)[:, :depth] != 0
