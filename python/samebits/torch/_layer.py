"""A quantized layer's whole forward pass, as the operator samebits::layer_qt.

TorchScript, torch.fx and torch.export record the call and not what is inside it, just as they do
for PyTorch's own linear layer. No size or check of one example is therefore frozen into a graph.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.torch._functions import Call
from samebits.torch._state import advance_key, advance_range, range_of_rows, stored_range
from samebits.training import operators
from samebits.training.product import Product, rule_from_text

# The buffers that a rule may add to a layer.
STATE = ("act_range", "act_batches", "rounding_step")
_RAGGED_WEIGHT = (0, 2, 1)


def is_sharded(x: Any) -> bool:
    """Whether x is a DTensor, without the slow import of that class."""
    return hasattr(x, "placements")


def define_whole(name: str, function: Callable[..., Tensor], writes: Sequence[str] = ()) -> None:
    """An operator that graphs record as one call, and that runs as the calls inside it."""
    schema = torch.library.infer_schema(function, mutates_args=writes).replace("SymInt", "int")
    torch.library.define(f"samebits::{name}", schema)
    # The second key takes the operator apart before torch.func's transforms see it.
    for key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
        torch.library.impl(f"samebits::{name}", key, function)


def window_steps(window: Sequence[int]) -> tuple[int, list[Sequence[int]]]:
    """The number of groups; and the axes' strides, dilations, paddings before and after, and the
    dilations of the input.

    A window holds the number of groups, then four of those for each axis, and then the input's
    dilations if it has any. A linear layer's is empty.
    """
    groups, *rest = window
    axes = len(rest) // 4
    fields: list[Sequence[int]] = [rest[field : 4 * axes : 4] for field in range(4)]
    return groups, [*fields, rest[4 * axes :] or [1] * axes]


def as_batch(x: Tensor, shape: Sequence[int], is_conv: bool) -> Tensor:
    """x with exactly one axis before its channels. `shape` is the weight's."""
    if is_conv:
        return x.unsqueeze(0) if x.ndim == len(shape) - 1 else x
    if x.ndim == 0 or x.shape[-1] != shape[-1]:
        raise InvalidValueError(
            f"the input has shape {tuple(x.shape)}; its last axis must be {shape[-1]}"
        )
    return x


def _linear(call: Call, bias: Tensor | None) -> Tensor:
    input = call.lhs
    if call.rule.act_batch_axes is None:
        call.lhs = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    output = operators.dot_general(call, (((call.lhs.ndim - 1,), (1,)), ((), ())))
    output = call.result(output if bias is None else output + bias)
    # FSDP warns of a module that returns a view.
    is_whole = output.ndim == input.ndim
    return output if is_whole else output.reshape(*input.shape[:-1], output.shape[-1])


def _conv(call: Call, input: Tensor, bias: Tensor | None, window: Sequence[int]) -> Tensor:
    groups, (strides, dilations, before, after, spreads) = window_steps(window)
    pads = list(zip(before, after, strict=True))
    output = operators.conv_general(call, (strides, spreads, dilations), pads, None, groups)
    if 0 in output.shape[2:]:
        raise InvalidValueError(
            f"the input has shape {tuple(input.shape)}, which is smaller than the kernel"
        )
    if bias is not None:
        output = output + bias.view(-1, *(1,) * len(strides))
    output = call.result(output, is_conv=True)
    return output if output.ndim == input.ndim else output.squeeze(0)


def run_layer(
    call: Call, input: Tensor, bias: Tensor | None, window: Sequence[int], sizes: Tensor | None
) -> Tensor:
    """`call` has the weight with its outputs first, and as_batch() of the input."""
    if sizes is None:
        return _conv(call, input, bias, window) if window else _linear(call, bias)
    call.rhs = call.rhs.permute(_RAGGED_WEIGHT)
    return call.result(operators.ragged_dot(call, sizes))


class _RowsCall(Call):
    """Under act_batch_axes, a range depends on how the input's axes become rows."""

    find_range: Callable[..., Tensor]

    def range_for(self, lhs: Tensor, rhs: Tensor, geometry: tuple[int, ...]) -> Tensor | None:
        product = Product(self.rule, geometry, tuple(lhs.shape), tuple(rhs.shape))
        return self.find_range(product, lhs.detach().float(), self.rows[0])


def _forward(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    window: Sequence[int],
    rule: str,
    act_range: Tensor | None,
    act_batches: Tensor | None,
    rounding_step: Tensor | None,
    name: Tensor | None,
    key_words: Tensor | None,
    training: bool,
    sync_ranges: bool,
    sizes: Tensor | None = None,
) -> Tensor:
    """`weight` has its outputs first. With `sizes` it is a stack, as for ragged_dot_qt."""
    if is_sharded(input) or is_sharded(weight):
        raise InvalidTypeError(
            "a quantized layer cannot multiply a DTensor, so tensor parallelism is not supported; "
            "shard the model with fully_shard, or leave this layer in float"
        )
    batch, parsed = as_batch(input, weight.shape, bool(window)), rule_from_text(rule)
    key = ends = None
    has_range = parsed.act_static_scale and act_range is not None and batch.is_floating_point()
    if parsed.bwd_stochastic_rounding and rounding_step is not None and key_words is not None:
        # With a copy, a graph of eval mode writes to no buffer.
        step = rounding_step if training else rounding_step.clone()
        key = torch.cat([key_words.to(step.device), advance_key(step, [], training)])
    if has_range and parsed.act_batch_axes is not None and name is not None:
        call = _RowsCall(batch, weight, parsed, key, (0, 0))
        held = (act_range, act_batches), bytes(name.tolist()).decode(), training, sync_ranges
        call.find_range = lambda *operands: range_of_rows(*operands, *held)
        return run_layer(call, input, bias, window, sizes)
    if has_range:
        floats = batch.detach().float()
        state = (
            floats if window else floats.reshape(-1, batch.shape[-1]),
            act_range,
            act_batches,
            rule,
        )
        ends = advance_range(*state, True, sync_ranges) if training else stored_range(*state, name)
    return run_layer(Call(batch, weight, parsed, key, ends), input, bias, window, sizes)


def _round_table(rows: Tensor, rule: str) -> Tensor:
    """The values that the rows of a table have when it is quantized."""
    matrix = rows.reshape(math.prod(rows.shape[:-1]), rows.shape[-1])
    call = Call(matrix.new_zeros(0, matrix.shape[1]), matrix, rule_from_text(rule), None, None)
    return operators.round_table(call).to(rows.dtype).reshape(rows.shape)


define_whole("layer_qt", _forward, STATE)
define_whole("table_qt", _round_table)
