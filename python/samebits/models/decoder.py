"""What every language model has: Optimum's inputs and outputs, and causal attention to a cache."""

import math
from collections.abc import Container
from dataclasses import dataclass

import numpy as np

from samebits import _core
from samebits._base.errors import ModelError
from samebits.models.checkpoint import Weights
from samebits.models.config import Config
from samebits.models.layers import ONNX_BOOL, Layers, Value

_HEAD = "lm_head"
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


def sliding_window_size(config: Config) -> int | None:
    is_used = config.flag("use_sliding_window", "use_sliding_window" not in config)
    return config.count("sliding_window") if is_used and config.get("sliding_window") else None


@dataclass(frozen=True)
class SlidingWindow:
    """In these layers a token sees only the last `size` tokens, itself among them."""

    size: int | None = None
    layers: Container[int] = ()

    @classmethod
    def read(cls, config: Config, layers: int, first_layer: int) -> "SlidingWindow":
        """Without layer_types, the layers from `first_layer` on have the window."""
        size = sliding_window_size(config)
        if config.get("layer_types") is None:
            return cls(size, range(first_layer, layers))
        types = config.texts("layer_types")
        allowed = ["full_attention", *["sliding_attention"] * bool(size)]
        if len(types) != layers or not set(types) <= set(allowed):
            reason = "" if size else ", since no sliding_window is in use"
            raise config.wrong(
                "layer_types", f"{' or '.join(allowed)} for each of {layers} layers{reason}"
            )
        return cls(size, {layer for layer, kind in enumerate(types) if kind != "full_attention"})


class DecoderLayers(Layers):
    """Unless the graph `generates`, it has no cache and no head, and serves as an encoder."""

    def __init__(self, graph: _core.Graph, weights: Weights, generates: bool) -> None:
        super().__init__(graph, weights)
        self._generates = generates
        self.ids = graph.add_input("input_ids", "int64", [_BATCH, _TOKENS])
        seen = _ALL_TOKENS if generates else _TOKENS
        self._find_visible(graph.add_input("attention_mask", "int64", [_BATCH, seen]))
        self._masks: dict[int | None, Value] = {None: self._additive(self._is_visible)}
        if generates:
            self.positions = graph.add_input("position_ids", "int64", [_BATCH, _TOKENS])
        else:
            self.positions = self.op("Unsqueeze", self._keys, [0])
        self._presents: dict[str, Value] = {}
        self._tied_table: Value | None = None

    def _find_visible(self, attention_mask: Value) -> None:
        """Numbers the queries and the keys. A query may see the real keys up to its own."""
        op = self.op
        new, total = (op("Shape", x, start=1, end=2) for x in (self.ids, attention_mask))
        queries, self._keys = (
            op("Range", np.array(0), op("Squeeze", count), np.array(1)) for count in (new, total)
        )
        self._queries = op("Unsqueeze", op("Add", queries, op("Sub", total, new)), [1])
        is_real = op("Unsqueeze", op("Cast", attention_mask, to=ONNX_BOOL), [1, 2])
        self._is_visible = op("And", op("LessOrEqual", self._keys, self._queries), is_real)

    def _additive(self, is_visible: Value) -> Value:
        """What is added to the scores: 0 where a query may see a key, or else the lowest float."""
        lowest = np.array(np.finfo(np.float32).min)
        return self.op("Where", is_visible, np.array(0, np.float32), lowest)

    def _mask(self, window: int | None) -> Value:
        if window not in self._masks:
            op = self.op
            is_near = op("Greater", self._keys, op("Sub", self._queries, np.array(window)))
            self._masks[window] = self._additive(op("And", self._is_visible, is_near))
        return self._masks[window]

    def token_embedding(self, module: str, is_tied: bool) -> Value:
        """As in transformers, either tensor of a tied pair serves for both, unless they differ."""
        shares = is_tied and self.weights.tie(f"{module}.weight", f"{_HEAD}.weight")
        table = self.matrix(module)
        self._tied_table = table if shares else None
        return self.op("Gather", table, self.ids, name=module)

    def _with_past(self, name: str, x: Value, heads: Heads) -> Value:
        """Appends to a cache, whose ports have the heads before the tokens."""
        if not self._generates:
            return x
        shape: list[int | str] = [_BATCH, heads.keys, "past_sequence_length", heads.size]
        past = self.graph.add_input(f"past_key_values.{name}", "float32", shape)
        present = self.op("Concat", past, self.op("Transpose", x, perm=[0, 2, 1, 3]), axis=2)
        self._presents[f"present.{name}"] = present
        return self.op("Transpose", present, perm=[0, 2, 1, 3])

    def attention(
        self,
        layer: int,
        query: Value,
        key: Value,
        value: Value,
        heads: Heads,
        scale: np.float32,
        window: int | None = None,
    ) -> Value:
        """Takes [batch, tokens, heads, size], and gives [batch, tokens, heads * size]."""
        attended = self.op(
            "Attention",
            query,
            self._with_past(f"{layer}.key", key, heads),
            self._with_past(f"{layer}.value", value, heads),
            self._mask(window),
            name=f"attention.{layer}",
            scale=float(scale),
            group=heads.queries // heads.keys,
        )
        return self.op("Reshape", attended, [0, 0, heads.queries * heads.size])

    def head(self, module: str, hidden: Value) -> Value:
        table = self._tied_table
        weight = self.matrix(module, True) if table is None else self.graph.add_transposed(table)
        return self.op("MatMul", hidden, weight, name=module)

    def add_outputs(self, hidden: Value) -> None:
        if not self._generates:
            width = self.graph.shape(hidden)[-1]
            self.graph.add_output("last_hidden_state", hidden, [_BATCH, _TOKENS, width])
            return
        logits = self.head(_HEAD, hidden)
        self.graph.add_output("logits", logits, [_BATCH, _TOKENS, self.graph.shape(logits)[-1]])
        for name, present in self._presents.items():
            _, heads, _, size = self.graph.shape(present)
            self.graph.add_output(name, present, [_BATCH, heads, _ALL_TOKENS, size])
