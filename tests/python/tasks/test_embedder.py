import json
import shutil
import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch
from sentence_transformers import SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling
from transformers import BertModel

import samebits as sb
from samebits import _core
from support import MINILM, SENTENCES, assert_same_bytes, cosine, export_in_process, normal

LONG = ["word " * 200, "several longer words " * 100]
ODD = [
    "  Two  spaces,\ta tab\nand a line ",
    " ",
    "Привет, İstanbul! ﬁ ２ 🙂 e\u0301",
    "a <mask> [SEP] </s>",
]


@pytest.fixture(scope="module")
def oracle():
    return SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")


def saved(pipeline, minilm, folder):
    pipeline.save(str(folder))
    (folder / "model.onnx").symlink_to(minilm)
    return folder


@pytest.mark.parametrize(
    ("name", "length", "cut"),
    [
        ("sentence-transformers/all-MiniLM-L6-v2", 256, 1),
        ("sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2", 128, 2),
        ("sentence-transformers/all-mpnet-base-v2", 384, 0),
        ("intfloat/e5-small-v2", 512, 0),
    ],
)
def test_a_published_model_gives_sentence_transformers_vectors(name, length, cut, caplog):
    embedder, texts = sb.Embedder(name), SENTENCES + ODD + LONG
    expected = SentenceTransformer(name, device="cpu").encode(texts, batch_size=1)
    np.testing.assert_allclose(embedder.encode(texts), expected, rtol=0, atol=1e-4)
    assert (embedder.max_length, embedder.truncated) == (length, cut)
    assert (f"{cut} of {len(texts)} texts were cut to {length} tokens" in caplog.text) == (cut > 0)
    assert "pooling" not in caplog.text


@pytest.mark.parametrize("mode", ["cls", "max", "mean", "lasttoken"])
def test_pooling_dense_modules_and_prompts_follow_the_configuration(
    oracle, minilm, tmp_path, mode, caplog
):
    torch.manual_seed(0)
    modules = [
        oracle[0],
        Pooling(384, mode, include_prompt=mode != "mean"),
        Dense(384, 20),
        *([Normalize()] * (mode == "cls")),
    ]
    pipeline = SentenceTransformer(
        modules=modules,
        prompts={"query": "query: "},
        device="cpu",
        truncate_dim=8 if mode == "cls" else None,
    )
    embedder = sb.Embedder(saved(pipeline, minilm, tmp_path))
    for options in ({}, {"prompt_name": "query"}, {"prompt": "passage: "}):
        np.testing.assert_allclose(
            embedder.encode(SENTENCES, **options), pipeline.encode(SENTENCES, **options), atol=1e-4
        )
    assert caplog.text.count("using none of the model's prompts: query") == 1


def test_everything_that_cannot_be_followed_is_named_at_once(oracle, minilm, tmp_path):
    modules = [oracle[0], Pooling(384, "weightedmean"), Dense(384, 384, use_residual=True)]
    folder = saved(SentenceTransformer(modules=modules, device="cpu"), minilm, tmp_path)
    listed = json.loads((folder / "modules.json").read_text())
    (folder / "modules.json").write_text(json.dumps([*listed, {"type": "mine.Custom"}]))
    with pytest.raises(sb.ModelError, match=r"weightedmean.*use_residual.*mine\.Custom"):
        sb.Embedder(folder)


def test_what_the_tokenizer_file_stores_is_ignored(minilm_int8):
    stored = json.loads((minilm_int8 / "tokenizer.json").read_text())
    assert stored["truncation"]["max_length"] == 128 and stored["padding"]
    embedder = sb.Embedder(minilm_int8)
    first, second = embedder.encode([LONG[0], LONG[0] + "ending"])
    assert embedder.truncated == 0 and not np.array_equal(first, second)


def test_a_length_that_nothing_states_is_not_guessed(minilm_int8, tmp_path, caplog):
    for name in ("model.onnx", "tokenizer.json"):
        (tmp_path / name).symlink_to(minilm_int8 / name)
    assert sb.Embedder(tmp_path).max_length is None and "states no length" in caplog.text


@pytest.mark.parametrize(
    ("mode", "reduce"),
    [
        ("mean", np.mean),
        ("max", np.max),
        ("cls", partial(np.take, indices=0)),
        ("last", partial(np.take, indices=-1)),
    ],
)
def test_pooling_selects_tokens_so_nan_in_the_padding_is_lost(mode, reduce):
    mask = np.array([[1, 1, 1, 0], [0, 0, 1, 1]])
    hidden = np.where(mask[..., None], normal(2, 4, 5), np.nan)
    expected = [reduce(rows[real == 1], axis=0) for rows, real in zip(hidden, mask, strict=True)]
    np.testing.assert_allclose(_core.pool_tokens(hidden, mask, mode), expected, atol=1e-6)


MANY_LONG_TEXTS = """
import os, sys, numpy, samebits as sb  # NumPy starts threads of its own
def megabytes(key):
    return next(int(line.split()[1]) for line in open("/proc/self/status") if key in line) >> 10
threads = len(os.listdir("/proc/self/task"))
embedder = sb.Embedder(sys.argv[1], threads=1)
embedder.encode(["short"])
start = megabytes("VmRSS")
embedder.encode(["word " * 600] * 550)
batched = megabytes("VmRSS") - start, megabytes("VmHWM") - start
ones = [[1] * 512] * 550
embedder._session.run(None, {port.name: ones for port in embedder._session.get_inputs()})
whole = megabytes("VmHWM") - start
embedder.encode(["short"])
print([*batched, whole, megabytes("VmRSS") - start, len(os.listdir("/proc/self/task")) - threads])
"""


def test_many_long_texts_take_little_memory_and_no_further_threads(tiny_bert):
    folder = export_in_process(
        tiny_bert(BertModel, max_position_embeddings=512, intermediate_size=128)
    )
    printed = subprocess.check_output([sys.executable, "-c", MANY_LONG_TEXTS, folder])
    after, peak, peak_as_one_batch, after_that, new_threads = json.loads(printed)
    assert max(after, peak, after_that) < 50 and peak_as_one_batch > 150
    assert new_threads == 0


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
    with pytest.raises(TypeError, match="list of strings, or one string"):
        embedder.encode(b"bytes")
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
