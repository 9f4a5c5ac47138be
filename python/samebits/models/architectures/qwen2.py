"""Qwen2: Llama with biases on the query, key and value. Later layers may have a sliding window."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.llama import Llama
from samebits.models.attention import read_windows, sliding_window_size
from samebits.models.config import Config


class Qwen2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "num_key_value_heads": 32,
        "max_position_embeddings": 32768,
        "use_sliding_window": False,
        "sliding_window": 4096,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.biased = {"q_proj", "k_proj", "v_proj"}
        first_layer = config.typed("max_window_layers", (int,), "a whole number", 28)
        size = sliding_window_size(config)
        self.windows = read_windows(config, self.layers, size, lambda layer: layer >= first_layer)
