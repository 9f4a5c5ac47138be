"""A quantized layer's whole forward pass, as the operator samebits::layer_qt.

TorchScript, torch.fx and torch.export record the call and not what is inside it, just as they do
for PyTorch's own linear layer. No size or check of one example is therefore frozen into a graph.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.torch._functions import Call
from samebits.torch._state import advance_key, advance_range, stored_range
from samebits.training import operators
from samebits.training.product import rule_from_text

# The buffers that a rule may add to a layer.
STATE = ("act_range", "act_batches", "rounding_step")
_PLAIN_DOT = (((1,), (1,)), ((), ()))


def is_sharded(x: Any) -> bool:
    """Whether x is a DTensor, without the slow import of that class."""
    return hasattr(x, "placements")


def _as_batch(x: Tensor, weight: Tensor) -> Tensor:
    """x with exactly one axis before its channels."""
    is_linear, shape = weight.ndim == 2, tuple(x.shape)
    if not is_linear:
        return x.unsqueeze(0) if x.ndim == weight.ndim - 1 else x
    if x.ndim == 0 or shape[-1] != weight.shape[1]:
        raise InvalidValueError(
            f"the input has shape {shape}; its last axis must be {weight.shape[1]}"
        )
    return x.reshape(math.prod(shape[:-1]), weight.shape[1])


def _linear(call: Call, input: Tensor, bias: Tensor | None) -> Tensor:
    output = operators.dot_general(call, _PLAIN_DOT)
    output = call.result(output if bias is None else output + bias)
    # FSDP warns of a module that returns a view.
    return output if input.ndim == 2 else output.reshape(*input.shape[:-1], output.shape[1])


def _conv(call: Call, input: Tensor, bias: Tensor | None, window: Sequence[int]) -> Tensor:
    groups, *axes = window
    strides, dilations, before, after = (axes[field::4] for field in range(4))
    pads = list(zip(before, after, strict=True))
    output = operators.conv_general(call, (strides, None, dilations), pads, None, groups)
    if 0 in output.shape[2:]:
        raise InvalidValueError(
            f"the input has shape {tuple(input.shape)}, which is smaller than the kernel"
        )
    if bias is not None:
        output = output + bias.view(-1, *(1,) * len(strides))
    output = call.result(output, is_conv=True)
    return output if output.ndim == input.ndim else output.squeeze(0)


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
) -> Tensor:
    """`weight` has its outputs first. A linear layer's `window` is empty. A convolution's holds its
    number of groups, and then each axis's stride, dilation, and padding before and after.
    """
    if is_sharded(input) or is_sharded(weight):
        raise InvalidTypeError(
            "a quantized layer cannot multiply a DTensor, so tensor parallelism is not supported; "
            "shard the model with fully_shard, or leave this layer in float"
        )
    batch, parsed, key, ends = _as_batch(input, weight), rule_from_text(rule), None, None
    if parsed.act_static_scale and act_range is not None and batch.is_floating_point():
        state = (batch.detach().float(), act_range, act_batches, rule)
        ends = advance_range(*state, True, sync_ranges) if training else stored_range(*state, name)
    if parsed.bwd_stochastic_rounding and rounding_step is not None and key_words is not None:
        # With a copy, a graph of eval mode writes to no buffer.
        step = rounding_step if training else rounding_step.clone()
        key = torch.cat([key_words.to(step.device), advance_key(step, [], training)])
    call = Call(batch, weight, parsed, key, ends)
    return _conv(call, input, bias, window) if window else _linear(call, input, bias)


torch.library.define(
    "samebits::layer_qt",
    torch.library.infer_schema(_forward, mutates_args=STATE).replace("SymInt", "int"),
)
# The second key takes the operator apart before torch.func's transforms see it.
for _key in ("CompositeImplicitAutograd", "FuncTorchDynamicLayerFrontMode"):
    torch.library.impl("samebits::layer_qt", _key, _forward)
