"""What follows the encoder in a sentence-transformers model, as its modules.json lists it."""

from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import ModelError, check_choice
from samebits.models.model import Model
from samebits.ops.eager import run_operator
from samebits.ops.linear import Linear

POOLINGS = ("mean", "cls", "max", "last")
# The older form of the configuration, in the order in which the results are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_ON_THE_VECTOR = dict.fromkeys(("module_input_name", "module_output_name"), "sentence_embedding")
# The only values of these settings that samebits supports; others would change the vector.
_USUAL_SETTINGS: dict[str, dict[str, Any]] = {
    "Transformer": {
        "transformer_task": "feature-extraction",
        "module_output_name": "token_embeddings",
        "processing_kwargs": None,
    },
    "Dense": {**_ON_THE_VECTOR, "use_residual": False},
    "Normalize": _ON_THE_VECTOR,
}

Step = Callable[[Array], Array]


@dataclass
class Head:
    poolings: list[str] = field(default_factory=list)
    includes_prompt: bool = True
    steps: list[Step] = field(default_factory=list)

    def pool(self, hidden: Array, mask: Array, session: _core.Session) -> Array:
        pooled = [_core.pool_tokens(hidden, mask, mode, session) for mode in self.poolings]
        vectors = np.concatenate(pooled, axis=1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors


def _module_config(model: Model, folder: str) -> dict[str, Any]:
    if Path(folder).is_absolute() or ".." in Path(folder).parts:
        raise ModelError(f"it names '{folder}', which is outside the model's folder")
    if not (model.folder / folder / "config.json").is_file():
        raise ModelError(f"'{model.folder / folder}' has no config.json")
    config: dict[str, Any] = model.config(f"{folder}/config.json".lstrip("/"))
    return config


def _poolings_of(config: dict[str, Any]) -> list[str]:
    named = config.get("pooling_mode") or [_FLAGS[flag] for flag in _FLAGS if config.get(flag)]
    listed = named if isinstance(named, list) else [named]
    modes = ["last" if mode == "lasttoken" else mode for mode in listed]
    if not modes or any(mode not in POOLINGS for mode in modes):
        raise ModelError(
            f"the model pools by {named or 'nothing'}; samebits pools by {', '.join(POOLINGS)}"
        )
    return modes


def _tanh(vectors: Array) -> Any:
    return run_operator("Tanh", [vectors], {}, None)


def _dense_steps(model: Model, folder: str) -> list[Step]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    function = _module_config(model, folder).get("activation_function", "Tanh")
    activation = str(function).rpartition(".")[2]
    if activation not in ("Identity", "Tanh"):
        raise ModelError(
            f"the module '{folder}' applies {activation}; samebits has Identity and Tanh"
        )
    path = model.folder / folder / "model.safetensors"
    try:
        weights = load_file(path)
        layer = Linear(weights["linear.weight"], weights.get("linear.bias"))
    except (OSError, KeyError, TypeError, SafetensorError) as error:
        raise ModelError(f"cannot read a Dense module's weights from '{path}': {error}") from None
    return [layer, _tanh] if activation == "Tanh" else [layer]


def _check_settings(config: dict[str, Any], kind: str) -> None:
    for key, usual in _USUAL_SETTINGS[kind].items():
        if config.get(key) and config[key] != usual:
            raise ModelError(f"samebits has no {kind} module whose {key} is {config[key]!r}")


def _add_module(head: Head, model: Model, module: Any, pooling: str | None) -> None:
    if not isinstance(module, dict):
        raise ModelError(f"it lists {module!r} in place of a module")
    name, folder = str(module.get("type")), str(module.get("path", ""))
    kind = name.rpartition(".")[2] if name.startswith("sentence_transformers.") else None
    if kind == "Transformer":
        _check_settings(model.config("sentence_bert_config.json"), kind)
    elif kind == "Pooling":
        if head.steps or head.poolings:
            raise ModelError("Pooling must follow the Transformer, and come once")
        config = _module_config(model, folder)
        head.poolings = [pooling] if pooling else _poolings_of(config)
        head.includes_prompt = bool(config.get("include_prompt", True))
    elif kind == "Dense":
        _check_settings(_module_config(model, folder), kind)
        head.steps += _dense_steps(model, folder)
    elif kind == "Normalize":
        if folder and (model.folder / folder / "config.json").is_file():
            _check_settings(_module_config(model, folder), kind)
        head.steps.append(_core.normalize_rows)
    elif kind != "Dropout":
        raise ModelError(f"samebits has no module {name}")


def check_no_head(model: Model) -> None:
    """A Classifier takes its scores from the graph, so modules.json may add no module."""
    modules = model.config("modules.json", list)
    kinds = [str(module.get("type") if isinstance(module, dict) else module) for module in modules]
    if extra := [kind for kind in kinds if not kind.endswith(".Transformer")]:
        raise ModelError(
            f"modules.json needs modules that a Classifier does not have: {', '.join(extra)}"
        )


def read_head(model: Model, pooling: str | None) -> Head | None:
    """None if neither the model nor the caller says how to pool."""
    if pooling is not None:
        check_choice("pooling", pooling, POOLINGS)
    modules = model.config("modules.json", list)
    if not modules:
        return None if pooling is None else Head([pooling], steps=[_core.normalize_rows])
    head = Head()
    problems = []
    for module in modules:
        try:
            _add_module(head, model, module, pooling)
        except ModelError as error:
            problems.append(str(error))
    if not problems and not head.poolings:
        problems.append("it has no Pooling module, so the model gives no vector for a text")
    if problems:
        raise ModelError(f"cannot follow modules.json: {'; '.join(problems)}")
    kept = model.config("config_sentence_transformers.json").get("truncate_dim")
    if isinstance(kept, int) and kept > 0:
        head.steps.append(lambda vectors: vectors[:, :kept])
    return head
