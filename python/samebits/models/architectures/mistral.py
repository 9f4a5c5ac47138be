"""Mistral: Llama without biases, whose layers see only a sliding window of tokens."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.llama import Llama
from samebits.models.config import Config
from samebits.models.decoder import SlidingWindow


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
        return Config(super().completed(config) | {"use_sliding_window": True}, config.file)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.biased = set()
        self.window = SlidingWindow.read(config, self.layers, first_layer=0)
