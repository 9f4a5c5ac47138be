"""Operators that the reader writes out as others, and the forms of old opsets."""

import numpy as np
import onnx
import pytest
from hypothesis import given
from hypothesis import strategies as st
from onnx import helper
from onnx.reference import ReferenceEvaluator

import samebits as sb
from support import assert_matches_peer, build, normal, operators, peer_run

NEAREST = 'coordinate_transformation_mode="tf_half_pixel_for_nn", nearest_mode="floor"'
CONSTANTS = {
    "scales": np.float32([1, 1, 1.5, 2]),
    "empty": np.float32([]),
    "sizes": [2, 4, 7, 3],
    "gain": normal(4),
    "last": normal(8),
}


@pytest.mark.parametrize(
    ("opset", "body"),
    [
        (7, "y = Clip<min=-0.5, max=0.25>(x)"),
        (7, "y = Pad<pads=[0, 0, 1, 2, 0, 0, 3, 0], value=1.5>(x)"),
        (7, "y = Slice<starts=[1, -3], ends=[3, 100], axes=[1, 3]>(x)"),
        (7, "y = Upsample<scales=[1.0, 1.0, 2.0, 3.0]>(x)"),
        (9, 'y = Upsample<mode="linear">(x, scales)'),
        (10, "y = Resize(x, scales)"),
        (10, 'y = Resize<mode="linear">(x, scales)'),
        (11, 'y = Resize<mode="cubic">(x, empty, empty, sizes)'),
        (11, f"y = Resize<{NEAREST}>(x, empty, empty, sizes)"),
        (11, "y = LogSoftmax(x)"),
        (11, "y = ReduceLogSumExp<axes=[1, 3], keepdims=0>(x)"),
        (13, 'y = DepthToSpace<blocksize=2, mode="CRD">(x)'),
        (13, "y = SpaceToDepth<blocksize=2>(x)"),
        (21, "y = GroupNormalization<num_groups=2>(x, gain, gain)"),
        (22, "y = InstanceNormalization(x, gain, gain)"),
        (22, "y = LpNormalization<axis=1>(x)"),
        (23, "y = RMSNormalization(x, last)"),
        (23, "y = Attention<is_causal=1, softcap=2.0>(x, x, x)"),
        (24, "y = Swish<alpha=0.5>(x)"),
        (21, 'y = Einsum<equation="bhqd,bhkd->bqkh">(x, x)'),
    ],
)
def test_the_meaning_is_kept_also_in_a_quantized_file(save, tmp_path, opset, body):
    model = build(
        f"(float[n, 4, h, w] x, float[1, 32] a) => (float[p, q] b, float[] y) "
        f"{{ {body} b = MatMul(a, weight) }}",
        opset,
        weight=normal(32, 32),
        **{name: value for name, value in CONSTANTS.items() if name in body.partition("(x")[2]},
    )
    feeds = {"x": normal(2, 4, 6, 8), "a": normal(1, 32)}
    expected = assert_matches_peer(save(model), feeds).run(["y"], feeds)[0]
    sb.quantize_model(save(model), tmp_path / "int8.onnx")
    onnx.checker.check_model(tmp_path / "int8.onnx", full_check=True)
    np.testing.assert_allclose(peer_run(tmp_path / "int8.onnx", feeds)[1], expected, atol=1e-5)


def test_attention_with_groups_a_cache_and_a_window_is_still_fused(save):
    model = build(
        "(float[b, 4, t, 8] q, float[b, 2, t, 8] k, bool[t, m] mask, float[b, 2, p, 8] past) "
        "=> (float[] y, float[] keys) "
        "{ y, keys = Attention<is_causal=1, left_window_size=3>(q, k, k, mask, past, past) }",
        25,
    )
    feeds = {
        "q": normal(2, 4, 3, 8),
        "k": normal(2, 2, 3, 8),
        "mask": normal(3, 7) > -1,
        "past": normal(2, 2, 5, 8),
    }
    session = sb.Session(save(model))
    assert "Attention" in operators(session)
    expected = ReferenceEvaluator(model).run(None, feeds)
    for ours, theirs in zip(session.run(None, feeds), expected, strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-5, strict=True)


def einsum(equation, operands):
    names = [f"x{i}" for i in range(len(operands))]
    node = helper.make_node("Einsum", names, ["y"], equation=equation)
    return sb.onnx_backend.run_node(node, operands)[0]


@given(
    st.data(),
    st.lists(st.tuples(st.text("abcD", max_size=4), st.integers(-1, 2)), min_size=1, max_size=3),
    st.sampled_from([np.float32, np.int64]),
)
def test_einsum_matches_numpy(data, terms, dtype):
    sizes = {"a": 2, "b": 3, "c": 1, "D": 4}
    operands, texts = [], []
    for index, (letters, spread) in enumerate(terms):
        batch = [data.draw(st.sampled_from([size, 1])) for size in [2, 3][2 - max(spread, 0) :]]
        shape = [sizes[letter] for letter in letters]
        operands.append((normal(*shape[:1], *batch, *shape[1:], seed=index) * 3).round())
        texts.append(letters[:1] + "..." * (spread >= 0) + letters[1:])
    equation = ",".join(texts)
    if data.draw(st.booleans()):
        order = data.draw(st.permutations(sorted(set(equation) & set(sizes))))
        equation += " -> ..." + "".join(order[: data.draw(st.integers(0, 4))])
    operands = [np.asarray(operand, dtype) for operand in operands]
    np.testing.assert_array_equal(
        einsum(equation, operands), np.einsum(equation, *operands), strict=True
    )


def test_an_einsum_with_a_weight_is_a_linear_layer(save):
    model = build(
        '(float[b, t, 32] x) => (float[] y) { y = Einsum<equation="btd,hkd->bthk">(x, w) }',
        w=normal(4, 8, 32),
    )
    assert "Linear" in operators(assert_matches_peer(save(model), {"x": normal(2, 5, 32)}))


@pytest.mark.parametrize(
    ("equation", "message"),
    [
        ("ij,jk", "a term for each of the 1 inputs"),
        ("ijk", "does not fit an input of 2 axes"),
        ("i?", "only letters"),
        ("ij->ik", "'k' is repeated, or is in no input"),
        ("ii", "3.* 2|2.* 3"),
    ],
)
@pytest.mark.parametrize("shape", [(2, 3), (3, 2)])
def test_a_bad_equation_is_explained(equation, message, shape):
    with pytest.raises(sb.ModelError, match=message):
        einsum(equation, [normal(*shape)])
