import numpy as np
import onnx
import pytest
import torch
from onnx.numpy_helper import to_array

import samebits as sb
from exact import tiled_product
from support import assert_same_bytes, build, normal


def by_definition(x, weight, bias):
    scale = np.abs(x).max(-1, keepdims=True) / np.float32(127.5)
    scale[scale < 2.0**-126] = 1
    codes = np.clip(np.rint(x * (np.float32(1) / scale)), -128, 127).astype(np.int64)
    sums = codes @ weight.int_repr().astype(np.int64).T
    return sums.astype(np.float32) * (scale * weight.scale) + bias


@pytest.mark.parametrize("axis", [None, 0])
def test_a_quantized_weight_follows_the_definition_everywhere(machines, axis):
    x, bias = normal(3, 50, 130), normal(77)
    x[0, 0] = 0
    x[0, 1] *= 1e-38
    weight = sb.quantize(normal(77, 130), axis=axis)
    for _ in machines():
        assert_same_bytes(sb.linear(x, weight, bias), by_definition(x, weight, bias))


@pytest.mark.parametrize(
    "dtype", [f"{u}int{bits}" for u in ("", "u") for bits in (2, 3, 4, 5, 7, 8)]
)
@pytest.mark.parametrize("tile_size", [20, 32, 64])
def test_a_grouped_weight_equals_exact_arithmetic(machines, dtype, tile_size):
    x, bias = normal(9, 150), normal(37)
    weight = sb.quantize(normal(37, 150), dtype, 0, tile_size, "minmax")
    zeros, scales = (np.repeat(a, tile_size, 1)[:, :150] for a in (weight.zero_point, weight.scale))
    input_tile = 32 if tile_size == 64 and not dtype.endswith("8") else tile_size
    codes = weight.int_repr().astype(np.int64) - zeros
    expected = tiled_product(x, codes, scales, input_tile, "absmax") + bias
    for _ in machines():
        assert_same_bytes(sb.linear(x, weight, bias), expected)
        assert_same_bytes(sb.linear(x[0], weight, bias), expected[0])


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_weight_of_16_bits_gives_the_bytes_of_widening_it_first(machines, dtype):
    x, weight = normal(20, 46), torch.from_numpy(normal(70, 46)).to(dtype)
    expected = sb.linear(x, weight.float())
    assert 2 * sb.Linear(weight)._core.weight_bytes == sb.Linear(weight.float())._core.weight_bytes
    for _ in machines():
        assert_same_bytes(sb.linear(x, weight), expected)
        assert_same_bytes(sb.linear(x[:2], weight), expected[:2])


def test_a_float_weight_matches_pytorch_from_any_strides():
    x, weight, bias = (
        torch.from_numpy(array) for array in (normal(40, 9), normal(40, 21), normal(21))
    )
    expected = torch.nn.functional.linear(x.T, weight.T, bias)
    np.testing.assert_allclose(sb.Linear(weight.T.requires_grad_(), bias)(x.T), expected, atol=1e-5)


@pytest.mark.parametrize("poison", [np.nan, np.inf, -np.inf])
def test_a_non_finite_element_spoils_its_own_row_alone(machines, poison):
    x = normal(9, 37)
    weight = sb.quantize(normal(20, 37), axis=0)
    clean = sb.linear(x, weight)
    x[4, 36] = poison
    for _ in machines():
        y = sb.linear(x, weight)
        assert np.isnan(y[4]).all()
        assert_same_bytes(np.delete(y, 4, 0), np.delete(clean, 4, 0))


def test_a_row_is_the_same_alone_and_an_empty_batch_works():
    x, layer = normal(70, 64), sb.Linear(sb.quantize(normal(30, 64), axis=0))
    assert_same_bytes(layer(x[33]), layer(x)[33])
    assert layer(x[:0]).shape == (0, 30)


@pytest.mark.parametrize(
    ("arguments", "kind", "message"),
    [
        ((normal(2, 5), normal(3, 4)), ValueError, r"\[2, 5\].*last axis of 4"),
        ((normal(2, 4), normal(4)), ValueError, r"\[out, in\]"),
        ((normal(2, 4), normal(3, 4), normal(4)), ValueError, r"bias has shape \[4\]"),
        ((np.ones((2, 4), np.int32), normal(3, 4)), TypeError, "x is int32"),
        ((normal(2, 4), sb.quantize(normal(3, 4), axis=1)), ValueError, "axis=0"),
        ((normal(2, 4), sb.quantize(normal(3, 4), "int16")), TypeError, "int16"),
        (
            (sb.quantize(normal(2, 8)), sb.quantize(normal(3, 8), "int4", 0, 4)),
            TypeError,
            r"tile_size.*x.dequantize\(\)",
        ),
        (("text", normal(3, 4)), TypeError, "real numbers"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        sb.linear(*arguments)
    assert isinstance(caught.value, sb.Error)


def test_a_grouped_weight_gives_the_bytes_of_a_session(save, tmp_path):
    weight, x = normal(40, 128), normal(5, 128)
    model = build("(float[n, 128] x) => (float[n, 40] y) { y = MatMul(x, w) }", w=weight.T.copy())
    for dtype in ("int4", "int8"):
        rule = sb.Rule(".*", (), dtype, "int8", 64, False, "absmax", "absmax")
        sb.quantize_model(save(model), tmp_path / "q.onnx", rules=[rule])
        stored = {t.name: to_array(t) for t in onnx.load(tmp_path / "q.onnx").graph.initializer}
        (codes,) = (array for array in stored.values() if array.shape == weight.shape)
        scale = stored["w.scale"].astype(np.float32)
        grouped = sb.as_quantized_tensor(codes.astype(np.int8), scale, 0, 0, dtype, 64)
        (expected,) = sb.Session(tmp_path / "q.onnx").run(None, {"x": x})
        assert_same_bytes(sb.linear(x, grouped), expected)
