"""Keeps the modules of earlier releases importable, because pickles and scripts use them."""

import importlib
import sys
from types import ModuleType

# A pickle names the module of each class and function that it holds.
_MOVED = {
    "_classifier": "tasks.classifier",
    "_convolution": "ops.convolution",
    "_embedder": "tasks.embedder",
    "_errors": "_base.errors",
    "_export_torch": "torch._export_checkpoint",
    "_generator": "tasks.generator",
    "_integer_ops": "ops.integer_ops",
    "_linear": "ops.linear",
    "_machine": "_base.machine",
    "_model_files": "models.model",
    "_observer": "tensor.observer",
    "_qtensor": "tensor.qtensor",
    "_quantize": "tensor.quantize",
    "_quantizer": "quantizer",
    "_quantizer.quantize": "quantizer.quantize",
    "_range_search": "tensor.range_search",
    "_reports": "quantizer.reports",
    "_reports.compare": "quantizer.reports.compare",
    "_reports.report": "quantizer.reports.report",
    "_rules": "rules.rule",
    "_session": "runtime.session",
    "_storage": "tensor.storage",
    "_tables": "tensor.tables",
}
# The names that are not in their old module's successor.
_RENAMED = {"find_model": ("models.resolve", "open_model")}


class _Forwarder(ModuleType):
    def __getattr__(self, name: str) -> object:
        if name.startswith("__"):  # tools ask every module for __file__ and the like
            raise AttributeError(name)
        new = _MOVED[self.__name__.removeprefix("samebits.")]
        new, name = _RENAMED.get(name, (new, name))
        return getattr(importlib.import_module(f"samebits.{new}"), name)


def register() -> None:
    for old in _MOVED:
        sys.modules[f"samebits.{old}"] = _Forwarder(f"samebits.{old}")
