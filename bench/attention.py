"""Attention in integers in language models: what it loses, and long prompts against llama.cpp."""

import json
import time
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import llama_tools
import samebits as sb
from data_folder import WIKITEXT
from samebits import _core
from samebits._base.arrays import Array
from samebits.data.tokenizer import load_tokenizer
from samebits.models.resolve import open_model
from timing import Times, fastest, median, speedup

Row = dict[str, Any]

SMALL, LARGE = "SmolLM2-135M", "SmolLM2-1.7B"
# llama.cpp takes a prompt in pieces of this length too.
_PIECE = 512
_SHORT_WINDOWS, _LONG = 4, 4096
_KINDS = {
    "float32": {"attention": "float32"},
    "int16": {},
    "int8": {"cache": "int8"},
}


def _source(name: str) -> str:
    return f"HuggingFaceTB/{name}-Instruct"


def quantized(work: Path, name: str, weights: str = "int4", kind: str = "int16") -> Path:
    path = work / f"{name}-{weights}-{kind}-attention"
    if not path.exists():
        options: dict[str, Any] = _KINDS[kind]
        sb.quantize_model(_source(name), path, weights, cures="smooth", check_samples=1, **options)
    return path


def _feed(generator: sb.Generator, ids: list[int], judged: int) -> Array:
    """The logits of the last tokens."""
    state, pieces = _core.DecoderState(), []
    for start in range(0, len(ids), _PIECE):
        piece = ids[start : start + _PIECE]
        later = len(ids) - start - len(piece)
        pieces.append(generator._core.feed(state, piece, min(max(judged - later, 0), len(piece))))
    return np.concatenate(pieces)


def losses(data: Path, work: Path) -> list[Row]:
    text = (data / WIKITEXT).read_text("utf-8")
    ids = load_tokenizer(open_model(_source(SMALL))).encode(text[: len(text) // 2]).ids
    starts = range(_LONG, len(ids), len(ids) // _SHORT_WINDOWS)[:_SHORT_WINDOWS]

    def predict(model: Path | str) -> dict[int, Array]:
        generator = sb.Generator(model)
        short = [_feed(generator, ids[start : start + _PIECE], _PIECE) for start in starts]
        long = _feed(generator, ids[:_LONG], _SHORT_WINDOWS * _PIECE)
        return {_PIECE: log_softmax(np.concatenate(short), 1), _LONG: log_softmax(long, 1)}

    expected = predict(_source(SMALL))
    rows: dict[tuple[str, int], Row] = {}
    for weights in ("int8", "int4"):
        for kind in _KINDS:
            for tokens, actual in predict(quantized(work, SMALL, weights, kind)).items():
                each = (np.exp(expected[tokens]) * (expected[tokens] - actual)).sum(1)
                row = rows.setdefault((weights, tokens), {"weights": weights, "tokens": tokens})
                row[kind] = float(each.mean())
    return list(rows.values())


def prefill(work: Path, tokens: int, threads: int, rounds: int) -> Row:
    theirs = work / f"{LARGE}-served-Q4_0.gguf"
    if not theirs.exists():
        llama_tools.write_gguf(open_model(_source(LARGE)).path, theirs, "Q4_0")
    generator = sb.Generator(quantized(work, LARGE), threads=threads)
    ids = list(range(100, 100 + tokens))
    for _ in range(2):  # the second run moves weights to huge pages
        _feed(generator, ids[:16], 1)
    times: Times = {}
    # A long prompt takes minutes.
    for _ in range(rounds if tokens == _PIECE else 1 + rounds // 4):
        start = time.perf_counter()
        _feed(generator, ids, 1)
        times.setdefault("ours", []).append((time.perf_counter() - start) / tokens)
        options = ("-p", tokens, "-n", 0, "-fa", "0,1", "-r", 1, "-t", threads, "--no-warmup")
        bench = llama_tools.program("llama-bench")
        for own in json.loads(llama_tools.run(bench, "-m", theirs, *options, "-o", "json")):
            times.setdefault(f"llama {own['flash_attn']}", []).append(1 / own["avg_ts"])
    return {
        "tokens": tokens,
        "threads": threads,
        "rate": 1 / median(times["ours"]),
        "vs_llama": speedup(times["ours"], fastest(times, "llama")),
    }


def speed(work: Path, thread_counts: list[int], rounds: int) -> list[Row]:
    return [prefill(work, tokens, n, rounds) for tokens in (_PIECE, _LONG) for n in thread_counts]
