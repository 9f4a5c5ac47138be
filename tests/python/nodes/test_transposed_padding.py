import itertools

import numpy as np
import pytest

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, normal, peer_run


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"])
def test_auto_pad_gives_the_pixels_of_onnx_runtime_at_the_specified_size(save, mode):
    extras = [
        "dilations = [1, 1]",
        "dilations = [2, 1]",
        "output_padding = [1, 1]",
        "output_shape = [9, 8]",
    ]
    for kernel, extra in itertools.product(range(1, 6), extras):
        text = f"""(float[1, 2, h, w] x) => (float[] y) {{
            y = ConvTranspose<auto_pad = "{mode}", strides = [3, 2], {extra}>(x, weight, bias)
        }}"""
        bias, feeds = normal(3), {"x": normal(1, 2, 3, 4)}
        path = save(build(text, weight=normal(2, 3, kernel, kernel), bias=bias))
        [theirs] = peer_run(path, feeds)
        expected = np.empty((1, 3, 9, 8) if "SAME" in mode else theirs.shape, np.float32)
        expected[:] = bias[:, None, None]
        expected[..., : theirs.shape[2], : theirs.shape[3]] = theirs
        [ours] = sb.Session(path).run(None, feeds)
        np.testing.assert_allclose(ours, expected, rtol=0, atol=1e-5, strict=True)


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("kernel", [1, 2, 3])
def test_a_quantized_file_has_that_size_in_onnx_runtime_too(save, tmp_path, mode, kernel):
    text = f"""(float[1, 8, 3, 4] x) => (float[1, 8, 12, 8] y) {{
        y = ConvTranspose<auto_pad = "{mode}", strides = [4, 2]>(x, weight, bias)
    }}"""
    source = save(build(text, weight=normal(8, 8, kernel, kernel), bias=normal(8)))
    sb.quantize_model(source, tmp_path / "q.onnx", activations="float")
    feeds = {"x": normal(1, 8, 3, 4)}
    [ours] = assert_matches_peer(tmp_path / "q.onnx", feeds).run(None, feeds)
    np.testing.assert_allclose(ours, sb.Session(source).run(None, feeds)[0], atol=0.1, strict=True)


def test_the_eager_same_padding_always_multiplies_the_size_by_the_stride():
    x, weight = normal(1, 2, 4), normal(2, 3, 1)
    y = sb.conv_transpose(x, weight, stride=3, padding="same")
    assert_same_bytes(y, np.pad(sb.conv_transpose(x, weight, stride=3), [(0, 0), (0, 0), (0, 2)]))
