"""Gives an operator its derivative, for autograd and for torch.func alike."""

from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from samebits._base.errors import InvalidValueError
from samebits.torch._vmap import one_by_one


def is_transformed() -> bool:
    return bool(torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0)


def _refuse(*_: Any) -> NoReturn:
    raise InvalidValueError(
        "a quantized product has only first derivatives, in reverse mode; gradients of gradients "
        "and forward-mode derivatives need a layer that is left in float"
    )


def with_derivative(
    operator: Any,
    derivative: Callable[..., Any] = _refuse,
    save: Callable[..., None] = lambda ctx, inputs, output: None,
) -> Callable[..., Any]:
    """A function that calls `operator` under whichever kind of differentiation is at work."""
    operator.register_autograd(derivative, setup_context=save)
    operator.register_vmap(partial(one_by_one, operator))

    # torch.func cannot use the derivative that is registered for an operator, and forward mode
    # would take it as zero. Both use this class, which TorchScript and torch.export cannot store.
    class Transformed(torch.autograd.Function):
        forward = staticmethod(lambda *inputs: operator(*inputs))
        setup_context = staticmethod(save)
        backward = staticmethod(derivative)
        jvp = staticmethod(_refuse)
        vmap = staticmethod(lambda *inputs: one_by_one(Transformed.apply, *inputs))

    return lambda *inputs: (Transformed.apply if is_transformed() else operator)(*inputs)
