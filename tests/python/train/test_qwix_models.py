"""QtRule.from_qwix against Qwix's QtProvider, on whole models."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import qwix
import torch
from flax import linen as nn
from flax import nnx

import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from training import assert_close, distance, normal

# A factor keeps each row's most negative element off a tie, which the two round differently.
METHODS = {"weight_calibration_method": "absmax,0.9", "act_calibration_method": "absmax,0.8"}
INT5 = qwix.QtRule(weight_qtype="int5", act_qtype="int5", **METHODS)
INT8 = qwix.QtRule(
    **dict.fromkeys(("weight_qtype", "act_qtype", "bwd_qtype"), jnp.int8),
    **METHODS,
    bwd_calibration_method="absmax,0.9",
)
NOT_CONV = ("dot_general", "einsum")
RULES = {
    "float backward": [INT5],
    "int8 backward": [INT8],
    "static": [replace(INT5, act_static_scale=True)],
    "tiles and paths": [
        qwix.QuantizationRule(module_path="attention/out", act_qtype=jnp.int4),
        replace(INT8, op_names=NOT_CONV, tile_size=0.5, bwd_weight_grad_tile_size=2),
        qwix.QuantizationRule(module_path="nothing", weight_qtype=jnp.int8),
    ],
}


class Block(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.SelfAttention(2, name="attention")(nn.Conv(8, (3,))(x))
        mixing = self.param("mixing", nn.initializers.normal(1), (8, 6))
        return nn.Dense(3)(jnp.einsum("dh,btd->bth", mixing, x))


X = normal(1, 2, 4, 3)


@pytest.fixture(scope="module")
def parameters():
    return jax.jit(Block().init)(jax.random.key(0), X)


def results(model, variables):
    def loss(own, x):
        output, ranges = model.apply({**variables, **own}, x, mutable=["quant_stats"])
        output, _ = model.apply({**ranges, **own}, 2 * x[::-1] + 1, mutable=["quant_stats"])
        return jnp.sum(output * normal(2, *output.shape)), output

    gradients, output = jax.jit(jax.grad(loss, (0, 1), has_aux=True))(variables, X)
    return [output, *jax.tree.leaves(gradients)]


@pytest.mark.parametrize("name", RULES)
def test_a_linen_model_has_qwixs_outputs_and_gradients(name, parameters):
    theirs = qwix.quantize_model(Block(), qwix.QtProvider(RULES[name]))
    ours = sbj.quantize_module(Block(), list(map(sb.QtRule.from_qwix, RULES[name])), quiet=True)
    expected = results(theirs, parameters)
    largest = max(np.abs(x).max() for x in expected)
    for actual, wanted in zip(results(ours, parameters), expected, strict=True):
        np.testing.assert_allclose(actual, wanted, rtol=0, atol=2e-6 * largest)


class Experts(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.attention = nnx.MultiHeadAttention(2, 3, 8, decode=False, rngs=rngs)
        self.experts = nnx.Param(jnp.asarray(normal(3, 2, 3, 5)))

    def __call__(self, x):
        rows = self.attention(x).reshape(-1, 3)
        return jax.lax.ragged_dot(rows, self.experts[...], jnp.array([3, 5]))


def test_an_nnx_model_with_products_of_its_own_has_qwixs_outputs():
    rules = [replace(INT5, op_names=["dot_general"], act_static_scale=True, act_batch_axes=(0, 1))]
    rules.append(replace(INT5, op_names=["einsum"]))
    rules.append(qwix.QtRule(weight_qtype=jnp.int8, act_qtype=jnp.int8))
    theirs = qwix.quantize_model(Experts(), qwix.QtProvider(rules), X)
    ours = sbj.quantize_module(Experts(), list(map(sb.QtRule.from_qwix, rules)), quiet=True)
    run = nnx.jit(lambda model: (model(X), model(3 * X[::-1]))[1])
    expected = run(theirs)
    # Qwix's ragged dot always takes absmax, and so meets its ties.
    assert distance(run(ours), expected) < 0.01 < distance(run(Experts()), expected) / 10


@pytest.mark.parametrize("name", ["float backward", "static"])
def test_pytorch_takes_the_two_options_and_the_defaults_differ_from_qwix(name):
    (rule,), kernel = RULES[name], normal(2, 3, 5)
    theirs = qwix.quantize_model(nn.Dense(5, use_bias=False), qwix.QtProvider([rule]))
    call = lambda x, w: theirs.apply({"params": {"kernel": w}}, x, mutable=["quant_stats"])[0]  # noqa: E731
    expected = jax.jit(
        lambda *xs: (call(*xs), *jax.grad(lambda *xs: (call(*xs) ** 2).sum(), (0, 1))(*xs))
    )(X, kernel)

    def on_torch(own):
        layer = sbt.quantize_module(torch.nn.Linear(3, 5, bias=False), own, quiet=True)
        layer.weight.data, x = torch.tensor(kernel.T), torch.tensor(X, requires_grad=True)
        output = layer(x)
        of_input, of_weight = torch.autograd.grad(output.square().sum(), (x, layer.weight))
        sbt.quantize_module(torch.nn.Linear(3, 5, bias=False), own, quiet=True).load_state_dict(
            layer.state_dict()
        )
        return [y.detach().numpy() for y in (output, of_input, of_weight.T)]

    ours = sb.QtRule.from_qwix(rule)
    assert_close(on_torch(ours), expected)
    released = replace(ours, use_original_residuals=False, act_batch_axes=None)
    assert distance(on_torch(released)[1], expected[1]) > 0.01


def test_a_rule_is_translated_or_refused_by_name():
    lora = qwix.LoraRule(
        module_path="a/b.*", op_names=["einsum"], weight_qtype="nf4", rank=4, alpha=1
    )
    assert sb.QtRule.from_qwix(lora) == sb.QtRule(
        r"a\.b.*", ["einsum"], "nf4", like_qwix=True, use_original_residuals=True
    )
    options = {"additional_qt_config": {"disable_gradient_clipping": True}}
    ours = sb.QtRule.from_qwix(replace(INT8, bwd_stochastic_rounding="low_bit_uniform", **options))
    assert ours.bwd_stochastic_rounding and not ours.clip_gradients
    with pytest.raises(sb.Error, match="additional_qt_config has 'sparsity_rule'"):
        sb.QtRule.from_qwix(replace(INT5, additional_qt_config={"sparsity_rule": 1}))
    with pytest.raises(sb.Error, match="rule is dict"):
        sb.QtRule.from_qwix({})
