"""What every language model has: Optimum's inputs and outputs, and causal attention to a cache."""

import numpy as np

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.models.attention import Heads
from samebits.models.layers import ONNX_BOOL, ONNX_INT64, Layers, Value
from samebits.models.weights import Weights

HEAD = "lm_head"
_ALL_TOKENS = "total_sequence_length"


class DecoderLayers(Layers):
    """Unless the graph `generates`, it has no cache, and serves as an encoder."""

    def __init__(self, graph: _core.Graph, weights: Weights, generates: bool) -> None:
        super().__init__(graph, weights, has_traced_names=not generates)
        self.generates = generates
        self.axes = ("batch_size", "sequence_length") if generates else ("batch", "tokens")
        self.ids = graph.add_input("input_ids", "int64", self.axes)
        seen = (self.axes[0], _ALL_TOKENS) if generates else self.axes
        self._mask_input = graph.add_input("attention_mask", "int64", seen)
        self._find_visible()
        self._masks: dict[int | None, Value] = {None: self.additive(self._is_visible)}
        if generates:
            self.positions = graph.add_input("position_ids", "int64", self.axes)
        else:
            self.positions = self.real_positions(self._mask_input)
        self._presents: dict[str, Value] = {}
        self._tied: tuple[str, Value] | None = None

    def _find_visible(self) -> None:
        """Numbers the queries and the keys. A query may see the real keys up to its own."""
        op = self.op
        new, total = (op("Shape", x, start=1, end=2) for x in (self.ids, self._mask_input))
        queries, self._keys = map(self.count_up_to, (self.ids, self._mask_input))
        self._queries = op("Unsqueeze", op("Add", queries, op("Sub", total, new)), [1])
        is_real = op("Unsqueeze", op("Cast", self._mask_input, to=ONNX_BOOL), [1, 2])
        self._is_visible = op("And", op("LessOrEqual", self._keys, self._queries), is_real)

    def without_padding(self, positions: Value) -> Value:
        return positions if self.generates else self.op("Mul", positions, self._mask_input)

    def _mask(self, window: int | None) -> Value:
        if window not in self._masks:
            op = self.op
            is_near = op("Greater", self._keys, op("Sub", self._queries, np.array(window)))
            self._masks[window] = self.additive(op("And", self._is_visible, is_near))
        return self._masks[window]

    def token_embedding(self, module: str, is_tied: bool) -> Value:
        """As in transformers, either tensor of a tied pair serves for both, unless they differ."""
        shares = is_tied and self.weights.tie(f"{module}.weight", f"{HEAD}.weight")
        table = self.matrix(module)
        self._tied = (module, table) if shares else None
        return self.op("Gather", table, self.ids, name=self.name_of(module, "Gather"))

    def _with_past(self, name: str, x: Value, heads: Heads) -> Value:
        """Appends to a cache, whose ports have the heads before the tokens."""
        if not self.generates:
            return x
        shape: list[int | str] = [self.axes[0], heads.keys, "past_sequence_length", heads.size]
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
        cap: float | None = None,
    ) -> Value:
        """Takes [batch, tokens, heads, size], and gives [batch, tokens, heads * size].

        A token sees the last `window` tokens, itself among them. Scores stay within ±`cap`.
        """
        capped = {"is_capped": 1, "inner_scale": float(scale) / cap, "scale": cap} if cap else {}
        attended = self.op(
            "Attention",
            query,
            self._with_past(f"{layer}.key", key, heads),
            self._with_past(f"{layer}.value", value, heads),
            self._mask(window),
            name=f"attention.{layer}",
            group=heads.queries // heads.keys,
            **(capped or {"scale": float(scale)}),
        )
        return self.op("Reshape", attended, [0, 0, heads.queries * heads.size])

    def head(self, hidden: Value) -> Value:
        if self._tied is None:
            return self.linear(HEAD, hidden, has_bias=False)
        module, table = self._tied
        weight = self.graph.add_transposed(table)
        return self.op("MatMul", self.input_for(module, hidden), weight, name=HEAD)

    def head_for(self, tokens: tuple[int, ...], hidden: Value) -> Value:
        """Only these tokens' logits, of [batch, size]. They are no layer, and so stay in float."""
        name = f"{self._tied[0] if self._tied else HEAD}.weight"
        table = self.weights[name]
        if max(tokens) >= table.shape[0] or self.weights.input_order(name) is not None:
            raise InvalidValueError(f"'{name}' has no plain row for the token {max(tokens)}")
        rows = np.concatenate([table.rows(token, 1).dequantize() for token in tokens])
        products = self.op("Mul", self.op("Unsqueeze", hidden, [1]), rows)
        return self.op("ReduceSum", products, [2], keepdims=0)

    def last_token(self, hidden: Value, padding_id: int | None = None) -> Value:
        """Of each text, as [batch, size]. As in transformers, a token `padding_id` is not it."""
        op = self.op
        is_real = op("Cast", self._mask_input, to=ONNX_BOOL)
        if padding_id is not None:
            is_real = op("And", is_real, op("Not", op("Equal", self.ids, np.array(padding_id))))
        last = op("ReduceMax", op("Mul", op("Cast", is_real, to=ONNX_INT64), self._keys), [1])
        return self.weighted_sum(hidden, op("Equal", self._keys, last))

    def add_logits(self, logits: Value) -> None:
        """With the cache's outputs."""
        self.add_output("logits", logits, *self.axes)
        for name, present in self._presents.items():
            _, heads, _, size = self.graph.shape(present)
            self.graph.add_output(name, present, [self.axes[0], heads, _ALL_TOKENS, size])
