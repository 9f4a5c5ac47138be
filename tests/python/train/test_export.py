from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import samebits as sb
import samebits.torch as sbt
from support import peer_run
from training import INT8, assert_close, assert_same_bytes

DYNAMIC = sb.QtRule(**INT8)
STATIC = replace(DYNAMIC, act_static_scale=True)
RULES = [
    DYNAMIC,
    replace(DYNAMIC, act_calibration_method="minmax"),
    replace(DYNAMIC, weight_qtype="int4", weight_calibration_method="absmax,0.8"),
    replace(DYNAMIC, act_calibration_method="fixed,-0.5,2"),
    STATIC,
    replace(STATIC, act_calibration_method="minmax,0.8", weight_calibration_method="minmax"),
    replace(STATIC, act_qtype="uint4", weight_qtype="int3", act_calibration_method="percentile,95"),
    replace(STATIC, disable_channelwise_axes=True),
    sb.QtRule(weight_qtype="int8"),
    sb.QtRule(weight_qtype="int4", tile_size=4, weight_calibration_method="minmax"),
]


class Branches(nn.Module):
    """Each rule on each kind of layer, so that one export serves them all."""

    def __init__(self):
        super().__init__()
        kinds = (
            lambda: nn.Linear(9, 19),
            lambda: nn.Conv2d(16, 6, (3, 2), (2, 1), (1, 0), (1, 2), groups=2),
            lambda: nn.Conv2d(16, 16, 3, padding=1, groups=16, bias=False),
            lambda: nn.Conv1d(16, 5, 3, padding="same"),
        )
        self.by_rule = nn.ModuleList(nn.ModuleList(kind() for kind in kinds) for _ in RULES)

    def forward(self, x):
        return [
            layer(x.flatten(2) if isinstance(layer, nn.Conv1d) else x)
            for layers in self.by_rule
            for layer in layers
        ]


@pytest.fixture(scope="module")
def branches(tmp_path_factory):
    torch.manual_seed(0)
    rules = [replace(rule, module_path=rf"by_rule\.{i}\..*") for i, rule in enumerate(RULES)]
    model = sbt.quantize_module(Branches(), rules, quiet=True)
    model.by_rule[0][0].weight.data[3] = 0
    model(torch.randn(4, 16, 7, 9))
    path = tmp_path_factory.mktemp("export") / "model.onnx"
    sbt.export(model, torch.randn(2, 16, 7, 9), path)
    assert model.training
    x = torch.randn(3, 16, 7, 9) * 1.5
    return path, {"x": x.numpy()}, [y.detach().numpy() for y in model.eval()(x)]


def test_each_exported_layer_gives_the_bytes_of_the_forward_pass(branches):
    path, feeds, expected = branches
    actual = sb.Session(path).run(None, feeds)
    differing = [i for i, y in enumerate(actual) if y.tobytes() != expected[i].tobytes()]
    assert [(RULES[i // 4], i % 4) for i in differing] == []
    assert_same_bytes(actual, expected)


def test_the_file_is_standard_onnx_with_no_float_weights_and_no_paths(branches):
    path, feeds, expected = branches
    onnx.checker.check_model(path, full_check=True)
    assert all(
        tensor.data_type == tensor.INT8 or tensor.name.endswith("weight.scale")
        for tensor in onnx.load(path).graph.initializer
        if len(tensor.dims) > 1
    )
    assert b".py" not in path.read_bytes()
    actual = peer_run(path, feeds, exact=True)
    for ours, theirs in zip(expected, actual, strict=True):
        assert_close([theirs], [ours], 0.02)


def test_a_layer_that_is_called_twice_is_stored_once(tmp_path):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    model = sbt.quantize_module(nn.Sequential(layer, layer), STATIC, quiet=True)
    model(x)
    sbt.export(model, x, path := tmp_path / "model.onnx")
    assert sum(len(tensor.dims) == 2 for tensor in onnx.load(path).graph.initializer) == 1
    expected = [model.eval()(x).detach().numpy()]
    assert_same_bytes(sb.Session(path).run(None, {"input": x}), expected)


def test_gpt2_exports_with_free_batch_and_tokens(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model = sbt.quantize_module(GPT2LMHeadModel(config).eval(), DYNAMIC, quiet=True)
    sbt.export(model, {"input_ids": torch.randint(50, (2, 6))}, tmp_path / "gpt2.onnx")
    ids = torch.randint(50, (3, 9))
    actual = sb.Session(tmp_path / "gpt2.onnx").run(None, {"input_ids": ids})
    assert_close(actual, [model(ids).logits.detach().numpy()], 0.01)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (replace(DYNAMIC, weight_qtype="e4m3"), "weight_qtype 'float8_e4m3fn' cannot be exported"),
        (replace(DYNAMIC, act_qtype="int4"), "act_qtype 'int4' .* act_static_scale"),
        (replace(DYNAMIC, act_calibration_method="rms,3"), "act_calibration_method 'rms,3'"),
        (replace(DYNAMIC, tile_size=4), "tile_size 4"),
        (replace(DYNAMIC, weight_qtype=None), "weight_qtype is None"),
        (replace(DYNAMIC, disable_channelwise_axes=True), "disable_channelwise_axes"),
        (STATIC, "'0': it has no static range yet"),
        (sb.Rule(), "no quantized layer"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(rule, message, tmp_path):
    model = sbt.quantize_module(nn.Sequential(nn.Linear(8, 2)), rule, quiet=True)
    with pytest.raises(sb.Error, match=message):
        sbt.export(model, torch.zeros(2, 8), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_diverged_weight_is_refused(tmp_path):
    layer = sbt.quantize_module(nn.Linear(8, 2), DYNAMIC, quiet=True)
    layer.weight.data[0, 0] = np.nan
    with pytest.raises(sb.Error, match="NaN or infinity"):
        sbt.export(layer, torch.zeros(2, 8), tmp_path / "model.onnx")
