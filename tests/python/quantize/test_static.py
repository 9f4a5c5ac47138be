"""Convolutional networks, and activations that are calibrated on data."""

import logging

import numpy as np
import onnx
import pytest

import cnn
import samebits as sb
from support import assert_same_bytes, build, cosine, normal, operators, peer_run

FEEDS = {"x": cnn.images(6, seed=99)}


def data():
    return ({"x": cnn.images(8, seed)} for seed in range(8))


@pytest.fixture(scope="module", params=cnn.NETWORKS)
def network(request, tmp_path_factory):
    return cnn.export(request.param, tmp_path_factory.mktemp(request.param) / "float.onnx")


def rows(outputs):
    return outputs[0].reshape(6, -1)


@pytest.mark.parametrize("activations", ["static", "dynamic", "float"])
def test_the_file_is_valid_close_to_float_and_the_same_in_any_batch(network, tmp_path, activations):
    path = tmp_path / "q.onnx"
    report = sb.quantize_model(network, path, activations=activations, data=data())
    onnx.checker.check_model(path, full_check=True)
    assert {layer.weights for layer in report.layers} == {"int8"}
    ours = sb.Session(path).run(None, FEEDS)
    assert cosine(rows(ours), rows(peer_run(network, FEEDS))).min() > 0.995
    assert cosine(rows(ours), rows(peer_run(path, FEEDS, exact=True))).min() > 0.999
    for backend in sb.backends():
        alone = sb.Session(path, 2, backend=backend).run(None, {"x": FEEDS["x"][3:4]})
        assert_same_bytes(alone[0], ours[0][3:4])


def test_a_static_network_stays_in_integers_with_explicit_parameters(network, tmp_path):
    sb.quantize_model(network, tmp_path / "q.onnx", activations="static", data=data())
    nodes = onnx.load(tmp_path / "q.onnx").graph.node
    assert "BatchNormalization" not in {node.op_type for node in nodes}
    assert {len(node.input) for node in nodes if node.op_type.endswith("uantizeLinear")} == {3}
    running = sb.Session(tmp_path / "q.onnx")._core.nodes()
    assert running[0][0] == "QuantizeLinear"
    assert {precision for op, _, precision, *_ in running if op != "Transpose"} <= {"int8", "uint8"}
    assert "DequantizeLinear" not in [op for op, *_ in running]


def test_ranges_do_not_depend_on_order_batching_or_source(network, tmp_path):
    images = cnn.images(24)
    np.savez(tmp_path / "data.npz", x=images)
    sources = [tmp_path / "data.npz", [{"x": image[None]} for image in images[::-1]]]
    for number, source in enumerate(sources):
        sb.quantize_model(network, tmp_path / f"{number}.onnx", "int8", "static", source, cures=())
    assert (tmp_path / "0.onnx").read_bytes() == (tmp_path / "1.onnx").read_bytes()


@pytest.mark.parametrize("size", [0, 1e-7, 1e-36])
def test_a_dead_or_tiny_channel_keeps_its_bias(save, tmp_path, size):
    weight = normal(3, 3, 1, 1)
    weight[:2] *= size
    model = build(
        "(float[n, 3, 24, 24] x) => (float[] y) { a = Conv(x, w, b) y = Conv(a, one) }",
        w=weight,
        b=np.float32([5, -4.5, 0]),
        one=np.eye(3, dtype=np.float32)[..., None, None],
    )
    sb.quantize_model(save(model), tmp_path / "q.onnx", activations="static", data=data())
    for run in (
        sb.Session(tmp_path / "q.onnx").run(None, FEEDS),
        peer_run(tmp_path / "q.onnx", FEEDS, exact=True),
    ):
        np.testing.assert_allclose(run[0][0, :2, 0, 0], [5, -4.5], atol=0.1)


def test_padded_positions_and_empty_tensors_stay_out_of_calibration(save, tmp_path):
    source = save(
        build(
            "(float[n, t, 16] x, int64[n, t] attention_mask) => (float[] y) { y = MatMul(x, w) }",
            w=normal(16, 8),
        )
    )
    x, mask = normal(20, 6, 16), np.ones((20, 6), np.int64)
    padded = {
        "x": np.concatenate([x, np.full_like(x, 1e6)], 1),
        "attention_mask": np.concatenate([mask, 0 * mask], 1),
    }
    empty = {"x": x[:, :0], "attention_mask": mask[:, :0]}
    for number, batches in enumerate([[{"x": x, "attention_mask": mask}], [empty, padded]]):
        sb.quantize_model(source, tmp_path / f"{number}.onnx", "int8", "static", batches)
    assert (tmp_path / "0.onnx").read_bytes() == (tmp_path / "1.onnx").read_bytes()
    assert operators(sb.Session(tmp_path / "0.onnx")) == ["QuantizeLinear", "IntegerLinear"]


def test_missing_wrong_or_scarce_data_is_explained(tmp_path, caplog):
    source, output = cnn.export("residual", tmp_path / "float.onnx"), tmp_path / "q.onnx"
    for given, message in [
        (None, "static activations need data.*folder of images"),
        ([], "data is empty"),
        (
            [{"x": normal(2, 24, 24, 3)}],
            r"\[2, 24, 24, 3\]; the model takes 'x' as float32 \[batch, 3",
        ),
        ([{"x": np.nan * normal(2, 3, 24, 24)}], "'x' holds NaN or infinity"),
    ]:
        with pytest.raises(ValueError, match=message):
            sb.quantize_model(source, output, activations="static", data=given)
    with pytest.raises(ValueError, match="need data to calibrate"):
        sb.quantize_model(source, output, rules=sb.Rule(".*", (), "int8", "uint8", None, True))
    assert not output.exists()
    caplog.clear()
    with caplog.at_level(logging.WARNING, "samebits"):
        sb.quantize_model(source, output, activations="static", data=[FEEDS])
    assert "only 6 samples" in caplog.text
    with pytest.raises(sb.ModelError, match="already quantized"):
        sb.quantize_model(output, tmp_path / "again.onnx")
