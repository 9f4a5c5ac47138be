"""The operators of the language models that ONNX Runtime's model builder writes."""

import numpy as np
import onnx
import pytest

import decoders
import samebits as sb
from support import assert_matches_peer, build, cosine, normal, operators, peer_run

HEADS, SHARED, SIZE = 4, 2, 32
ANGLES = np.arange(40)[:, None] * 0.7 ** np.arange(SIZE // 2)
TABLES = {"cos": np.float32(np.cos(ANGLES)), "sin": np.float32(np.sin(ANGLES))}
ORDER = ["q", "k", "v", "pk", "pv", "last", "total", "cos", "sin", "positions", "bias", "sink"]
ORDER += ["k_scale", "v_scale", "q_gain", "k_gain"]
PAST = ["past_key_values.0.key", "past_key_values.0.value"]
# The query's rows, the past's rows, and each sample's tokens after the step.
STEPS = {
    "prompt": (5, 0, [5, 5]),
    "padded prompt": (5, 0, [5, 3]),
    "token": (1, 6, [7, 4]),
    "further prompt": (3, 4, [7]),
    "roomy cache": (1, 12, [7, 4]),
}


def model_of(node, feeds, outputs="y", **constants):
    """The first axis of each input is free."""
    kinds = {"float32": "float", "float16": "float16", "int32": "int32", "int64": "int64"}
    ports = ", ".join(
        f"{kinds[x.dtype.name]}[{', '.join([f'n_{name}', *map(str, x.shape[1:])])}] {name}"
        if x.ndim
        else f"{kinds[x.dtype.name]} {name}"
        for name, x in feeds.items()
    )
    kind = kinds[next(iter(feeds.values())).dtype.name]
    results = ", ".join(f"{kind}[] {name}" for name in outputs.split(", ") if name != '""')
    model = build(f"({ports}) => ({results}) {{ {outputs} = {node} }}", **constants)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def group_query(step, settings="", extras=()):
    tokens, past, counts = STEPS[step]
    batch, rng = len(counts), np.random.default_rng(0)
    shapes = {
        "q": (batch, tokens, (HEADS + 2 * SHARED * ("packed" in extras)) * SIZE),
        **dict.fromkeys([] if "packed" in extras else ["k", "v"], (batch, tokens, SHARED * SIZE)),
        **dict.fromkeys([] if "no past" in extras else ["pk", "pv"], (batch, SHARED, past, SIZE)),
    }
    optional = {
        "bias": (batch, 1, tokens, max(counts)),
        "sink": (HEADS,),
        "q_gain": (SIZE,),
        "k_gain": (SIZE,),
    }
    shapes |= {name: shape for name, shape in optional.items() if name in extras}
    feeds = {name: rng.standard_normal(shape, np.float32) for name, shape in shapes.items()}
    feeds |= {"last": np.int32(counts) - 1, "total": np.array(max(counts), np.int32)}
    if "positions" in extras:
        feeds["positions"] = rng.integers(0, 30, (batch, tokens))
    pairs = SIZE // 4 if "partial" in extras else SIZE // 2
    tables = {name: x[:, :pairs].copy() for name, x in TABLES.items() if "rotary" in settings}
    inputs = ", ".join(name if name in feeds | tables else '""' for name in ORDER)
    node = f"""com.microsoft.GroupQueryAttention<num_heads = {HEADS}, kv_num_heads = {SHARED}
        {settings}>({inputs.rstrip('", ')})"""
    return model_of(node, feeds, "y, keys, values", **tables), feeds


def assert_real_tokens_match(path, feeds, step):
    ours, theirs = sb.Session(path).run(None, feeds), peer_run(path, feeds)
    assert [x.shape for x in ours] == [x.shape for x in theirs]
    for sample, count in enumerate(STEPS[step][2]):
        for a, b in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(
                a[sample, ..., :count, :], b[sample, ..., :count, :], rtol=0, atol=1e-5
            )


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    ("settings", "extras"),
    [
        (', smooth_softmax = 0, qk_output = 0, k_quant_type = "NONE", softcap = 0.0', []),
        (", scale = 0.5, softcap = 2.0", ["bias"]),
        (", local_window_size = 3", []),
        (", causal = 0", []),
        (", do_rotary = 1", ["packed"]),
        (", do_rotary = 1", ["positions"]),
        (", do_rotary = 1, rotary_interleaved = 1", ["partial"]),
    ],
)
def test_each_setting_matches_onnx_runtime_at_each_step(save, step, settings, extras):
    model, feeds = group_query(step, settings, extras)
    assert_real_tokens_match(save(model), feeds, step)


def test_the_past_may_be_left_out(save):
    model, feeds = group_query("padded prompt", "", ["no past"])
    assert_real_tokens_match(save(model), feeds, "padded prompt")


def test_heads_are_normalised_before_they_are_rotated(save):
    settings = ", do_rotary = 1, qk_norm_epsilon = 0.5, k_norm_epsilon = 2.0"
    model, feeds = group_query("token", settings, ["q_gain", "k_gain"])
    ours = sb.Session(save(model)).run(None, feeds)[0]
    for name, epsilon in [("q", 0.5), ("k", 2)]:
        heads = feeds[name].reshape(2, 1, -1, SIZE)
        heads = heads / np.sqrt((heads**2).mean(-1, keepdims=True) + epsilon)
        feeds[name] = (heads * feeds.pop(f"{name}_gain")).reshape(2, 1, -1)
    theirs = peer_run(group_query("token", ", do_rotary = 1")[0], feeds)[0]
    np.testing.assert_allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize(
    ("settings", "extras", "message"),
    [
        (", smooth_softmax = 1", [], "attribute smooth_softmax is not supported"),
        (", qk_output = 1", [], "attribute qk_output"),
        (", sliding_window_cache = 1", [], "attribute sliding_window_cache"),
        (', v_quant_type = "PER_TENSOR"', [], "attribute v_quant_type"),
        (", of_next_year = 0", [], "attribute of_next_year"),
        ("", ["sink"], "input head_sink is not supported"),
        ("", ["q_gain"], "q_norm_weight and k_norm_weight must be given together"),
        (", local_window_size = 0", [], "local_window_size is 0; it must be -1, or positive"),
    ],
)
def test_what_is_not_followed_is_refused_by_name(save, settings, extras, message):
    with pytest.raises(sb.ModelError, match=message):
        sb.Session(save(group_query("token", settings, extras)[0]))


@pytest.mark.parametrize(
    ("last", "total", "message"),
    [
        ([8, 3], 7, "seqlens_k', the index 8 .* 0 to 6"),
        ([19, 3], 20, "seqlens_k', the index 19 .* 0 to 6"),
        ([-1, 3], 7, "seqlens_k', the index -"),
        ([6], 7, r"seqlens_k', a tensor of shape \[1\]"),
    ],
)
def test_lengths_that_do_not_fit_the_cache_are_an_error(save, last, total, message):
    model, feeds = group_query("token", ", do_rotary = 1")
    feeds |= {"last": np.int32(last), "total": np.array(total, np.int32)}
    with pytest.raises(sb.Error, match=message):
        sb.Session(save(model)).run(None, feeds)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("pk", (2, 2 * SHARED, 6, SIZE // 2)),
        ("pv", (2, SHARED, 3, SIZE)),
        ("bias", (2, 1, 1, 3)),
        ("bias", (2, 1, 1, 9)),
    ],
)
def test_a_past_or_a_bias_of_another_shape_is_an_error(save, name, shape):
    model, feeds = group_query("token", "", ["bias"])
    for size in model.graph.input[list(feeds).index(name)].type.tensor_type.shape.dim:
        size.Clear()
    session = sb.Session(save(model))
    session.run(None, feeds)
    with pytest.raises(sb.Error, match="shape"):
        session.run(None, feeds | {name: normal(*shape)})


@pytest.mark.parametrize("positions", [np.int64([4]), np.int64([[5, 0, 9], [1, 2, 3]])])
@pytest.mark.parametrize(
    ("shape", "settings", "pairs"),
    [
        ((2, 3, HEADS * SIZE), "interleaved = 0", 16),
        ((2, HEADS, 3, SIZE), "interleaved = 1", 16),
        ((2, 3, HEADS * SIZE), f"num_heads = {HEADS}, rotary_embedding_dim = 8", 4),
    ],
)
def test_rotary_embeddings_match_onnx_runtime(save, shape, settings, pairs, positions):
    feeds = {"x": normal(*shape), "positions": positions}
    node = f"com.microsoft.RotaryEmbedding<{settings}>(x, positions, cos, sin)"
    tables = {name: x[:, :pairs].copy() for name, x in TABLES.items()}
    assert "Rotary" in operators(assert_matches_peer(save(model_of(node, feeds, **tables)), feeds))


def decoder():
    text = f"""(int64[n, t] input_ids, int64[n, all] attention_mask,
            float[n, {SHARED}, p, {SIZE}] "{PAST[0]}",
            float[n, {SHARED}, p, {SIZE}] "{PAST[1]}")
            => (float[] logits, float[] "present.0.key", float[] "present.0.value") {{
        counts = ReduceSum(attention_mask, ones)
        ends = Sub(counts, ones)
        last = Cast<to = 6>(ends)
        shape = Shape(attention_mask)
        width = Gather(shape, one)
        total = Cast<to = 6>(width)
        x = Gather(words, input_ids)
        normed = SimplifiedLayerNormalization<epsilon = 0.01, axis = -1, stash_type = 1>(x, gain)
        qkv = MatMul(normed, w)
        mixed, "present.0.key", "present.0.value" = com.microsoft.GroupQueryAttention<
            num_heads = {HEADS}, kv_num_heads = {SHARED}, do_rotary = 1
        >(qkv, "", "", "{PAST[0]}", "{PAST[1]}", last, total, cos, sin)
        y, "", "", sum = com.microsoft.SkipSimplifiedLayerNormalization<epsilon = 0.01>(
            mixed, x, gain, bias)
        both = Add(y, sum)
        logits = MatMul(both, head)
    }}"""
    weights = {"words": normal(257, 128), "w": normal(128, 256) / 12, "head": normal(128, 257) / 30}
    vectors = {"gain": normal(128), "bias": normal(128) / 2, "one": 1, "ones": np.int64([1])}
    model = build(text, **weights, **vectors, **TABLES)
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    return model


def test_a_decoder_layer_is_fused_and_quantized(save, tmp_path):
    source, output, past = save(decoder()), tmp_path / "q.onnx", normal(1, SHARED, 4, SIZE)
    feeds = {"input_ids": np.int64([[7, 8]]), "attention_mask": np.ones((1, 6), np.int64)}
    feeds |= {PAST[0]: past, PAST[1]: -past}
    expected = assert_matches_peer(source, feeds).run(None, feeds)[0]
    report = sb.quantize_model(source, output)
    assert len(report.layers) == 3, "the tables of angles are no layers"
    onnx.checker.check_model(output, full_check=True)
    session = assert_matches_peer(output, feeds, 0.05)
    assert {"Attention", "Rotary"} <= set(operators(session))
    assert cosine(session.run(None, feeds)[0], expected).min() > 0.999


def test_a_decoder_generates_what_onnx_runtime_predicts(tmp_path):
    onnx.save(decoder(), path := tmp_path / "model.onnx")
    (tmp_path / "config.json").write_text('{"model_type": "llama", "max_position_embeddings": 40}')
    (tokenizer := decoders.tokenizer()).save_pretrained(tmp_path)
    ids = tokenizer.encode("Hello")
    for _ in range(6):
        feeds = {"input_ids": np.int64([ids]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        empty = dict.fromkeys(PAST, np.zeros((1, SHARED, 0, SIZE), np.float32))
        ids.append(int(peer_run(path, feeds | empty)[0][0, -1].argmax()))
    assert sb.Generator(tmp_path).generate("Hello", max_tokens=6) == tokenizer.decode(ids[5:])
