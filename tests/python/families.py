"""Tiny models of every family, with random weights and the options of their published forms."""

import json

import numpy as np
import torch
import transformers

import decoders

_TOKENS = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "pad_token_id": 1}
SIZES = _TOKENS | {
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 300,
    "initializer_range": 0.2,
}
_DECODER = SIZES | {"num_key_value_heads": 2}
_GEMMA = _DECODER | {"head_dim": 32, "sliding_window": 70, "query_pre_attn_scalar": 32}
_TRAINED = "original_max_position_embeddings"
SHORT_CONTEXT = 40


def _longrope(pairs):
    factors = {"short_factor": np.linspace(1, 1.5, pairs), "long_factor": np.linspace(1, 9, pairs)}
    lists = {key: values.tolist() for key, values in factors.items()}
    return {_TRAINED: SHORT_CONTEXT, "rope_scaling": lists | {"type": "longrope"}}


_YARN = {"rope_scaling": {"rope_type": "yarn", "factor": 4.0, _TRAINED: 75}}
_QWEN3_MOE = _DECODER | {"num_experts": 8, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
DECODERS = {
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}),
    "gemma2-27b": ("gemma2", _GEMMA | {"query_pre_attn_scalar": 18, "sliding_window": 5}),
    "gemma3": (
        "gemma3_text",
        _GEMMA
        | {"num_hidden_layers": 3, "sliding_window_pattern": 3, "sliding_window": 9}
        | {"rope_local_base_freq": 100.0, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma3-1b": ("gemma3_text", _GEMMA | {"sliding_window_pattern": 2, "num_key_value_heads": 1}),
    "phi3": ("phi3", _DECODER | {"sliding_window": 80}),
    "phi3-long": ("phi3", _DECODER | _longrope(8) | {"num_key_value_heads": 4}),
    "phi4-mini": (
        "phi3",
        _DECODER | _longrope(6) | {"partial_rotary_factor": 0.75, "tie_word_embeddings": True},
    ),
    "smollm3": ("smollm3", _DECODER | {"num_hidden_layers": 4}),
    "smollm3-yarn": (
        "smollm3",
        _DECODER
        | _YARN
        | {"no_rope_layers": [0, 1], "use_sliding_window": True, "sliding_window": 6},
    ),
    "olmo2": ("olmo2", _DECODER | {"rope_theta": 500000.0}),
    "granite": (
        "granite",
        _DECODER
        | {"embedding_multiplier": 12.0, "residual_multiplier": 0.22, "tie_word_embeddings": True}
        | {"attention_multiplier": 0.0625, "logits_scaling": 8.0},
    ),
    "granite-biased": ("granite", _DECODER | {"attention_bias": True, "mlp_bias": True}),
    "mixtral": ("mixtral", _DECODER | {"num_local_experts": 4}),
    "mixtral-window": ("mixtral", _DECODER | {"num_local_experts": 3, "sliding_window": 64}),
    "qwen3-moe": ("qwen3_moe", _QWEN3_MOE | _YARN | {"head_dim": 32, "norm_topk_prob": True}),
    "qwen3-moe-mixed": (
        "qwen3_moe",
        _QWEN3_MOE | {"num_hidden_layers": 4, "decoder_sparse_step": 2, "mlp_only_layers": [3]},
    ),
}
_MODERNBERT = SIZES | {
    "cls_token_id": 2,
    "sep_token_id": 3,
    "num_hidden_layers": 4,
    "local_attention": 16,
}
_BIASES = {f"{part}_bias": True for part in ("norm", "attention", "mlp", "classifier")}
ENCODERS = {
    "bert": ("bert", SIZES | {"num_attention_heads": 2}),
    "distilbert": (
        "distilbert",
        _TOKENS
        | {"dim": 64, "hidden_dim": 96, "n_layers": 2, "n_heads": 2, "initializer_range": 0.2},
    ),
    "roberta": ("roberta", SIZES | {"type_vocab_size": 1, "layer_norm_eps": 1e-5}),
    "xlm-roberta": ("xlm-roberta", SIZES | {"type_vocab_size": 1, "hidden_act": "gelu_new"}),
    "mpnet": ("mpnet", SIZES),
    "modernbert": ("modernbert", _MODERNBERT | {"classifier_pooling": "mean"}),
    "modernbert-biased": (
        "modernbert",
        _MODERNBERT | _BIASES | {"classifier_activation": "silu", "local_rope_theta": 160000.0},
    ),
}
CONFIGS = decoders.CONFIGS | DECODERS | ENCODERS
IDS = np.array([[(7 * i * i + i) % 250 + 4 for i in range(150)]])


def save(name, folder, kind="ForCausalLM", changes=(), **options):
    """Returns the model, with no bias or gain left at its neutral value."""
    torch.manual_seed(0)
    family, settings = CONFIGS[name]
    config = transformers.AutoConfig.for_model(
        family, **json.loads(json.dumps(settings | dict(changes)))
    )
    auto = getattr(transformers, f"AutoModel{kind}")
    model = auto.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) / 5
    model.save_pretrained(folder, **options)
    tokenizer = decoders.tokenizer()
    tokenizer.pad_token = tokenizer.convert_ids_to_tokens(1)
    tokenizer.save_pretrained(folder)
    return model.eval()


def change_config(folder, **changes):
    """`...` removes a key."""
    config = json.loads((folder / "config.json").read_text()) | changes
    kept = {key: value for key, value in config.items() if value is not ...}
    (folder / "config.json").write_text(json.dumps(kept))


def peer_logits(model, ids=IDS):
    with torch.no_grad():
        return model(torch.tensor(ids)).logits[0].numpy()


def feeds_for(session, ids=IDS):
    feeds = {"input_ids": ids, "attention_mask": np.ones_like(ids)}
    feeds["position_ids"] = np.tile(np.arange(ids.shape[1]), (len(ids), 1))
    for name, _, shape in session.get_inputs()[3:]:
        feeds[name] = np.zeros((len(ids), shape[1], 0, shape[3]), np.float32)
    return feeds


def logits(session, ids=IDS):
    return session.run(["logits"], feeds_for(session, ids))[0][0]


def assert_close(actual, expected, share=1e-4):
    """Within a share of the largest magnitude."""
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= share * np.abs(expected).max()
