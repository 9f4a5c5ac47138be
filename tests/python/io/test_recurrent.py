import numpy as np
import onnx
import pytest
import torch

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, cosine, normal

SIZE = 6


def recurrent(op, direction, settings="", full=True):
    gates, count = {"LSTM": 4, "GRU": 3, "RNN": 1}[op] * SIZE, 1 + (direction == "bidirectional")
    constants = {"w": normal(count, gates, 5) / 2, "r": normal(count, gates, SIZE) / 2}
    inputs, ports, outputs = "x, w, r", "float[t, n, 5] x", ["y", "h"] + ["c"] * (op == "LSTM")
    if full:
        constants |= {"b": normal(count, 2 * gates), "p": normal(count, 3 * SIZE)}
        inputs += ", b, lengths, start" + ", start, p" * (op == "LSTM")
        ports += f", int32[n] lengths, float[{count}, n, {SIZE}] start"
    text = f"""({ports}) => ({", ".join(f"float[] {name}" for name in outputs)}) {{
        {", ".join(outputs)} =
            {op}<hidden_size = {SIZE}, direction = "{direction}"{settings}>({inputs})
    }}"""
    feeds = {"x": normal(7, 3, 5), "lengths": np.int32([7, 1, 4]), "start": normal(count, 3, SIZE)}
    return build(text, **constants), feeds if full else {"x": feeds["x"]}


@pytest.mark.parametrize("full", [False, True])
@pytest.mark.parametrize("direction", ["forward", "reverse", "bidirectional"])
@pytest.mark.parametrize(
    ("op", "settings"),
    [
        ("LSTM", ""),
        ("LSTM", ", clip = 0.4"),
        ("LSTM", ", input_forget = 1"),
        ("GRU", ""),
        ("GRU", ", linear_before_reset = 1, clip = 0.7"),
        ("RNN", ""),
    ],
)
def test_each_form_matches_onnx_runtime(save, op, settings, direction, full):
    model, feeds = recurrent(op, direction, settings, full)
    assert_matches_peer(save(model), feeds)


def test_activations_are_followed_or_refused(save):
    model, feeds = recurrent("RNN", "bidirectional", ', activations = ["Relu", "Sigmoid"]')
    assert_matches_peer(save(model), feeds)
    for op, names in [("LSTM", '"sigmoid", "relu", "TANH"'), ("GRU", '"sigmoid", "relu"')]:
        model, feeds = recurrent(op, "forward", f", activations = [{names}]")
        assert_matches_peer(save(model), feeds)
    with pytest.raises(sb.ModelError, match="Softsign; it must be Sigmoid, Tanh or Relu"):
        sb.Session(save(recurrent("RNN", "forward", ', activations = ["Softsign"]')[0]))


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("kind", [torch.nn.LSTM, torch.nn.GRU])
def test_pytorchs_layers_are_quantized_and_keep_a_samples_bytes(tmp_path, kind):
    torch.manual_seed(0)
    layers = kind(48, 64, num_layers=2, bidirectional=True, batch_first=True)
    source, output, x = tmp_path / "float.onnx", tmp_path / "int8.onnx", normal(3, 9, 48)
    axes = {"x": {0: "batch", 1: "steps"}}
    torch.onnx.export(
        layers, (torch.zeros(1, 4, 48),), source, input_names=["x"], dynamic_axes=axes, dynamo=False
    )
    expected = layers(torch.from_numpy(x))[0].detach().numpy()
    np.testing.assert_allclose(sb.Session(source).run(None, {"x": x})[0], expected, atol=1e-5)
    report = sb.quantize_model(source, output)
    assert [layer.weights for layer in report.layers] == ["int8"] * 8
    onnx.checker.check_model(output, full_check=True)
    session = assert_matches_peer(output, {"x": x}, 5e-3)
    together = session.run(None, {"x": x})[0]
    assert cosine(together, expected).min() > 0.999
    assert_same_bytes(session.run(None, {"x": x[1:2]})[0], together[1:2])
