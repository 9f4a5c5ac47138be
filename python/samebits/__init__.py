"""Quantize neural networks and run them on CPUs, with the same bits everywhere."""

import importlib
from typing import TYPE_CHECKING

from samebits import _moved

_moved.register()

__version__ = "0.1.0"

if TYPE_CHECKING:
    from samebits._public import *  # noqa: F403
else:
    # Nothing slow is imported before its first use, so the command can first take charge of Ctrl-C.
    def __getattr__(name: str) -> object:
        if name == "__all__" or not name.startswith("_"):
            public = vars(importlib.import_module("samebits._public"))
            if name in public:
                return globals().setdefault(name, public[name])
        raise AttributeError(f"module 'samebits' has no attribute '{name}'")

    def __dir__() -> list[str]:
        return sorted({*globals(), *__getattr__("__all__")})
