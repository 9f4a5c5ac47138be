"""int4 weights, and scales for each tile of a row."""

import numpy as np
import onnx
import pytest
from onnx import numpy_helper
from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

import samebits as sb
from exact import f32, tiled_product
from support import assert_same_bytes, build, cosine, normal, operators, peer_run


def dense(depth, columns):
    return build(
        f"(float[n, {depth}] x) => (float[n, {columns}] y) {{ p = MatMul(x, w) y = Add(p, b) }}",
        w=normal(depth, columns) + f32(0.3),
        b=normal(columns),
    )


def stored(path):
    """The weight's codes less their zero points, and a scale for each, read by ONNX's own code."""
    model = onnx.load(path)
    arrays = {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    (node,) = (node for node in model.graph.node if node.op_type == "DequantizeLinear")
    block = onnx.helper.get_node_attr_value(node, "block_size")
    codes = arrays[node.input[0]].astype(np.int64)
    zeros = arrays.get("w.zero_point", np.zeros_like(arrays["w.scale"])).astype(np.int64)
    zeros, scales = (
        np.repeat(x, block, 1)[:, : codes.shape[1]] for x in (zeros, arrays["w.scale"])
    )
    return codes - zeros, scales.astype(f32)


@pytest.mark.parametrize(("depth", "columns"), [(96, 7), (1120, 83)])
@pytest.mark.parametrize(
    ("qtype", "tile", "weights", "activations"),
    [
        ("int4", None, "mse", "absmax"),
        ("int4", 64, "minmax", "absmax"),
        ("int4", None, "absmax", "minmax"),
        ("int8", 64, "absmax", "absmax"),
        ("int8", 32, "minmax", "minmax"),
    ],
)
def test_a_tiled_layer_equals_exact_arithmetic(
    save, tmp_path, depth, columns, qtype, tile, weights, activations
):
    path, rule = (
        tmp_path / "q.onnx",
        sb.Rule(".*", (), qtype, "int8", tile, False, weights, activations),
    )
    sb.quantize_model(save(dense(depth, columns)), path, rules=[rule])
    onnx.checker.check_model(path, full_check=True)
    x = normal(71, depth)
    x[0], x[1], x[2, :32] = 0, -1, 1e4
    expected = tiled_product(
        x, *stored(path), 32 if qtype == "int4" else tile, activations
    ) + normal(columns)
    for backend in sb.backends():
        session = sb.Session(path, 2, backend=backend)
        assert operators(session) == ["Linear"]
        for rows in (1, 2, 3, 71):
            assert_same_bytes(session.run(None, {"x": x[-rows:]})[0], expected[-rows:])
    np.testing.assert_allclose(peer_run(path, {"x": x[3:]})[0], expected[3:], atol=1e-3)
    x[5, 40] = np.inf
    assert np.isnan(session.run(None, {"x": x})[0]).all(1).nonzero()[0].tolist() == [5]


def test_int4_takes_four_and_a_half_bits_and_searching_beats_absmax(save, tmp_path):
    source, errors = save(dense(512, 512)), {}
    for method in ("absmax", "mse"):
        rule = sb.Rule(weight_qtype="int4", act_qtype="int8", weight_calibration_method=method)
        sb.quantize_model(source, tmp_path / f"{method}.onnx", rules=rule)
        codes, scales = stored(tmp_path / f"{method}.onnx")
        errors[method] = np.square(codes * scales - normal(512, 512).T - 0.3).sum()
    assert errors["mse"] < 0.85 * errors["absmax"]
    report = sb.quantize_model(source, tmp_path / "default.onnx", "int4")
    assert (tmp_path / "default.onnx").read_bytes() == (tmp_path / "mse.onnx").read_bytes()
    assert report.output_bytes < 512 * 512 * 4.5 / 8 + 6000
    types = {tensor.data_type for tensor in onnx.load(report.output).graph.initializer}
    assert onnx.TensorProto.INT4 in types


@pytest.mark.parametrize("qtype", ["int8", "int4"])
@pytest.mark.parametrize("data", [None, [{"ids": np.arange(200)}]])
def test_a_table_and_its_transpose_are_stored_once(save, tmp_path, qtype, data):
    model = build(
        "(int64[n] ids) => (float[n, 200] y) { x = Gather(t, ids) h = Mul(x, g) y = MatMul(h, u) }",
        t=normal(200, 64),
        u=normal(200, 64).T.copy(),
        g=np.where(np.arange(64) == 3, 30, 1).astype(f32),
    )
    path, feeds = tmp_path / "q.onnx", {"ids": np.array([3, 199, 0])}
    sb.quantize_model(save(model), path, data=data, rules=sb.Rule(".*", (), qtype, "int8"))
    assert sum(np.prod(t.dims) == 200 * 64 for t in onnx.load(path).graph.initializer) == 1
    session = sb.Session(path)
    assert {"Embedding", "Linear"} <= set(operators(session))
    (ours,) = session.run(None, feeds)
    assert cosine(ours, peer_run(model, feeds)[0]).min() > (0.999 if qtype == "int8" else 0.95)
    np.testing.assert_allclose(ours, peer_run(path, feeds)[0], atol=1e-3)


@pytest.mark.parametrize("level", [0, 4])
@pytest.mark.parametrize(
    ("bits", "block", "symmetric"), [(4, 32, True), (4, 128, False), (4, 16, False), (8, 32, True)]
)
def test_matmul_nbits_agrees_with_onnx_runtime(save, bits, block, symmetric, level):
    quantizer = MatMulNBitsQuantizer(
        dense(300, 40), bits=bits, block_size=block, is_symmetric=symmetric, accuracy_level=level
    )
    quantizer.process()
    path, feeds = save(quantizer.model.model), {"x": normal(5, 300)}
    session = sb.Session(path)
    assert session._core.nodes()[-1][2] == (f"int{bits}" if level else "float32")
    tolerance = 0.9999 if level else 1 - 1e-10
    assert (
        cosine(session.run(None, feeds)[0], peer_run(path, feeds, exact=True)[0]).min() > tolerance
    )


def test_only_dequantizing_may_read_four_bits(save):
    model = build("(float[2] x) => (int8[] y) { y = QuantizeLinear(x, s, z) }", s=1.0)
    model.graph.initializer.append(onnx.helper.make_tensor("z", onnx.TensorProto.INT4, [], [0]))
    with pytest.raises(sb.ModelError, match="'z' is INT4"):
        sb.Session(save(model))
