import json
import logging
import shutil
import subprocess
from html.parser import HTMLParser

import numpy as np
import pytest
from onnxruntime import quantization

import samebits as sb
from networks import chain, chain_data
from support import MINILM, build, cosine, normal

HOSTILE = '<img src=x onerror="document.title=1"></td><script>document.title=2</script>'


@pytest.fixture
def pair(save, tmp_path):
    source = save(chain(HOSTILE))
    sb.quantize_model(source, tmp_path / "q.onnx")
    return source, tmp_path / "q.onnx"


def test_the_figures_are_those_of_the_two_models_outputs(pair):
    (feeds,) = chain_data()
    exact, rounded = (sb.Session(path).run(None, feeds)[0].astype(np.float64) for path in pair)
    report = sb.compare(*pair, chain_data())
    (output,), cosines, noise = report.outputs, cosine(exact, rounded), np.square(exact - rounded)
    assert (report.cosine_mean, report.cosine_min) == pytest.approx((cosines.mean(), cosines.min()))
    assert output.top1 == (exact.argmax(1) == rounded.argmax(1)).mean()
    assert output.snr_db == pytest.approx(10 * np.log10((exact**2).sum() / noise.sum()), abs=0.01)
    by_channel = 10 * np.log10((exact**2).sum(0) / noise.sum(0))
    assert output.channel_snr_db == pytest.approx(by_channel, abs=0.01)
    assert [sample["sample"] for sample in output.worst_samples] == list(cosines.argsort()[:5])
    assert json.loads(json.dumps(report.to_dict(), allow_nan=False))["blamed"] == ["middle"]


def test_a_layers_effect_is_that_of_quantizing_it_alone(pair, tmp_path):
    (feeds,) = chain_data(100)
    layers = sb.compare(*pair, [feeds]).layers
    sb.quantize_model(pair[0], tmp_path / "alone.onnx", rules=sb.Rule("(?!last).*"))
    exact, alone = (
        sb.Session(p).run(None, feeds)[0].ravel() for p in (pair[0], tmp_path / "alone.onnx")
    )
    assert layers[2].effect == pytest.approx(1 - cosine(exact, alone), rel=0.01)
    assert layers[2].snr_db == pytest.approx(-10 * np.log10(2 * layers[2].effect), abs=0.1)
    assert (layers[1].outlier_channel, layers[1].weights, layers[1].activations) == (
        7,
        "int8",
        "dynamic",
    )
    assert (
        layers[1].input_outlier > 1000 and layers[1].bytes == 64 * 64 + 64 * 4 and layers[1].ms > 0
    )


def test_a_collapse_is_never_silent(save, tmp_path, caplog):
    with caplog.at_level(logging.WARNING, "samebits"):
        report = sb.quantize_model(save(chain()), tmp_path / "q.onnx", data=chain_data(), cures=())
    assert "collapsed: 'logits': its mean cosine" in caplog.text
    assert [layer.name for layer in report.blamed] == ["middle"]
    assert (
        sb.quantize_model(save(chain()), tmp_path / "q.onnx", data=chain_data()).verdict == "good"
    )


def test_scores_beside_boxes_survive_and_their_loss_elsewhere_is_seen(save, tmp_path):
    source = save(
        build(
            """(float[n, 8, 50] x) => (float[n, 6, 50] y)
            { a = Conv(x, u) b = Conv(x, v) p = Sigmoid(a) boxes = Mul(p, size) scores = Sigmoid(b)
              y = Concat<axis=1>(boxes, scores) }""",
            u=normal(4, 8, 1),
            v=normal(2, 8, 1),
            size=640.0,
        )
    )
    data = [{"x": normal(32, 8, 50)}]
    (ours,) = sb.quantize_model(source, tmp_path / "q.onnx", "int8", "static", data).outputs
    assert min(ours.channel_snr_db) > 25

    class Reader(quantization.CalibrationDataReader):
        batches = iter(data)

        def get_next(self):
            return next(self.batches, None)

    quantization.quantize_static(source, tmp_path / "peer.onnx", Reader())
    report = sb.compare(source, tmp_path / "peer.onnx", data)
    assert report.cosine_min > 0.999
    assert (report.verdict, report.outputs[0].lost_channels) == ("collapsed", [4, 5])


def test_a_text_model_is_checked_without_data(tmp_path):
    report = sb.quantize_model(MINILM, tmp_path / "q.onnx")
    assert (report.verdict, report.checked_on) == ("good", "built-in sentences")
    assert report.outputs[0].worst_samples[0]["text"]


def test_models_in_the_wrong_order_get_a_note(pair, caplog):
    sb.compare(*pair, chain_data(20))
    assert not caplog.messages
    sb.compare(*reversed(pair), chain_data(20))
    assert "the float model must come first" in caplog.text


def test_models_that_do_not_correspond_are_refused(pair, save):
    for text, message in [
        (
            "(float[n, 64] x) => (float[] y) { y = Relu(x) }",
            "outputs do not correspond.*logits.* y",
        ),
        ("(float[n, 64] z) => (float[] logits) { logits = Relu(z) }", "inputs do not correspond"),
        (
            "(float[n, 64] x) => (float[] logits) { logits = Relu(x) }",
            r"shape \[1, 10\].*\[1, 64\]",
        ),
    ]:
        with pytest.raises(sb.ModelError, match=message):
            sb.compare(pair[0], save(build(text)), chain_data())
    with pytest.raises(sb.ModelError, match="comparing needs data"):
        sb.compare(*pair)


@pytest.mark.parametrize("lengths", [(30, 20), (20, 30)])
def test_an_output_whose_length_the_model_chooses_is_extended_with_zeros(save, lengths):
    text = """(float[1, 32] x) => (float[1, t] y) {
        a = MatMul(x, w) y = Slice(a, zero, length, one)
    }"""
    constants = {"w": np.eye(32, dtype="f"), "zero": np.array([0]), "one": np.array([1])}
    models = [save(build(text, length=np.array([length]), **constants)) for length in lengths]
    report = sb.compare(*models, [{"x": np.ones((1, 32), "f")}])
    assert report.cosine_mean == pytest.approx((20 / 30) ** 0.5)


def test_layers_are_examined_where_no_input_has_their_sizes(save, tmp_path):
    text = """(float[n, 8, t] x) => (float[n, 2, 4, ?] y) {
        a = Conv<strides = [2]>(x, w) b = Conv(a, w)
        batch = Shape<end = 1>(b) length = Shape<start = 2>(b)
        sizes = Concat<axis = 0>(batch, heads, length) y = Reshape(b, sizes)
    }"""
    model = build(text, w=normal(8, 8, 3), heads=np.array([2, 4]))
    data = [{"x": normal(1, 8, 21)}]
    report = sb.quantize_model(save(model), tmp_path / "q.onnx", data=data, examine=True)
    assert [0 < layer.effect < 1e-3 for layer in report.layers] == [True, True]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.links, self.texts = [], [], []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)
        self.links += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.texts += [data.strip()] * bool(data.strip())


def test_in_a_browser_the_page_leads_with_the_verdict_and_names_stay_text(pair, tmp_path):
    (tmp_path / "report.html").write_text(sb.compare(*pair, chain_data()).to_html(), "utf-8")
    offline = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]
    browser = [
        shutil.which("chromium"),
        "--headless",
        "--no-sandbox",
        f"--user-data-dir={tmp_path}",
    ]
    command = [*browser, *offline, "--dump-dom", (tmp_path / "report.html").as_uri()]
    page = Page(
        subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    )
    assert page.texts[0] == "samebits: collapsed" and page.texts[2] == "Collapsed"
    assert page.texts.index("middle") < page.texts.index("Every layer") < page.texts.index(HOSTILE)
    assert page.tags.count("svg") == 4
    assert not page.links and not {"script", "img", "link"} & set(page.tags)
