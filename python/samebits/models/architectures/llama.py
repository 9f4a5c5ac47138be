"""Llama: rotary positions, RMS norms, grouped-query attention and a gated MLP.

The other families of this kind change its settings, or replace some of its steps.
"""

from collections.abc import Mapping
from functools import partial
from typing import Any, ClassVar

import numpy as np

from samebits.models.architectures.architecture import Decoder
from samebits.models.attention import Heads, count_layers
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.experts import Experts
from samebits.models.layers import Value, read_activation
from samebits.models.rotary import Angles, Rotary, rotary_parameters, rotated
from samebits.models.task import Head

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Llama(Decoder):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }
    ACTIVATION_KEY = "hidden_act"
    NORM_OFFSET = 0  # added to each stored gain

    def __init__(self, config: Config) -> None:
        heads = config.count("num_attention_heads")
        self.layers = count_layers(config)
        self.heads = Heads(
            heads,
            config.count("num_key_value_heads", heads),
            config.count("head_dim", config.count("hidden_size") // heads),
        )
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation = read_activation(config, self.ACTIVATION_KEY, "silu")
        self.is_tied = config.flag("tie_word_embeddings")
        self.padding_id = (
            config["pad_token_id"] if type(config.get("pad_token_id")) is int else None
        )
        self.biased = {
            *(ATTENTION_PROJECTIONS if config.flag("attention_bias") else ()),
            *(_MLP_PROJECTIONS if config.flag("mlp_bias") else ()),
        }
        # These three are for each layer.
        self.windows: list[int | None] = [None] * self.layers
        self.experts: list[Experts | None] = [None] * self.layers
        self.rotaries = self.read_rotaries(config)
        self.embedding_factor = self.residual_factor = 1.0
        self.score_factor: float | None = None  # in place of the usual one
        self.score_cap: float | None = None

    def read_rotaries(self, config: Config) -> list[Rotary | None]:
        return [Rotary(config, rotary_parameters(config), self.heads.size)] * self.layers

    def keeps_exports_bytes(self, head: Head) -> bool:
        is_plain = all(rotary.kind == "default" for rotary in filter(None, self.rotaries))
        return is_plain and self.score_cap is None and head in (Head.NONE, Head.SEQUENCE)

    def linear(self, net: DecoderLayers, module: str, x: Value) -> Value:
        return net.linear(module, x, has_bias=module.rpartition(".")[2] in self.biased)

    def norm(self, net: DecoderLayers, module: str, x: Value) -> Value:
        return net.rms_norm(module, x, self.epsilon, self.NORM_OFFSET)

    def projections(self, net: DecoderLayers, name: str, x: Value) -> list[Value]:
        """The query, the key and the value, before they are split into heads."""
        return [self.linear(net, f"{name}.{part}", x) for part in ATTENTION_PROJECTIONS[:3]]

    def head_norm(self, net: DecoderLayers, name: str, x: Value) -> Value:
        return x

    def attention(
        self, net: DecoderLayers, name: str, layer: int, x: Value, angles: Angles | None
    ) -> Value:
        heads = self.heads
        counts = heads.queries, heads.keys, heads.keys
        query, key, value = (
            net.split_heads(y, count, heads.size)
            for y, count in zip(self.projections(net, name, x), counts, strict=True)
        )
        query = self.head_norm(net, f"{name}.q_norm", query)
        key = self.head_norm(net, f"{name}.k_norm", key)
        if angles:
            query, key = rotated(net, query, angles), rotated(net, key, angles)
        scale = np.float32(self.score_factor or heads.scale(is_traced=not net.generates))
        window = self.windows[layer]
        attended = net.attention(layer, query, key, value, heads, scale, window, self.score_cap)
        return self.linear(net, f"{name}.o_proj", attended)

    def mlp(self, net: DecoderLayers, name: str, x: Value) -> Value:
        gate = self.activation(net, self.linear(net, f"{name}.gate_proj", x))
        inner = net.op("Mul", gate, self.linear(net, f"{name}.up_proj", x))
        return self.linear(net, f"{name}.down_proj", inner)

    def block(
        self, net: DecoderLayers, name: str, layer: int, x: Value, angles: Angles | None
    ) -> Value:
        normal = self.norm(net, f"{name}.input_layernorm", x)
        attended = self.attention(net, f"{name}.self_attn", layer, normal, angles)
        x = net.op("Add", x, net.scaled(attended, self.residual_factor))
        normal = self.norm(net, f"{name}.post_attention_layernorm", x)
        if experts := self.experts[layer]:
            return experts.add(net, f"{name}.mlp", normal, x, partial(self.mlp, net))
        changed = self.mlp(net, f"{name}.mlp", normal)
        return net.op("Add", x, net.scaled(changed, self.residual_factor))

    def hidden_states(self, net: DecoderLayers, prefix: str) -> Value:
        x = net.token_embedding(f"{prefix}embed_tokens", self.is_tied)
        x = net.scaled(x, self.embedding_factor)
        angles = {
            rotary: rotary.angles(net, net.positions, is_traced=not net.generates)
            for rotary in filter(None, dict.fromkeys(self.rotaries))
        }
        for layer, rotary in enumerate(self.rotaries):
            x = self.block(
                net, f"{prefix}layers.{layer}", layer, x, angles[rotary] if rotary else None
            )
        return self.norm(net, f"{prefix}norm", x)
