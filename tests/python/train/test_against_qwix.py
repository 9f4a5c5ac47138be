"""Values and both gradients against Qwix, which is run un-jitted."""

import dataclasses

import jax.numpy as jnp
import numpy as np
import pytest
from qwix._src.core import conv_general_qt, dot_general_qt, numerics, qarray

import samebits as sb
from training import ALL_INT8, CASES, INT8, ODD_CONV, assert_close, conv_case, dot_case


def both(qtype, method="absmax"):
    return {
        "weight_qtype": qtype,
        "act_qtype": qtype,
        "weight_calibration_method": method,
        "act_calibration_method": method,
    }


# Qwix fails on a quantized gradient beside saved codes of 2, 3, 5, 6 or 7 bits, so those widths
# take each role apart.
UNTILED = [
    ALL_INT8,
    INT8,
    both("int4") | {"bwd_qtype": "int4"},
    {"weight_qtype": "int2", "act_qtype": "int3"},
    {"weight_qtype": "int5", "act_qtype": "int7"},
    INT8 | {"bwd_qtype": "int6"},
    {"weight_qtype": "int4"},
    {"weight_qtype": "int4", "act_qtype": "int8", "bwd_qtype": "int8"},
    {"act_qtype": "int8", "bwd_qtype": "int8"},
    both("float8_e4m3fn", "absmax,0.8"),
    both("float8_e5m2") | {"bwd_qtype": "float8_e5m2"},
    both("int8", "absmax,0.6") | {"bwd_qtype": "int8", "bwd_calibration_method": "absmax,0.9"},
    both("int4", "rms,1.5") | {"bwd_qtype": "int4", "bwd_calibration_method": "rms,3"},
    both("int8", "fixed,1.25") | {"bwd_qtype": "int8"},
    INT8 | {"act_calibration_method": "minmax"},
    both("int4") | {"act_calibration_method": "minmax,0.7"},
    INT8 | {"act_calibration_method": "fixed,-0.5,2"},
    both("int8", "absmax,0.5") | {"bwd_qtype": "int8", "disable_channelwise_axes": True},
]
# Qwix's convolution has no tiles, and cannot mix the two 8-bit floats.
DOT_ONLY = [
    both("float8_e4m3fn") | {"bwd_qtype": "float8_e5m2"},
    both("int4", "absmax,0.8") | {"tile_size": 8},
    both("int8", "rms,2") | {"tile_size": 8, "bwd_qtype": "int8"},
    both("int8", "fixed,1.25") | {"tile_size": 8, "bwd_qtype": "int8"},
    INT8 | {"tile_size": 8, "weight_calibration_method": "minmax,0.9"},
    ALL_INT8 | {"bwd_weight_grad_tile_size": 4},
    ALL_INT8 | {"tile_size": 8, "bwd_weight_grad_tile_size": 4, "disable_channelwise_axes": True},
]


def qwix_type(name):
    return name if name in (None, "int2", "int3", "int5", "int6", "int7") else getattr(jnp, name)


def qwix_options(rule):
    options = {}
    for side, role in (("lhs", "act"), ("rhs", "weight")):
        options[f"{side}_qtype"] = qwix_type(getattr(rule, f"{role}_qtype"))
        options[f"{side}_calibration_method"] = getattr(rule, f"{role}_calibration_method")
        options[f"{side}_disable_channelwise_axes"] = rule.disable_channelwise_axes
        options[f"d{side}_grad_qtype"] = qwix_type(rule.bwd_qtype)
        options[f"d{side}_grad_calibration_method"] = rule.bwd_calibration_method
        options[f"d{side}_grad_disable_channelwise_axes"] = rule.disable_channelwise_axes
    return options


def qwix_dot(case, rule):
    config = dot_general_qt.DotGeneralQtConfig(
        **qwix_options(rule),
        tile_size=rule.tile_size,
        drhs_tile_size=rule.bwd_weight_grad_tile_size,
        disable_gradient_clipping=not rule.clip_gradients,
        dlhs_residual_qtype=rule.bwd_qtype and qwix_type(rule.weight_qtype),
        drhs_residual_qtype=rule.bwd_qtype and qwix_type(rule.act_qtype),
        dlhs_residual_disable_channelwise_axes=rule.disable_channelwise_axes,
        drhs_residual_disable_channelwise_axes=rule.disable_channelwise_axes,
    )
    if not rule.tile_size or "fixed" in rule.act_calibration_method:
        config = dataclasses.replace(config, dlhs_residual_qtype=None, drhs_residual_qtype=None)
    return case.through_jax(lambda *xs: dot_general_qt.dot_general_qt(*xs, *case.before, config))


def inside_range(x, method, axes):
    """Computed here, because Qwix's convolution does not clip."""
    name, *numbers = method.split(",")
    numbers = np.array(numbers or [1], np.float32)
    if name == "fixed":
        low, high = (-numbers[0], *numbers)[-2:]
    elif name == "minmax":
        low, high = (f(x, axes, keepdims=True, initial=0) * numbers[0] for f in (np.min, np.max))
    else:
        size = np.abs(x).max(axes, keepdims=True)
        high = (np.sqrt((x * x).mean(axes, keepdims=True)) if name == "rms" else size) * numbers[0]
        low = -high
    return (low <= x) & (x <= high)


def qwix_conv(case, rule, output_axis=0):
    config = conv_general_qt.ConvGeneralQtConfig(**qwix_options(rule))
    function = conv_general_qt.conv_general_qt
    results = case.through_jax(lambda *xs: function(*xs, config, *case.before, **case.options))
    operands = (
        (1, case.lhs, 0, rule.act_qtype, rule.act_calibration_method),
        (2, case.rhs, output_axis, rule.weight_qtype, rule.weight_calibration_method),
    )
    for index, x, kept, qtype, method in operands:
        if qtype and rule.clip_gradients:
            axes = tuple(a for a in range(x.ndim) if a != kept or rule.disable_channelwise_axes)
            results[index] = results[index] * inside_range(x, method, axes)
    return results


@pytest.fixture
def inverse_first(monkeypatch):
    """Leaves no tie to allow for, by Qwix's own option to multiply by 1 / scale.

    Its scales are computed on NumPy's arrays, because XLA turns a division by 127.5 into a product.
    """
    compute = qarray.compute_scale_zero_point
    monkeypatch.setattr(
        qarray,
        "compute_scale_zero_point",
        lambda ends, qtype: compute({name: np.asarray(x) for name, x in ends.items()}, qtype),
    )
    monkeypatch.setattr(qarray, "USE_RECIPROCAL_FOR_QUANTIZATION", True)


@pytest.fixture
def codes_in_bytes(monkeypatch):
    """XLA's convolution on a CPU fails on 4-bit storage."""
    convert = numerics.convert_to

    def widened(*arguments):
        codes = convert(*arguments)
        return codes.astype(jnp.int8) if codes.dtype == jnp.int4 else codes

    monkeypatch.setattr(numerics, "convert_to", widened)


def name_of(options):
    return "-".join(map(str, options.values()))


@pytest.mark.usefixtures("inverse_first")
@pytest.mark.parametrize("options", UNTILED + DOT_ONLY, ids=name_of)
def test_dot_with_several_contracted_and_batch_axes(options):
    for clips in (True, False):
        rule = sb.QtRule(**options, clip_gradients=clips)
        assert_close(CASES["batched"].on_torch(rule), qwix_dot(CASES["batched"], rule))


@pytest.mark.usefixtures("inverse_first", "codes_in_bytes")
@pytest.mark.parametrize("options", UNTILED, ids=name_of)
def test_convolution_with_strides_padding_and_both_dilations(options):
    case = conv_case(**ODD_CONV | {"rhs_shape": (3, 2, 6, 4), "feature_group_count": 1})
    for clips in (True, False):
        rule = sb.QtRule(**options, clip_gradients=clips)
        assert_close(case.on_torch(rule), qwix_conv(case, rule, output_axis=3))


def test_with_qwix_dividing_only_rows_with_the_tie_differ():
    case = dot_case((200, 48), (48, 21))
    case.rhs[0] = 9  # so that no column's largest magnitude is negative
    rule = sb.QtRule(**INT8)
    ours, theirs = case.on_torch(rule), qwix_dot(case, rule)
    inverse = 1 / (np.abs(case.lhs).max(1, keepdims=True) / np.float32(127.5))
    their_codes = qarray.quantize_api(jnp.asarray(case.lhs), jnp.int8, channelwise_axes=[0]).qvalue
    differs = np.rint(case.lhs * inverse).clip(-128, 127) != np.asarray(their_codes)
    rows, columns = np.nonzero(differs)
    assert 0 < len(rows) < len(case.lhs) / 2
    assert (case.lhs[rows, columns] == -np.abs(case.lhs[rows]).max(1)).all()
    clean_rows, clean_columns = ~differs.any(1), ~differs.any(0)
    assert clean_columns.any()
    assert_close(
        [ours[0][clean_rows], ours[1], ours[2][clean_columns]],
        [theirs[0][clean_rows], theirs[1], theirs[2][clean_columns]],
    )
