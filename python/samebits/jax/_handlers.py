"""What becomes of the calls that _interception.py catches in a module."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import jax.numpy as jnp

from samebits.jax._interception import Handler
from samebits.jax._layer import Layer
from samebits.jax._weights import Probe
from samebits.rules.rule import QtRule

# The functions by which each kind of layer multiplies.
_FUNCTIONS = {
    "linear": ("dot_general",),
    "einsum": ("einsum",),
    "conv": ("conv_general_dilated", "conv_transpose"),
    "ragged_dot": ("ragged_dot",),
    "embedding": ("take", "dot"),
}
OWN_OPS = ("linear", "einsum", "conv", "ragged_dot")


def _operands_first(function: str, arguments: Sequence[Any]) -> Sequence[Any]:
    return (*arguments[1:], arguments[0]) if function == "einsum" else arguments


def layer_handler(op: str, make_layer: Callable[[Probe], Layer | None]) -> Handler:
    """For one of Flax's own layers, which has one product."""

    def handle(function: str, original: Any, *arguments: Any, **options: Any) -> Any:
        if function not in _FUNCTIONS[op]:
            return original(*arguments, **options)
        lhs, rhs, *rest = _operands_first(function, arguments)
        if op == "embedding":
            table = lhs if function == "take" else rhs.T
            probe = Probe("take", (), table.shape, table.dtype)
        else:
            probe = Probe(function, lhs.shape, rhs.shape, rhs.dtype, tuple(rest), options)
        if (layer := make_layer(probe)) is None:
            return original(*arguments, **options)
        return getattr(layer, function)(lhs, rhs, *rest, **options)

    return handle


@lru_cache(maxsize=1024)
def _between_activations(rule: QtRule) -> QtRule:
    method = rule.act_calibration_method
    return replace(
        rule,
        weight_qtype=rule.act_qtype,
        weight_calibration_method=method,
        bwd_weight_grad_tile_size=None,
    )


@lru_cache(maxsize=1024)
def _for_ragged_dot(rule: QtRule) -> QtRule:
    """Qwix's ragged dot reads only the types."""
    types = {name: getattr(rule, name) for name in ("weight_qtype", "act_qtype", "bwd_qtype")}
    return QtRule(**types, like_qwix=True)


def _with_weight_first(
    layer: Layer, function: str, weight: Any, x: Any, how: Any, *rest: Any, **options: Any
) -> Any:
    if function == "einsum":
        given, arrow, wanted = how.partition("->")
        return layer.einsum(x, weight, ",".join(given.split(",")[::-1]) + arrow + wanted, **options)
    depth, batch = how
    output = layer.dot_general(x, weight, (depth[::-1], batch[::-1]), *rest, **options)
    lead, own = len(batch[0]), weight.ndim - len(batch[0]) - len(depth[0])
    return jnp.moveaxis(output, range(output.ndim - own, output.ndim), range(lead, lead + own))


def own_code_handler(
    make_layer: Callable[[str, int], Layer | None], parameters: Callable[[], Sequence[Any]]
) -> Handler:
    """For any other module, under a rule with like_qwix. `make_layer` takes an operator's name and
    how often the module has called it. As in Qwix, an operand is a weight if it is one of the
    module's parameters, or else has the shape of one.
    """
    calls: Counter[str] = Counter()

    def is_weight(x: Any) -> bool:
        return (
            any(x is own for own in parameters())
            or [p.shape for p in parameters()].count(x.shape) == 1
        )

    def handle(function: str, original: Any, *arguments: Any, **options: Any) -> Any:
        op = next((op for op in OWN_OPS if function in _FUNCTIONS[op]), None)
        given = _operands_first(function, arguments)
        given = (
            (*given, *[options.pop("dimension_numbers")])
            if function == "dot_general" and len(given) == 2
            else given
        )
        is_pair = len(given) >= 2 and all(
            jnp.issubdtype(getattr(x, "dtype", int), jnp.floating) for x in given[:2]
        )
        if op is None or not is_pair or (op == "einsum" and len(given) != 3):
            return original(*(given if op == "linear" else arguments), **options)
        layer = make_layer(op, calls[op])
        calls[op] += 1
        if layer is None or layer.rule is None:
            return original(*(given if op == "linear" else arguments), **options)
        if op == "ragged_dot":
            layer.rule = _for_ragged_dot(layer.rule)
        elif op != "conv" and not is_weight(given[1]):
            if is_weight(given[0]):
                return _with_weight_first(layer, function, *given, **options)
            layer.rule, layer.has_weight = _between_activations(layer.rule), False
        return getattr(layer, function)(*given, **options)

    return handle
