"""Runs attention and GELU on the core's kernels too, inside the modules that hold packed layers."""

import math
import threading
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from samebits import _core
from samebits.torch._converted import PackedLayer, is_plain_call
from samebits.torch._engines import for_core


def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor | None:
    """None for a call that the kernel does not take."""
    operands, mask = (query, key, value), attn_mask
    if not all(is_plain_call(x) and x.ndim == 4 and x.numel() > 0 for x in operands):
        return None
    is_shared = key.shape[:3] == value.shape[:3] and len(key) == len(query)
    has_heads = enable_gqa or key.shape[1] == query.shape[1]
    if dropout_p or not (is_shared and has_heads) or (is_causal and mask is not None):
        return None
    if is_causal:
        mask = torch.ones(query.shape[2], key.shape[2], dtype=torch.bool).tril()
    if mask is not None:
        if all(stride == 0 for stride in mask.stride()[-2:-1]):  # it is the same for each query
            mask = mask[..., :1, :] if mask.ndim > 1 else mask
        mask = torch.where(mask, 0.0, -math.inf) if mask.dtype == torch.bool else mask
        if not is_plain_call(mask):
            return None
        mask = mask[(None,) * (4 - mask.ndim)]
    factor = 1 / math.sqrt(query.shape[3]) if scale is None else scale
    queries, keys, values = (for_core(x.transpose(1, 2)) for x in operands)
    output = _core.attention(queries, keys, values, for_core(mask), factor)
    return torch.from_numpy(output).transpose(1, 2)


def _gelu(input: Tensor, approximate: str = "none") -> Tensor | None:
    if not (is_plain_call(input) and approximate in ("none", "tanh")):
        return None
    return torch.from_numpy(_core.gelu(for_core(input), approximate == "tanh"))


_KERNELS: dict[Any, Any] = {
    functional.scaled_dot_product_attention: _attention,
    functional.gelu: _gelu,
}


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, function: Any, _: Any, arguments: Any = (), options: Any = None
    ) -> Any:
        kernel, options = _KERNELS.get(function), options or {}
        result = kernel(*arguments, **options) if kernel else None
        return function(*arguments, **options) if result is None else result


class _Entered(threading.local):
    # The outermost module under way on this thread that has the hooks.
    module: nn.Module | None = None


_entered = _Entered()


def _enter(module: nn.Module, _: Any) -> None:
    if not torch.compiler.is_compiling() and _entered.module is None:
        _entered.module = module
        _Redirect().__enter__()


def _leave(module: nn.Module, *_: Any) -> None:
    if not torch.compiler.is_compiling() and _entered.module is module:
        _entered.module = None
        torch.overrides._pop_mode()


def use_float_kernels(model: nn.Module) -> None:
    for module in model.modules():
        is_holder = any(
            isinstance(x, PackedLayer) and x.op_name == "linear" for x in module.children()
        )
        if is_holder and _enter not in module._forward_pre_hooks.values():
            module.register_forward_pre_hook(_enter)
            module.register_forward_hook(_leave, always_call=True)


def drop_float_kernels(model: nn.Module) -> None:
    for module in model.modules():
        for hooks in (module._forward_pre_hooks, module._forward_hooks):
            for key in [key for key, hook in hooks.items() if hook in (_enter, _leave)]:
                del hooks[key]
