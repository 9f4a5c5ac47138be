"""Gemma 3's text model: norms on the heads, and other rotary settings in the layers that slide."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.gemma2 import Gemma2
from samebits.models.attention import FULL, SLIDING
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value
from samebits.models.rotary import Rotary, parameters_by_layer_type

_BASES = {FULL: ("rope_theta", 1e6), SLIDING: ("rope_local_base_freq", 1e4)}


class Gemma3(Gemma2):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Gemma2.DEFAULTS,
        "max_position_embeddings": 131072,
        "final_logit_softcapping": None,
    }

    @classmethod
    def completed(cls, config: Config) -> Config:
        """The larger models take images too, and have these settings in a section."""
        own = config.section("text_config") if config.get("model_type") == "gemma3" else config
        return super().completed(own).changed(attn_logit_softcapping=None)

    def read_windows(self, config: Config, period: int = 6) -> list[int | None]:
        return super().read_windows(config, config.count("sliding_window_pattern", period))

    def read_rotaries(self, config: Config) -> list[Rotary | None]:
        full, sliding = (
            Rotary(config, parameters, self.heads.size)
            for parameters in parameters_by_layer_type(config, _BASES, scaled=(FULL,))
        )
        return [sliding if window else full for window in self.read_windows(config)]

    def head_norm(self, net: DecoderLayers, name: str, x: Value) -> Value:
        return self.norm(net, name, x)
