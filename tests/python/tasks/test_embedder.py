import json
import shutil

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling

import samebits as sb
from support import MINILM, SENTENCES, assert_same_bytes, cosine

LONG = ["word " * 200, "several longer words " * 100]


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def saved(pipeline, minilm, folder):
    pipeline.save(str(folder))
    (folder / "model.onnx").symlink_to(minilm)
    return folder


def test_the_published_configuration_gives_sentence_transformers_vectors(
    oracle, minilm, tmp_path, caplog
):
    from huggingface_hub import snapshot_download

    published = snapshot_download(
        "sentence-transformers/all-MiniLM-L6-v2", allow_patterns=["*.json"]
    )
    shutil.copytree(published, tmp_path / "m", ignore=shutil.ignore_patterns("*.safetensors"))
    (tmp_path / "m/model.onnx").symlink_to(minilm)
    embedder = sb.Embedder(tmp_path / "m")
    np.testing.assert_allclose(
        embedder.encode(SENTENCES + LONG), oracle.encode(SENTENCES + LONG), atol=1e-4
    )
    assert (embedder.max_length, embedder.truncated) == (256, 1)
    assert "1 of 8 texts were cut to 256 tokens" in caplog.text
    assert "pooling" not in caplog.text


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "lasttoken"])
def test_pooling_dense_modules_and_prompts_follow_the_configuration(oracle, minilm, tmp_path, mode):
    torch.manual_seed(0)
    modules = [
        oracle[0],
        Pooling(384, mode, include_prompt=mode != "mean"),
        Dense(384, 20),
        *([Normalize()] * (mode == "cls")),
    ]
    pipeline = SentenceTransformer(modules=modules, prompts={"query": "query: "}, device="cpu")
    embedder = sb.Embedder(saved(pipeline, minilm, tmp_path))
    for options in ({}, {"prompt_name": "query"}, {"prompt": "passage: "}):
        np.testing.assert_allclose(
            embedder.encode(SENTENCES, **options), pipeline.encode(SENTENCES, **options), atol=1e-4
        )


def test_a_module_or_pooling_that_is_missing_is_refused(oracle, minilm, tmp_path):
    folder = saved(
        SentenceTransformer(modules=[oracle[0], Pooling(384, "weightedmean")], device="cpu"),
        minilm,
        tmp_path,
    )
    with pytest.raises(sb.ModelError, match="weightedmean"):
        sb.Embedder(folder)
    modules = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*modules, {"type": "mine.Custom"}]))
    with pytest.raises(sb.ModelError, match=r"mine\.Custom"):
        sb.Embedder(folder, pooling="mean")


def test_int8_is_close_to_float_and_says_how_it_pools(minilm_int8, caplog):
    quantized = sb.Embedder(minilm_int8)
    assert caplog.text.count("no pooling config") == 1
    assert quantized.max_length == 512
    cosines = cosine(quantized.encode(SENTENCES), sb.Embedder(MINILM).encode(SENTENCES))
    is_sentence = np.array([len(text) > 10 for text in SENTENCES])
    assert cosines[is_sentence].min() >= 0.995
    assert cosines[~is_sentence].min() >= 0.97  # a text of special tokens alone loses the most


def test_order_is_kept_and_a_text_is_the_same_in_any_company(minilm_int8):
    embedder = sb.Embedder(minilm_int8, threads=1)
    texts = SENTENCES + LONG
    alone = np.concatenate([embedder.encode([text]) for text in texts])
    order = np.random.default_rng(0).integers(len(texts), size=30)
    assert_same_bytes(embedder.encode(texts[index] for index in order), alone[order])
    assert embedder.encode([]).shape == (0, 384)


def test_bad_arguments_are_named(minilm_int8, tmp_path):
    embedder = sb.Embedder(minilm_int8)
    with pytest.raises(TypeError, match="list of strings"):
        embedder.encode("one text")
    with pytest.raises(TypeError, match=r"texts\[1\] is None"):
        embedder.encode(["a", None])
    with pytest.raises(ValueError, match="surrogate"):
        embedder.encode(["\ud800"])
    with pytest.raises(ValueError, match="no prompt named 'query'"):
        embedder.encode(["a"], prompt_name="query")
    with pytest.raises(ValueError, match="from 3 to 512"):
        sb.Embedder(minilm_int8, max_length=600)
    shutil.copy(minilm_int8 / "model.onnx", tmp_path)
    with pytest.raises(sb.ModelError, match=r"no tokenizer\.json"):
        sb.Embedder(tmp_path)
