import numpy as np
import pytest

import samebits as sb
from support import assert_matches_peer, assert_same_bytes, build, normal, operators

ROWS = "(float[n, 8] x) => (float[] y)"
CONSTANTS = {
    "half": 0.5,
    "one": 1.0,
    "two": 2.0,
    "three": 3.0,
    "root2": 2**0.5,
    "inverse": 0.5**0.5,
    "slope": 0.7978845608,
    "cubic": 0.044715,
    "eps": 1e-5,
    "last": [-1],
    "first": [0],
    "gain": normal(8),
    "shift": normal(8, seed=1),
    "w": normal(8, 8),
}


def load(save, body, signature=ROWS, feeds=None, **constants):
    model = build(f"{signature} {{ {body} }}", **CONSTANTS, **constants)
    return assert_matches_peer(save(model), feeds or {"x": normal(5, 8)})


@pytest.mark.parametrize(
    "body",
    [
        "a = Div(x, root2) e = Erf(a) b = Add(e, one) c = Mul(x, b) y = Mul(c, half)",
        "a = Mul(inverse, x) e = Erf(a) b = Add(one, e) c = Mul(half, x) y = Mul(c, b)",
        "a = Div(x, root2) e = Erf(a) b = Add(e, one) c = Div(b, two) y = Mul(x, c)",
        "p = Pow(x, three) q = Mul(cubic, p) r = Add(x, q) s = Mul(slope, r) t = Tanh(s) "
        "b = Add(one, t) c = Mul(half, x) y = Mul(c, b)",
    ],
)
def test_gelu_fuses_however_it_is_grouped(save, body):
    assert operators(load(save, body)) == ["Gelu"]


def test_what_only_resembles_gelu_is_reported_and_still_right(save):
    session = load(
        save, "a = Div(x, two) e = Erf(a) b = Add(e, one) c = Mul(x, b) y = Mul(c, half)"
    )
    assert "Erf" in operators(session)
    assert {pattern for pattern, _, _ in session._core.near_misses()} == {"GELU"}


def layer_norm(axis, square="Mul(d, d)", divide="n = Div(d, r)"):
    return f"""m = ReduceMean(x, {axis}) d = Sub(x, m) s = {square} v = ReduceMean(s, {axis})
               e = Add(v, eps) r = Sqrt(e) {divide} g = Mul(gain, n) y = Add(g, shift)"""


@pytest.mark.parametrize(
    "body",
    [
        layer_norm("last", "Pow(d, two)"),
        layer_norm("last", divide="i = Reciprocal(r) n = Mul(i, d)"),
    ],
)
def test_layer_norm_fuses_with_its_gain_and_bias(save, body):
    assert operators(load(save, body)) == ["LayerNormalization"]


def test_a_norm_over_another_axis_is_reported_and_still_right(save):
    assert "last axis" in load(save, layer_norm("first"))._core.near_misses()[0][2]


def test_an_epilogue_changes_no_bit_and_a_shared_result_is_not_computed_twice(save):
    body = "p = MatMul(x, w) b = Add(shift, p) t = Tanh(b) y = Add(x, t)"
    fused = load(save, body)
    apart = load(save, body, "(float[n, 8] x) => (float[] y, float[] p)")
    assert operators(fused) == ["Linear"]
    assert operators(apart) == ["Linear", "Add", "Tanh", "Add"]
    assert_same_bytes(
        fused.run(["y"], {"x": normal(5, 8)})[0], apart.run(["y"], {"x": normal(5, 8)})[0]
    )


def attend(save, scores, axis=-1, outputs="float[] y"):
    signature = (
        "(float[b, 3, m, 4] q, float[c, h, 4, n] k, float[c, h, n, 5] v, bool[m, n] hide) "
        f"=> ({outputs})"
    )
    feeds = {
        "q": normal(2, 3, 6, 4),
        "k": normal(1, 1, 4, 7),
        "v": normal(1, 1, 7, 5),
        "hide": np.tri(6, 7, -1, bool),
    }
    body = f"p = MatMul(q, k) {scores} a = Softmax<axis={axis}>(s) y = MatMul(a, v)"
    return load(save, body, signature, feeds, low=-3e38, bias=normal(3, 1, 7))


@pytest.mark.parametrize(
    "scores",
    [
        "s = Identity(p)",
        "d = Div(p, two) s = Where(hide, low, d)",
        "keep = Not(hide) d = Add(bias, p) s = Where(keep, d, low)",
        "all = Equal(hide, hide) m = Where(hide, low, one) d = Add(p, m) s = Where(all, low, d)",
    ],
)
def test_attention_fuses_with_broadcast_heads_and_any_form_of_mask(save, scores):
    assert "Attention" in operators(attend(save, scores))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"scores": "s = Tanh(p)"}, "not a product"),
        ({"scores": "d = Add(p, bias) s = Mul(d, two)"}, "not a product"),
        ({"scores": "s = Where(hide, one, p)"}, "not a product"),
        ({"scores": "s = Identity(p)", "axis": 2}, "not over the keys"),
        ({"scores": "s = Identity(p)", "outputs": "float[] y, float[] a"}, "used elsewhere"),
    ],
)
def test_what_only_resembles_attention_is_reported_and_still_right(save, options, reason):
    session = attend(save, **options)
    assert "Attention" not in operators(session)
    assert reason in session._core.near_misses()[0][2]


def test_a_constant_that_cannot_be_folded_is_a_model_error(save):
    with pytest.raises(sb.ModelError, match="index 99 is out of range"):
        sb.Session(
            save(build(f"{ROWS} {{ g = Gather(w, i) y = Add(x, g) }}", w=normal(8, 8), i=[99]))
        )
