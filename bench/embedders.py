"""What sentence encoders lose in int8 with no data and at few bits, and what rotating costs."""

import csv
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import samebits as sb
from data_folder import STSB
from timing import alternate, speedup

_MODELS = {
    "all-MiniLM-L6-v2": ("Xenova", None),
    "all-MiniLM-L12-v2": ("sentence-transformers", None),
    "all-mpnet-base-v2": ("sentence-transformers", None),
    "bert-base-uncased": ("google-bert", 4.5),
}
_JUDGED = 1000
_TOKENS = 128


def measure(data: Path, work: Path, rounds: int) -> list[dict[str, Any]]:
    with (data / STSB).open(encoding="utf-8", newline="") as file:
        pairs = list(csv.DictReader(file))
    judged = [pair["sentence1"] for pair in pairs[:_JUDGED]]
    # No pair gives a sentence to both lists.
    fitted = [pair["sentence2"] for pair in pairs[_JUDGED:]]
    rows = []
    for name, (owner, bits) in _MODELS.items():
        source, ours, plain = f"{owner}/{name}", work / name, work / f"{name} plain"
        report = sb.quantize_model(source, ours, bits=bits, data=fitted if bits else None)
        sb.quantize_model(source, plain, cures="smooth,bias", check_samples=1)
        exact, actual = (sb.Embedder(x, pooling="mean").encode(judged) for x in (source, ours))
        cosines = (exact * actual).sum(1) / np.linalg.norm([exact, actual], axis=2).prod(0)
        ids = np.arange(1000, 1000 + _TOKENS)[None]
        known = {"input_ids": ids, "attention_mask": ids * 0 + 1, "token_type_ids": ids * 0}
        sessions = {"ours": sb.Session(ours, 1), "plain": sb.Session(plain, 1)}
        feeds = {port.name: known[port.name] for port in sessions["ours"].get_inputs()}
        times = alternate({key: partial(x.run, None, feeds) for key, x in sessions.items()}, rounds)
        rows.append(
            {
                "model": name,
                "kind": f"--bits {bits}, with data" if bits else "int8, no data",
                "bits": report.bits,
                "cosine_mean": float(cosines.mean()),
                "cosine_min": float(cosines.min()),
                "speed": speedup(times["ours"], times["plain"]),
            }
        )
    return rows
