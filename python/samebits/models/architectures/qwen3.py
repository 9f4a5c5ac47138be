"""Qwen3: Llama with an RMS norm on each head of the query and of the key."""

from samebits.models.architectures.llama import Llama
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value


class Qwen3(Llama):
    def head_norm(self, net: DecoderLayers, name: str, x: Value) -> Value:
        return net.rms_norm(name, x, self.epsilon)
