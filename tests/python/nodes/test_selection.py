import numpy as np
import pytest

import samebits as sb
from support import assert_matches_peer, build, normal


def test_a_masked_assignment_and_a_top_k_follow_the_datas_own_sizes(save):
    """As PyTorch writes x[x > 0] *= -2, and the best of each row."""
    text = """(float[n, 6] x) => (float[] changed, float[] best, int64[] where) {
        mask = Greater(x, zero)
        found = NonZero(mask)
        places = Transpose(found)
        picked = GatherND(x, places)
        updates = Mul(picked, factor)
        changed = ScatterND(x, places, updates)
        best, where = TopK(changed, k)
    }"""
    path = save(build(text, zero=0.0, factor=-2.0, k=np.array([3])))
    for x in (normal(4, 6), np.round(normal(9, 6)) + 0, -np.ones((2, 6), np.float32)):
        assert_matches_peer(path, {"x": x}, 0)


@pytest.mark.parametrize(
    ("body", "indices", "message"),
    [
        ("y = ScatterND(x, i, u)", [[3]], "index 3 is out of range"),
        ("y = ScatterND(x, i, x)", [[0]], "sizes 1 and 3 must be equal"),
        ("y = ScatterElements(x, i, u)", [[0, -4]], "index -4 is out of range"),
        ("k = Reshape(i, flat) y, j = TopK(x, k)", [[3]], r"K is \[3\]; .* at most 2"),
        ("k = Reshape(i, flat) y, j = TopK(x, k)", [[-1]], "would have the shape"),
    ],
)
def test_what_lies_outside_a_tensor_is_refused(save, body, indices, message):
    text = f"(float[3, 2] x, int64[a, b] i) => (float[] y) {{ {body} }}"
    session = sb.Session(save(build(text, u=normal(1, 2), flat=np.array([-1]))))
    with pytest.raises(ValueError, match=message):
        session.run(None, {"x": normal(3, 2), "i": indices})
