"""Mistral: Llama without biases, whose layers see only a sliding window of tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.llama import Llama
from samebits.models.attention import read_windows, sliding_window_size
from samebits.models.config import Config


class Mistral(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "num_key_value_heads": 8,
        "max_position_embeddings": 131072,
        "sliding_window": 4096,
    }

    @classmethod
    def completed(cls, config: Config) -> Config:
        """This family has no switch for its window."""
        return super().completed(config).changed(use_sliding_window=True)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.biased = set()
        self.windows = read_windows(
            config, self.layers, sliding_window_size(config), lambda _: True
        )
