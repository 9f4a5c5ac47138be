import os

import numpy as np
import onnx
import pytest

import samebits as sb
from support import DATA, assert_matches_peer, assert_same_bytes, build, normal, peer_run

FEEDS = {"x": normal(2, 40)}


def layer(opset=21):
    return build(
        "(float[n, 40] x) => (float[n, 30] y) { y = MatMul(x, w) }", opset, w=normal(40, 30)
    )


def refusal(path):
    with pytest.raises(sb.ModelError) as caught:
        sb.Session(path)
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "empty"),
        (layer().SerializeToString()[:2000], "truncated"),
        (b"<!DOCTYPE html><html>not found</html>", "not an ONNX file"),
        (b"PK\x03\x04archive/data.pkl", "PyTorch checkpoint"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n", "git lfs pull"),
    ],
    ids=["empty", "truncated", "html", "zip", "lfs"],
)
def test_a_file_that_is_no_model_is_explained(tmp_path, content, message):
    (tmp_path / "m.onnx").write_bytes(content)
    assert message in refusal(tmp_path / "m.onnx")


def test_a_missing_file_a_pipe_and_an_empty_folder_are_explained(tmp_path):
    assert "no file or folder" in refusal(str(tmp_path / "absent.onnx"))
    assert "has no model.onnx" in refusal(tmp_path)
    os.mkfifo(tmp_path / "pipe")
    assert "not a regular file" in refusal(tmp_path / "pipe")


def test_unsupported_operators_are_listed_together(save):
    model = build(
        "(float[2, 2] x) => (float[] y) { a = Det(x) b = Det(x) c = Col2Im(a) "
        "y = local.Mystery(b, c) }"
    )
    assert "Col2Im, Det (2 nodes), local.Mystery" in refusal(save(model))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = Relu(z) z = Relu(y)", "cycle"),
        ("y = Relu(ghost)", "'ghost' is used but never defined"),
        ("y = Relu(x) y = Tanh(x)", "'y' is defined twice"),
        ("y = Add(x)", "1 inputs"),
        ("y = Transpose<perm=[0, 0]>(x)", "given twice"),
        ("y = MatMul(x, x)", "cannot be multiplied"),
    ],
)
def test_an_invalid_graph_is_explained(save, body, message):
    assert message in refusal(save(build(f"(float[2, 3] x) => (float[] y) {{ {body} }}")))


def test_every_opset_from_7_to_the_current_one_loads(save):
    expected = peer_run(layer(), FEEDS)[0]
    for opset in range(7, onnx.defs.onnx_opset_version() + 1):
        np.testing.assert_allclose(
            sb.Session(save(layer(opset))).run(None, FEEDS)[0], expected, atol=1e-5
        )
    assert "MatMul in opset 6" in refusal(save(layer(6)))


def test_nodes_out_of_order_typed_data_and_weights_listed_as_inputs(save):
    model = build(
        """(float[n, 2] x, float[2] b) => (float[] y)
        <float[2] b = {1.5, -2}, int32[2] k = {-3, 4}, float16[1] h = {15360}>
        { y = Sum(x, b, f, g) f = Cast<to=1>(k) g = Cast<to=1>(h) }"""
    )
    assert_matches_peer(save(model), {"x": normal(3, 2)})


def test_local_functions_are_inlined_with_their_attributes(save):
    model = build(
        """(float[n, 40] x) => (float[] y)
        { a = local.Spread<along=0>(x) y = local.Spread<along=1>(a) }
        <domain: "local", opset_import: ["": 21]>
        Spread<along>(v) => (w) { t = Add(v, v) w = Softmax<axis: int = @along>(t) }"""
    )
    assert_matches_peer(save(model), FEEDS)


def with_external_data(folder, location="weights.bin"):
    folder.mkdir(exist_ok=True)
    onnx.save(layer(), folder / "m.onnx", save_as_external_data=True, location="weights.bin")
    model = onnx.load(folder / "m.onnx", load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    (folder / "m.onnx").write_bytes(model.SerializeToString())
    return folder / "m.onnx"


def test_external_data_is_read_and_missed(tmp_path):
    path = with_external_data(tmp_path)
    assert_matches_peer(path, FEEDS)
    os.truncate(tmp_path / "weights.bin", 100)
    assert "has 100 bytes" in refusal(path)
    (tmp_path / "weights.bin").unlink()
    assert "weights.bin' is missing" in refusal(path)


@pytest.mark.parametrize("way", ["relative", "absolute", "link"])
def test_external_data_outside_the_folder_is_refused(tmp_path, way):
    outside = tmp_path / "elsewhere.bin"
    location = {"relative": "../elsewhere.bin", "absolute": str(outside), "link": "weights.bin"}[
        way
    ]
    path = with_external_data(tmp_path / "model", location)
    (path.parent / "weights.bin").rename(outside)
    (path.parent / "weights.bin").symlink_to(outside)
    assert "outside the model's folder" in refusal(path)


def test_the_hub_caches_links_work(tmp_path):
    blobs = with_external_data(tmp_path / "blobs").parent
    (tmp_path / "snapshot").mkdir()
    for name in ("m.onnx", "weights.bin"):
        (tmp_path / "snapshot" / name).symlink_to(blobs / name)
    assert sb.Session(tmp_path / "snapshot").run(None, FEEDS)[0].shape == (2, 30)


def test_a_session_outlives_its_file(save):
    path = save(
        build("(float[9000] x) => (float[] y) { y = Add(x, w) }", w=normal(9000)),
        save_as_external_data=True,
        location="w",
    )
    session = sb.Session(path)
    os.truncate(path.with_name("w"), 0)
    assert_same_bytes(session.run(None, {"x": normal(9000)})[0], 2 * normal(9000))


def test_damaged_bytes_load_or_raise_but_never_crash(tmp_path):
    original = np.fromfile(DATA / "encoder-int8-v1.onnx", np.uint8)
    rng = np.random.default_rng(0)
    outcomes = set()
    for _ in range(1500):
        damaged = original.copy()
        damaged[rng.integers(len(damaged))] = rng.integers(256)
        damaged.tofile(tmp_path / "m.onnx")
        try:
            session = sb.Session(tmp_path / "m.onnx", threads=1)
            session.run(
                None, {port.name: np.ones((2, 3), np.int64) for port in session.get_inputs()}
            )
            outcomes.add("ran")
        except sb.Error:
            outcomes.add("refused")
    assert outcomes == {"ran", "refused"}
