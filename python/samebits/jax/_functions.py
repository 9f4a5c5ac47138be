"""The three operators on JAX's arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits import _core
from samebits._base.errors import InvalidTypeError
from samebits.jax._engines import run
from samebits.rules.rule import LHS, RHS, QtRule, resolve
from samebits.training import operators
from samebits.training.product import Product, for_backward


def _forward(product: Product, lhs: Any, rhs: Any, sizes: Any, act_range: Any, key: Any) -> Any:
    output, *saved = run("forward", (product,), lhs, rhs, sizes, act_range)
    return output, ([for_backward(side, (lhs, rhs), saved) for side in (LHS, RHS)], sizes, key)


def _backward(product: Product, residuals: Any, gradient: Any) -> tuple[Any, ...]:
    """Each side's gradient is a call of its own, so that XLA can drop one that is not used."""
    saved, *rest = residuals
    sides = [run("backward", (product, side), gradient, saved[side], *rest) for side in (LHS, RHS)]
    return (*sides, None, None, None)


@partial(jax.custom_vjp, nondiff_argnums=(0,))
def _product(product: Product, *arrays: Any) -> Any:
    return _forward(product, *arrays)[0]


_product.defvjp(_forward, _backward)


def _is_traced(value: Any) -> bool:
    return any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(value))


def _array(value: Any, name: str, kind: Any) -> Any:
    """What is not traced stays on the host, where it can be checked before it is narrowed."""
    is_jax = isinstance(value, jax.Array)
    array = value if is_jax else jnp.asarray(value) if _is_traced(value) else np.asarray(value)
    if not jnp.issubdtype(array.dtype, kind) and (array.size > 0 or kind is jnp.floating):
        wanted = "floats" if kind is jnp.floating else "integers"
        raise InvalidTypeError(f"{name} is {array.dtype}; it must be an array of {wanted}")
    return array


def _key_words(key: Any) -> Any:
    if isinstance(key, int):
        return jnp.array(operators.key_words(key), jnp.int32)
    if isinstance(key, jax.Array) and jnp.issubdtype(key.dtype, jax.dtypes.prng_key):
        key = jax.random.key_data(key)
    return _array(key, "key", jnp.integer).astype(jnp.int32).reshape(-1)


class _Call:
    def __init__(self, lhs: Any, rhs: Any, rule: Any, key: Any, act_range: Any) -> None:
        self.lhs = jnp.asarray(_array(lhs, "lhs", jnp.floating))
        self.rhs = jnp.asarray(_array(rhs, "rhs", jnp.floating))
        self.rule = operators.checked_rule(rule, key, act_range)
        self._key = _key_words(key) if self.rule.bwd_stochastic_rounding else None
        self._range = None if act_range is None else jnp.asarray(act_range, jnp.float32)
        if self._range is not None:
            operators.check_range_shape(self._range)
            if not _is_traced(act_range):  # the core refuses a range that leaves out 0
                _core.forward_rule(resolve(self.rule), LHS, np.asarray(act_range, np.float32))

    def __call__(
        self, lhs: Any, rhs: Any, sizes: Any, rule: QtRule, geometry: tuple[int, ...]
    ) -> Any:
        if sizes is not None and not _is_traced(sizes):
            operators.check_group_sizes(sizes.tolist(), lhs.shape[0])
        output = _product(
            Product(rule, geometry, lhs.shape, rhs.shape),
            lhs.astype(jnp.float32),
            rhs.astype(jnp.float32),
            None if sizes is None else jnp.asarray(sizes).astype(jnp.int32),
            self._range,
            self._key,
        )
        return output.astype(jnp.result_type(lhs, rhs))

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        return jnp.transpose(x, order)


def dot_general_qt(
    lhs: Any,
    rhs: Any,
    dimension_numbers: Any,
    rule: QtRule,
    *,
    key: Any = None,
    act_range: Any = None,
) -> jax.Array:
    """`jax.lax.dot_general` of an activation and a weight, quantized as `rule` says.

    `key`, a PRNG key or an integer, seeds stochastic rounding, and should be new at each step.
    `act_range` is (low, high), for a rule with `act_static_scale`.
    """
    call = _Call(lhs, rhs, rule, key, act_range)
    return operators.dot_general(call, call.lhs, call.rhs, dimension_numbers, call.rule)


def conv_general_qt(
    lhs: Any,
    rhs: Any,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rule: QtRule,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    *,
    key: Any = None,
    act_range: Any = None,
) -> jax.Array:
    """`jax.lax.conv_general_dilated`, quantized as `rule` says; by default NCHW with OIHW.

    `key` and `act_range` are as in `dot_general_qt`.
    """
    call = _Call(lhs, rhs, rule, key, act_range)
    options = (lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count)
    return operators.conv_general(
        call, call.lhs, call.rhs, window_strides, padding, call.rule, *options
    )


def ragged_dot_qt(
    lhs: Any, rhs: Any, group_sizes: Any, rule: QtRule, *, key: Any = None, act_range: Any = None
) -> jax.Array:
    """Multiplies consecutive groups of the rows of lhs [M, K] by their matrices of rhs [G, K, N].

    Rows past the last group give zeros. `key` and `act_range` are as in `dot_general_qt`.
    """
    call = _Call(lhs, rhs, rule, key, act_range)
    sizes = _array(group_sizes, "group_sizes", jnp.integer)
    return operators.ragged_dot(call, call.lhs, call.rhs, sizes, call.rule)
