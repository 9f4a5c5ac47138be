"""What every encoder has: the inputs and outputs of PyTorch's export, and attention both ways."""

import numpy as np

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.models.attention import Heads
from samebits.models.layers import ONNX_BOOL, ONNX_INT64, Layers, Value
from samebits.models.weights import Weights


class EncoderLayers(Layers):
    axes = ("batch", "tokens")

    def __init__(self, graph: _core.Graph, weights: Weights, takes_types: bool) -> None:
        super().__init__(graph, weights, has_traced_names=True)
        self.ids = graph.add_input("input_ids", "int64", self.axes)
        self.mask = graph.add_input("attention_mask", "int64", self.axes)
        if takes_types:
            self.type_ids = graph.add_input("token_type_ids", "int64", self.axes)
        else:
            self.type_ids = self.op("Mul", self.ids, np.array(0))
        self.places = self.count_up_to(self.ids)
        self._is_real = self.op("Unsqueeze", self.op("Cast", self.mask, to=ONNX_BOOL), [1, 2])

    def linear(
        self, module: str, x: Value, is_transposed: bool = True, has_bias: bool = True
    ) -> Value:
        """The bias must be there."""
        y = super().linear(module, x, is_transposed, has_bias)
        if has_bias and f"{module}.bias" not in self.weights:
            raise InvalidValueError(f"it has no float tensor '{module}.bias'")
        return y

    def positions_after(self, padding_id: int) -> Value:
        """RoBERTa counts the tokens that are not padding, from the padding's id on."""
        op, padding = self.op, np.array(padding_id)
        counts = op("Cast", op("Not", op("Equal", self.ids, padding)), to=ONNX_INT64)
        return op("Add", op("Mul", op("CumSum", counts, np.array(1)), counts), padding)

    def distances(self) -> Value:
        """[queries, keys]: the key's place less the query's."""
        return self.op("Sub", self.places, self.op("Unsqueeze", self.places, [1]))

    def score_mask(self, reach: int | None = None) -> Value:
        """A query sees the real keys, or only those that are at most `reach` places away."""
        if reach is None:
            return self.additive(self._is_real)
        is_near = self.op("LessOrEqual", self.op("Abs", self.distances()), np.array(reach))
        return self.additive(self.op("And", self._is_real, is_near))

    def attention(
        self, name: str, query: Value, key: Value, value: Value, heads: Heads, mask: Value
    ) -> Value:
        """Takes [batch, tokens, heads, size], and gives [batch, tokens, heads * size]."""
        scale = float(heads.scale(is_traced=True))
        attended = self.op("Attention", query, key, value, mask, name=name, scale=scale, group=1)
        return self.op("Reshape", attended, [0, 0, heads.queries * heads.size])

    def first_token(self, hidden: Value) -> Value:
        return self.op("Gather", hidden, np.array(0), axis=1)
