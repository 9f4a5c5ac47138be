from contextlib import nullcontext
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import samebits as sb
import samebits.jax as sbj
from training import (
    ALL_INT8,
    CASES,
    INT8,
    as_on_a_device,
    assert_close,
    conv_case,
    dot_case,
    ragged_case,
)

RULE = sb.QtRule(**ALL_INT8)


BAD_CALLS = [
    (ragged_case((5, -1, 3)), r"group_sizes\[1\] is -1"),
    (ragged_case((40, 6)), r"group_sizes is \[40, 6\].* 45 rows"),
    (ragged_case((2**32, 1)), "group_sizes is .* 45 rows"),
    (replace(ragged_case(), before=([1.0, 2, 3, 4],)), "group_sizes is .*float.*integers"),
    (replace(ragged_case(), before=([1, 2],)), r"must be \[M, K\], \[G, K, N\] and \[G\]"),
    (dot_case((3, 4), (5, 6)), r"contracted axes do not match.*\[4\].*\[5\]"),
    (dot_case((2, 4), (3, 4), (((1,), (1,)), ((0,), (0,)))), "batch axes do not match"),
    (dot_case((3, 4), (4, 6), (((2,), (0,)), ((), ()))), r"axes \(2,\) of lhs"),
    (dot_case((4, 4), (4, 4), (((0,), (0,)), ((0,), (1,)))), "must differ"),
    (dot_case(numbers=((1,), (0,))), "dimension_numbers is"),
    (conv_case(rhs_shape=(6, 3, 3, 3)), "channels do not match"),
    (conv_case(rhs_shape=(5, 2, 3, 3), feature_group_count=2), "divide the 5 outputs"),
    (conv_case(rhs_shape=(6, 4, 3)), "same number of axes"),
    (conv_case(strides=(0, 1)), r"window_strides is \(0, 1\)"),
    (conv_case(rhs_dilation=(1,)), r"rhs_dilation is \(1,\)"),
    (conv_case(padding="FULL"), "padding is 'FULL'.*'VALID'"),
    (conv_case(lhs_dilation=(2, 2)), "with lhs_dilation it must be numbers"),
    (conv_case(dimension_numbers=("NHWC", "HWIO", "NHHC")), "dimension_numbers is"),
    (replace(dot_case(), options={"act_range": (-1, 1)}), "act_static_scale"),
]


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_a_bad_call_is_refused_by_name(framework):
    for case, message in BAD_CALLS:
        with pytest.raises(sb.Error, match=message):
            getattr(case, f"on_{framework}")(RULE)
    run = getattr(dot_case(), f"on_{framework}")
    with pytest.raises(sb.Error, match="key= must be given"):
        run(replace(RULE, bwd_stochastic_rounding=True))
    with pytest.raises(sb.Error, match="act_range is 1 to 2; it must hold 0"):
        run(replace(RULE, act_static_scale=True), act_range=(1, 2))
    with pytest.raises(sb.Error, match="rule is dict"):
        run(ALL_INT8)


def test_traced_group_sizes_are_refused_on_the_cpu_and_give_nan_on_a_device():
    case = ragged_case()

    def run():
        function = jax.jit(lambda sizes: sbj.ragged_dot_qt(case.lhs, case.rhs, sizes, RULE))
        return np.asarray(function(jnp.array([5, -1, 3, 0])))

    with pytest.raises(Exception, match=r"group_sizes\[1\] is -1"):
        run()
    with as_on_a_device("jax"):
        assert np.isnan(run()).all()


EMPTY = [
    dot_case((0, 8), (8, 3)),
    dot_case((4, 0), (0, 3)),
    dot_case((4, 8), (8, 0)),
    ragged_case((0, 0)),
    ragged_case((0, 0), rows=0),
    ragged_case(()),
    conv_case((0, 4, 9, 8)),
    conv_case((2, 4, 2, 8), padding="VALID"),
]


@pytest.mark.parametrize("on_device", [False, True])
def test_empty_operands_and_zero_gradients_give_zeros(on_device):
    tight = replace(RULE, act_calibration_method="rms,2", tile_size=4)
    with as_on_a_device("torch") if on_device else nullcontext():
        for rule in (RULE, tight, sb.QtRule(**INT8)):
            for case in EMPTY:
                assert not any(x.any() for x in case.on_torch(rule))
            for case in CASES.values():
                zeros = np.zeros_like(case.on_torch(rule)[0])
                assert not any(x.any() for x in replace(case, gradient=zeros).on_torch(rule)[1:])


def test_empty_operands_in_jax():
    for case in (EMPTY[0], EMPTY[1], EMPTY[3]):
        assert_close(case.on_jax(RULE), case.on_torch(RULE))


@pytest.mark.parametrize("on_device", [False, True])
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("name", ["dot", "conv", "ragged"])
def test_a_value_that_is_not_finite_spoils_its_own_row_and_the_gradients(name, bad, on_device):
    clean = CASES[name]
    rules = [
        RULE,
        replace(RULE, act_calibration_method="fixed,1", tile_size=8),
        replace(RULE, act_calibration_method="rms,2", disable_channelwise_axes=True),
        sb.QtRule(weight_qtype="e4m3", act_qtype="e4m3", bwd_qtype="e5m2"),
    ]
    with as_on_a_device("torch") if on_device else nullcontext():
        for rule in rules:
            case = replace(clean, lhs=clean.lhs.copy())
            case.lhs.flat[0] = bad
            output, _, rhs_gradient = case.on_torch(rule)
            assert np.isnan(output[0]).all() and np.isfinite(output[1:]).all()
            assert np.isnan(rhs_gradient).any()

            case = replace(clean, rhs=clean.rhs.copy())
            case.rhs.flat[0] = bad
            assert np.isnan(case.on_torch(rule)[0]).any()

            case = replace(clean, gradient=np.ones_like(output))
            case.gradient.flat[0] = bad
            assert all(np.isnan(x).any() for x in case.on_torch(rule)[1:])
