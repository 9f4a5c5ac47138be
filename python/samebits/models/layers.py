"""The layers that architectures are made of. Each adds its nodes to a graph.

A layer is named after its module in the checkpoint, and finds its weights under that name.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError
from samebits.models.checkpoint import Weights
from samebits.models.config import Config

# The number of a value in a graph.
Value = int
# ONNX's numbers for the types, which Cast takes.
ONNX_FLOAT32, ONNX_BOOL = 1, 9


class Layers:
    def __init__(self, graph: _core.Graph, weights: Weights) -> None:
        self.graph, self.weights = graph, weights

    def op(
        self, op: str, *inputs: Value | list[int] | Array, name: str = "", **attributes: Any
    ) -> Value:
        """Adds an operator with one output. An input that is a list or an array is a constant."""
        values = [
            x if isinstance(x, int) else self.graph.add_constant(np.asarray(x)) for x in inputs
        ]
        return self.graph.add_node(op, values, attributes, name)[0]

    def matrix(self, module: str, is_transposed: bool = False) -> Value:
        name = f"{module}.weight"
        shape = self.weights[name].shape
        if len(shape) != 2 or 0 in shape:
            raise InvalidValueError(f"the tensor '{name}' has shape {shape}; it must be a matrix")
        return self.graph.add_weight(self.weights[name], name, is_transposed)

    def vector(self, name: str) -> Value:
        return self.graph.add_constant(self.weights[name].dequantize(), name)

    def linear(
        self, module: str, x: Value, is_transposed: bool = True, has_bias: bool = True
    ) -> Value:
        """PyTorch stores weights transposed: [out, in]. A bias that the checkpoint lacks is 0."""
        y = self.op("MatMul", x, self.matrix(module, is_transposed), name=module)
        if not has_bias or f"{module}.bias" not in self.weights:
            return y
        return self.op("Add", y, self.vector(f"{module}.bias"), name=f"{module}/bias")

    def embedding(self, module: str, ids: Value) -> Value:
        return self.op("Gather", self.matrix(module), ids, name=module)

    def layer_norm(self, module: str, x: Value, epsilon: float) -> Value:
        gain, bias = self.vector(f"{module}.weight"), self.vector(f"{module}.bias")
        return self.op("LayerNormalization", x, gain, bias, name=module, epsilon=epsilon)

    def rms_norm(self, module: str, x: Value, epsilon: float) -> Value:
        return self.op("RmsNorm", x, self.vector(f"{module}.weight"), name=module, epsilon=epsilon)

    def split(self, x: Value, parts: int) -> list[Value]:
        """Cuts the last axis into equal parts."""
        return self.graph.add_node("Split", [x], {"axis": -1, "num_outputs": parts}, outputs=parts)

    def split_heads(self, x: Value, heads: int, size: int) -> Value:
        """From [batch, tokens, heads * size] to [batch, tokens, heads, size]."""
        if (width := self.graph.shape(x)[-1]) != heads * size:
            raise InvalidValueError(f"the sizes {width} and {heads * size} must be equal")
        return self.op("Reshape", x, [0, 0, heads, size])


Activation = Callable[[Layers, Value], Value]

_ACTIVATIONS: dict[str, Activation] = {
    "gelu": lambda net, x: net.op("Gelu", x, approximate="none"),
    **dict.fromkeys(
        ("gelu_fast", "gelu_new", "gelu_pytorch_tanh"),
        lambda net, x: net.op("Gelu", x, approximate="tanh"),
    ),
    "relu": lambda net, x: net.op("Relu", x),
    **dict.fromkeys(("silu", "swish"), lambda net, x: net.op("Mul", x, net.op("Sigmoid", x))),
}


def read_activation(config: Config, key: str, default: str) -> Activation:
    return _ACTIVATIONS[config.choice(key, _ACTIVATIONS, default)]
