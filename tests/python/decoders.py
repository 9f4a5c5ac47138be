"""Tiny language models with random weights, saved by transformers, with a tokenizer of bytes."""

import copy

import numpy as np
import tokenizers
import torch
import transformers

import samebits as sb

TEMPLATE = (
    "{% for m in messages %}\n<{{ m.role }}>{{ m.content }}{{ eos_token }}\n{% endfor %}\n"
    "{% if tools %}{{ tools | tojson }}{% endif %}{% if is_brief %}<brief>{% endif %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_COMMON = {"vocab_size": 257, "bos_token_id": 256, "eos_token_id": 256, "initializer_range": 0.2}
_LLAMA = {
    **_COMMON,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 300,
}
_LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
CONFIGS = {
    "gpt2": ("gpt2", {**_COMMON, "n_embd": 64, "n_layer": 2, "n_head": 4, "n_positions": 300}),
    "llama": ("llama", {**_LLAMA, "tie_word_embeddings": True}),
    "llama3": ("llama", {**_LLAMA, "rope_parameters": _LLAMA3, "head_dim": 24}),
    "mistral": ("mistral", {**_LLAMA, "num_key_value_heads": 1}),
    "qwen2": ("qwen2", {**_LLAMA, "num_key_value_heads": 4}),
    "qwen3": ("qwen3", {**_LLAMA, "head_dim": 32}),
}


def tokenizer():
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    core = tokenizers.Tokenizer(tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, []))
    core.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = tokenizers.decoders.ByteLevel()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<end>", chat_template=TEMPLATE
    )


def save(name, folder, dtype=torch.float32, sizes=None, **options):
    """Returns the model in float32, with no bias or gain left at its neutral value."""
    torch.manual_seed(0)
    family, settings = CONFIGS[name]
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.for_model(family, **settings | (sizes or {}))
    )
    with torch.no_grad():
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += torch.randn_like(parameter) / 5
            parameter.copy_(parameter.to(dtype))
    copy.deepcopy(model).to(dtype).save_pretrained(folder, **options)
    tokenizer().save_pretrained(folder)
    return model.eval()


def logits(folder, ids):
    """Those of Generator: a prompt, and then one token at a time from the cache."""
    decoder, state = sb.Generator(folder)._core, sb._core.DecoderState()
    assert decoder.grows_in_place
    pieces = [ids[:-3], *([token] for token in ids[-3:])]
    return np.concatenate([decoder.feed(state, piece, len(piece)) for piece in pieces])
