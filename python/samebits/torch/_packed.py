"""The operators of converted layers. `packed` is a stored layer's bytes, or a stack of such.

`shape` is that of the float weight with its outputs first, so that a graph needs no look at them.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import to_dlpack

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.rules.rule import LHS, QtRule
from samebits.torch._derivatives import with_derivative
from samebits.torch._engines import as_numpy
from samebits.torch._functions import Call
from samebits.torch._layer import as_batch, define_whole, run_layer
from samebits.torch._library import product_qt_backward
from samebits.torch._vmap import one_by_one
from samebits.training.operators import check_group_sizes
from samebits.training.product import Product, rule_text

_FLOAT = QtRule()


class _Held(list[_core.PackedLayer]):
    """Keeps packed weights alive for as long as the tensor of their bytes, but is not saved."""

    def __reduce__(self) -> tuple[Any, ...]:
        return list, ()


def _check_on_cpu(packed: Tensor, x: Tensor) -> None:
    if not (packed.is_cpu and x.is_cpu):
        device = x.device if packed.is_cpu else packed.device
        raise InvalidValueError(
            f"a converted layer runs on the CPU, and it or its input is on {device}; on another "
            "device, use the model from quantize_module"
        )


def _stack(packed: Tensor, x: Tensor) -> list[Any]:
    _check_on_cpu(packed, x)
    return [to_dlpack(layer) for layer in (packed if packed.ndim > 1 else (packed,))]


def opened(packed: Tensor, x: Tensor) -> list[_core.PackedLayer]:
    layers = vars(packed)["_held"] = _Held(map(_core.PackedLayer.open, _stack(packed, x)))
    return layers


def _by_groups(functions: Sequence[Any], x: Tensor, sizes: Tensor | None) -> Tensor:
    if sizes is None:
        return torch.from_numpy(functions[0](as_numpy(x)))
    check_group_sizes(sizes.tolist(), len(x))
    parts = np.split(as_numpy(x), sizes.cumsum(0).tolist())
    output = np.concatenate([f(part) for f, part in zip(functions, parts[:-1], strict=True)])
    return torch.from_numpy(np.pad(output, ((0, len(parts[-1])), (0, 0))))


@torch.library.custom_op("samebits::packed_product", mutates_args=())
def packed_product(
    x: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    sizes: Tensor | None,
    shape: Sequence[int],
    geometry: Sequence[int],
) -> Tensor:
    """x, `shape` and `geometry` are in the canonical form."""
    layers = opened(packed, x)
    if x.ndim > 2:
        return torch.from_numpy(layers[0].convolve(as_numpy(x), geometry))
    offsets = None if bias is None else as_numpy(bias)
    return _by_groups([partial(lambda own, x: own.linear(x, offsets), y) for y in layers], x, sizes)


@packed_product.register_fake
def _(x: Any, packed: Any, bias: Any, sizes: Any, shape: Any, geometry: Any) -> Any:
    return x.new_empty(Product(_FLOAT, tuple(geometry), x.shape, tuple(shape)).output_shape())


@torch.library.custom_op("samebits::packed_weight", mutates_args=())
def packed_weight(packed: Tensor, shape: Sequence[int]) -> Tensor:
    """The float weight that the layer stands for, in the canonical form."""
    stack = [_core.StoredLayer(layer).weight() for layer in _stack(packed, packed)]
    return torch.from_numpy(np.stack(stack) if len(stack) > 1 else stack[0]).reshape(shape)


@packed_weight.register_fake
def _(packed: Any, shape: Any) -> Any:
    return packed.new_empty(shape, dtype=torch.float32)


@torch.library.custom_op("samebits::packed_gradient", mutates_args=())
def packed_gradient(gradient: Tensor, packed: Tensor, sizes: Tensor | None, depth: int) -> Tensor:
    stack = _stack(packed, gradient)
    return _by_groups([_core.StoredLayer(x).input_gradient for x in stack], gradient, sizes)


@packed_gradient.register_fake
def _(gradient: Any, packed: Any, sizes: Any, depth: int) -> Any:
    return gradient.new_empty(gradient.shape[0], depth)


def _save(ctx: Any, inputs: Any, output: Any) -> None:
    x, packed, _, sizes, ctx.shape, ctx.geometry = inputs
    ctx.input_shape = x.shape
    ctx.save_for_backward(packed, sizes)


def _backward(ctx: Any, gradient: Tensor) -> tuple[Any, ...]:
    """Rounding the input counts as the identity, and the product is in floats."""
    packed, sizes = ctx.saved_tensors
    of_input = None
    if ctx.needs_input_grad[0] and len(ctx.input_shape) > 2:
        saved = packed_weight(packed, ctx.shape), None, None, None
        described = rule_text(_FLOAT), ctx.geometry, ctx.input_shape, ctx.shape
        of_input = product_qt_backward(gradient, *saved, None, None, LHS, *described)
    elif ctx.needs_input_grad[0]:
        of_input = _gradient(gradient, packed, sizes, ctx.shape[-1])
    return of_input, None, gradient.sum(0) if ctx.needs_input_grad[2] else None, None, None, None


_product = with_derivative(packed_product, _backward, _save)
_gradient = with_derivative(packed_gradient)


class _PackedCall(Call):
    """Its rhs has a shape, and no elements of its own."""

    packed: Tensor
    bias: Tensor | None = None

    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        return _product(lhs.float(), self.packed, self.bias, sizes, list(rhs.shape), geometry)


def _packed_layer(
    input: Tensor,
    packed: Tensor,
    bias: Tensor | None,
    shape: Sequence[int],
    window: Sequence[int],
    sizes: Tensor | None,
) -> Tensor:
    batch = as_batch(input, shape, bool(window))
    call = _PackedCall(batch, input.new_zeros(()).expand(shape), _FLOAT, None, None)
    call.packed = packed
    if bias is not None and not window:  # it joins the layer's own offsets before it is added
        call.bias, bias = bias.float(), None
    return run_layer(call, input, bias, window, sizes)


define_whole("packed_layer", _packed_layer)


@torch.library.custom_op("samebits::packed_rows", mutates_args=())
def packed_rows(ids: Tensor, packed: Tensor, depth: int) -> Tensor:
    return torch.from_numpy(opened(packed, ids)[0].look_up(as_numpy(ids)))


@torch.library.custom_op("samebits::rowwise_rows", mutates_args=())
def rowwise_rows(ids: Tensor, table: Tensor, depth: int, bits: int) -> Tensor:
    """The same for a table of pack_rowwise."""
    _check_on_cpu(table, ids)
    rows = _core.embedding_bag(
        as_numpy(table), bits, as_numpy(ids.flatten()), np.arange(ids.numel()), "sum", None, False
    )
    return torch.from_numpy(rows).reshape(*ids.shape, depth)


for _operator in (packed_rows, rowwise_rows):
    _operator.register_fake(
        lambda ids, _, depth, *__: ids.new_empty((*ids.shape, depth), dtype=torch.float32)
    )
    _operator.register_vmap(partial(one_by_one, _operator))


@torch.library.custom_op("samebits::rowwise_bags", mutates_args=())
def rowwise_bags(
    ids: Tensor,
    table: Tensor,
    depth: int,
    bits: int,
    offsets: Tensor,
    weights: Tensor | None,
    mode: str,
    has_end: bool,
) -> Tensor:
    _check_on_cpu(table, ids)
    factors = None if weights is None else as_numpy(weights.float())
    arrays = as_numpy(ids), as_numpy(offsets)
    return torch.from_numpy(
        _core.embedding_bag(as_numpy(table), bits, *arrays, mode, factors, has_end)
    )


@rowwise_bags.register_fake
def _(ids: Any, table: Any, depth: int, bits: int, offsets: Any, *rest: Any) -> Any:
    return ids.new_empty((offsets.shape[0] - rest[-1], depth), dtype=torch.float32)
