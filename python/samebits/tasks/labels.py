"""What a classifier's configuration says about its outputs: their names and their activation."""

from typing import Any

from samebits._base.errors import ModelError, check_choice, log
from samebits.models.config import Config
from samebits.models.model import Model
from samebits.tasks.modules import pipeline_config

ACTIVATIONS = ("softmax", "sigmoid", "none")
_TORCH_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "Identity": "none"}
_PROBLEM_TYPES = {"regression": "none", "multi_label_classification": "sigmoid"}


def _stated_labels(config: Config) -> Any:
    """timm may list classes by their ids in a data set, with readable names in another table."""
    if "architecture" not in config:
        return config.typed("id2label", (dict, list), "an object")
    settings = config.section("pretrained_cfg") | config
    names = settings.get("label_names") or settings.get("labels") or settings.get("id2label")
    described = settings.get("label_descriptions")
    if isinstance(names, list) and isinstance(described, dict):
        return [described.get(str(name), name) for name in names]
    return names


def read_labels(model: Model, count: int) -> list[str]:
    stated = _stated_labels(model.config())
    if not stated:
        if count > 1:
            log.warning("the model names no labels, so they are numbered")
        return [f"LABEL_{index}" for index in range(count)]
    numbered = enumerate(stated) if isinstance(stated, list) else ()
    names = stated if isinstance(stated, dict) else {str(index): name for index, name in numbered}
    names = {index: name for index, name in names.items() if name is not None}
    if set(names) != set(map(str, range(count))):
        raise ModelError(
            f"the model gives {count} scores, so '{model.folder / 'config.json'}' must name the "
            f"labels 0 to {count - 1}; it names {len(names)} labels"
        )
    return [str(names[str(index)]) for index in range(count)]


def _cross_encoder_activation(model: Model) -> str:
    """Each generation of sentence-transformers has saved it in another place."""
    config = model.config()
    return (
        pipeline_config(model).text("activation_fn")
        or config.section("sentence_transformers").text("activation_fn")
        or config.text("sbert_ce_default_activation_function")
    )


def scores_pairs(model: Model, has_one_score: bool) -> bool:
    """Whether the model is made for pairs: a cross-encoder, or a scorer that is no regressor."""
    is_reranker = has_one_score and not model.config().text("problem_type")
    return is_reranker or bool(_cross_encoder_activation(model))


def read_activation(model: Model, asked: str | None) -> str | None:
    """None if neither the caller nor the model chooses; the number of labels then decides."""
    if asked is not None:
        check_choice("activation", asked, ACTIVATIONS)
        return asked
    named = _cross_encoder_activation(model)
    if not named:
        return _PROBLEM_TYPES.get(model.config().text("problem_type"))
    kind = named.rpartition(".")[2]
    if kind not in _TORCH_ACTIVATIONS or not named.startswith("torch."):
        raise ModelError(
            f"the model's scores go through {named}; samebits has "
            f"{', '.join(ACTIVATIONS)} (--activation or activation= chooses)"
        )
    return _TORCH_ACTIVATIONS[kind]
