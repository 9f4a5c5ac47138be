"""Between GGUF's metadata and config.json. Where a key is absent, llama.cpp's code decides."""

from collections.abc import Collection, Mapping
from typing import Any

import numpy as np

from samebits._base.arrays import Array
from samebits.models.architectures import architecture_of, completed, context_length
from samebits.models.architectures.llama import Llama
from samebits.models.attention import FULL, SLIDING, count_layers
from samebits.models.config import Config
from samebits.models.gguf.tensors import LAYOUTS
from samebits.models.rotary import Rotary, rotary_parameters

# The tensors that divide the rotary frequencies.
FACTORS, SHORT_FACTORS, LONG_FACTORS = (
    f"rope_{name}.weight" for name in ("freqs", "factors_short", "factors_long")
)
_TRAINED = "original_max_position_embeddings"
# GGUF's keys, after the architecture's name, that are config.json's under another name.
_COUNTS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "expert_count": "num_local_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
}
_NUMBERS = {
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.layer_norm_epsilon": "layer_norm_epsilon",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
}
_YARN = {
    "yarn_beta_fast": "beta_fast",
    "yarn_beta_slow": "beta_slow",
    "yarn_attn_factor": "attention_factor",
}
# With this many layers, llama.cpp takes a Gemma for the 27B, whose scores have another factor.
_LAYERS_OF_27B = {"gemma2": 46, "gemma3": 62}
_WINDOW, _PATTERN = "attention.sliding_window", "attention.sliding_window_pattern"


def _read_rotary(own: Config, factors: Mapping[str, Array]) -> dict[str, Any]:
    found: dict[str, Any] = {"rope_theta": own.number("rope.freq_base", 10000)}
    if factors:
        lists = {
            f"{length}_factor": factors.get(name, factors.get(FACTORS, np.empty(0))).tolist()
            for length, name in (("short", SHORT_FACTORS), ("long", LONG_FACTORS))
        }
        gain = own.number("rope.scaling.attn_factor", 1)
        return found | lists | {"rope_type": "longrope", "attention_factor": gain}
    kind = own.choice("rope.scaling.type", ("none", "linear", "yarn"), "linear")
    key = "rope.scaling.factor" if "rope.scaling.factor" in own else "rope.scale_linear"
    if kind == "none" or not own.get(key):
        return found | {"rope_type": "default"}
    stated = {name: own.get(f"rope.scaling.{key}") for key, name in _YARN.items()}
    stated["truncate"] = own.get("rope.scaling.yarn_truncate")
    found |= {name: value for name, value in stated.items() if value is not None}
    return found | {"rope_type": kind, "factor": own.number(key)}


def _read_windows(name: str, own: Config, config: dict[str, Any]) -> None:
    if name in ("gemma3", "phi3") or (name == "gemma2" and _WINDOW in own):
        config["sliding_window"] = own.count(_WINDOW) if own.get(_WINDOW) else None
    elif own.get(_WINDOW):
        raise own.wrong(_WINDOW, f"absent in a {name}")
    pattern = own.typed(_PATTERN, (int, list), "a period, or a flag for each layer")
    if isinstance(pattern, int):
        period = own.count(_PATTERN)
        pattern = [(layer + 1) % period for layer in range(count_layers(own, "block_count"))]
    if pattern and config.get("sliding_window", True):
        config["layer_types"] = [SLIDING if slides else FULL for slides in pattern]


def read_settings(
    metadata: Config, tensors: Collection[str], factors: Mapping[str, Array]
) -> Config:
    """`tensors` are the file's names, and `factors` those of them that divide the frequencies."""
    name = metadata.choice("general.architecture", LAYOUTS)
    prefix = f"{name}."
    keys = {key.removeprefix(prefix): x for key, x in metadata.items() if key.startswith(prefix)}
    own = Config(keys, metadata.file, prefix)
    for key in ("attention.causal", *["rope.scaling.finetuned"] * (name == "granite")):
        if not own.flag(key, True):
            raise own.wrong(key, "true")
    if own.get("pooling_type"):
        raise own.wrong("pooling_type", "absent: GGUF files only generate; embed with safetensors")
    heads, hidden = own.count("attention.head_count"), own.count("embedding_length")
    size = own.count("attention.key_length", hidden // heads)
    config: dict[str, Any] = {
        "model_type": "mixtral"
        if name == "llama" and own.get("expert_count")
        else LAYOUTS[name].model_types[0],
        "num_hidden_layers": count_layers(own, "block_count"),
        "max_position_embeddings": own.count("context_length"),
        "num_key_value_heads": heads,
        "head_dim": size,
        "tie_word_embeddings": "output.weight" not in tensors,
        "attention_bias": "blk.0.attn_q.bias" in tensors,
        "mlp_bias": "blk.0.ffn_up.bias" in tensors,
    }
    config |= {name: own.count(key) for key, name in _COUNTS.items() if own.get(key)}
    config |= {name: own.number(key) for key, name in _NUMBERS.items() if own.get(key)}
    _read_windows(name, own, config)
    rotary = _read_rotary(own, factors)
    if (turned := own.count("rope.dimension_count", size)) != size:
        rotary["partial_rotary_factor"] = (turned + 0.5) / size  # which is rounded down
    config[_TRAINED] = own.count(
        "rope.scaling.original_context_length", own.count("context_length")
    )
    config["rope_parameters"] = rotary
    if name == "gemma3":
        sliding = {"rope_theta": own.number("rope.freq_base_swa", 10000)}
        config["rope_parameters"] = {FULL: rotary, SLIDING: sliding}
    if name in _LAYERS_OF_27B:
        is_27b = config["num_hidden_layers"] == _LAYERS_OF_27B[name]
        config["query_pre_attn_scalar"] = hidden // heads if is_27b else size
    if name == "granite":
        config.setdefault("attention_multiplier", 1 / np.sqrt(size).item())
    if name == "qwen3moe":
        config["norm_topk_prob"] = True
    return Config(config, f"the settings of {metadata.file}")


def _rotary_settings(config: Config, rotary: Rotary) -> tuple[dict[str, Any], dict[str, Array]]:
    keys: dict[str, Any] = {"rope.freq_base": rotary.base, "rope.dimension_count": rotary.size}
    divisors = np.asarray(rotary.unscaled / rotary.frequencies, np.float32)
    if rotary.kind == "linear":
        keys |= {"rope.scaling.type": "linear", "rope.scaling.factor": float(divisors[0])}
    elif rotary.kind == "yarn":
        given = rotary_parameters(config)
        trained = config.count(_TRAINED, given.count(_TRAINED, context_length(config)))
        keys |= {
            "rope.scaling.type": "yarn",
            "rope.scaling.factor": given.number(
                "factor", config.count("max_position_embeddings") / trained
            ),
            "rope.scaling.original_context_length": trained,
        }
    elif rotary.long_frequencies is not None:
        long_divisors = np.asarray(rotary.unscaled / rotary.long_frequencies, np.float32)
        keys["rope.scaling.original_context_length"] = rotary.short_context
        keys["rope.scaling.attn_factor"] = rotary.gain
        return keys, {SHORT_FACTORS: divisors, LONG_FACTORS: long_divisors}
    elif rotary.kind != "default":
        return keys, {FACTORS: divisors}
    return keys, {}


def written_settings(name: str, config: Config) -> tuple[dict[str, Any], dict[str, Array]]:
    """The metadata, and the tensors that divide the frequencies."""
    architecture, given = architecture_of(config), completed(config)
    keys: dict[str, Any] = {key: given.count(own) for key, own in _COUNTS.items() if given.get(own)}
    keys |= {key: given.number(own) for key, own in _NUMBERS.items() if given.get(own)}
    keys["context_length"] = context_length(config)
    factors: dict[str, Array] = {}
    if isinstance(architecture, Llama):
        heads, windows = architecture.heads, architecture.windows
        keys |= {
            "attention.head_count_kv": heads.keys,
            "attention.key_length": heads.size,
            "attention.value_length": heads.size,
            "attention.layer_norm_rms_epsilon": architecture.epsilon,
        }
        if experts := architecture.experts[0]:
            keys |= {"expert_count": experts.count, "expert_used_count": experts.chosen}
        if name == "granite":
            keys = {"logit_scale": 1.0, "attention.scale": 1.0} | keys
        by_window = dict(zip(windows, architecture.rotaries, strict=True))
        window = max(filter(None, windows), default=0)
        if name == "gemma3" and (sliding := by_window.get(window)):
            keys["rope.freq_base_swa"] = sliding.base
        if name in _LAYERS_OF_27B:
            keys |= {_WINDOW: window, _PATTERN: [bool(own) for own in windows]} if window else {}
        elif window:  # llama.cpp has none for these, so the file's context ends before it matters
            keys["context_length"] = min(keys["context_length"], window)
        if name == "phi3":
            keys[_WINDOW] = window
        full = by_window.get(None) if name == "gemma3" else None
        rotary = full or next(filter(None, architecture.rotaries))
        own, factors = _rotary_settings(given, rotary)
        keys |= own
    else:
        width = given.count("n_embd", 768)
        keys |= {
            "block_count": given.count("n_layer", 12),
            "embedding_length": width,
            "feed_forward_length": given.count("n_inner", 4 * width),
            "attention.head_count": given.count("n_head", 12),
            "attention.layer_norm_epsilon": given.number("layer_norm_epsilon", 1e-5),
        }
    return {f"{name}.{key}": value for key, value in keys.items()}, factors
