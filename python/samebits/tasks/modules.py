"""What Embedder and Classifier share in reading a sentence-transformers model."""

import os
from typing import Any

from samebits._base.arrays import PathArgument
from samebits._base.errors import ModelError
from samebits.models.config import Config, read_config
from samebits.models.model import Model
from samebits.models.modules import list_modules, sentence_config
from samebits.models.resolve import open_model

# The Transformer module's task, the output that it takes from the graph, and its name for that.
EMBEDDING = ("feature-extraction", "last_hidden_state", "token_embeddings")
SCORING = ("sequence-classification", "logits", "scores")
ANSWERING = ("text-generation", "logits", "causal_logits")

# The tokenizer reads these keys of the Transformer module's configuration.
_TOKENIZER_KEYS = ("max_seq_length", "do_lower_case", "tokenizer_args", "processor_kwargs")
# These say how to compute, or apply only to methods that samebits lacks, such as encode_query.
_IDLE_KEYS = ("backend", "unpad_inputs", "query_length", "document_length", "query_expansion")
_LOADING_SECTIONS = ("model_args", "model_kwargs", "config_args", "config_kwargs")
_IDLE_LOADING_KEYS = (
    *("trust_remote_code", "token", "revision", "cache_dir", "local_files_only", "subfolder"),
    *("dtype", "torch_dtype", "attn_implementation", "add_pooling_layer", "use_cache"),
)
# The arguments of a call to the tokenizer that leave a text's real tokens as they are.
_USUAL_PROCESSING: dict[str, tuple[Any, ...]] = {
    "padding": (True, "longest", "max_length"),
    "truncation": (True, "longest_first"),
    "add_special_tokens": (True,),
    "return_tensors": ("pt",),
}


def open_published(model: PathArgument | Model, revision: str | None, publisher: str) -> Model:
    """As in sentence-transformers, a Hugging Face name may leave out the usual publisher."""
    try:
        return open_model(model, revision)
    except ModelError as error:
        if not isinstance(model, str) or "/" in model or os.path.lexists(model):
            raise
        try:
            return open_model(f"{publisher}/{model}", revision)
        except ModelError:
            raise error from None


def pipeline_config(model: Model) -> Config:
    return read_config(model.root, "config_sentence_transformers.json")


def check_usual(config: Config, key: str, *usual: Any) -> None:
    if config.get(key) is not None and config[key] not in usual:
        allowed = " or ".join([*map(repr, usual), "absent"])
        raise config.wrong(key, f"{allowed}, since samebits implements no other")


def check_transformer(model: Model, role: tuple[str, str, str]) -> None:
    """Refuses any setting under which the module does more than run the graph on a text."""
    config = sentence_config(model.config)
    task, graph_output, module_output = role
    usual = {"transformer_task": task, "module_output_name": module_output}
    for key in config:
        if key in usual:
            check_usual(config, key, usual[key])
        elif key == "modality_config":
            _check_modalities(config.section(key), graph_output)
        elif key == "processing_kwargs":
            for name in ("common", "text"):
                arguments = config.section(key).section(name)
                for argument in arguments:
                    check_usual(arguments, argument, *_USUAL_PROCESSING.get(argument, ()))
        elif key in _LOADING_SECTIONS:
            for argument in config.section(key):
                if argument not in _IDLE_LOADING_KEYS:
                    check_usual(config.section(key), argument)
        elif key not in (*_TOKENIZER_KEYS, *_IDLE_KEYS):
            check_usual(config, key)


def _check_modalities(modalities: Config, graph_output: str) -> None:
    kind = "message" if "message" in modalities else "text"
    if modalities and kind not in modalities:
        raise modalities.wrong("text", "present, since samebits gives this model texts")
    check_usual(modalities.section(kind), "method", "forward")
    check_usual(modalities.section(kind), "method_output_name", graph_output, [graph_output])


def check_scores_come_from_graph(model: Model) -> None:
    modules, role = list_modules(model.root), SCORING
    if [module.kind for module in modules[1:]] == ["LogitScore"]:  # which the graph includes
        modules, role = modules[:1], ANSWERING
    extra = [module.type for at, module in enumerate(modules) if at or module.kind != "Transformer"]
    if extra:
        raise ModelError(
            f"modules.json needs modules that a Classifier does not have: {', '.join(extra)}"
        )
    if modules:
        check_transformer(model, role)
