"""One call of a layer's product, for NNX and Linen alike: its state, packed weight and adapter."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import jax.numpy as jnp
from jax import lax

from samebits._base.errors import InvalidValueError
from samebits.jax._engines import JaxArrays
from samebits.jax._functions import Call
from samebits.jax._interception import intercepting
from samebits.jax._packed import Stored, look_up, multiply
from samebits.jax._ranges import advance_range, calibrated, stored_range
from samebits.rules.rule import LHS, RHS, QtRule
from samebits.training import operators, row_ranges
from samebits.training.conversion import current_callback, origin_of
from samebits.training.layers import has_fixed_range, spans_rows
from samebits.training.product import Product

_FLOAT = QtRule()
_CONV_TRANSPOSE = lax.conv_transpose


class State(Protocol):
    """Where a layer keeps its static range, and the step of stochastic rounding."""

    @property
    def is_training(self) -> bool: ...
    @property
    def is_starting(self) -> bool:
        """While a model is initialized, a layer needs no calibration, and records none."""

    def read(self, name: str, blank: Any) -> Any: ...
    def write(self, name: str, value: Any) -> None: ...
    def more_key_words(self) -> Sequence[Any]: ...


class Adapter(NamedTuple):
    down: Any  # [inputs, rank], after an axis of groups if there are several
    up: Any  # [rank, outputs], likewise
    scale: float


class _LayerCall(Call):
    def __init__(self, layer: "Layer", lhs: Any, rhs: Any) -> None:
        rule = layer.rule or _FLOAT
        super().__init__(lhs, rhs, rule, 0, (0, 0) if rule.act_static_scale else None)
        self._layer, self.source = layer, id(lhs)
        self.takes_transposed &= (
            bool(layer.rule) and layer.packed is None and not current_callback()
        )

    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        layer, tap = self._layer, current_callback()
        if tap and (output := tap(layer, self.source, lhs, rhs, geometry)) is not None:
            return output
        if layer.packed is not None:
            stored = layer.stored(rhs.shape if lhs.ndim > 2 else rhs.shape[1:])
            return multiply(stored, geometry, layer.packed, lhs.astype(jnp.float32))
        if layer.rule is None and sizes is None and lhs.ndim == 2:
            return (_in_groups(lhs, len(rhs)) @ rhs.mT).reshape(lhs.shape[0], rhs.shape[1])
        self._is_ragged = sizes is not None
        return super().product(lhs, rhs, sizes, geometry)

    def _static_range(self, product: Product, side: int, x: Any) -> Any:
        rule, state, name = self.rule, self._layer.state, self._layer.name
        prefix, x = ("act", "rhs")[side], lax.stop_gradient(x)
        batches = state.read(f"{prefix}_batches", jnp.zeros((), jnp.int32))
        ends = lax.stop_gradient(state.read(f"{prefix}_range", jnp.zeros(2))).astype(jnp.float32)
        if rule.act_batch_axes is None:
            if not (state.is_training or state.is_starting):
                return stored_range(rule, name, x, ends, batches)
            used, ends, batches = advance_range(rule, x, ends, batches)
        else:
            xp = JaxArrays()
            seen = row_ranges.seen_range(xp, product, side, x, self.rows[side])
            if ends.shape == (2,):  # the first batch gives it its shape
                ends = jnp.zeros_like(seen) if seen.ndim > 1 else ends
            row_ranges.check_same_shape(name, ends.shape, seen.shape)
            if state.is_starting:
                state.write(f"{prefix}_range", ends)
            if state.is_training:
                ends, batches = row_ranges.averaged_range(xp, ends, batches, seen)
            is_own = state.is_starting or has_fixed_range(rule)
            used = (
                seen if is_own else ends if state.is_training else calibrated(name, ends, batches)
            )
            used = row_ranges.for_each_row(xp, used, self.rows[side])
        if state.is_training:
            state.write(f"{prefix}_range", ends)
            state.write(f"{prefix}_batches", batches)
        return used

    def _stack_range(self, product: Product, rhs: Any) -> Any:
        """Qwix gives an output the same scale in every matrix of a ragged dot."""
        high = jnp.abs(lax.stop_gradient(rhs)).max((0, 2))
        return jnp.tile(jnp.stack([-high, high]), (1, product.groups))[..., None]

    def range_and_key(self, product: Product, lhs: Any, rhs: Any) -> tuple[Any, Any]:
        rule, layer = self.rule, self._layer
        ends = key = None
        if rule.act_static_scale:
            ends = self._static_range(product, LHS, lhs)
        if rule.act_static_scale and not layer.has_weight:
            ends = ends, self._static_range(product, RHS, rhs)
        elif self._is_ragged and rule.like_qwix and rule.weight_qtype:
            ends = ends, self._stack_range(product, rhs)
        if rule.bwd_stochastic_rounding:
            step = layer.state.read("rounding_step", jnp.zeros((), jnp.int32))
            if layer.state.is_training:
                layer.state.write("rounding_step", step := step + 1)
            words = [*layer.words, 0, step, *layer.state.more_key_words()]
            key = jnp.stack([jnp.asarray(word).astype(jnp.int32) for word in words])
        return ends, key


def _in_groups(rows: Any, groups: int) -> Any:
    return rows.reshape(groups, rows.shape[0] // groups, rows.shape[1])


class _AdapterCall(Call):
    adapter: Adapter

    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        down, up, scale = self.adapter
        inner = _in_groups(lhs, len(rhs)) @ down * scale
        return (inner @ up).reshape(lhs.shape[0], rhs.shape[1])


@dataclass
class Layer:
    """Its methods take the arguments of JAX's functions of the same names."""

    name: str
    # None for a product in float.
    rule: QtRule | None
    state: Any = None
    words: Sequence[int] = ()
    packed: Any = None
    adapter: Adapter | None = None
    # False if rhs is an activation too.
    has_weight: bool = True

    def stored(self, shape: Sequence[int]) -> Stored:
        return Stored(self.name, origin_of(self.rule or _FLOAT), tuple(shape))

    def _run(self, operator: Callable[[Any], Any], lhs: Any, rhs: Any, dtype: Any) -> Any:
        with intercepting(None):
            call = _LayerCall(self, lhs, rhs)
            output = call.result(operator(call))
            if self.adapter is not None:
                beside = _AdapterCall(lhs, rhs, _FLOAT, None, None)
                beside.adapter, beside.takes_transposed = self.adapter, False
                output += beside.result(operator(beside))
        return output if dtype is None else output.astype(dtype)

    def dot_general(
        self,
        lhs: Any,
        rhs: Any,
        dimension_numbers: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        **_: Any,
    ) -> Any:
        operator = lambda call: operators.dot_general(call, dimension_numbers)  # noqa: E731
        return self._run(operator, lhs, rhs, preferred_element_type)

    def einsum(
        self, lhs: Any, rhs: Any, equation: str, preferred_element_type: Any = None, **_: Any
    ) -> Any:
        return self._run(
            lambda call: operators.einsum(call, equation), lhs, rhs, preferred_element_type
        )

    def conv_general_dilated(
        self,
        lhs: Any,
        rhs: Any,
        window_strides: Any,
        padding: Any,
        lhs_dilation: Any = None,
        rhs_dilation: Any = None,
        dimension_numbers: Any = None,
        feature_group_count: int = 1,
        batch_group_count: int = 1,
        precision: Any = None,
        preferred_element_type: Any = None,
        **_: Any,
    ) -> Any:
        if batch_group_count != 1:
            raise InvalidValueError(f"batch_group_count is {batch_group_count}; it must be 1")
        steps = window_strides, lhs_dilation, rhs_dilation
        options = steps, padding, dimension_numbers, feature_group_count
        operator = lambda call: operators.conv_general(call, *options)  # noqa: E731
        return self._run(operator, lhs, rhs, preferred_element_type)

    def conv_transpose(self, *arguments: Any, **options: Any) -> Any:
        """JAX works out the padding, and then calls conv_general_dilated."""

        def inner(function: str, original: Any, *given: Any, **named: Any) -> Any:
            return (self.conv_general_dilated if function == "conv_general_dilated" else original)(
                *given, **named
            )

        with intercepting(inner):
            return _CONV_TRANSPOSE(*arguments, **options)

    def ragged_dot(
        self,
        lhs: Any,
        rhs: Any,
        group_sizes: Any,
        precision: Any = None,
        preferred_element_type: Any = None,
        group_offset: Any = None,
        **_: Any,
    ) -> Any:
        if group_offset is not None:
            raise InvalidValueError("a quantized ragged_dot takes no group_offset")

        def operator(call: Any) -> Any:
            return operators.ragged_dot(call, call.integers(group_sizes, "group_sizes"))

        return self._run(operator, lhs, rhs, preferred_element_type)

    def _rounded(self, rows: Any) -> Any:
        matrix = rows.reshape(-1, rows.shape[-1])
        call = Call(jnp.zeros((0, matrix.shape[1])), matrix, self.rule, None, None)
        return operators.round_table(call).astype(rows.dtype).reshape(rows.shape)

    def take(self, table: Any, ids: Any, axis: int = 0) -> Any:
        """Only the rows that are read are rounded, unless the rule ties a row to others."""
        if tap := current_callback():
            tap(self, 0, ids.reshape(-1, 1), None, ())
        if self.packed is not None:
            return look_up(self.stored(table.shape), self.packed, ids).astype(table.dtype)
        if self.rule is None:
            return jnp.take(table, ids, axis=axis)
        if spans_rows(self.rule):
            return jnp.take(self._rounded(table), ids, axis=axis)
        return self._rounded(jnp.take(table, ids, axis=axis))

    def dot(self, query: Any, transposed_table: Any, **_: Any) -> Any:
        """A table as the head that is tied to it."""
        numbers = ((query.ndim - 1,), (0,)), ((), ())
        if self.packed is not None:
            return self.dot_general(query, transposed_table, numbers)
        table = transposed_table.T if self.rule is None else self._rounded(transposed_table.T)
        return replace(self, rule=_FLOAT).dot_general(query, table.T, numbers)
