"""The engine for JAX's default backend: the core on the CPU, else JAX's own operations.

The core is reached by a callback. XLA's foreign function interface would tie the build to the
headers of one jaxlib, since its version is still 0.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.experimental.buffer_callback import buffer_callback

from samebits.rules.rule import LHS, RHS, QtRule
from samebits.training.core import CoreEngine
from samebits.training.device import DeviceEngine
from samebits.training.layers import check_calibrated
from samebits.training.product import SAVED_DTYPES, Product, Saved

_BATCHED_ROWS = (((2,), (2,)), ((0,), (0,)))


class JaxArrays:
    np: Any = jnp

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(getattr(jnp, dtype))

    def bitcast(self, x: Any, dtype: str) -> Any:
        return lax.bitcast_convert_type(x, getattr(jnp, dtype))

    def widen(self, x: Any) -> Any:
        return x.astype(jax.dtypes.canonicalize_dtype(jnp.float64))

    def arange(self, count: int) -> Any:
        return jnp.arange(count, dtype=jnp.int32)

    def zeros(self, shape: tuple[int, ...], dtype: str) -> Any:
        return jnp.zeros(shape, dtype)

    def divide(self, a: Any, b: Any) -> Any:
        """The barrier hides constants and other divisions, which XLA would regroup."""
        pair = jnp.broadcast_arrays(jnp.asarray(a, jnp.float32), jnp.asarray(b, jnp.float32))
        return lax.div(*lax.optimization_barrier(pair))

    def int8_product(self, a: Any, b: Any) -> Any:
        return lax.dot_general(a, b, _BATCHED_ROWS, preferred_element_type=jnp.int32)

    def float_product(self, a: Any, b: Any) -> Any:
        return lax.dot_general(a, b, _BATCHED_ROWS)

    def longest_group(self, sizes: Any, rows: int) -> int:
        return rows


def _call(function: Callable[..., Any], results: Any, *arguments: Any) -> Any:
    """pure_callback would copy the arguments on XLA's threads, and can deadlock with few cores."""

    def fill(_: Any, buffers: Any, *inputs: Any) -> None:
        arrays = function(*jax.tree.map(np.asarray, inputs))
        for buffer, array in zip(jax.tree.leaves(buffers), jax.tree.leaves(arrays), strict=True):
            np.asarray(buffer)[...] = array

    return buffer_callback(fill, results, vmap_method="sequential")(*arguments)


def _floats(*shape: int) -> Any:
    return jax.ShapeDtypeStruct(shape, jnp.float32)


def _saved(product: Product, side: int) -> Saved:
    parts = zip(product.saved_shapes(side), SAVED_DTYPES, strict=True)
    return Saved(*(shape and jax.ShapeDtypeStruct(shape, dtype) for shape, dtype in parts))


class _CallbackEngine:
    def forward(self, product: Product, *arrays: Any) -> Any:
        results = _floats(*product.output_shape()), _saved(product, LHS), _saved(product, RHS)
        return _call(partial(CoreEngine().forward, product), results, *arrays)

    def backward(self, product: Product, side: int, *arrays: Any) -> Any:
        function = partial(CoreEngine().backward, product, side)
        return _call(function, _floats(*product.shape(side)), *arrays)

    def batch_range(self, rule: QtRule, x: Any) -> Any:
        return _call(partial(CoreEngine().batch_range, rule), _floats(2), x)

    def moved_range(self, *arrays: Any) -> Any:
        return _call(CoreEngine().moved_range, _floats(2), *arrays)

    def calibrated_range(self, name: str, *arrays: Any) -> Any:
        def checked(ends: Any, batches: Any) -> Any:
            check_calibrated(name, int(batches))
            return ends

        return _call(checked, _floats(2), *arrays)


def uses_core() -> bool:
    return bool(jax.default_backend() == "cpu")


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(on_core: bool, method: str, settings: tuple[Any, ...], *arrays: Any) -> Any:
    engine = _CallbackEngine() if on_core else DeviceEngine(JaxArrays())
    return getattr(engine, method)(*settings, *arrays)


def run(method: str, settings: tuple[Any, ...], *arrays: Any) -> Any:
    """Calls an engine's method, compiled once for each of its leading, hashable `settings`."""
    return _run(uses_core(), method, settings, *arrays)
