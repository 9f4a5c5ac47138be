"""MiniLM converted inside PyTorch, beside torchao's int8 and quantize_dynamic's."""

import copy
import csv
import warnings
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torchao.quantization import Int8DynamicActivationInt8WeightConfig, quantize_
from transformers import AutoModel, AutoTokenizer

import samebits as sb
import samebits.torch as sbt
from data_folder import STSB
from timing import alternate, median, speedup

Row = dict[str, Any]

_MODEL = "sentence-transformers/all-MiniLM-L6-v2"
_RULE = sb.Rule(op_names=["linear"], weight_qtype="int8", act_qtype="int8")
_JUDGED, _FITTED, _BATCH = 1000, 256, 32
_SHAPES = ((1, 16), (1, 128), (8, 128))


class ConvertedBench:
    def __init__(self, data: Path) -> None:
        with (data / STSB).open(encoding="utf-8", newline="") as file:
            pairs = list(csv.DictReader(file))
        self._tokenizer: Any = AutoTokenizer.from_pretrained(_MODEL)
        self._judged = self._batches([pair["sentence1"] for pair in pairs[:_JUDGED]])
        fitted = self._batches([pair["sentence2"] for pair in pairs[_JUDGED:][:_FITTED]])
        self._float = AutoModel.from_pretrained(_MODEL)
        ours, fused, no_data, torchao = (copy.deepcopy(self._float) for _ in range(4))
        for model in (ours, fused):
            sbt.calibrate(model, fitted)
        quantize_(torchao, Int8DynamicActivationInt8WeightConfig())
        with warnings.catch_warnings(action="ignore"):
            dynamic = torch.ao.quantization.quantize_dynamic(self._float, {torch.nn.Linear})
        self._models = {
            "samebits": sbt.convert(ours, _RULE, quiet=True),
            "samebits, float_kernels": sbt.convert(fused, _RULE, float_kernels=True, quiet=True),
            "samebits, no data": sbt.convert(no_data, _RULE, quiet=True),
            "torchao": torchao,
            "quantize_dynamic": dynamic,
        }

    def _batches(self, texts: list[str]) -> list[Any]:
        parts = (texts[start : start + _BATCH] for start in range(0, len(texts), _BATCH))
        return [self._tokenizer(part, padding=True, return_tensors="pt") for part in parts]

    def _vectors(self, model: Any) -> torch.Tensor:
        return torch.cat(
            [(model(**x)[0] * x["attention_mask"][..., None]).sum(1) for x in self._judged]
        )

    @torch.no_grad()
    def accuracy(self) -> list[Row]:
        exact = self._vectors(self._float)
        cosines = {
            name: torch.cosine_similarity(self._vectors(model), exact)
            for name, model in self._models.items()
        }
        return [
            {"name": name, "cosine_mean": float(x.mean()), "cosine_min": float(x.min())}
            for name, x in cosines.items()
        ]

    @torch.no_grad()
    def speed(self, threads: int, rounds: int) -> list[Row]:
        torch.set_num_threads(threads)
        sb.set_num_threads(threads)
        models = {name: x for name, x in self._models.items() if "no data" not in name}
        rows = []
        for batch, tokens in _SHAPES:
            ids = torch.arange(1000, 1000 + batch * tokens).view(batch, tokens)
            times = alternate({key: partial(x, ids) for key, x in models.items()}, rounds, threads)
            rows.append(
                {
                    "shape": f"{batch}×{tokens}",
                    "threads": threads,
                    "ms": 1e3 * median(times["samebits"]),
                    "vs_torchao": speedup(times["samebits"], times["torchao"]),
                    "vs_dynamic": speedup(times["samebits"], times["quantize_dynamic"]),
                    "kernels": speedup(times["samebits, float_kernels"], times["quantize_dynamic"]),
                }
            )
        return rows
