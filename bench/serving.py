"""The tables about `samebits serve`."""

from functools import cached_property
from pathlib import Path
from typing import Any

import serving_checks
from data_folder import WIKITEXT
from samebits.data.tokenizer import load_tokenizer
from samebits.models.resolve import open_model
from serving_models import MODELS, Files, files_of
from serving_speed import SpeedBench

Rows = list[dict[str, Any]]
_EMBEDDER = "Xenova/all-MiniLM-L6-v2"


class ServingBench:
    def __init__(self, data: Path, work: Path, rounds: int) -> None:
        self._models, self._rounds = [files_of(name, work) for name in MODELS], rounds
        text = (data / WIKITEXT).read_text("utf-8")
        self._texts = [line.strip() for line in text.splitlines() if len(line) > 200]
        self._ids = load_tokenizer(open_model(self._models[0].ours)).encode(text).ids

    @cached_property
    def _speeds(self) -> list[SpeedBench]:
        return [SpeedBench(files, self._ids, self._rounds) for files in self._models]

    def _smaller(self, files: Files) -> Files | None:
        return None if files is self._models[0] else self._models[0]

    def sizes(self) -> Rows:
        return [{"model": f.name, "ours": f.sizes[0], "theirs": f.sizes[1]} for f in self._models]

    def throughput(self) -> Rows:
        return [row for bench in self._speeds for row in bench.throughput()]

    def second_turn(self) -> Rows:
        return [bench.second_turn() for bench in self._speeds]

    def speculation(self) -> Rows:
        each = zip(self._speeds, self._models, strict=True)
        return [row for bench, files in each for row in bench.speculation(self._smaller(files))]

    def sameness(self) -> Rows:
        each = (serving_checks.sameness(f, self._smaller(f), self._ids) for f in self._models)
        return [row for rows in each for row in rows]

    def schemas(self) -> Rows:
        return [serving_checks.schemas(files, self._texts) for files in self._models]

    def soak(self) -> Rows:
        return [serving_checks.soak(self._models, _EMBEDDER, self._texts)]
