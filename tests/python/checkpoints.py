"""Tiny checkpoints whose bytes are the same everywhere, written without PyTorch."""

import hashlib
import json

import ml_dtypes
import numpy as np
import safetensors.numpy
import tokenizers

_LLAMA = {
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 200,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "factor": 8,
    "low_freq_factor": 1,
    "high_freq_factor": 4,
    "original_max_position_embeddings": 64,
}
_GPT2 = {"model_type": "gpt2", "n_embd": 32, "n_layer": 2, "n_head": 4, "n_positions": 200}
CONFIGS = {
    "gpt2": _GPT2 | {"scale_attn_by_inverse_layer_idx": True},
    "gpt2-untied": _GPT2
    | {"tie_word_embeddings": False, "scale_attn_weights": False, "activation_function": "relu"},
    "llama": _LLAMA | {"model_type": "llama", "tie_word_embeddings": True},
    "llama3": _LLAMA | {"model_type": "llama", "rope_scaling": _LLAMA3, "head_dim": 24},
    "mistral": _LLAMA | {"model_type": "mistral", "num_key_value_heads": 1, "hidden_act": "gelu"},
    "qwen2": _LLAMA
    | {
        "model_type": "qwen2",
        "num_key_value_heads": 4,
        "rope_scaling": {"type": "linear", "factor": 3},
    },
    "qwen3": _LLAMA | {"model_type": "qwen3", "head_dim": 16, "rope_theta": 1e6},
}
DTYPES = {"float32": np.float32, "float16": np.float16, "bfloat16": ml_dtypes.bfloat16}
VOCABULARY = 50


def _gpt2_shapes():
    layers = {"attn.c_attn": (32, 96), "attn.c_proj": (32, 32), "mlp.c_fc": (32, 64)}
    layers |= {"mlp.c_proj": (64, 32), "ln_1": (32,), "ln_2": (32,)}
    modules = {f"h.{i}.{name}": shape for i in range(2) for name, shape in layers.items()}
    modules["ln_f"] = (32,)
    shapes = {f"{name}.weight": shape for name, shape in modules.items()}
    shapes |= {f"{name}.bias": shape[-1:] for name, shape in modules.items()}
    return shapes | {"wte.weight": (VOCABULARY, 32), "wpe.weight": (200, 32), "h.0.masked_bias": ()}


def _llama_shapes(config):
    size = config.get("head_dim", 8)
    queries, keys = 4 * size, config["num_key_value_heads"] * size
    outputs = {"self_attn.q_proj": queries, "self_attn.k_proj": keys, "self_attn.v_proj": keys}
    layer = {f"{name}.weight": (count, 32) for name, count in outputs.items()}
    layer |= {"self_attn.o_proj.weight": (32, queries), "mlp.down_proj.weight": (32, 64)}
    layer |= {f"mlp.{name}_proj.weight": (64, 32) for name in ("gate", "up")}
    layer |= {f"{name}_layernorm.weight": (32,) for name in ("input", "post_attention")}
    if config["model_type"] == "qwen2":
        layer |= {f"{name}.bias": (count,) for name, count in outputs.items()}
    if config["model_type"] == "qwen3":
        layer |= {f"self_attn.{name}_norm.weight": (size,) for name in "qk"}
    shapes = {f"model.layers.{i}.{name}": shape for i in range(2) for name, shape in layer.items()}
    return shapes | {"model.embed_tokens.weight": (VOCABULARY, 32), "model.norm.weight": (32,)}


def tensors(name, dtype="bfloat16", seed=0):
    config = CONFIGS[name]
    shapes = _gpt2_shapes() if config["model_type"] == "gpt2" else _llama_shapes(config)
    if not config.get("tie_word_embeddings", name == "gpt2"):
        shapes["lm_head.weight"] = (VOCABULARY, 32)
    made = {}
    for key, shape in shapes.items():
        noise = hashlib.shake_128(f"{seed} {key}".encode()).digest(2 * int(np.prod(shape)))
        values = np.frombuffer(noise, "<i2") / 2**16 + (len(shape) == 1 and "weight" in key)
        made[key] = values.astype(np.float32).astype(DTYPES[dtype]).reshape(shape)
    return made


def save(name, folder, dtype="bfloat16", seed=0):
    folder.mkdir(exist_ok=True)
    (folder / "model.safetensors").write_bytes(safetensors.numpy.save(tensors(name, dtype, seed)))
    (folder / "config.json").write_text(json.dumps(CONFIGS[name]))
    words = tokenizers.models.WordLevel({str(i): i for i in range(VOCABULARY)}, "0")
    tokenizer = tokenizers.Tokenizer(words)
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder
