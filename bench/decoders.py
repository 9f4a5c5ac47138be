"""Language models in samebits, ONNX Runtime and llama.cpp: perplexity, size, speed and memory."""

import json
import time
import timeit
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, Protocol

import gguf
import numpy as np
import onnx
from huggingface_hub import snapshot_download
from scipy.special import logsumexp

import llama_peer
import peers
import samebits as sb
from data_folder import WIKITEXT
from footprint import probe
from llama_peer import LlamaPeer
from samebits import _core
from samebits._base.arrays import Array
from samebits.data.tokenizer import load_tokenizer
from samebits.models.resolve import open_model
from samebits.models.weight_files import weights_in
from timing import Times, fastest, median, speedup

MODELS = {"SmolLM2-135M": "HuggingFaceTB/SmolLM2-135M-Instruct", "GPT-2": "openai-community/gpt2"}
_WINDOW = 512
_WINDOWS = 8
_PROMPT = 128
_DECODED = 32
# For each of our rows: the weights' format, and whether the quantizer gets calibration text.
_OURS = {
    "int8": ("int8", False),
    "int4, no data": ("int4", False),
    "int4": ("int4", True),
    "int4, no data, the table too": ("int4", False),
}
_ALL_IN_INT4 = """[[rule]]
module_path = '.*'
weight_qtype = 'int4'
act_qtype = 'int8'
tile_size = 32
weight_calibration_method = 'mse'
"""


class Engine(Protocol):
    def restart(self) -> None: ...
    def feed(self, tokens: Sequence[int], wanted: int) -> Array: ...


class Ours:
    def __init__(self, model: Path | str, threads: int) -> None:
        self._core = sb.Generator(model, threads=threads)._core

    def restart(self) -> None:
        self._state = _core.DecoderState()

    def feed(self, tokens: Sequence[int], wanted: int) -> Array:
        return self._core.feed(self._state, tokens, wanted)


class OnnxRuntime:
    def __init__(self, path: Path, threads: int) -> None:
        self._session = peers.open_session(path, threads)
        self._caches = [port for port in self._session.get_inputs() if "past" in port.name]

    def restart(self) -> None:
        self._past = [np.zeros((1, p.shape[1], 0, p.shape[3]), np.float32) for p in self._caches]

    def feed(self, tokens: Sequence[int], wanted: int) -> Array:
        length = self._past[0].shape[2]
        feeds = {
            "input_ids": np.array([tokens]),
            "attention_mask": np.ones((1, length + len(tokens)), np.int64),
            "position_ids": length + np.arange(len(tokens))[None],
            "rows": np.arange(len(tokens) - wanted, len(tokens)),
        }
        feeds |= {port.name: past for port, past in zip(self._caches, self._past, strict=True)}
        logits, *self._past = self._session.run(None, feeds)
        return np.asarray(logits[0])


def _perplexity(engine: Engine, ids: list[int]) -> float:
    losses = []
    for window in np.reshape(ids[: _WINDOWS * _WINDOW], (-1, _WINDOW)).tolist():
        engine.restart()
        logits = engine.feed(window[:-1], _WINDOW - 1)
        losses.append(logsumexp(logits, 1) - logits[np.arange(_WINDOW - 1), window[1:]])
    return float(np.exp(np.mean(losses, dtype=np.float64)))


def weight_bytes(path: Path) -> int:
    if path.suffix == ".gguf":
        return sum(int(tensor.n_bytes) for tensor in gguf.GGUFReader(path).tensors)
    if path.is_dir() and (shards := weights_in(path)):
        return sum(shard.stat().st_size for shard in shards)
    tensors = onnx.load(path / "model.onnx" if path.is_dir() else path).graph.initializer
    return sum(len(tensor.raw_data) or tensor.ByteSize() for tensor in tensors)


class DecoderBench:
    def __init__(self, data: Path, work: Path) -> None:
        text = (data / WIKITEXT).read_text("utf-8")
        self.judged, self.work = text[: len(text) // 20], work
        self.calibration = work / "calibration.txt"
        self.calibration.write_text(text[-len(text) // 4 :][:40_000], "utf-8")

    def _ours(self, name: str, kind: str) -> tuple[Path, dict[str, float]]:
        """Quantizes in a new process. Returns the output folder and that process's peak memory."""
        folder, (weights, has_data) = self.work / f"{name} {kind}", _OURS[kind]
        if not (folder / "cost.json").exists():
            source = open_model(MODELS[name]).folder
            options = {"weights": weights, "data": str(self.calibration) if has_data else None}
            if kind.endswith("table too"):
                (rules := self.work / "rules.toml").write_text(_ALL_IN_INT4)
                options["rules"] = str(rules)
            cost = probe("quantize", source, json.dumps({"output": str(folder), **options}))
            (folder / "cost.json").write_text(json.dumps(cost))
        return folder, json.loads((folder / "cost.json").read_bytes())

    def _peer(self, name: str, kind: str) -> Path:
        path = self.work / f"{name} {kind}.{'gguf' if kind == 'llama.cpp' else 'onnx'}"
        if not path.exists() and kind == "llama.cpp":
            files = ["config.json", "model.safetensors"]
            checkpoint = Path(snapshot_download(MODELS[name], allow_patterns=files))
            llama_peer.write_floats(checkpoint, floats := path.with_suffix(".float"))
            llama_peer.quantize(floats, path, "Q4_0")
            floats.unlink()
        elif not path.exists():
            open_model(MODELS[name]).graph().write(source := self.work / f"{name} float.onnx")
            peers.quantize_decoder(source, path, kind == "ort")
        return path

    def _ids(self, name: str) -> list[int]:
        return list(load_tokenizer(open_model(MODELS[name])).encode(self.judged).ids)

    def perplexity(self) -> list[dict[str, Any]]:
        rows = []
        for name, model in MODELS.items():
            ids, threads = self._ids(name), _core.num_threads()
            opened: dict[str, tuple[Callable[[Path, int], Engine], Path, dict[str, float]]] = {
                "unquantized": (Ours, open_model(model).folder, {}),
                **{kind: (Ours, *self._ours(name, kind)) for kind in _OURS},
                "llama.cpp, Q4_0": (LlamaPeer, self._peer(name, "llama.cpp"), {}),
                "ONNX Runtime, 4 bits": (OnnxRuntime, self._peer(name, "ort"), {}),
                "the same with a float head": (OnnxRuntime, self._peer(name, "ort body"), {}),
            }
            found = {
                kind: _perplexity(load(path, threads), ids)
                for kind, (load, path, _) in opened.items()
            }
            rows += [
                {
                    "model": name,
                    "kind": kind,
                    "mb": weight_bytes(path) / 1e6,
                    "perplexity": found[kind],
                    "rise": found[kind] / found["unquantized"] - 1,
                    **cost,
                }
                for kind, (_, path, cost) in opened.items()
            ]
        return rows

    def speed(self, threads: int, rounds: int) -> list[dict[str, Any]]:
        name = next(iter(MODELS))
        ids = self._ids(name)
        engines: dict[str, Engine] = {
            "ours": Ours(self._ours(name, "int4")[0], threads),
            "ort": OnnxRuntime(self._peer(name, "ort"), threads),
            "llama": LlamaPeer(self._peer(name, "llama.cpp"), threads),
            "llama flash": LlamaPeer(self._peer(name, "llama.cpp"), threads, flash_attention=True),
        }
        phases: dict[str, Times] = {
            phase: {kind: [] for kind in engines} for phase in ("prefill", "decode")
        }
        # Each decoded token reads all the weights.
        weights = np.ones(weight_bytes(self._ours(name, "int4")[0]) // 8, np.int64)
        reading = []
        for _ in range(rounds):
            reading.append(median(timeit.repeat(weights.max, number=1, repeat=5)))
            for kind, engine in engines.items():
                engine.restart()
                seconds = []
                for tokens in [ids[:_PROMPT], *([token] for token in ids[_PROMPT:][:_DECODED])]:
                    start = time.perf_counter()
                    engine.feed(tokens, 1)
                    seconds.append((time.perf_counter() - start) / len(tokens))
                phases["prefill"][kind].append(seconds[0])
                phases["decode"][kind].append(median(seconds[1:]))
        return [
            {
                "phase": phase,
                "threads": threads,
                "rate": 1 / median(times["ours"]),
                "vs_ort": speedup(times["ours"], times["ort"]),
                "vs_llama": speedup(times["ours"], fastest(times, "llama")),
                "bandwidth": speedup(times["ours"], reading)
                if (phase, threads) == ("decode", 1)
                else None,
            }
            for phase, times in phases.items()
        ]
