"""Unusual models give the right numbers, and malformed ones a reason."""

import numpy as np
import pytest
from onnx import helper

import samebits as sb
from samebits import _core
from support import assert_same_bytes, build, normal, operators


def test_shared_heads_leave_out_the_padding_of_one_token_samples(save):
    text = """
    (float[2, 3, 4, 8] q, float[2, 1, 4, 8] k, int64[2, 4] attention_mask, float[2, 1, 4, 4] bias)
        => (float[2, 3, 8] first) {
        widened = Unsqueeze(k, two)
        repeated = Expand(widened, spread)
        v = Reshape(repeated, merged)
        columns = Transpose<perm = [0, 1, 3, 2]>(v)
        scores = MatMul(q, columns)
        masked = Add(scores, bias)
        weights = Softmax(masked)
        context = MatMul(weights, v)
        tokens = Transpose<perm = [0, 2, 1, 3]>(context)
        first = Gather<axis = 1>(tokens, zero)
    }"""
    model = build(text, two=[2], spread=[2, 1, 3, 4, 8], merged=[2, 3, 4, 8], zero=0)
    causal = np.triu(np.full((2, 1, 4, 4), -np.inf, np.float32), 1)
    feeds = {"q": normal(2, 3, 4, 8), "k": normal(2, 1, 4, 8), "bias": causal}
    session = sb.Session(save(model))
    assert "Attention" in operators(session)
    (whole,) = session.run(None, feeds | {"attention_mask": np.ones((2, 4), np.int64)})
    (packed,) = session.run(None, feeds | {"attention_mask": np.array([[1, 0, 0, 0]] * 2)})
    assert_same_bytes(packed, whole)


def decoder_model(key_heads, value_heads, repeats=1, rows="x = Identity(embedded)", **constants):
    """Four heads of queries. It appends each token to the cache `repeats` times.

    A query sees the keys from `first` to `last` places before it, and `slope` biases them.
    """
    text = f"""
    (int64[1, t] input_ids, int64[1, all] attention_mask, int64[1, t] position_ids,
     float[1, {key_heads}, past, 8] "past_key_values.0.key",
     float[1, {value_heads}, past, 8] "past_key_values.0.value")
        => (float[] logits, float[] "present.0.key", float[] "present.0.value") {{
        embedded = Gather(table, input_ids)
        {rows}
        q = Transpose<perm = [0, 2, 1, 3]>(x)
        tiled = {"Tile(q, repeats)" if repeats > 1 else "Identity(q)"}
        counted = CumSum(attention_mask, one)
        numbers = Transpose(position_ids)
        ahead = Sub(numbers, counted)
        distance = Add(ahead, one)
        is_past = GreaterOrEqual(distance, first)
        is_near = LessOrEqual(distance, last)
        is_seen = And(is_past, is_near)
        far = Cast<to = 1>(distance)
        sloped = Mul(far, slope)
        bias = Where(is_seen, sloped, hidden)
        k = Gather<axis = 1>(tiled, key_heads)
        v = Gather<axis = 1>(tiled, value_heads)
        "present.0.key" = Concat<axis = 2>("past_key_values.0.key", k)
        "present.0.value" = Concat<axis = 2>("past_key_values.0.value", v)
        columns = Transpose<perm = [0, 1, 3, 2]>("present.0.key")
        scores = MatMul(q, columns)
        masked = Add(scores, bias)
        weights = Softmax(masked)
        context = MatMul(weights, "present.0.value")
        tokens = Transpose<perm = [0, 2, 1, 3]>(context)
        logits = Reshape(tokens, joined)
    }}"""
    return build(
        text,
        table=normal(32, 4, 8),
        repeats=[1, 1, repeats, 1],
        key_heads=np.arange(key_heads),
        value_heads=np.arange(value_heads),
        joined=[0, 0, 32],
        one=1,
        hidden=-1e30,
        **{"first": 0, "last": 1000, "slope": 0.0} | constants,
    )


def assert_decodes_as_a_session_runs(path, heads, takes_batches):
    ids = np.array([[3, 1, 4]])
    feeds = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "position_ids": np.array([[0, 1, 2]]),
        "past_key_values.0.key": normal(1, heads[0], 0, 8),
        "past_key_values.0.value": normal(1, heads[1], 0, 8),
    }
    decoder = _core.Decoder(_core.Graph.read(path), str(path), 256, 1, None)
    assert decoder.takes_batches == takes_batches
    logits = decoder.feed(_core.DecoderState(), [3, 1, 4], 3)
    assert_same_bytes(logits, sb.Session(path).run(["logits"], feeds)[0][0])


@pytest.mark.parametrize("heads", [(4, 4), (1, 1), (1, 4), (4, 1)])
def test_a_cache_of_one_head_serves_every_head_of_the_queries(save, heads):
    assert_decodes_as_a_session_runs(save(decoder_model(*heads)), heads, heads[0] == heads[1])


@pytest.mark.parametrize(
    "change",
    [
        {"first": -1},
        {"last": 200},
        {"slope": 0.5},
        {"rows": "x = Softmax<axis = 1>(embedded)"},
        {"rows": "x = CumSum(embedded, one)"},
        {"rows": "x = LayerNormalization<axis = 1>(embedded, gain)", "gain": normal(4, 8)},
        {"rows": "top = ReduceMax(embedded) x = Mul(embedded, top)"},
        {"rows": "top = Size(input_ids) size = Cast<to = 1>(top) x = Mul(embedded, size)"},
    ],
)
def test_a_decoder_that_mixes_tokens_in_its_own_way_is_not_batched(save, change):
    assert_decodes_as_a_session_runs(save(decoder_model(4, 4, **change)), (4, 4), False)


def test_a_decoder_that_overfills_its_cache_is_refused(save):
    path = save(decoder_model(4, 4, repeats=5000))
    decoder = _core.Decoder(_core.Graph.read(path), str(path), 256, 1, None)
    with pytest.raises(ValueError, match="15000"):
        decoder.feed(_core.DecoderState(), [3, 1, 4], 3)


# Reshape copies an axis where it is asked for 0, so sizes that were equal at load can differ.
OTHER_SIZES = {
    "Rotary": """
        cosines = Reshape(x, sizes)
        sines = Reshape(small, sizes)
        low = Slice(x, start, middle, last)
        high = Slice(x, middle, end, last)
        negated = Neg(high)
        turn = Concat<axis = -1>(negated, low)
        straight = Mul(x, cosines)
        turned = Mul(turn, sines)
        y = Add(straight, turned)""",
    "RmsNorm": """
        rows = Shape<start = 2, end = 3>(empty)
        heads = Shape<start = 1, end = 2>(empty)
        free = Concat<axis = 0>(rows, heads, last)
        source = Reshape(x, sizes)
        wide = Reshape(source, free)
        squares = Mul(wide, wide)
        mean = ReduceMean(squares, last)
        offset = Add(mean, epsilon)
        root = Sqrt(offset)
        unit = Div(wide, root)
        y = Mul(unit, gain)""",
}


@pytest.mark.parametrize("fused", OTHER_SIZES)
def test_a_fused_node_checks_the_sizes_that_its_pass_assumed(save, fused):
    text = f"""
    (float[1, 1, t, 8] x, float[1, 1, s, 8] small, float[1, h, n, 8] empty) => (float[] y) {{
        sizes = Shape(empty)
        {OTHER_SIZES[fused]}
    }}"""
    model = build(text, start=[0], middle=[4], end=[8], last=[-1], epsilon=1e-5, gain=normal(8))
    session = sb.Session(save(model))
    assert fused in operators(session)
    feeds = {"x": normal(1, 1, 50, 8), "small": normal(1, 1, 2, 8), "empty": normal(1, 1, 0, 8)}
    with pytest.raises(ValueError, match="must be equal"):
        session.run(None, feeds)


def sums(count, inputs):
    model = build("(float[1] x) => (float[1] y) { y = Neg(x) }")
    model.graph.node.extend(
        helper.make_node("Sum", ["x"] * inputs, [f"v{i}"]) for i in range(count)
    )
    return model


def calls(change):
    """A thousand calls of a function, which is changed first."""
    nodes = " ".join(f"v{i} = local.F(x)" for i in range(1000))
    function = '<domain: "local", opset_import: ["": 21]> F(a) => (b) { b = Relu(a) }'
    model = build(f"(float[1] x) => (float[1] y) {{ y = Neg(x) {nodes} }} {function}")
    change(model.functions[0])
    return model


MULTIPLIED = {
    "one sum": (lambda: sums(1, 10_001), "10001 inputs; at most 10000"),
    "many sums": (lambda: sums(80, 10_000), "more than 256 MiB"),
    "a function's inputs": (
        lambda: calls(lambda function: function.input.append("i" * 2**20)),
        "more than 256 MiB",
    ),
    "a function's defaults": (
        lambda: calls(lambda f: f.attribute_proto.append(helper.make_attribute("n", "n" * 2**20))),
        "more than 256 MiB",
    ),
}


@pytest.mark.parametrize(("make", "message"), MULTIPLIED.values(), ids=MULTIPLIED)
def test_what_the_reader_multiplies_counts_towards_the_limits(save, make, message):
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(save(make()))
