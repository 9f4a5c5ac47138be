"""Qwen3's mixture of experts. Some of its layers may keep a plain MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.qwen3 import Qwen3
from samebits.models.config import Config
from samebits.models.experts import Experts


class Qwen3Moe(Qwen3):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Qwen3.DEFAULTS,
        "hidden_size": 2048,
        "num_hidden_layers": 24,
        "num_key_value_heads": 4,
        "head_dim": None,
    }

    @classmethod
    def completed(cls, config: Config) -> Config:
        """A window is for all layers, whatever these keys say."""
        return super().completed(config).changed(max_window_layers=0, layer_types=None)

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        experts = Experts.read(config, 128, 8, config.flag("norm_topk_prob"))
        step = config.count("decoder_sparse_step", 1)
        plain = config.typed("mlp_only_layers", (list,), "a list of layers' numbers", [])
        self.experts = [
            None if layer in plain or (layer + 1) % step else experts
            for layer in range(self.layers)
        ]
