"""The formats of few bits as a rule's types: in training, converted, and exported."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import samebits as sb
import samebits.torch as sbt
from training import (
    CASES,
    MATMUL,
    Case,
    assert_close,
    assert_same_bytes,
    distance,
    normal,
    same_bytes,
)

FORMATS = ["nf4", "mxfp4", "mxfp8", "nvfp4", "e4m3", "trellis2", "trellis3", "trellis4", "trellis5"]


def rounded(x, dtype):
    return sb.quantize(x, dtype, axis=0).dequantize()


@pytest.mark.parametrize("dtype", FORMATS)
def test_a_weight_has_the_values_of_quantize_and_its_gradient_passes_through(dtype):
    x, weight, gradient = normal(1, 9, 64), normal(2, 100, 64), normal(3, 9, 100)
    case = Case("dot_general_qt", x, weight.T, (MATMUL,), gradient=gradient)
    rule = sb.QtRule(weight_qtype=dtype, rotate=False)
    # The scales of blocks do not fit the axis that backward contracts.
    seen = weight if dtype[1] in "xv" else rounded(weight, dtype)
    results = case.on_torch(rule)
    assert_close(results, [x @ rounded(weight, dtype).T, gradient @ seen, x.T @ gradient])
    if dtype in ("mxfp4", "trellis3"):
        assert_same_bytes(case.on_jax(rule), results)


@pytest.mark.parametrize("dtype", FORMATS[:4])
def test_activations_and_gradients_take_them_row_by_row(dtype):
    x, weight, gradient = normal(1, 9, 64), normal(2, 32, 64), normal(3, 9, 32)
    case = Case("dot_general_qt", x, weight.T, (MATMUL,), gradient=gradient)
    by_rows = lambda x: np.concatenate([rounded(row[None], dtype) for row in x])  # noqa: E731
    results = case.on_torch(sb.QtRule(act_qtype=dtype, bwd_qtype=dtype))
    assert_close(results[:2], [by_rows(x) @ weight.T, by_rows(gradient) @ weight])


@pytest.mark.parametrize("dtype", ["mxfp4", "nvfp4", "trellis4"])
@pytest.mark.parametrize("name", ["batched", "odd conv", "ragged"])
def test_every_product_takes_them(dtype, name):
    rule = sb.QtRule(weight_qtype=dtype, act_qtype="int8", bwd_qtype="int8", rotate=False)
    for ours, exact in zip(
        CASES[name].on_torch(rule), CASES[name].on_torch(sb.QtRule()), strict=True
    ):
        assert 0 < distance(ours, exact) < 0.16


def test_a_rotation_removes_an_outlier_and_leaves_the_gradients_in_place():
    x, weight = normal(1, 40, 64), normal(2, 64, 48)
    x[:, 5] *= 30
    weight[5] /= 30
    case = Case("dot_general_qt", x, weight, (MATMUL,))
    exact, int4 = case.on_torch(sb.QtRule()), {"weight_qtype": "int8", "act_qtype": "int4"}
    plain, rotated = (case.on_torch(sb.QtRule(**int4, rotate=x)) for x in (False, True))
    assert distance(rotated[0], exact[0]) < distance(plain[0], exact[0]) / 2
    assert_close(case.on_torch(sb.QtRule(bwd_qtype="int8", rotate=True)), exact, 0.02)
    with pytest.raises(
        sb.Error, match=r"'0' cannot take .* multiple of 32 inputs, and there are 48"
    ):
        sbt.quantize_module(nn.Sequential(nn.Linear(48, 2)), sb.QtRule(weight_qtype="trellis3"))


@pytest.mark.parametrize("dtype", ["nvfp4", "trellis3"])
def test_a_weight_that_is_not_finite_spoils_only_its_own_output(dtype):
    layer = sbt.quantize_module(nn.Linear(32, 3), sb.QtRule(weight_qtype=dtype), quiet=True)
    layer.weight.data[1, 4] = np.inf
    assert layer(torch.ones(32)).isnan().tolist() == [False, True, False]


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def test_converted_and_exported_layers_give_the_trained_bytes(tmp_path):
    options = [
        {"weight_qtype": dtype, **inputs}
        for dtype in FORMATS
        for inputs in ({}, {"act_qtype": "int8"}, {"act_qtype": "uint5", "act_static_scale": True})
    ]
    options += [{"weight_qtype": "int4", "act_qtype": "int8", "rotate": True, "tile_size": 0.5}]
    rules = [sb.QtRule(str(index), **own) for index, own in enumerate(options)]
    torch.manual_seed(0)
    layers = SideBySide(nn.Linear(64, 19, bias=index % 2 == 0) for index in range(len(rules)))
    for layer in layers:
        layer.weight.data[3], layer.weight.data[5, :32] = 0, 0
    x = torch.randn(3, 5, 64)
    model = sbt.calibrate(sbt.quantize_module(layers, rules, quiet=True), x).eval()
    sbt.export(model, x, tmp_path / "model.onnx")
    converted = sbt.convert(copy.deepcopy(model), quiet=True)
    results = model(x), converted(x), sb.Session(tmp_path / "model.onnx").run(None, {"x": x})
    for rule, trained, *others in zip(rules, *results, strict=True):
        assert [same_bytes(own, trained) for own in others] == [True, True], rule
