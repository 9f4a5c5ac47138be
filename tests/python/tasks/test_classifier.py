import json
import shutil
import subprocess
import sys

import numpy as np
import pytest
import transformers
from PIL import Image
from sentence_transformers import CrossEncoder

import samebits as sb
import tiny
from support import SENTENCES, build, export_in_process, normal, samebits

RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
PAIRS = [("where does the heron wait?", text) for text in SENTENCES]


def assert_same_predictions(ours, theirs):
    for mine, expected in zip(ours, theirs, strict=True):
        assert [found["label"] for found in mine] == [found["label"] for found in expected]
        np.testing.assert_allclose(
            [found["score"] for found in mine], [found["score"] for found in expected], atol=1e-4
        )


@pytest.fixture(scope="module")
def moods(tiny_bert):
    return export_in_process(tiny_bert(id2label={0: "calm", 1: "glad", 2: "triste é"}))


@pytest.fixture
def colours(tmp_path):
    """A classifier of images that names the strongest channel."""
    model = build(
        """(float[n, 3, 8, 8] x) => (float[n, 3] y) {
            y = ReduceMean<keepdims = 0>(x, axes)
        }""",
        axes=np.array([2, 3]),
    )
    folder = tmp_path / "colours"
    folder.mkdir()
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    settings = {"input_size": [3, 8, 8], "mean": [0.5] * 3, "std": [0.5] * 3}
    labels = {"label_names": ["r", "g", "b"], "label_descriptions": {"r": "red", "g": "green"}}
    config = {"architecture": "mean", "pretrained_cfg": settings, **labels}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("problem", [None, "regression", "multi_label_classification"])
def test_texts_and_pairs_score_as_in_transformers(moods, tmp_path, problem, caplog):
    folder = shutil.copytree(moods, tmp_path / "m")
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"problem_type": problem}))
    oracle = transformers.pipeline(
        "text-classification", str(folder), top_k=None, truncation=True, max_length=40
    )
    classifier = sb.Classifier(folder)
    texts = [*SENTENCES, "long " * 50]
    assert_same_predictions(classifier.predict(texts), oracle(texts))
    assert classifier.truncated == 1 and "1 of 7 texts were cut to 40" in caplog.text
    pairs = [(text, "and its pair") for text in texts]
    expected = oracle([{"text": first, "text_pair": second} for first, second in pairs])
    assert_same_predictions(classifier.predict(pairs), expected)


def test_a_cross_encoder_scores_as_in_sentence_transformers():
    classifier = sb.Classifier(RERANKER)
    together = classifier.predict(PAIRS)
    scores = [labels[0]["score"] for labels in together]
    np.testing.assert_allclose(scores, CrossEncoder(RERANKER).predict(PAIRS), atol=1e-4)
    assert [classifier.predict([pair])[0] for pair in PAIRS] == together


def test_images_come_as_paths_pictures_or_arrays(colours, tmp_path):
    Image.new("RGB", (30, 20), "red").save(tmp_path / "a.jpg")
    blue = np.full((5, 5, 3), (0, 0, 200), np.uint8)
    images = [tmp_path / "a.jpg", Image.new("RGB", (9, 40), "green"), blue, str(tmp_path / "a.jpg")]
    classifier = sb.Classifier(colours)
    found = classifier.predict(iter(images))
    assert [labels[0]["label"] for labels in found] == ["red", "green", "b", "red"]
    logits = np.array([200, 0, 0]) / 127.5 - 1
    expected = np.exp(logits) / np.exp(logits).sum()
    np.testing.assert_allclose([label["score"] for label in found[2]], expected, atol=1e-6)
    assert classifier.predict(blue[None], top_k=1) == [found[2][:1]]
    assert classifier.predict([]) == []
    assert [classifier.predict(image) for image in images[:2]] == found[:2]


def test_bad_arguments_are_named(moods, colours, minilm):
    texts, images = sb.Classifier(moods), sb.Classifier(colours)
    for call, message in (
        (lambda: texts.predict({"a", "set"}), "list of texts or pairs"),
        (lambda: texts.predict(["a", ("a", "b", "c")]), r"inputs\[1\] is tuple"),
        (lambda: texts.predict([("a", None)]), r"inputs\[0\]\[1\] is None"),
        (lambda: texts.predict(["a"], top_k=0), "at least 1"),
        (lambda: images.predict(7), r"such as \[image\]"),
        (lambda: images.predict(normal(8, 8, 3)), r"one array of \[8, 8, 3\]"),
        (lambda: images.predict(["a text"]), "cannot read 'a text'"),
        (lambda: sb.Classifier(moods, activation="tanh"), "softmax, sigmoid, none"),
        (lambda: sb.Classifier(minilm), "use Embedder"),
    ):
        with pytest.raises(sb.Error, match=message):
            call()
    config = json.loads((colours / "config.json").read_text())
    (colours / "config.json").write_text(json.dumps(config | {"label_names": ["a", "b"]}))
    with pytest.raises(sb.ModelError, match=r"gives 3 scores.*names 2"):
        sb.Classifier(colours).predict([Image.new("L", (8, 8))])


def test_two_texts_need_no_mask_and_no_special_token(tmp_path):
    text = """(int64[b, t] input_ids) => (float[b, 2] logits)
        { rows = Gather(table, input_ids) logits = ReduceMax<keepdims = 0>(rows, tokens) }"""
    model = build(text, table=normal(32, 2), tokens=[1])
    (tiny.classifier(tmp_path) / "model.onnx").write_bytes(model.SerializeToString())
    tokenizer = json.loads((tmp_path / "tokenizer.json").read_text())
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer | {"post_processor": None}))
    classifier, texts = sb.Classifier(tmp_path), ["the ferry", "a heron"]
    assert classifier.predict(texts) == list(map(classifier.predict, texts))


def test_the_command_runs_with_its_standard_streams_closed(tmp_path):
    command = [sys.executable, "-m", "samebits", "classify", tiny.classifier(tmp_path), "a", "-"]
    assert subprocess.run(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", *command]).returncode == 0


def test_the_command_takes_folders_and_names_a_broken_image(colours, tmp_path):
    folder = tmp_path / "pictures"
    folder.mkdir()
    Image.new("RGB", (9, 9), "green").convert("CMYK").save(folder / "a.jpg")
    (folder / "notes.txt").write_text("no image")
    done = samebits("classify", colours, folder)
    assert done.stdout.split("\t")[1:] == ["green", f"{folder / 'a.jpg'}\n"]
    assert "skipped 1 other file" in done.stderr
    (folder / "b.png").write_bytes(b"\x89PNG")
    done = samebits("classify", colours, folder)
    assert done.returncode == 1 and "b.png' as an image" in done.stderr


def test_the_command_takes_texts_files_pairs_and_queries(moods, tmp_path):
    def classified(*arguments):
        return json.loads(samebits("classify", *arguments, "--json").stdout)

    table, classifier = tmp_path / "t.csv", sb.Classifier(moods)
    table.write_text("q,a\none,two\n")
    (tmp_path / "t.txt").write_text("b\n\n")
    found = classified(moods, "[bold] and/or", tmp_path / "t.txt")
    assert [row["labels"] for row in found] == classifier.predict(["[bold] and/or", "b", ""])
    (row,) = classified(moods, table, "--column", "q", "--pair-column", "a")
    assert [row["labels"]] == classifier.predict([("one", "two")])
    assert "no file 'absent.txt'" in samebits("classify", moods, "absent.txt").stderr
    ranked = classified(RERANKER, "--query", PAIRS[0][0], "Trains run late.", SENTENCES[0])
    assert [row["index"] for row in ranked] == [1, 0]


def test_the_command_lists_the_best_hits_of_many_chunks(tmp_path):
    model, texts = tiny.classifier(tmp_path, ["LABEL_0"]), tiny.texts(700)
    options = ("--query", "a heron", "--top-k", 3, "--prompt", "ok ", "--json")
    found = json.loads(samebits("classify", model, "-", *options, stdin="\n".join(texts)).stdout)
    hits = sb.Classifier(model).rank("a heron", texts, 3, return_documents=True, prompt="ok ")
    assert [(row["index"], row["labels"][0]["score"], row["input"]) for row in found] == [
        tuple(hit.values()) for hit in hits
    ]


def test_the_command_answers_a_line_before_the_next_one_comes(tmp_path, monkeypatch):
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    classifier = sb.Classifier(tiny.classifier(tmp_path))
    command = ["timeout", "60", sys.executable, "-m", "samebits", "classify", tmp_path, "-"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(command, text=True, **pipes) as process:
        for text in ("a", "the ferry", ""):
            print(text, file=process.stdin, flush=True)
            best = classifier.predict(text)[0]
            assert process.stdout.readline() == f"{best['score']:.4f}\t{best['label']}\t{text}\n"
        assert process.communicate()[0] == "" and process.returncode == 0
