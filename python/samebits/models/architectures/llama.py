"""Llama: rotary positions, RMS norms, grouped-query attention and a gated MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.architecture import Architecture
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers, Heads, SlidingWindow
from samebits.models.layers import Value, read_activation
from samebits.models.rotary import Rotary

ATTENTION_PROJECTIONS = ("q_proj", "k_proj", "v_proj", "o_proj")
_MLP_PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


class Llama(Architecture):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 4096,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 2048,
    }

    def __init__(self, config: Config) -> None:
        heads = config.count("num_attention_heads")
        self.layers = config.count("num_hidden_layers")
        self.heads = Heads(
            heads,
            config.count("num_key_value_heads", heads),
            config.count("head_dim", config.count("hidden_size") // heads),
        )
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation = read_activation(config, "hidden_act", "silu")
        self.is_tied = config.flag("tie_word_embeddings")
        self.rotary = Rotary(config, self.heads.size)
        self.window = SlidingWindow()
        self.biased = {
            *(ATTENTION_PROJECTIONS if config.flag("attention_bias") else ()),
            *(_MLP_PROJECTIONS if config.flag("mlp_bias") else ()),
        }

    def linear(self, net: DecoderLayers, module: str, x: Value) -> Value:
        return net.linear(module, x, has_bias=module.rpartition(".")[2] in self.biased)

    def head_norm(self, net: DecoderLayers, name: str, x: Value) -> Value:
        return x

    def attention(
        self, net: DecoderLayers, layer: int, x: Value, angles: tuple[Value, Value]
    ) -> Value:
        name, heads = f"model.layers.{layer}.self_attn", self.heads
        query = net.split_heads(self.linear(net, f"{name}.q_proj", x), heads.queries, heads.size)
        key = net.split_heads(self.linear(net, f"{name}.k_proj", x), heads.keys, heads.size)
        value = net.split_heads(self.linear(net, f"{name}.v_proj", x), heads.keys, heads.size)
        query = net.op("Rotary", self.head_norm(net, f"{name}.q_norm", query), *angles)
        key = net.op("Rotary", self.head_norm(net, f"{name}.k_norm", key), *angles)
        window = self.window.size if layer in self.window.layers else None
        attended = net.attention(layer, query, key, value, heads, heads.scale, window)
        return self.linear(net, f"{name}.o_proj", attended)

    def mlp(self, net: DecoderLayers, name: str, x: Value) -> Value:
        gate = self.activation(net, self.linear(net, f"{name}.gate_proj", x))
        inner = net.op("Mul", gate, self.linear(net, f"{name}.up_proj", x))
        return self.linear(net, f"{name}.down_proj", inner)

    def hidden_states(self, net: DecoderLayers) -> Value:
        x = net.token_embedding("model.embed_tokens", self.is_tied)
        angles = self.rotary.angles(net)
        for layer in range(self.layers):
            name = f"model.layers.{layer}"
            normal = net.rms_norm(f"{name}.input_layernorm", x, self.epsilon)
            x = net.op("Add", x, self.attention(net, layer, normal, angles))
            normal = net.rms_norm(f"{name}.post_attention_layernorm", x, self.epsilon)
            x = net.op("Add", x, self.mlp(net, f"{name}.mlp", normal))
        return net.rms_norm("model.norm", x, self.epsilon)
