"""The architectures that are built straight from a checkpoint, without PyTorch."""

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits.models.architectures.architecture import Architecture, Decoder
from samebits.models.architectures.bert import Bert
from samebits.models.architectures.distilbert import DistilBert
from samebits.models.architectures.gemma2 import Gemma2
from samebits.models.architectures.gemma3 import Gemma3
from samebits.models.architectures.gpt2 import Gpt2
from samebits.models.architectures.granite import Granite
from samebits.models.architectures.llama import Llama
from samebits.models.architectures.mistral import Mistral
from samebits.models.architectures.mixtral import Mixtral
from samebits.models.architectures.modernbert import ModernBert
from samebits.models.architectures.mpnet import MpNet
from samebits.models.architectures.olmo2 import Olmo2
from samebits.models.architectures.phi3 import Phi3
from samebits.models.architectures.qwen2 import Qwen2
from samebits.models.architectures.qwen3 import Qwen3
from samebits.models.architectures.qwen3_moe import Qwen3Moe
from samebits.models.architectures.roberta import Roberta
from samebits.models.architectures.smollm3 import SmolLm3
from samebits.models.attention import sliding_window_size
from samebits.models.checkpoint import Checkpoint
from samebits.models.config import Config
from samebits.models.task import Task
from samebits.models.weights import Weights

# By config.json's model_type.
ARCHITECTURES: dict[str, type[Architecture]] = {
    "bert": Bert,
    "camembert": Roberta,
    "distilbert": DistilBert,
    "gemma2": Gemma2,
    "gemma3": Gemma3,
    "gemma3_text": Gemma3,
    "gpt2": Gpt2,
    "granite": Granite,
    "llama": Llama,
    "ministral": Mistral,
    "mistral": Mistral,
    "mixtral": Mixtral,
    "modernbert": ModernBert,
    "mpnet": MpNet,
    "olmo2": Olmo2,
    "phi3": Phi3,
    "qwen2": Qwen2,
    "qwen3": Qwen3,
    "qwen3_moe": Qwen3Moe,
    "roberta": Roberta,
    "smollm3": SmolLm3,
    "xlm-roberta": Roberta,
}
DECODERS = [name for name, kind in ARCHITECTURES.items() if issubclass(kind, Decoder)]


def completed(config: Config) -> Config:
    """With the defaults of its family, if that is known."""
    kind = ARCHITECTURES.get(config.text("model_type"))
    return kind.completed(config) if kind else config


def context_length(config: Config) -> int | None:
    """The most tokens that a language model has positions for."""
    config = completed(config)
    keys = ("max_position_embeddings", "n_positions")
    limits = [config.count(key) for key in keys if config.get(key)]
    return min(limits, default=sliding_window_size(config))


def architecture_of(config: Config) -> Architecture:
    kind = ARCHITECTURES[config.choice("model_type", ARCHITECTURES)]
    if issubclass(kind, Decoder) and not config.flag("is_causal", True):
        raise config.wrong("is_causal", "true: samebits builds only causal attention")
    if config.get("per_layer_config"):
        raise config.wrong("per_layer_config", "absent: samebits builds all layers alike")
    return kind(kind.completed(config))


def build_graph(checkpoint: Checkpoint, task: Task) -> tuple[_core.Graph, Weights]:
    architecture, weights = architecture_of(checkpoint.config), checkpoint.weights()
    graph = _core.Graph()
    graph.stored_bytes = checkpoint.stored_bytes
    try:
        architecture.build(graph, weights, task)
    except (InvalidValueError, InvalidTypeError) as error:
        raise ModelError(f"the checkpoint does not fit its config.json: {error}") from None
    checkpoint.note_unused(weights)
    return graph, weights
