"""int6 in groups, from sb.quantize through the saved file to the kernel."""

import numpy as np
import onnx

import samebits as sb
from support import assert_same_bytes, build, normal, peer_run, samebits

OUTPUTS, INPUTS, GROUP = 200, 256, 32


def test_codes_take_six_bits_each():
    w = normal(OUTPUTS, INPUTS)
    q = sb.quantize(w, "int6", axis=0, tile_size=GROUP)
    scale = np.abs(w).reshape(OUTPUTS, -1, GROUP).max(-1) / np.float32(31.5)
    codes = np.clip(np.rint(w * np.repeat(1 / scale, GROUP, 1)), -32, 31)
    assert_same_bytes(q.int_repr(), codes.astype(np.int8))
    assert q.nbytes == w.size * 6 // 8


def test_the_command_writes_a_file_that_runs_as_sb_linear_does(save, tmp_path):
    w, x, path = normal(OUTPUTS, INPUTS), normal(9, INPUTS), tmp_path / "q.onnx"
    source = save(build(f"(float[n, {INPUTS}] x) => (float[n, m] y) {{ y = MatMul(x, w) }}", w=w.T))
    assert samebits("quantize", source, "--weights", "int6", "-o", path).returncode == 0
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    stored = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    assert stored["w.int6"].nbytes == w.size * 6 // 8 and stored["w.scale"].dtype == np.float16

    bits = np.unpackbits(stored["w.int6"], bitorder="little").reshape(*w.shape, 6)
    codes, scale = bits @ np.array([1, 2, 4, 8, 16, -32]), np.float32(stored["w.scale"])
    assert np.abs(codes * np.repeat(scale, GROUP, 1) - w).mean() < 0.02
    session = sb.Session(path)
    (y,) = session.run(None, {"x": x})
    assert "int6" in str(session._core.nodes())
    np.testing.assert_allclose(y, peer_run(path, {"x": x})[0], atol=1e-4)

    # A QTensor's scales are positive, so a negative scale's sign goes into wider codes.
    signed = (codes * np.repeat(np.sign(scale), GROUP, 1)).astype(np.int8)
    q = sb.as_quantized_tensor(signed, np.abs(scale), 0, axis=0, dtype="int7", tile_size=GROUP)
    assert_same_bytes(y, sb.linear(x, q))
