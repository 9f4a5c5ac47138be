"""Quantize neural networks and run them on CPUs, with the same bits everywhere."""

import importlib
from typing import TYPE_CHECKING

from samebits import _moved

_moved.register()

__version__ = "0.1.0"

# Running a model should not wait for the quantizer and the other tasks to be imported.
_OWN_MODULES = {
    "Classifier": "tasks.classifier",
    "Embedder": "tasks.embedder",
    "Generator": "tasks.generator",
    "Session": "runtime.session",
}

if TYPE_CHECKING:
    from samebits._public import *  # noqa: F403
else:
    # Nothing slow is imported before its first use, so the command can first take charge of Ctrl-C.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            public = vars(importlib.import_module(f"samebits.{_OWN_MODULES.get(name, '_public')}"))
            if name in public:
                return globals().setdefault(name, public[name])
        raise AttributeError(f"module 'samebits' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
