"""Reads the keys of a model's JSON files, and names the file and the key of a wrong value."""

import json
import reprlib
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

from samebits._base.errors import ModelError

_LARGEST = 2**31


class Config(dict[str, Any]):
    """A JSON object. Its typed readers give the default for a key that is missing or null."""

    def __init__(self, values: Mapping[str, Any], file: str, prefix: str = "") -> None:
        super().__init__(values)
        self.file, self._prefix = file, prefix

    def wrong(self, key: str, allowed: str) -> ModelError:
        """The error to raise for a value that is malformed, or that samebits does not implement."""
        value = reprlib.Repr()
        value.maxstring = 80
        shown = value.repr(self[key]) if key in self else "missing"
        return ModelError(f"in {self.file}, {self._prefix}{key} is {shown}; it must be {allowed}")

    def typed(self, key: str, types: tuple[type, ...], allowed: str, default: Any = None) -> Any:
        """The types are exact: true is no int."""
        if self.get(key) is None:
            return default
        if type(self[key]) not in types:
            raise self.wrong(key, allowed)
        return self[key]

    def _positive(self, key: str, types: tuple[type, ...], allowed: str, default: Any) -> Any:
        value = self.typed(key, types, allowed, default)
        if value is None or not 0 < value < _LARGEST:
            raise self.wrong(key, allowed)
        return value

    def count(self, key: str, default: int | None = None) -> int:
        """With no default, the key is required."""
        return int(self._positive(key, (int,), "a positive whole number", default))

    def optional_count(self, key: str) -> int | None:
        return None if self.get(key) is None else self.count(key)

    def number(self, key: str, default: float | None = None) -> float:
        """With no default, the key is required."""
        return float(self._positive(key, (int, float), "a positive number", default))

    def optional_number(self, key: str) -> float | None:
        return None if self.get(key) is None else self.number(key)

    def flag(self, key: str, default: bool = False) -> bool:
        """Some writers spell true and false as 1 and 0."""
        value = self.typed(key, (bool, int), "true or false", default)
        if value not in (0, 1):
            raise self.wrong(key, "true or false")
        return bool(value)

    def text(self, key: str, default: str = "") -> str:
        return str(self.typed(key, (str,), "a string", default))

    def texts(self, key: str) -> list[str]:
        values: list[str] = self.typed(key, (list,), "a list of strings", [])
        if not all(isinstance(value, str) for value in values):
            raise self.wrong(key, "a list of strings")
        return values

    def choice(self, key: str, choices: Collection[str], default: str | None = None) -> str:
        """With no default, the key is required."""
        allowed = f"one of {', '.join(choices)}"
        value: str = self.typed(key, (str,), allowed, default)
        if value not in choices:
            raise self.wrong(key, allowed)
        return value

    def with_defaults(self, defaults: Mapping[str, Any]) -> "Config":
        return Config({**defaults, **self}, self.file, self._prefix)

    def changed(self, **values: Any) -> "Config":
        return Config({**self, **values}, self.file, self._prefix)

    def section(self, key: str) -> "Config":
        """The object under a key; an empty one if there is none."""
        return Config(self.typed(key, (dict,), "an object", {}), self.file, f"{self._prefix}{key}.")


def read_json(path: Path, kind: type, stored: bytes | None = None) -> Any:
    """`kind` is dict or list. Gives an empty one if there is no such file, and nothing `stored`."""
    try:
        is_there = stored is not None or path.is_file()
        content = json.loads(stored or path.read_bytes()) if is_there else kind()
    except (OSError, ValueError, RecursionError) as error:
        raise ModelError(f"cannot read '{path}': {error}") from None
    if not isinstance(content, kind):
        raise ModelError(f"'{path}' must hold a JSON {'object' if kind is dict else 'list'}")
    return content


def read_config(folder: Path, name: str) -> Config:
    return Config(read_json(folder / name, dict), name)
