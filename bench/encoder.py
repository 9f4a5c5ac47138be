"""MiniLM in samebits and in ONNX Runtime: size, accuracy, speed and memory of the same files."""

import csv
import json
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from tokenizers import Tokenizer

import peers
import samebits as sb
from metrics import cosines
from samebits import _core
from samebits._arrays import Array
from samebits._model_files import find_model
from timing import alternate, fastest, median, speedup

MODEL = "Xenova/all-MiniLM-L6-v2"
SHAPES = [(1, 16), (1, 128), (8, 128)]
_BATCH = 32


class EncoderBench:
    def __init__(self, data: Path, work: Path) -> None:
        with (data / "stsb-dev.csv").open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        self.sentences = [row[name] for name in ("sentence1", "sentence2") for row in rows]
        self.scores = [float(row["score"]) for row in rows]
        self.work = work
        files = find_model(MODEL)
        self.float_file = files.onnx
        self.tokenizer = Tokenizer.from_file(str(files.folder / "tokenizer.json"))
        self.tokenizer.no_truncation()
        self.tokenizer.enable_padding()
        self.our_file = work / "samebits.onnx"
        start = time.perf_counter()
        sb.quantize_model(self.float_file, self.our_file)
        self.our_seconds = time.perf_counter() - start
        self.peer_files, self.peer_seconds = peers.quantize(self.float_file, work)

    @staticmethod
    def _feeds(ids: Array, mask: Array) -> dict[str, Array]:
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def _unpadded(self, batch: int, tokens: int) -> dict[str, Array]:
        ids = self.tokenizer.encode(" ".join(self.sentences[:400])).ids[: batch * tokens]
        return self._feeds(np.array(ids).reshape(batch, tokens), np.ones((batch, tokens), np.int64))

    def _embed(self, session: Any) -> Array:
        order = np.argsort([len(sentence) for sentence in self.sentences], kind="stable")
        parts = []
        for start in range(0, len(order), _BATCH):
            encoded = self.tokenizer.encode_batch(
                [self.sentences[i] for i in order[start : start + _BATCH]]
            )
            mask = np.array([item.attention_mask for item in encoded])
            hidden = session.run(None, self._feeds(np.array([item.ids for item in encoded]), mask))[
                0
            ]
            parts.append(_core.pool_tokens(hidden, mask, "mean"))
        return np.concatenate(parts)[np.argsort(order)]

    def accuracy(self) -> list[dict[str, Any]]:
        threads = _core.num_threads()
        peer = partial(peers.open_session, threads=threads)
        contenders: dict[str, tuple[Path, Callable[[Path], Any]]] = {
            "ONNX Runtime, float32": (self.float_file, peer),
            "samebits, float32": (self.float_file, sb.Session),
            "samebits, int8": (self.our_file, sb.Session),
            "the same file in ONNX Runtime": (self.our_file, peer),
            "quantize_dynamic": (self.peer_files["plain"], peer),
            "quantize_dynamic, exact mode": (self.peer_files["plain"], partial(peer, exact=True)),
            "quantize_dynamic per channel, exact mode": (
                self.peer_files["per-channel"],
                partial(peer, exact=True),
            ),
        }
        rows: list[dict[str, Any]] = []
        reference = None
        for name, (path, open_session) in contenders.items():
            vectors = self._embed(open_session(path))
            reference = vectors if reference is None else reference
            to_float = cosines(vectors, reference)
            similarity = cosines(*np.split(vectors, 2))
            rows.append(
                {
                    "name": name,
                    "size": path.stat().st_size / self.float_file.stat().st_size,
                    "cosine_mean": float(to_float.mean()),
                    "cosine_min": float(to_float.min()),
                    "spearman": float(spearmanr(similarity, self.scores).statistic),
                }
            )
        return rows

    def speed(self, threads: int, rounds: int) -> list[dict[str, Any]]:
        sessions = {
            "ours int8": sb.Session(self.our_file, threads),
            "ours float": sb.Session(self.float_file, threads),
            "float": peers.open_session(self.float_file, threads),
        }
        for variant in ("plain", "optimized"):
            sessions[f"default {variant}"] = peers.open_session(self.peer_files[variant], threads)
            sessions[f"exact {variant}"] = peers.open_session(
                self.peer_files[variant], threads, exact=True
            )
        rows = []
        for batch, tokens in SHAPES:
            feeds = self._unpadded(batch, tokens)
            times = alternate(
                {name: partial(session.run, None, feeds) for name, session in sessions.items()},
                rounds,
                threads,
            )
            rows.append(
                {
                    "shape": f"{batch}×{tokens}",
                    "threads": threads,
                    "ms": 1e3 * median(times["ours int8"]),
                    "vs_default": speedup(times["ours int8"], fastest(times, "default")),
                    "vs_exact": speedup(times["ours int8"], fastest(times, "exact")),
                    "float_ms": 1e3 * median(times["ours float"]),
                    "vs_float": speedup(times["ours float"], times["float"]),
                }
            )
        return rows

    def footprint(self) -> list[dict[str, Any]]:
        inputs = self.work / "inputs.npz"
        np.savez(inputs, allow_pickle=False, **self._unpadded(*SHAPES[-1]))

        def probe(engine: str, model: Path) -> dict[str, float]:
            command = [
                sys.executable,
                str(Path(__file__).with_name("footprint.py")),
                engine,
                str(model),
                str(inputs),
            ]
            runs = [json.loads(subprocess.check_output(command)) for _ in range(3)]
            return {key: median([run[key] for run in runs]) for key in runs[0]}

        theirs = [probe("ort", self.peer_files[variant]) for variant in ("plain", "optimized")]
        return [
            {
                "name": "samebits",
                "quantize_s": self.our_seconds,
                **probe("samebits", self.our_file),
            },
            {
                "name": "ONNX Runtime",
                "quantize_s": self.peer_seconds,
                **{key: min(run[key] for run in theirs) for key in theirs[0]},
            },
        ]
