"""A LoRA adapter of peft's, which is merged into its base model's weights as they are read."""

import json
import math
import re
from pathlib import Path

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError
from samebits._base.files import reading
from samebits.hub.layout import companions_in
from samebits.models.config import read_config
from samebits.models.packed_weights import Tensors
from samebits.models.weights import Weights
from samebits.ops.linear import Linear

ADAPTER_CONFIG, ADAPTER_WEIGHTS = "adapter_config.json", "adapter_model.safetensors"
_MERGE_IT = "merge this adapter with peft's merge_and_unload, and save the result"
# With any of these, an adapter is more than a product that is added to a matrix.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication"),
    *("megatron_config", "target_parameters", "trainable_token_indices", "use_bdlora"),
    "use_qalora",
)
# The other ways to start an adapter change the base model's weights too.
_PLAIN_STARTS = (True, False, None, "gaussian", "eva", "orthogonal")
_HEADS = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "Model",
}
_HEAD, _TABLES = "lm_head.weight", ("embed_tokens.weight", "wte.weight")
_TOKENIZER_FILES = re.compile(r"token|vocab|merges|chat_template")
_PART = re.compile(r"(.+)\.(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.(weight|bias))?")


class Adapter:
    def __init__(self, folder: Path) -> None:
        self._folder, self.weight_file = folder, folder.absolute() / ADAPTER_WEIGHTS
        self.config = config = read_config(folder, ADAPTER_CONFIG)
        if config.get("peft_type") != "LORA":
            raise config.wrong("peft_type", f"LORA; or else {_MERGE_IT}")
        for key in _UNSUPPORTED:
            if config.get(key):
                raise config.wrong(key, f"absent; or else {_MERGE_IT}")
        if config.get("init_lora_weights") not in _PLAIN_STARTS:
            raise config.wrong("init_lora_weights", f"true; or else {_MERGE_IT}")

    def companions(self, base: Path) -> dict[str, bytes]:
        """The base model's that the adapter's folder lacks. A tokenizer is taken whole or not."""
        own = companions_in(self._folder)
        has_tokenizer = any(name.stem in ("tokenizer", "vocab") for name in own)
        with reading(base):
            files = {
                str(name): (base / name).read_bytes()
                for name in companions_in(base) - own
                if not (has_tokenizer and _TOKENIZER_FILES.search(str(name)))
            }
        config = read_config(base if "config.json" in files else self._folder, "config.json")
        if head := _HEADS.get(self.config.text("task_type")):
            files["config.json"] = json.dumps(config | {"architectures": [head]}).encode()
        return files

    def _scale(self, module: str, rank: int) -> float:
        patterns = self.config.section("alpha_pattern")
        try:
            key = next((key for key in patterns if re.fullmatch(rf"(.*\.)?({key})", module)), None)
        except re.error as error:
            raise self.config.wrong("alpha_pattern", f"regular expressions: {error}") from None
        alpha = self.config.number("lora_alpha", 8) if key is None else patterns.number(key)
        return alpha / (math.sqrt(rank) if self.config.flag("use_rslora") else rank)

    def _merged(self, module: str, parts: dict[str, Array], weights: Weights) -> None:
        is_table = "lora_embedding_A" in parts
        prefix = "lora_embedding_" if is_table else "lora_"
        down, up = parts.get(f"{prefix}A"), parts.get(f"{prefix}B")
        if down is None or up is None or down.ndim != 2 or up.shape[1:] != down.shape[:1]:
            raise InvalidValueError(f"'{module}' has no two matrices that multiply")
        name, scale = f"{module}.weight", np.float32(self._scale(module, max(len(down), 1)))
        # peft sets fan_in_fan_out by itself for GPT-2's layers, and may not save that.
        is_turned = is_table or re.search(r"\.h\.\d+\.\w+\.c_\w+$", f".{module}") is not None
        base = weights[name].dequantize()
        change = Linear(down.T)(up) * scale
        if change.shape != (base.T if is_turned else base).shape:
            raise InvalidValueError(f"'{module}' is for another shape than {list(base.shape)}")
        merged = (base.T if is_turned else base) + change
        if (lengths := parts.get("lora_magnitude_vector")) is not None:
            if lengths.shape != merged.shape[:1]:
                raise InvalidValueError(f"'{module}' has {lengths.size} magnitudes")
            merged = _core.normalize_rows(np.ascontiguousarray(merged)) * lengths[:, None]
        weights[name] = _core.from_floats(np.ascontiguousarray(merged.T if is_turned else merged))
        if (bias := parts.get("lora_B.bias")) is not None:
            own = weights[f"{module}.bias"].dequantize()
            weights[f"{module}.bias"] = _core.from_floats(own + bias.reshape(own.shape) * scale)

    def merge(self, tensors: Tensors, weights: Weights) -> None:
        """The weights that change become float32."""
        modules: dict[str, dict[str, Array]] = {}
        # An adapter changes a tied table and its head each by itself.
        if _HEAD not in weights and any(re.search("embed_tokens|wte|lm_head", x) for x in tensors):
            for table in filter(weights.__contains__, _TABLES):
                weights[_HEAD] = weights[table]
        for stored, tensor in tensors.items():
            name = stored.removeprefix("base_model.model.").replace(".base_layer", "")
            if not isinstance(tensor, _core.QTensor):
                raise ModelError(f"in '{self.weight_file}', '{stored}' holds no floats")
            if part := _PART.fullmatch(name):
                key = f"{part[2]}.bias" if part[3] == "bias" else part[2]
                modules.setdefault(part[1], {})[key] = tensor.dequantize()
            else:  # a module that was trained whole
                weights[name] = tensor
        try:
            for module, parts in modules.items():
                self._merged(module, parts, weights)
        except ValueError as error:
            raise ModelError(f"'{self.weight_file}' does not fit its base model: {error}") from None
