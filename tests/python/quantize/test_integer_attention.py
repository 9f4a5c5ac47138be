"""New files attend in integers and take the coarse GELU, in the same bytes however tokens come."""

import numpy as np
import onnx
import onnxruntime
import pytest

import families
import samebits as sb
from samebits import _core
from support import assert_same_bytes, build, normal, peer_run, with_a_layer

pytestmark = pytest.mark.filterwarnings("ignore")

ATTENTION = """
(float[b, QUERY, 21] q, float[b, 3, 21, s] k, float[b, 3, s, 40] v, float[b, 1, t, s] mask)
    => (float[b, 3, t, 40] y) {
    products = MatMul(q, k)
    scores = Mul(products, scale)
    masked = Add(scores, mask)
    weights = Softmax(masked)
    is_nan = IsNaN(weights)
    safe = Where(is_nan, zero, weights)
    y = MatMul(safe, v)
}
"""


def functions(path):
    return {function.name for function in onnx.load(path).functions}


def attention_files(save, tmp_path, query=(3, 37)):
    mask = normal(2, 1, 37, 150)
    mask[0, 0, 5] = mask[1, 0, :, 140:] = -np.inf
    feeds = {"q": normal(2, *query, 21), "k": normal(2, 3, 21, 150), "mask": mask}
    feeds["v"] = normal(2, 3, 150, 40) * np.exp(normal(2, 3, 150, 1))
    text = ATTENTION.replace("QUERY", str(query)[1:-1])
    model, feeds = with_a_layer(build(text, scale=0.4, zero=0.0), feeds)
    sb.quantize_model(source := save(model), path := tmp_path / "int8.onnx")
    return source, path, feeds


def test_the_kernel_computes_what_the_files_function_says(save, tmp_path):
    source, path, feeds = attention_files(save, tmp_path)
    assert "IntegerAttention" in functions(path)
    ours = sb.Session(path).run(["y"], feeds)[0]
    exact, described = (peer_run(each, feeds)[0] for each in (source, path))
    assert not ours[0, :, 5].any() and not described[0, :, 5].any()
    rounding = np.linalg.norm(described - exact)
    assert rounding < 1.5e-3 * np.linalg.norm(exact)
    assert np.linalg.norm(ours - described) < rounding / 4


@pytest.mark.parametrize("query", [(1, 37), (3, 1)])
def test_a_query_that_broadcasts_stays_in_float(query, save, tmp_path):
    source, path, feeds = attention_files(save, tmp_path, query)
    assert "IntegerAttention" not in functions(path)
    assert_same_bytes(*(sb.Session(each).run(["y"], feeds)[0] for each in (path, source)))


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, {"IntegerAttention", "CoarseGelu"}),
        ({"attention": "float32"}, {"GroupedAttention", "CoarseGelu"}),
        ({"activations": "float"}, {"GroupedAttention"}),
        ({"activations": "float", "attention": "int16"}, {"IntegerAttention"}),
    ],
)
def test_the_options_decide_the_arithmetic(options, expected, tmp_path):
    families.save("bert", tmp_path / "float", "")
    sb.quantize_model(tmp_path / "float", path := tmp_path / "int8.onnx", cures="none", **options)
    assert {name for name in functions(path) if name.endswith(("Attention", "Gelu"))} == expected


def test_an_unknown_attention_or_one_for_gguf_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"attention is 'int4'.*int16"):
        sb.quantize_model("absent", tmp_path / "out", attention="int4")
    with pytest.raises(ValueError, match="attention is for ONNX"):
        sb.quantize_model("absent", tmp_path / "out.gguf", attention="int16")


def test_the_coarse_gelu_is_its_function_and_near_the_exact_one(save, tmp_path):
    text = "(float[n, 8] x) => (float[n, 8] y) { active = Gelu(x) y = MatMul(active, w) }"
    sb.quantize_model(source := save(build(text, w=normal(8, 8))), path := tmp_path / "int8.onnx")
    feeds = {"x": np.linspace(-9, 9, 8000, dtype=np.float32).reshape(-1, 8)}

    def exposed(file):
        model = onnx.load(file)
        (gelu,) = (node for node in model.graph.node if node.op_type.endswith("Gelu"))
        model.graph.output[0].name = gelu.output[0]
        return model

    ours = sb.Session(save(exposed(path))).run(None, feeds)[0]
    np.testing.assert_allclose(ours, peer_run(exposed(path), feeds)[0], rtol=0, atol=1e-6)
    assert 1e-5 < np.abs(ours - peer_run(exposed(source), feeds)[0]).max() < 1.7e-4


@pytest.mark.parametrize(
    ("family", "cache", "function"),
    [
        ("olmo2", "float32", "IntegerAttention"),
        ("phi3", "int8", "Int8CacheAttention"),
        ("gemma2", "float32", "CappedIntegerAttention"),
        ("gemma2-27b", "int8", "CappedInt8CacheAttention"),
    ],
)
def test_logits_are_the_same_from_pages_in_any_pieces(family, cache, function, tmp_path):
    families.save(family, tmp_path / "float")
    options = {"activations": "float", "attention": "int16", "cures": "none", "cache": cache}
    sb.quantize_model(tmp_path / "float", folder := tmp_path / "int8", **options)
    assert function in functions(folder / "model.onnx")
    session = sb.Session(folder)
    whole = families.logits(session)
    # Its optimizer would round the layers' inputs too.
    plain = onnxruntime.SessionOptions()
    plain.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    described = onnxruntime.InferenceSession(folder / "model.onnx", plain).run(
        ["logits"], families.feeds_for(session)
    )[0][0]
    families.assert_close(whole, described, 1e-3 if cache == "float32" else 2e-2)
    for backend in sb.backends():
        decoder = sb.Generator(folder, threads=3, backend=backend)._core
        state, pieces = _core.DecoderState(), np.split(families.IDS[0], [1, 4, 5, 67, 128, 129])
        paged = [decoder.feed(state, piece.tolist(), len(piece)) for piece in pieces]
        assert_same_bytes(np.concatenate(paged), whole)
