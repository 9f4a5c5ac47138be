"""The layers that architectures are made of. Each adds its nodes to a graph.

A layer is named after its module in the checkpoint, and finds its weights under that name.
"""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError
from samebits.models.config import Config
from samebits.models.weights import Weights, is_plain

# The number of a value in a graph.
Value = int
# ONNX's numbers for the types, which Cast takes.
ONNX_FLOAT32, ONNX_INT64, ONNX_BOOL = 1, 7, 9
# The group product gives this many inputs a scale.
_GROUP = 32


def module_of(layer: str) -> str:
    """The module that a layer stands for; see Layers.name_of."""
    return ".".join(layer.split("/")[2:-1]) if layer.startswith("/") else layer


def input_tile_size(weight: _core.QTensor) -> int:
    """How many inputs share a scale beside a quantized weight, so that its product is exact."""
    size = min(weight.tile_size or weight.shape[1], weight.shape[1])
    is_in_blocks = _core.rule_format(weight.dtype, "the format").gguf_block > 0
    return _GROUP if is_in_blocks or size % _GROUP == 0 else size


class Layers:
    def __init__(self, graph: _core.Graph, weights: Weights, has_traced_names: bool) -> None:
        self.graph, self.weights = graph, weights
        self._has_traced_names = has_traced_names

    def op(
        self, op: str, *inputs: Value | list[int] | Array, name: str = "", **attributes: Any
    ) -> Value:
        """Adds an operator with one output. An input that is a list or an array is a constant."""
        values = [
            x if isinstance(x, int) else self.graph.add_constant(np.asarray(x)) for x in inputs
        ]
        return self.graph.add_node(op, values, attributes, name)[0]

    def name_of(self, module: str, op: str) -> str:
        """People's rules name an encoder's layers as PyTorch's exporter does."""
        path = re.sub(r"\.(?!\d)", "/", module)
        return f"/model/{path}/{op}" if self._has_traced_names else module

    def matrix(self, module: str, is_transposed: bool = False) -> Value:
        name = f"{module}.weight"
        shape = self.weights[name].shape
        if len(shape) != 2 or 0 in shape:
            raise InvalidValueError(f"the tensor '{name}' has shape {shape}; it must be a matrix")
        return self.graph.add_weight(self.weights[name], name, is_transposed)

    def vector(self, name: str) -> Value:
        return self.graph.add_constant(self.weights[name].dequantize(), name)

    def input_for(self, module: str, x: Value) -> Value:
        """A weight that is quantized already meets its input as integers."""
        name = f"{module}.weight"
        if is_plain(self.weights[name]):
            return x
        if (order := self.weights.input_order(name)) is not None:
            x = self.op("Gather", x, order, name=f"{module}/order", axis=-1)
        size = input_tile_size(self.weights[name])
        return self.op("RoundTiles", x, [size], name=f"{module}/quantize", scaling=0)

    def linear(
        self, module: str, x: Value, is_transposed: bool = True, has_bias: bool = True
    ) -> Value:
        """PyTorch stores weights transposed: [out, in]. A bias that the checkpoint lacks is 0."""
        is_turned = is_transposed or self.weights.has_outputs_first
        name = self.name_of(module, "MatMul" if len(self.graph.shape(x)) > 2 else "Gemm")
        weight = self.matrix(module, is_turned)
        y = self.op("MatMul", self.input_for(module, x), weight, name=name)
        if not has_bias or f"{module}.bias" not in self.weights:
            return y
        return self.op("Add", y, self.vector(f"{module}.bias"), name=f"{name}/bias")

    def embedding(self, module: str, ids: Value) -> Value:
        return self.op("Gather", self.matrix(module), ids, name=self.name_of(module, "Gather"))

    def layer_norm(self, module: str, x: Value, epsilon: float, has_bias: bool = True) -> Value:
        vectors = [self.vector(f"{module}.{part}") for part in ["weight", "bias"][: 1 + has_bias]]
        return self.op("LayerNormalization", x, *vectors, name=module, epsilon=epsilon)

    def rms_norm(self, module: str, x: Value, epsilon: float, offset: float = 0) -> Value:
        """`offset` is added to the stored gain."""
        name = f"{module}.weight"
        stored = self.weights[name].dequantize()
        gain = self.graph.add_constant(stored + np.float32(offset) if offset else stored, name)
        return self.op("RmsNorm", x, gain, name=module, epsilon=epsilon)

    def scaled(self, x: Value, factor: float) -> Value:
        return x if factor == 1 else self.op("Mul", x, np.array(factor, np.float32))

    def split(self, x: Value, *sizes: int) -> list[Value]:
        """Cuts the last axis into parts of these sizes."""
        parts = self.graph.add_constant(np.array(sizes))
        return self.graph.add_node("Split", [x, parts], {"axis": -1}, outputs=len(sizes))

    def split_evenly(self, x: Value, parts: int) -> list[Value]:
        return self.split(x, *[self.width(x) // parts] * parts)

    def width(self, x: Value) -> int:
        return self.graph.shape(x)[-1] or 0

    def split_heads(self, x: Value, heads: int, size: int) -> Value:
        """From [batch, tokens, heads * size] to [batch, tokens, heads, size]."""
        if (width := self.width(x)) != heads * size:
            raise InvalidValueError(f"the sizes {width} and {heads * size} must be equal")
        return self.op("Reshape", x, [0, 0, heads, size])

    def count_up_to(self, x: Value) -> Value:
        """0, 1 and so on for each token of x, which is [batch, tokens]."""
        count = self.op("Squeeze", self.op("Shape", x, start=1, end=2))
        return self.op("Range", np.array(0), count, np.array(1))

    def real_positions(self, mask: Value) -> Value:
        """Counts from each text's first real token, so padding on the left changes no byte."""
        op, zero = self.op, np.array(0)
        is_before = op("Equal", op("CumSum", mask, np.array(1)), zero)
        first = op("ReduceSum", op("Cast", is_before, to=ONNX_INT64), [1])
        return op("Max", op("Sub", self.count_up_to(mask), first), zero)

    def without_padding(self, positions: Value) -> Value:
        """With 0 at padded tokens, if the graph itself has numbered those."""
        return positions

    def additive(self, is_visible: Value) -> Value:
        """What is added to the scores: 0 where a query may see a key, or else the lowest float."""
        lowest = np.array(np.finfo(np.float32).min)
        return self.op("Where", is_visible, np.array(0, np.float32), lowest)

    def weighted_sum(self, hidden: Value, weights: Value) -> Value:
        """Over the tokens, of which `weights` is [batch, tokens]. Padding can then be skipped."""
        factors = self.op("Unsqueeze", self.op("Cast", weights, to=ONNX_FLOAT32), [2])
        return self.op("ReduceSum", self.op("Mul", hidden, factors), [1], keepdims=0)

    def add_output(self, name: str, x: Value, *free_axes: str) -> None:
        self.graph.add_output(name, x, [*free_axes, *self.graph.shape(x)[len(free_axes) :]])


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
