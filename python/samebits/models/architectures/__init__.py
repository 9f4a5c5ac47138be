"""The architectures that are built straight from a checkpoint, without PyTorch."""

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits.models.architectures.architecture import Architecture
from samebits.models.architectures.gpt2 import Gpt2
from samebits.models.architectures.llama import Llama
from samebits.models.architectures.mistral import Mistral
from samebits.models.architectures.qwen2 import Qwen2
from samebits.models.architectures.qwen3 import Qwen3
from samebits.models.checkpoint import Checkpoint
from samebits.models.config import Config
from samebits.models.decoder import DecoderLayers, sliding_window_size

# By config.json's model_type.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "gpt2": Gpt2,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
}


def context_length(config: Config) -> int | None:
    """The most tokens that a language model takes, whether it is a checkpoint or an ONNX file.

    A sliding window limits it, because an ONNX file does not say whether it applies the window.
    """
    if kind := ARCHITECTURES.get(config.text("model_type")):
        config = kind.completed(config)
    keys = ("max_position_embeddings", "n_positions")
    limits = [config.count(key) for key in keys if config.get(key)]
    return min(filter(None, [*limits, sliding_window_size(config)]), default=None)


def architecture_of(config: Config) -> Architecture | None:
    """None if the model needs PyTorch to export it."""
    kind = ARCHITECTURES.get(config.text("model_type"))
    classes = config.texts("architectures") or ["ForCausalLM"]
    if kind is None or not any(name.endswith(("ForCausalLM", "LMHeadModel")) for name in classes):
        return None
    if not config.flag("is_causal", True):
        raise config.wrong("is_causal", "true: samebits builds only causal attention")
    if config.get("per_layer_config"):
        raise config.wrong("per_layer_config", "absent: samebits builds all layers alike")
    return kind(kind.completed(config))


def build_graph(checkpoint: Checkpoint, generates: bool) -> _core.Graph:
    """The graph gives logits and has a cache if it `generates`, or else last_hidden_state."""
    architecture = architecture_of(checkpoint.config)
    if architecture is None:
        raise ModelError("config.json changed, and no longer describes a language model")
    graph = _core.Graph()
    graph.stored_bytes = checkpoint.stored_bytes
    try:
        net = DecoderLayers(graph, checkpoint.weights(), generates)
        net.add_outputs(architecture.hidden_states(net))
    except (InvalidValueError, InvalidTypeError) as error:
        raise ModelError(f"the checkpoint does not fit its config.json: {error}") from None
    checkpoint.note_unused(net.weights)
    return graph
