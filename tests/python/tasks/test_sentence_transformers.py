"""What sentence-transformers' users type, and the folders that they have, against that library."""

import json
import pickle
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Pooling, Transformer
from transformers import BertModel

import samebits as sb
import tiny
from samebits.models import export
from samebits.torch._export_checkpoint import export_folder
from support import SENTENCES, assert_same_bytes, export_in_process

QUERY = "where does the heron wait?"
PROMPTS = {"prompts": {"ask": "question: ", "tell": "fact: "}, "default_prompt_name": "ask"}


def assert_close(ours, theirs):
    np.testing.assert_allclose(ours, theirs, rtol=0, atol=1e-4, strict=True)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.fixture(scope="module")
def encoder(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("encoder")
    modules = [Transformer(str(tiny_bert(BertModel))), Pooling(16, "cls"), Dense(16, 12)]
    SentenceTransformer(modules=modules, **PROMPTS).save(str(folder), create_model_card=False)
    return export_in_process(folder)


@pytest.fixture(scope="module")
def reranker(tiny_bert, tmp_path_factory):
    folder = tmp_path_factory.mktemp("reranker")
    CrossEncoder(str(tiny_bert(num_labels=1)), **PROMPTS).save(str(folder), create_model_card=False)
    return export_in_process(folder)


@pytest.fixture
def folder(encoder, tmp_path):
    return shutil.copytree(encoder, tmp_path / "copy")


@pytest.mark.parametrize("loading", [{}, {"truncate_dim": 7, "device": "cpu"}])
def test_encode_takes_the_same_arguments(encoder, loading):
    ours = pickle.loads(pickle.dumps(sb.Embedder(encoder, **loading)))
    theirs = SentenceTransformer(str(encoder), **loading)
    for options in (
        {},
        {"batch_size": 2, "show_progress_bar": False, "convert_to_numpy": True},
        {"normalize_embeddings": True, "prompt_name": "tell"},
        {"truncate_dim": 9, "prompt": ""},
        {"truncate_dim": 3, "normalize_embeddings": True},
        {"truncate_dim": 99},
    ):
        for texts in (SENTENCES, SENTENCES[0], tuple(SENTENCES[:2]), np.array(SENTENCES)):
            assert_close(ours.encode(texts, **options), theirs.encode(texts, **options))
    bits = {"precision": "ubinary", "truncate_dim": 9}
    assert_same_bytes(ours.encode(QUERY, **bits), theirs.encode(QUERY, **bits))


def test_batch_size_bounds_a_batch_and_changes_no_byte(encoder, reranker):
    for call, inputs in (
        (sb.Embedder(encoder).encode, SENTENCES),
        (sb.Classifier(reranker).predict, [(QUERY, text) for text in SENTENCES]),
    ):
        sizes = []
        small = call(inputs, batch_size=4, progress=sizes.append)
        np.testing.assert_array_equal(small, call(inputs, progress=sizes.append))
        assert sizes == [4, 2, 6]


@pytest.mark.parametrize("options", [{}, {"prompt_name": "tell"}, {"prompt": "", "batch_size": 2}])
def test_a_reranker_scores_one_pair_and_ranks(reranker, options):
    ours, theirs = sb.Classifier(reranker), CrossEncoder(str(reranker))
    (found,) = ours.predict((QUERY, SENTENCES[0]), **options)
    assert found["score"] == pytest.approx(
        theirs.predict((QUERY, SENTENCES[0]), **options), abs=1e-4
    )
    for limits in ({}, {"top_k": 2, "return_documents": True}, {"top_k": 99}):
        expected = theirs.rank(QUERY, SENTENCES, **limits, **options)
        hits = ours.rank(QUERY, iter(SENTENCES), **limits, **options)
        assert hits == [pytest.approx(hit, abs=1e-4) for hit in expected]
    assert [hit["corpus_id"] for hit in ours.rank(QUERY, ["same"] * 3)] == [0, 1, 2]
    assert ours.rank(QUERY, []) == []


def test_two_strings_are_a_pair_only_as_a_tuple_for_a_reranker(reranker, tmp_path, caplog):
    moods = sb.Classifier(tiny.classifier(tmp_path))
    alone = [moods.predict("the ferry"), moods.predict("a heron")]
    assert moods.predict(["the ferry", "a heron"]) == alone and not caplog.text
    assert moods.predict(("the ferry", "a heron")) == alone
    assert len(sb.Classifier(reranker).predict(["the ferry", "a heron"])) == 2
    assert caplog.text.count("taking the two strings as two texts") == 2
    with pytest.raises(sb.Error, match="one score, and this one gives 2"):
        moods.rank("the ferry", ["a heron"])


def test_wrong_arguments_are_named(encoder, reranker):
    embedder, classifier = sb.Embedder(encoder), sb.Classifier(reranker)
    shared = [
        *(("batch_size", value) for value in (0, 1.5, "2")),
        *(("prompt_name", value) for value in (0, ["ask"], np.ones(2))),
        *(("progress", value) for value in (True, "bar")),
        ("show_progress_bar", np.ones(2)),
        ("prompt", 1),
        ("device", "cuda"),
        ("convert_to_tensor", True),
        ("batchsize", 1),
    ]
    for call, cases in (
        (
            lambda **options: embedder.encode("a", **options),
            [*shared, ("truncate_dim", 0), ("truncate_dim", "8"), ("normalize_embeddings", "no")],
        ),
        (lambda **options: classifier.predict([("a", "b")], **options), shared),
        (
            lambda query="a", texts=("b",), **options: classifier.rank(query, texts, **options),
            [("query", ["a"]), ("texts", "b"), ("top_k", -1), ("return_documents", "no"), *shared],
        ),
        (lambda **options: sb.Embedder(encoder, **options), [("truncate_dim", -1), ("token", "")]),
    ):
        for name, value in cases:
            with pytest.raises(sb.Error, match=name):
                call(**{name: value})


@pytest.mark.parametrize(
    ("file", "changes", "named"),
    [
        ("config_sentence_transformers", {"prompts": 1}, "prompts is 1"),
        ("config_sentence_transformers", {"prompts": {"ask": ["a"]}}, r"prompts\.ask"),
        ("config_sentence_transformers", {"default_prompt_name": "x"}, "default_prompt_name"),
        ("config_sentence_transformers", {"truncate_dim": "8"}, "truncate_dim"),
        ("sentence_bert_config", {"modality_config": {"message": {}}}, "chat template"),
        ("sentence_bert_config", {"modality_config": {"image": {}}}, r"modality_config\.text"),
        ("sentence_bert_config", {"transformer_task": "fill-mask"}, "transformer_task"),
        ("sentence_bert_config", {"config_args": {"num_hidden_layers": 0}}, "num_hidden_layers"),
        ("sentence_bert_config", {"processing_kwargs": {"text": {"max_length": 4}}}, "max_length"),
        ("1_Pooling/config", {"pooling_mode": 1}, "pooling_mode"),
        ("2_Dense/config", {"activation_function": "mine.Tanh"}, "activation_function"),
    ],
)
def test_a_setting_that_cannot_be_followed_is_named(folder, file, changes, named):
    edit(folder / f"{file}.json", **changes)
    with pytest.raises(sb.ModelError, match=named):
        sb.Embedder(folder).encode("a")


@pytest.mark.parametrize("function", ["Identity", "ReLU", "Sigmoid", "GELU"])
def test_a_dense_modules_activation(folder, function):
    named = f"{getattr(torch.nn, function).__module__}.{function}"
    edit(folder / "2_Dense/config.json", activation_function=named)
    expected = SentenceTransformer(str(folder)).encode(SENTENCES)
    assert_close(sb.Embedder(folder).encode(SENTENCES), expected)


@pytest.mark.parametrize(("has_onnx", "family"), [(True, "bert"), (False, "roberta")])
def test_the_oldest_layout_has_the_encoder_in_a_subfolder(
    folder, tmp_path, has_onnx, family, export_cache, monkeypatch
):
    monkeypatch.setattr(export, "_run_exporter", lambda source, to, _: export_folder(source, to))
    inner = folder / "0_Transformer"
    inner.mkdir()
    (folder / "sentence_bert_config.json").unlink()
    for path in [*folder.glob("model.*"), *folder.glob("tokenizer*"), folder / "config.json"]:
        path.rename(inner / path.name)
    (inner / f"sentence_{family}_config.json").write_text('{"max_seq_length": 9}')
    first, *others = json.loads((folder / "modules.json").read_text())
    first |= {"path": inner.name, "type": "sentence_transformers.models.Transformer"}
    (folder / "modules.json").write_text(json.dumps([first, *others]))
    if not has_onnx:
        (inner / "model.onnx").unlink()
    embedder = sb.Embedder(folder)
    assert_close(embedder.encode(SENTENCES), SentenceTransformer(str(folder)).encode(SENTENCES))
    assert embedder.max_length == 9
    sb.quantize_model(folder, tmp_path / "int8")
    copy = sb.Embedder(tmp_path / "int8")
    assert copy.max_length == 9
    np.testing.assert_allclose(copy.encode(SENTENCES), embedder.encode(SENTENCES), atol=0.1)
