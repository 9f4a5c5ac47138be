"""Linear layers and convolutions with quantized outputs, against exact arithmetic and QNNPACK."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import samebits as sb
from exact import along, centred, convolution_sums, f32, random_codes, requantized
from support import assert_same_bytes, normal

DTYPES = st.sampled_from(["uint8", "int8"])
WEIGHTS = st.fixed_dictionaries(
    {"dtype": DTYPES, "axis": st.sampled_from([None, 0]), "zero_point": st.sampled_from([0, None])}
)


@pytest.fixture(params=sb.backends())
def backend(request, monkeypatch):
    monkeypatch.setenv("SAMEBITS_BACKEND", request.param)


def spread_of(sums, unit):
    """An output scale at which most codes are in range, and some saturate."""
    return f32(max(np.abs(sums * unit).max(), 1e-3) / 150)


@given(st.integers(1, 70), st.integers(1, 200), st.integers(1, 70), DTYPES, DTYPES, WEIGHTS)
def test_linear_equals_exact_arithmetic(rows, depth, columns, dtype, output_dtype, weights):
    x, w = random_codes((rows, depth), dtype), random_codes((columns, depth), seed=1, **weights)
    bias, sums, unit = normal(columns), centred(x) @ centred(w).T, x.scale * w.scale
    scale = spread_of(sums, unit)
    y = sb.linear(x, w, bias, scale, 11, output_dtype=output_dtype)
    assert_same_bytes(y.int_repr(), requantized(sums, unit, bias, scale, 11, output_dtype))
    assert_same_bytes(sb.linear(x, w, bias), sums.astype(f32) * unit + bias)


@st.composite
def convolutions(draw):
    axes = draw(st.integers(1, 2))

    def sizes(low, high):
        return draw(st.tuples(*[st.integers(low, high)] * axes))

    groups, inputs, outputs = draw(
        st.sampled_from([(1, 3, 20), (1, 32, 17), (2, 5, 3), (5, 1, 1), (35, 1, 1), (16, 1, 2)])
    )
    window = {"stride": sizes(1, 3), "padding": sizes(0, 2), "dilation": sizes(1, 2)}
    x = random_codes((draw(st.integers(1, 2)), groups * inputs, *sizes(9, 14)), draw(DTYPES))
    return x, (groups * outputs, inputs, *sizes(1, 4)), {**window, "groups": groups}


@settings(max_examples=120)
@given(convolutions(), WEIGHTS)
def test_convolution_equals_exact_arithmetic(case, weights):
    x, shape, window = case
    w, bias = random_codes(shape, seed=1, **weights), normal(shape[0])
    sums, unit = convolution_sums(x, w, **window), along(x.scale * w.scale, 1, x.ndim)
    convolve, scale = sb.conv1d if x.ndim == 3 else sb.conv2d, spread_of(sums, unit)
    y = convolve(x, w, bias, output_scale=scale, output_zero_point=7, **window)
    offsets = along(bias, 1, x.ndim)
    assert_same_bytes(y.int_repr(), requantized(sums, unit, offsets, scale, 7, x.dtype))
    assert_same_bytes(convolve(x, w, bias, **window), sums.astype(f32) * unit + offsets)


@given(convolutions(), st.sampled_from([None, 1]))
def test_transposed_convolution_equals_exact_arithmetic(case, axis):
    x, shape, window = case
    groups = window["groups"]
    w = random_codes((x.shape[1], shape[0] // groups, *shape[2:]), "int8", axis=axis, seed=1)
    window["output_padding"] = tuple(stride - 1 for stride in window["stride"])
    sums, bias = convolution_sums(x, w, transposed=True, **window), normal(shape[0])
    unit = along(x.scale * np.tile(w.scale, groups if axis else 1), 1, x.ndim)
    scale = spread_of(sums, unit)
    y = sb.conv_transpose(x, w, bias, output_scale=scale, output_zero_point=7, **window)
    expected = requantized(sums, unit, along(bias, 1, x.ndim), scale, 7, x.dtype)
    assert_same_bytes(y.int_repr(), expected)


@given(convolutions())
def test_a_float_image_is_quantized_sample_by_sample(case):
    codes, shape, window = case
    x, w = normal(*codes.shape), sb.quantize(normal(*shape), axis=0)
    x[0] *= 50
    convolve, q = sb.conv1d if x.ndim == 3 else sb.conv2d, sb.quantize(x, axis=0)
    unit = along(q.scale, 0, x.ndim) * along(w.scale, 1, x.ndim)
    expected = convolution_sums(q, w, **window).astype(f32) * unit
    assert_same_bytes(convolve(x, w, **window), expected)
    peer = getattr(torch.nn.functional, f"conv{x.ndim - 2}d")
    floats = peer(torch.from_numpy(x), torch.from_numpy(w.dequantize()), **window)
    np.testing.assert_allclose(convolve(x, w.dequantize(), **window), floats, atol=5e-3)


def constant(shape, code, dtype, scale=1.0):
    return sb.as_quantized_tensor(np.full(shape, code, dtype), scale, 0)


@pytest.mark.usefixtures("backend")
class TestWhatPeersGetWrong:
    def test_pairs_of_products_do_not_saturate(self):
        x, w = random_codes((9, 256), zero_point=0), random_codes((40, 256), "int8", zero_point=0)
        sums = centred(x) @ centred(w).T
        expected = requantized(sums, x.scale * w.scale, 0, 2.0, 128, "uint8")
        assert_same_bytes(sb.linear(x, w, None, 2.0, 128).int_repr(), expected)

    @pytest.mark.parametrize("channels", [8, 32])
    def test_depthwise_sums_do_not_saturate(self, channels):
        x, w = constant((1, channels, 3, 3), 255, "u1"), constant((channels, 1, 3, 3), 127, "i1")
        assert (sb.conv2d(x, w, groups=channels, output_scale=2000).int_repr() == 146).all()

    @pytest.mark.parametrize(("code", "expected"), [(127, 255), (-128, 0)])
    def test_a_huge_scaled_sum_saturates(self, code, expected):
        x, w = constant((1, 256), 255, "u1"), constant((3, 256), code, "i1")
        assert (sb.linear(x, w, None, 1e-3, 100).int_repr() == expected).all()

    def test_a_packed_layer_takes_each_calls_output_scale(self):
        x, w = random_codes((4, 32)), random_codes((8, 32), "int8")
        layer = sb.Linear(w)
        for scale in (0.5, 2.0, 0.5):
            expected = requantized(
                centred(x) @ centred(w).T, x.scale * w.scale, 0, scale, 9, "uint8"
            )
            y = layer(x, output_scale=scale, output_zero_point=9)
            assert_same_bytes(y.int_repr(), expected)

    @pytest.mark.parametrize("weight_scale", [8e-10, 1e-20, 1e-37])
    @pytest.mark.parametrize("groups", [1, 16])
    def test_a_tiny_weight_scale_does_not_wrap_the_bias(self, weight_scale, groups):
        x, bias = constant((1, 16, 1, 1), 3, "u1", 0.5), [5, -4.5] * 8
        w = constant((16, 16 // groups, 1, 1), 100, "i1", weight_scale)
        y = sb.conv2d(x, w, bias, groups=groups, output_scale=0.5, output_zero_point=128)
        assert y.dequantize().ravel().tolist() == bias

    def test_sums_beyond_int32_stay_exact(self):
        x, w = constant((1, 70_000), 255, "u1"), constant((2, 70_000), -128, "i1")
        assert (sb.linear(x, w, None, 255 * 128 * 700.0, 200).int_repr() == 100).all()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [None, 0])
@pytest.mark.parametrize(
    ("shape", "window"),
    [
        ((48, 24), None),
        ((32, 24, 3, 3), ([1, 1], [1, 1], [1, 1], 1)),
        ((16, 12, 3, 2), ([2, 1], [2, 0], [2, 1], 2)),
        ((24, 1, 3, 3), ([2, 2], [1, 1], [1, 1], 24)),
    ],
)
def test_equals_live_qnnpack(shape, window, axis, monkeypatch):
    monkeypatch.setattr(torch.backends.quantized, "engine", "qnnpack")
    x = sb.quantize(
        normal(*((2, 24, 20, 20) if window else (300, 24))), "uint8", None, None, "minmax"
    )
    w, bias, ops = sb.quantize(normal(*shape) / 5, axis=axis), normal(shape[0]), torch.ops.quantized
    if window:
        packed = ops.conv2d_prepack(w.to_torch(), torch.from_numpy(bias), *window)
        ours = sb.conv2d(x, w, bias, *window, 0.05, 120)
        theirs = ops.conv2d(x.to_torch(), packed, 0.05, 120)
    else:
        packed = ops.linear_prepack(w.to_torch(), torch.from_numpy(bias))
        ours, theirs = sb.linear(x, w, bias, 0.05, 120), ops.linear(x.to_torch(), packed, 0.05, 120)
    assert_same_bytes(ours.int_repr(), theirs.int_repr().contiguous().numpy())


def test_a_float_input_gives_uint8_by_default():
    x, w = normal(3, 8), sb.quantize(normal(4, 8), axis=0)
    expected = sb.quantize_per_tensor(sb.linear(x, w), 0.1, 90, "uint8").int_repr()
    assert_same_bytes(sb.linear(x, w, None, 0.1, 90).int_repr(), expected)
    y = sb.conv2d(x[..., None, None], w.reshape(4, 8, 1, 1), output_scale=0.1, output_zero_point=90)
    assert_same_bytes(y.int_repr()[..., 0, 0], expected)


X, W = random_codes((1, 4, 5, 5)), random_codes((6, 4, 3, 3), "int8")


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": X[0]}, ValueError, r"x has shape \[4, 5, 5\]; it must be \[batch"),
        ({"x": X[:, :3]}, ValueError, "^the input has 3 channels.*needs 4"),
        ({"x": X[:, :, :2]}, ValueError, "2 pixels.*kernel spans 3"),
        ({"x": random_codes(X.shape, axis=1)}, ValueError, "x has scales of shape"),
        ({"x": X.int_repr()}, TypeError, "x is uint8; it must be floats or a QTensor"),
        ({"weight": W.dequantize()}, TypeError, "the weight is float"),
        ({"weight": W[0]}, ValueError, "weight has shape.*4 axes"),
        ({"weight": random_codes(W.shape, axis=1)}, ValueError, "axis=0"),
        ({"bias": [1.0]}, ValueError, r"bias has shape \[1\]; it must be \[6\]"),
        ({"stride": 0}, ValueError, "stride is 0"),
        ({"padding": (1, 2, 3)}, ValueError, "padding is"),
        ({"groups": 4}, ValueError, "4 groups"),
        ({"output_scale": 0}, ValueError, "output_scale is 0"),
        ({"output_scale": 1, "output_zero_point": 256}, ValueError, "output_zero_point is 256"),
        ({"output_scale": 1, "output_dtype": "int4"}, ValueError, "output_dtype is 'int4'"),
        ({"output_zero_point": 3}, ValueError, "no output_scale"),
    ],
)
def test_bad_arguments_are_named(arguments, error, message):
    with pytest.raises(error, match=message) as raised:
        sb.conv2d(**{"x": X, "weight": W, **arguments})
    assert isinstance(raised.value, sb.Error)
