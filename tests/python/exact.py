"""Exact oracles for the integer operators: int64 sums, then float32 steps as the docs give them."""

import numpy as np
import torch

import samebits as sb

f32 = np.float32
LIMITS = {"uint8": (0, 255), "int8": (-128, 127)}


def random_codes(shape, dtype="uint8", scale=0.02, zero_point=None, axis=None, seed=0):
    """A QTensor over the whole range, in which a third of the codes are at its ends."""
    rng = np.random.default_rng([seed, *shape])
    low, high = LIMITS[dtype]
    codes = np.clip(rng.integers(low - 64, high + 65, shape), low, high).astype(dtype)
    groups = () if axis is None else (shape[axis],)
    scales = (scale * rng.uniform(0.5, 1.5, groups)).astype(f32) if groups else scale
    zeros = rng.integers(low, high + 1, groups) if zero_point is None else zero_point
    return sb.as_quantized_tensor(codes, scales, zeros, axis=axis)


def along(parameters, axis, rank):
    return np.reshape(parameters, [-1 if index == axis else 1 for index in range(rank)])


def centred(q):
    return q.int_repr().astype(np.int64) - along(q.zero_point, q.axis, q.ndim)


def convolution_sums(x, weight, transposed=False, **settings):
    """float64 holds every such sum exactly."""
    name = f"conv{'_transpose' * transposed}{x.ndim - 2}d"
    operands = (torch.from_numpy(centred(q)).double() for q in (x, weight))
    return getattr(torch.nn.functional, name)(*operands, **settings).numpy().astype(np.int64)


def to_codes(scaled, zero_point, dtype):
    return np.clip(np.rint(scaled).astype(np.float64) + zero_point, *LIMITS[dtype]).astype(dtype)


def requantized(sums, unit, bias, scale, zero_point, dtype):
    multiplier = f32(unit) * (f32(1) / f32(scale))
    bias_units = np.rint(f32(bias) * (f32(1) / f32(unit))).astype(np.int64)
    return to_codes((sums + bias_units).astype(f32) * multiplier, zero_point, dtype)


def tiled_product(x, codes, scales, tile, calibration):
    """x in int8 tiles times [out, in] codes, less their zero points, with a scale for each code.

    In 64 bits of mantissa a step is exact at these sizes, so it rounds once, as fma does.
    """
    q = sb.quantize(x, "int8", 0, tile, calibration)
    total = np.zeros((len(x), len(codes)), f32)
    for index, first in enumerate(range(0, x.shape[1], tile)):
        own = q.int_repr()[:, first : first + tile].astype(np.int64) - q.zero_point[:, index, None]
        sums = (own @ codes[:, first : first + tile].T).astype(np.longdouble)
        total = (sums * (q.scale[:, index, None] * scales[:, first]) + total).astype(f32)
    return total
