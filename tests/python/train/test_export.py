import random
from dataclasses import replace

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch._higher_order_ops import scan
from torch.nn.utils import prune
from torch.utils._pytree import tree_leaves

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
        tensor.data_type != tensor.FLOAT or tensor.name.endswith("weight.scale")
        for tensor in onnx.load(path).graph.initializer
        if len(tensor.dims) > 1
    )
    assert b".py" not in path.read_bytes()
    actual = peer_run(path, feeds, exact=True)
    for ours, theirs in zip(expected, actual, strict=True):
        assert_close([theirs], [ours], 0.02)


INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]
METHODS = ["absmax", "absmax,0.8", "minmax", "minmax,0.7", "rms,2.5", "fixed,1.5", "fixed,-0.25,2"]
SEARCHES = ["percentile,90", "percentile,99.9", "mse"]
DEPTH = 80


def seeded_rules(count):
    draw = random.Random(0)
    rules = [
        replace(DYNAMIC, weight_qtype="int4", tile_size=32),
        replace(DYNAMIC, weight_qtype="int4", tile_size=32, act_calibration_method="absmax,0.9"),
        replace(DYNAMIC, weight_calibration_method="minmax"),
        replace(STATIC, weight_qtype="int4", tile_size=32),
        sb.QtRule(act_qtype="int8"),
        sb.QtRule(bwd_qtype="int8"),
    ]
    while len(rules) < count:
        weight, act = (draw.choice([None, None, "int8", "int8", *INTEGERS]) for _ in range(2))
        rule = sb.QtRule(
            weight_qtype=weight,
            act_qtype=act or (None if weight else "int8"),
            tile_size=draw.choice([None, None, 1, 7, 16, 32, DEPTH, 100]),
            act_static_scale=bool(act) and draw.random() < 0.25,
            weight_calibration_method=draw.choice(METHODS + SEARCHES),
            act_calibration_method=draw.choice(METHODS + SEARCHES),
            disable_channelwise_axes=draw.random() < 0.25,
        )
        rules.append(rule)
    return rules


class SideBySide(nn.ModuleList):
    def forward(self, x):
        return [layer(x) for layer in self]


def side_by_side(rules, outputs):
    torch.manual_seed(0)
    layers = SideBySide(nn.Linear(DEPTH, outputs, bias=i % 2 == 0) for i in range(len(rules)))
    for layer in layers:
        layer.weight.data[3:4] = 0
        layer.weight.data[5:6, :32] = 0
    named = [replace(rule, module_path=str(i)) for i, rule in enumerate(rules)]
    model = sbt.quantize_module(layers, named, quiet=True)
    model(torch.randn(4, 5, DEPTH) + 0.5)
    return model.eval()


@pytest.fixture(scope="module")
def sweep(tmp_path_factory):
    rules = seeded_rules(120)
    model, path = side_by_side(rules, 19), tmp_path_factory.mktemp("sweep") / "model.onnx"
    sbt.export(model, torch.randn(2, 5, DEPTH), path)
    return rules, model, path


def sweep_input(batch):
    x = torch.randn(batch, 5, DEPTH, generator=torch.Generator().manual_seed(batch)) * 1.5
    x[:, 1] = 0
    x[:, 2, :32] = 0
    x[:, 3].relu_()
    return x


@pytest.mark.parametrize(("batch", "size"), [(0, 1), (1, 1), (15, 1), (2, 1e-34), (2, 1e30)])
def test_every_integer_rule_of_a_linear_layer_gives_the_bytes_of_eval_mode(sweep, batch, size):
    rules, model, path = sweep
    x = sweep_input(batch) * size
    pairs = zip(rules, sb.Session(path).run(None, {"x": x}), model(x), strict=True)
    assert [rule for rule, a, b in pairs if a.tobytes() != b.detach().numpy().tobytes()] == []


def test_a_layer_of_one_output_gives_the_bytes_of_eval_mode(tmp_path):
    rules = [replace(DYNAMIC, weight_qtype="int4"), *seeded_rules(20)]
    model, x = side_by_side(rules, 1), sweep_input(2)
    sbt.export(model, x, path := tmp_path / "model.onnx")
    assert_same_bytes(sb.Session(path).run(None, {"x": x}), [y.detach().numpy() for y in model(x)])


def test_a_row_that_is_not_finite_spoils_no_other(sweep):
    rules, model, path = sweep
    x = sweep_input(2)
    x[1, 4, 40] = np.inf
    for rule, a, b in zip(rules, sb.Session(path).run(None, {"x": x}), model(x), strict=True):
        b = b.detach().numpy()
        is_qdq = "8" in str(rule.weight_qtype) and (rule.tile_size or DEPTH) >= DEPTH
        if is_qdq and (rule.act_static_scale or "fixed" in rule.act_calibration_method):
            a[1, 4] = b[1, 4]  # QuantizeLinear saturates
        np.testing.assert_array_equal(a, b, str(rule))


def test_codes_have_their_own_width_and_integers_meet_in_an_integer_kernel(sweep):
    rules, _, path = sweep
    stored = {tensor.name: tensor for tensor in onnx.load(path).graph.initializer}
    nodes = sb.Session(path)._core.nodes()
    precisions = {name: kind for _, names, kind, *_ in nodes for name in names.split(" + ")}
    for number, rule in enumerate(rules):
        if rule.weight_qtype:
            bits = int(rule.weight_qtype[-1])
            codes = stored[f"{number}.weight.{'int8' if bits == 8 else rule.weight_qtype}"]
            assert len(codes.raw_data) == 19 * DEPTH * bits // 8
        if rule.weight_qtype and rule.act_qtype:
            assert precisions[str(number)].startswith("int"), rule


def test_onnx_runtime_runs_every_rule(sweep):
    rules, model, path = sweep
    onnx.checker.check_model(path, full_check=True)
    x = sweep_input(15)
    for rule, a, b in zip(rules, peer_run(path, {"x": x.numpy()}, True), model(x), strict=True):
        b = b.detach().numpy()
        is_search = rule.act_calibration_method in SEARCHES and not rule.act_static_scale
        # Beside int8 weights alone, ONNX Runtime quantizes the float input by itself.
        is_close = is_search if rule.act_qtype else "8" in str(rule.weight_qtype)
        tolerance = 0.05 if is_close else 1e-6
        assert np.linalg.norm(a - b) <= tolerance * np.linalg.norm(b), rule


def test_int4_groups_take_the_quantizers_form_and_under_15_percent(tmp_path):
    torch.manual_seed(0)
    rule = replace(DYNAMIC, weight_qtype="int4", tile_size=32)
    layer = sbt.quantize_module(nn.Linear(4096, 1024), rule, quiet=True).eval()
    nn.init.normal_(layer.weight, std=0.02)
    layer.weight.data[:100, 7] *= 50
    layer.weight.data[100:200, 64:96] *= 1e-20
    layer.weight.data[-1] = 0
    x = torch.randn(3, 4096)
    sbt.export(layer, x, path := tmp_path / "model.onnx")
    assert path.stat().st_size < 0.15 * 4 * layer.weight.numel()
    ops = [node.op_type for node in onnx.load(path).graph.node]
    assert {"RoundTiles", "DequantizeLinear", "Transpose", "MatMul"} < set(ops)
    assert [(op, kind) for op, _, kind, *_ in sb.Session(path)._core.nodes()] == [
        ("Linear", "int4")
    ]
    expected = [layer(x).detach().numpy()]
    assert_same_bytes(sb.Session(path).run(None, {"input": x}), expected)
    assert_close(peer_run(path, {"input": x.numpy()}), expected, 1e-5)


def test_a_product_of_scales_that_underflows_keeps_the_sign_of_its_zero(tmp_path):
    layer = nn.Linear(8, 2, bias=False)
    nn.init.constant_(layer.weight, -1e-20)
    sbt.quantize_module(layer, replace(DYNAMIC, tile_size=4), quiet=True)
    x = torch.full((2, 8), 1e-30)
    sbt.export(layer, x, path := tmp_path / "model.onnx")
    assert_same_bytes(sb.Session(path).run(None, {"input": x}), [layer(x).detach().numpy()])


def test_a_range_that_spans_the_batch_sees_its_padding(tmp_path):
    class Masked(nn.Module):
        def __init__(self):
            super().__init__()
            self.table, self.layer = nn.Embedding(9, 8), nn.Linear(8, 4)

        def forward(self, input_ids, attention_mask):
            return self.layer(self.table(input_ids)) * attention_mask[..., None]

    rule = replace(DYNAMIC, disable_channelwise_axes=True)
    model = sbt.quantize_module(Masked(), rule, quiet=True).eval()
    model.table.weight.data[0] = 10
    ids = torch.tensor([[1, 2, 3], [4, 0, 0]])
    feeds = {"input_ids": ids, "attention_mask": (ids > 0).long()}
    sbt.export(model, feeds, path := tmp_path / "model.onnx")
    (actual,) = sb.Session(path).run(None, feeds)
    np.testing.assert_array_equal(actual, model(**feeds).detach().numpy())


class Foreign(nn.Module):
    """Operators that Session lacks, other dtypes, and a branch."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
        self.halves = nn.Parameter(torch.randn(4, 4).half())

    def forward(self, x):
        y = self.first(x)
        y = torch.cond(y.sum() > 0, lambda y: y.cos(), lambda y: y.sin(), (y,))
        y = y + self.second(x)
        return torch.linalg.det(y), y.half() * self.halves, y.topk(2).values, y.argmax(1)


def test_a_model_that_session_cannot_run_is_written_with_a_warning(tmp_path):
    torch.manual_seed(0)
    model = sbt.quantize_module(Foreign(), replace(DYNAMIC, act_qtype="int5"), quiet=True).eval()
    x = torch.randn(2, 4, 4)
    with pytest.warns(UserWarning, match="the file is written, but Session cannot run it.*Det"):
        sbt.export(model, x, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    assert [file.name for file in tmp_path.iterdir()] == ["model.onnx"]
    for feed in (x * 9, x * -9):
        with torch.no_grad():
            expected = [y.numpy() for y in model(feed)]
        for a, b in zip(peer_run(path, {"x": feed.numpy()}), expected, strict=True):
            np.testing.assert_allclose(a, b, 2e-3, 1e-5, strict=True)


def test_a_scan_is_written_with_what_it_reads_from_outside(tmp_path):
    class Scanning(nn.Sequential):
        def forward(self, x):
            y = self[0](x)
            shift = y.sum()
            return scan(lambda h, row: (h + row, h * shift), y[0] * 0, y)[1]

    model = sbt.quantize_module(Scanning(nn.Linear(8, 4)), DYNAMIC, quiet=True)
    x = torch.randn(5, 8)
    sbt.export(model.eval().requires_grad_(False), x, path := tmp_path / "model.onnx")
    onnx.checker.check_model(path, full_check=True)
    y = model[0](x)
    feeds = {"x": x.numpy()}
    for outputs in (peer_run(path, feeds), sb.Session(path).run(None, feeds)):
        np.testing.assert_allclose(outputs[0], (y.cumsum(0) - y) * y.sum(), atol=1e-4)


def test_an_operator_of_another_domain_keeps_its_version_and_attributes(tmp_path):
    class Custom(nn.Sequential):
        def forward(self, x):
            y, attributes = self[0](x), {"sizes": [1, 2], "mode": "fast", "words": ["a b", "c"]}
            return torch.onnx.ops.symbolic(
                "my.ops::Linear", [y], attributes, dtype=torch.int32, shape=y.shape, version=3
            )

    model = sbt.quantize_module(Custom(nn.Linear(4, 4)), DYNAMIC, quiet=True)
    with pytest.warns(UserWarning, match="my.ops.Linear"):
        sbt.export(model, torch.randn(2, 4), path := tmp_path / "model.onnx")
    onnx.checker.check_model(written := onnx.load(path))
    node = written.graph.node[-1]
    assert (node.domain, node.op_type) == ("my.ops", "Linear")
    attributes = {each.name: onnx.helper.get_attribute_value(each) for each in node.attribute}
    assert attributes == {"sizes": [1, 2], "mode": b"fast", "words": [b"a b", b"c"]}
    assert {opset.domain: opset.version for opset in written.opset_import}["my.ops"] == 3


@pytest.mark.parametrize(
    ("function", "settings", "message"),
    [
        ("RoundAbsmaxTiles", [-8, 8, 0, 1], "codes run from -8 to 8"),
        ("RoundAbsmaxTiles", [-8, 7, 0], "must be a constant of float64"),
        ("RoundPercentileTiles", [0, 15, 0, 101], "percentile,p with 0 < p <= 100"),
        ("RoundRmsTiles", [0, 15, 0, np.nan], "rms,f with f > 0"),
        ("RoundFixedTiles", [0, 15, 0, 1, 2, 0], "its range is 1 to 2; it must hold 0"),
    ],
)
def test_settings_that_make_no_sense_are_refused(sweep, function, settings, message, tmp_path):
    model = onnx.load(sweep[2])
    next(node for node in model.graph.node if node.op_type == function).input[2] = "bad"
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float64(settings), "bad"))
    onnx.save(model, tmp_path / "bad.onnx")
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(tmp_path / "bad.onnx")


def test_a_layer_that_is_called_twice_is_stored_once(tmp_path):
    layer, x = nn.Linear(8, 8), torch.randn(3, 8)
    model = sbt.quantize_module(nn.Sequential(layer, layer), STATIC, quiet=True)
    model(x)
    sbt.export(model, x, path := tmp_path / "model.onnx")
    assert sum(len(tensor.dims) == 2 for tensor in onnx.load(path).graph.initializer) == 1
    expected = [model.eval()(x).detach().numpy()]
    assert_same_bytes(sb.Session(path).run(None, {"input": x}), expected)


class Keywords(nn.Sequential):
    def forward(self, x, **others):
        y = self[0](x) * others["mask"] + others["pair"][0] * others["pair"][1]
        return {"first": -y, "absent": None, "scores": y, "x": y + 1, "states": (y * 2, y * 3)}


def test_keywords_keep_their_free_axes_and_outputs_their_names(tmp_path):
    def inputs(mask, x, *pair):
        return {"mask": mask, "x": x, "pair": pair}

    model = sbt.quantize_module(Keywords(nn.Linear(8, 8)), DYNAMIC, quiet=True)
    example = inputs(*[torch.randn(1, 8)] * 4)  # one tensor for every input
    sbt.export(model, example, path := tmp_path / "model.onnx", output_names=["given"])
    assert "forward" not in vars(model)
    onnx.checker.check_model(path, full_check=True)
    session, given = sb.Session(path), inputs(*torch.randn(4, 5, 8))
    names = [output.name for output in session.get_outputs()]
    assert names[:2] + names[3:] == ["given", "scores", "states.0", "states.1"]
    feeds = dict(zip(("mask", "x", "pair_0", "pair_1"), tree_leaves(given), strict=True))
    expected = [y.detach().numpy() for y in tree_leaves(model(**given)) if y is not None]
    assert_same_bytes(session.run(None, feeds), expected)


def test_of_two_outputs_that_would_have_one_name_the_first_gets_it(tmp_path):
    model = sbt.quantize_module(nn.Sequential(nn.Linear(8, 2)), DYNAMIC, quiet=True)
    model.register_forward_hook(lambda _, __, y: {"a.0": y.relu(), "a": [y.tanh()]})
    sbt.export(model, torch.zeros(2, 8), path := tmp_path / "model.onnx")
    assert [output.name for output in sb.Session(path).get_outputs()] == ["a.0", "tanh"]


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        ({"y": torch.zeros(2, 8)}, {}, r"does not fit forward\(input\)"),
        ({"a b": torch.zeros(2, 8)}, {}, "has the key 'a b'"),
        (torch.zeros(2, 8), {"output_names": "y"}, "output_names is str"),
    ],
)
def test_inputs_and_names_that_do_not_fit_are_refused(inputs, options, message, tmp_path):
    model = sbt.quantize_module(nn.Sequential(nn.Linear(8, 2)), DYNAMIC, quiet=True)
    with pytest.raises(sb.Error, match=message):
        sbt.export(model, inputs, tmp_path / "model.onnx", **options)


@pytest.mark.filterwarnings("ignore:The tensor attribute self.weight")
def test_a_pruned_layer_is_written_with_its_newest_weights(tmp_path):
    layer, x = sbt.quantize_module(nn.Linear(8, 4), DYNAMIC, quiet=True), torch.randn(3, 8)
    prune.l1_unstructured(layer, "weight", 0.5)
    layer.weight_orig.data *= 2
    sbt.export(layer, x, path := tmp_path / "model.onnx")
    assert_same_bytes(sb.Session(path).run(None, {"input": x}), [layer(x).detach().numpy()])


def test_gpt2_exports_with_free_batch_and_tokens(tmp_path):
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    config = GPT2Config(vocab_size=50, n_embd=32, n_layer=1, n_head=2, use_cache=False)
    model = sbt.quantize_module(GPT2LMHeadModel(config).eval(), DYNAMIC, quiet=True)
    sbt.export(model, {"input_ids": torch.randint(50, (2, 6))}, tmp_path / "gpt2.onnx")
    ids = torch.randint(50, (3, 9))
    actual = sb.Session(tmp_path / "gpt2.onnx").run(["logits"], {"input_ids": ids})
    assert_close(actual, [model(ids).logits.detach().numpy()], 0.01)


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        (replace(DYNAMIC, weight_qtype="e4m3"), "weight_qtype 'float8_e4m3fn' cannot be exported"),
        (replace(DYNAMIC, act_qtype="e5m2"), "act_qtype 'float8_e5m2' .* int2 to int8"),
        (replace(DYNAMIC, act_qtype="int4"), "act_qtype 'int4' .* act_static_scale"),
        (replace(DYNAMIC, act_calibration_method="rms,3"), "act_calibration_method 'rms,3'"),
        (replace(DYNAMIC, weight_qtype=None), "weight_qtype is None"),
        (replace(DYNAMIC, disable_channelwise_axes=True), "disable_channelwise_axes"),
        (STATIC, "'0': it has no static range yet"),
        (sb.Rule(), "no quantized layer"),
    ],
)
def test_what_a_file_cannot_hold_is_refused_by_name(rule, message, tmp_path):
    model = sbt.quantize_module(nn.Sequential(nn.Conv1d(2, 2, 3)), rule, quiet=True)
    with pytest.raises(sb.Error, match=message):
        sbt.export(model, torch.zeros(2, 8), tmp_path / "model.onnx")
    assert not list(tmp_path.iterdir())


def test_a_diverged_weight_is_refused(tmp_path):
    layer = sbt.quantize_module(nn.Linear(8, 2), DYNAMIC, quiet=True)
    layer.weight.data[0, 0] = np.nan
    with pytest.raises(sb.Error, match="NaN or infinity"):
        sbt.export(layer, torch.zeros(2, 8), tmp_path / "model.onnx")
