"""The path of GPUs and TPUs, against the core: on the CPU, or with `make test-gpu` on CUDA."""

import os
from dataclasses import replace

import jax
import numpy as np
import pytest
import torch

import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from training import (
    ALL_INT8,
    CASES,
    INT8,
    MATMUL,
    as_on_a_device,
    assert_close,
    assert_same_bytes,
    dot_case,
)

DEVICE = os.environ.get("SAMEBITS_TEST_DEVICE", "cpu")
AFFINE = {f"{role}_calibration_method": "minmax,0.8" for role in ("act", "weight", "bwd")}
TILES = {"tile_size": 7, "bwd_weight_grad_tile_size": 5}
RULES = {
    "int8": ALL_INT8,
    "float backward": {"weight_qtype": "int3", "act_qtype": "uint5", "tile_size": 8},
    "weights alone": {"weight_qtype": "int4", "bwd_qtype": "int8"},
    "affine": ALL_INT8 | AFFINE,
    "affine gradient tiles": ALL_INT8 | AFFINE | {"bwd_weight_grad_tile_size": 5},
    "tiles": ALL_INT8 | AFFINE | TILES | {"bwd_stochastic_rounding": True},
    "rms": ALL_INT8
    | TILES
    | {"act_calibration_method": "rms,2", "bwd_calibration_method": "rms,3"},
    "per tensor": ALL_INT8 | TILES | {"disable_channelwise_axes": True},
    "per tensor rms": ALL_INT8
    | {"disable_channelwise_axes": True, "bwd_calibration_method": "rms,3"},
    "fixed": ALL_INT8 | TILES | {"act_calibration_method": "fixed,-0.5,2"},
    "static": ALL_INT8 | AFFINE | {"act_static_scale": True, "bwd_stochastic_rounding": True},
    "fp8": {"weight_qtype": "e4m3", "act_qtype": "e4m3", "bwd_qtype": "e5m2"},
    "nf4": {"weight_qtype": "nf4", "bwd_qtype": "int8"},
    "mx": {"weight_qtype": "mxfp4", "act_qtype": "int8", "bwd_qtype": "mxfp8"},
    "nvfp4": {"weight_qtype": "nvfp4", "act_qtype": "nvfp4", "use_original_residuals": True},
}


def test_each_framework_has_the_device():
    assert torch.ones(1, device=DEVICE).device.type == DEVICE
    assert jax.default_backend() == {"cuda": "gpu"}.get(DEVICE, DEVICE)


def check(case, framework, options):
    rule = sb.QtRule(**options)
    more = {"key": 5, "act_range": (-1, 2) if rule.act_static_scale else None}
    expected = case.on_torch(rule, **more)
    more |= {"device": DEVICE} if framework == "torch" else {}
    with as_on_a_device(framework):
        assert_close(getattr(case, f"on_{framework}")(rule, **more), expected)


@pytest.mark.parametrize("rule", RULES)
def test_pytorchs_operations_agree_with_the_core(rule):
    for case in CASES.values():
        check(case, "torch", RULES[rule])


@pytest.mark.parametrize(
    ("case", "rule"),
    [("batched", "rms"), ("dot", "fp8"), ("odd conv", "static"), ("ragged", "tiles")],
)
def test_jaxs_operations_agree_with_the_core(case, rule):
    check(CASES[case], "jax", RULES[rule])


def test_a_rotation_and_a_table_agree_with_the_core():
    options = ALL_INT8 | {"rotate": True, "weight_calibration_method": "absmax,0.7"}
    check(dot_case((9, 64), (64, 5)), "torch", options)

    def results(device):
        torch.manual_seed(0)
        table = sbt.quantize_module(torch.nn.Embedding(7, 64), sb.QtRule(**options), quiet=True)
        rows = table.to(device)(torch.tensor([3, 1, 3], device=device))
        return [
            x.detach().cpu().numpy() for x in (rows, *torch.autograd.grad(rows, table.weight, rows))
        ]

    expected = results("cpu")
    with as_on_a_device("torch"):
        assert_close(results(DEVICE), expected)


def test_sums_deeper_than_int32_holds():
    case = dot_case((140_000, 2), (2, 17))
    case.lhs, case.gradient = np.abs(case.lhs), np.ones((140_000, 17), np.float32)
    check(case, "torch", ALL_INT8 | {"act_calibration_method": "minmax"})


def test_each_framework_uses_its_int8_product_and_gives_the_cores_bytes():
    case, rule = dot_case(), sb.QtRule(**ALL_INT8)
    expected = case.on_torch(rule)
    with as_on_a_device("torch"), torch.profiler.profile() as profile:
        assert_same_bytes(case.on_torch(rule, DEVICE), expected)
    assert sum(event.name == "aten::_int_mm" for event in profile.events()) == 3
    with as_on_a_device("jax"):
        assert_same_bytes(case.on_jax(rule), expected)
        function = jax.jit(lambda *xs: sbj.dot_general_qt(*xs, MATMUL, rule))
        text = function.lower(case.lhs, case.rhs).as_text()
    assert "xi8>) -> tensor<1x37x21xi32>" in text and "custom_call" not in text


@pytest.mark.parametrize("method", ["absmax,0.9", "minmax", "rms,3"])
def test_static_ranges_agree_with_the_core(method):
    def ranges(device):
        rule = sb.QtRule(**INT8, act_static_scale=True, act_calibration_method=method)
        layer = sbt.quantize_module(torch.nn.Linear(48, 2, device=device), rule, quiet=True)
        x = torch.tensor(dot_case().lhs, device=device)
        for batch in (x[:0], x, x * np.inf, x[:9] * 3, x[9:]):
            layer(batch)
        return [*layer.act_range.tolist(), layer.act_batches.item()]

    expected = ranges("cpu")
    with as_on_a_device("torch"):
        assert ranges(DEVICE) == pytest.approx(expected, rel=1e-6)


def test_histogram_methods_are_refused_by_name():
    rule = replace(sb.QtRule(**INT8), act_calibration_method="percentile,99")
    with as_on_a_device("torch"), pytest.raises(sb.Error, match=r"'percentile,99' runs on the CPU"):
        dot_case().on_torch(rule, DEVICE)
    with as_on_a_device("torch"), pytest.raises(sb.Error, match="trellis3 is searched on the CPU"):
        dot_case((3, 32), (32, 2)).on_torch(sb.QtRule(weight_qtype="trellis3"), DEVICE)
