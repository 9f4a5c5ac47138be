import itertools

import numpy as np
import pytest

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, normal


@pytest.mark.parametrize("mode", ["SAME_UPPER", "SAME_LOWER", "VALID", "NOTSET"])
def test_auto_pad_cuts_what_onnx_runtime_cuts(save, mode):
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
        model = build(text, weight=normal(2, 3, kernel, kernel), bias=normal(3))
        assert_matches_peer(save(model), {"x": normal(1, 2, 3, 4)})


def test_the_eager_same_padding_always_multiplies_the_size_by_the_stride():
    x, weight = normal(1, 2, 4), normal(2, 3, 1)
    y = sb.conv_transpose(x, weight, stride=3, padding="same")
    assert_same_bytes(y, np.pad(sb.conv_transpose(x, weight, stride=3), [(0, 0), (0, 0), (0, 2)]))
