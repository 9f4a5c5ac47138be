"""Element-wise functions over the whole range of float32, against float64."""

import numpy as np
import pytest
from onnx import helper

import samebits as sb

SIZES = np.arange(0x00800000, 0x7F800000, 20011, dtype=np.uint32).view(np.float32)
SAMPLES = np.concatenate([SIZES, -SIZES])


def run(op, *inputs, **attributes):
    node = helper.make_node(op, [f"x{i}" for i in range(len(inputs))], ["y"], **attributes)
    return sb.onnx_backend.run_node(node, inputs)[0]


def softplus(x):
    return np.where(x < -87, 0, np.logaddexp(0, x))


def unit(x, alpha=1.0, width=1.0):
    return np.where(x < 0, alpha * np.expm1(np.minimum(x, 0) / width), x)


@pytest.mark.parametrize(
    ("op", "attributes", "exact", "bound"),
    [
        ("Sin", {}, np.sin, 1),
        ("Cos", {}, np.cos, 1),
        ("Elu", {}, unit, 5),
        ("Celu", {"alpha": 0.75}, lambda x: unit(x, 0.75, 0.75), 5),
        ("Selu", {"alpha": 1.5, "gamma": 0.75}, lambda x: 0.75 * unit(x, 1.5), 5),
        ("Softplus", {}, softplus, 2),
        ("Mish", {}, lambda x: x * np.tanh(softplus(x)), 5),
    ],
)
def test_the_error_is_within_the_stated_ulp(op, attributes, exact, bound):
    wanted = exact(SAMPLES.astype(np.float64))
    error = np.abs(run(op, SAMPLES, **attributes) - wanted)
    assert (error / np.spacing(np.abs(wanted).astype(np.float32))).max() <= bound
    assert np.isnan(run(op, np.float32([np.nan]), **attributes)).all()


@pytest.mark.parametrize(
    "name", ["tan", "asin", "acos", "atan", "sinh", "cosh", "asinh", "acosh", "atanh"]
)
def test_the_further_trigonometric_functions_are_within_one_ulp_up_to_their_ends(name):
    x = np.append(SAMPLES, np.float32([0, 1, -1, np.inf, -np.inf, np.nan]))
    with np.errstate(all="ignore"):
        wanted = getattr(np, name)(x.astype(np.float64)).astype(np.float32)
    y, is_finite = run(name.capitalize(), x), np.isfinite(wanted)
    np.testing.assert_array_equal(y[~is_finite], wanted[~is_finite])
    np.testing.assert_array_max_ulp(y[is_finite], wanted[is_finite], 1)


def test_sine_and_cosine_are_accurate_next_to_their_zeros():
    x = (np.arange(1, 200_000) * (np.pi / 2)).astype(np.float32)
    for op, exact in [("Sin", np.sin), ("Cos", np.cos)]:
        np.testing.assert_array_max_ulp(run(op, x), exact(x.astype(np.float64)).astype(x.dtype), 1)
        assert np.isnan(run(op, np.float32([np.inf, -np.inf]))).all()
    assert np.signbit(run("Sin", np.float32([-0.0, 0.0]))).tolist() == [True, False]


def test_a_remainder_by_zero_or_minus_one_does_not_crash():
    assert run("Mod", np.array([-(2**63)]), np.array([-1])) == 0
    with pytest.raises(ValueError, match="7 is divided by zero"):
        run("Mod", np.array([7]), np.array([0]))


def test_nan_reaches_the_result_of_a_row():
    x = np.float32([[1, np.nan, 3, np.nan], [np.nan, 1, 2, 3]])
    assert run("ArgMax", x, axis=1, keepdims=0).tolist() == [1, 0]
    assert run("ArgMin", x, axis=1, keepdims=0, select_last_index=1).tolist() == [3, 0]
    assert np.isnan(run("LogSoftmax", x)).all()
