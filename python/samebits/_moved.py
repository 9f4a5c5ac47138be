"""Keeps the module names of earlier releases importable, because old pickles refer to them."""

import importlib
import sys

_MOVED = {
    "_classifier": "tasks.classifier",
    "_embedder": "tasks.embedder",
    "_errors": "_base.errors",
    "_generator": "tasks.generator",
    "_model_files": "models.model",
    "_observer": "tensor.observer",
    "_qtensor": "tensor.qtensor",
    "_rules": "rules.rule",
    "_session": "runtime.session",
}


def register() -> None:
    for old, new in _MOVED.items():
        sys.modules[f"samebits.{old}"] = importlib.import_module(f"samebits.{new}")
