"""Turns the failures of the tokenizers library into ModelError.

The library reports some malformed files by a Rust panic, which prints a message of its own. The
checks here find those mistakes first.
"""

import base64
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from samebits._base.errors import Error, ModelError


@contextmanager
def library_failures(action: str) -> Iterator[None]:
    try:
        yield
    except (Error, MemoryError):
        raise
    except BaseException as error:
        # The library raises a plain Exception, or a panic, whose class cannot be imported.
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise ModelError(f"cannot {action}: {error}") from None


def steps(stage: Any, kind: str) -> Iterator[dict[str, Any]]:
    """The steps of one type in a stage of tokenizer.json, which may be a nested Sequence."""
    if isinstance(stage, dict) and stage.get("type") == kind:
        yield stage
    elif isinstance(stage, dict | list):
        for part in stage.values() if isinstance(stage, dict) else stage:
            yield from steps(part, kind)


def check_merges(vocabulary: dict[str, int], merges: list[tuple[str, ...]], prefix: str) -> None:
    for merge in merges:
        if len(merge) != 2:
            raise ValueError(f"the merge {' '.join(merge)!r} does not have two parts")
        if not merge[1].startswith(prefix) or merge[0] + merge[1][len(prefix) :] not in vocabulary:
            raise ValueError(f"the merge {' '.join(merge)!r} gives no token of the vocabulary")


def check_normalizer(normalizer: Any) -> None:
    for step in steps(normalizer, "Precompiled"):
        try:
            table = base64.b64decode(step["precompiled_charsmap"], validate=True)
            trie_bytes = int.from_bytes(table[:4], "little")
            table[4 + trie_bytes :].decode()
        except (KeyError, TypeError, ValueError):
            trie_bytes, table = 0, b""
        if not 0 < trie_bytes <= len(table) - 4:
            raise ValueError("its normalizer's precompiled_charsmap is missing or damaged")
    for step in steps(normalizer, "Replace"):
        if step.get("content") and step.get("pattern") in ({"String": ""}, {"Regex": ""}):
            raise ValueError("its normalizer replaces an empty pattern")


def check_pre_tokenizer(pre_tokenizer: Any) -> None:
    if any(step.get("length") == 0 for step in steps(pre_tokenizer, "FixedLength")):
        raise ValueError("its pre_tokenizer cuts texts into pieces of length 0")


def check_post_processor(post_processor: Any) -> None:
    """Takes a description that the library has parsed and written again."""
    for step in steps(post_processor, "TemplateProcessing"):
        for piece in (*step["single"], *step["pair"]):
            name = piece.get("SpecialToken", {}).get("id")
            if name is not None and name not in step["special_tokens"]:
                raise ValueError(f"its post_processor adds {name!r}, and gives no id for it")
        if any(piece.get("Sequence", {}).get("id") == "B" for piece in step["single"]):
            raise ValueError("its post_processor's template for one text names a second text")
