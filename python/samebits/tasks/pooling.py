"""What follows the encoder in a sentence-transformers model, as its modules.json lists it."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import ModelError, check_choice
from samebits.models.config import Config, read_config
from samebits.models.model import Model
from samebits.models.modules import Module, list_modules
from samebits.ops.eager import run_operator
from samebits.ops.linear import Linear
from samebits.tasks.modules import EMBEDDING, check_transformer, check_usual, pipeline_config

POOLINGS = ("mean", "cls", "max", "last")
# The names of a graph's output that has a vector for each text, or for each token.
POOLED_OUTPUT = "sentence_embedding"
TOKEN_OUTPUTS = ("last_hidden_state", "token_embeddings")
# The older form of the configuration, in the order in which the results are joined.
_FLAGS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
# A Dense module's activation, by PyTorch's name, as an ONNX operator.
_ACTIVATIONS = {
    "Identity": "",
    "Tanh": "Tanh",
    "ReLU": "Relu",
    "Sigmoid": "Sigmoid",
    "GELU": "Gelu",
}

Step = Callable[[Array], Array]


@dataclass
class Head:
    poolings: list[str] = field(default_factory=list)
    includes_prompt: bool = True
    steps: list[Step] = field(default_factory=list)

    def pool(self, hidden: Array, mask: Array, session: _core.Session | None) -> Array:
        pooled = [_core.pool_tokens(hidden, mask, mode, session) for mode in self.poolings]
        vectors = np.concatenate(pooled, axis=1)
        for step in self.steps:
            vectors = step(vectors)
        return vectors


def _module_config(model: Model, module: Module) -> Config:
    folder = model.root / module.folder
    if not (folder / "config.json").is_file():
        raise ModelError(f"'{folder}' has no config.json")
    return read_config(model.root, f"{module.folder}/config.json".lstrip("/"))


def _poolings_of(config: Config) -> list[str]:
    flagged = [mode for flag, mode in _FLAGS.items() if config.flag(flag)]
    named = config.typed("pooling_mode", (str, list), "a name or a list of names") or flagged
    listed = [named] if isinstance(named, str) else named or ["mean"]
    modes = ["last" if mode == "lasttoken" else mode for mode in listed]
    if any(mode not in POOLINGS for mode in modes):
        raise ModelError(f"the model pools by {named}; samebits pools by {', '.join(POOLINGS)}")
    return modes


def _check_acts_on_the_vector(config: Config) -> None:
    for key in ("module_input_name", "module_output_name"):
        check_usual(config, key, "sentence_embedding")


def _dense_steps(model: Model, module: Module) -> list[Step]:
    from safetensors import SafetensorError
    from safetensors.numpy import load_file

    config = _module_config(model, module)
    _check_acts_on_the_vector(config)
    check_usual(config, "use_residual", False)
    function = config.text("activation_function", "torch.nn.Tanh")
    operator = _ACTIVATIONS.get(function.rpartition(".")[2])
    if operator is None or not function.startswith("torch."):
        raise config.wrong("activation_function", f"torch.nn's {', '.join(_ACTIVATIONS)}")
    path = model.root / module.folder / "model.safetensors"
    if not path.is_file():
        raise ModelError(
            f"there is no '{path}'; pickled weights, such as pytorch_model.bin, are never read"
        )
    try:
        weights = load_file(path)
        layer = Linear(weights["linear.weight"], weights.get("linear.bias"))
    except (OSError, KeyError, TypeError, SafetensorError) as error:
        raise ModelError(f"cannot read a Dense module's weights from '{path}': {error}") from None
    if not operator:
        return [layer]
    return [layer, lambda vectors: run_operator(operator, [vectors], {}, None)]


def _add_module(head: Head, model: Model, module: Module, pooling: str | None) -> None:
    if module.kind == "Pooling":
        if head.steps or head.poolings:
            raise ModelError("Pooling must follow the Transformer, and come once")
        config = _module_config(model, module)
        head.poolings = [pooling] if pooling else _poolings_of(config)
        head.includes_prompt = config.flag("include_prompt", True)
    elif module.kind == "Dense":
        head.steps += _dense_steps(model, module)
    elif module.kind == "Normalize":
        if module.folder:
            _check_acts_on_the_vector(read_config(model.root, f"{module.folder}/config.json"))
        head.steps.append(_core.normalize_rows)
    elif module.kind == "Transformer":
        raise ModelError("the Transformer must be the first module, and come once")
    elif module.kind != "Dropout":
        raise ModelError(f"samebits has no module {module.type or 'without a type'}")


def read_truncate_dim(model: Model) -> int | None:
    return pipeline_config(model).optional_count("truncate_dim")


def read_head(model: Model, pooling: str | None) -> Head | None:
    """None if neither the model nor the caller says how to pool."""
    if pooling is not None:
        check_choice("pooling", pooling, POOLINGS)
    modules = list_modules(model.root)
    if not modules:
        return None if pooling is None else Head([pooling], steps=[_core.normalize_rows])
    head = Head()
    problems = []
    for position, module in enumerate(modules):
        try:
            if position == 0 and module.kind == "Transformer":
                check_transformer(model, EMBEDDING)
            else:
                _add_module(head, model, module, pooling)
        except ModelError as error:
            problems.append(str(error))
    if not problems and not head.poolings:
        problems.append("it has no Pooling module, so the model gives no vector for a text")
    if problems:
        raise ModelError(f"cannot follow modules.json: {'; '.join(problems)}")
    return head
