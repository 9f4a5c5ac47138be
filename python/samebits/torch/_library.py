"""The operators that are registered with PyTorch, in the namespace `samebits`.

`rule` is a QtRule as text, and the rest is as in samebits.training.product.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits.rules.rule import LHS, RHS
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
    output, left, right = run(lhs.device, "forward", product, lhs, rhs, sizes, act_range)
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
        for_backward(side, inputs, saved) if inputs[side].requires_grad else Saved()
        for side in (LHS, RHS)
    ]
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(sizes, key, *needed[LHS], *needed[RHS])


def _backward(ctx: Any, gradient: Any, *_: Any) -> tuple[Any, ...]:
    sizes, key, *parts = ctx.saved_tensors
    results = [
        product_qt_backward(gradient, *saved, sizes, key, side, *ctx.description)
        if saved[0] is not None and gradient is not None
        else None
        for side, saved in enumerate((parts[:_PARTS], parts[_PARTS:]))
    ]
    return (*results, None, None, None, None, None)


product_qt.register_autograd(_backward, setup_context=_save)


def _is_recomputing() -> bool:
    """Activation checkpointing repeats a forward pass during backward, and needs the same codes."""
    return bool(torch._C._current_graph_task_id() != -1)


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


@torch.library.custom_op("samebits::advance_range", mutates_args=("ends", "batches"))
def advance_range(
    x: Tensor, ends: Tensor, batches: Tensor, rule: str, training: bool, across_ranks: bool
) -> Tensor:
    """The static range to quantize x with. While none has been stored, that is x's own."""
    if not training and x.is_cpu and batches > 0:  # on another device, asking would wait for it
        return ends.clone()
    seen = run(x.device, "batch_range", rule_from_text(rule), x)
    if training and not _is_recomputing():
        if across_ranks and _is_distributed():
            seen[0].neg_()
            torch.distributed.all_reduce(seen, torch.distributed.ReduceOp.MAX)
            seen[0].neg_()
        ends.copy_(run(x.device, "moved_range", ends, batches, seen))
        batches.add_(seen.isfinite().all())
    return torch.where((batches > 0) | (seen[0] > seen[1]), ends, seen)


@advance_range.register_fake
def _(x: Any, ends: Any, *_: Any) -> Any:
    return torch.empty_like(ends)


@torch.library.custom_op("samebits::advance_key", mutates_args=("step",))
def advance_key(step: Tensor, words: Sequence[int], training: bool) -> Tensor:
    if training and not _is_recomputing():
        step.add_(1)
    rank = torch.distributed.get_rank() if _is_distributed() else 0
    start = torch.tensor([*words, rank], dtype=torch.int32, device=step.device)
    return torch.cat([start, step.to(torch.int32).view(1)])


@advance_key.register_fake
def _(step: Any, words: Any, training: bool) -> Any:
    return step.new_empty(len(words) + 2, dtype=torch.int32)
