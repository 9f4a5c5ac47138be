"""SmolLM3: Llama in which every fourth layer has no positions."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.llama import Llama
from samebits.models.attention import read_windows, sliding_window_size
from samebits.models.config import Config


class SmolLm3(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2048,
        "num_hidden_layers": 36,
        "num_attention_heads": 16,
        "num_key_value_heads": 4,
        "max_position_embeddings": 32768,
        "rope_theta": 2e6,
        "tie_word_embeddings": True,
        "use_sliding_window": False,
        "pad_token_id": 128004,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        period = config.count("no_rope_layer_interval", 4)
        usual = [(layer + 1) % period for layer in range(self.layers)]
        # In spite of its name, this has 1 for a layer with positions.
        rotates = config.typed("no_rope_layers", (list,), "a list", usual)
        if len(rotates) < self.layers:
            raise config.wrong("no_rope_layers", f"1 or 0 for each of {self.layers} layers")
        self.rotaries = [
            own if on else None for own, on in zip(self.rotaries, rotates, strict=False)
        ]
        size = sliding_window_size(config)
        self.windows = read_windows(config, self.layers, size, lambda layer: not rotates[layer])
