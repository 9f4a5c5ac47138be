"""Keeps a long job's finished steps in OUTPUT.partial, so that the same job resumes after a kill.

Each file names all that it depends on. One from another job, or a damaged one, is made anew.
"""

import hashlib
import json
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, TypeVar

from samebits import _core
from samebits._base.files import replacing, writing
from samebits.models.model import Model
from samebits.quantizer.reports.data import Batch

Value = TypeVar("Value")

# A smaller model takes less than a minute, and keeps no journal.
FEWEST_WEIGHTS = 64_000_000
_OWN_FILES = ("step-*.json", "layer-*.safetensors", ".samebits-*.partial")


def _digest(*parts: Any) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()


class Journal:
    def __init__(self, output: Path, model: Model, options: Any, is_kept: bool) -> None:
        self._folder = output.absolute().with_name(f"{output.absolute().name}.partial")
        self._model, self._options, self._is_kept = model, options, is_kept

    @cached_property
    def _job(self) -> str:
        with writing(self._folder):
            self._folder.mkdir(parents=True, exist_ok=True)
        return _digest(version("samebits"), self._model.digest(), self._options)

    def _identity(self, settings: Any, batches: Sequence[Batch]) -> str:
        arrays = [
            (name, array.dtype.str, array.shape, hashlib.sha256(array.tobytes()).digest())
            for batch in batches
            for name, array in batch.items()
        ]
        return _digest(self._job, settings, arrays)

    def step(
        self, name: str, settings: Any, batches: Sequence[Batch], compute: Callable[[], Value]
    ) -> Value:
        """What `compute` gives, or gave for the same settings and batches. JSON must hold it."""
        if not self._is_kept:
            return compute()
        identity, path = self._identity(settings, batches), self._folder / f"step-{name}.json"
        with suppress(OSError, ValueError, TypeError, RecursionError):
            seal, stored = json.loads(path.read_bytes())
            if seal == _digest(identity, stored):
                return stored  # type: ignore[no-any-return]
        value = compute()
        with replacing(path) as file:
            file.write(json.dumps([_digest(identity, value), value]).encode())
        return value

    def for_layers(self, settings: Any, batches: Sequence[Batch]) -> _core.Journal:
        if not self._is_kept:
            return _core.Journal()
        return _core.Journal(self._folder, self._identity(settings, batches))

    def discard(self) -> None:
        """Leaves any file that is not a journal's."""
        with suppress(OSError):
            for pattern in _OWN_FILES if self._is_kept else ():
                for path in self._folder.glob(pattern):
                    path.unlink()
            if self._is_kept:
                self._folder.rmdir()
