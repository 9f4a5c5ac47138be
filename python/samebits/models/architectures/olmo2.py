"""OLMo 2: the norms follow the steps, and the query and the key have one across all heads."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.llama import ATTENTION_PROJECTIONS, Llama
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value
from samebits.models.rotary import Angles


class Olmo2(Llama):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Llama.DEFAULTS,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 1,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.biased &= set(ATTENTION_PROJECTIONS)

    def projections(self, net: DecoderLayers, name: str, x: Value) -> list[Value]:
        query, key, value = super().projections(net, name, x)
        return [
            self.norm(net, f"{name}.q_norm", query),
            self.norm(net, f"{name}.k_norm", key),
            value,
        ]

    def block(
        self, net: DecoderLayers, name: str, layer: int, x: Value, angles: Angles | None
    ) -> Value:
        attended = self.attention(net, f"{name}.self_attn", layer, x, angles)
        x = net.op("Add", x, self.norm(net, f"{name}.post_attention_layernorm", attended))
        changed = self.mlp(net, f"{name}.mlp", x)
        return net.op("Add", x, self.norm(net, f"{name}.post_feedforward_layernorm", changed))
