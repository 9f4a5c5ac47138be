"""Language models at few bits, beside llama.cpp's files: divergence from float, and speed.

Everything that is costly is kept in the work folder, so an interrupted run goes on where it was.
"""

import inspect
import json
import time
import timeit
from collections.abc import Callable
from functools import cached_property
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np
from scipy.special import log_softmax

import llama_peer
from data_folder import WIKITEXT
from decoders import Engine, Ours, weight_bytes
from footprint import probe
from llama_peer import LlamaPeer
from samebits import _core
from samebits._base.arrays import Array
from samebits.data.tokenizer import load_tokenizer
from samebits.models.resolve import open_model
from timing import Times, fastest, median, speedup

Row = dict[str, Any]

# For each model: our sizes, and llama.cpp's types around them.
MODELS = {
    "SmolLM2-360M": ((4.5, 3.5), ("Q2_K", "IQ3_XS", "IQ4_NL", "Q4_K_M")),
    "SmolLM2-1.7B": ((4.6, 3.5, 2.5), ("IQ2_S", "IQ3_S", "IQ4_NL", "Q4_K_S")),
}
_WINDOW = 512
_WINDOWS = 4
_CALIBRATION_WINDOW = 256
_CALIBRATION_TOKENS = 8192
_MODULES = ("argparse", "difflib", "shutil", "tarfile")
_DECODED = 16
# llama.cpp's files within this share of one another's size count as equally large.
_SAME_SIZE = 1.02


def _kept(path: Path, compute: Callable[[], Row]) -> Row:
    if not path.exists():
        path.write_text(json.dumps(compute()))
    return dict(json.loads(path.read_bytes()))


def _source_code(module: str) -> str:
    """From the middle of a module of Python's library, which is past its long first comment."""
    text = inspect.getsource(import_module(module))
    return text[text.index("\n", len(text) // 2) + 1 :]


def _seconds_a_token(engine: Engine, steps: list[list[int]]) -> float:
    """The median over the steps, from an empty cache."""
    engine.restart()
    seconds = []
    for tokens in steps:
        start = time.perf_counter()
        engine.feed(tokens, 1)
        seconds.append((time.perf_counter() - start) / len(tokens))
    return median(seconds)


class LowBitBench:
    def __init__(self, name: str, data: Path, work: Path) -> None:
        self.name, self.work = name, work / name
        self.sizes, self.peer_types = MODELS[name]
        self.work.mkdir(exist_ok=True)
        self.model = open_model(f"HuggingFaceTB/{name}-Instruct")
        self._tokenizer = load_tokenizer(self.model)
        text = (data / WIKITEXT).read_text("utf-8")
        self._calibration = self.work / "calibration.txt"
        self._calibration.write_text(text[-len(text) // 4 :], "utf-8")
        # The windows are spread over the first half, so that each is from another article.
        starts = range(0, len(text) // 2, len(text) // 2 // _WINDOWS)[:_WINDOWS]
        self._judged = {
            "wikitext": [self._ids(text[start:], _WINDOW) for start in starts],
            "code": [self._ids(_source_code(module), _WINDOW) for module in _MODULES],
        }

    def _ids(self, text: str, count: int) -> list[int]:
        return list(self._tokenizer.encode(text[: 16 * count]).ids[:count])

    def _log_probabilities(self, engine: Engine, window: list[int]) -> Array:
        engine.restart()
        return np.asarray(log_softmax(engine.feed(window, _WINDOW), 1))

    @cached_property
    def _expected(self) -> dict[str, Array]:
        paths = {kind: self.work / f"float {kind}.npy" for kind in self._judged}
        if not all(path.exists() for path in paths.values()):
            engine = Ours(self.model.folder, _core.num_threads())
            for kind, windows in self._judged.items():
                np.save(paths[kind], [self._log_probabilities(engine, each) for each in windows])
        return {kind: np.load(path, mmap_mode="r") for kind, path in paths.items()}

    def divergences(self, engine: Engine) -> Row:
        def divergence(expected: Array, window: list[int]) -> float:
            actual = self._log_probabilities(engine, window)
            return float((np.exp(expected) * (expected - actual)).sum(1).mean())

        return {
            kind: float(np.mean(list(map(divergence, self._expected[kind], windows))))
            for kind, windows in self._judged.items()
        }

    @cached_property
    def _importance(self) -> dict[str, Array]:
        path = self.work / "importance.npz"
        if not path.exists():
            ids = self._ids(self._calibration.read_text("utf-8"), _CALIBRATION_TOKENS)
            windows = np.reshape(ids, (-1, _CALIBRATION_WINDOW)).tolist()
            sums: dict[str, Any] = llama_peer.importance_matrix(self.model.folder, windows)
            np.savez(path, **sums)
        return dict(np.load(path))

    def peer(self, kind: str) -> Row:
        path, floats = self.work / f"{kind}.gguf", self.work / "float.gguf"

        def measure() -> Row:
            if not floats.exists():
                llama_peer.write_floats(self.model.folder, floats)
            llama_peer.quantize(floats, path, kind, self._importance)
            engine = LlamaPeer(path, _core.num_threads())
            return {"kind": kind, "mb": weight_bytes(path) / 1e6, **self.divergences(engine)}

        return _kept(path.with_suffix(".json"), measure)

    def _folder(self, bits: float, has_data: bool) -> Path:
        return self.work / f"{bits} bits{'' if has_data else ', no data'}"

    def ours(self, bits: float, has_data: bool) -> Row:
        folder = self._folder(bits, has_data)

        def measure() -> Row:
            data = str(self._calibration) if has_data else None
            options = {"output": str(folder), "bits": bits, "data": data}
            cost = probe("quantize", self.model.folder, json.dumps(options))
            size = (folder / "model.onnx").stat().st_size / 1e6
            return {"mb": size, **cost, **self.divergences(Ours(folder, _core.num_threads()))}

        return {"bits": bits, "has_data": has_data, **_kept(folder / "bench.json", measure)}

    def _peers_of(self, mb: float) -> list[Row]:
        """llama.cpp's smallest files that are at least as large."""
        larger = [row for row in map(self.peer, self.peer_types) if row["mb"] >= mb]
        return [row for row in larger if row["mb"] <= _SAME_SIZE * min(x["mb"] for x in larger)]

    def row(self, bits: float, has_data: bool) -> Row:
        ours = self.ours(bits, has_data)
        best = min(self._peers_of(ours["mb"]), key=lambda row: row["wikitext"])
        return {"model": self.name, **ours, "peer": best}

    def losses(self) -> list[Row]:
        return [self.row(bits, has_data) for has_data in (True, False) for bits in self.sizes]

    def peer_losses(self) -> list[Row]:
        return [{"model": self.name, **self.peer(kind)} for kind in self.peer_types]

    def speed(self, bits: float, threads: int, rounds: int) -> Row:
        row = self.row(bits, True)
        path = self.work / f"{row['peer']['kind']}.gguf"
        engines: dict[str, Engine] = {
            "ours": Ours(self._folder(bits, True), threads),
            "llama": LlamaPeer(path, threads),
            "llama flash": LlamaPeer(path, threads, flash_attention=True),
        }
        prefill: Times = {kind: [] for kind in engines}
        decode: Times = {kind: [] for kind in engines}
        # Each decoded token reads all the weights.
        weights, reading = np.ones(int(row["mb"] * 1e6) // 8, np.int64), []
        prompt, following = self._judged["wikitext"][:2]
        for _ in range(rounds):
            reading.append(median(timeit.repeat(weights.max, number=1, repeat=5)))
            for kind, engine in engines.items():
                prefill[kind].append(_seconds_a_token(engine, [prompt]))
                decode[kind].append(_seconds_a_token(engine, [[x] for x in following[:_DECODED]]))
        return {
            "model": self.name,
            "bits": bits,
            "peer": row["peer"]["kind"],
            "threads": threads,
            "decode": 1 / median(decode["ours"]),
            "decode_vs_llama": speedup(decode["ours"], fastest(decode, "llama")),
            "bandwidth": speedup(decode["ours"], reading) if threads == 1 else None,
            "prefill": 1 / median(prefill["ours"]),
            "prefill_vs_llama": speedup(prefill["ours"], fastest(prefill, "llama")),
        }
