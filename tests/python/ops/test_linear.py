import numpy as np
import pytest
import torch

import samebits as sb
from support import assert_same_bytes, normal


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
        (("text", normal(3, 4)), TypeError, "real numbers"),
    ],
)
def test_bad_arguments_are_named(arguments, kind, message):
    with pytest.raises(kind, match=message) as caught:
        sb.linear(*arguments)
    assert isinstance(caught.value, sb.Error)
