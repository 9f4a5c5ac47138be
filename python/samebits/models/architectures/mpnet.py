"""MPNet: RoBERTa without token types, whose scores get a bias for the tokens' distance."""

import numpy as np

from samebits.models.architectures.bert import Modules
from samebits.models.architectures.roberta import Roberta
from samebits.models.config import Config
from samebits.models.encoder import EncoderLayers
from samebits.models.layers import Value

_FARTHEST = 128


def _bucket(distance: int) -> int:
    """Each direction has 16: one for each distance under 8, and then two for each doubling."""
    size = abs(distance)
    own = size if size < 8 else min((size * size).bit_length() + 1, 15)
    return own + 16 * (distance > 0)


class MpNet(Roberta):
    PREFIX = "mpnet."
    MODULES = Modules(
        query="attention.attn.q",
        key="attention.attn.k",
        value="attention.attn.v",
        attended="attention.attn.o",
        attended_norm="attention.LayerNorm",
    )

    @classmethod
    def completed(cls, config: Config) -> Config:
        """The model's code has its own padding id."""
        return super().completed(config).changed(pad_token_id=1)

    def with_types(self, net: EncoderLayers, name: str, x: Value) -> Value:
        return x

    def score_mask(self, net: EncoderLayers, prefix: str) -> Value:
        op, buckets = net.op, [_bucket(distance) for distance in range(-_FARTHEST, _FARTHEST + 1)]
        near = op("Max", op("Min", net.distances(), np.array(_FARTHEST)), np.array(-_FARTHEST))
        ids = op("Gather", buckets, op("Add", near, np.array(_FARTHEST)))
        biases = net.embedding(f"{prefix}encoder.relative_attention_bias", ids)
        return op("Add", op("Transpose", biases, perm=[2, 0, 1]), net.score_mask())
