"""The architectures that are built straight from a checkpoint, without PyTorch."""

import re
from collections.abc import Callable
from typing import Protocol

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits.models.architectures.gpt2 import Gpt2
from samebits.models.architectures.llama import Llama
from samebits.models.architectures.qwen3 import Qwen3
from samebits.models.checkpoint import Checkpoint
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers
from samebits.models.layers import Value


class Architecture(Protocol):
    """Is made from config.json alone, so a wrong setting is refused before any download."""

    def logits(self, net: DecoderLayers) -> Value: ...


# By config.json's model_type.
ARCHITECTURES: dict[str, Callable[[Config], Architecture]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "mistral": Llama,
    "qwen2": Llama,
    "qwen3": Qwen3,
}


def architecture_of(config: Config) -> Architecture | None:
    """None if the model needs PyTorch to export it."""
    kind = ARCHITECTURES.get(config.text("model_type"))
    classes = " ".join(config.texts("architectures")) or "ForCausalLM"
    if kind is None or not re.search(r"(ForCausalLM|LMHeadModel)\b", classes):
        return None
    if config.get("quantization_config"):
        raise ModelError(
            "config.json says that the weights are quantized already; use the float ones"
        )
    return kind(config)


def build_graph(checkpoint: Checkpoint) -> _core.Graph:
    architecture = architecture_of(checkpoint.config)
    if architecture is None:
        raise ModelError("config.json changed, and no longer describes a language model")
    graph = _core.Graph()
    graph.stored_bytes = checkpoint.stored_bytes
    try:
        net = DecoderLayers(graph, checkpoint.weights())
        net.add_outputs(architecture.logits(net))
    except (InvalidValueError, InvalidTypeError) as error:
        raise ModelError(f"the checkpoint does not fit its config.json: {error}") from None
    return graph
