"""The engine for JAX's default backend: the core on the CPU, else JAX's own operations."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from samebits import _core
from samebits.jax import _ffi as ffi
from samebits.rules.rule import LHS, RHS
from samebits.training.device import DeviceEngine
from samebits.training.product import SAVED_DTYPES, Product, Saved

_SIDES = ("lhs", "rhs")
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

    def floats(self, values: Sequence[float]) -> Any:
        return jnp.array(values, jnp.float32)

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


def _described(product: Product) -> dict[str, Any]:
    layout = "transposed" if product.is_transposed else ""
    return {"rule": product.resolved().text, "geometry": product.geometry, "layout": layout}


def _shape_in_memory(product: Product, side: int) -> tuple[int, ...]:
    shape = product.shape(side)
    return (shape[0], shape[2], shape[1]) if side == RHS and product.is_transposed else shape


class CoreEngine:
    def forward(self, product: Product, lhs: Any, rhs: Any, sizes: Any, act_range: Any) -> Any:
        outputs = {"output": ffi.floats(*product.output_shape())}
        for side, prefix in enumerate(_SIDES):
            parts = zip(Saved._fields, product.saved_shapes(side), SAVED_DTYPES, strict=True)
            for name, shape, dtype in parts:
                outputs[f"{prefix}_{name}"] = shape and jax.ShapeDtypeStruct(shape, dtype)
        inputs = {"lhs": lhs, "rhs": rhs, "sizes": sizes, "act_range": act_range}
        results = ffi.call("forward", outputs, inputs, **_described(product))
        saved = (Saved(*(results.get(f"{x}_{name}") for name in Saved._fields)) for x in _SIDES)
        return results["output"], *saved

    def backward(
        self, product: Product, side: int, gradient: Any, saved: Saved, sizes: Any, key: Any
    ) -> Any:
        shapes = {
            _SIDES[x]: jnp.zeros((*_shape_in_memory(product, x), 0), "int8") for x in (LHS, RHS)
        }
        inputs = {"gradient": gradient, **saved._asdict(), "sizes": sizes, "key": key, **shapes}
        output = ffi.floats(*_shape_in_memory(product, side))
        return ffi.call_for("backward", output, inputs, side=_SIDES[side], **_described(product))

    def batch_range(self, rule: _core.Rule, x: Any) -> Any:
        return ffi.call_for("batch_range", ffi.floats(2), {"x": x}, rule=rule.text)

    def moved_range(self, ends: Any, batches: Any, seen: Any) -> Any:
        inputs = {"ends": ends, "batches": batches, "seen": seen}
        return ffi.call_for("moved_range", ffi.floats(2), inputs)

    def required(self, message: str, x: Any, holds: Any) -> Any:
        inputs = {"x": x, "holds": holds.astype(jnp.int32)}
        return ffi.call_for("require", ffi.floats(*x.shape), inputs, message=message)


def uses_core() -> bool:
    chosen = jax.config.jax_default_device
    return bool(getattr(chosen, "platform", chosen or jax.default_backend()) == "cpu")


@partial(jax.jit, static_argnums=(0, 1, 2))
def _run(on_core: bool, method: str, settings: tuple[Any, ...], *arrays: Any) -> Any:
    engine = CoreEngine() if on_core else DeviceEngine(JaxArrays())
    return getattr(engine, method)(*settings, *arrays)


def run(method: str, settings: tuple[Any, ...], *arrays: Any, needs_device: bool = False) -> Any:
    """Calls an engine's method, compiled once for each of its leading, hashable `settings`."""
    return _run(uses_core() and not needs_device, method, settings, *arrays)
