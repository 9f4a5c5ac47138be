"""The quantized product and its gradient, as operators of PyTorch in the namespace `samebits`.

`rule` is a QtRule as text, and the rest is as in samebits.training.product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.rules.rule import LHS, RHS
from samebits.torch._derivatives import is_transformed, with_derivative
from samebits.torch._engines import run
from samebits.training.product import SAVED_DTYPES, Product, Saved, for_backward, rule_from_text

_PARTS = len(Saved._fields)


def _product(rule: str, geometry: Sequence[int], *shapes: Sequence[int]) -> Product:
    return Product(rule_from_text(rule), tuple(geometry), tuple(shapes[0]), tuple(shapes[1]))


@torch.library.custom_op("samebits::product_qt", mutates_args=())
def product_qt(
    lhs: Tensor,
    rhs: Tensor,
    sizes: Tensor | None,
    act_range: Tensor | None,
    key: Tensor | None,
    rule: str,
    geometry: Sequence[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """The output, and the parts of the two saved operands; those that do not exist are empty.

    They are returned as a tuple, because PyTorch handles a list of results far more slowly.
    """
    product = _product(rule, geometry, lhs.shape, rhs.shape)
    arrays, has_row_ranges = (
        (lhs, rhs, sizes, act_range),
        act_range is not None and act_range.ndim > 1,
    )
    output, left, right = run(lhs.device, "forward", product, *arrays, needs_device=has_row_ranges)
    return (output, *[lhs.new_empty(0) if part is None else part for part in (*left, *right)])


@product_qt.register_fake
def _(lhs: Any, rhs: Any, sizes: Any, act_range: Any, key: Any, rule: str, geometry: Any) -> Any:
    product = _product(rule, geometry, lhs.shape, rhs.shape)
    parts = [
        lhs.new_empty(0) if shape is None else lhs.new_empty(shape, dtype=getattr(torch, dtype))
        for side in (LHS, RHS)
        for shape, dtype in zip(product.saved_shapes(side), SAVED_DTYPES, strict=True)
    ]
    return lhs.new_empty(product.output_shape()), *parts


@torch.library.custom_op("samebits::product_qt_backward", mutates_args=())
def product_qt_backward(
    gradient: Tensor,
    values: Tensor,
    scale: Tensor | None,
    zero_point: Tensor | None,
    mask: Tensor | None,
    sizes: Tensor | None,
    key: Tensor | None,
    side: int,
    rule: str,
    geometry: Sequence[int],
    lhs_shape: Sequence[int],
    rhs_shape: Sequence[int],
) -> Tensor:
    product = _product(rule, geometry, lhs_shape, rhs_shape)
    saved = Saved(values, scale, zero_point, mask)
    return run(gradient.device, "backward", product, side, gradient, saved, sizes, key)


@product_qt_backward.register_fake
def _(gradient: Any, *arguments: Any) -> Any:
    *_, side, _, _, lhs_shape, rhs_shape = arguments
    return gradient.new_empty((lhs_shape, rhs_shape)[side])


def _save(ctx: Any, inputs: Any, output: tuple[Any, ...]) -> None:
    lhs, rhs, sizes, _, key, rule, geometry = inputs
    ctx.description = (rule, geometry, lhs.shape, rhs.shape)
    parts = [None if part.ndim == 1 else part for part in output[1:]]
    saved = Saved(*parts[:_PARTS]), Saved(*parts[_PARTS:])
    needed = [
        for_backward(side, inputs, saved) if ctx.needs_input_grad[side] else Saved()
        for side in (LHS, RHS)
    ]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(sizes, key, *needed[LHS], *needed[RHS])


def _backward(ctx: Any, gradient: Any, *_: Any) -> tuple[Any, ...]:
    sizes, key, *parts = ctx.saved_tensors
    if gradient is None:
        return (None,) * 7
    if not is_transformed() and torch.is_grad_enabled() and not gradient.requires_grad:
        # The saved codes have no history, so a second derivative would silently leave them out.
        gradient = gradient.detach().requires_grad_()
    results = [
        None
        if saved[0] is None
        else _gradient(gradient, *saved, sizes, key, side, *ctx.description)
        for side, saved in enumerate((parts[:_PARTS], parts[_PARTS:]))
    ]
    return (*results, None, None, None, None, None)


_product_qt = with_derivative(product_qt, _backward, _save)
_gradient = with_derivative(product_qt_backward)


def differentiable_product(*inputs: Any) -> Any:
    return _product_qt(*inputs)[0]
