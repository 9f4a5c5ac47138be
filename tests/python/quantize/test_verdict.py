"""Each kind of model is judged by what its users rely on, on a bounded part of the data."""

import csv
import json
import pickle
import shutil

import numpy as np
import onnx
import pytest
import torch
from scipy.stats import spearmanr

import decoders
import samebits as sb
import tiny
from networks import chain, chain_data
from samebits import _core
from samebits.quantizer.reports.report import Output
from samebits.quantizer.reports.sentences import checking_prose
from support import build, normal

ROWS = [{"x": normal(64, 32)}]


def affine(weight, bias=0.0, shape=None):
    """With `shape`, the output is reshaped to it."""
    last = "Identity(b)" if shape is None else "Reshape(b, shape)"
    rows = "n" if shape in (None, [-1]) else shape[0]
    sizes = f"{rows}, {weight.shape[1]}" if shape is None else rows
    text = f"""(float[{rows}, 32] x) => (float[{sizes}] y)
        {{ a = MatMul(x, w) b = Add(a, bias) y = {last} }}"""
    return build(text, w=weight, bias=bias, **({} if shape is None else {"shape": shape}))


def outputs_of(*paths):
    return [sb.Session(path).run(None, ROWS[0])[0].astype(np.float64) for path in paths]


def with_weight(folder, copy, change):
    """A copy of a tiny model, whose last weight is changed."""
    shutil.copytree(folder, copy)
    model = onnx.load(copy / "model.onnx")
    (stored,) = (each for each in model.graph.initializer if each.name == "weight")
    changed = change(onnx.numpy_helper.to_array(stored))
    stored.CopyFrom(onnx.numpy_helper.from_array(changed, "weight"))
    onnx.save(model, copy / "model.onnx")
    return copy


def pairs(count):
    words = np.random.default_rng(0).choice(tiny.WORDS.split()[2:], (count, 2, 2))
    return [(" ".join(first), " ".join(second)) for first, second in words]


@pytest.fixture
def reranker(tmp_path):
    return tiny.classifier(tmp_path / "reranker", labels=("LABEL_0",))


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    folder = tmp_path_factory.mktemp("language")
    decoders.save("llama", folder)
    return folder


@pytest.mark.parametrize("shape", [None, [-1], [8]])
def test_a_constant_score_has_collapsed_though_its_sign_is_right(save, shape):
    source = save(affine(normal(32, 1), 100.0, shape))
    constant = save(affine(0 * normal(32, 1), 100.0, shape))
    report = sb.compare(source, constant, ROWS)
    assert (report.verdict, report.samples, report.cosine_min) == ("collapsed", 64, 1)
    assert "'y': its rank correlation is 0.0000" in report.problems
    assert sb.compare(source, source, ROWS).verdict == "good"


@pytest.mark.parametrize(
    ("noise", "verdict"), [(0.01, "good"), (0.3, "degraded"), (3, "collapsed")]
)
def test_scores_are_judged_by_spearmans_correlation(save, noise, verdict):
    paths = save(affine(normal(32, 1))), save(affine(normal(32, 1) + noise * normal(32, 1, seed=1)))
    exact, rounded = outputs_of(*paths)
    report = sb.compare(*paths, ROWS)
    (output,) = report.outputs
    assert (report.verdict, output.kind) == (verdict, "score")
    assert output.rank_correlation == pytest.approx(spearmanr(exact, rounded).statistic)
    assert output.r_squared == pytest.approx(1 - np.square(exact - rounded).mean() / exact.var())
    worst = np.argsort(-abs(exact - rounded).ravel())[:5]
    assert [sample["sample"] for sample in output.worst_samples] == list(worst)


def test_tied_scores_share_their_rank(save):
    text = "(float[n, 32] x) => (float[n, 1] y) { a = MatMul(x, w) y = Round(a) }"
    paths = [save(build(text, w=normal(32, 1) * scale)) for scale in (0.5, 0.2)]
    (output,) = sb.compare(*paths, ROWS).outputs
    assert output.rank_correlation == pytest.approx(spearmanr(*outputs_of(*paths)).statistic)


def test_too_few_scores_to_rank_never_pass_a_constant(save):
    source, constant = (save(affine(scale * normal(32, 1), 100.0)) for scale in (1, 0))
    verdicts = [sb.compare(source, constant, [{"x": normal(n, 32)}]).verdict for n in (1, 4)]
    assert verdicts == ["unchecked", "collapsed"]


@pytest.mark.parametrize("width", [1, 3, 32])
def test_a_constant_or_nan_is_seen_beside_a_large_offset(save, width):
    source = save(affine(normal(32, width), 1e4))
    for scale in (0, np.nan):
        report = sb.compare(source, save(affine(scale * normal(32, width), 1e4)), ROWS)
        assert report.verdict == "collapsed"
        assert "Collapsed" in report.to_html() and json.dumps(report.to_dict(), allow_nan=False)


def test_logits_that_hardly_vary_have_not_collapsed_while_every_choice_stays(save):
    def classifier(scale, bias):
        text = "(float[n, 32] x) => (float[n, 2] logits) { a = MatMul(x, w) logits = Add(a, b) }"
        return save(build(text, w=scale * normal(32, 2), b=np.float32([-bias, bias])))

    assert sb.compare(classifier(1e-3, 4), classifier(1e-3, 4.05), ROWS).verdict == "degraded"
    stuck = sb.compare(classifier(0.5, 4), classifier(0, 4), ROWS)
    assert 0.9 < stuck.outputs[0].top1 < 1
    assert "collapsed" in [level for level, text in stuck.outputs[0].problems() if "R²" in text]


def test_an_embedder_is_judged_by_its_nearest_neighbours(save):
    def neighbours(vectors):
        unit = vectors / np.linalg.norm(vectors, axis=1, keepdims=True)
        return np.argsort(-unit @ unit.T)[:, 1:9]

    weight = normal(32, 24)
    paths = save(affine(weight, 300.0)), save(affine(weight + normal(32, 24, seed=1) / 2, 300.0))
    kept = [np.isin(*rows) for rows in zip(*map(neighbours, outputs_of(*paths)), strict=True)]
    report = sb.compare(*paths, ROWS)
    assert report.cosine_min > 0.999 and report.verdict == "degraded"
    # A near tie counts as kept.
    assert 0 <= report.outputs[0].neighbour_recall - np.mean(kept) < 0.01
    assert "nearest neighbours" in report.problems[0]


def test_a_text_embedders_neighbours_are_those_of_its_pooled_vectors(tmp_path):
    source, texts = tiny.encoder(tmp_path / "float"), [" ".join(pair) for pair in pairs(64)]
    assert sb.compare(source, source, texts).outputs[0].neighbour_recall == 1
    flat = with_weight(source, tmp_path / "flat", lambda weight: weight[:, :1].repeat(32, 1))
    assert sb.compare(source, flat, texts).outputs[0].neighbour_recall < 0.5


def test_neighbours_are_those_of_the_vectors_as_the_model_truncates_them(tmp_path):
    source, texts = tiny.encoder(tmp_path / "float"), [" ".join(pair) for pair in pairs(64)]
    halved = with_weight(source, tmp_path / "halved", lambda w: w * (np.arange(32) < 16))
    assert sb.compare(source, halved, texts).outputs[0].neighbour_recall < 0.9
    (source / "config_sentence_transformers.json").write_text('{"truncate_dim": 16}')
    assert sb.compare(source, halved, texts).outputs[0].neighbour_recall == 1


def test_an_embedder_whose_config_names_one_label_is_no_reranker(tmp_path):
    plain = sb.compare(tiny.encoder(tmp_path), tmp_path)
    config = {"max_position_embeddings": 24, "id2label": {"0": "LABEL_0"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    report = sb.compare(tmp_path, tmp_path)
    assert (report.samples, report.outputs) == (72, plain.outputs)


@pytest.mark.parametrize(
    "name", ["config.json", "tokenizer.json", "config_sentence_transformers.json"]
)
def test_arrays_are_checked_whatever_lies_beside_the_model(tmp_path, name):
    (tiny.encoder(tmp_path) / name).write_text("[1]")
    ones = np.ones((20, 1), np.int64)
    data = [{"input_ids": np.arange(20)[:, None], "attention_mask": ones, "token_type_ids": ones}]
    assert sb.compare(tmp_path, tmp_path, data).verdict == "good"


@pytest.mark.parametrize("name", ["config.json", "tokenizer.json", "tokenizer_config.json"])
def test_a_model_of_arrays_is_unchecked_whatever_lies_beside_it(save, tmp_path, name):
    source = save(affine(normal(32, 24)))
    source.with_name(name).write_text("[1]")
    assert sb.quantize_model(source, tmp_path / "q.onnx").verdict == "unchecked"


def test_a_model_with_only_a_vocabulary_is_checked_and_keeps_its_released_bytes(tmp_path, caplog):
    source = tiny.encoder(tmp_path / "float")
    (source / "tokenizer.json").unlink()
    assert sb.quantize_model(source, tmp_path / "bare.onnx").verdict == "unchecked"
    assert "the built-in sentences are not used" in caplog.text and "tokenizer.json" in caplog.text
    (source / "vocab.txt").write_text("[UNK]\n[CLS]\n[SEP]\n[PAD]\n[MASK]\nthe\na\n")
    (source / "tokenizer_config.json").write_text('{"tokenizer_class": "BertTokenizer"}')
    assert sb.quantize_model(source, tmp_path / "q.onnx").samples == 72
    assert (tmp_path / "q.onnx").read_bytes() == (tmp_path / "bare.onnx").read_bytes()
    assert sb.quantize_model(source, tmp_path / "q.onnx", cures="bias").layers[-1].cures == ["bias"]


def test_top1_is_shown_for_logits_that_have_another_name(save):
    source = save(affine(normal(32, 24)))
    assert "top-1 agreement 100.0%" in sb.compare(source, source, ROWS).to_html()


def test_pairs_are_scored_as_a_classifier_scores_them(reranker, tmp_path):
    noisy = with_weight(reranker, tmp_path / "noisy", lambda w: w + normal(32, 1, seed=1) / 20)
    with (tmp_path / "pairs.csv").open("w", newline="") as file:
        csv.writer(file).writerows([("query", "text"), *pairs(40)])
    listed = sb.compare(reranker, noisy, pairs(40))
    read = sb.compare(reranker, noisy, tmp_path / "pairs.csv", column="query", pair_column="text")
    assert read.outputs == listed.outputs
    scores = [
        [hit["score"] for (hit,) in sb.Classifier(folder).predict(pairs(40))]
        for folder in (reranker, noisy)
    ]
    assert listed.outputs[0].rank_correlation == pytest.approx(spearmanr(*scores).statistic)
    written = sb.quantize_model(reranker, tmp_path / "q", data=iter(pairs(40)))
    assert (written.verdict, written.samples) == ("good", 40)


def test_a_reranker_is_checked_on_pairs_without_data(reranker, tmp_path):
    constant = with_weight(reranker, tmp_path / "constant", lambda weight: 0 * weight)
    report = sb.compare(reranker, constant)
    assert (report.verdict, report.samples) == ("collapsed", 64)
    assert "--min-cosine" not in report.to_html()


def test_min_cosine_says_that_it_sees_only_a_scores_sign(save, tmp_path, caplog):
    sb.quantize_model(save(affine(normal(32, 1), 99.0)), tmp_path / "q", data=ROWS, min_cosine=0.9)
    assert "min_cosine keeps only its sign" in caplog.text


def test_a_language_models_figures_are_those_of_its_logits(language_model, tmp_path):
    ids = np.random.default_rng(0).integers(0, 256, (8, 1, 256))
    cache = {
        port.name: np.zeros((1, port.shape[1], 0, port.shape[3]), np.float32)
        for port in sb.Session(language_model).get_inputs()
        if port.name.startswith("past")
    }
    fixed = {"attention_mask": np.ones((1, 256), int), "position_ids": np.arange(256)[None]}
    data = [{"input_ids": row, **fixed, **cache} for row in ids]
    report = sb.quantize_model(language_model, tmp_path / "q", "int6", data=data, cures="none")
    exact, rounded = (
        torch.tensor(np.concatenate([session.run(["logits"], feeds)[0] for feeds in data]))
        .double()
        .log_softmax(-1)
        for session in map(sb.Session, (language_model, tmp_path / "q"))
    )
    expected = torch.nn.functional.kl_div(rounded, exact, reduction="sum", log_target=True) / 2048
    assert (report.tokens, report.built_in_tokens) == (2048, 0)
    assert report.to_dict()["kl_mean"] == pytest.approx(expected.item(), rel=1e-4)
    assert report.outputs[0].top1 == (exact.argmax(-1) == rounded.argmax(-1)).sum().item() / 2048


@pytest.mark.parametrize("data", [None, ["A short text."]])
def test_a_language_model_is_checked_on_2048_tokens_at_least(language_model, tmp_path, data):
    report = sb.quantize_model(language_model, tmp_path / "q", data=data, cures="none")
    assert 2048 <= report.tokens < 2048 + 256 and report.kl_mean > 0
    assert report.tokens - report.built_in_tokens == (14 if data else 0)
    assert len(" ".join(checking_prose()).split()) > 2048  # whatever the tokenizer


def test_a_long_text_is_checked_within_the_budget(language_model, tmp_path):
    (tmp_path / "long.txt").write_text("The ferry leaves at seven.\n" * 20_000)
    calls = []
    report = sb.quantize_model(
        language_model,
        tmp_path / "q",
        data=tmp_path / "long.txt",
        cures="none",
        progress=lambda *call: calls.append(call),
    )
    assert (report.tokens, report.is_partial) == (4096, True)
    assert [call[1:] for call in calls if call[0] == "checking"] == [(n, 16) for n in range(17)]
    with pytest.raises(sb.Error, match="a language model takes single texts"):
        sb.quantize_model(language_model, tmp_path / "q", data=pairs(3))


def test_the_checked_samples_come_from_all_over_the_data(save):
    rows = normal(2000, 32)
    rows[:1900, 0] = 0
    damaged = normal(32, 24)
    damaged[0] *= -50
    paths = save(affine(normal(32, 24))), save(affine(damaged))
    report = sb.compare(*paths, [{"x": rows}])
    assert (report.samples, report.is_partial) == (512, True)
    assert all(sample["sample"] >= 1900 for sample in report.outputs[0].worst_samples)
    assert sb.compare(*paths, [{"x": rows}], check_samples=20).samples == 20
    whole = sb.compare(*paths, [{"x": rows[:600]}], check_samples=10**9)
    assert (whole.samples, whole.is_partial) == (600, False)


def test_an_endless_generator_ends_with_the_budget(save, tmp_path):
    endless = iter(lambda: ROWS[0], None)
    report = sb.quantize_model(save(affine(normal(32, 24))), tmp_path / "q.onnx", data=endless)
    assert (report.samples, report.is_partial) == (512, True)


def test_after_a_collapse_only_the_noisiest_layers_are_traced(save, tmp_path):
    model = chain()
    nodes = [onnx.helper.make_node("MatMul", [f"x{n}", f"e{n}"], [f"x{n + 1}"]) for n in range(30)]
    nodes[0].input[0], model.graph.node[0].input[0] = "x", "x30"
    for index, node in enumerate(nodes):
        model.graph.node.insert(index, node)
        turn = np.linalg.qr(normal(64, 64, seed=index))[0]
        model.graph.initializer.append(onnx.numpy_helper.from_array(turn, f"e{index}"))
    for examine, traced in [(False, 24), (True, 33)]:
        report = sb.quantize_model(
            save(model), tmp_path / "q.onnx", data=chain_data(16), cures=(), examine=examine
        )
        assert report.verdict == "collapsed" and report.blamed[0].name == "middle"
        assert sum(layer.effect is not None for layer in report.layers) == traced


def test_threads_change_no_byte_and_last_for_one_call(save, tmp_path):
    source, before, seen = save(chain()), _core.num_threads(), {}
    for threads in (1, 3):
        used = set()
        report = sb.quantize_model(
            source,
            tmp_path / "q.onnx",
            data=chain_data(20),
            threads=threads,
            progress=lambda *_, used=used: used.add(_core.num_threads()),
        )
        assert used == {threads} and _core.num_threads() == before
        seen[threads] = report.outputs, (tmp_path / "q.onnx").read_bytes()
    assert seen[1] == seen[3]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"cures": 5}, "cures is 5"),
        ({"cures": b"bias"}, "cures is b'bias'"),
        ({"cures": np.array("bias")}, "cures is array"),
        ({"cures": [np.zeros(3)]}, r"cures\[0\] is ndarray"),
        ({"examine": np.zeros(3)}, "examine is an array"),
        ({"check_samples": 0}, "check_samples is 0"),
        ({"threads": "two"}, "threads"),
        ({"progress": True}, "progress is bool"),
        ({"pair_column": "text"}, "there is no data"),
        ({"data": ["a"], "column": "a", "pair_column": "b"}, "regular file"),
        ({"data": [("a", "b", "c")]}, r"data\[0\] is tuple; it must be a text, or a pair"),
        ({"data": [("a", 1)]}, r"data\[0\]\[1\] is 1"),
    ],
)
def test_a_wrong_argument_is_named_and_nothing_is_written(reranker, tmp_path, options, message):
    with pytest.raises(sb.Error, match=message):
        sb.quantize_model(reranker, tmp_path / "q", **options)
    assert list(tmp_path.iterdir()) == [reranker]


@pytest.mark.parametrize(
    "name", ["x" * 300, "x" * 300 + ".onnx", "new/" + "x" * 300, "x/" * 3000], ids=len
)
def test_an_output_path_that_is_too_long_is_an_error(reranker, tmp_path, name):
    with pytest.raises(sb.Error, match=r"cannot write .* too long"):
        sb.quantize_model(reranker, tmp_path / name)
    assert list(tmp_path.iterdir()) == [reranker]


def test_a_released_pickles_logits_keep_their_verdict():
    output = Output("logits", 0.999, 0.99, 30.0, 0.8, 1, [30.0], [], [], [])
    for name in list(vars(output))[10:]:
        del vars(output)[name]
    assert pickle.loads(pickle.dumps(output)).problems() == [
        ("degraded", "'logits': its top-1 agreement is 80.0%")
    ]
