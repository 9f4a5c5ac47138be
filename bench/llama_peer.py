"""llama.cpp, compiled for this CPU by llama-cpp-python, on a checkpoint that is converted here."""

import ctypes
import json
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import llama_cpp
import numpy as np
import torch
from safetensors.torch import load_file
from transformers import AutoModel

from samebits._base.arrays import Array

_CONTEXT = 1024


@llama_cpp.llama_log_callback  # type: ignore[untyped-decorator]
def _ignore_log(*_: Any) -> None:
    pass


def _in_pairs(weight: Array, heads: int) -> Array:
    """llama.cpp rotates neighbouring elements, where transformers rotates the two halves."""
    return weight.reshape(heads, 2, -1, weight.shape[1]).swapaxes(1, 2).reshape(weight.shape)


def _describe(writer: Any, config: dict[str, Any]) -> None:
    is_gpt2 = config["model_type"] == "gpt2"
    width = config["n_embd" if is_gpt2 else "hidden_size"]
    blocks: int = config["n_layer" if is_gpt2 else "num_hidden_layers"]
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config["vocab_size"])
    writer.add_block_count(blocks)
    writer.add_embedding_length(width)
    writer.add_context_length(config["n_positions" if is_gpt2 else "max_position_embeddings"])
    writer.add_feed_forward_length(config.get("intermediate_size", 4 * width))
    writer.add_head_count(config["n_head" if is_gpt2 else "num_attention_heads"])
    if is_gpt2:
        writer.add_layer_norm_eps(config["layer_norm_epsilon"])
    else:
        writer.add_head_count_kv(config["num_key_value_heads"])
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config["rope_theta"])


def _tensor_names(config: dict[str, Any]) -> Any:
    is_gpt2 = config["model_type"] == "gpt2"
    architecture = gguf.MODEL_ARCH.GPT2 if is_gpt2 else gguf.MODEL_ARCH.LLAMA
    return gguf.get_tensor_name_map(
        architecture, config["n_layer" if is_gpt2 else "num_hidden_layers"]
    )


def write_floats(checkpoint: Path, output: Path) -> None:
    """Converts GPT-2, or a Llama with tied embeddings."""
    config = json.loads((checkpoint / "config.json").read_bytes())
    writer = gguf.GGUFWriter(output, config["model_type"])
    _describe(writer, config)
    names = _tensor_names(config)
    for name, tensor in load_file(checkpoint / "model.safetensors").items():
        weight = tensor.float().numpy()
        if name.endswith(".attn.bias"):  # GPT-2's causal mask
            continue
        if ".c_" in name:
            weight = np.ascontiguousarray(weight.T)
        if "q_proj" in name or "k_proj" in name:
            weight = _in_pairs(
                weight, config["num_attention_heads" if "q_proj" in name else "num_key_value_heads"]
            )
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight", ".bias")), weight)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def importance_matrix(checkpoint: Path, windows: Sequence[Sequence[int]]) -> dict[str, Array]:
    """What llama-imatrix collects: the mean square of each input of each block's linear layers."""
    model = AutoModel.from_pretrained(checkpoint, dtype=torch.float32)
    names = _tensor_names(json.loads((checkpoint / "config.json").read_bytes()))
    tokens, sums = sum(map(len, windows)), defaultdict[str, Any](float)

    def add(name: str, _: Any, inputs: Any) -> None:
        sums[name] += inputs[0].square().sum((0, 1)).numpy() / tokens

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear):
            module.register_forward_pre_hook(
                partial(add, f"{names.get_name(f'model.{name}')}.weight")
            )
    with torch.no_grad():
        for window in windows:
            model(torch.tensor([window]))
    return sums


def quantize(
    floats: Path, output: Path, kind: str, importance: Mapping[str, Array] | None = None
) -> None:
    """`kind` is a name such as Q4_0. llama.cpp picks each tensor's type."""
    llama_cpp.llama_log_set(_ignore_log, None)
    settings = llama_cpp.llama_model_quantize_default_params()
    settings.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    if importance:
        entries = [
            (name.encode(), np.ctypeslib.as_ctypes(values), len(values))
            for name, values in importance.items()
        ]
        # An entry of zeros ends the list.
        settings.imatrix = (llama_cpp.llama_model_imatrix_data * (len(entries) + 1))(*entries)
    unfinished = output.with_suffix(".unfinished")
    if (
        llama_cpp.llama_model_quantize(bytes(floats), bytes(unfinished), ctypes.byref(settings))
        != 0
    ):
        raise SystemExit(f"llama.cpp cannot quantize {floats} to {kind}")
    unfinished.rename(output)


class LlamaPeer:
    def __init__(self, path: Path, threads: int, flash_attention: bool = False) -> None:
        llama_cpp.llama_log_set(_ignore_log, None)
        llama_cpp.llama_backend_init()
        features = llama_cpp.llama_print_system_info().decode()
        if "AVX2 = 1" not in features and "NEON = 1" not in features:
            raise SystemExit(
                f"this llama.cpp has no vector code, so it is no fair peer: {features}"
            )
        model = llama_cpp.llama_model_load_from_file(
            bytes(path), llama_cpp.llama_model_default_params()
        )
        settings = llama_cpp.llama_context_default_params()
        settings.n_ctx = settings.n_batch = settings.n_ubatch = _CONTEXT
        settings.n_threads = settings.n_threads_batch = threads
        settings.flash_attn_type = int(flash_attention)
        self._context = llama_cpp.llama_init_from_model(model, settings)
        self._vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        self._batch = llama_cpp.llama_batch_init(_CONTEXT, 0, 1)
        self._length = 0

    def restart(self) -> None:
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self._context), False)
        self._length = 0

    def feed(self, tokens: Sequence[int], wanted: int) -> Array:
        batch = self._batch
        batch.n_tokens = len(tokens)
        for index, token in enumerate(tokens):
            batch.token[index], batch.pos[index] = token, self._length + index
            batch.n_seq_id[index], batch.seq_id[index][0] = 1, 0
            batch.logits[index] = index >= len(tokens) - wanted
        if llama_cpp.llama_decode(self._context, batch) != 0:
            raise SystemExit("llama.cpp cannot decode")
        self._length += len(tokens)
        return np.ctypeslib.as_array(
            llama_cpp.llama_get_logits(self._context), (wanted, self._vocabulary)
        )
