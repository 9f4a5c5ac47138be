"""Steps that run a block of rows at a time, or for the first token alone, change no byte."""

from functools import partial

import numpy as np
import onnx
import pytest

import families
import samebits as sb
from samebits import _core
from support import assert_same_bytes, build, cosine, normal, peer_run, token_feeds

pytestmark = pytest.mark.filterwarnings("ignore")

# With this many, no thread would have enough rows, so each step runs on all of them.
UNCHAINED = 200

BLOCK = """
(float[b, 16, h, w] x) => (float[b, 16, y, z] y, float[b, 16, y, z] narrow) {{
    wide = Conv(x, expand, bias)
    active = Relu(wide)
    filtered = Conv<group = 96, {window}>(active, filters, bias)
    narrow = Conv(filtered, project)
    mixed = Conv(narrow, mix)
    y = Add(mixed, narrow)
}}
"""


def barriers(session, feeds):
    return len(_core.log_jobs(lambda: session.run(None, feeds)))


@pytest.mark.parametrize(
    ("window", "kernel"),
    [
        ("pads = [1, 1, 1, 1]", (3, 3)),
        ("pads = [0, 0, 1, 1], strides = [2, 2]", (3, 3)),
        ("pads = [7, 0, 9, 2], dilations = [2, 1]", (3, 5)),
        ("strides = [3, 1]", (1, 2)),
    ],
)
def test_a_depthwise_convolution_between_two_others(window, kernel, save, tmp_path):
    weights = {"expand": normal(96, 16, 1, 1), "filters": normal(96, 1, *kernel)}
    weights |= {"bias": normal(96), "project": normal(16, 96, 1, 1), "mix": normal(16, 16, 1, 1)}
    source = save(build(BLOCK.format(window=window), **weights))
    feeds = {"x": normal(2, 16, 61, 53)}
    sb.quantize_model(source, static := tmp_path / "static.onnx", "int8", "static", [feeds] * 16)
    for path in (source, static):
        expected = sb.Session(path, UNCHAINED).run(None, feeds)
        for backend, threads in zip(sb.backends(), [1, 3] * 9, strict=False):
            session = sb.Session(path, threads, backend=backend)
            for ours, theirs in zip(session.run(None, feeds), expected, strict=True):
                assert_same_bytes(ours, theirs)
        assert cosine(expected[0].ravel(), peer_run(source, feeds)[0].ravel()) > 0.998
    # The first three convolutions share one.
    waits = [barriers(sb.Session(source, threads), feeds) for threads in (2, UNCHAINED)]
    assert waits[0] == waits[1] - 2


@pytest.mark.parametrize("family", ["bert", "modernbert"])
def test_an_encoders_steps_wait_twice_a_layer(family, tmp_path):
    layers = families.save(family, tmp_path / "float", "").config.num_hidden_layers
    sb.quantize_model(tmp_path / "float", path := tmp_path / "int8.onnx", cures="none")
    names = [port.name for port in sb.Session(path).get_inputs()]
    feeds = {name: token_feeds([150, 7, 131, 150])[name] for name in names}
    for skips in (False, True):
        (expected,) = sb.Session(path, UNCHAINED, skip_padding=skips).run(None, feeds)
        for threads in (1, 2, 5):
            session = sb.Session(path, threads, skip_padding=skips)
            for _ in range(2):
                assert_same_bytes(session.run(None, feeds)[0], expected)
    per_layer = 2 if family == "bert" else 4  # the other turns its queries and keys apart
    assert barriers(sb.Session(path, 2), feeds) <= per_layer * layers + 10


@pytest.mark.parametrize(("width", "waits"), [(256, 1), (768, 2)])
def test_few_rows_are_chained_only_through_few_weights(width, waits, save):
    text = f"""(float[16, {width}] x) => (float[16, {width}] y) {{
        inner = MatMul(x, first)
        y = MatMul(inner, second)
    }}"""
    path = save(build(text, first=normal(width, width), second=normal(width, width)))
    session, feeds = sb.Session(path, 2), {"x": normal(16, width)}
    assert barriers(session, feeds) == waits
    assert_same_bytes(session.run(None, feeds)[0], sb.Session(path, 1).run(None, feeds)[0])


SLICED = """
(float[1, 1, 512] x, float[1024] skip) => (float[1, 1, 1024] sum, float[1, 1, 8, 64] y) {
    product = MatMul(x, weight)
    biased = Add(product, bias)
    sum = Add(biased, skip)
    squared = Mul(sum, sum)
    heads = Reshape(squared, shape)
    normed = LayerNormalization(heads, gain)
    left, right = Split<axis = 3, num_outputs = 2>(normed)
    y = Sub(left, right)
}
"""


@pytest.mark.parametrize("weights", [None, "int8", "int5", "nf4"])
def test_a_single_rows_steps_run_in_slices(weights, save, tmp_path):
    constants = {"weight": normal(512, 1024), "bias": normal(1024), "gain": normal(128)}
    path = source = save(build(SLICED, shape=np.array([1, 1, 8, 128]), **constants))
    if weights:
        sb.quantize_model(source, path := tmp_path / "small.onnx", weights, cures="none")
    feeds = {"x": normal(1, 1, 512), "skip": normal(1024)}
    expected = sb.Session(path, 1).run(None, feeds)
    for backend, threads in zip(sb.backends(), [2, 3, 4] * 3, strict=False):
        outputs = sb.Session(path, threads, backend=backend).run(None, feeds)
        for ours, theirs in zip(outputs, expected, strict=True):
            assert_same_bytes(ours, theirs)
    assert cosine(expected[1].ravel(), peer_run(path, feeds)[1].ravel()) > 0.9999


WIDE = {
    "hidden_size": 512,
    "intermediate_size": 1024,
    "initializer_range": 0.05,
    "sliding_window": 128,
}
WIDE |= {"num_hidden_layers": 2, "num_attention_heads": 8, "num_key_value_heads": 4, "head_dim": 64}


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("granite-biased", None),
        ("gemma2", {"weights": "int8", "attention": "float32"}),
        ("gemma3", {"weights": "int4"}),
        ("granite", {"weights": "trellis3"}),
        ("smollm3", {"weights": "int4", "cache": "int8"}),
    ],
)
def test_a_decoded_token_waits_four_times_a_layer(family, options, tmp_path):
    families.save(family, path := tmp_path / "float", changes=WIDE)
    if options:
        sb.quantize_model(path, path := tmp_path / "small", cures="none", **options)
    prompt, tokens = families.IDS[0, :62].tolist(), families.IDS[0, 62:67].tolist()
    expected = sb.Generator(path, threads=1)._core.feed(_core.DecoderState(), prompt + tokens, 5)
    waits = {}
    for threads in (2, 3, 4):  # three cannot share four heads evenly
        decoder, state = sb.Generator(path, threads=threads)._core, _core.DecoderState()
        decoder.feed(state, prompt, 1)
        assert_same_bytes(np.concatenate([decoder.feed(state, [t], 1) for t in tokens]), expected)
        waits[threads] = len(_core.log_jobs(partial(decoder.feed, state, [5], 1)))
    assert waits == {2: 4 * 2, 3: 5 * 2, 4: 4 * 2}


@pytest.mark.parametrize("family", ["bert", "roberta", "mpnet", "modernbert-biased"])
def test_a_classifier_computes_one_row_of_its_last_layer(family, save, tmp_path):
    families.save(family, tmp_path / "float", "ForSequenceClassification")
    sb.quantize_model(tmp_path / "float", path := tmp_path / "int8.onnx", cures="none")
    model = onnx.load(path)
    *_, pooling = (
        node
        for node in model.graph.node
        if node.op_type == "Gather" and any(a.name == "axis" and a.i == 1 for a in node.attribute)
    )
    model.graph.output.append(onnx.helper.make_tensor_value_info(pooling.input[0], 1, None))
    short, whole = sb.Session(path), sb.Session(save(model))
    feeds = {port.name: token_feeds([40, 3, 17])[port.name] for port in short.get_inputs()}
    assert_same_bytes(short.run(None, feeds)[0], whole.run(None, feeds)[0])
    work = [sum(count for count, _ in own._core.work(feeds)) for own in (short, whole)]
    assert work[0] < 0.85 * work[1]


@pytest.mark.parametrize("family", ["granite-biased", "gemma2"])
def test_a_prompts_last_layer_computes_only_the_tokens_whose_logits_are_wanted(family, tmp_path):
    model = families.save(family, tmp_path, changes=WIDE)
    decoder, prompt = sb.Generator(tmp_path, threads=UNCHAINED)._core, families.IDS[0].tolist()

    def feed(wanted):
        return decoder.feed(_core.DecoderState(), prompt, wanted)

    families.assert_close(every := feed(len(prompt)), families.peer_logits(model))
    assert_same_bytes(feed(3), every[-3:])
    # The head is left out, and so are three products of the layer.
    none, whole = (len(_core.log_jobs(partial(feed, wanted))) for wanted in (0, len(prompt)))
    assert none <= whole - 4


def test_first_token_pooling_computes_one_row_of_its_last_layer(tmp_path):
    families.save("bert", tmp_path, "")
    texts = ["a heron waited at the pond", "ok", "the ferry"]
    first, whole = (sb.Embedder(tmp_path, pooling=kind) for kind in ("cls", "mean"))
    feeds, _ = whole._encoder.pad([whole._encoder.tokenize(text) for text in texts])
    expected = sb.Session(tmp_path).run(None, feeds)[0][:, 0]
    assert_same_bytes(first.encode(texts), _core.normalize_rows(expected))
    work = [sum(count for count, _ in own._session._core.work(feeds)) for own in (first, whole)]
    assert work[0] < 0.7 * work[1]


@pytest.mark.parametrize(("pads", "size"), [([1, 1, 1, 1], (9, 75)), ([0, 3, 2, 0], (20, 8))])
def test_winograds_convolution_gives_the_exact_sums(pads, size, save):
    text = f"""(uint8[b, 32, h, w] x) => (int32[b, 80, y, z] y) {{
        y = ConvInteger<pads = {pads}>(x, filters, zero_point, filter_zero_point)
    }}"""
    rng = np.random.default_rng(0)
    filters, x = (rng.integers(0, 256, s, np.uint8) for s in [(80, 32, 3, 3), (2, 32, *size)])
    filters[0], x[0] = 0, 255
    zero_points = {"zero_point": np.uint8(3), "filter_zero_point": np.uint8(255)}
    path = save(build(text, filters=filters, **zero_points))
    (expected,) = peer_run(path, {"x": x}, exact=True)
    for backend in sb.backends():
        assert_same_bytes(sb.Session(path, 3, backend=backend).run(None, {"x": x})[0], expected)
