"""GGUF's names and layouts for a checkpoint's tensors."""

import re
from typing import NamedTuple

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits.models.gguf.container import StoredTensor

_LLAMA = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_qkv": "self_attn.qkv_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "ffn_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps": "mlp.experts.{}.gate_proj",
    "ffn_up_exps": "mlp.experts.{}.up_proj",
    "ffn_down_exps": "mlp.experts.{}.down_proj",
}
_NORMS_AFTER = _LLAMA | {
    "post_attention_norm": "post_attention_layernorm",
    "ffn_norm": "pre_feedforward_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
}
_GPT2 = {
    "token_embd": "transformer.wte",
    "position_embd": "transformer.wpe",
    "output_norm": "transformer.ln_f",
    "output": "lm_head",
    "attn_norm": "ln_1",
    "attn_qkv": "attn.c_attn",
    "attn_output": "attn.c_proj",
    "ffn_norm": "ln_2",
    "ffn_up": "mlp.c_fc",
    "ffn_down": "mlp.c_proj",
}
OUTSIDE_LAYERS = ("token_embd", "position_embd", "output_norm", "output")
_NAME = re.compile(r"(?:blk\.(\d+)\.)?(\w+)\.(weight|bias)")


class Layout(NamedTuple):
    """One of GGUF's architectures."""

    model_types: tuple[str, ...]
    modules: dict[str, str] = _LLAMA  # by GGUF's names; {} is an expert's number
    # llama.cpp turns a head's neighbours together, where transformers turns its two halves.
    turns_neighbours: bool = False
    layers: str = "model.layers"
    has_head: bool | None = None  # if llama.cpp always or never takes a tensor for it

    def module_named(self, name: str) -> str | None:
        """The checkpoint's name for a tensor of GGUF's."""
        parts = _NAME.fullmatch(name)
        if (
            not parts
            or parts[2] not in self.modules
            or bool(parts[1]) == (parts[2] in OUTSIDE_LAYERS)
        ):
            return None
        return (
            f"{self.layers}.{parts[1]}." * bool(parts[1]) + f"{self.modules[parts[2]]}.{parts[3]}"
        )

    def is_turned(self, name: str) -> bool:
        return self.turns_neighbours and (".attn_q." in name or ".attn_k." in name)


# By general.architecture.
LAYOUTS = {
    "gemma2": Layout(("gemma2",), _NORMS_AFTER, has_head=False),
    "gemma3": Layout(("gemma3_text", "gemma3"), _NORMS_AFTER),
    "gpt2": Layout(("gpt2",), _GPT2, layers="transformer.h"),
    "granite": Layout(("granite",), turns_neighbours=True),
    "llama": Layout(("llama", "mistral", "ministral", "mixtral"), turns_neighbours=True),
    "olmo2": Layout(("olmo2",), _NORMS_AFTER, has_head=True),
    "phi3": Layout(("phi3",), _LLAMA | {"ffn_up": "mlp.gate_up_proj"}),
    "qwen2": Layout(("qwen2",)),
    "qwen3": Layout(("qwen3",)),
    "qwen3moe": Layout(("qwen3_moe",)),
    "smollm3": Layout(("smollm3",), turns_neighbours=True),
}


def regrouped(rows: Array, head_size: int, to_halves: bool) -> Array:
    """Moves each head's rows from pairs of neighbours to two halves, or back."""
    pairs = (head_size // 2, 2) if to_halves else (2, head_size // 2)
    moved = rows.reshape(-1, *pairs, *rows.shape[1:]).swapaxes(1, 2)
    return np.ascontiguousarray(moved).reshape(rows.shape)


def _mxfp4_weight(blocks: Array, shape: list[int]) -> _core.QTensor:
    """GGUF has a block's scale first, and then its first 16 codes in the low nibbles."""
    blocks = blocks.reshape(-1, 17)
    codes = np.concatenate([blocks[:, 1:] & 15, blocks[:, 1:] >> 4], axis=1)
    scales = np.ascontiguousarray(blocks[:, 0]).reshape(shape[0], -1)
    return _core.tiled_weight("mxfp4", shape, codes[:, ::2] | codes[:, 1::2] << 4, 32, scales, None)


def blocks_of(weight: _core.QTensor) -> Array:
    """A weight as GGUF stores it, with a row of bytes for each of its own."""
    stored = weight.storage()
    if weight.dtype == "mxfp4":
        codes = weight.int_repr().reshape(-1, 32)
        exponents = (weight.scale().view(np.uint32) >> 23).astype(np.uint8).reshape(-1, 1)
        stored = np.concatenate([exponents, codes[:, :16] | codes[:, 16:] << 4], axis=1)
    return stored.reshape(weight.shape[0], -1)


def weight_of(tensor: StoredTensor, turned_head_size: int | None = None) -> _core.QTensor:
    """It points into the file, unless its bytes have to be moved."""
    format = tensor.type.format
    if format != "mxfp4" and turned_head_size is None:
        return tensor.file.weight(tensor.offset, format, tensor.shape)
    stored = tensor.file.read(tensor.offset, tensor.bytes)
    rows = np.frombuffer(stored, np.uint8).reshape(tensor.shape[0], -1)
    if turned_head_size is not None:
        rows = regrouped(rows, turned_head_size, to_halves=True)
    if format == "mxfp4":
        return _mxfp4_weight(rows, tensor.shape)
    return _core.whole_weight(format, tensor.shape, rows)
