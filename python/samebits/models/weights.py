"""A checkpoint's weights by name, however its writer spelled the names."""

import re
from collections.abc import Mapping

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError

# A checkpoint that was saved without its head lacks these.
_PREFIXES = re.compile(r"^((model|transformer|language_model|bert|roberta|distilbert|mpnet)\.)*")
_OLDER_NAMES = {
    "LayerNorm.gamma": "LayerNorm.weight",
    "LayerNorm.beta": "LayerNorm.bias",
    "block_sparse_moe.": "mlp.",
    ".w1.": ".gate_proj.",
    ".w2.": ".down_proj.",
    ".w3.": ".up_proj.",
}
# Constants that some checkpoints store, the heads that a task may not use, and Gemma's images.
_NOT_MISSED = re.compile(
    r"(rotary_emb\.inv_freq|\.attn\.bias|\.masked_bias|_ids)$"
    r"|^(lm_head|cls|pooler|head|decoder|vocab_\w+|vision_tower|multi_modal_projector)\."
)
_COMPARED_ROWS = 256


def short_name(name: str) -> str:
    for old, new in _OLDER_NAMES.items():
        name = name.replace(old, new)
    return _PREFIXES.sub("", name)


def is_plain(weight: _core.QTensor) -> bool:
    return weight.dtype in ("float32", "float16", "bfloat16")


def _are_equal(a: _core.QTensor, b: _core.QTensor) -> bool:
    """Compares a few rows at a time, since a table may take gigabytes as float32."""
    if a.shape != b.shape or len(a.shape) != 2:
        return False
    for first in range(0, a.shape[0], _COMPARED_ROWS):
        count = min(_COMPARED_ROWS, a.shape[0] - first)
        if not np.array_equal(a.rows(first, count).dequantize(), b.rows(first, count).dequantize()):
            return False
    return True


def _unstacked(name: str, stack: _core.QTensor) -> dict[str, _core.QTensor]:
    """transformers can save all experts' matrices as one tensor, with gate and up joined."""
    parent, _, kind = name.rpartition(".")
    parts = ["gate_proj", "up_proj"] if kind == "gate_up_proj" else [kind]
    experts, outputs, inputs = stack.shape
    rows, size = _core.reshaped_floats(stack, [experts * outputs, inputs]), outputs // len(parts)
    return {
        f"{parent}.{expert}.{part}.weight": rows.rows(expert * outputs + index * size, size)
        for expert in range(experts)
        for index, part in enumerate(parts)
    }


class Weights:
    """Each stays in the format in which it is stored."""

    def __init__(
        self,
        tensors: Mapping[str, _core.QTensor],
        input_orders: Mapping[str, Array] | None = None,
        has_outputs_first: bool = False,
    ) -> None:
        """A matrix in `input_orders` takes its inputs in that order. `has_outputs_first` is for a
        file that stores even GPT-2's matrices as [out, in].
        """
        self.stored: dict[str, _core.QTensor] = {}
        for name, tensor in tensors.items():
            is_stack = ".experts." in name and len(tensor.shape) == 3 and 0 not in tensor.shape
            self.stored |= _unstacked(name, tensor) if is_stack else {name: tensor}
        self._names = {short_name(name): name for name in self.stored}
        self._orders = {short_name(name): order for name, order in (input_orders or {}).items()}
        self.has_outputs_first = has_outputs_first
        #: The short names of those that have been read.
        self.used: set[str] = set()

    @property
    def unused(self) -> set[str]:
        return {name for name in self._names.keys() - self.used if not _NOT_MISSED.search(name)}

    def __contains__(self, name: str) -> bool:
        return short_name(name) in self._names

    def __getitem__(self, name: str) -> _core.QTensor:
        tensor = self.stored[self.stored_name(name)]
        self.used.add(short_name(name))
        return tensor

    def __setitem__(self, name: str, tensor: _core.QTensor) -> None:
        self.stored[self._names.setdefault(short_name(name), name)] = tensor

    def stored_name(self, name: str) -> str:
        if name not in self:
            raise InvalidValueError(f"it has no float tensor '{name}'")
        return self._names[short_name(name)]

    def input_order(self, name: str) -> Array | None:
        return self._orders.get(short_name(name))

    def tie(self, name: str, other: str) -> bool:
        """Lets `name` stand for both tensors. False if both are stored, with different values."""
        if other not in self:
            return True
        if name not in self:
            self[name] = self[other]
        elif not _are_equal(self[name], self[other]):
            return False
        self.used.discard(short_name(other))
        return True
