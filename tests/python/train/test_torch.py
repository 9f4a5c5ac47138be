"""Training inside PyTorch's machinery."""

import copy
import pickle
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch import nn
from torch._inductor import config as inductor_config
from torch.utils.checkpoint import checkpoint

import samebits as sb
import samebits.torch as sbt
from samebits.training.product import rule_text
from support import ROOT
from training import (
    ALL_INT8,
    INT8,
    MATMUL,
    RULE,
    STATEFUL,
    assert_close,
    assert_same_bytes,
    assert_same_state,
    small_model,
    step,
)


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.mark.parametrize(
    ("shapes", "sizes", "geometry", "options"),
    [
        (((6, 9), (2, 4, 9)), None, (1, 1), {"tile_size": 4}),
        (((6, 9), (3, 4, 9)), [2, 0, 3], (1, 1), {"act_calibration_method": "rms,1"}),
        (((2, 7, 4), (6, 3, 2)), None, (2, 2, 1, 1, 1, 0), {}),
    ],
)
def test_opcheck(shapes, sizes, geometry, options):
    lhs, rhs = (torch.randn(shape, requires_grad=True) for shape in shapes)
    text = rule_text(replace(RULE, **options))
    arguments = (lhs, rhs, sizes and torch.tensor(sizes), None, None, text, geometry)
    assert set(torch.library.opcheck(torch.ops.samebits.product_qt, arguments).values()) == {
        "SUCCESS"
    }


def test_opcheck_of_the_state():
    ops, text = torch.ops.samebits, rule_text(STATEFUL)
    for op, arguments in (
        (ops.advance_range, (torch.randn(3), torch.zeros(2), torch.tensor(0), text, True, True)),
        (ops.advance_key, (torch.tensor(0), [1, 2, 3], True)),
    ):
        assert set(torch.library.opcheck(op, arguments).values()) == {"SUCCESS"}


def test_a_compiled_model_is_one_graph_with_the_same_bytes_and_state():
    eager, model = small_model(STATEFUL), small_model(STATEFUL)
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager", dynamic=True)
    for batch in (3, 6):
        x = torch.randn(batch, 2, 5, 5)
        assert_same_bytes(step(model, x, compiled), step(eager, x))
    assert_same_state(model, eager)


# Probing the CPU's vector types and precompiling their header would take most of the time.
@inductor_config.patch({"cpp.vec_isa_ok": False, "cpp_cache_precompile_headers": False})
def test_the_functions_compile_with_inductor():
    def function(x, w, sizes):
        rule = STATEFUL
        y = sbt.ragged_dot_qt(x, w, sizes, rule, key=3, act_range=(-2, 2))
        return sbt.dot_general_qt(y, w[0], MATMUL, RULE)

    def results(call):
        torch.manual_seed(0)
        x, w = torch.randn(9, 8, requires_grad=True), torch.randn(2, 8, 8, requires_grad=True)
        y = call(x, w, torch.tensor([4, 5]))
        return [t.detach().numpy() for t in (y, *torch.autograd.grad(y, (x, w), y))]

    assert_same_bytes(results(torch.compile(function, fullgraph=True)), results(function))


def test_autocast_rounds_the_output_and_quantizes_the_float32_weights():
    layer = sbt.quantize_module(nn.Linear(16, 8), RULE, quiet=True)
    x = torch.randn(4, 16).bfloat16().requires_grad_()
    with torch.autocast("cpu", torch.bfloat16):
        output = layer(x)
    assert torch.equal(output, layer(x.float()).bfloat16())
    output.sum().backward()
    assert (x.grad.dtype, layer.weight.grad.dtype) == (torch.bfloat16, torch.float32)


@pytest.mark.parametrize(("method", "share"), [("absmax", 0.26), ("absmax,0.9", 0.29)])
def test_saved_activations_take_a_byte_each_and_a_mask_one_bit(method, share):
    rule = replace(RULE, act_calibration_method=method)
    layer = sbt.quantize_module(nn.Linear(256, 8), rule, quiet=True)
    x, saved = torch.randn(64, 256, requires_grad=True), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    kept = sum(t.untyped_storage().nbytes() for t in saved if len(t) == len(x))
    assert share - 0.01 < kept / x.nbytes < share


@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Linear(8, 3, bias=False), (2, 5, 8)),
        (lambda: nn.Linear(8, 3), (8,)),
        (lambda: nn.Conv1d(4, 6, 4, padding="same", dilation=3, groups=2), (4, 11)),
        (lambda: nn.Conv2d(3, 4, (3, 2), (2, 1), (1, 2)), (2, 3, 7, 6)),
        (lambda: nn.Conv2d(3, 4, 3, padding=(1, 2), padding_mode="reflect"), (2, 3, 7, 6)),
        (lambda: nn.utils.parametrizations.weight_norm(nn.Conv1d(2, 3, 3)), (2, 2, 9)),
    ],
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_a_quantized_layer_computes_nearly_what_the_float_one_does(layer, shape):
    module, x = layer(), torch.randn(shape)
    expected = step(module, x)
    actual = step(sbt.quantize_module(module, RULE, quiet=True), x)
    assert_close(actual, expected, 0.05)
    assert not np.array_equal(actual[0], expected[0])
    assert module(x).is_contiguous()


def test_gpt2_keeps_its_names_its_tied_weights_and_its_checkpoints(capsys, tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, n_positions=16)
    model, ids = GPT2LMHeadModel(config).eval(), torch.randint(50, (2, 9))
    parameters, keys, before = dict(model.named_parameters()), list(model.state_dict()), model(ids)
    rules = [sb.Rule(".*c_attn"), replace(RULE, module_path=r".*\.mlp\..*|lm_head")]
    assert sbt.quantize_module(model, rules) is model
    said = [line for line in capsys.readouterr().err.splitlines() if line.startswith("samebits")]
    assert said[0].endswith("matched 1 layer: 'transformer.h.0.attn.c_attn'")
    assert "matched 3 layers: 'transformer.h.0.mlp.c_fc', " in said[1]
    assert said[2] == "samebits: no rule matched 1 layer: 'transformer.h.0.attn.c_proj'"
    assert all(parameters[name] is p for name, p in model.named_parameters())
    assert list(model.state_dict()) == keys
    assert model.lm_head.weight is model.transformer.wte.weight
    after = model(ids, labels=ids)
    assert 0 < (after.logits - before.logits).abs().max() < 0.02 * before.logits.abs().max()
    after.loss.backward()
    assert all(p.grad.any() for p in model.parameters())
    model.save_pretrained(tmp_path)
    assert torch.equal(GPT2LMHeadModel.from_pretrained(tmp_path)(ids).logits, before.logits)


@pytest.mark.parametrize(
    ("rules", "message"),
    [
        ([RULE, replace(RULE, module_path="3")], r"rules\[1\].*an earlier rule"),
        ([replace(RULE, module_path="conv")], r"rules\[0\].*matches nothing.*'0', '3'"),
        ([replace(RULE, op_names=["embedding"])], "matches nothing"),
        ([], "rules is empty"),
        ([ALL_INT8], r"rules\[0\] is dict"),
    ],
)
def test_a_rule_that_matches_nothing_is_an_error_and_changes_nothing(rules, message):
    model = small_model()
    with pytest.raises(sb.Error, match=message):
        sbt.quantize_module(model, rules)
    assert type(model[3]) is nn.Linear


def test_pytorchs_fused_transformer_does_not_skip_the_quantized_layers(capsys):
    layer = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True)
    model = sbt.quantize_module(nn.TransformerEncoder(layer, 1), sb.QtRule(weight_qtype="int2"))
    assert "out_proj" not in capsys.readouterr().err
    x, mask = torch.randn(2, 5, 16), torch.zeros(2, 5, dtype=torch.bool)
    trained = model(x, src_key_padding_mask=mask)
    with torch.no_grad():
        torch.testing.assert_close(model.eval()(x, src_key_padding_mask=mask), trained)


def test_a_static_range_is_a_mean_and_then_a_moving_average_of_finite_batches():
    rule = sb.QtRule(**INT8, act_static_scale=True, act_calibration_method="minmax")
    layer = sbt.quantize_module(nn.Linear(2, 1), rule, quiet=True)
    layer(torch.tensor([[-1.0, 2]]))
    layer(torch.tensor([[-3.0, 8]]))
    assert layer(torch.tensor([[np.inf, 0], [1, 1]])).isnan().tolist() == [[True], [False]]
    layer(torch.zeros(0, 2))
    layer.eval()(torch.tensor([[-50.0, 50]]))
    assert (layer.act_range.tolist(), layer.act_batches) == ([-2, 5], 2)
    layer.act_batches += 500
    layer.train()(torch.tensor([[-2.0, 105]]))
    assert layer.bfloat16().act_range.tolist() == [-2, 6]
    assert layer.act_range.dtype == torch.float32


def test_training_resumes_from_a_checkpoint_with_the_same_bytes():
    model, x = small_model(STATEFUL), torch.randn(3, 2, 5, 5)
    first = step(model, x)
    resumed = small_model(STATEFUL)
    resumed.load_state_dict(model.state_dict())
    others = (resumed, copy.deepcopy(model), pickle.loads(pickle.dumps(model)))
    second = step(model, x)
    assert not np.array_equal(first[1], second[1])
    assert not np.array_equal(first[1], step(small_model(STATEFUL, seed=1), x)[1])
    for other in others:
        assert_same_bytes(step(other, x), second)
    model.load_state_dict(small_model().state_dict())
    assert_same_bytes(step(model, x), first)


def test_a_released_pickle_and_state_dict_give_the_bytes_that_they_gave():
    pickled, state, x, expected = pickle.loads((ROOT / "tests/data/modules-v1.pickle").read_bytes())
    fresh = small_model(STATEFUL)
    fresh.load_state_dict(state)
    for model in (pickled, fresh):
        y = model(x)
        gradients = torch.autograd.grad(y, (model[0].weight, model[3].weight), y)
        torch.testing.assert_close([y, *gradients, model.eval()(x)], expected, rtol=0, atol=0)


def test_recomputing_activations_does_not_advance_the_state():
    plain, model = small_model(STATEFUL), small_model(STATEFUL)
    for _ in range(2):
        x = torch.randn(3, 2, 5, 5)
        recomputed = step(model, x, lambda x: checkpoint(model, x, use_reentrant=False))
        assert_same_bytes(recomputed, step(plain, x))


def test_later_rules_replace_earlier_ones():
    model, x = small_model(STATEFUL), torch.randn(3, 2, 5, 5)
    sbt.quantize_module(model, sb.Rule(), quiet=True)
    assert list(model.state_dict()) == list(small_model().state_dict())
    assert_same_bytes(step(model, x), step(small_model(), x))


def test_a_layer_follows_a_rule_that_is_assigned_to_it():
    layer, x = sbt.quantize_module(nn.Linear(8, 4), STATEFUL, quiet=True), torch.randn(3, 8)
    narrow = sb.QtRule(weight_qtype="int4")
    expected = sbt.quantize_module(copy.deepcopy(layer), narrow, quiet=True)(x)
    layer.rule = narrow
    assert torch.equal(layer(x), expected)
