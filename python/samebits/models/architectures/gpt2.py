"""GPT-2: learned positions, layer norms, and one projection for the query, key and value."""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from samebits.models.architectures.architecture import Decoder
from samebits.models.attention import Heads, count_layers
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value, read_activation
from samebits.models.task import Head

# transformers takes the other families' names too, and prefers them.
_SYNONYMS = {
    "hidden_size": "n_embd",
    "max_position_embeddings": "n_positions",
    "num_attention_heads": "n_head",
    "num_hidden_layers": "n_layer",
}


class Gpt2(Decoder):
    PREFIX = "transformer."
    DEFAULTS: ClassVar[Mapping[str, Any]] = {"n_positions": 1024}

    @classmethod
    def completed(cls, config: Config) -> Config:
        renamed = {own: config.count(key) for key, own in _SYNONYMS.items() if config.get(key)}
        return super().completed(config).changed(**renamed)

    def __init__(self, config: Config) -> None:
        heads = config.count("n_head", 12)
        self.layers = count_layers(config, "n_layer", 12)
        self.heads = Heads(heads, heads, config.count("n_embd", 768) // heads)
        self.epsilon = config.number("layer_norm_epsilon", 1e-5)
        self.activation = read_activation(config, "activation_function", "gelu_new")
        self.is_tied = config.flag("tie_word_embeddings", True)
        is_scaled = config.flag("scale_attn_weights", True)
        self.scale = self.heads.scale(is_traced=False) if is_scaled else np.float32(1)
        self.scales_by_layer = config.flag("scale_attn_by_inverse_layer_idx")

    def keeps_exports_bytes(self, head: Head) -> bool:
        return False

    def block(self, net: DecoderLayers, name: str, layer: int, x: Value) -> Value:
        heads = self.heads
        linear = partial(net.linear, is_transposed=False)  # GPT-2 stores its weights as [in, out]
        joined = linear(f"{name}.attn.c_attn", net.layer_norm(f"{name}.ln_1", x, self.epsilon))
        query, key, value = (
            net.split_heads(y, heads.keys, heads.size) for y in net.split_evenly(joined, 3)
        )
        scale = self.scale / np.float32(layer + 1 if self.scales_by_layer else 1)
        attended = net.attention(layer, query, key, value, heads, scale)
        x = net.op("Add", x, linear(f"{name}.attn.c_proj", attended))
        inner = linear(f"{name}.mlp.c_fc", net.layer_norm(f"{name}.ln_2", x, self.epsilon))
        return net.op("Add", x, linear(f"{name}.mlp.c_proj", self.activation(net, inner)))

    def hidden_states(self, net: DecoderLayers, prefix: str) -> Value:
        x = net.token_embedding(f"{prefix}wte", self.is_tied)
        x = net.op("Add", x, net.embedding(f"{prefix}wpe", net.positions))
        for layer in range(self.layers):
            x = self.block(net, f"{prefix}h.{layer}", layer, x)
        return net.layer_norm(f"{prefix}ln_f", x, self.epsilon)
