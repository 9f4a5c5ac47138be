"""quantize_linear and dequantize_linear as primitives, which a jaxpr shows and passes can match."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from samebits._base.errors import InvalidTypeError
from samebits.jax._engines import JaxArrays, run
from samebits.training import linear_codes


def _quantize(x: Any, scale: Any, zero_point: Any, *, dtype: str) -> Any:
    return linear_codes.quantize(JaxArrays(), x, scale, zero_point, linear_codes.code_format(dtype))


def _mapped(
    primitive: Primitive, arrays: Sequence[Any], axes: Sequence[Any], **options: Any
) -> Any:
    """The operands are broadcast against each other, so the mapped axis only has to come first."""
    rank = max(x.ndim - (axis is not None) for x, axis in zip(arrays, axes, strict=True))
    moved = [
        x
        if axis is None
        else jnp.expand_dims(jnp.moveaxis(x, axis, 0), range(1, 2 + rank - x.ndim))
        for x, axis in zip(arrays, axes, strict=True)
    ]
    return primitive.bind(*moved, **options), 0


def _elementwise(
    name: str, function: Callable[..., Any], dtype_of: Callable[..., Any]
) -> Primitive:
    primitive = Primitive(name)
    primitive.def_impl(function)
    primitive.def_abstract_eval(
        lambda *arrays, **options: arrays[0].update(
            shape=jnp.broadcast_shapes(*(x.shape for x in arrays)),
            dtype=np.dtype(dtype_of(**options)),
            weak_type=False,
        )
    )
    mlir.register_lowering(primitive, mlir.lower_fun(function, multiple_results=False))
    batching.primitive_batchers[primitive] = partial(_mapped, primitive)
    return primitive


quantize_linear_p = _elementwise(
    "quantize_linear",
    _quantize,
    lambda dtype: linear_codes.container_of(linear_codes.code_format(dtype)),
)
dequantize_linear_p = _elementwise(
    "dequantize_linear", partial(linear_codes.dequantize, JaxArrays()), lambda: "float32"
)


def _codes_without_tangent(arrays: Sequence[Any], _: Any, **options: Any) -> tuple[Any, Any]:
    codes = quantize_linear_p.bind(*arrays, **options)
    return codes, ad.Zero(jax.typeof(codes).to_tangent_aval())


ad.primitive_jvps[quantize_linear_p] = _codes_without_tangent
ad.defjvp(
    dequantize_linear_p,
    None,
    lambda tangent, codes, _, zero_point: linear_codes.dequantize(
        JaxArrays(), codes, tangent, zero_point
    ),
    None,
)


def _parameters(x: Any, scale: Any, zero_point: Any, axis: int | None, *ends: int) -> Any:
    is_traced = any(
        isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves((scale, zero_point))
    )
    xp = JaxArrays()
    xp.np = jnp if is_traced else np
    scale, zero_point = xp.np.asarray(scale, np.float32), xp.np.asarray(zero_point)
    if not jnp.issubdtype(zero_point.dtype, jnp.integer):
        raise InvalidTypeError(f"zero_point is {zero_point.dtype}; it must hold integers")
    scale, zero_point = (
        given.reshape(linear_codes.parameter_shape(name, given.shape, x.shape, axis))
        for name, given in (("scale", scale), ("zero_point", zero_point))
    )
    holds = linear_codes.are_usable(
        xp, scale, zero_point.astype(np.int32) if is_traced else zero_point, *ends
    )
    if is_traced:
        one = run("required", (linear_codes.unusable(*ends),), jnp.float32(1), holds)
        return scale * one, zero_point
    if not holds:
        raise linear_codes.refusal(scale, zero_point, *ends)
    return jnp.asarray(scale), jnp.asarray(zero_point.astype(np.int32))


def quantize_linear(
    x: Any, scale: Any, zero_point: Any, dtype: Any, axis: int | None = None
) -> Any:
    """As samebits.torch.quantize_linear. Codes of fewer than 8 bits come one to a byte."""
    name = dtype.__name__ if isinstance(dtype, type) else str(dtype)
    format, x = linear_codes.code_format(name), jnp.asarray(x)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        raise InvalidTypeError(f"x is {x.dtype}; it must hold floats")
    parameters = _parameters(x, scale, zero_point, axis, format.lowest, format.highest)
    return quantize_linear_p.bind(x, *parameters, dtype=name)


def dequantize_linear(codes: Any, scale: Any, zero_point: Any, axis: int | None = None) -> Any:
    """As samebits.torch.dequantize_linear."""
    codes = jnp.asarray(codes)
    if not jnp.issubdtype(codes.dtype, jnp.integer) or codes.dtype.itemsize > 4:
        raise InvalidTypeError(f"codes is {codes.dtype}; it must hold integers of at most 32 bits")
    ends = jnp.iinfo(codes.dtype)
    return dequantize_linear_p.bind(
        codes, *_parameters(codes, scale, zero_point, axis, ends.min, ends.max)
    )
