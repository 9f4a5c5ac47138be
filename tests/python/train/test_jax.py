"""Training inside JAX's transformations, and Flax NNX."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import nnx

import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from training import ALL_INT8, CASES, MATMUL, assert_close, assert_same_bytes, normal

RULE = sb.QtRule(**ALL_INT8, act_calibration_method="absmax,0.9")
STATEFUL = replace(RULE, act_static_scale=True, bwd_stochastic_rounding=True)


@pytest.mark.parametrize("name", ["dot", "conv", "ragged"])
def test_jit_of_vmap_of_grad_gives_each_examples_bytes(name):
    case, rule = CASES[name], replace(RULE, bwd_stochastic_rounding=True)

    def results(lhs, key):
        operator = getattr(sbj, case.operator)
        total = lambda *xs: (operator(*xs, *case.before, rule, key=key) ** 2).sum()  # noqa: E731
        return jax.grad(total, (0, 1))(lhs, case.rhs)

    examples, keys = np.stack([case.lhs, -2 * case.lhs]), jax.random.split(jax.random.key(0))
    mapped = jax.jit(jax.vmap(results))(examples, keys)
    for index in (0, 1):
        expected = [np.asarray(x) for x in results(examples[index], keys[index])]
        assert_same_bytes([np.asarray(x[index]) for x in mapped], expected)


def test_grad_of_vmap_scan_and_remat_with_large_bfloat16_operands():
    x, w = jnp.bfloat16(normal(1, 2, 300, 256)), jnp.bfloat16(normal(2, 256, 256) / 16)

    def loss(product, w):
        layer = jax.checkpoint(lambda h, _: (jax.vmap(lambda rows: product(rows, w))(h), None))
        return jnp.float32(jax.lax.scan(layer, x, length=2)[0]).var()

    gradient = jax.jit(jax.grad(loss, 1), static_argnums=0)
    ours = gradient(lambda *xs: sbj.dot_general_qt(*xs, MATMUL, sb.QtRule(**ALL_INT8)), w)
    assert ours.dtype == jnp.bfloat16
    assert_close([np.float32(ours)], [np.float32(gradient(jnp.matmul, w))], 0.05)


class Network(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.conv = nnx.Conv(2, 8, (3,), strides=2, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(2, 8, decode=False, rngs=rngs)
        self.heads = nnx.List([nnx.Linear(8, 3, rngs=rngs)])

    def __call__(self, x):
        return self.heads[0](self.attention(self.conv(x)))


@nnx.jit
def gradients(model, x):
    return nnx.grad(lambda model: (model(x) ** 2).sum())(model)


def test_quantize_module_keeps_the_state_and_says_what_matched(capsys):
    model, x = Network(), normal(1, 4, 10, 2)
    paths, before = jax.tree.structure(nnx.state(model)), np.asarray(model(x))
    rules = [sb.Rule("attention.out"), sb.QtRule(**ALL_INT8)]
    assert sbj.quantize_module(model, rules) is model
    said = capsys.readouterr().err
    assert "matched 1 layer: 'attention.out'" in said
    assert "matched 5 layers" in said and "'heads.0'" in said
    assert jax.tree.structure(nnx.state(model)) == paths
    assert_close([np.asarray(model(x))], [before], 0.05)
    assert not np.array_equal(model(x), before)
    with pytest.raises(sb.Error, match="matches nothing"):
        sbj.quantize_module(model, replace(RULE, module_path="head"))
    np.testing.assert_array_equal(sbj.quantize_module(model, sb.Rule())(x), before)


def test_a_module_has_pytorchs_bytes_ranges_and_noise():
    ours = sbj.quantize_module(nnx.Linear(8, 5, rngs=nnx.Rngs(0)), STATEFUL, seed=3, quiet=True)
    theirs = sbt.quantize_module(torch.nn.Linear(8, 5), STATEFUL, seed=3, quiet=True)
    weights = {"weight": torch.tensor(np.asarray(ours.kernel[...]).T), "bias": torch.zeros(5)}
    theirs.load_state_dict(weights)
    for seed in range(3):
        x = normal(seed, 6, 8)
        (expected,) = torch.autograd.grad(theirs(torch.tensor(x)).square().sum(), theirs.weight)
        np.testing.assert_array_equal(gradients(ours, x)["kernel"][...], expected.T)
    for evaluated in (nnx.view(ours, use_running_average=True), ours.eval() or ours):
        evaluated(9 * x)
        np.testing.assert_array_equal(ours.dot_general.act_range[...], theirs.act_range)
        assert ours.dot_general.rounding_step[...] == 3
