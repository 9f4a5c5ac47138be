"""JAX's primitives in ONNX's operators.

A rule takes the graph, the equation and its inputs, and returns the output or a list of them.
"""

import string
from collections.abc import Callable, Sequence
from functools import partial, reduce
from typing import Any

import numpy as np

from samebits.jax._onnx_graph import OnnxGraph
from samebits.training import linear_codes

Rule = Callable[..., Any]


class UnsupportedError(Exception):
    """The message says what about the primitive has no counterpart."""


def _require(holds: object, otherwise: str) -> None:
    if not holds:
        raise UnsupportedError(otherwise)


def _shape(equation: Any, index: int = 0) -> tuple[Any, ...]:
    return tuple(equation.invars[index].aval.shape)


def _result(equation: Any) -> Any:
    return equation.outvars[0].aval


def _number(equation: Any, value: float) -> Any:
    return np.array(value, equation.invars[0].aval.dtype)


def _power(g: OnnxGraph, equation: Any, x: Any) -> Any:
    exponent = equation.params["y"]
    product = (
        reduce(partial(g.node, "Mul"), [x] * abs(exponent))
        if exponent
        else g.node("Pow", x, _number(equation, 0))
    )
    return g.node("Reciprocal", product) if exponent < 0 else product


def _select(g: OnnxGraph, equation: Any, which: Any, *cases: Any) -> Any:
    _require(equation.invars[0].aval.dtype == bool, "by an integer")
    return g.node("Where", which, cases[1], cases[0])


def _broadcast(g: OnnxGraph, equation: Any, x: Any) -> Any:
    shape, kept = _result(equation).shape, equation.params["broadcast_dimensions"]
    new = [axis for axis in range(len(shape)) if axis not in kept]
    x = g.node("Unsqueeze", x, new) if new else x
    own = dict(zip(kept, _shape(equation), strict=True))
    sizes = [1 if own.get(axis, 1) == size else size for axis, size in enumerate(shape)]
    return x if all(size == 1 for size in sizes) else g.node("Expand", x, g.sizes(sizes))


def _reshape(g: OnnxGraph, equation: Any, x: Any) -> Any:
    return g.reshape(
        g.transpose(x, equation.params.get("dimensions") or ()), _result(equation).shape
    )


def _slice(g: OnnxGraph, equation: Any, x: Any) -> Any:
    own, rank = equation.params, len(_shape(equation))
    ends = g.sizes(own["start_indices"]), g.sizes(own["limit_indices"])
    return g.node("Slice", x, *ends, list(range(rank)), list(own["strides"] or [1] * rank))


def _dynamic_slice(g: OnnxGraph, equation: Any, x: Any, *starts: Any) -> Any:
    return _slice_at(g, equation, x, starts, _result(equation).shape)


def _slice_at(g: OnnxGraph, equation: Any, x: Any, starts: Sequence[Any], shape: Any) -> Any:
    sizes = g.sizes(shape)
    first = g.node("Concat", *(g.node("Reshape", g.cast(x, "int64"), [1]) for x in starts), axis=0)
    room = g.node("Sub", g.sizes(_shape(equation)), sizes)
    first = g.node("Max", g.node("Min", first, room), [0])
    return g.node("Slice", x, first, g.node("Add", first, sizes))


def padded(g: OnnxGraph, x: Any, shape: Sequence[Any], config: Sequence[Any], value: Any) -> Any:
    """As jax.lax.pad: each axis has padding before, after, and between its elements."""
    shape = list(shape)
    for axis, (_, _, between) in enumerate(config):
        if between:
            x = g.node("Pad", g.node("Unsqueeze", x, [axis + 1]), [0, between], value, [axis + 1])
            shape[axis] *= between + 1
            x = g.reshape(x, shape)
    pads = [before for before, _, _ in config] + [after - between for _, after, between in config]
    return g.node("Pad", x, g.sizes(pads), value) if any(pad != 0 for pad in pads) else x


def _reduction(op: str, g: OnnxGraph, equation: Any, x: Any) -> Any:
    axes, is_bool = list(equation.params["axes"]), _result(equation).dtype == bool
    y = g.node(op, g.cast(x, "int32") if is_bool else x, axes, keepdims=0, noop_with_empty_axes=1)
    return g.cast(y, bool) if is_bool else y


def _place_of(op: str, g: OnnxGraph, equation: Any, x: Any) -> Any:
    place = g.node(op, x, axis=equation.params["axes"][0], keepdims=0)
    return g.cast(place, _result(equation).dtype)


def _iota(g: OnnxGraph, equation: Any) -> Any:
    result, axis = _result(equation), equation.params["dimension"]
    count = g.node("Squeeze", g.sizes(result.shape[axis : axis + 1]))
    steps = g.node("Reshape", g.node("Range", 0, count, 1), [-1, *[1] * (result.ndim - 1 - axis)])
    return g.node("Expand", g.cast(steps, result.dtype), g.sizes(result.shape))


def _dot_general(g: OnnxGraph, equation: Any, lhs: Any, rhs: Any) -> Any:
    (lhs_depth, rhs_depth), (lhs_batch, rhs_batch) = equation.params["dimension_numbers"]
    left = list(string.ascii_lowercase[: len(_shape(equation))])
    right = list(string.ascii_uppercase[: len(_shape(equation, 1))])
    if (len(right), tuple(lhs_depth), tuple(rhs_depth), len(lhs_batch)) == (
        2,
        (len(left) - 1,),
        (0,),
        0,
    ):
        return g.node("MatMul", lhs, rhs)
    for own, other in zip((*lhs_depth, *lhs_batch), (*rhs_depth, *rhs_batch), strict=True):
        right[other] = left[own]
    result = [left[axis] for axis in lhs_batch] + [
        x for x in left + right if (x in left) != (x in right)
    ]
    return g.node(
        "Einsum", lhs, rhs, equation=f"{''.join(left)},{''.join(right)}->{''.join(result)}"
    )


def conv_input(
    g: OnnxGraph, x: Any, shape: Sequence[Any], pads: Any, spreads: Any
) -> tuple[Any, list[int]]:
    """x has its channels first. It gets its gaps, and the padding that a Conv node cannot add."""
    if all(isinstance(end, int) and end >= 0 for pair in pads for end in pair) and set(spreads) == {
        1
    }:
        return x, [pair[end] for end in (0, 1) for pair in pads]
    config = [(0, 0, 0)] * 2 + [
        (*pair, spread - 1) for pair, spread in zip(pads, spreads, strict=True)
    ]
    return padded(g, x, shape, config, np.float32(0)), [0, 0] * len(pads)


def _conv(g: OnnxGraph, equation: Any, lhs: Any, rhs: Any) -> Any:
    own = equation.params
    _require(own["batch_group_count"] == 1, "with batch_group_count")
    images, filters, result = own["dimension_numbers"]
    shape = [_shape(equation)[axis] for axis in images]
    x, pads = conv_input(g, g.transpose(lhs, images), shape, own["padding"], own["lhs_dilation"])
    steps = {"strides": own["window_strides"], "dilations": own["rhs_dilation"]}
    y = g.node(
        "Conv", x, g.transpose(rhs, filters), pads=pads, group=own["feature_group_count"], **steps
    )
    return g.transpose(y, np.argsort(result))


def _pool(op: str, g: OnnxGraph, equation: Any, x: Any) -> Any:
    own = equation.params
    window, strides, pads = own["window_dimensions"], own["window_strides"], own["padding"]
    still = [
        axis
        for axis in range(len(window))
        if (window[axis], strides[axis], pads[axis]) == (1, 1, (0, 0))
    ]
    _require(len(still) > 1 and len(window) > 2, "without an axis of samples and one of channels")
    _require({*own["base_dilation"], *own["window_dilation"]} == {1}, "with dilation")
    space = [axis for axis in range(len(window)) if axis not in (still[0], still[-1])]
    order = [still[0], still[-1], *space]
    options: dict[str, Any] = {
        "kernel_shape": [window[axis] for axis in space],
        "strides": [strides[axis] for axis in space],
        "pads": [pads[axis][end] for end in (0, 1) for axis in space],
    }
    if op == "MaxPool":
        return g.transpose(g.node(op, g.transpose(x, order), **options), np.argsort(order))
    means = g.node(op, g.transpose(x, order), count_include_pad=1, **options)
    return g.transpose(g.node("Mul", means, _number(equation, np.prod(window))), np.argsort(order))


def _gather(g: OnnxGraph, equation: Any, x: Any, indices: Any) -> Any:
    """With several indices, each axis must be taken whole, or one element at a time."""
    numbers, sizes = equation.params["dimension_numbers"], equation.params["slice_sizes"]
    shape, places = _shape(equation), _shape(equation, 1)[:-1]
    if not places:  # this is how JAX slices an array whose sizes are free
        at = {axis: g.node("Gather", indices, i) for i, axis in enumerate(numbers.start_index_map)}
        starts = [at.get(axis, 0) for axis in range(len(shape))]
        return g.reshape(_slice_at(g, equation, x, starts, sizes), _result(equation).shape)
    batch, own_batch = numbers.operand_batching_dims, numbers.start_indices_batching_dims
    picked = [*batch, *numbers.start_index_map]
    rest = [axis for axis in range(len(shape)) if axis not in picked]
    is_plain = all(sizes[axis] == 1 for axis in picked) and all(sizes[x] == shape[x] for x in rest)
    _require(is_plain, "of slices")
    order = [*own_batch, *(axis for axis in range(len(places)) if axis not in own_batch)]
    x, indices = (
        g.transpose(x, picked + rest),
        g.transpose(g.cast(indices, "int64"), [*order, len(places)]),
    )
    if len(picked) == 1:
        y = g.node("Gather", x, g.node("Squeeze", indices, [-1]))
    else:
        y = g.node("GatherND", x, indices, batch_dims=len(batch))
    # y has the indices' axes in `order`, and then `rest`. Picked axes that stay have the size 1.
    staying = [
        axis for axis in range(len(shape)) if axis not in (*numbers.collapsed_slice_dims, *batch)
    ]
    targets = dict(zip(staying, numbers.offset_dims, strict=True))
    free = [axis for axis in range(_result(equation).ndim) if axis not in numbers.offset_dims]
    y = g.transpose(
        y, np.argsort([free[axis] for axis in order] + [targets.get(x, -1) for x in rest])
    )
    return g.reshape(y, _result(equation).shape)


def _top_k(g: OnnxGraph, equation: Any, x: Any) -> Any:
    axis = equation.params.get("axis", -1)
    values, places = g.node("TopK", x, [equation.params["k"]], outputs=2, axis=axis)
    return [values, g.cast(places, "int32")]


def _codes(op: str, g: OnnxGraph, equation: Any, x: Any, scale: Any, zero_point: Any) -> Any:
    shape = np.broadcast_shapes(_shape(equation, 1), _shape(equation, 2))
    _require(sum(size > 1 for size in shape) < 2, "with parameters along two axes")
    count, container = (
        int(np.prod(shape)),
        (_result(equation) if op[0] == "Q" else equation.invars[0].aval).dtype,
    )
    parameters = [
        g.node("Reshape", g.node("Expand", own, list(shape)), [count] * (count > 1))
        for own in (scale, g.cast(zero_point, container))
    ]
    y = g.node(op, x, *parameters, axis=int(np.argmax(shape)) - len(shape) if count > 1 else 0)
    if op[0] == "D" or (format := linear_codes.code_format(equation.params["dtype"])).bits >= 8:
        return y
    return g.node(
        "Clip", y, np.array(format.lowest, container), np.array(format.highest, container)
    )


def _logical(op: str, g: OnnxGraph, equation: Any, *inputs: Any) -> Any:
    return g.node(op if _result(equation).dtype == bool else f"Bitwise{op}", *inputs)


def _same(op: str) -> Rule:
    return lambda g, _, *inputs: g.node(op, *inputs)


_SAME = {
    **{x: x.title() for x in ("abs", "add", "ceil", "div", "floor", "max", "min", "mul", "neg")},
    **{x: x.title() for x in ("cos", "erf", "exp", "log", "pow", "sin", "sqrt", "tan", "tanh")},
    "sign": "Sign",
    "sub": "Sub",
    "add_any": "Add",
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
}
_REDUCTIONS = {"sum": "Sum", "prod": "Prod", "max": "Max", "min": "Min", "or": "Max", "and": "Min"}
_UNCHANGED = (
    "copy",
    "name",
    "optimization_barrier",
    "reshard",
    "sharding_constraint",
    "stop_gradient",
)

RULES: dict[str, Rule] = {
    **{name: _same(op) for name, op in _SAME.items()},
    **{name: partial(_logical, name.title()) for name in ("and", "not", "or", "xor")},
    **{f"reduce_{name}": partial(_reduction, f"Reduce{op}") for name, op in _REDUCTIONS.items()},
    **dict.fromkeys(_UNCHANGED, lambda g, _, *inputs: list(inputs)),
    **dict.fromkeys(("reshape", "squeeze"), _reshape),
    "argmax": partial(_place_of, "ArgMax"),
    "argmin": partial(_place_of, "ArgMin"),
    "broadcast_in_dim": _broadcast,
    "clamp": lambda g, _, low, x, high: g.node("Min", g.node("Max", x, low), high),
    "concatenate": lambda g, e, *inputs: g.node("Concat", *inputs, axis=e.params["dimension"]),
    "conv_general_dilated": _conv,
    "convert_element_type": lambda g, e, x: g.cast(x, _result(e).dtype),
    "cumsum": lambda g, e, x: g.node(
        "CumSum", x, e.params["axis"], reverse=int(e.params["reverse"])
    ),
    "dequantize_linear": partial(_codes, "DequantizeLinear"),
    "dim_as_value": lambda g, e: g.cast(
        g.node("Squeeze", g.sizes([e.params["dim"]])), _result(e).dtype
    ),
    "dot_general": _dot_general,
    "dynamic_slice": _dynamic_slice,
    "erfc": lambda g, e, x: g.node("Sub", _number(e, 1), g.node("Erf", x)),
    "expm1": lambda g, e, x: g.node("Sub", g.node("Exp", x), _number(e, 1)),
    "gather": _gather,
    "integer_pow": _power,
    "iota": _iota,
    "is_finite": lambda g, e, x: g.node("Less", g.node("Abs", x), _number(e, np.inf)),
    "log1p": lambda g, e, x: g.node("Log", g.node("Add", x, _number(e, 1))),
    "ne": lambda g, _, *inputs: g.node("Not", g.node("Equal", *inputs)),
    "pad": lambda g, e, x, value: padded(g, x, _shape(e), e.params["padding_config"], value),
    "quantize_linear": partial(_codes, "QuantizeLinear"),
    "reduce_window_max": partial(_pool, "MaxPool"),
    "reduce_window_sum": partial(_pool, "AveragePool"),
    "rem": lambda g, _, *inputs: g.node("Mod", *inputs, fmod=1),
    "rev": lambda g, e, x: g.node(
        "Slice",
        x,
        *([n] * len(e.params["dimensions"]) for n in (-1, -(2**62))),
        list(e.params["dimensions"]),
        [-1] * len(e.params["dimensions"]),
    ),
    "rsqrt": lambda g, _, x: g.node("Reciprocal", g.node("Sqrt", x)),
    "select_n": _select,
    "slice": _slice,
    "split": lambda g, e, x: g.node(
        "Split", x, g.sizes(e.params["sizes"]), outputs=len(e.outvars), axis=e.params["axis"]
    ),
    "square": lambda g, _, x: g.node("Mul", x, x),
    "stack": lambda g, e, *inputs: g.node(
        "Concat",
        *(g.node("Unsqueeze", x, [e.params["axis"]]) for x in inputs),
        axis=e.params["axis"],
    ),
    "tile": lambda g, e, x: g.node("Tile", x, g.sizes(e.params["reps"])),
    "top_k": _top_k,
    "transpose": lambda g, e, x: g.transpose(x, e.params["permutation"]),
    "unstack": lambda g, e, x: [
        g.node("Gather", x, i, axis=e.params["axis"]) for i in range(len(e.outvars))
    ],
}
