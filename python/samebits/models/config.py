"""Reads values from a model's config.json, and names the key of any that is wrong."""

from typing import Any

from samebits._base.errors import ModelError

Config = dict[str, Any]

_LARGEST = 2**31


def _positive(config: Config, key: str, default: float | None, is_whole: bool) -> Any:
    value: Any = default if config.get(key) is None else config[key]
    if type(value) not in ((int,) if is_whole else (int, float)) or not 0 < value < _LARGEST:
        kind = "whole number" if is_whole else "number"
        raise ModelError(f"in config.json, {key} is {value!r}; it must be a positive {kind}")
    return value


def read_count(config: Config, key: str, default: int | None = None) -> int:
    return int(_positive(config, key, default, is_whole=True))


def read_number(config: Config, key: str, default: float | None = None) -> float:
    return float(_positive(config, key, default, is_whole=False))


def context_length(config: Config) -> int | None:
    """Sliding-window attention is not supported, so the context is limited to the window."""
    keys = ["max_position_embeddings", "n_positions"]
    keys += ["sliding_window"] * bool(config.get("use_sliding_window", True))
    return min((read_count(config, key) for key in keys if config.get(key)), default=None)
