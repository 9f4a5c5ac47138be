"""Mixtral: Mistral with a mixture of experts in place of each MLP."""

from collections.abc import Mapping
from typing import Any, ClassVar

from samebits.models.architectures.mistral import Mistral
from samebits.models.config import Config
from samebits.models.experts import Experts


class Mixtral(Mistral):
    DEFAULTS: ClassVar[Mapping[str, Any]] = {
        **Mistral.DEFAULTS,
        "sliding_window": None,
        "rms_norm_eps": 1e-5,
        "rope_theta": 1e6,
    }

    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.experts = [Experts.read(config, 8, 2, normalizes=True)] * self.layers
