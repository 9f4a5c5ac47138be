"""Symbolic shapes and old opsets, against ONNX Runtime."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import samebits as sb
from support import assert_matches_peer, build, normal, operators

SIGNATURE = "(float[a, b, 6] x) => (float[] y)"


@pytest.mark.parametrize(
    "body",
    [
        "y = Softmax(x)",
        "y = Softmax<axis=0>(x)",
        "y = Softmax<axis=2>(x)",
        "u = Unsqueeze<axes=[0, -1]>(x) y = Squeeze<axes=[0]>(u)",
        "y, z = Split<axis=2, split=[2, 4]>(x)",
        "z, y, w = Split<axis=-1>(x)",
        "y = ReduceSum<axes=[0, 2], keepdims=0>(x)",
        "y = ReduceMean<axes=[1]>(x)",
        "y = ReduceL2<axes=[-1]>(x)",
        "y = ReduceMax(x)",
        "y, mask = Dropout<ratio=0.5>(x)",
    ],
)
def test_opset_11_keeps_its_meaning(save, body):
    assert_matches_peer(save(build(f"{SIGNATURE} {{ {body} }}", 11)), {"x": normal(2, 3, 6)})


@given(st.integers(-9, 9), st.integers(-9, 9), st.sampled_from([1, 2, -1, -3]), st.integers(1, 6))
def test_a_slice_of_a_free_axis_then_its_shape(save, start, end, step, size):
    model = build(
        "(float[a, b, 6] x) => (float[] y, int64[] s) { y = Slice(x, start, end, axis, step) "
        "s = Shape(y) }",
        start=[start],
        end=[end],
        axis=[1],
        step=[step],
    )
    assert_matches_peer(save(model), {"x": normal(2, size, 6)})


@given(
    st.permutations(range(3)),
    st.permutations(range(4)),
    st.sampled_from([[-1, 2, 3], [0, -1, 3], [6, 0, -1]]),
)
def test_chains_of_reshapes_and_transposes(save, first, second, target):
    model = build(
        f"""{SIGNATURE} {{
          r = Reshape(x, target)  t = Transpose<perm={first}>(r)  s = Shape(x)  q = Reshape(t, s)
          p = Reshape(q, heads)  y = Transpose<perm={second}>(p) }}""",
        target=target,
        heads=[0, 0, 3, 2],
    )
    assert_matches_peer(save(model), {"x": normal(2, 3, 6)}, 0)


def test_shape_arithmetic_becomes_a_constant_reshape(save):
    model = build(
        f"{SIGNATURE} "
        f"{{ t = Tanh(x) s = Shape<end=2>(t) c = Concat<axis=0>(s, rest) y = Reshape(t, c) }}",
        rest=[-1, 2],
    )
    session = assert_matches_peer(save(model), {"x": normal(4, 5, 6)})
    assert operators(session) == ["Tanh", "Reshape"]


def test_a_shape_that_depends_on_an_inputs_values_is_found_in_each_run(save):
    model = build(
        "(float[24] x, int64[2] s) => (float[] y) { r = Reshape(x, s) t = Transpose(r) "
        "m = MatMul(t, w) y = Tanh(m) }",
        w=normal(4, 5),
    )
    session = assert_matches_peer(save(model), {"x": normal(24), "s": np.array([4, 6])})
    with pytest.raises(ValueError, match="cannot be multiplied"):
        session.run(None, {"x": normal(24), "s": np.array([3, 8])})


def test_sizes_are_not_followed_through_a_reshape_of_unknown_size(save):
    model = build(
        "(float[2, 3, 4] x, int64[1] t) => (int64[] y) { s = Shape(x) r = Reshape(s, t) "
        "a = Add(r, one) y = Gather(a, last) }",
        one=[1],
        last=[-1],
    )
    assert_matches_peer(save(model), {"x": normal(2, 3, 4), "t": np.array([3])})


def test_integer_division_by_zero_is_an_error_and_not_a_crash(save):
    session = sb.Session(save(build("(int64[1] a, int64[1] b) => (int64[] y) { y = Div(a, b) }")))
    assert session.run(None, {"a": [-(2**63)], "b": [-1]})[0] == -(2**63)
    with pytest.raises(ValueError, match="7 is divided by zero"):
        session.run(None, {"a": [7], "b": [0]})
