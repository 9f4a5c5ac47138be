import json

import numpy as np
import pytest
from sentence_transformers.util import quantize_embeddings

import samebits as sb
from samebits.tasks.precision import Precision
from support import SENTENCES, assert_same_bytes, cosine, normal, samebits

PRECISIONS = ["int8", "uint8", "binary", "ubinary"]


@pytest.fixture(scope="module")
def embedder(minilm_int8):
    return sb.Embedder(minilm_int8)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_codes_equal_sentence_transformers(precision, machines):
    vectors = normal(200, 21)
    vectors[:, 3], vectors[5] = 0.25, 0
    ranges = vectors[:50] if "int8" in precision else None
    expected = quantize_embeddings(vectors, precision, calibration_embeddings=ranges)
    for _ in machines():
        assert_same_bytes(Precision(precision, ranges).convert(vectors), expected)


@pytest.mark.parametrize("precision", PRECISIONS)
def test_a_texts_codes_do_not_depend_on_the_other_texts(embedder, precision):
    alone = np.concatenate([embedder.encode([text], precision=precision) for text in SENTENCES])
    assert_same_bytes(embedder.encode(SENTENCES, precision=precision), alone)
    assert_same_bytes(embedder.encode([], precision=precision), alone[:0])


def test_int8_without_ranges_keeps_the_direction(embedder):
    codes = embedder.encode(SENTENCES, precision="int8")
    assert cosine(codes, embedder.encode(SENTENCES)).min() > 0.99


def test_the_command_takes_ranges_and_counts_what_they_clip(embedder, minilm_int8, tmp_path):
    vectors = embedder.encode(SENTENCES)
    np.save(tmp_path / "ranges.npy", vectors[:3])
    (tmp_path / "texts.txt").write_text("\n".join(SENTENCES), "utf-8")
    options = ("--precision", "int8", "--ranges", tmp_path / "ranges.npy", "--json")
    done = samebits(
        "embed", minilm_int8, tmp_path / "texts.txt", "-o", tmp_path / "v.npy", *options
    )
    expected = quantize_embeddings(vectors, "int8", calibration_embeddings=vectors[:3])
    assert_same_bytes(np.load(tmp_path / "v.npy"), expected)
    outside = np.sum((vectors < vectors[:3].min(0)) | (vectors > vectors[:3].max(0)))
    assert f"{outside} of {vectors.size} values lay outside" in done.stderr
    assert json.loads(done.stdout)["precision"] == "int8"


@pytest.mark.parametrize(
    ("precision", "ranges", "message"),
    [
        ("int4", None, "one of float32, int8"),
        ("binary", normal(2, 384), "ranges are for int8"),
        ("int8", normal(2, 5), r"\[2, 5\]; .* vectors of 384"),
        ("int8", normal(1, 384), "two or more"),
        ("int8", normal(3, 384) * np.nan, "ranges holds -?nan"),
    ],
)
def test_bad_precisions_and_ranges_are_named(embedder, precision, ranges, message):
    with pytest.raises(ValueError, match=message):
        embedder.encode(["a"], precision=precision, ranges=ranges)
