"""Granite: Llama with factors for its embeddings, scores, residuals and logits."""

import numpy as np

from samebits.models.architectures.llama import Llama
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value


class Granite(Llama):
    def __init__(self, config: Config) -> None:
        super().__init__(config)
        self.embedding_factor = config.number("embedding_multiplier", 1)
        self.residual_factor = config.number("residual_multiplier", 1)
        self.score_factor = config.number("attention_multiplier", 1)
        self.logit_divisor = config.number("logits_scaling", 1)

    def finish_logits(self, net: DecoderLayers, logits: Value) -> Value:
        return net.op("Div", logits, np.array(self.logit_divisor, np.float32))
