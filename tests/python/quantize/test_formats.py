"""The formats that `weights` takes, and the ways in which a float weight can be stored."""

import numpy as np
import onnx
import pytest
import safetensors.numpy

import checkpoints
import samebits as sb
from samebits import _core
from support import assert_same_bytes, build, normal, peer_run

GROUPED = [found for found in _core.weight_formats() if found.group_size and found.is_integer]


def product(weight):
    return build(
        f"(float[n, {len(weight)}] x) => (float[] y) {{ [head] y = MatMul(x, w) }}", w=weight
    )


def outputs_of(report, x):
    return sb.Session(report.output).run(None, {"x": x})[0]


@pytest.mark.parametrize("grouped", GROUPED, ids=lambda found: found.name)
def test_a_format_in_groups_has_the_size_and_error_of_its_bits(save, tmp_path, grouped):
    weight = normal(256, 256)
    source, identity = save(product(weight)), np.eye(256, dtype=np.float32)
    report = sb.quantize_model(source, tmp_path / "q.onnx", grouped.name, "float")
    assert report.output_bytes < weight.size * (grouped.bits + 16 / grouped.group_size) / 8 + 6000
    kept = outputs_of(report, identity)
    assert_same_bytes(kept, peer_run(report.output, {"x": identity}, exact=True)[0])
    absmax = sb.quantize(weight.T, grouped.name, 0, grouped.group_size).dequantize().T
    assert np.square(kept - weight).sum() < 0.9 * np.square(absmax - weight).sum()
    (layer,) = sb.compare(source, report.output, [{"x": normal(20, 256)}]).layers
    assert layer.weights == report.layers[0].weights == grouped.name


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_weight_of_several_strips_is_quantized_like_its_parts(save, tmp_path, weights):
    weight, x = normal(64, 66000), normal(40, 64) + 1
    options = {"weights": weights, "data": [{"x": x}], "cures": "bias,gptq"}
    whole = sb.quantize_model(save(product(weight)), tmp_path / "whole.onnx", **options)
    part = sb.quantize_model(
        save(product(weight[:, -999:].copy())), tmp_path / "part.onnx", **options
    )
    assert whole.layers[0].cures == ["bias", "gptq"]
    assert_same_bytes(outputs_of(whole, x)[:, -999:].copy(), outputs_of(part, x))


@pytest.mark.parametrize("weights", ["int8", "int4"])
def test_a_transposed_float16_weight_is_quantized_like_its_values(save, tmp_path, weights):
    weight, x = normal(40, 64).astype(np.float16), normal(100, 64)
    x[:, 3] *= 50
    narrow = build(
        """(float[n, 64] x) => (float[] y)
        { f = Cast<to=1>(h) w = Transpose(f) y = MatMul(x, w) }""",
        h=weight,
    )
    ours, expected = (
        sb.quantize_model(save(model), tmp_path / f"q{index}.onnx", weights, data=[{"x": x}])
        for index, model in enumerate([narrow, product(weight.T.astype(np.float32))])
    )
    assert "smooth" in ours.layers[0].cures
    assert_same_bytes(outputs_of(ours, x), outputs_of(expected, x))


@pytest.mark.parametrize(
    ("inputs", "options", "message"),
    [
        (
            100,
            {},
            "int4 in tiles of 32: its 100 inputs .* of 32; "
            ".* take int8, uint8, float8_e4m3fn, float8_e5m2$",
        ),
        (64, {"act_static_scale": True}, "static activations .*; .* take int8, uint8$"),
        (64, {"tile_size": 48}, "tile_size is 48.* own tiles it can take int8, int2, int3"),
        (64, {"weight_qtype": "mxfp4", "tile_size": 64}, "its tile_size is always 32"),
        (64, {"weight_qtype": "trellis3", "tile_size": 64}, "one scale for each output"),
        (100, {"weight_qtype": "int8", "rotate": True}, "rotated int8 .* not a multiple of 32"),
        (64, {"act_qtype": "int4"}, "int4 activations; it can take int8 or uint8"),
    ],
)
def test_a_refusal_names_the_layer_and_what_would_fit(save, tmp_path, inputs, options, message):
    rule = sb.Rule(**{"weight_qtype": "int4", "act_qtype": "int8"} | options)
    with pytest.raises(ValueError, match=f"the linear layer 'head' cannot take .*{message}"):
        sb.quantize_model(save(product(normal(inputs, 8))), tmp_path / "q.onnx", rules=rule)
    assert not (tmp_path / "q.onnx").exists()


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_a_bfloat16_checkpoint_is_quantized_like_its_values(tmp_path, export_cache, name):
    narrow, wide = (checkpoints.save(name, tmp_path / part) for part in ("narrow", "wide"))
    values = {key: x.astype(np.float32) for key, x in checkpoints.tensors(name).items()}
    safetensors.numpy.save_file(values, wide / "model.safetensors")
    texts = [" ".join(str(i * i % checkpoints.VOCABULARY) for i in range(140))] * 4
    for folder in (wide, narrow):
        report = sb.quantize_model(folder, folder / "q.onnx", "int4", data=texts)
    assert (narrow / "q.onnx").read_bytes() == (wide / "q.onnx").read_bytes()
    assert {layer.weights for layer in report.layers if "proj" in layer.name} == {"int4"}
    shapes = [sorted(tensor.dims) for tensor in onnx.load(report.output).graph.initializer]
    assert shapes.count([32, checkpoints.VOCABULARY]) == 1  # the head is tied to the table
    assert not export_cache.exists()
