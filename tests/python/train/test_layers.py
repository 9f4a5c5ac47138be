"""Every kind of product trains, against PyTorch's own float layers."""

import copy
import pickle

import numpy as np
import pytest
import torch
from torch import nn

import layers
import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from training import INT8, RULE, distance, normal, same_bytes


def results(layer, call):
    outputs = call(layer)
    total = sum((x * torch.from_numpy(normal(0, *x.shape))).sum() for x in outputs)
    return [*outputs, *torch.autograd.grad(total, list(layer.parameters()))]


@pytest.mark.parametrize("name", layers.NAMES)
def test_a_layer_trains_nearly_as_in_float_and_can_go_back(name):
    layer, call = layers.make(name)
    keys, expected = list(layer.state_dict()), results(layer, call)
    sbt.quantize_module(layer, RULE, quiet=True)
    actual = results(pickle.loads(pickle.dumps(layer)), call)
    assert list(layer.state_dict()) == keys
    distances = [distance(*pair) for pair in zip(actual, expected, strict=True)]
    assert distances[0] > 1e-4 and max(distances) < 0.04
    assert same_bytes(results(sbt.quantize_module(layer, sb.Rule(), quiet=True), call), expected)


@pytest.mark.parametrize("name", layers.NAMES)
def test_a_weight_outside_its_range_gets_a_gradient_only_without_clipping(name):
    for clips in (True, False):
        layer, call = layers.make(name)
        weight = max(layer.parameters(), key=torch.numel)
        bound = float(weight.detach().abs().median())
        rule = sb.QtRule(**INT8, weight_calibration_method=f"fixed,{bound!r}", clip_gradients=clips)
        sbt.quantize_module(layer, rule, quiet=True)
        (gradient,) = torch.autograd.grad(call(layer)[0].square().sum(), weight)
        assert gradient[weight.abs() < bound].any()
        assert gradient[weight.abs() > bound].any() != clips


@pytest.mark.parametrize(
    ("equation", "lhs", "rhs"),
    [
        ("btd,dhk->bhtk", (2, 3, 8), (8, 2, 4)),
        ("...ec,ech->...he", (2, 3, 4, 8), (4, 8, 5)),
        ("...ij, ...jk", (2, 3, 4, 8), (1, 8, 5)),
        ("abc,cd->d", (2, 3, 8), (8, 5)),
        ("i,j->ji", (4,), (3,)),
    ],
)
def test_einsum_is_numpys_with_the_same_bytes_in_both_frameworks(equation, lhs, rhs):
    x, w = normal(1, *lhs), normal(2, *rhs)
    ours = sbt.einsum_qt(equation, torch.tensor(x), torch.tensor(w), RULE)
    assert 0 < distance(ours, np.einsum(equation, x, w)) < 0.02
    if "abc" not in equation:  # each framework adds up by itself
        assert same_bytes(sbj.einsum_qt(equation, x, w, RULE), ours)


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk,kl->il", "two operands"),
        ("ii,ik->k", "different letters"),
        ("ijk,jk->i", r"'ijk' does not fit an operand of shape \(4, 4\)"),
        ("ij,jk->iz", "no operand has"),
        ("ij,kj->ik", "contracted axes do not match"),
        (None, "equation is NoneType"),
    ],
)
def test_a_bad_equation_is_refused(equation, message):
    with pytest.raises(sb.Error, match=message):
        sbt.einsum_qt(equation, torch.ones(4, 4), torch.ones(4, 3), RULE)


def test_the_summary_has_the_share_and_what_stays_in_float(capsys):
    model = layers.mixture()
    sizes = {name: x.numel() for name, x in model.named_parameters()}
    reached = sum(count for name, count in sizes.items() if "proj" in name or "lm_head" in name)
    sbt.quantize_module(model, RULE)
    said = capsys.readouterr().err
    assert f"{reached / sum(sizes.values()):.1%} of the model's {sum(sizes.values()):,}" in said
    assert "'model.embed_tokens'; add a rule with op_names=['embedding']" in said
    assert "'model.layers.0.mlp.gate'; no rule can reach the weights of MixtralTopKRouter" in said
    assert type(model.model.embed_tokens) is nn.Embedding
    sbt.quantize_module(model, [RULE, sb.QtRule(op_names="embedding", weight_qtype="int4")])
    assert "embed_tokens'; add" not in capsys.readouterr().err
    ids = torch.randint(257, (2, 6))
    model(ids, labels=ids).loss.backward()
    assert all(parameter.grad.any() for parameter in model.parameters())


@pytest.mark.parametrize("dtype", ["int4", "trellis3"])
def test_a_table_gives_the_rows_of_the_quantized_weight(dtype):
    table, ids = nn.Embedding(70, 32), torch.tensor([[69, 3], [3, 40]])
    sbt.quantize_module(table, sb.QtRule(weight_qtype=dtype, rotate=False), quiet=True)
    expected = sb.quantize(table.weight, dtype, axis=0).dequantize()[ids]
    assert same_bytes([table(ids), torch.jit.script(table)(ids)], [expected] * 2)


def test_the_parts_of_a_module_keep_their_static_ranges_in_its_state():
    layer, call = layers.make("gru")
    rule = sb.QtRule(**INT8, act_static_scale=True)
    fresh = sbt.quantize_module(copy.deepcopy(layer), rule, quiet=True)
    fresh.load_state_dict(layer.state_dict())
    with pytest.raises(sb.Error, match="'weight_ih_l0' has act_static_scale"):
        call(fresh)
    sbt.calibrate(sbt.quantize_module(layer, rule, quiet=True), [call.arguments])
    fresh.load_state_dict(layer.state_dict())
    assert same_bytes(call(fresh), call(layer))
