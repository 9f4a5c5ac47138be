"""Llama: rotary positions, RMS norms, grouped-query attention and a gated MLP.

Mistral has the same layers. So has Qwen2, whose checkpoints add biases to some of them.
"""

from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers, Heads
from samebits.models.layers import Value, activation_named
from samebits.models.rotary import rotary_angles, rotary_frequencies


class Llama:
    def __init__(self, config: Config) -> None:
        heads = config.count("num_attention_heads")
        self.layers = config.count("num_hidden_layers")
        self.heads = Heads(
            heads,
            config.count("num_key_value_heads", heads),
            config.count("head_dim", config.count("hidden_size") // heads),
        )
        self.epsilon = config.number("rms_norm_eps", 1e-6)
        self.activation = activation_named(config.get("hidden_act", "silu"))
        self.is_tied = bool(config.get("tie_word_embeddings"))
        self.frequencies = rotary_frequencies(config, self.heads.size)

    def head_norm(self, net: DecoderLayers, name: str, x: Value) -> Value:
        """Llama has none, but some checkpoints that were converted to its layout do."""
        return net.rms_norm(name, x, self.epsilon) if f"{name}.weight" in net.weights else x

    def attention(
        self, net: DecoderLayers, layer: int, x: Value, angles: tuple[Value, Value]
    ) -> Value:
        name, heads = f"model.layers.{layer}.self_attn", self.heads
        query = net.split_heads(net.linear(f"{name}.q_proj", x), heads.queries, heads.size)
        key = net.split_heads(net.linear(f"{name}.k_proj", x), heads.keys, heads.size)
        value = net.split_heads(net.linear(f"{name}.v_proj", x), heads.keys, heads.size)
        query = net.op("Rotary", self.head_norm(net, f"{name}.q_norm", query), *angles)
        key = net.op("Rotary", self.head_norm(net, f"{name}.k_norm", key), *angles)
        attended = net.attention(layer, query, key, value, heads, heads.scale)
        return net.linear(f"{name}.o_proj", attended)

    def mlp(self, net: DecoderLayers, name: str, x: Value) -> Value:
        gate = self.activation(net, net.linear(f"{name}.gate_proj", x))
        inner = net.op("Mul", gate, net.linear(f"{name}.up_proj", x))
        return net.linear(f"{name}.down_proj", inner)

    def logits(self, net: DecoderLayers) -> Value:
        x, table = net.embedding("model.embed_tokens", net.ids)
        angles = rotary_angles(net, self.frequencies)
        for layer in range(self.layers):
            name = f"model.layers.{layer}"
            normal = net.rms_norm(f"{name}.input_layernorm", x, self.epsilon)
            x = net.op("Add", x, self.attention(net, layer, normal, angles))
            normal = net.rms_norm(f"{name}.post_attention_layernorm", x, self.epsilon)
            x = net.op("Add", x, self.mlp(net, f"{name}.mlp", normal))
        x = net.rms_norm("model.norm", x, self.epsilon)
        return net.lm_head(x, table if self.is_tied else None)
