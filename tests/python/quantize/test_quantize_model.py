import numpy as np
import onnx
import pytest

import samebits as sb
from support import assert_same_bytes, build, cosine, normal, operators, peer_run, token_feeds


def dense(weight, **more):
    return build(
        "(float[n, k] x) => (float[n, m] y) { y = Gemm<transB=1>(x, w, b) }",
        w=weight,
        b=normal(len(weight)),
        **more,
    )


def test_minilm_shrinks_stays_valid_and_runs_in_onnx_runtime(minilm, minilm_int8):
    path = minilm_int8 / "model.onnx"
    assert path.stat().st_size <= 0.27 * minilm.stat().st_size
    onnx.checker.check_model(path, full_check=True)
    feeds = token_feeds([40, 40], 30522)
    assert cosine(sb.Session(path).run(None, feeds)[0], peer_run(path, feeds)[0]).min() >= 0.995


def test_eager_calls_session_and_the_files_own_function_give_the_same_bytes(save, tmp_path):
    weight = np.random.default_rng(0).uniform(-1, 1, (70, 300)).astype(np.float32)
    sb.quantize_model(save(dense(weight)), tmp_path / "q.onnx")
    x = normal(20, 300)
    x[0], x[1] = 0, 1
    expected = sb.linear(x, sb.quantize(weight, axis=0), normal(70))
    assert_same_bytes(sb.Session(tmp_path / "q.onnx").run(None, {"x": x})[0], expected)
    assert_same_bytes(peer_run(tmp_path / "q.onnx", {"x": x})[0], expected)


def test_after_an_activation_a_token_gets_a_zero_point(save, tmp_path):
    weight, x = normal(300, 70), normal(20, 300)
    x[0], x[1], x[2, 5] = 0, 1, np.nan
    model = build(
        "(float[n, 300] x) => (float[n, 70] y, float[n, 300] g) { g = Gelu(x) y = MatMul(g, w) }",
        w=weight,
    )
    assert sb.quantize_model(save(model), tmp_path / "q.onnx").layers[0].affine
    codes = sb.quantize(weight, axis=1)
    for y, g in (
        sb.Session(tmp_path / "q.onnx").run(None, {"x": x}),
        peer_run(tmp_path / "q.onnx", {"x": x}),
    ):
        assert np.isnan(y[2]).all()
        rows = sb.quantize(np.delete(g, 2, 0), "uint8", axis=0, calibration="minmax")
        sums = (rows.int_repr() - rows.zero_point[:, None]) @ codes.int_repr().astype(np.int64)
        assert_same_bytes(
            np.delete(y, 2, 0), sums.astype(np.float32) * (rows.scale[:, None] * codes.scale)
        )


def test_a_table_of_masks_stays_in_float(save, tmp_path):
    table = normal(10, 16)
    table[:, 0] = -1e4
    with pytest.raises(sb.ModelError, match="most of its values would round to 0"):
        sb.quantize_model(
            save(build("(int64[n] i) => (float[n, 16] y) { y = Gather(t, i) }", t=table)),
            tmp_path / "q.onnx",
        )


def test_an_embedding_has_a_scale_for_each_row(save, tmp_path):
    table = normal(50, 16) * np.logspace(-3, 3, 50, dtype=np.float32)[:, None]
    sb.quantize_model(
        save(build("(int64[n] i) => (float[n, 16] y) { y = Gather(t, i) }", t=table)),
        tmp_path / "q.onnx",
    )
    feeds = {"i": np.array([0, 49, -1, 7])}
    expected = sb.quantize(table, axis=0).dequantize()[feeds["i"]]
    assert_same_bytes(sb.Session(tmp_path / "q.onnx").run(None, feeds)[0], expected)
    assert_same_bytes(peer_run(tmp_path / "q.onnx", feeds)[0], expected)

    edited = onnx.load(tmp_path / "q.onnx")
    edited.functions[0].node[-1].op_type = "Add"
    session = sb.Session(save(edited))
    assert "Embedding" not in operators(session)
    assert_same_bytes(session.run(None, feeds)[0], peer_run(edited, feeds)[0])


def test_shared_weights_aliased_outputs_and_stale_shapes_give_a_valid_file(save, tmp_path):
    model = build(
        """(float[n, 64] value)
        => (float[n, 5] y, float[n, 64] same, float[n, 64] through, float[2] k)
        <float[2] k = {1, 2}>
        { a = MatMul(value, w) y = MatMul(a, w) same = Identity(y) through = Identity(value) }""",
        w=normal(64, 64),
    )
    report = sb.quantize_model(save(model), tmp_path / "q.onnx")
    onnx.checker.check_model(tmp_path / "q.onnx", full_check=True)
    assert [layer.weights for layer in report.layers] == ["int8", "int8"]
    assert (
        sum(tensor.dims == [64, 64] for tensor in onnx.load(tmp_path / "q.onnx").graph.initializer)
        == 1
    )
    feeds = {"value": normal(3, 64)}
    for ours, theirs in zip(
        sb.Session(tmp_path / "q.onnx").run(None, feeds),
        peer_run(tmp_path / "q.onnx", feeds),
        strict=True,
    ):
        assert_same_bytes(ours, theirs)


def test_the_report_measures_cosine_on_data_and_says_what_stayed_float(save, tmp_path):
    model = build(
        "(float[n, 200] x) => (float[] y) { a = MatMul(x, w) t = Transpose(a) y = Mul(v, t) }",
        w=normal(200, 100),
        v=normal(300, 100, 1),
    )
    report = sb.quantize_model(
        save(model), tmp_path / "q.onnx", data=[{"x": normal(9, 200)}]
    ).to_dict()
    assert report["output_bytes"] == (tmp_path / "q.onnx").stat().st_size
    assert 0.99 < report["cosine_min"] < report["cosine_mean"] < 1
    assert [(layer["weights"], layer["activations"]) for layer in report["layers"]] == [
        ("int8", "dynamic"),
        ("float", "float"),
    ]
    assert "not a matrix of a product" in report["layers"][1]["reason"]


def test_refusals_write_nothing(save, tmp_path, minilm_int8):
    source, output = save(dense(normal(4, 8))), tmp_path / "out"
    broken = save(dense(np.full((4, 8), np.inf, np.float32)))
    before = sorted(tmp_path.iterdir())
    with pytest.raises(sb.ModelError, match="already quantized"):
        sb.quantize_model(minilm_int8, output)
    with pytest.raises(sb.ModelError, match="NaN or infinity"):
        sb.quantize_model(broken, output)
    with pytest.raises(ValueError, match="weights is 'int9'"):
        sb.quantize_model(source, output, "int9")
    with pytest.raises(ValueError, match="'x' is missing"):
        sb.quantize_model(source, output, data=[{}])
    with pytest.raises(OSError, match=r"cannot read .*absent\.txt"):
        sb.quantize_model(source, output, data=tmp_path / "absent.txt")
    with pytest.raises(ValueError, match="also an input"):
        sb.quantize_model(source, source)
    with pytest.raises(ValueError, match="another model's config"):
        sb.quantize_model(source, minilm_int8)
    assert sorted(tmp_path.iterdir()) == before
