"""Models with one known weak spot, for the tests of reports, rules and the search."""

import numpy as np

from support import build, normal


def chain(first="first"):
    """The middle layer reads one huge channel that it ignores, which drowns the others."""
    gain, middle = np.ones(64, np.float32), normal(64, 64, seed=1) / 8
    gain[7], middle[7] = 3000, 0
    model = build(
        """(float[n, 64] x) => (float[n, 10] logits)
        { a = MatMul(x, u) b = Mul(a, g)
          [middle] c = MatMul(b, v) [last] logits = Gemm(c, w, bias) }""",
        u=normal(64, 64) / 8,
        g=gain,
        v=middle,
        w=normal(64, 10),
        bias=normal(10),
    )
    model.graph.node[0].name = first
    return model


def chain_data(count=200, seed=0):
    return [{"x": normal(count, 64, seed=seed)}]


def waveform():
    """Its first filter looks for a faint, fast ripple on a loud, slow wave of 16-bit samples."""
    ripple = normal(8, 1, 1) * np.float32([1, -2, 1]) / 20
    return build(
        """(float[n, 1, 200] x) => (float[n, 4, 196] y)
        { [front] a = Conv(x, u) r = Relu(a) [back] y = Conv(r, v) }""",
        u=ripple,
        v=normal(4, 8, 3),
    )


def waveform_data():
    wave = 30000 * np.sin(np.arange(200) / 90 + 6 * normal(40, 1, 1)) + 20 * normal(40, 1, 200)
    return [{"x": np.rint(wave).astype(np.float32)}]
