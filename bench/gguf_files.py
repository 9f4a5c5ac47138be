"""GGUF in and out: llama.cpp's file in both engines, and both quantizers' files in llama.cpp."""

import inspect
import json
import re
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import Any

import llama_tools
import samebits as sb
from data_folder import WIKITEXT
from samebits import _core
from samebits.models.resolve import open_model
from timing import Times, fastest, median, speedup

Row = dict[str, Any]

_READ, _READ_TYPE = "SmolLM2-1.7B", "Q4_K_M"
_WRITTEN, _WRITTEN_TYPES = "SmolLM2-360M", ("IQ4_NL", "Q4_K_M")
_PROMPT, _DECODED, _CHUNKS = 512, 64, 12
_CALIBRATION_CHARACTERS, _JUDGED_CHARACTERS = 70_000, 60_000


def _checkpoint(name: str) -> Path:
    return open_model(f"HuggingFaceTB/{name}-Instruct").path


def _our_seconds(generator: sb.Generator, steps: list[list[int]]) -> float:
    """For each token."""
    state, start = _core.DecoderState(), time.perf_counter()
    for tokens in steps:
        generator._core.feed(state, tokens, 1)
    return (time.perf_counter() - start) / sum(map(len, steps))


def _first_token_seconds(path: Path, threads: int) -> float:
    start = time.perf_counter()
    options = ("Name a bird.", "--max-tokens", 1, "--threads", threads)
    llama_tools.run(sys.executable, "-m", "samebits", "generate", path, *options)
    return time.perf_counter() - start


def speed(work: Path, threads: int, rounds: int) -> Row:
    path = work / f"{_READ}-{_READ_TYPE}.gguf"
    if not path.exists():
        llama_tools.write_gguf(_checkpoint(_READ), path, _READ_TYPE)
    starts = [_first_token_seconds(path, threads) for _ in range(rounds + 1)][1:]
    generator, ids = sb.Generator(path, threads=threads), list(range(100, 100 + _PROMPT))
    _our_seconds(generator, [ids])
    prefill: Times = {}
    decode: Times = {}
    for _ in range(rounds):
        prefill.setdefault("ours", []).append(_our_seconds(generator, [ids]))
        decode.setdefault("ours", []).append(_our_seconds(generator, [[x] for x in ids[:_DECODED]]))
        sizes = ("-p", _PROMPT, "-n", _DECODED, "-fa", "0,1", "-r", 1, "-t", threads)
        printed = llama_tools.run(
            llama_tools.program("llama-bench"), "-m", path, *sizes, "-o", "json"
        )
        for own in json.loads(printed):
            times = prefill if own["n_prompt"] else decode
            times.setdefault(f"llama {own['flash_attn']}", []).append(1 / own["avg_ts"])
    return {
        "threads": threads,
        "prefill": 1 / median(prefill["ours"]),
        "prefill_vs_llama": speedup(prefill["ours"], fastest(prefill, "llama")),
        "decode": 1 / median(decode["ours"]),
        "decode_vs_llama": speedup(decode["ours"], fastest(decode, "llama")),
        "first": median(starts),
        "slowest_first": max(starts),
    }


class LossBench:
    def __init__(self, data: Path, work: Path) -> None:
        self._work = work / f"{_WRITTEN}-gguf"
        self._work.mkdir(exist_ok=True)
        text = (data / WIKITEXT).read_text("utf-8")
        code = "".join(inspect.getsource(import_module(x)) for x in ("argparse", "json.decoder"))
        self._calibration = self._work / "calibration.txt"
        self._calibration.write_text(text[:_CALIBRATION_CHARACTERS], "utf-8")
        self._floats, self._importance = self._work / "float.gguf", self._work / "importance.gguf"
        self._bases = {kind: self._work / f"{kind}.logits" for kind in ("wikitext", "code")}
        if self._importance.exists():
            return
        llama_tools.write_floats(_checkpoint(_WRITTEN), self._floats)
        for base, judged in zip(self._bases.values(), (text, code), strict=True):
            base.with_suffix(".txt").write_text(judged[-_JUDGED_CHARACTERS:], "utf-8")
            self._perplexity(self._floats, base, "-f", base.with_suffix(".txt"))
        files = ("-m", self._floats, "-f", self._calibration, "-o", self._importance)
        llama_tools.run(llama_tools.program("llama-imatrix"), *files, "-t", _core.num_threads())

    def _perplexity(self, model: Path, base: Path, *options: object) -> str:
        common = ("--kl-divergence-base", base, "--chunks", _CHUNKS, "-t", _core.num_threads())
        program = llama_tools.program("llama-perplexity")
        return llama_tools.run(program, "-m", model, *common, *options)

    def _judged(self, model: Path) -> Row:
        row: Row = {"mb": model.stat().st_size / 1e6}
        for kind, base in self._bases.items():
            printed = self._perplexity(model, base, "--kl-divergence")
            row[kind] = float(re.findall(r"Mean +KLD: +([\d.]+)", printed)[0])
        return row

    def _row(self, kind: str) -> Row:
        ours, theirs = self._work / f"ours {kind}.gguf", self._work / f"{kind}.gguf"
        quantize = llama_tools.program("llama-quantize")
        llama_tools.run(quantize, "--imatrix", self._importance, self._floats, theirs, kind)
        start = time.perf_counter()
        sb.quantize_model(_checkpoint(_WRITTEN), ours, kind.lower(), data=self._calibration)
        seconds = time.perf_counter() - start
        return {
            "kind": kind,
            "seconds": seconds,
            **self._judged(ours),
            "peer": self._judged(theirs),
        }

    def losses(self) -> list[Row]:
        return list(map(self._row, _WRITTEN_TYPES))
