import numpy as np
import onnx
import pytest
import torch

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, normal, peer_run


def as_parts(numbers):
    return np.stack([numbers.real, numbers.imag], -1)


def as_numbers(parts):
    return parts.astype(np.float64) @ np.array([1, 1j])[: parts.shape[-1]]


def assert_rounds(actual, exact):
    np.testing.assert_allclose(actual, exact, rtol=1e-7, atol=1e-10)
    assert actual.shape == exact.shape


@pytest.mark.parametrize("length", [1, 2, 7, 16, 20, 400, 1009])
@pytest.mark.parametrize(
    ("settings", "parts", "exact"),
    [
        ("onesided = 0", 1, np.fft.fft),
        ("onesided = 0", 2, np.fft.fft),
        ("inverse = 1", 2, np.fft.ifft),
        ("onesided = 1", 1, lambda x, n, axis: np.fft.rfft(x.real, n, axis)),
        ("onesided = 1, inverse = 1", 2, np.fft.irfft),
    ],
)
def test_each_dft_is_the_exact_one_rounded(save, settings, parts, exact, length):
    text = f"(float[a, b, c, d] x, int64 axis) => (float[] y) {{ y = DFT<{settings}>(x, n, axis) }}"
    session, x = sb.Session(save(build(text, n=np.int64(length)))), normal(3, 300, 2, parts)
    for axis in (0, 1):
        expected = exact(as_numbers(x[:, : 300 if axis else 2]), length, axis)
        expected = as_parts(expected) if np.iscomplexobj(expected) else expected[..., None]
        feeds = {"x": x[:, : 300 if axis else 2], "axis": np.array(axis)}
        assert_rounds(session.run(None, feeds)[0], expected)


@pytest.mark.parametrize("signal", [(2, 90), (2, 90, 1), (2, 90, 2)])
@pytest.mark.parametrize("inputs", ["window", "window, length", '"", length'])
def test_stft_transforms_each_frame(save, signal, inputs):
    onesided = signal[2:] != (2,)
    text = f"""(float[{", ".join("abc"[: len(signal)])}] x) => (float[] y) {{
        y = STFT<onesided = {int(onesided)}>(x, step, {inputs})
    }}"""
    x, window = normal(*signal), normal(20)
    path = save(build(text, step=np.int64(7), window=window, length=np.int64(20)))
    numbers = as_numbers(x.reshape(2, 90, -1))
    frames = np.lib.stride_tricks.sliding_window_view(numbers, 20, 1)[:, ::7]
    expected = np.fft.fft(frames * (window if "window" in inputs else 1))
    (y,) = sb.Session(path).run(None, {"x": x})
    assert_rounds(y, as_parts(expected[..., : 11 if onesided else 20]))
    assert not onesided or not y[:, :, [0, 10], 1].any()
    assert_same_bytes(sb.Session(path, 1).run(None, {"x": x[1:]})[0], y[1:])


def test_a_spectrogram_of_opset_17_is_quantized_and_saved(save, tmp_path):
    text = """(float[n, t, 1] x) => (float[] y) {
        window = HannWindow(length)
        frames = STFT(x, step, window)
        across = DFT(frames)
        power = ReduceL2<axes = [3], keepdims = 0>(across)
        y = MatMul(power, w)
    }"""
    model = build(text, 17, step=np.int64(32), length=np.int64(126), w=normal(64, 64) / 500)
    source, output, feeds = save(model), tmp_path / "q.onnx", {"x": normal(2, 300, 1)}
    assert_matches_peer(source, feeds, 1e-4)
    sb.quantize_model(source, output)
    onnx.checker.check_model(output, full_check=True)
    assert_matches_peer(output, feeds, 5e-3)


@pytest.mark.parametrize(
    ("node", "parts", "message"),
    [
        ("DFT(x)", 3, "must be 1 for real numbers or 2"),
        ("DFT(x, zero)", 1, "dft_length is 0"),
        ('DFT(x, "", two)', 1, "axis is 2, which holds the real and imaginary parts"),
        ("DFT<onesided = 1>(x)", 2, "with onesided it must be real"),
        ("STFT(x, zero)", 1, "frame_step is 0"),
        ('STFT(x, two, "", nine)', 1, "a frame has 9 samples, and the signal only 8"),
    ],
)
def test_mistakes_are_named(save, node, parts, message):
    text = f"(float[1, n, {parts}] x) => (float[] y) {{ y = {node} }}"
    model = build(text, zero=np.int64(0), two=np.int64(2), nine=np.int64(9))
    with pytest.raises(sb.Error, match=message):
        sb.Session(save(model)).run(None, {"x": normal(1, 8, parts)})


def test_a_frame_length_that_is_fed_must_be_the_windows(save):
    text = "(float[1, 8, 1] x, int64 n) => (float[] y) { y = STFT(x, two, window, n) }"
    session = sb.Session(save(build(text, two=np.int64(2), window=normal(4))))
    assert session.run(None, {"x": normal(1, 8, 1), "n": np.array(4)})[0].shape == (1, 3, 3, 2)
    with pytest.raises(sb.Error, match="frame_length is 5; it must be the window's length, 4"):
        session.run(None, {"x": normal(1, 8, 1), "n": np.array(5)})


@pytest.mark.filterwarnings("ignore")
def test_the_phases_of_an_exported_spectrogram_are_pytorchs(tmp_path):
    class Phases(torch.nn.Module):
        def forward(self, x):
            parts = torch.stft(
                x, 20, 5, window=torch.hann_window(20), return_complex=False, center=False
            )
            real, imaginary = parts[..., 0], parts[..., 1]
            return torch.atan2(imaginary, real), torch.atan2(x * 0, x)

    x, path = normal(2, 200), tmp_path / "phases.onnx"
    torch.onnx.export(Phases(), (torch.from_numpy(x),), path, input_names=["x"], dynamo=False)
    phases, elsewhere = sb.Session(path).run(None, {"x": x})
    assert (phases[:, [0, 10]] > 3).any()
    np.testing.assert_allclose(phases, Phases()(torch.from_numpy(x))[0], atol=1e-4)
    np.testing.assert_allclose(elsewhere, peer_run(path, {"x": x})[1], atol=1e-6)
