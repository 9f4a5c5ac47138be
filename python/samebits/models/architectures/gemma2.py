"""Gemma 2: a norm after each step too, a window in every other layer, and soft-capping."""

import math
from collections.abc import Mapping
from typing import Any, ClassVar

import numpy as np

from samebits.models.architectures.llama import ATTENTION_PROJECTIONS, Llama
from samebits.models.attention import read_windows
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value
from samebits.models.rotary import Angles


class Gemma2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 2304,
        "num_hidden_layers": 26,
        "num_attention_heads": 8,
        "num_key_value_heads": 4,
        "head_dim": 256,
        "hidden_activation": "gelu_pytorch_tanh",
        "max_position_embeddings": 8192,
        "tie_word_embeddings": True,
        "sliding_window": 4096,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    }
    ACTIVATION_KEY = "hidden_activation"
    NORM_OFFSET = 1

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        if config.flag("use_bidirectional_attention"):
            raise config.wrong("use_bidirectional_attention", "false: Gemma is built as causal")
        self.biased &= set(ATTENTION_PROJECTIONS)
        self.windows = self.read_windows(config)
        self.embedding_factor = math.sqrt(config.count("hidden_size"))
        self.score_factor = 1 / math.sqrt(config.number("query_pre_attn_scalar", 256))
        self.score_cap = config.optional_number("attn_logit_softcapping")
        self.logit_cap = config.optional_number("final_logit_softcapping")

    def read_windows(self, config: Config, period: int = 2) -> list[int | None]:
        """The last layer of each period sees all tokens."""
        size = config.optional_count("sliding_window")
        return read_windows(config, self.layers, size, lambda layer: (layer + 1) % period)

    def block(
        self, net: DecoderLayers, name: str, layer: int, x: Value, angles: Angles | None
    ) -> Value:
        normal = self.norm(net, f"{name}.input_layernorm", x)
        attended = self.attention(net, f"{name}.self_attn", layer, normal, angles)
        x = net.op("Add", x, self.norm(net, f"{name}.post_attention_layernorm", attended))
        normal = self.norm(net, f"{name}.pre_feedforward_layernorm", x)
        changed = self.mlp(net, f"{name}.mlp", normal)
        return net.op("Add", x, self.norm(net, f"{name}.post_feedforward_layernorm", changed))

    def finish_logits(self, net: DecoderLayers, logits: Value) -> Value:
        if self.logit_cap is None:
            return logits
        squashed = net.op("Tanh", net.op("Div", logits, np.array(self.logit_cap, np.float32)))
        return net.scaled(squashed, self.logit_cap)
