"""Each cure lowers the error that it is for, on samples that it has not seen."""

import numpy as np
import pytest

import samebits as sb
from support import build, normal, operators, peer_run

DEPTH = 96


@pytest.fixture
def error_of(save, tmp_path):
    weight = normal(DEPTH, 40)
    source = save(build("(float[n, 96] x) => (float[n, 40] y) { y = MatMul(x, w) }", w=weight))

    def measure(inputs, **options):
        path = tmp_path / "q.onnx"
        report = sb.quantize_model(source, path, data=[{"x": inputs[100:]}], **options)
        session = sb.Session(path)
        (y,) = session.run(None, {"x": inputs[:100]})
        assert operators(session) == ["Linear"]
        np.testing.assert_allclose(y, peer_run(path, {"x": inputs[:100]})[0], rtol=1e-4, atol=1e-3)
        assert set(options.get("cures", ())) <= set(report.layers[0].cures)
        return np.square(y - inputs[:100] @ weight).mean()

    return measure


def with_outliers():
    x = normal(500, DEPTH)
    x[:, 5] *= 40
    x[:, 70] += 90
    return x


def test_smoothing_moves_outliers_into_the_weights(error_of):
    assert error_of(with_outliers(), cures=["smooth"]) < error_of(with_outliers(), cures=[]) / 10


def test_tiles_confine_outliers(error_of):
    x = normal(500, DEPTH)
    x[:, 5] *= 100
    errors = [
        error_of(x, cures=[], rules=sb.Rule(".*", (), "int8", "int8", tile)) for tile in (None, 32)
    ]
    assert errors[1] < 0.7 * errors[0]


def test_bias_correction_removes_the_mean_error(error_of):
    x = normal(500, DEPTH) + 3
    assert error_of(x, weights="int4", cures=["bias"]) < error_of(x, weights="int4", cures=[]) / 5


@pytest.mark.parametrize("activations", ["dynamic", "float"])
def test_gptq_uses_correlations(error_of, activations):
    x = normal(500, 12) @ normal(12, DEPTH) + normal(500, DEPTH) / 10
    options = {"weights": "int4", "activations": activations}
    assert error_of(x, cures=["gptq"], **options) < error_of(x, cures=[], **options) / 4


@pytest.mark.parametrize("size", [0, 1e-30, 1, 1e12])
def test_a_singular_hessian_gives_no_nan(save, tmp_path, size):
    x = np.repeat(normal(64, 1), DEPTH, 1) * np.float32(size)
    x[:, ::3] = 0
    source = save(
        build("(float[n, 96] x) => (float[] y) { y = MatMul(x, w) }", w=normal(DEPTH, 40))
    )
    report = sb.quantize_model(source, tmp_path / "q.onnx", "int4", data=[{"x": x}], cures="gptq")
    assert report.cosine_min > 0.99
    assert np.isfinite(sb.Session(report.output).run(None, {"x": normal(4, DEPTH)})[0]).all()


def test_the_cured_file_is_the_same_on_every_backend_and_thread_count(save, tmp_path, machines):
    source = save(
        build("(float[n, 96] x) => (float[] y) { y = MatMul(x, w) }", w=normal(DEPTH, 300))
    )
    files = set()
    for _ in machines():
        sb.quantize_model(source, tmp_path / "q.onnx", "int4", data=[{"x": with_outliers()}])
        files.add((tmp_path / "q.onnx").read_bytes())
    assert len(files) == 1


def test_unknown_cures_and_cures_without_data_are_refused(save, tmp_path):
    source = save(build("(float[n, 96] x) => (float[] y) { y = MatMul(x, w) }", w=normal(DEPTH, 4)))
    with pytest.raises(ValueError, match="cures has 'awq'; give some of smooth"):
        sb.quantize_model(source, tmp_path / "q.onnx", cures="smooth,awq")
    with pytest.raises(ValueError, match="these cures need data"):
        sb.quantize_model(source, tmp_path / "q.onnx", cures=["gptq"])
