"""Arithmetic, pools, resizing and activations on codes."""

import numpy as np
import pytest
import torch
from torch.nn import functional

import samebits as sb
from exact import centred, f32, random_codes, to_codes
from support import assert_same_bytes

each_dtype = pytest.mark.parametrize("dtype", ["uint8", "int8"])


def exact_floats(q):
    return torch.from_numpy(centred(q)).double()


@each_dtype
@pytest.mark.parametrize("shape", [(2, 19, 5, 7), (2, 19, 1, 1), (7,)])
def test_add_and_multiply_follow_the_rule(dtype, shape):
    a, b = random_codes((2, 19, 5, 7), dtype), random_codes(shape, "uint8", 0.013, seed=1)
    x, y, inverse = centred(a).astype(f32), centred(b).astype(f32), f32(1) / f32(0.03)
    total = x * (a.scale * inverse) + y * (b.scale * inverse)
    assert_same_bytes(sb.add(a, b, 0.03, 20).int_repr(), to_codes(total, 20, dtype))
    product = x * y * (a.scale * b.scale * inverse)
    assert_same_bytes(sb.multiply(a, b, 0.03, 20).int_repr(), to_codes(product, 20, dtype))
    assert_same_bytes(sb.add(a, b), a.dequantize() + b.dequantize())


@each_dtype
def test_concat_brings_each_part_to_the_outputs_scale(dtype):
    parts = [random_codes((2, size, 3), dtype, scale) for size, scale in [(3, 0.02), (18, 0.05)]]
    floats = np.concatenate([part.dequantize() for part in parts], 1)
    expected = sb.quantize_per_tensor(floats, 0.04, 3, dtype)
    assert_same_bytes(sb.concat(parts, 1, 0.04, 3).int_repr(), expected.int_repr())


@each_dtype
@pytest.mark.parametrize(
    "name",
    ["elu", "gelu", "hardsigmoid", "hardswish", "leaky_relu", "relu", "relu6", "sigmoid", "silu"],
)
def test_an_activation_is_pytorchs_function_rounded_to_the_nearest_code(dtype, name):
    x = sb.as_quantized_tensor(np.arange(256).astype(dtype), 0.07, 100)
    expected = getattr(functional, name)(torch.from_numpy(x.dequantize())).numpy()
    y = sb.activation(x, name, 0.15, 10)
    assert y.dtype == dtype
    assert np.abs(y.dequantize() - expected).max() <= 0.15 / 2 + 1e-5


@each_dtype
@pytest.mark.parametrize("shape", [(2, 21, 12), (2, 21, 9, 12)])
@pytest.mark.parametrize(
    "window", [{"kernel_size": 2}, {"kernel_size": 3, "stride": 2, "padding": 1, "ceil_mode": True}]
)
def test_pools_equal_pytorchs_on_the_codes(dtype, shape, window):
    x, axes = random_codes(shape, dtype), len(shape) - 2
    largest = getattr(functional, f"max_pool{axes}d")(exact_floats(x), **window)
    assert_same_bytes(centred(sb.max_pool(x, **window)), largest.numpy().astype(np.int64))
    for counted in (True, False):
        average = getattr(functional, f"avg_pool{axes}d")
        means = average(exact_floats(x), count_include_pad=counted, **window).numpy()
        y = sb.avg_pool(x, count_include_pad=counted, **window)
        assert np.abs(centred(y) - means).max() <= 0.5 + 1e-4


def test_an_average_is_requantized_once():
    x = random_codes((1, 40, 7, 7))
    multiplier = x.scale * (f32(1) / f32(0.004)) / f32(49)
    expected = to_codes(centred(x).sum((2, 3), keepdims=True).astype(f32) * multiplier, 99, "uint8")
    y = sb.avg_pool(x, 7, output_scale=0.004, output_zero_point=99)
    assert_same_bytes(y.int_repr(), expected)


@each_dtype
@pytest.mark.parametrize("size", [(12, 16), (4, 11)])
def test_resize_equals_pytorchs_interpolate(dtype, size):
    x = random_codes((2, 3, 6, 8), dtype)
    nearest = functional.interpolate(exact_floats(x), size).numpy()
    assert_same_bytes(centred(sb.resize(x, size)), nearest.astype(np.int64))
    for corners in (False, True):
        blended = functional.interpolate(exact_floats(x), size, None, "bilinear", corners).numpy()
        assert np.abs(centred(sb.resize(x, size, "linear", corners)) - blended).max() <= 0.5 + 1e-4


X = random_codes((1, 2, 4, 4))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: sb.add(X, X.dequantize()), "b is ndarray; it must be a QTensor"),
        (lambda: sb.add(X, X[..., :3], 1.0), "do not broadcast"),
        (lambda: sb.concat([]), "tensors is empty"),
        (lambda: sb.concat([X, X], 7, 1.0), "axis 7 is out of range"),
        (lambda: sb.activation(X, "swish"), "name is 'swish'; it must be one of elu"),
        (lambda: sb.max_pool(X, 5), "4 pixels.*spans 5"),
        (lambda: sb.max_pool(X, 2, padding=2), "less than kernel_size"),
        (lambda: sb.avg_pool(X[0, 0], 2), r"x has shape \[4, 4\]"),
        (lambda: sb.resize(X, 0), "size is 0"),
        (lambda: sb.resize(sb.quantize(X.dequantize(), "int4"), 2), "x is int4"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(sb.Error, match=message):
        call()
