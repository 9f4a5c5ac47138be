"""What every language model has: Optimum's inputs and outputs, and causal attention to a cache."""

import math
from dataclasses import dataclass

import numpy as np

from samebits import _core
from samebits._base.errors import ModelError
from samebits.models.checkpoint import Weights
from samebits.models.layers import ONNX_BOOL, Layers, Value

_MOST_HEADS = 2**16
_BATCH, _TOKENS, _ALL_TOKENS = "batch_size", "sequence_length", "total_sequence_length"


@dataclass(frozen=True)
class Heads:
    queries: int
    keys: int  # and values; each is shared by queries // keys heads of the query
    size: int

    def __post_init__(self) -> None:
        if self.size < 1 or max(self.queries, self.size) > _MOST_HEADS or self.queries % self.keys:
            raise ModelError(
                f"the checkpoint does not fit its config.json: its {self.queries} heads of "
                f"{self.size} cannot share {self.keys} heads of keys"
            )

    @property
    def scale(self) -> np.float32:
        """The usual factor of the scores."""
        return np.float32(1) / np.float32(math.sqrt(self.size))


class DecoderLayers(Layers):
    def __init__(self, graph: _core.Graph, weights: Weights) -> None:
        super().__init__(graph, weights)
        self.ids = graph.add_input("input_ids", "int64", [_BATCH, _TOKENS])
        self._mask = self._causal(graph.add_input("attention_mask", "int64", [_BATCH, _ALL_TOKENS]))
        self.positions = graph.add_input("position_ids", "int64", [_BATCH, _TOKENS])
        self._presents: dict[str, Value] = {}

    def _causal(self, attention_mask: Value) -> Value:
        """What is added to the scores: 0 where a query may see a key, or else the lowest float."""
        op = self.op
        new, total = (op("Shape", x, start=1, end=2) for x in (self.ids, attention_mask))
        queries, keys = (
            op("Range", np.array(0), op("Squeeze", count), np.array(1)) for count in (new, total)
        )
        queries = op("Unsqueeze", op("Add", queries, op("Sub", total, new)), [1])
        is_real = op("Unsqueeze", op("Cast", attention_mask, to=ONNX_BOOL), [1, 2])
        is_visible = op("And", op("LessOrEqual", keys, queries), is_real)
        return op("Where", is_visible, np.array(0, np.float32), np.array(np.finfo(np.float32).min))

    def _with_past(self, name: str, x: Value, heads: Heads) -> Value:
        """Appends to a cache, whose ports have the heads before the tokens."""
        shape: list[int | str] = [_BATCH, heads.keys, "past_sequence_length", heads.size]
        past = self.graph.add_input(f"past_key_values.{name}", "float32", shape)
        present = self.op("Concat", past, self.op("Transpose", x, perm=[0, 2, 1, 3]), axis=2)
        self._presents[f"present.{name}"] = present
        return self.op("Transpose", present, perm=[0, 2, 1, 3])

    def attention(
        self, layer: int, query: Value, key: Value, value: Value, heads: Heads, scale: np.float32
    ) -> Value:
        """Takes [batch, tokens, heads, size], and gives [batch, tokens, heads * size]."""
        attended = self.op(
            "Attention",
            query,
            self._with_past(f"{layer}.key", key, heads),
            self._with_past(f"{layer}.value", value, heads),
            self._mask,
            name=f"attention.{layer}",
            scale=float(scale),
            group=heads.queries // heads.keys,
        )
        return self.op("Reshape", attended, [0, 0, heads.queries * heads.size])

    def add_outputs(self, logits: Value) -> None:
        self.graph.add_output("logits", logits, [_BATCH, _TOKENS, self.graph.shape(logits)[-1]])
        for name, present in self._presents.items():
            _, heads, _, size = self.graph.shape(present)
            self.graph.add_output(name, present, [_BATCH, heads, _ALL_TOKENS, size])
