"""DistilBERT: BERT without token types, under other names."""

from samebits.models.architectures.bert import Bert, Modules
from samebits.models.config import Config
from samebits.models.encoder import EncoderLayers
from samebits.models.layers import Value

# transformers takes BERT's names too, and prefers them.
_OWN_KEYS = {
    "hidden_size": ("dim", 768),
    "num_attention_heads": ("n_heads", 12),
    "num_hidden_layers": ("n_layers", 6),
}


class DistilBert(Bert):
    PREFIX = "distilbert."
    MODULES = Modules(
        *("transformer.layer", "attention.q_lin", "attention.k_lin", "attention.v_lin"),
        *("attention.out_lin", "sa_layer_norm", "ffn.lin1", "ffn.lin2", "output_layer_norm"),
    )

    @classmethod
    def completed(cls, config: Config) -> Config:
        sizes = {key: config.count(*own) for key, own in _OWN_KEYS.items()}
        activation = config.text("activation", "gelu")
        return config.with_defaults(sizes).changed(hidden_act=activation, layer_norm_eps=1e-12)

    def with_types(self, net: EncoderLayers, name: str, x: Value) -> Value:
        return x

    def classify_text(self, net: EncoderLayers, hidden: Value) -> Value:
        pooled = net.linear("pre_classifier", net.first_token(hidden))
        return net.linear("classifier", net.op("Relu", pooled))
