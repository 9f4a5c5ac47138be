"""Reads a vocabulary, from tokenizer.json or from the older files, into the library's model."""

import json
from typing import Any

from samebits._base.errors import ModelError
from samebits.data.tokenizer.classes import TokenizerClass
from samebits.data.tokenizer.failures import check_merges
from samebits.models.config import Config
from samebits.models.model import Model

# The files that can stand in for tokenizer.json, by the type of the vocabulary.
OLDER_FILES = {"WordPiece": ("vocab.txt",), "BPE": ("vocab.json", "merges.txt")}


def read_stored(model: Model) -> Config:
    """tokenizer.json, or an empty Config."""
    name = "tokenizer.json"
    if not model.has(name):
        return Config({}, name)
    try:
        content = json.loads(model.text(name))
    except (ValueError, RecursionError) as error:
        raise ModelError(f"cannot read '{model.folder / name}': {error}") from None
    if not isinstance(content, dict) or not isinstance(content.get("model"), dict):
        raise ModelError(f"'{model.folder / name}' must hold a JSON object with a model")
    return Config(content, name)


def type_of(vocabulary: Config) -> str:
    """Old files leave the type out."""
    signs = {"merges": "BPE", "unk_id": "Unigram", "max_input_chars_per_word": "WordPiece"}
    return vocabulary.text("type", next((signs[key] for key in signs if key in vocabulary), ""))


def read_older_files(model: Model, kind: str) -> Config:
    """The vocabulary as tokenizer.json would hold it."""
    for name in OLDER_FILES[kind]:
        if not model.text(name).strip():
            raise ModelError(f"'{model.folder / name}' is empty")
    if kind == "WordPiece":
        lines = model.text("vocab.txt").removesuffix("\n").split("\n")
        ids = {line.rstrip(): number for number, line in enumerate(lines)}
        return Config({"vocab": ids}, "vocab.txt")
    lines = model.text("merges.txt").split("\n")
    merges = [line for line in lines if line and not line.startswith("#version")]
    return Config({"vocab": dict(model.config("vocab.json")), "merges": merges}, "vocab.json")


def checked_merges(vocabulary: Config, prefix: str = "") -> list[tuple[str, ...]]:
    listed = vocabulary.typed("merges", (list,), "a list of pairs of tokens", [])
    merges = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in listed]
    check_merges(vocabulary.section("vocab"), merges, prefix)
    return merges


def build_model(kind: TokenizerClass, vocabulary: Config, unknown: str) -> Any:
    """The class decides the model's options, whatever tokenizer.json says."""
    from tokenizers import models

    if kind.model == "Unigram":
        listed = vocabulary.typed("vocab", (list,), "a list of tokens with their scores", [])
        scored = [(token, score) for token, score in listed]
        found = (number for number, (token, _) in enumerate(scored) if token == unknown)
        return models.Unigram(scored, kind.unknown_id or next(found, 0), False)
    ids = dict(vocabulary.section("vocab"))
    if not ids:
        raise ValueError("its vocabulary is empty")
    if kind.model == "WordPiece":
        return models.WordPiece(ids, unk_token=unknown)
    return models.BPE(ids, checked_merges(vocabulary), byte_fallback=kind.has_byte_fallback)
