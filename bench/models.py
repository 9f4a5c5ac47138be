"""`make models`: takes each named encoder through quantize and run, and renews docs/encoders.md."""

import argparse
import csv
import json
import sys
import tempfile
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import data_folder
import peers
import report
import samebits as sb
from metrics import cosines
from samebits._base.arrays import Array
from samebits.data.samples import read_samples
from samebits.data.tokenizer import TextEncoder
from samebits.models.model import Model
from samebits.models.resolve import open_model
from timing import alternate, fastest, median, speedup

MODELS = (
    "sentence-transformers/all-MiniLM-L6-v2",
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "intfloat/e5-small-v2",
    "sentence-transformers/all-mpnet-base-v2",
    "FacebookAI/roberta-base",
    "FacebookAI/xlm-roberta-base",
    "distilbert/distilbert-base-uncased",
    "dslim/bert-base-NER",
    "cross-encoder/ms-marco-MiniLM-L6-v2",
    "facebook/dinov2-small",
)
RESULTS = report.RESULTS / "encoders"
PAGE = report.ROOT / "docs" / "encoders.md"

_PAIRS, _IMAGES, _TIMED_TOKENS = 32, 8, 128
_FUSED = {"Linear", "Attention", "LayerNormalization", "Embedding"}
_LARGEST_SIZE, _LARGEST_FLOAT_ERROR = 0.28, 1e-4
_COLUMNS: report.Columns = {
    "model": lambda row: row["model"].partition("/")[2],
    "float error": lambda row: f"{row['float_error']:.0e}",
    "size": report.text("size", ".1%"),
    "cosine": report.text("cosine", ".5f"),
    "ONNX Runtime's cosine": report.text("peer_cosine", ".5f"),
    "ONNX Runtime's cosine, per channel": report.text("per_channel_cosine", ".5f"),
    "ms": report.text("ms", ".1f"),
    "speed-up over ONNX Runtime's exact mode": report.ratio("vs_exact"),
    "over ONNX Runtime's default": report.ratio("vs_default"),
    "time in fused operators": report.text("fused", ".1%"),
}

Feeds = Mapping[str, Array]


def _inputs(files: Model, session: sb.Session, data: Path) -> tuple[list[Feeds], Feeds]:
    """The samples that accuracy is judged on, and the one that is timed."""
    ports = session.get_inputs()
    if ports[0].name == "pixel_values":
        images = sorted((data / data_folder.IMAGES).iterdir())[:_IMAGES]
        samples = [next(read_samples(image, files, ports, None)) for image in images]
        return samples, samples[0]
    with (data / data_folder.STSB).open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    pairs = [(row["sentence1"], row["sentence2"]) for row in rows[:: len(rows) // _PAIRS][:_PAIRS]]
    texts = [text for pair in pairs for text in pair]
    encoder = TextEncoder(files, ports, _TIMED_TOKENS)
    gives_one_score = session.get_outputs()[0].shape[1:] == (1,)  # type: ignore[index]
    inputs = pairs if gives_one_score else [(text,) for text in texts]
    return (
        [encoder.pad([encoder.tokenize(*parts)])[0] for parts in inputs],
        encoder.pad([encoder.tokenize(" ".join(texts))])[0],
    )


def _outputs(session: Any, samples: list[Feeds]) -> list[Array]:
    outputs = [session.run(None, feeds)[0].reshape(1, -1) for feeds in samples]
    # The cosine of two numbers says nothing, so single scores are compared all together.
    return [np.concatenate(outputs, axis=1)] if outputs[0].size == 1 else outputs


def _cosine(session: Any, samples: list[Feeds], reference: list[Array]) -> float:
    return float(np.mean(list(map(cosines, _outputs(session, samples), reference))))


def _fused_share(session: sb.Session, feeds: Feeds) -> float:
    seconds = np.median([session._core.time_nodes(feeds) for _ in range(3)], axis=0)
    is_fused = [op in _FUSED or bool(steps) for op, _, _, steps, _ in session._core.nodes()]
    return float(seconds[is_fused].sum() / seconds.sum())


def measure(name: str, data: Path, work: Path, rounds: int) -> dict[str, Any]:
    files = open_model(peers.float_file(name))
    quantized = sb.quantize_model(name, work / "samebits")
    ours = sb.Session(quantized.output, 1)
    samples, timed = _inputs(files, ours, data)
    reference = _outputs(peers.open_session(files.path, 1), samples)
    in_float = _outputs(sb.Session(files.path, 1), samples)
    theirs = peers.quantize(files.path, work)
    sessions = {"ours": ours} | {
        f"{mode} {variant}": peers.open_session(theirs[variant], 1, exact=mode == "exact")
        for variant in ("plain", "optimized")
        for mode in ("default", "exact")
    }
    times = alternate({key: partial(s.run, None, timed) for key, s in sessions.items()}, rounds)
    per_channel = peers.open_session(theirs["per-channel"], 1, exact=True)
    return {
        "model": name,
        "float_error": max(
            float(np.abs(a - b).max() / np.abs(b).max())
            for a, b in zip(in_float, reference, strict=True)
        ),
        "size": quantized.output_bytes / quantized.input_bytes,
        "cosine": _cosine(ours, samples, reference),
        "peer_cosine": _cosine(sessions["exact plain"], samples, reference),
        "per_channel_cosine": _cosine(per_channel, samples, reference),
        "ms": 1e3 * median(times["ours"]),
        "vs_exact": speedup(times["ours"], fastest(times, "exact")),
        "vs_default": speedup(times["ours"], fastest(times, "default")),
        "fused": _fused_share(ours, timed),
        "unfused_patterns": len(ours._core.near_misses()),
    }


def shortfalls(row: Mapping[str, Any]) -> list[str]:
    checks = {
        "differs from ONNX Runtime in float": row["float_error"] <= _LARGEST_FLOAT_ERROR,
        f"is over {_LARGEST_SIZE:.0%} of the float size": row["size"] <= _LARGEST_SIZE,
        "is less accurate than ONNX Runtime's int8": row["cosine"] >= row["peer_cosine"],
        "is no faster than ONNX Runtime's exact int8": row["vs_exact"][1] > 1,
        "is no faster than ONNX Runtime's default int8": row["vs_default"][1] > 1,
        "has a pattern that is not fused": row["unfused_patterns"] == 0,
    }
    return [f"{row['model']} {problem}" for problem, holds in checks.items() if not holds]


def _render(result: Mapping[str, Any]) -> str:
    return "\n".join([*report.heading(result), "", *report.table(_COLUMNS, result["models"]), ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("data"), help="see docs/performance.md")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--only", nargs="+", choices=MODELS, help="renew these rows alone")
    arguments = parser.parse_args()
    data_folder.require(arguments.data, data_folder.STSB, data_folder.IMAGES)
    result = report.describe_run()
    saved = report.saved_path(result, RESULTS)
    earlier = json.loads(saved.read_bytes())["models"] if arguments.only and saved.exists() else []
    rows = {row["model"]: row for row in earlier}
    for name in arguments.only or MODELS:
        print(name, file=sys.stderr)
        with tempfile.TemporaryDirectory() as work:
            rows[name] = measure(name, arguments.data, Path(work), arguments.rounds)
    result["models"] = [rows[name] for name in MODELS if name in rows]
    print(_render(result))
    report.publish(result, RESULTS, PAGE, _render)
    sys.exit("\n".join(line for row in result["models"] for line in shortfalls(row)) or None)


if __name__ == "__main__":
    main()
