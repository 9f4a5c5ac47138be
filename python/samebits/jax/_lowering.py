"""Adds a jaxpr's equations to an ONNX graph. What needs no input is computed at once."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.extend import core

from samebits import _core
from samebits.jax import _ffi as ffi
from samebits.jax._onnx_graph import OnnxGraph, Value
from samebits.jax._onnx_rules import RULES, UnsupportedError, conv_input
from samebits.rules.rule import QtRule
from samebits.training.conversion import naming
from samebits.training.exports import without_cropping
from samebits.training.product import Product

# The primitives that only call a jaxpr, and the parameter that holds it.
_CALLS = {
    "closed_call": "call_jaxpr",
    "custom_jvp_call": "call_jaxpr",
    "custom_vjp_call": "call_jaxpr",
    "checkpoint": "jaxpr",
    "remat2": "jaxpr",
    "jit": "jaxpr",
}
_LONGEST_SCAN = 4096


def _is_constant(x: Any) -> bool:
    return not isinstance(x, Value | UnsupportedError)


def _product(
    g: OnnxGraph, name: str, layer: Any, x: Any, shape: Any, geometry: Sequence[int]
) -> Any:
    """In the canonical form."""
    if len(shape) == 2:
        return g.layer(_core.LayerUse(name, layer, None, {}, False), x)
    strides, dilations, spreads, before, after = (geometry[1 + field :: 5] for field in range(5))
    first = [0, len(shape) - 1, *range(1, len(shape) - 1)]
    pads, skipped = zip(*map(without_cropping, before, after, strides), strict=True)
    x, ends = conv_input(g, g.transpose(x, first), [shape[axis] for axis in first], pads, spreads)
    conv: dict[str, Any] = {
        "strides": strides,
        "dilations": dilations,
        "group": geometry[0],
        "pads": ends,
    }
    y = g.transpose(g.layer(_core.LayerUse(name, layer, None, conv, False), x), np.argsort(first))
    if min(*before, *after) >= 0:
        return y
    sizes = Product(QtRule(), tuple(geometry), shape, tuple(layer.shape)).output_shape()[1:-1]
    limits = g.sizes([start + size for start, size in zip(skipped, sizes, strict=True)])
    return g.node("Slice", y, skipped, limits, first[2:])


def _trained_product(g: OnnxGraph, given: dict[str, Any], own: dict[str, Any], shape: Any) -> Any:
    """A quantized product that the model calls by itself."""
    rhs, ends, geometry = given["rhs"], given.get("act_range"), own["geometry"]
    if not (_is_constant(rhs) and _is_constant(ends) and geometry):
        raise UnsupportedError("of a quantized product whose weight or range depends on the input")
    stack = (
        np.asarray(rhs)[None] if len(shape) > 2 else np.asarray(rhs.mT if own["layout"] else rhs)
    )
    name, rows = f"product{len(g.uses)}", stack.reshape(-1, *stack.shape[2:])
    with naming(name, "export"):
        rule = _core.Rule.from_text(own["rule"])
        source = _core.FloatLayer(
            "", rule, rows, None if ends is None else np.asarray(ends), False, False
        )
        layers = list(map(_core.StoredLayer, _core.freeze_layers(source, len(stack))))
    x, sizes = given["lhs"], given.get("sizes")
    if sizes is None:
        parts = (
            [x]
            if len(layers) == 1
            else g.node("Split", x, outputs=len(layers), num_outputs=len(layers))
        )
        each = zip(layers, parts, strict=True)
        return g.node(
            "Concat", *(_product(g, name, *pair, shape, geometry) for pair in each), axis=0
        )
    # Every matrix takes every row, and the row keeps its own group's.
    places = g.node("Unsqueeze", g.node("Range", 0, g.node("Squeeze", g.sizes(shape[:1])), 1), [1])
    limits, output = g.node("CumSum", g.cast(sizes, "int64"), 0), np.float32(0)
    for index, layer in reversed(list(enumerate(layers))):
        is_own = g.node("Less", places, g.node("Gather", limits, index))
        output = g.node("Where", is_own, _product(g, name, layer, x, shape, geometry), output)
    return output


def _step(g: OnnxGraph, equation: Any, *inputs: Any) -> Any:
    """A call of the core."""
    if equation.params["target_name"] != ffi.TARGET:
        raise UnsupportedError(f"of {equation.params['target_name']}")
    own: Any = {
        name: x if isinstance(x, str) else x.val.tolist()
        for name, x in equation.params["attributes"]
    }
    given = dict(zip(own["inputs"].split(), inputs, strict=True))
    shapes = dict(zip(given, (x.aval.shape for x in equation.invars), strict=True))
    if own["step"] == "require":
        return given["x"]
    if own["step"] == "forward":
        unused = [UnsupportedError("of what a backward pass needs")] * (len(equation.outvars) - 1)
        return [_trained_product(g, given, own, shapes["lhs"]), *unused]
    if own["step"] not in ("packed_rows", "packed_product") or not _is_constant(given["packed"]):
        raise UnsupportedError(f"of samebits' step {own['step']}")
    layer = _core.StoredLayer(np.asarray(given["packed"]))
    if own["step"] == "packed_rows":
        return g.layer(
            _core.LayerUse(own["name"], layer, None, {}, True), g.cast(given["x"], "int64")
        )
    return _product(g, own["name"], layer, given["x"], shapes["x"], own["geometry"])


def _scan(g: OnnxGraph, equation: Any, inputs: Sequence[Any]) -> list[Any]:
    """It is unrolled, so that each step's weights are constants."""
    own, length = equation.params, equation.params["length"]
    if not isinstance(length, int) or not 0 < length <= _LONGEST_SCAN:
        raise UnsupportedError(f"with a length ({length}) that is not from 1 to {_LONGEST_SCAN}")
    fixed, carried = own["num_consts"], own["num_carry"]
    carry, steps, order = inputs[fixed : fixed + carried], [], -1 if own["reverse"] else 1
    for index in range(length)[::order]:
        slices = [
            x[index] if _is_constant(x) else g.node("Gather", x, index)
            for x in inputs[fixed + carried :]
        ]
        outputs = lower(g, own["jaxpr"], [*inputs[:fixed], *carry, *slices])
        carry = outputs[:carried]
        steps.append(outputs[carried:])

    def stacked(values: Sequence[Any]) -> Any:
        if failed := [x for x in values if isinstance(x, UnsupportedError)]:
            return failed[0]
        if all(map(_is_constant, values)):
            return jax.numpy.stack(values)
        return g.node("Concat", *(g.node("Unsqueeze", x, [0]) for x in values), axis=0)

    return [*carry, *map(stacked, zip(*steps[::order], strict=True))]


def _is_known(equation: Any, inputs: Sequence[Any]) -> bool:
    sizes = [size for x in equation.outvars for size in x.aval.shape]
    has_symbols = any(map(jax.export.is_symbolic_dim, [*sizes, *jax.tree.leaves(equation.params)]))
    return all(map(_is_constant, inputs)) and not has_symbols


def _equation(g: OnnxGraph, equation: Any, inputs: Sequence[Any]) -> Any:
    name, own = equation.primitive.name, equation.params
    if name in _CALLS:
        return lower(g, own[_CALLS[name]], inputs)
    if failed := [x for x in inputs if isinstance(x, UnsupportedError)]:
        return [failed[0]] * len(equation.outvars)
    if name == "cond" and _is_constant(inputs[0]):
        return lower(g, own["branches"][int(inputs[0])], inputs[1:])
    try:
        if name == "scan":
            return _scan(g, equation, inputs)
        if _is_known(equation, inputs):
            return equation.primitive.bind(*inputs, **own)
        if name != "ffi_call" and name not in RULES:
            raise UnsupportedError("")
        return RULES.get(name, _step)(g, equation, *inputs)
    except UnsupportedError as error:
        return [UnsupportedError(f"{name} {error}".strip())] * len(equation.outvars)


def lower(g: OnnxGraph, jaxpr: Any, inputs: Sequence[Any]) -> list[Any]:
    """The outputs. One that needs what ONNX lacks is an UnsupportedError, which is not raised."""
    constants = getattr(jaxpr, "consts", ())
    jaxpr = getattr(jaxpr, "jaxpr", jaxpr)
    values = dict(zip((*jaxpr.constvars, *jaxpr.invars), (*constants, *inputs), strict=True))

    def read(x: Any) -> Any:
        return np.asarray(x.val, x.aval.dtype) if isinstance(x, core.Literal) else values[x]

    for equation in jaxpr.eqns:
        results = _equation(g, equation, list(map(read, equation.invars)))
        values.update(
            zip(
                equation.outvars,
                results if isinstance(results, list | tuple) else [results],
                strict=True,
            )
        )
    return list(map(read, jaxpr.outvars))
