"""The products of converted layers. `packed` is uint8 [groups, bytes]: a stored layer for each."""

from functools import partial
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from samebits._base.errors import InvalidValueError
from samebits.jax import _engines
from samebits.jax import _ffi as ffi
from samebits.rules.rule import LHS, QtRule
from samebits.training.product import Product, Saved


class Stored(NamedTuple):
    """What a program knows of a stored layer, and checks when it runs."""

    name: str
    origin: str
    shape: tuple[int, ...]


def _call(step: str, stored: Stored, output: Any, packed: Any, x: Any, **more: Any) -> Any:
    if not _engines.uses_core():
        raise InvalidValueError(
            f"the layer {stored.name!r} is converted, and so runs on the CPU alone; use "
            "jax.default_device('cpu'), or the model from quantize_module"
        )
    if packed.dtype != jnp.uint8:
        raise InvalidValueError(
            f"the codes of {stored.name!r} are {packed.dtype}; they must be uint8"
        )
    return ffi.call_for(step, output, {"packed": packed, "x": x}, **stored._asdict(), **more)


def float_weight(stored: Stored, packed: Any) -> Any:
    return _call("packed_weight", stored, ffi.floats(*stored.shape), packed, None)


def look_up(stored: Stored, packed: Any, ids: Any) -> Any:
    ids = jnp.where(ids < 0, ids + stored.shape[0], ids)
    return _call("packed_rows", stored, ffi.floats(*ids.shape, stored.shape[1]), packed[0], ids)


@partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _product(stored: Stored, product: Product, packed: Any, x: Any) -> Any:
    output = ffi.floats(*product.output_shape())
    return _call("packed_product", stored, output, packed, x, geometry=product.geometry)


def _forward(stored: Stored, product: Product, packed: Any, x: Any) -> Any:
    return _product(stored, product, packed, x), packed


def _backward(stored: Stored, product: Product, packed: Any, gradient: Any) -> Any:
    """Rounding the input counts as the identity, and the product is in floats."""
    if not product.is_conv:
        return None, _call(
            "packed_gradient", stored, ffi.floats(*product.lhs_shape), packed, gradient
        )
    saved = Saved(float_weight(stored, packed))
    return None, _engines.run("backward", (product, LHS), gradient, saved, None, None)


_product.defvjp(_forward, _backward)


@partial(jax.jit, static_argnums=(0, 1))
def multiply(stored: Stored, geometry: tuple[int, ...], packed: Any, lhs: Any) -> Any:
    """In the canonical form."""
    if lhs.ndim > 2:
        return _product(
            stored, Product(QtRule(), geometry, lhs.shape, stored.shape), packed[0], lhs
        )
    parts = lhs.reshape(len(packed), lhs.shape[0] // len(packed), lhs.shape[1])
    product = Product(QtRule(), geometry, parts.shape[1:], (1, *stored.shape))
    return jnp.concatenate(
        [_product(stored, product, packed[x], parts[x]) for x in range(len(packed))]
    )
