"""NNX and Linen models: every product, conversion, adapters and export."""

import copy
import pickle
import subprocess
import sys
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from flax import linen as nn
from flax import nnx, serialization

import samebits as sb
import samebits.jax as sbj
import samebits.torch as sbt
from support import ROOT, peer_run
from training import INT8, MATMUL, RULE, distance, normal, same_bytes

OPS = ("linear", "conv", "einsum", "embedding")
DYNAMIC = sb.QtRule(op_names=OPS, **INT8)
INT4 = replace(DYNAMIC, weight_qtype="int4")
IDS = np.arange(12, dtype=np.int32).reshape(2, 6) * 3 % 11


def steps(m, ids):
    x = m.spread(m.conv(m.table(ids)))
    return m.table.attend(m.joined(m.einsum(x)))


class NnxNetwork(nnx.Module):
    def __init__(self, seed=0):
        rngs = nnx.Rngs(seed)
        self.table = nnx.Embed(11, 8, rngs=rngs)
        self.conv = nnx.Conv(8, 6, (3,), rngs=rngs)
        self.spread = nnx.ConvTranspose(6, 8, (3,), 2, transpose_kernel=True, rngs=rngs)
        self.einsum = nnx.Einsum("btd,hdk->bthk", (2, 8, 4), rngs=rngs)
        self.joined = nnx.LinearGeneral((2, 4), 8, axis=(-2, -1), rngs=rngs)

    __call__ = steps


class LinenNetwork(nn.Module):
    def setup(self):
        self.table = nn.Embed(11, 8)
        self.conv = nn.Conv(6, (3,))
        self.spread = nn.ConvTranspose(8, (3,), (2,), transpose_kernel=True)
        self.einsum = nn.Einsum((2, 8, 4), "btd,hdk->bthk", use_bias=False)
        self.joined = nn.DenseGeneral(8, axis=(-2, -1))

    def __call__(self, ids):
        return steps(self, ids)


@pytest.fixture(scope="module")
def network():
    return NnxNetwork()


def variables_of(model):
    return {"params": nnx.to_pure_dict(nnx.state(model, nnx.Param))}


@nnx.jit
def run(model, x):
    return model(x)


def loss_and_gradients(call, parameters):
    def loss(own):
        output = call(own)
        # Around a target of 0, a bias's gradient would be a sum that mostly cancels.
        return jnp.sum((output - 1) ** 2), output

    return jax.jit(jax.grad(loss, has_aux=True))(parameters)


def test_every_layer_trains_alike_in_nnx_and_linen(network, capsys):
    rule, variables = replace(RULE, op_names=OPS), variables_of(network)
    originals = jnp.einsum, jax.lax.conv_transpose
    graph, parameters = nnx.split(
        pickle.loads(pickle.dumps(sbj.quantize_module(nnx.clone(network), rule, quiet=True)))
    )
    ours = loss_and_gradients(lambda own: nnx.merge(graph, own)(IDS), parameters)
    wrapped = sbj.quantize_module(LinenNetwork(), rule)
    linen = loss_and_gradients(lambda own: wrapped.apply(own, IDS), variables)
    assert (
        "matched 5 layers" in (said := capsys.readouterr().err)
        and "95.8% of the model's 526" in said
    )
    assert same_bytes(jax.tree.leaves(ours), jax.tree.leaves(linen))
    exact = loss_and_gradients(lambda own: LinenNetwork().apply(own, IDS), variables)
    for actual, expected in zip(jax.tree.leaves(linen), jax.tree.leaves(exact), strict=True):
        assert 1e-4 < distance(actual, expected) < 0.03
    assert (jnp.einsum, jax.lax.conv_transpose) == originals


def test_a_weight_outside_its_range_gets_no_gradient(network):
    rule = replace(DYNAMIC, weight_calibration_method="fixed,0.25")
    wrapped, variables = (
        sbj.quantize_module(LinenNetwork(), rule, quiet=True),
        variables_of(network),
    )
    gradients, _ = loss_and_gradients(lambda own: wrapped.apply(own, IDS), variables)
    for weight, gradient in zip(
        jax.tree.leaves(variables), jax.tree.leaves(gradients), strict=True
    ):
        if weight.ndim > 1:
            assert np.array_equal(gradient == 0, abs(weight) > 0.25)


def test_a_trained_model_keeps_its_bytes_converted_reloaded_and_exported(network, tmp_path):
    rule = replace(INT4, tile_size=2, act_static_scale=True)
    trained = sbj.calibrate(sbj.quantize_module(nnx.clone(network), rule, quiet=True), [IDS])
    trained.eval()
    expected, converted = run(trained, IDS), sbj.convert(nnx.clone(trained), quiet=True)
    assert all(x.ndim == 1 for x in jax.tree.leaves(nnx.state(converted, nnx.Param)))
    loaded = sbj.convert(NnxNetwork(1), state_dict=pickle.loads(pickle.dumps(nnx.state(converted))))
    assert same_bytes([run(converted, IDS), run(copy.deepcopy(loaded), IDS)], [expected] * 2)

    wrapped = sbj.quantize_module(LinenNetwork(), rule, quiet=True)
    with pytest.raises(sb.Error, match="'conv' has act_static_scale"):
        wrapped.apply(variables_of(network), IDS)
    wrapped, variables = sbj.calibrate(wrapped, [IDS], variables=variables_of(network))
    _, packed = sbj.convert(wrapped, variables=variables, quiet=True)
    stored = serialization.msgpack_restore(serialization.msgpack_serialize(packed))
    model, packed = sbj.convert(LinenNetwork(), state_dict=stored)
    assert same_bytes(jax.jit(model.apply)(packed, IDS), expected)

    longer = np.tile(IDS, (2, 2))[:3]
    for own, options in ((trained, {}), (model, {"variables": packed})):
        sbj.export(own, IDS, path := tmp_path / "model.onnx", **options)
        onnx.checker.check_model(path, full_check=True)
        assert same_bytes(sb.Session(path).run(None, {"ids": longer}), [run(converted, longer)])
        assert (
            distance(peer_run(path, {"ids": longer}, exact=True)[0], run(converted, longer)) < 0.02
        )


def test_calibration_gives_the_codes_that_it_gives_in_pytorch():
    x = normal(1, 200, 8) @ normal(2, 8, 32) + normal(3, 200, 32) / 9
    ours, theirs = nnx.Linear(32, 16, rngs=nnx.Rngs(0)), torch.nn.Linear(32, 16)
    theirs.load_state_dict(
        {"weight": torch.tensor(np.asarray(ours.kernel[...]).T), "bias": torch.zeros(16)}
    )
    loader = torch.utils.data.DataLoader(torch.from_numpy(x), batch_size=100)
    exact, plain = ours(x), sbj.convert(nnx.clone(ours), INT4, quiet=True)
    for framework, model in ((sbj, ours), (sbt, theirs)):
        framework.convert(framework.calibrate(model, loader), INT4, quiet=True)
    assert same_bytes(ours.dot_general.packed[0], theirs.packed)
    assert distance(ours(x), exact) < distance(plain(x), exact) / 2


class Stack(nnx.Module):
    def __init__(self):
        keys = jax.random.split(jax.random.key(0), 3)
        self.blocks = nnx.vmap(lambda key: nnx.Linear(32, 32, rngs=nnx.Rngs(key)))(keys)

    def __call__(self, x):
        return nnx.scan(lambda x, block: jnp.tanh(block(x)), out_axes=nnx.Carry)(x, self.blocks)


def test_scanned_layers_are_each_calibrated_and_are_unrolled_in_the_file(tmp_path):
    x = normal(1, 200, 4) @ normal(2, 4, 32) / 4
    exact, plain = run(Stack(), x), sbj.convert(Stack(), INT4, quiet=True)
    model = sbj.convert(sbj.calibrate(Stack(), x), INT4, quiet=True)
    assert distance(run(model, x), exact) < distance(run(plain, x), exact) / 2
    sbj.export(model, x, tmp_path / "model.onnx")
    assert (
        distance(sb.Session(tmp_path / "model.onnx").run(None, {"x": x})[0], run(model, x)) < 2e-3
    )


def test_adapters_train_on_a_converted_base_and_merge_or_export(network, tmp_path):
    rule, path = sb.Rule(op_names=OPS, weight_qtype="nf4"), tmp_path / "model.onnx"
    rules = [sb.Rule(op_names="conv", weight_qtype="int8"), rule]
    base = sbj.convert(nnx.clone(network), rules, quiet=True)
    model = sbj.add_lora(nnx.clone(base), "einsum|joined", rank=2)
    graph, adapters, rest = nnx.split(model, nnx.LoRAParam, ...)
    gradients, output = loss_and_gradients(lambda own: nnx.merge(graph, own, rest)(IDS), adapters)
    assert same_bytes(output, run(base, IDS))
    nnx.update(model, jax.tree.map(lambda x, own: x - own / 500, adapters, gradients))
    expected = run(model, IDS)
    assert jnp.sum(expected**2) < jnp.sum(output**2) * 0.9

    linen, variables = sbj.calibrate(LinenNetwork(), IDS, variables=variables_of(network))
    linen.calibration = None
    linen, variables = sbj.convert(linen, rules, variables=variables, quiet=True)
    linen, variables = sbj.add_lora(linen, "einsum|joined", rank=2, variables=variables)
    trained = jax.tree.leaves(nnx.state(model, nnx.LoRAParam))
    variables["lora"] = jax.tree.unflatten(jax.tree.structure(variables["lora"]), trained)
    sbj.export(model, IDS, path)
    merged, variables = sbj.merge_lora(linen, variables=variables)
    assert "lora" not in variables and variables["params"]["einsum"]["kernel"].shape == (2, 8, 4)
    results = jax.jit(merged.apply)(variables, IDS), run(sbj.merge_lora(model), IDS)
    for actual in (*results, sb.Session(path).run(None, {"ids": IDS})[0]):
        assert distance(actual, expected) < 1e-5


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids, pixels):
        x = (
            nn.Embed(11, 16)(ids)
            + self.param("places", nn.initializers.normal(1), (32, 16))[: ids.shape[1]]
        )
        x += nn.SelfAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(ids))
        x = nn.Dense(4)(nn.gelu(x, approximate=False))
        y = nn.BatchNorm(use_running_average=True)(
            nn.Conv(4, (3, 3), 2, feature_group_count=2)(pixels)
        )
        y = nn.avg_pool(nn.max_pool(nn.silu(y), (2, 2), padding="SAME"), (2, 2), (2, 2))
        best = jnp.take_along_axis(x, x.argmax(-1, keepdims=True), -1)
        odd = jnp.concatenate([jnp.cumsum(x, 1)[:, ::-1], jax.lax.top_k(x, 2)[0], best], -1)
        return {
            "logits": nn.log_softmax(x + y.mean((1, 2))[:, None]),
            "odd": jnp.pad(odd, ((0, 0), (1, 0), (0, 0))),
        }


def test_the_float_operators_around_the_layers_export_with_free_sizes(tmp_path):
    pixels, path = normal(1, 3, 8, 8, 2), tmp_path / "model.onnx"
    model = sbj.quantize_module(Transformer(), sb.Rule(weight_qtype="int8"), quiet=True)
    variables = jax.jit(Transformer().init)(jax.random.key(0), IDS, pixels[:2])
    sbj.export(model, (IDS, pixels[:2]), path, variables=variables)
    feeds = {"ids": np.tile(IDS, (2, 2))[:3], "pixels": pixels}
    expected = jax.jit(model.apply)(variables, **feeds)
    # By default, ONNX Runtime's optimizer rounds the inputs of a layer with int8 weights.
    options = onnxruntime.SessionOptions()
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "1")
    for session in (sb.Session(path), onnxruntime.InferenceSession(path, options)):
        outputs = session.run(["logits", "odd"], feeds)
        assert max(map(distance, outputs, expected.values())) < 1e-5


def exported_step():
    weight, layer = normal(2, 16, 4), nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    layer.kernel[...] = normal(3, 4, 3)
    sbj.convert(layer, INT4, quiet=True)
    step = jax.jit(
        jax.value_and_grad(lambda x: layer(sbj.dot_general_qt(x, weight, MATMUL, RULE)).sum())
    )
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 16"), jnp.float32)
    return step, jax.export.export(step)(shape)


def test_a_program_from_jax_export_runs_in_another_process_and_so_does_its_first_version(tmp_path):
    (step, exported), x = exported_step(), normal(1, 5, 16)
    stored = jax.export.deserialize(
        bytearray((ROOT / "tests/data/jax-program-v1.bin").read_bytes())
    )
    assert same_bytes(stored.call(x)[1], step(x)[1])
    assert "callback" not in exported.mlir_module()
    (tmp_path / "step").write_bytes(pickle.dumps((exported.serialize(), x)))
    code = (
        "import pickle, sys, jax, samebits.jax; data, x = pickle.load(open(sys.argv[1], 'rb'));"
        "sys.stdout.buffer.write(jax.export.deserialize(data).call(x)[1].tobytes())"
    )
    done = subprocess.run(
        [sys.executable, "-c", code, tmp_path / "step"], capture_output=True, check=True
    )
    assert done.stdout == step(x)[1].tobytes()


def test_bad_input_is_refused_and_changes_nothing(network, tmp_path):
    model, linear = nnx.clone(network), lambda: nnx.Linear(4, 3, rngs=nnx.Rngs(0))
    narrow, wide = (sbj.convert(linear(), rule, quiet=True) for rule in (INT4, DYNAMIC))
    sorting = nnx.Sequential(sbj.quantize_module(linear(), DYNAMIC, quiet=True), jnp.sort)
    for call, message in (
        (lambda: sbj.convert(model), "nothing to convert"),
        (lambda: sbj.calibrate(model, []), "calibration data is empty"),
        (
            lambda: sbj.convert(model, sb.Rule(weight_qtype="trellis2")),
            "'einsum': .* multiple of 32",
        ),
        (lambda: sbj.convert(model, state_dict=nnx.state(narrow)), "lacks 'conv.bias'"),
        (
            lambda: sbj.convert(LinenNetwork(), INT4, variables=variables_of(model)),
            "only when it runs",
        ),
        (lambda: sbj.calibrate(LinenNetwork(), IDS), "variables is NoneType"),
        (lambda: narrow.kernel, "converted to codes, which have no gradient"),
        (lambda: sbj.export(model, IDS, tmp_path / "a.onnx"), "no quantized layer"),
        (lambda: sbj.export(sorting, jnp.ones((2, 4)), tmp_path / "a.onnx"), "uses JAX's sort"),
    ):
        with pytest.raises(sb.Error, match=message):
            call()
    assert jax.tree.structure(model) == jax.tree.structure(network) and not list(tmp_path.iterdir())
    nnx.update(wide, nnx.state(narrow))
    with pytest.raises(jax.errors.JaxRuntimeError, match=r"converted with the rule .*int8.*int4"):
        jax.block_until_ready(wide(jnp.ones(4)))
