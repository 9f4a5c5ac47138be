"""The quantized products on JAX's arrays."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from samebits import _core
from samebits._base.errors import InvalidTypeError
from samebits.jax import _engines
from samebits.jax._engines import run
from samebits.rules.rule import LHS, RHS, resolve
from samebits.training import operators
from samebits.training.product import Product, for_backward


def _forward(product: Product, lhs: Any, rhs: Any, sizes: Any, act_range: Any, key: Any) -> Any:
    is_one_range = act_range is None or getattr(act_range, "shape", None) == (2,)
    arrays = lhs, rhs, sizes, act_range
    output, *saved = run("forward", (product,), *arrays, needs_device=not is_one_range)
    return output, ([for_backward(side, (lhs, rhs), saved) for side in (LHS, RHS)], sizes, key)


def _backward(product: Product, residuals: Any, gradient: Any) -> tuple[Any, ...]:
    """Each side's gradient is a call of its own, so that XLA can drop one that is not used."""
    saved, *rest = residuals
    of_lhs, of_rhs = (
        partial(run, "backward", (product, side), gradient, saved[side], *rest)
        for side in (LHS, RHS)
    )
    return None if product.is_table else of_lhs(), of_rhs(), None, None, None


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


class Call(operators.Call[jax.Array]):
    def __init__(self, lhs: Any, rhs: Any, rule: Any, key: Any, act_range: Any) -> None:
        lhs = jnp.asarray(_array(lhs, "lhs", jnp.floating))
        rhs = jnp.asarray(_array(rhs, "rhs", jnp.floating))
        super().__init__(lhs, rhs, rule, key, act_range)
        # Only the core can take that layout, and only it has no need of Qwix's kinds of range.
        is_plain = not self.rule.like_qwix and self.rule.act_batch_axes is None
        self.takes_transposed = is_plain and _engines.uses_core()
        self._key = _key_words(key) if self.rule.bwd_stochastic_rounding else None
        self._range = None if act_range is None else jnp.asarray(act_range, jnp.float32)
        if self._range is not None:
            operators.check_range_shape(self._range)
            if not _is_traced(act_range):  # the core refuses a range that leaves out 0
                _core.forward_rule(resolve(self.rule), LHS, np.asarray(act_range, np.float32))

    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        if sizes is not None and not _is_traced(sizes):
            operators.check_group_sizes(sizes.tolist(), lhs.shape[0])
        sizes = None if sizes is None else jnp.asarray(sizes).astype(jnp.int32)
        shape = (rhs.shape[0], rhs.shape[2], rhs.shape[1]) if self.is_transposed else rhs.shape
        product = Product(self.rule, geometry, lhs.shape, shape, self.is_transposed)
        lhs, rhs = lhs.astype(jnp.float32), rhs.astype(jnp.float32)
        return _product(product, lhs, rhs, sizes, *self.range_and_key(product, lhs, rhs))

    def range_and_key(self, product: Product, lhs: Any, rhs: Any) -> tuple[Any, Any]:
        return self._range, self._key

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        return jnp.transpose(x, order)

    def integers(self, value: Any, name: str) -> Any:
        return _array(value, name, jnp.integer)

    def result(self, output: jax.Array, is_conv: bool = False) -> jax.Array:
        return output.astype(jnp.result_type(self.lhs, self.rhs))


dot_general_qt = Call.dot_general_qt
einsum_qt = Call.einsum_qt
conv_general_qt = Call.conv_general_qt
ragged_dot_qt = Call.ragged_dot_qt
