"""ModernBERT: rotary positions, a gated MLP, and a window in two layers of every three."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.architecture import Encoder
from samebits.models.attention import FULL, SLIDING, Heads, count_layers, read_windows
from samebits.models.config import Config
from samebits.models.encoder import EncoderLayers
from samebits.models.layers import ONNX_FLOAT32, Value, read_activation
from samebits.models.rotary import Angles, Rotary, parameters_by_layer_type, rotated
from samebits.models.task import Head

_BASES = {FULL: ("global_rope_theta", 160000.0), SLIDING: ("local_rope_theta", 10000.0)}


class ModernBert(Encoder):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 768,
        "num_hidden_layers": 22,
        "num_attention_heads": 12,
    }
    PREFIX = "model."

    def __init__(self, config: Config) -> None:
        heads, layers = config.count("num_attention_heads"), count_layers(config)
        self.heads = Heads(heads, heads, config.count("hidden_size") // heads)
        self.epsilon = config.number("norm_eps", 1e-5)
        self.activation = read_activation(config, "hidden_activation", "gelu")
        self.head_activation = read_activation(config, "classifier_activation", "gelu")
        self.pooling = config.choice("classifier_pooling", ("cls", "mean"), "cls")
        self.biased = {
            part
            for part in ("norm", "attention", "mlp", "classifier")
            if config.flag(f"{part}_bias")
        }
        period = config.count("global_attn_every_n_layers", 3)
        self.window = config.count("local_attention", 128)
        self.windows = read_windows(config, layers, self.window, lambda layer: layer % period)
        self.rotaries = [
            Rotary(config, parameters, self.heads.size)
            for parameters in parameters_by_layer_type(config, _BASES, scaled=(FULL, SLIDING))
        ]

    def keeps_exports_bytes(self, head: Head) -> bool:
        return all(rotary.kind == "default" for rotary in self.rotaries)

    def norm(self, net: EncoderLayers, module: str, x: Value) -> Value:
        return net.layer_norm(module, x, self.epsilon, "norm" in self.biased)

    def attention(
        self, net: EncoderLayers, name: str, x: Value, angles: Angles, mask: Value
    ) -> Value:
        has_bias = "attention" in self.biased
        query, key, value = (
            net.split_heads(y, self.heads.keys, self.heads.size)
            for y in net.split_evenly(net.linear(f"{name}.Wqkv", x, has_bias=has_bias), 3)
        )
        query, key = rotated(net, query, angles), rotated(net, key, angles)
        attended = net.attention(name, query, key, value, self.heads, mask)
        return net.linear(f"{name}.Wo", attended, has_bias=has_bias)

    def mlp(self, net: EncoderLayers, name: str, x: Value) -> Value:
        has_bias = "mlp" in self.biased
        gate, up = net.split_evenly(net.linear(f"{name}.Wi", x, has_bias=has_bias), 2)
        inner = net.op("Mul", self.activation(net, gate), up)
        return net.linear(f"{name}.Wo", inner, has_bias=has_bias)

    def hidden_states(self, net: EncoderLayers, prefix: str) -> Value:
        x = net.embedding(f"{prefix}embeddings.tok_embeddings", net.ids)
        x = self.norm(net, f"{prefix}embeddings.norm", x)
        positions = net.real_positions(net.mask)
        angles = [rotary.angles(net, positions, is_traced=True) for rotary in self.rotaries]
        masks = [net.score_mask(), net.score_mask(self.window // 2)]
        for layer, window in enumerate(self.windows):
            name, slides = f"{prefix}layers.{layer}", window is not None
            normal = self.norm(net, f"{name}.attn_norm", x) if layer else x
            attended = self.attention(net, f"{name}.attn", normal, angles[slides], masks[slides])
            x = net.op("Add", x, attended)
            normal = self.norm(net, f"{name}.mlp_norm", x)
            x = net.op("Add", x, self.mlp(net, f"{name}.mlp", normal))
        return self.norm(net, f"{prefix}final_norm", x)

    def classify_tokens(self, net: EncoderLayers, hidden: Value) -> Value:
        x = net.linear("head.dense", hidden, has_bias="classifier" in self.biased)
        return net.linear("classifier", self.norm(net, "head.norm", self.head_activation(net, x)))

    def score_answers(self, net: EncoderLayers, hidden: Value) -> Value:
        return self.classify_tokens(net, hidden)

    def classify_text(self, net: EncoderLayers, hidden: Value) -> Value:
        if self.pooling == "cls":
            return self.classify_tokens(net, net.first_token(hidden))
        count = net.op("Cast", net.op("ReduceSum", net.mask, [1]), to=ONNX_FLOAT32)
        return self.classify_tokens(net, net.op("Div", net.weighted_sum(hidden, net.mask), count))
