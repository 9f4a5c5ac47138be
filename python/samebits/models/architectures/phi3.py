"""Phi-3: Mistral with joined projections and LongRoPE, which may turn only part of a head."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.mistral import Mistral
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value
from samebits.models.rotary import Rotary, rotary_parameters


class Phi3(Mistral):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        "hidden_size": 3072,
        "num_hidden_layers": 32,
        "num_attention_heads": 32,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
        "rms_norm_eps": 1e-5,
        "pad_token_id": 32000,
    }

    def read_rotaries(self, config: Config) -> list[Rotary | None]:
        parameters = rotary_parameters(config)
        # LongRoPE's earlier names.
        if parameters.get("rope_type", parameters.get("type")) in ("su", "yarn"):
            parameters = parameters.changed(rope_type="longrope")
        return [Rotary(config, parameters, self.heads.size, may_be_partial=True)] * self.layers

    def projections(self, net: DecoderLayers, name: str, x: Value) -> list[Value]:
        queries, keys = self.heads.queries * self.heads.size, self.heads.keys * self.heads.size
        return net.split(self.linear(net, f"{name}.qkv_proj", x), queries, keys, keys)

    def mlp(self, net: DecoderLayers, name: str, x: Value) -> Value:
        gate, up = net.split_evenly(self.linear(net, f"{name}.gate_up_proj", x), 2)
        return self.linear(net, f"{name}.down_proj", net.op("Mul", self.activation(net, gate), up))
