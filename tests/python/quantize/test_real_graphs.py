"""Forms that real files have, and that trip quantizers up."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper
from onnxruntime.quantization import quantize_dynamic

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, cosine, normal, peer_run

WEIGHT = np.float32(np.float16(normal(64, 48)))


@pytest.fixture
def quantized(save, tmp_path):
    def quantize(model, **options):
        report = sb.quantize_model(save(model), tmp_path / "q.onnx", **options)
        onnx.checker.check_model(report.output, full_check=True)
        return report

    return quantize


@pytest.mark.parametrize("way", ["Transpose", "Cast", "Identity", "Constant", "input"])
def test_a_weight_is_quantized_however_it_reaches_its_product(quantized, way):
    step = {"Transpose": "Transpose(s)", "Cast": "Cast<to = 1>(s)"}.get(way, "Identity(s)")
    stored = {"Transpose": WEIGHT.T, "Cast": np.float16(WEIGHT)}.get(way, WEIGHT)
    ports = "float[n, 64] x" + ", float[64, 48] s" * (way == "input")
    model = build(f"({ports}) => (float[n, 48] y) {{ w = {step} y = MatMul(x, w) }}", s=stored)
    if way == "Constant":
        node = helper.make_node("Constant", [], ["s"], value=model.graph.initializer.pop())
        model.graph.node.insert(0, node)
    x = normal(3, 64)
    (y,) = sb.Session(quantized(model).output).run(None, {"x": x})
    assert_same_bytes(y, sb.linear(x, sb.quantize(WEIGHT.T, axis=0)))


def test_a_table_that_is_tied_to_a_layer_is_stored_once(quantized):
    text = """(int64[n] ids) => (float[n, 2000] y) {
        rows = Gather(table, ids) columns = Transpose(table) y = MatMul(rows, columns)
    }"""
    table, ids = normal(2000, 128), np.array([5, 1999])
    report = quantized(build(text, table=table))
    assert [layer.weights for layer in report.layers] == ["int8", "int8"]
    assert report.output_bytes < 0.27 * report.input_bytes
    codes = sb.quantize(table, axis=0)
    (y,) = assert_matches_peer(report.output, {"ids": ids}, 1e-3).run(None, {"ids": ids})
    assert_same_bytes(y, sb.linear(codes.dequantize()[ids], codes))


def test_a_model_that_is_mostly_its_table_shrinks_to_a_quarter(quantized):
    text = "(int64[n] ids) => (float[n, 48] y) { rows = Gather(table, ids) y = MatMul(rows, w) }"
    report = quantized(build(text, table=normal(5000, 384), w=normal(384, 48)))
    assert report.output_bytes < 0.26 * report.input_bytes


def test_constant_nodes_of_over_2_gb_are_saved_as_external_data(tmp_path):
    count = 2**28 + 1  # each of two tensors; the file that holds them is sparse
    text = """(int64[n] at, float[n, 64] x) => (float[n] y, float[n, 48] z) {
        p = Gather(a, at) q = Gather(b, at) y = Sub(p, q) z = MatMul(x, w)
    }"""
    model = build(text, w=WEIGHT)
    with (tmp_path / "stored").open("wb") as file:
        for index, name in enumerate("ab"):
            file.seek(4 * ((index + 1) * count - 1))
            file.write(np.float32([7, 2][index]).tobytes())
            tensor = TensorProto(data_type=TensorProto.FLOAT, dims=[count], data_location=1)
            place = {"location": "stored", "offset": 4 * index * count, "length": 4 * count}
            for key, value in place.items():
                tensor.external_data.add(key=key, value=str(value))
            model.graph.node.insert(0, helper.make_node("Constant", [], [name], value=tensor))
    (tmp_path / "float.onnx").write_bytes(model.SerializeToString())
    report = sb.quantize_model(tmp_path / "float.onnx", tmp_path / "out")
    data = tmp_path / "out/model.onnx.data"
    try:
        assert data.stat().st_size > 2**31 and (tmp_path / "out/model.onnx").stat().st_size < 10**4
        onnx.checker.check_model(report.output)
        feeds = {"at": np.array([0, -1]), "x": normal(2, 64)}
        y, z = peer_run(report.output, feeds)
        assert y.tolist() == [0, 5] and cosine(z, feeds["x"] @ WEIGHT).min() > 0.999
    finally:
        data.unlink()  # pytest keeps its last folders


@pytest.mark.parametrize("batch", [1, "n"])
def test_a_reshape_with_the_batch_fixed_at_1_is_fed_one_sample_at_a_time(
    quantized, tmp_path, batch
):
    text = f"""(float[{batch}, 8, 8] x) => (float[1, 48] y) {{
        row = Reshape(x, shape) y = MatMul(row, w)
    }}"""
    x = normal(32, 8, 8)
    x[-1] *= 4  # which only a range from every sample holds
    np.savez(tmp_path / "data.npz", x=x)
    model = build(text, w=WEIGHT, shape=np.array([1, 64]))
    report = quantized(model, activations="static", data=tmp_path / "data.npz")
    (y,) = sb.Session(report.output).run(None, {"x": x[-1:]})
    assert cosine(y, x[-1].ravel() @ WEIGHT) > 0.999


@pytest.mark.parametrize("activations", ["dynamic", "static"])
def test_a_depthwise_convolution_of_opset_11_gets_a_scale_for_each_channel(quantized, activations):
    text = "(float[n, 16, 9, 9] x) => (float[n, 16, 7, 7] y) { y = Conv<group = 16>(x, w) }"
    weight = normal(16, 1, 3, 3) * np.logspace(-3, 0, 16, dtype=np.float32)[:, None, None, None]
    model, feeds = build(text, 11, w=weight), {"x": normal(20, 16, 9, 9)}
    report = quantized(model, activations=activations, data=[feeds])
    assert [layer.weights for layer in report.layers] == ["int8"]
    expected = peer_run(model, feeds)[0].swapaxes(0, 1).reshape(16, -1)
    for (y,) in (sb.Session(report.output).run(None, feeds), peer_run(report.output, feeds)):
        assert cosine(y.swapaxes(0, 1).reshape(16, -1), expected).min() > 0.999


def test_another_tools_quantized_file_runs_and_is_not_quantized_again(save, tmp_path):
    text = "(float[n, 64] x) => (float[n, 48] y) { y = MatMul(x, w) }"
    quantize_dynamic(save(build(text, w=WEIGHT)), tmp_path / "theirs.onnx")
    x = normal(3, 64)
    assert (
        cosine(sb.Session(tmp_path / "theirs.onnx").run(None, {"x": x})[0], x @ WEIGHT).min()
        > 0.999
    )
    with pytest.raises(sb.ModelError, match="already quantized"):
        sb.quantize_model(tmp_path / "theirs.onnx", tmp_path / "twice.onnx")
