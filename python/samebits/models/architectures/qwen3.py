"""Qwen3: Qwen2 with an RMS norm on each head of the query and of the key, and optional biases."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.llama import ATTENTION_PROJECTIONS
from samebits.models.architectures.qwen2 import Qwen2
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value


class Qwen3(Qwen2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {**Qwen2.DEFAULTS, "head_dim": 128}

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.biased = set(ATTENTION_PROJECTIONS if config.flag("attention_bias") else ())

    def head_norm(self, net: DecoderLayers, name: str, x: Value) -> Value:
        return self.norm(net, name, x)
