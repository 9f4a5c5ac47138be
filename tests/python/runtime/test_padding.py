"""Padding is left out wherever that changes no byte that was asked for."""

import numpy as np
import pytest

import samebits as sb
from exported import export, feeds_for, random_model
from support import assert_same_bytes, build, normal, peer_run

pytestmark = pytest.mark.filterwarnings("ignore")

LENGTHS = [9, 2, 14, 1, 14, 5]

ENCODER = """
(float[b, t, 8] x, int64[b, t] attention_mask, float[b, 1, 1, t] bias, float[b, t, 1] weight)
    => (float[b, t, 8] tokens, float[b, 8] first, float[b, 8] second, float[b, 8] pooled,
        float[b, 8] mean) {
    projected = MatMul(x, w)
    split = Reshape(projected, heads)
    query = Transpose<perm = [0, 2, 1, 3]>(split)
    key = Transpose<perm = [0, 2, 3, 1]>(split)
    scores = MatMul(query, key)
    masked = Add(scores, bias)
    weights = Softmax(masked)
    context = MatMul(weights, query)
    turned = Transpose<perm = [0, 2, 1, 3]>(context)
    merged = Reshape(turned, joined)
    tokens = LayerNormalization(merged, gain)
    first = Gather<axis = 1>(tokens, zero)
    second = Gather<axis = 1>(tokens, one)
    weighted = Mul(tokens, weight)
    pooled = ReduceSum<keepdims = 0>(weighted, axes)
    mean = ReduceMean<keepdims = 0>(tokens, axes)
}
"""


@pytest.fixture
def encoder(save):
    constants = {"heads": [0, 0, 2, 4], "joined": [0, 0, 8], "zero": 0, "one": 1, "axes": [1]}
    arrays = {name: np.array(value) for name, value in constants.items()}
    return save(build(ENCODER, w=normal(8, 8), gain=normal(8), **arrays))


def encoder_feeds(lengths=LENGTHS, width=14):
    mask = (np.arange(width) < np.array(lengths)[:, None]).astype(np.int64)
    return {
        "x": normal(len(lengths), width, 8),
        "attention_mask": mask,
        "bias": np.where(mask, 0, -1e9).astype(np.float32)[:, None, None],
        "weight": mask.astype(np.float32)[..., None],
    }


def whole_run(path, name, feeds):
    """In this graph, attention_mask does nothing but mark the padding."""
    unmarked = feeds | {"attention_mask": np.ones_like(feeds["attention_mask"])}
    return sb.Session(path).run([name], unmarked)[0]


@pytest.mark.parametrize("name", ["tokens", "first", "second", "pooled", "mean"])
@pytest.mark.parametrize("lie", [None, "bias", "weight"])
def test_no_output_changes_even_if_the_graph_reads_its_padding(encoder, name, lie):
    feeds = encoder_feeds()
    if lie:
        feeds[lie] = np.ones_like(feeds[lie])
    expected = whole_run(encoder, name, feeds)
    assert_same_bytes(sb.Session(encoder).run([name], feeds)[0], expected)
    if name == "tokens":
        expected[feeds["attention_mask"] == 0] = 0
    assert_same_bytes(sb.Session(encoder, skip_padding=True).run([name], feeds)[0], expected)


def test_padded_positions_are_not_computed(encoder):
    feeds = encoder_feeds()
    expected = whole_run(encoder, "pooled", feeds)
    feeds["x"][feeds["attention_mask"] == 0] = np.nan
    assert np.isnan(whole_run(encoder, "pooled", feeds)).any()
    assert_same_bytes(sb.Session(encoder).run(["pooled"], feeds)[0], expected)


def test_a_vector_as_long_as_the_batch_is_wide_is_not_taken_for_tokens(encoder):
    feeds = encoder_feeds([8, 3], width=8)
    (first,) = sb.Session(encoder, skip_padding=True).run(["first"], feeds)
    assert_same_bytes(first, whole_run(encoder, "first", feeds))


@pytest.mark.parametrize(
    ("family", "attention", "axes"),
    [
        ("bert", "sdpa", "shared"),
        ("bert", "eager", "fixed"),
        ("ner", "eager", "unnamed"),
        ("mpnet", "eager", "shared"),
        ("distilbert", "sdpa", "shared"),
    ],
)
def test_real_tokens_keep_their_bytes(family, attention, axes, tmp_path):
    model = random_model(family, attention)
    feeds = feeds_for(model, LENGTHS)
    source = export(model, feeds, tmp_path / "float.onnx", False, 17, axes)
    sb.quantize_model(source, tmp_path / "int8.onnx")
    feeds["attention_mask"][0, [0, 4]] = 0  # padding on the left, and a hole
    feeds["attention_mask"][4] = 0
    for path, threads in [(source, 1), (tmp_path / "int8.onnx", 3)]:
        (expected,) = sb.Session(path, 1).run(None, feeds)
        expected[feeds["attention_mask"] == 0] = 0
        (skipped,) = sb.Session(path, threads, skip_padding=True).run(None, feeds)
        assert_same_bytes(skipped, expected)


def test_a_classifier_gives_its_peers_logits_and_each_samples_own_bytes(tmp_path):
    model = random_model("cross-encoder")
    feeds = feeds_for(model, LENGTHS)
    session = sb.Session(path := export(model, feeds, tmp_path / "model.onnx", False, 17))
    (logits,) = session.run(None, feeds)
    np.testing.assert_allclose(logits, peer_run(path, feeds)[0], atol=1e-5)
    for row, length in enumerate(LENGTHS):
        alone = {name: array[row : row + 1, :length] for name, array in feeds.items()}
        assert_same_bytes(session.run(None, alone)[0][0], logits[row])


def test_the_option_needs_a_mask_and_a_bool(save, encoder):
    path = save(build("(float[b, t] x) => (float[b, t] y) { y = Relu(x) }"))
    with pytest.raises(ValueError, match=r"attention_mask.*its inputs are x"):
        sb.Session(path, skip_padding=True)
    with pytest.raises(TypeError, match="skip_padding is 'no'"):
        sb.Session(encoder, skip_padding="no")
