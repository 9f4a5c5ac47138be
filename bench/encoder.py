"""Text encoders in samebits and its peers: size, accuracy, speed and memory of the same files."""

import csv
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from scipy.stats import spearmanr
from tokenizers import Tokenizer

import openvino_peer
import peers
import samebits as sb
from data_folder import STSB
from footprint import probe
from metrics import cosines
from race import Files, int8_peers, race, race_on
from samebits import _core
from samebits._base.arrays import Array
from samebits.models.resolve import open_model
from timing import median

MODELS = {"MiniLM": "Xenova/all-MiniLM-L6-v2", "BERT-base": "dslim/bert-base-NER"}
_RERANKER = {"reranker": "cross-encoder/ms-marco-MiniLM-L6-v2"}
_SHAPES = {"MiniLM": [(1, 16), (1, 128), (8, 128)], "BERT-base": [(1, 128), (8, 128)]}
_BATCH = 32
# Speed is measured on every eleventh batch. Those are 39% padding, like the whole file.
_BATCH_STEP = 11


class EncoderBench:
    def __init__(self, data: Path, work: Path) -> None:
        with (data / STSB).open(encoding="utf-8", newline="") as file:
            rows = list(csv.DictReader(file))
        self.sentences = [row[name] for name in ("sentence1", "sentence2") for row in rows]
        self.scores = [float(row["score"]) for row in rows]
        self.work = work
        self.tokenizers = {
            name: Tokenizer.from_file(
                str(open_model(peers.float_file(model)).folder / "tokenizer.json")
            )
            for name, model in (MODELS | _RERANKER).items()
        }
        for tokenizer in self.tokenizers.values():
            tokenizer.no_truncation()
            tokenizer.enable_padding()

    def _files(self, name: str) -> Files:
        model = (MODELS | _RERANKER)[name]
        source, folder = peers.float_file(model), self.work / name
        theirs = peers.quantize(source, folder, peers.TIMED_VARIANTS)
        if not (folder / "samebits").exists():
            sb.quantize_model(model, folder / "samebits")
        samples = (self._padded(name, [text]) for text in self.sentences[-_BATCH:])
        return Files(
            source,
            open_model(folder / "samebits").path,
            list(theirs.values()),
            openvino_peer.quantize(source, folder / "openvino.xml", samples, is_transformer=True),
        )

    @staticmethod
    def _feeds(ids: Array, mask: Array) -> dict[str, Array]:
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}

    def _unpadded(self, name: str, batch: int, tokens: int) -> dict[str, Array]:
        ids = self.tokenizers[name].encode(" ".join(self.sentences[:400])).ids[: batch * tokens]
        return self._feeds(np.array(ids).reshape(batch, tokens), np.ones((batch, tokens), np.int64))

    def _padded(self, name: str, texts: Sequence[str | tuple[str, str]]) -> dict[str, Array]:
        encoded = self.tokenizers[name].encode_batch(texts)
        return self._feeds(
            np.array([item.ids for item in encoded]),
            np.array([item.attention_mask for item in encoded]),
        ) | {"token_type_ids": np.array([item.type_ids for item in encoded])}

    def _rerank(self, session: Any, pairs: list[tuple[str, str]]) -> Array:
        order = np.argsort([len(first + second) for first, second in pairs], kind="stable")
        groups = (order[start : start + _BATCH] for start in range(0, len(order), _BATCH))
        feeds = (self._padded("reranker", [pairs[i] for i in group]) for group in groups)
        return np.concatenate([session.run(None, own)[0].copy() for own in feeds])[
            np.argsort(order)
        ]

    def _embed(self, session: Any, texts: list[str]) -> Array:
        order = np.argsort([len(text) for text in texts], kind="stable")
        parts = []
        for start in range(0, len(order), _BATCH):
            feeds = self._padded("MiniLM", [texts[i] for i in order[start : start + _BATCH]])
            hidden = session.run(None, feeds)[0]
            parts.append(_core.pool_tokens(hidden, feeds["attention_mask"], "mean"))
        return np.concatenate(parts)[np.argsort(order)]

    def accuracy(self) -> list[dict[str, Any]]:
        threads, files = _core.num_threads(), self._files("MiniLM")
        theirs = peers.quantize(files.source, self.work / "MiniLM")
        peer = partial(peers.open_session, threads=threads)
        contenders: dict[str, tuple[Path, Callable[[Path], Any]]] = {
            "ONNX Runtime, float32": (files.source, peer),
            "samebits, float32": (files.source, partial(sb.Session, skip_padding=True)),
            "samebits, int8": (files.ours, partial(sb.Session, skip_padding=True)),
            "the same file in ONNX Runtime": (files.ours, peer),
            "quantize_dynamic": (theirs["plain"], peer),
            "quantize_dynamic, exact mode": (theirs["plain"], partial(peer, exact=True)),
            "quantize_dynamic per channel, exact mode": (
                theirs["per-channel"],
                partial(peer, exact=True),
            ),
            "OpenVINO with NNCF": (
                files.openvino.with_suffix(".bin"),
                lambda _: openvino_peer.OpenVinoSession(files.openvino, threads),
            ),
        }
        rows: list[dict[str, Any]] = []
        reference = None
        for name, (path, open_session) in contenders.items():
            vectors = self._embed(open_session(path), self.sentences)
            reference = vectors if reference is None else reference
            to_float = cosines(vectors, reference)
            similarity = cosines(*np.split(vectors, 2))
            rows.append(
                {
                    "name": name,
                    "size": path.stat().st_size / files.source.stat().st_size,
                    "cosine_mean": float(to_float.mean()),
                    "cosine_min": float(to_float.min()),
                    "spearman": float(spearmanr(similarity, self.scores).statistic),
                }
            )
        return rows

    def speed(self, threads: int, rounds: int) -> list[dict[str, Any]]:
        rows = [
            race_on(
                f"{name} {batch}×{tokens}",
                self._files(name),
                self._unpadded(name, batch, tokens),
                threads,
                rounds,
            )
            for name, shapes in _SHAPES.items()
            for batch, tokens in shapes
        ]
        return [*rows, *self._speed_on_sentences(threads, rounds), self._reranking(threads, rounds)]

    def runs(self) -> Iterator[tuple[str, Path, dict[str, Array], int]]:
        """Each timed run's name, file, inputs and tokens."""
        for name, shapes in _SHAPES.items():
            for batch, tokens in shapes[-2:]:
                feeds = self._unpadded(name, batch, tokens)
                yield f"{name} {batch}×{tokens}", self._files(name).ours, feeds, batch * tokens

    def _reranking(self, threads: int, rounds: int) -> dict[str, Any]:
        half = len(self.scores)
        pairs = list(zip(self.sentences[:half], self.sentences[half:], strict=True))[::_BATCH_STEP]
        files = self._files("reranker")
        calls: dict[str, Callable[[], object]] = {
            name: partial(self._rerank, session, pairs)
            for name, session in int8_peers(files, threads).items()
        }
        calls["ours"] = partial(sb.Classifier(files.ours.parent, threads=threads).predict, pairs)
        return race("a reranker, pairs to scores", calls, threads, rounds)[0]

    def _speed_on_sentences(self, threads: int, rounds: int) -> list[dict[str, Any]]:
        starts = range(0, len(self.sentences) - _BATCH, _BATCH * _BATCH_STEP)
        groups = [self.sentences[start : start + _BATCH] for start in starts]
        texts = [text for group in groups for text in group]
        batches = [self._padded("MiniLM", group) for group in groups]
        files = self._files("MiniLM")
        theirs = int8_peers(files, threads)

        def run_batches(session: Any) -> None:
            for feeds in batches:
                session.run(None, feeds)

        sessions = {"ours": sb.Session(files.ours, threads, skip_padding=True), **theirs}
        padded = {name: partial(run_batches, session) for name, session in sessions.items()}
        embedder = sb.Embedder(files.ours.parent, pooling="mean", threads=threads)
        encoding = {name: partial(self._embed, session, texts) for name, session in theirs.items()}
        return [
            race("MiniLM, padded batches", padded, threads, rounds)[0],
            race(
                "MiniLM, texts to vectors",
                {"ours": partial(embedder.encode, texts), **encoding},
                threads,
                rounds,
            )[0],
        ]

    def footprint(self, rounds: int) -> list[dict[str, Any]]:
        return [self._footprint(name, rounds) for name in MODELS]

    def _footprint(self, name: str, rounds: int) -> dict[str, Any]:
        files, inputs = self._files(name), self.work / "inputs.npz"
        np.savez(inputs, allow_pickle=False, **self._unpadded(name, *_SHAPES[name][-1]))
        models = [("samebits", files.ours), *(("ort", path) for path in files.onnx_runtime)]

        def probe_twice(engine: str, path: Path) -> dict[str, float]:
            return probe(engine, path, inputs) | {
                "again_ms": probe(engine, path, inputs)["first_ms"]
            }

        runs = [[probe_twice(engine, path) for engine, path in models] for _ in range(rounds)]
        row: dict[str, Any] = {"model": name}
        for key in ("first_ms", "again_ms", "peak_mb"):
            ours, *theirs = (
                median([run[index][key] for run in runs]) for index in range(len(models))
            )
            row |= {key: ours, f"{key}_share": ours / min(theirs)}
        return row
