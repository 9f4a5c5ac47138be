"""calibrate and convert in PyTorch."""

import copy
import io
import threading
from dataclasses import replace

import pytest
import safetensors.torch
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

import layers
import samebits as sb
import samebits.torch as sbt
from support import ROOT
from training import INT8, distance, same_bytes, small_model

DYNAMIC = sb.QtRule(**INT8)
INT4 = replace(DYNAMIC, weight_qtype="int4")
STATIC = replace(DYNAMIC, act_static_scale=True)


def convert(model, rules=None, **options):
    return sbt.convert(copy.deepcopy(model), rules, quiet=True, **options)


def saved_and_loaded(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=isinstance(value, dict))


@pytest.mark.parametrize("name", layers.NAMES)
def test_a_trained_layer_keeps_its_bytes_and_its_state_loads_again(name):
    layer, call = layers.make(name)
    rule = replace(INT4, tile_size=4, weight_calibration_method="minmax")
    trained = sbt.quantize_module(copy.deepcopy(layer), rule, quiet=True)
    converted, expected = convert(trained), call(trained)
    assert all(x.ndim == 1 or "bias" in key for key, x in converted.named_parameters())
    state = safetensors.torch.load(safetensors.torch.save(converted.state_dict()))
    for parameter in layer.parameters():
        nn.init.normal_(parameter)
    other = convert(layer, rule)
    other.load_state_dict(state)
    for own in (
        converted,
        saved_and_loaded(converted),
        other,
        convert(layer.to("meta"), state_dict=state),
    ):
        with torch.no_grad():
            assert same_bytes(call(own), expected)


@pytest.mark.parametrize("name", layers.NAMES)
def test_a_float_layer_is_calibrated_and_converted_and_its_weights_can_be_read(name):
    layer, call = layers.make(name)

    class Calling(nn.Module):
        def __init__(self):
            super().__init__()
            self.layer = copy.deepcopy(layer)

        def forward(self, _):
            return call(self.layer)

    model = convert(sbt.calibrate(Calling(), [torch.zeros(1)] * 12), DYNAMIC)
    for actual, expected in zip(model(None), call(layer), strict=True):
        assert 0 < distance(actual, expected) < 0.03
    for key, weight in layer.named_parameters():
        owner, _, last = key.rpartition(".")
        assert (
            distance(getattr(model.layer.get_submodule(owner), last), weight + 1e-9) < 0.03
            or not weight.any()
        )


def correlated(rows, seed):
    generator = torch.Generator().manual_seed(0)
    mixing = torch.randn(64, 64, generator=generator) * 0.8 ** torch.arange(64)[:, None]
    x = torch.randn(rows, 64, generator=generator.manual_seed(seed)) @ mixing
    x[:, 7] = x[:, 7] * 40 + 60
    return x


def network():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 96), nn.Dropout(), nn.ReLU(), nn.Linear(96, 32))
    model[0].weight.data[:, 7] /= 40
    return model.eval()


@pytest.mark.parametrize(
    "rule", [DYNAMIC, INT4, replace(DYNAMIC, weight_qtype="trellis3")], ids=str
)
def test_calibration_from_a_loader_more_than_halves_the_error(rule, machines):
    model, x, threads = network(), correlated(200, 1), threading.active_count()
    loader = DataLoader(TensorDataset(correlated(1000, 2), torch.zeros(1000)), batch_size=300)
    calibrated = sbt.calibrate(copy.deepcopy(model).train(), loader)
    assert all(module.training for module in calibrated.modules())
    cured, plain = convert(calibrated, rule).eval(), convert(model, rule)
    assert distance(cured(x), model(x)) < distance(plain(x), model(x)) / 2
    assert threading.active_count() == threads
    state, expected = cured.state_dict(), cured(x)
    for _ in machines() if rule is INT4 else ():
        assert same_bytes(convert(calibrated, rule).state_dict(), state)
        assert same_bytes(convert(model, state_dict=state)(x[:3]), expected[:3])


def test_padded_tokens_and_labels_do_not_count():
    class Masked(nn.Sequential):
        def forward(self, x, attention_mask=None, labels=None):
            assert labels is None
            return super().forward(x)

    model, x = Masked(*network()), correlated(120, 1).reshape(4, 30, 64)
    mask = torch.arange(30) < torch.tensor([[30], [20], [9], [25]])
    states = [
        convert(sbt.calibrate(model, [batch]), INT4).state_dict()
        for padding in (0, 500)
        for batch in [
            {
                "x": x.masked_fill(~mask[..., None], padding),
                "attention_mask": mask,
                "labels": x,
                "text": "a",
            }
        ]
    ]
    assert same_bytes(*states)


def test_static_ranges_are_the_mean_of_the_batches_before_or_after_quantize_module():
    x = torch.randn(6, 2, 5, 5)
    model = sbt.calibrate(small_model(STATIC).eval(), [x * 100])
    sbt.calibrate(model, [(x, "label"), (3 * x, "label")])
    assert model[0].act_range[1] == pytest.approx(2 * x.abs().max()) and not model[0].training
    assert same_bytes(convert(model)(x), model(x))
    direct = convert(sbt.calibrate(small_model(), [x, 3 * x]), STATIC)
    assert distance(direct(x), model(x)) < 0.02
    assert distance(direct(30 * x), small_model()(30 * x)) > 0.3


@pytest.mark.parametrize("bits", [8, 4, 2])
def test_a_bag_of_unsigned_codes_has_pytorchs_format_and_the_range_search(bits):
    layer, call = layers.make("bags")
    rule = sb.Rule(weight_qtype=f"uint{bits}")
    searched, plain = (
        convert(layer, rule),
        convert(layer, replace(rule, weight_calibration_method="minmax")),
    )
    name = {8: "byte"}.get(bits, f"{bits}bit")
    assert same_bytes(
        plain.packed, getattr(torch.ops.quantized, f"embedding_bag_{name}_prepack")(layer.weight)
    )
    assert distance(searched.weight, layer.weight) < distance(plain.weight, layer.weight)
    loaded = convert(layer, state_dict=saved_and_loaded(searched.state_dict()))
    layer.weight.data = searched.weight.clone()
    assert same_bytes(call(loaded), call(searched)) and distance(*call(loaded), *call(layer)) < 1e-6


def test_a_tied_table_is_held_once_and_a_normalized_weight_is_settled():
    table, head = nn.Embedding(50, 32), nn.Linear(32, 50, bias=False)
    head.weight = table.weight
    model = nn.Sequential(table, nn.utils.parametrizations.weight_norm(nn.Linear(32, 32)), head)
    ids = torch.randint(50, (8, 9))
    converted = convert(sbt.calibrate(model, ids), replace(DYNAMIC, weight_qtype="trellis5"))
    for own in (converted, convert(model, state_dict=converted.state_dict())):
        assert own[0].packed is own[2].packed
        assert list(own.state_dict()) == ["0.packed", "1.bias", "1.packed", "2.packed"]
        assert distance(own(ids), model(ids)) < 0.1


GRAPHS = {
    "script": lambda model, x: torch.jit.script(model),
    "trace": torch.jit.trace,
    "export": lambda model, x: torch.export.export(
        model, (x,), dynamic_shapes=({0: torch.export.Dim.AUTO},)
    ).module(),
    "compile": lambda model, x: torch.compile(model, fullgraph=True, backend="aot_eager"),
    "vmap": lambda model, x: lambda x: torch.vmap(model)(x[:, None])[:, 0],
}


@pytest.mark.parametrize("tool", GRAPHS)
def test_a_converted_model_becomes_a_graph_with_the_same_bytes(tool):
    model, x = convert(small_model(), INT4), torch.randn(5, 2, 5, 5)
    assert same_bytes(GRAPHS[tool](model, x[:2])(x), model(x))


@pytest.mark.parametrize("name", ["linear", "transposed 2d", "experts"])
def test_the_inputs_gradient_is_that_of_the_dequantized_layer(name):
    layer, call = layers.make(name)
    converted, x = convert(layer, sb.Rule(weight_qtype="int3")), call.arguments[0].requires_grad_()
    for key, parameter in layer.named_parameters():
        parameter.data = getattr(converted, key).clone()
    ours, theirs = (
        torch.autograd.grad(call(own)[0].square().sum(), x)[0] for own in (converted, layer)
    )
    assert distance(ours, theirs) < 1e-5


def test_scales_train_while_the_codes_stay_and_fold_without_a_change():
    model, x = network(), correlated(300, 1)
    student = convert(model, replace(DYNAMIC, weight_qtype="trellis2"), train_scales=True)
    assert same_bytes(student(x), convert(model, replace(DYNAMIC, weight_qtype="trellis2"))(x))
    before, optimizer = distance(student(x), model(x)), torch.optim.Adam(student.parameters(), 0.01)
    for _ in range(40):
        optimizer.zero_grad()
        nn.functional.mse_loss(student(x), model(x).detach()).backward()
        optimizer.step()
    assert all(parameter.grad.any() for parameter in student.parameters())
    assert distance(student(x), model(x)) < before / 2
    folded = convert(student)
    assert not any("gain" in key for key in folded.state_dict())
    for own in (folded, convert(model, state_dict=student.state_dict())):
        assert same_bytes(own(x), student(x))


def test_float_kernels_take_attention_and_gelu_only_without_gradients():
    from transformers import BertConfig, BertModel

    config = BertConfig(
        vocab_size=50,
        hidden_size=32,
        num_hidden_layers=1,
        num_attention_heads=2,
        intermediate_size=64,
    )
    model = convert(BertModel(config).eval(), DYNAMIC)
    fast = saved_and_loaded(convert(model, float_kernels=True))
    inputs = torch.randint(50, (2, 7)), (torch.arange(7) < torch.tensor([[7], [4]])).long()
    with torch.no_grad(), torch.profiler.profile() as profile:
        actual = fast(*inputs)[0]
    assert not [
        event for event in profile.events() if "gelu" in event.name or "attention" in event.name
    ]
    assert distance(actual, model(*inputs)[0]) < 1e-3
    assert same_bytes(fast(*inputs)[0], model(*inputs)[0])


def test_a_weight_has_no_gradient_and_cannot_be_changed():
    layer = convert(nn.Linear(8, 3), DYNAMIC)
    output = layer(torch.ones(8, requires_grad=True)).sum()
    for ask in (
        lambda: layer.weight.grad,
        lambda: layer.weight.requires_grad_(),
        lambda: torch.autograd.grad(output, layer.weight),
    ):
        with pytest.raises(sb.Error, match="Linear is converted to codes, which have no gradient"):
            ask()
    for change in (
        lambda: layer.weight.data.add_(1),
        lambda: nn.init.zeros_(layer.weight),
        lambda: setattr(layer, "weight", nn.Parameter(torch.ones(3, 8))),
    ):
        with pytest.raises(sb.Error, match="cannot be changed"):
            change()
    with pytest.raises(sb.Error, match="no float weight to train"):
        sbt.quantize_module(layer, DYNAMIC)


def damaged(state):
    packed = state["3.packed"].clone()
    packed[-1] ^= 1
    return state | {"3.packed": packed}


@pytest.mark.parametrize(
    ("other", "message"),
    [
        (lambda: convert(network(), INT4).state_dict(), "'0' under .*int4.* under .*int8"),
        (lambda: network().state_dict(), "'0' in float or from torch.ao"),
        (lambda: damaged(convert(network(), DYNAMIC).state_dict()), "'3'.*damaged"),
        (lambda: convert(nn.Sequential(nn.Linear(9, 96)), DYNAMIC).state_dict(), r"\[96, 9\]"),
    ],
)
def test_a_state_of_other_rules_is_refused_and_changes_nothing(other, message):
    model = convert(network(), DYNAMIC)
    model[0].bias.data += 1
    before = copy.deepcopy(model.state_dict())
    with pytest.raises(sb.Error, match=message):
        model.load_state_dict(other(), strict=False)
    assert same_bytes(model.state_dict(), before)


def spoiled():
    model = network()
    model[3].weight.data[0, 0] = torch.nan
    return sbt.calibrate(model, correlated(64, 1))


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (network, {}, "nothing to convert"),
        (network, {"rules": STATIC}, "'0': it has act_static_scale.*call calibrate"),
        (spoiled, {"rules": INT4}, "'3': its weight .* NaN"),
        (lambda: small_model(STATIC), {}, "'0': it has no static range yet"),
        (small_model, {"rules": sb.Rule(weight_qtype="trellis3")}, "'3': .* multiple of 32"),
        (network, {"state_dict": {}}, "no converted weight"),
        (
            network,
            {"state_dict": {"0.packed": torch.zeros(40, dtype=torch.uint8)}},
            "'0'.* no converted layer",
        ),
        (
            network,
            {"state_dict": {"0.packed": convert(network(), INT4)[0].packed}},
            "lacks '0.bias'",
        ),
    ],
)
def test_a_model_that_cannot_be_converted_stays_as_it_was(make, options, message):
    model = make()
    kinds, parameters = [type(x) for x in model.modules()], dict(model.named_parameters())
    with pytest.raises(sb.Error, match=message):
        sbt.convert(model, **options)
    assert [type(x) for x in model.modules()] == kinds
    assert all(x is parameters[name] for name, x in model.named_parameters()) and parameters
    assert list(model.state_dict()) == list(make().state_dict())


@pytest.mark.parametrize("data", [[], iter(()), [torch.zeros(0, 64)], "text", 3])
def test_calibration_data_that_is_empty_or_no_data_is_refused(data):
    with pytest.raises(sb.Error, match=r"calibration data is empty|must be a DataLoader"):
        sbt.calibrate(network(), data)


def test_rows_that_are_not_finite_are_left_out_of_calibration_and_some_must_remain():
    model, x, spoiled = network(), torch.randn(40, 64), torch.full((3, 64), torch.nan)
    clean, mixed = (
        sbt.convert(sbt.calibrate(copy.deepcopy(model), data), DYNAMIC, quiet=True)
        for data in (x, torch.cat([x, spoiled]))
    )
    assert same_bytes(mixed(x), clean(x))
    with pytest.raises(sb.Error, match="to the layer '0' holds NaN"):
        sbt.convert(sbt.calibrate(model, spoiled), DYNAMIC)
    with pytest.raises(sb.Error, match="converted already"):
        sbt.convert(clean, DYNAMIC)


def test_the_first_version_of_converted_layers_gives_the_bytes_that_it_gave():
    state = safetensors.torch.load_file(ROOT / "tests/data/converted-v1.safetensors")
    ids, expected = state.pop("ids"), state.pop("output")
    model = nn.Sequential(
        nn.Embedding(9, 32), nn.Linear(32, 32), nn.Linear(32, 8), nn.Conv1d(4, 2, 3)
    )
    assert same_bytes(convert(model, state_dict=state)(ids), expected)
