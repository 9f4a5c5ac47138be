"""The settings of attention that every family has: its heads, and its layers' windows."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samebits._base.errors import ModelError
from samebits.models.config import Config

FULL, SLIDING = "full_attention", "sliding_attention"
_MOST_HEADS = 2**16
_MOST_LAYERS = 2**12


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int  # and values; each is shared by queries // keys heads of the query
    size: int

    def __post_init__(self) -> None:
        if self.size < 1 or max(self.queries, self.size) > _MOST_HEADS or self.queries % self.keys:
            raise ModelError(
                f"the checkpoint does not fit its config.json: its {self.queries} heads of "
                f"{self.size} cannot share {self.keys} heads of keys"
            )

    def scale(self, is_traced: bool) -> np.float32:
        """The usual factor of the scores. A model that PyTorch once exported keeps its rounding."""
        root = math.sqrt(self.size)
        return np.float32(1 / root) if is_traced else np.float32(1) / np.float32(root)


def count_layers(config: Config, key: str = "num_hidden_layers", default: int | None = None) -> int:
    if (layers := config.count(key, default)) > _MOST_LAYERS:
        raise config.wrong(key, f"at most {_MOST_LAYERS}")
    return layers


def sliding_window_size(config: Config) -> int | None:
    is_used = config.flag("use_sliding_window", "use_sliding_window" not in config)
    return config.count("sliding_window") if is_used and config.get("sliding_window") else None


def read_windows(
    config: Config, layers: int, size: int | None, usually_slides: Callable[[int], object]
) -> list[int | None]:
    """Each layer's window, or None. Without layer_types, the family decides which have one."""
    if config.get("layer_types") is None:
        return [size if usually_slides(layer) else None for layer in range(layers)]
    types = config.texts("layer_types")
    allowed = [FULL, *[SLIDING] * bool(size)]
    if len(types) != layers or not set(types) <= set(allowed):
        reason = "" if size else ", since no sliding_window is in use"
        raise config.wrong(
            "layer_types", f"{' or '.join(allowed)} for each of {layers} layers{reason}"
        )
    return [size if kind == SLIDING else None for kind in types]
