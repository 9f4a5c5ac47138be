"""Reads what the core needs to build a language model from its config.json."""

from dataclasses import dataclass
from typing import Any

from samebits._base.errors import ModelError

_FAMILIES = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
_ACTIVATIONS = {
    "gelu": "gelu",
    "gelu_fast": "gelu_tanh",
    "gelu_new": "gelu_tanh",
    "gelu_pytorch_tanh": "gelu_tanh",
    "relu": "relu",
    "silu": "silu",
    "swish": "silu",
}
_LARGEST = 2**31


@dataclass(frozen=True)
class DecoderSettings:
    """See onnx/decoder_builder.h."""

    is_gpt2: bool
    layers: int
    heads: int
    key_heads: int
    head_size: int
    epsilon: float
    activation: str
    ties_embeddings: bool
    scales_scores: bool = True
    scales_scores_by_layer: bool = False
    rotary_base: float = 0
    stretch: float = 1
    trained_context: float = 0
    slow_turns: float = 0
    fast_turns: float = 0


def is_buildable(config: dict[str, Any]) -> bool:
    heads = config.get("architectures") or ["ForCausalLM"]
    return config.get("model_type") in _FAMILIES and any(
        str(name).endswith(("ForCausalLM", "LMHeadModel")) for name in heads
    )


def _number(
    config: dict[str, Any], key: str, default: float | None = None, whole: bool = False
) -> Any:
    value = default if config.get(key) is None else config[key]
    if type(value) not in ((int,) if whole else (int, float)) or not 0 < value < _LARGEST:  # type: ignore[operator]
        kind = "whole number" if whole else "number"
        raise ModelError(f"in config.json, {key} is {value!r}; it must be a positive {kind}")
    return value


def _activation(name: Any) -> str:
    if not isinstance(name, str) or name not in _ACTIVATIONS:
        raise ModelError(
            f"config.json has the activation {name!r}; samebits has {', '.join(_ACTIVATIONS)}"
        )
    return _ACTIVATIONS[name]


def _rotary(config: dict[str, Any]) -> dict[str, Any]:
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    kind = (
        given.get("rope_type", given.get("type", "default")) if isinstance(given, dict) else given
    )
    if kind not in ("default", "linear", "llama3"):
        raise ModelError(
            f"config.json has rope_type {kind!r}; samebits has default, linear and llama3"
        )
    merged = config | given
    if merged.get("partial_rotary_factor", 1) != 1 or merged.get("rope_interleaved"):
        raise ModelError(
            "config.json asks for partial or interleaved rotary embeddings, which samebits lacks"
        )
    settings = {"rotary_base": _number(merged, "rope_theta", 10000)}
    if kind != "default":
        settings["stretch"] = _number(merged, "factor")
    if kind == "llama3":
        settings["trained_context"] = _number(merged, "original_max_position_embeddings")
        settings["slow_turns"] = _number(merged, "low_freq_factor")
        settings["fast_turns"] = _number(merged, "high_freq_factor")
    return settings


def settings_of(config: dict[str, Any]) -> DecoderSettings:
    if config.get("quantization_config"):
        raise ModelError(
            "config.json says that the weights are quantized already; use the float ones"
        )
    if config["model_type"] == "gpt2":
        heads = _number(config, "n_head", 12, True)
        return DecoderSettings(
            True,
            _number(config, "n_layer", 12, True),
            heads,
            heads,
            _number(config, "n_embd", 768, True) // heads,
            _number(config, "layer_norm_epsilon", 1e-5),
            _activation(config.get("activation_function", "gelu_new")),
            bool(config.get("tie_word_embeddings", True)),
            bool(config.get("scale_attn_weights", True)),
            bool(config.get("scale_attn_by_inverse_layer_idx")),
        )
    heads = _number(config, "num_attention_heads", whole=True)
    return DecoderSettings(
        False,
        _number(config, "num_hidden_layers", whole=True),
        heads,
        _number(config, "num_key_value_heads", heads, True),
        _number(config, "head_dim", _number(config, "hidden_size", whole=True) // heads, True),
        _number(config, "rms_norm_eps", 1e-6),
        _activation(config.get("hidden_act", "silu")),
        bool(config.get("tie_word_embeddings")),
        **_rotary(config),
    )


def context_length(config: dict[str, Any]) -> int | None:
    """A sliding window ends it, since within one the model attends to everything."""
    keys = ["max_position_embeddings", "n_positions"]
    keys += ["sliding_window"] * bool(config.get("use_sliding_window", True))
    return min((_number(config, key, whole=True) for key in keys if config.get(key)), default=None)
