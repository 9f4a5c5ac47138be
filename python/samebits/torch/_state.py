"""The operators that read and advance a layer's static range and its step of stochastic rounding.

They are operators so that a compiled, traced or exported model looks at the state when it runs.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from samebits.rules.rule import LHS
from samebits.torch._engines import TorchArrays, run
from samebits.torch._vmap import one_by_one
from samebits.training import row_ranges
from samebits.training.layers import check_calibrated, has_fixed_range
from samebits.training.product import Product, range_rule, rule_from_text
from samebits.training.row_ranges import Rows


def _is_recomputing() -> bool:
    """Activation checkpointing repeats a forward pass during backward, and needs the same codes."""
    return bool(torch._C._current_graph_task_id() != -1)


def _is_distributed() -> bool:
    return bool(torch.distributed.is_available() and torch.distributed.is_initialized())


@torch.library.custom_op("samebits::stored_range", mutates_args=())
def stored_range(x: Tensor, ends: Tensor, batches: Tensor, rule: str, name: Tensor) -> Tensor:
    """The static range to quantize x with in eval mode. `name` is the layer's, in UTF-8."""
    if has_fixed_range(rule_from_text(rule)):
        return advance_range(x, ends.clone(), batches.clone(), rule, False, False)
    # A CUDA graph cannot read a number while it is captured; its warm-up runs have done so.
    if x.numel() > 0 and not (x.is_cuda and torch.cuda.is_current_stream_capturing()):
        check_calibrated(bytes(name.tolist()).decode(), int(batches))
    return ends.clone()


@torch.library.custom_op("samebits::advance_range", mutates_args=("ends", "batches"))
def advance_range(
    x: Tensor, ends: Tensor, batches: Tensor, rule: str, training: bool, across_ranks: bool
) -> Tensor:
    """The static range to quantize x with. While none has been stored, that is x's own."""
    seen = run(x.device, "batch_range", range_rule(rule_from_text(rule), x.ndim > 2), x)
    if training and not _is_recomputing():
        if across_ranks and _is_distributed():
            seen[0].neg_()
            torch.distributed.all_reduce(seen, torch.distributed.ReduceOp.MAX)
            seen[0].neg_()
        ends.copy_(run(x.device, "moved_range", ends, batches, seen))
        batches.add_(seen.isfinite().all())
    return torch.where((batches > 0) | (seen[0] > seen[1]), ends, seen)


@torch.no_grad()
def range_of_rows(
    product: Product,
    x: Tensor,
    rows: Rows,
    state: tuple[Tensor, Tensor],
    name: str,
    training: bool,
    across_ranks: bool,
) -> Any:
    """Takes the place of those two under act_batch_axes. The first batch gives `ends` its shape."""
    xp, (ends, batches) = TorchArrays(x.device), state
    if x.numel() == 0:
        return ends.new_zeros(2)
    seen = row_ranges.seen_range(xp, product, LHS, x, rows)
    if batches > 0:
        row_ranges.check_same_shape(name, ends.shape, seen.shape)
    if training and not _is_recomputing():
        if across_ranks and _is_distributed():
            torch.distributed.all_reduce(seen)
            seen /= torch.distributed.get_world_size()
        moved, count = row_ranges.averaged_range(xp, ends.resize_as_(seen), batches, seen)
        ends.copy_(moved)
        batches.copy_(count)
    elif not training and not has_fixed_range(product.rule):
        check_calibrated(name, int(batches))
    return row_ranges.for_each_row(xp, ends.clone() if batches > 0 else seen, rows)


def _mapped_range(operator: Any, info: Any, axes: Sequence[Any], *inputs: Any) -> Any:
    """Samples that share a range count as one batch. Stacked models each have their own range."""
    if axes[1] is None:
        return operator(*inputs), None
    return one_by_one(operator, info, axes, *inputs)


for _operator in (stored_range, advance_range):
    _operator.register_fake(lambda x, ends, *_: torch.empty_like(ends))
    _operator.register_vmap(partial(_mapped_range, _operator))


@torch.library.custom_op("samebits::advance_key", mutates_args=("step",))
def advance_key(step: Tensor, words: Sequence[int], training: bool) -> Tensor:
    """`words`, the rank and the step."""
    if training and not _is_recomputing():
        step.add_(1)
    rank = torch.distributed.get_rank() if _is_distributed() else 0
    start = torch.tensor([*words, rank], dtype=torch.int32, device=step.device)
    return torch.cat([start, step.to(torch.int32).view(1)])


@advance_key.register_fake
def _(step: Any, words: Any, training: bool) -> Any:
    return step.new_empty(len(words) + 2, dtype=torch.int32)


advance_key.register_vmap(partial(one_by_one, advance_key))
