"""Files that ONNX Runtime and NNCF quantized run on integer kernels, and agree with the former."""

import numpy as np
import onnx
import onnxruntime
import pytest
from onnxruntime import quantization

import cnn
import samebits as sb
from exact import random_codes
from support import assert_matches_peer, assert_same_bytes, build, cosine, normal, operators

FEEDS = {"x": cnn.images(6, seed=99)}
INT8, UINT8 = quantization.QuantType.QInt8, quantization.QuantType.QUInt8
FORMAT = quantization.QuantFormat


@pytest.fixture(scope="module", params=cnn.NETWORKS)
def network(request, tmp_path_factory):
    """As tools want it: with batch norm folded."""
    folder = tmp_path_factory.mktemp(request.param)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_BASIC
    options.optimized_model_filepath = str(folder / "folded.onnx")
    onnxruntime.InferenceSession(cnn.export(request.param, folder / "float.onnx"), options)
    model = onnx.load(folder / "folded.onnx")
    del model.opset_import[1:]
    onnx.save(model, folder / "folded.onnx")
    return folder / "folded.onnx"


class Reader(quantization.CalibrationDataReader):
    def __init__(self):
        self.batches = ({"x": cnn.images(4, seed)} for seed in range(4))

    def get_next(self):
        return next(self.batches, None)


def exact_peer(path):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    return onnxruntime.InferenceSession(path, options).run(None, FEEDS)[0]


def check(path, float_layers=()):
    session = sb.Session(path)
    (ours,), theirs = session.run(None, FEEDS), exact_peer(path)
    assert cosine(ours.reshape(6, -1), theirs.reshape(6, -1)).min() > 0.9995
    for op, name, precision, *_ in session._core.nodes():
        if "Conv" in op or "MatMul" in op or op in ("Linear", "IntegerLinear"):
            assert precision in ("int8", "uint8") or any(part in name for part in float_layers)
    assert_same_bytes(sb.Session(path, 2, backend="portable").run(None, FEEDS)[0], ours)
    return operators(session)


@pytest.mark.parametrize("per_channel", [False, True])
@pytest.mark.parametrize("activations", [INT8, UINT8])
def test_qdq_files_stay_in_integers(network, tmp_path, per_channel, activations):
    path = tmp_path / "qdq.onnx"
    quantization.quantize_static(
        network, path, Reader(), FORMAT.QDQ, per_channel=per_channel, activation_type=activations
    )
    found = check(path)
    assert found.count("QuantizeLinear") == found.count("DequantizeLinear") == 1


def test_files_of_qlinear_operators_run(network, tmp_path):
    path = tmp_path / "operators.onnx"
    quantization.quantize_static(
        network, path, Reader(), FORMAT.QOperator, activation_type=UINT8, weight_type=UINT8
    )
    assert "QLinearConv" in {node.op_type for node in onnx.load(path).graph.node}
    check(path, float_layers=["ConvTranspose"])


def test_dynamically_quantized_files_run(network, tmp_path):
    quantization.quantize_dynamic(network, tmp_path / "dynamic.onnx", weight_type=UINT8)
    assert "DynamicQuantizeLinear" in check(tmp_path / "dynamic.onnx", ["ConvTranspose"])


def test_nncf_files_run(network, tmp_path, monkeypatch):
    monkeypatch.setenv("NNCF_CI", "1")  # or it reports its use over the network
    import nncf

    data = nncf.Dataset([{"x": cnn.images(4, seed)} for seed in range(4)])
    onnx.save(nncf.quantize(onnx.load(network), data, subset_size=4), tmp_path / "nncf.onnx")
    check(tmp_path / "nncf.onnx", float_layers=["gate"])  # NNCF leaves the gate's inputs in float


@pytest.mark.parametrize(
    ("call", "fused"),
    [
        ("QLinearAdd(a, s, z, b, t, z, u, z)", "QuantizedAdd"),
        ("QLinearMul(a, s, z, b, t, z, u, z)", "QuantizedMul"),
        ("QLinearConcat<axis=1>(u, z, a, s, z, b, t, z)", "Concat"),
        ("QLinearSigmoid(a, s, z, t, z)", "Lookup"),
        ("QLinearGlobalAveragePool<channels_last=0>(a, s, z, t, z)", "GlobalAveragePool"),
        ("QLinearGlobalAveragePool<channels_last=1>(a, s, z, t, z)", "GlobalAveragePool"),
        ("QGemm<transB=1>(m, s, z, w, t, z, bias, u, z)", "IntegerLinear"),
    ],
)
@pytest.mark.parametrize("dtype", ["uint8", "int8"])
def test_each_operator_of_onnx_runtime_is_within_a_code_of_it(tmp_path, call, fused, dtype):
    model = build(
        f"({dtype}[2,6,5,4] a, {dtype}[2,6,5,4] b, {dtype}[3,8] m) => ({dtype}[] y)"
        f"{{ y = com.microsoft.{call} }}",
        s=0.02,
        t=0.007,
        u=0.04,
        z=np.array(30, dtype),
        w=random_codes((5, 8), dtype).int_repr(),
        bias=(normal(5) * 5000).astype(np.int32),
    )
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    onnx.save(model, tmp_path / "model.onnx")
    shapes = {"a": (2, 6, 5, 4), "b": (2, 6, 5, 4), "m": (3, 8)}
    feeds = {
        name: random_codes(shape, dtype, seed=ord(name)).int_repr()
        for name, shape in shapes.items()
    }
    found = operators(assert_matches_peer(tmp_path / "model.onnx", feeds, tolerance=1))
    assert fused in found
    assert "DequantizeLinear" not in found


def test_float_networks_match_and_stay_channels_last(network):
    found = operators(assert_matches_peer(network.with_name("float.onnx"), FEEDS, 1e-4))
    assert found.count("Transpose") <= 2
    assert "Conv" not in found
