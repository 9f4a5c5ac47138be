"""The three operators on PyTorch's tensors."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.rules.rule import QtRule
from samebits.torch._library import product_qt
from samebits.training import operators
from samebits.training.product import rule_text


def _integer_tensor(value: Any, name: str, device: torch.device) -> Tensor:
    if isinstance(value, (list, tuple)) and len(value) == 0:
        return torch.zeros(0, dtype=torch.int64, device=device)
    try:
        tensor = torch.as_tensor(value, device=device)
    except (TypeError, ValueError, RuntimeError):
        raise InvalidTypeError(f"{name} is {value!r}; it must hold integers") from None
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise InvalidTypeError(f"{name} is {tensor.dtype}; it must hold integers")
    return tensor.to(torch.int64)


class Call:
    """Computes in float32. `dtype` is what the result should then be cast to."""

    def __init__(self, lhs: Any, rhs: Any, rule: Any, key: Any, act_range: Any) -> None:
        for name, x in (("lhs", lhs), ("rhs", rhs)):
            if not (isinstance(x, Tensor) and x.is_floating_point()):
                held = x.dtype if isinstance(x, Tensor) else type(x).__name__
                raise InvalidTypeError(f"{name} is {held}; it must be a tensor of floats")
        device = lhs.device
        if rhs.device != device:
            raise InvalidValueError(f"lhs is on {device}, and rhs on {rhs.device}")
        self.rule = operators.checked_rule(rule, key, act_range)
        self.dtype = torch.promote_types(lhs.dtype, rhs.dtype)
        if device.type != "meta" and torch.is_autocast_enabled(device.type):
            self.dtype = torch.get_autocast_dtype(device.type)
        self._key = self._range = None
        if self.rule.bwd_stochastic_rounding:
            words = operators.key_words(key) if isinstance(key, int) else key
            self._key = _integer_tensor(words, "key", device).to(torch.int32).flatten()
        if act_range is not None:
            self._range = torch.as_tensor(act_range, dtype=torch.float32, device=device).detach()
            operators.check_range_shape(self._range)

    def __call__(
        self, lhs: Any, rhs: Any, sizes: Any, rule: QtRule, geometry: tuple[int, ...]
    ) -> Any:
        arrays = (lhs.float(), rhs.float(), sizes, self._range, self._key)
        return product_qt(*arrays, rule_text(rule), geometry)[0]

    def permute(self, x: Any, order: Sequence[int]) -> Any:
        return x if list(order) == list(range(x.ndim)) else x.permute(order)


def in_layout_of(output: Tensor, lhs: Tensor) -> Tensor:
    """As PyTorch's convolutions: channels-last images give channels-last outputs."""
    last = torch.channels_last
    keeps = lhs.ndim == 4 and not lhs.is_contiguous() and lhs.is_contiguous(memory_format=last)
    return output.contiguous(memory_format=last) if keeps else output.contiguous()


def dot_general_qt(
    lhs: Tensor,
    rhs: Tensor,
    dimension_numbers: Any,
    rule: QtRule,
    *,
    key: int | Tensor | None = None,
    act_range: Any = None,
) -> Tensor:
    """`jax.lax.dot_general` of an activation and a weight, quantized as `rule` says.

    `key` seeds stochastic rounding, and should be new at each step. `act_range` is (low, high), for
    a rule with `act_static_scale`.
    """
    call = Call(lhs, rhs, rule, key, act_range)
    output = operators.dot_general(call, lhs, rhs, dimension_numbers, call.rule)
    return output.to(call.dtype).contiguous()


def conv_general_qt(
    lhs: Tensor,
    rhs: Tensor,
    window_strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    rule: QtRule,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    *,
    key: int | Tensor | None = None,
    act_range: Any = None,
) -> Tensor:
    """`jax.lax.conv_general_dilated`, quantized as `rule` says; by default NCHW with OIHW.

    `key` and `act_range` are as in `dot_general_qt`.
    """
    call = Call(lhs, rhs, rule, key, act_range)
    options = (lhs_dilation, rhs_dilation, dimension_numbers, feature_group_count)
    output = operators.conv_general(call, lhs, rhs, window_strides, padding, call.rule, *options)
    return in_layout_of(output.to(call.dtype), lhs)


def ragged_dot_qt(
    lhs: Tensor,
    rhs: Tensor,
    group_sizes: Tensor | Sequence[int],
    rule: QtRule,
    *,
    key: int | Tensor | None = None,
    act_range: Any = None,
) -> Tensor:
    """Multiplies consecutive groups of the rows of lhs [M, K] by their matrices of rhs [G, K, N].

    Rows past the last group give zeros. `key` and `act_range` are as in `dot_general_qt`.
    """
    call = Call(lhs, rhs, rule, key, act_range)
    sizes = _integer_tensor(group_sizes, "group_sizes", lhs.device)
    return operators.ragged_dot(call, lhs, rhs, sizes, call.rule).to(call.dtype)
