"""The operators' semantics, against exact arithmetic and against each other."""

from dataclasses import replace

import jax
import ml_dtypes
import numpy as np
import pytest
import torch

import samebits as sb
import samebits.torch as sbt
from training import (
    ALL_INT8,
    CASES,
    INT8,
    MATMUL,
    Case,
    assert_close,
    assert_same_bytes,
    conv_case,
    dot_case,
    normal,
    ragged_case,
)

TIGHT = {"weight_calibration_method": "absmax,0.6", "act_calibration_method": "minmax,0.7"}
TILES = {"tile_size": 7, "bwd_weight_grad_tile_size": 5}


def float_version(case):
    def function(lhs, rhs):
        if case.operator == "dot_general_qt":
            return jax.lax.dot_general(lhs, rhs, *case.before)
        if case.operator == "ragged_dot_qt":
            return jax.lax.ragged_dot(lhs, rhs, np.int32(case.before[0]))
        return jax.lax.conv_general_dilated(lhs, rhs, *case.before, **case.options)

    return case.through_jax(function)


MORE_CONVS = {
    "1d depthwise": conv_case((2, 5, 11), (10, 1, 4), (3,), "SAME_LOWER", feature_group_count=5),
    "3d": conv_case((2, 2, 4, 5, 3), (3, 2, 2, 3, 1), (1, 2, 2), "VALID"),
    "wide padding": conv_case((1, 2, 3), (2, 2, 2), (4,), ((5, 6),), lhs_dilation=(3,)),
}


@pytest.mark.parametrize("name", CASES | MORE_CONVS)
def test_axes_windows_and_groups_mean_what_they_do_in_lax(name):
    case = (CASES | MORE_CONVS)[name]
    expected = float_version(case)
    assert_close(case.on_torch(sb.QtRule()), expected)
    affine = {f"{role}_calibration_method": "minmax" for role in ("act", "weight", "bwd")}
    for more in ({}, TILES, affine, affine | TILES, {"bwd_weight_grad_tile_size": 5} | affine):
        assert_close(case.on_torch(sb.QtRule(**ALL_INT8, **more)), expected, 0.03)


def test_the_forward_pass_is_the_dynamic_linear_layer():
    case = dot_case((70, 130), (130, 83))
    expected = sb.linear(case.lhs, sb.quantize(case.rhs.T, axis=0))
    assert_same_bytes(case.on_torch(sb.QtRule(**INT8))[:1], [expected])


@pytest.mark.parametrize(
    "options",
    [
        INT8,
        ALL_INT8 | TIGHT,
        ALL_INT8 | TIGHT | TILES,
        {"weight_qtype": "e4m3", "bwd_qtype": "e5m2"},
    ],
)
def test_a_ragged_dot_is_a_dense_dot_for_each_group(options):
    case, rule = ragged_case(), sb.QtRule(**options)
    case.lhs[-1] = np.nan  # past the last group
    output, lhs_gradient, rhs_gradient = case.on_torch(rule)
    gradient, first = case.gradient_for(output), 0
    for group, size in enumerate(case.before[0]):
        rows = slice(first, first := first + size)
        dense = Case(
            "dot_general_qt", case.lhs[rows], case.rhs[group], (MATMUL,), {}, gradient[rows]
        )
        ours = [output[rows], lhs_gradient[rows], rhs_gradient[group]]
        assert_same_bytes(ours, dense.on_torch(rule))
    assert not output[first:].any() and not lhs_gradient[first:].any()


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("bwd_qtype", [None, "int8"])
def test_clipping_zeroes_the_gradient_outside_the_range_and_nothing_else(name, bwd_qtype):
    case = replace(CASES[name], lhs=CASES[name].lhs.copy(), rhs=CASES[name].rhs.copy())
    case.lhs.flat[:4] = [-0.5, 1, np.nextafter(np.float32(1), 2), -0.51]  # the ends are inside
    ranges = {"act_calibration_method": "fixed,-0.5,1", "weight_calibration_method": "fixed,0.75"}
    rule = sb.QtRule(**INT8, **ranges, bwd_qtype=bwd_qtype)
    output, lhs, rhs = case.on_torch(replace(rule, clip_gradients=False))
    lhs_inside, rhs_inside = (case.lhs >= -0.5) & (case.lhs <= 1), np.abs(case.rhs) <= 0.75
    assert lhs[~lhs_inside].any() and rhs[~rhs_inside].any()
    expected = [output, np.where(lhs_inside, lhs, 0), np.where(rhs_inside, rhs, 0)]
    assert_same_bytes(case.on_torch(rule), expected)


def test_a_static_range_clips_whatever_the_method():
    case = dot_case()
    static = case.on_torch(sb.QtRule(**ALL_INT8, act_static_scale=True), act_range=(-0.5, 1))
    assert_same_bytes(
        static, case.on_torch(sb.QtRule(**ALL_INT8, act_calibration_method="fixed,1"))
    )


@pytest.mark.parametrize("method", ["percentile,90", "mse", "rms,2", "minmax,0.8"])
@pytest.mark.parametrize("qtype", ["int4", "uint4"])
def test_weights_get_the_codes_that_quantize_gives(method, qtype):
    weight = normal(1, 9, 200)
    rule = sb.QtRule(weight_qtype=qtype, weight_calibration_method=method, tile_size=64)
    seen = sbt.dot_general_qt(torch.eye(200), torch.tensor(weight.T), MATMUL, rule).T
    expected = sb.quantize(weight, qtype, axis=0, tile_size=64, calibration=method).dequantize()
    np.testing.assert_array_equal(seen, expected)


@pytest.mark.parametrize("qtype", ["float8_e4m3fn", "float8_e5m2"])
def test_fp8_rounds_exactly_at_and_beside_every_tie(qtype):
    dtype = getattr(ml_dtypes, qtype)
    largest = float(ml_dtypes.finfo(dtype).max)
    grid = np.arange(128, dtype=np.uint8).view(dtype).astype(np.float32)
    grid = grid[grid <= largest]
    ties = (grid[1:] + grid[:-1]) / 2
    values = np.concatenate([grid, ties, np.nextafter(ties, 0), np.nextafter(ties, 1e9), [1e9]])
    values = np.float32([*values, *-values])
    rule = sb.QtRule(act_qtype=qtype, act_calibration_method=f"fixed,{largest}")
    rounded = sbt.dot_general_qt(torch.tensor(values)[:, None], torch.ones(1, 1), MATMUL, rule)
    expected = values.clip(-largest, largest).astype(dtype).astype(np.float32)
    np.testing.assert_array_equal(rounded[:, 0], expected)


def test_stochastic_rounding_is_seeded_and_has_no_bias():
    case = dot_case()
    rule = sb.QtRule(**INT8, bwd_qtype="int4", bwd_calibration_method="absmax,1.15")
    exact = case.on_torch(sb.QtRule(**INT8))
    nearest = case.on_torch(rule)
    rule = replace(rule, bwd_stochastic_rounding=True)
    draws = [case.on_torch(rule, key=key) for key in range(400)]
    assert_same_bytes(case.on_torch(rule, key=3), draws[3])
    for side in (1, 2):
        error_of_mean = np.std(np.mean([draw[side] for draw in draws], 0) - exact[side])
        assert error_of_mean < 0.1 * np.std(nearest[side] - exact[side])


def test_a_row_of_zeros_does_not_drown_the_other_rows_gradients():
    case = dot_case()
    case.rhs *= 1e-2
    case.lhs[3] = case.rhs[:, 5] = 0
    assert_close(case.on_torch(sb.QtRule(**ALL_INT8)), float_version(case), 0.03)


@pytest.mark.parametrize("method", ["absmax", "minmax"])
def test_sums_beyond_int32_are_exact(method):
    rows = 140_000
    ones = np.ones((rows, 2), np.float32)
    case = Case("dot_general_qt", ones, np.ones((2, 2), np.float32), (MATMUL,), {}, ones)
    rule = sb.QtRule(**ALL_INT8, act_calibration_method=method, bwd_calibration_method=method)
    step = 1 if method == "minmax" else 127 / 127.5
    np.testing.assert_allclose(case.on_torch(rule)[2], rows * step * step, rtol=1e-6)


@pytest.mark.parametrize("name", CASES)
def test_every_backend_and_thread_count_gives_the_same_bytes(name, machines):
    rule = sb.QtRule(**ALL_INT8, **TIGHT, **TILES, bwd_stochastic_rounding=True)
    expected = CASES[name].on_torch(rule, key=1)
    for _ in machines():
        assert_same_bytes(CASES[name].on_torch(rule, key=1), expected)


@pytest.mark.parametrize("name", CASES)
def test_pytorch_and_jax_give_the_same_bytes(name):
    case = CASES[name]
    for options in (ALL_INT8 | TIGHT | TILES, {"weight_qtype": "e4m3"}):
        assert_same_bytes(case.on_jax(sb.QtRule(**options)), case.on_torch(sb.QtRule(**options)))
    rule = sb.QtRule(**ALL_INT8, act_static_scale=True, bwd_stochastic_rounding=True)
    assert_same_bytes(
        case.on_jax(rule, key=jax.random.key(7), act_range=(-1, 2)),
        case.on_torch(rule, key=7, act_range=(-1, 2)),
    )
