import numpy as np
import onnx
import pytest

import samebits as sb
from exported import LAYERS, assert_fully_fused, export, feeds_for, random_model
from support import assert_same_bytes, build, cosine, normal, peer_run


def test_float16_is_computed_in_float32_between_its_own_types(save, tmp_path):
    text = """(float16[n, 32] x) => (float16[n, 32] y) {
        big = MatMul(x, w)
        wide = Cast<to = 1>(big)
        narrow = Cast<to = 10>(wide)
        y = Div(narrow, thousand)
    }"""
    x, w = np.float16(300 * normal(4, 32)), np.float16(300 * normal(32, 32))
    source = save(build(text, w=w, thousand=np.float16(1000)))
    expected = sb.linear(np.float32(x), np.float32(w).T) / np.float32(1000)
    assert np.abs(expected).max() * 1000 > np.finfo(np.float16).max
    assert_same_bytes(sb.Session(source).run(None, {"x": x})[0], np.float16(expected))

    sb.quantize_model(source, tmp_path / "q.onnx")
    onnx.checker.check_model(tmp_path / "q.onnx", full_check=True)
    (ours,) = sb.Session(tmp_path / "q.onnx").run(None, {"x": x})
    assert_same_bytes(ours, peer_run(tmp_path / "q.onnx", {"x": x})[0])
    assert ours.dtype == np.float16 and cosine(ours, expected).min() > 0.999


def test_a_float32_model_that_rounds_through_float16_still_does(save):
    text = "(float[n] x) => (float[n] y) { h = Cast<to = 10>(x) y = Cast<to = 1>(h) }"
    x = normal(99)
    assert_same_bytes(
        sb.Session(save(build(text))).run(None, {"x": x})[0], np.float32(np.float16(x))
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("opset", [14, 17])
def test_an_encoder_saved_in_float16_fuses(tmp_path, opset):
    model = random_model("bert").half()
    feeds = feeds_for(model, [7, 4])
    session = sb.Session(export(model, feeds, tmp_path / "half.onnx", False, opset))
    assert_fully_fused(session, LAYERS, ["float16 weights"])
    (ours,) = session.run(None, feeds)
    wide = export(model.float(), feeds, tmp_path / "float.onnx", False, opset)
    assert ours.dtype == np.float16
    np.testing.assert_allclose(ours, peer_run(wide, feeds)[0], rtol=2**-10, atol=1e-3)
