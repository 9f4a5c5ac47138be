"""What a converted layer's `weight` is: a tensor that can be read, but not changed or trained."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from samebits._base.errors import InvalidValueError

_ASK_FOR_GRADIENT = (
    Tensor.grad.__get__,
    Tensor.retain_grad,
    Tensor.register_hook,
    Tensor.backward,
    torch.autograd.grad,
    torch.autograd.backward,
)
_SWITCH_GRADIENT = (Tensor.requires_grad_, Tensor.requires_grad.__set__)
_READ_MEMORY = (Tensor.numpy, Tensor.tolist, Tensor.__array__, Tensor.__dlpack__, Tensor.__repr__)


def refuse_change(name: str) -> InvalidValueError:
    return InvalidValueError(
        f"{name} is converted to codes, which cannot be changed in place; to merge adapters into "
        "it, call samebits.torch.merge_lora"
    )


class WeightView(Tensor):
    """Its shape and dtype cost nothing. Any use of its elements dequantizes them anew."""

    label: str
    read: Callable[[], Tensor]

    def __new__(cls, label: str, read: Callable[[], Tensor], like: Tensor, device: Any) -> Any:
        view = Tensor._make_wrapper_subclass(cls, like.shape, dtype=like.dtype, device=device)
        view.label, view.read = label, read
        return view

    @classmethod
    def __torch_function__(
        cls, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        leaves = pytree.tree_leaves((arguments, options))
        view = next(x for x in leaves if isinstance(x, cls))
        is_switched_on = function in _SWITCH_GRADIENT and all([*arguments[1:], *options.values()])
        if function in _ASK_FOR_GRADIENT or is_switched_on:
            raise InvalidValueError(
                f"{view.label} is converted to codes, which have no gradient; train adapters with "
                "add_lora, or train the model before convert"
            )
        if function == Tensor.data.__set__:
            raise refuse_change(view.label)
        if function in (Tensor.data.__get__, Tensor.detach, *_SWITCH_GRADIENT):
            return view
        if function in _READ_MEMORY:
            return function(view.read(), *arguments[1:], **options)
        if function == Tensor.__setitem__ and arguments[0] is view:
            raise refuse_change(view.label)
        with torch._C.DisableTorchFunctionSubclass():
            return function(*arguments, **options)

    @classmethod
    def __torch_dispatch__(
        cls, operator: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        options = options or {}
        for place, declared in enumerate(operator._schema.arguments):
            given = arguments[place] if place < len(arguments) else options.get(declared.name)
            if declared.alias_info and declared.alias_info.is_write and isinstance(given, cls):
                raise refuse_change(given.label)
        arguments, options = pytree.tree_map_only(cls, lambda x: x.read(), (arguments, options))
        return operator(*arguments, **options)
