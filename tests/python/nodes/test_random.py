import math
import pickle

import numpy as np
import onnx
import pytest
from scipy import stats

import samebits as sb
from support import assert_same_bytes, build, normal, peer_run, samebits

NOISE = "(float[a, b, c] x) => (float[] y) { y = RandomNormalLike(x) }"
# Four nodes that passes could fold or merge, and one in a loop.
MANY = """(float[n, 64] x) => (float[] y, float[] a, float[] b, float[] c, float[] d, float[] e) {
    unused = RandomUniformLike(x)
    y = MatMul(x, w)
    a = RandomNormalLike(y)
    b = RandomNormalLike(y)
    c = RandomNormal<shape = [2, 64], seed = 5.0>()
    d = RandomNormal<shape = [2, 64], seed = 5.0>()
    e = Loop(three, "") <body = step (int64 i, bool go) => (bool on, float[] drawn) {
        on = Identity(go)
        drawn = RandomNormalLike(y)
    }>
}"""


def drawn(save, node, x, **options):
    text = f"(float[{', '.join(map(str, x.shape))}] x) => (float[] y) {{ y = {node} }}"
    return sb.Session(save(build(text)), **options).run(None, {"x": x})[0]


def mix(x):
    x = (x ^ x >> 30) * 0xBF58476D1CE4E5B9 % 2**64
    x = (x ^ x >> 27) * 0x94D049BB133111EB % 2**64
    return x ^ x >> 31


def split(seed, index):
    return mix((seed + (index + 1) * 0x9E3779B97F4A7C15) % 2**64)


def test_the_draws_are_those_of_the_formula_in_the_docs(save):
    x = np.zeros((2, 3, 4), np.float32)
    uniform = drawn(save, "RandomUniformLike<seed = 1.5, low = -1.0, high = 3.0>(x)", x, seed=7)
    gauss = drawn(save, "RandomNormalLike<seed = 1.5, mean = 1.0, scale = 2.0>(x)", x, seed=7)
    for i, j, k in np.ndindex(x.shape):
        word = split(split(split(split(mix(7), int(np.float32(1.5).view(np.uint32))), j), i), k)
        assert uniform[i, j, k] == np.float32(-1 + (word >> 40) / 2**24 * 4)
        radius = math.sqrt(-2 * math.log((word % 2**40 + 1) / 2**40))
        angle = float(np.float32((word >> 40) * math.pi / 2**23))
        assert gauss[i, j, k] == pytest.approx(1 + 2 * radius * math.cos(angle), rel=2e-7)


@pytest.mark.parametrize(
    ("node", "distribution"),
    [
        ("RandomNormalLike(x)", stats.norm()),
        ("RandomNormal<shape = [200, 200], mean = 3.0, scale = 0.5>()", stats.norm(3, 0.5)),
        ("RandomUniformLike<dtype = 11>(x)", stats.uniform()),
        ("RandomUniform<shape = [200, 200], low = -2.0, high = 6.0>()", stats.uniform(-2, 8)),
    ],
)
def test_draws_follow_their_distribution_and_neighbours_are_unrelated(save, node, distribution):
    y = drawn(save, node, np.zeros((200, 200), np.float32))
    assert y.dtype == (np.float64 if "dtype" in node else np.float32)
    assert stats.kstest(y.ravel(), distribution.cdf).pvalue > 1e-3
    for other in (np.roll(y, 1, 0), np.roll(y, 1, 1), y.T):
        assert abs(np.corrcoef(y.ravel(), other.ravel())[0, 1]) < 0.025


def test_choices_follow_their_probabilities(save):
    chances = np.float32([0, 0.1, 0.3, 0.6, 1])
    ones = drawn(save, "Bernoulli(x)", np.tile(chances, (20000, 1)))
    np.testing.assert_allclose(ones.mean(0), chances, rtol=0.06)
    logits = np.float32([[-np.inf, *np.log(chances[1:4]), -np.inf], [0] * 5])
    classes = drawn(save, "Multinomial<sample_size = 20000>(x)", logits)
    assert classes.dtype == np.int32
    shares = [np.bincount(row, minlength=5) / 20000 for row in classes]
    np.testing.assert_allclose(shares, np.exp(logits) / [[1], [5]], rtol=0.06)


def test_only_the_seed_and_the_position_decide_an_element(save):
    path, feeds = save(build(NOISE)), {"x": normal(5, 70, 90)}
    session = sb.Session(path, 1)
    (first,) = session.run(None, feeds)
    assert_same_bytes(session.run(None, {"x": normal(1, 3, 4)})[0], first[:1, :3, :4].copy())
    for backend in sb.backends():
        assert_same_bytes(sb.Session(path, 3, backend=backend).run(None, feeds)[0], first)
    (other,) = session.run(None, feeds, seed=1)
    assert abs(np.corrcoef(first.ravel(), other.ravel())[0, 1]) < 0.025
    assert_same_bytes(
        pickle.loads(pickle.dumps(sb.Session(path, seed=1))).run(None, feeds)[0], other
    )


def test_nodes_and_iterations_differ_and_draw_the_same_after_quantizing(save, tmp_path):
    source, output = save(build(MANY, w=normal(64, 64), three=np.int64(3))), tmp_path / "q.onnx"
    sb.quantize_model(source, output)
    onnx.checker.check_model(output, full_check=True)
    feeds, seen = {"x": normal(2, 64)}, set()
    for seed in (0, 1):
        floats, codes = (sb.Session(p, seed=seed).run(None, feeds)[1:] for p in (source, output))
        for ours, theirs in zip(floats, codes, strict=True):
            assert_same_bytes(ours, theirs)
        seen |= {y.tobytes() for y in [*floats[:4], *floats[4]]}
    assert len(seen) == 14
    assert [y.shape for y in peer_run(output, feeds)[1:]] == [y.shape for y in floats]


def test_the_command_takes_a_seed(save, tmp_path):
    path, feeds = save(build(NOISE)), {"x": normal(2, 3, 4)}
    np.savez(tmp_path / "in.npz", **feeds)
    samebits("run", path, tmp_path / "in.npz", "-o", tmp_path / "out.npz", "--seed", 9)
    expected = sb.Session(path, seed=9).run(None, feeds)[0]
    assert_same_bytes(np.load(tmp_path / "out.npz")["y"], expected)


def test_mistakes_are_named(save):
    x = normal(2)
    with pytest.raises(sb.Error, match="seed is -1; it must be 0 or more"):
        drawn(save, "RandomNormalLike(x)", x, seed=-1)
    with pytest.raises(sb.Error, match=r"seed is 0\.5; it must be an integer"):
        drawn(save, "RandomNormalLike(x)", x, seed=0.5)
    with pytest.raises(sb.ModelError, match="int64; dtype must name a float type"):
        drawn(save, "RandomNormalLike<dtype = 7>(x)", x)
    with pytest.raises(sb.ModelError, match=r"3 axes; it must be \[batch, classes\]"):
        drawn(save, "Multinomial(x)", normal(2, 2, 2))
    with pytest.raises(sb.Error, match="out of range"):
        drawn(save, "Multinomial(x)", normal(2, 0))
    with pytest.raises(sb.ModelError, match="'shape' is missing"):
        drawn(save, "RandomUniform()", x)
    with pytest.raises(sb.ModelError, match="'scale' has the wrong type"):
        drawn(save, "RandomNormalLike<scale = 2>(x)", x)
