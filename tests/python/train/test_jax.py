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
from training import (
    ALL_INT8,
    CASES,
    MATMUL,
    as_on_a_device,
    assert_close,
    assert_same_bytes,
    normal,
)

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


def linear(key):
    return nnx.Linear(8, 8, rngs=nnx.Rngs(key))


def test_a_scan_gives_each_stacked_layer_its_own_range_and_noise():
    keys, x = jax.random.split(jax.random.key(0)), normal(1, 6, 8)
    stack = sbj.quantize_module(nnx.vmap(linear)(keys), STATEFUL, quiet=True)
    first, second = (sbj.quantize_module(linear(key), STATEFUL, quiet=True) for key in keys)
    scan = nnx.scan(nnx.remat(lambda x, layer: layer(x)), out_axes=nnx.Carry)
    ours = nnx.jit(nnx.grad(lambda stack: (scan(x, stack) ** 2).sum()))(stack)["kernel"][...]
    theirs = gradients(second, first(x))["kernel"][...]
    assert_close([np.asarray(ours[1])], [np.asarray(theirs)], 0.05)
    assert not np.array_equal(ours[1], theirs)  # a layer by itself has the first one's noise
    state = stack.dot_general
    ranges = [layer.dot_general.act_range[...] for layer in (first, second)]
    np.testing.assert_array_equal(state.act_range[...], ranges)
    assert state.act_batches[...].tolist() == [1, 1]
    assert state.rounding_step[...].tolist() == [1, 2**29 + 1]
    for model in (stack, first, second):
        model.eval()
    np.testing.assert_array_equal(scan(x, stack), second(first(x)))


def test_a_stack_takes_the_state_of_an_earlier_release_in_which_layers_shared_it():
    keys, x = jax.random.split(jax.random.key(0)), normal(1, 6, 8)
    stack = sbj.quantize_module(nnx.vmap(linear)(keys), STATEFUL, quiet=True)
    graph, weights, _ = nnx.split(stack, nnx.Param, ...)
    shared = {"act_range": jnp.float32([-3, 3]), "act_batches": 5, "rounding_step": 5}
    stored = nnx.to_pure_dict(weights) | {"dot_general": jax.tree.map(jnp.asarray, shared)}
    stack = nnx.merge(graph, stored)
    axes = (nnx.Carry, nnx.StateAxes({nnx.Param: 0, ...: nnx.Carry}))
    nnx.scan(lambda x, layer: layer(x), in_axes=axes, out_axes=nnx.Carry)(x, stack)
    assert stack.dot_general.act_batches[...] == stack.dot_general.rounding_step[...] == 7


def test_under_vmap_samples_share_a_range_and_stacked_layers_do_not():
    keys, x = jax.random.split(jax.random.key(0)), normal(1, 2, 6, 8)
    mapped, plain = (sbj.quantize_module(linear(keys[1]), STATEFUL, quiet=True) for _ in range(2))
    call = lambda layer, x: layer(x)  # noqa: E731
    np.testing.assert_array_equal(nnx.vmap(call, in_axes=(None, 0))(mapped, x), plain(x))
    np.testing.assert_array_equal(
        mapped.dot_general.act_range[...], plain.dot_general.act_range[...]
    )
    stack = sbj.quantize_module(nnx.vmap(linear)(keys), STATEFUL, quiet=True)
    alone = sbj.quantize_module(linear(keys[1]), STATEFUL, quiet=True)
    np.testing.assert_array_equal(nnx.vmap(call)(stack, x)[1], alone(x[1]))


def test_a_range_that_was_never_calibrated_is_an_error_in_eval_mode():
    model, x = sbj.quantize_module(nnx.Sequential(linear(0)), STATEFUL, quiet=True), normal(1, 6, 8)
    model.eval()
    message = "layer 'layers.0' .* never calibrated"
    with pytest.raises(sb.Error, match=message):
        model(x)
    # JAX wraps a callback's error in its own, and a device cannot raise any.
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        np.asarray(nnx.jit(lambda model: model(x))(model))
    with as_on_a_device("jax"):
        assert np.isnan(nnx.jit(lambda model: model(x))(model)).all()
