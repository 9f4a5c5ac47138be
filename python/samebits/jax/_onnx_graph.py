"""An ONNX graph under construction, for values that are constants, or whose sizes are symbolic."""

import ast
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from samebits import _core
from samebits.training.exports import OPSET, STAND_IN, STAND_IN_DOMAIN

_SIZE_OPERATORS = {
    ast.Add: "Add",
    ast.Sub: "Sub",
    ast.Mult: "Mul",
    ast.Pow: "Pow",
    "floordiv": "Div",
    "mod": "Mod",
    "max": "Max",
    "min": "Min",
}


@dataclass(frozen=True)
class Value:
    """The output of a node, or an input. Anything else that a node reads is a constant."""

    name: str


def onnx_type(dtype: Any) -> int:
    return int(helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))


class OnnxGraph:
    def __init__(self) -> None:
        self.uses: list[_core.LayerUse] = []
        self._nodes: list[Any] = []
        self._inputs: list[Any] = []
        self._constants: dict[str, Any] = {}
        self._sizes: dict[str, Value] = {}

    def _name_of(self, x: Any) -> str:
        if x is None or isinstance(x, Value):
            return "" if x is None else x.name
        name = f"constant{len(self._constants)}"
        self._constants[name] = np.array(x, np.int64) if isinstance(x, list | tuple | int) else x
        return name

    def node(self, op: str, *inputs: Any, outputs: int = 1, **attributes: Any) -> Any:
        """A list or an integer among the inputs is a constant of int64."""
        names = [f"{op}{len(self._nodes)}.{index}" for index in range(outputs)]
        self._nodes.append(
            helper.make_node(op, list(map(self._name_of, inputs)), names, **attributes)
        )
        return Value(names[0]) if outputs == 1 else list(map(Value, names))

    def layer(self, use: _core.LayerUse, x: Any) -> Any:
        self.uses.append(use)
        return self.node(STAND_IN, x, domain=STAND_IN_DOMAIN, number=len(self.uses) - 1)

    def input(self, name: str, aval: Any) -> Value:
        self._inputs.append(_port(name, aval))
        for axis, size in enumerate(aval.shape):
            if not isinstance(size, int) and str(size) not in self._sizes:
                self._sizes[str(size)] = self.node("Shape", Value(name), start=axis, end=axis + 1)
        return Value(name)

    def _size_of(self, term: Any) -> Any:
        if isinstance(term, ast.Constant):
            return [term.value]
        if isinstance(term, ast.Name):
            return self._sizes[term.id]
        if isinstance(term, ast.UnaryOp):
            return self.node("Neg", self._size_of(term.operand))
        is_call = isinstance(term, ast.Call)
        op, operands = (
            (term.func.id, term.args) if is_call else (type(term.op), (term.left, term.right))
        )
        return self.node(_SIZE_OPERATORS[op], *map(self._size_of, operands))

    def sizes(self, shape: Sequence[Any]) -> Any:
        """A list of int64. JAX prints a symbolic size as an expression of the inputs' sizes."""
        if all(isinstance(size, int | np.integer) for size in shape):
            return list(shape)
        terms = [ast.parse(str(size).replace("^", "**"), mode="eval").body for size in shape]
        return self.node("Concat", *map(self._size_of, terms), axis=0)

    def reshape(self, x: Any, shape: Sequence[Any]) -> Any:
        """One size that varies is left for the runtime to find, which keeps the graph simple."""
        varying = [size for size in shape if not isinstance(size, int)]
        if len(varying) == 1 and 0 not in shape:
            shape = [size if isinstance(size, int) else -1 for size in shape]
        return self.node("Reshape", x, self.sizes(shape), allowzero=int(0 in shape))

    def transpose(self, x: Any, order: Any) -> Any:
        is_same = list(order) == sorted(order)
        return x if is_same else self.node("Transpose", x, perm=[int(axis) for axis in order])

    def cast(self, x: Any, dtype: Any) -> Any:
        return self.node("Cast", x, to=onnx_type(dtype))

    def model(self, outputs: Sequence[tuple[str, Any, Any]]) -> Any:
        """Each output is a name, a value and its shape with its dtype."""
        nodes = [helper.make_node("Identity", [self._name_of(x)], [name]) for name, x, _ in outputs]
        needed = {node.input[0] for node in nodes}
        for node in reversed(self._nodes):
            if needed.intersection(node.output):
                needed.update(node.input)
                nodes.append(node)
        constants = [
            numpy_helper.from_array(np.asarray(x), name)
            for name, x in self._constants.items()
            if name in needed
        ]
        ports = [_port(name, aval) for name, _, aval in outputs]
        graph = helper.make_graph(nodes[::-1], "jax", self._inputs, ports, constants)
        opsets = [helper.make_opsetid("", OPSET), helper.make_opsetid(STAND_IN_DOMAIN, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)


def _port(name: str, aval: Any) -> onnx.ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in aval.shape]
    return helper.make_tensor_value_info(name, onnx_type(aval.dtype), shape)
