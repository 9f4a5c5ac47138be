import json
import re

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


def test_following_the_notes_keeps_the_nearest_neighbours(caplog):
    """Like a real model's, these vectors share a direction in which one dimension stands out."""
    vectors = normal(300, 384) + 12 * np.eye(384, dtype=np.float32)[0] + normal(384)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)

    def nearest(rows):
        rows = rows.astype(np.float64)
        return np.argsort(-rows @ rows.T)[:, 1:11]

    def recall(rows):
        return (nearest(rows)[:, :, None] == nearest(vectors)[:, None]).any(axis=2).mean()

    usual = Precision("int8", None)
    usual.convert(vectors)
    usual.note_clipped(vectors.size)
    advised = Precision("int8", float(re.search(r"ranges=([\d.]+)", caplog.text)[1]))
    codes = advised.convert(vectors)
    assert recall(codes) > 0.85 and recall(codes + 1.0) > 0.93
    assert not advised.clipped and not advised.needs_decoding
    separate = Precision("int8", vectors)
    codes, low, high = separate.convert(vectors), vectors.min(0), vectors.max(0)
    assert separate.needs_decoding and recall(codes) < 0.6
    assert recall(low + (codes + 128.5) * (high - low) / 255) > 0.97


def test_the_command_takes_a_number_as_ranges_and_cuts_vectors(embedder, minilm_int8, tmp_path):
    options = ("--precision", "int8", "--ranges", 0.9, "--truncate-dim", 100, "--batch-size", 2)
    path = tmp_path / "v.npy"
    done = samebits("embed", minilm_int8, "-", "-o", path, *options, stdin="\n".join(SENTENCES))
    vectors = embedder.encode(SENTENCES, truncate_dim=100, normalize_embeddings=True)
    ends = np.float32([[-0.9] * 100, [0.9] * 100])
    assert_same_bytes(np.load(path), quantize_embeddings(vectors, "int8", ranges=ends))
    assert "ranges" not in done.stderr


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
    assert "low + (codes + 128.5) * (high - low) / 255" in done.stderr
    assert json.loads(done.stdout)["precision"] == "int8"


@pytest.mark.parametrize(
    ("precision", "ranges", "message"),
    [
        ("int4", None, "one of float32, int8"),
        ("binary", normal(2, 384), "ranges are for int8"),
        ("int8", normal(2, 5), r"\[2, 5\]; .* vectors of 384"),
        ("int8", 0, "above 0 and at most 1"),
        ("int8", normal(1, 384), "two or more"),
        ("int8", normal(3, 384) * np.nan, "ranges holds -?nan"),
    ],
)
def test_bad_precisions_and_ranges_are_named(embedder, precision, ranges, message):
    with pytest.raises(ValueError, match=message):
        embedder.encode(["a"], precision=precision, ranges=ranges)
