"""What a classifier's configuration says about its outputs: their names and their activation."""

from typing import Any

from samebits._base.errors import ModelError, check_choice, log
from samebits.models.model import Model

ACTIVATIONS = ("softmax", "sigmoid", "none")
_TORCH_ACTIVATIONS = {"Softmax": "softmax", "Sigmoid": "sigmoid", "Identity": "none"}
_PROBLEM_TYPES = {"regression": "none", "multi_label_classification": "sigmoid"}


def _stated_labels(config: dict[str, Any]) -> Any:
    """timm may list classes by their ids in a data set, with readable names in another table."""
    if "architecture" not in config:
        return config.get("id2label")
    settings = config.get("pretrained_cfg", {}) | config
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


def read_activation(model: Model, asked: str | None) -> str | None:
    """None if neither the caller nor the model chooses; the number of labels then decides."""
    if asked is not None:
        check_choice("activation", asked, ACTIVATIONS)
        return asked
    config = model.config()
    section = config.get("sentence_transformers")
    named = (
        model.config("config_sentence_transformers.json").get("activation_fn")
        or (section.get("activation_fn") if isinstance(section, dict) else None)
        or config.get("sbert_ce_default_activation_function")
    )
    if named is None:
        return _PROBLEM_TYPES.get(str(config.get("problem_type")))
    kind = str(named).rpartition(".")[2]
    if kind not in _TORCH_ACTIVATIONS or not str(named).startswith("torch."):
        raise ModelError(
            f"the model's scores go through {named}; samebits has "
            f"{', '.join(ACTIVATIONS)} (--activation or activation= chooses)"
        )
    return _TORCH_ACTIVATIONS[kind]
