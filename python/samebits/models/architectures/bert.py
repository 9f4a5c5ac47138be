"""BERT: learned positions and token types, and a layer norm after each step.

The other families of this kind change its modules' names, its embeddings or its heads.
"""

from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from samebits.models.architectures.architecture import Encoder
from samebits.models.attention import Heads, count_layers
from samebits.models.config import Config
from samebits.models.encoder import EncoderLayers
from samebits.models.layers import Value, read_activation


class Modules(NamedTuple):
    """The name of the list of layers, and then the names within one."""

    layers: str = "encoder.layer"
    query: str = "attention.self.query"
    key: str = "attention.self.key"
    value: str = "attention.self.value"
    attended: str = "attention.output.dense"
    attended_norm: str = "attention.output.LayerNorm"
    up: str = "intermediate.dense"
    down: str = "output.dense"
    last_norm: str = "output.LayerNorm"


class Bert(Encoder):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 768,
        "num_hidden_layers": 12,
        "num_attention_heads": 12,
    }
    PREFIX = "bert."
    MODULES = Modules()

    def __init__(self, config: Config) -> None:
        if config.flag("is_decoder"):
            raise config.wrong("is_decoder", "false: this family is built as an encoder")
        config.choice("position_embedding_type", ("absolute",), "absolute")
        heads = config.count("num_attention_heads")
        self.layers = count_layers(config)
        self.heads = Heads(heads, heads, config.count("hidden_size") // heads)
        self.epsilon = config.number("layer_norm_eps", 1e-12)
        self.activation = read_activation(config, "hidden_act", "gelu")

    def positions(self, net: EncoderLayers) -> Value:
        return net.op("Unsqueeze", net.places, [0])

    def with_types(self, net: EncoderLayers, name: str, x: Value) -> Value:
        return net.op("Add", x, net.embedding(f"{name}.token_type_embeddings", net.type_ids))

    def score_mask(self, net: EncoderLayers, prefix: str) -> Value:
        return net.score_mask()

    def block(self, net: EncoderLayers, name: str, x: Value, mask: Value) -> Value:
        own = Modules(*(f"{name}.{module}" for module in self.MODULES))
        query, key, value = (
            net.split_heads(net.linear(module, x), self.heads.keys, self.heads.size)
            for module in (own.query, own.key, own.value)
        )
        attended = net.attention(f"{name}.attention", query, key, value, self.heads, mask)
        x = net.op("Add", net.linear(own.attended, attended), x)
        x = net.layer_norm(own.attended_norm, x, self.epsilon)
        changed = net.linear(own.down, self.activation(net, net.linear(own.up, x)))
        return net.layer_norm(own.last_norm, net.op("Add", changed, x), self.epsilon)

    def hidden_states(self, net: EncoderLayers, prefix: str) -> Value:
        name = f"{prefix}embeddings"
        x = self.with_types(net, name, net.embedding(f"{name}.word_embeddings", net.ids))
        x = net.op("Add", x, net.embedding(f"{name}.position_embeddings", self.positions(net)))
        x = net.layer_norm(f"{name}.LayerNorm", x, self.epsilon)
        mask = self.score_mask(net, prefix)
        for layer in range(self.layers):
            x = self.block(net, f"{prefix}{self.MODULES.layers}.{layer}", x, mask)
        return x

    def classify_text(self, net: EncoderLayers, hidden: Value) -> Value:
        pooled = net.linear(f"{self.PREFIX}pooler.dense", net.first_token(hidden))
        return net.linear("classifier", net.op("Tanh", pooled))
