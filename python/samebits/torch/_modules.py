"""Gives a model's layers a quantized forward pass, and leaves the rest of each layer as it is."""

import functools
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samebits._base.errors import InvalidValueError, check_type
from samebits.rules.rule import QtRule
from samebits.torch._functions import Call
from samebits.torch._library import advance_key, advance_range
from samebits.training import operators
from samebits.training.layers import choose_rules, layer_words
from samebits.training.product import rule_text

Model = TypeVar("Model", bound=nn.Module)
_STATE = ("act_range", "act_batches", "rounding_step")
_PLAIN_DOT = (((1,), (1,)), ((), ()))


class QtLayer:
    """A mixin that comes before a layer's own class.

    The layer's state_dict gains entries only if its rule has a static range or stochastic rounding.
    """

    op_name: str
    float_class: type
    rule: QtRule
    # What the float class has.
    weight: Tensor
    bias: Tensor | None
    training: bool
    _buffers: dict[str, Any]

    def _adopt(self, rule: QtRule, words: tuple[int, ...], sync_ranges: bool) -> None:
        self.rule, self._key_words, self._sync_ranges = rule, words, sync_ranges
        wanted = (rule.act_static_scale, rule.act_static_scale, rule.bwd_stochastic_rounding)
        blanks = (torch.zeros(2, dtype=torch.float32), torch.tensor(0), torch.tensor(0))
        for name, is_wanted, blank in zip(_STATE, wanted, blanks, strict=True):
            if not is_wanted:
                self._buffers.pop(name, None)
            elif name not in self._buffers:
                self._buffers[name] = blank.to(self.weight.device)

    def _begin(self, x: Tensor, weight: Tensor) -> Call:
        key = ends = None
        if self.rule.act_static_scale and x.is_floating_point():
            state = (self._buffers["act_range"], self._buffers["act_batches"])
            text = rule_text(self.rule)
            ends = advance_range(x.detach().float(), *state, text, self.training, self._sync_ranges)
        if self.rule.bwd_stochastic_rounding:
            key = advance_key(self._buffers["rounding_step"], self._key_words, self.training)
        return Call(x, weight, self.rule, key, ends)

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """A range stays float32 when the model is cast; in 16 bits its average would stall."""
        before = self._buffers.get("act_range")
        super()._apply(*arguments, **options)  # type: ignore[misc]
        if before is not None and self._buffers["act_range"].dtype != torch.float32:
            self._buffers["act_range"] = before.to(self._buffers["act_range"].device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A checkpoint of the float model loads too, and the state then starts afresh."""
        if any(key.startswith(prefix) for key in state):
            for name in self._buffers.keys() & _STATE:
                state.setdefault(prefix + name, torch.zeros_like(self._buffers[name]))
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]

    def extra_repr(self) -> str:
        own = super().extra_repr()  # type: ignore[misc]
        return f"{own}{', ' if own else ''}rule={self.rule!r}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_layer, (self.float_class,), self.__getstate__()


class QtLinear(QtLayer):
    op_name = "linear"

    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        weight = self.matrix()
        if input.ndim == 0 or input.shape[-1] != weight.shape[1]:
            raise InvalidValueError(
                f"the input has shape {tuple(input.shape)}; its last axis must be {weight.shape[1]}"
            )
        call = self._begin(input.reshape(input.shape[:-1].numel(), weight.shape[1]), weight)
        output = operators.dot_general(call, _PLAIN_DOT)
        if self.bias is not None:
            output = output + self.bias
        return call.result(output).reshape(*input.shape[:-1], weight.shape[0])


class QtTransposedLinear(QtLinear):
    """Hugging Face's Conv1D, which is a linear layer with its weight as [inputs, outputs]."""

    def matrix(self) -> Tensor:
        return self.weight.T

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.weight.shape[1]} outputs, rule={self.rule!r})"


class QtConv(QtLayer):
    op_name = "conv"
    stride: tuple[int, ...]
    dilation: tuple[int, ...]
    groups: int
    padding_mode: str
    _reversed_padding_repeated_twice: list[int]

    def zero_padding(self) -> list[tuple[int, int]]:
        ends = self._reversed_padding_repeated_twice
        pairs = [(ends[at], ends[at + 1]) for at in range(len(ends) - 2, -1, -2)]
        return pairs if self.padding_mode == "zeros" else [(0, 0)] * len(pairs)

    def as_batch(self, x: Tensor) -> Tensor:
        """x with a batch axis, and already padded if the padding mode is not zeros."""
        batch = x.unsqueeze(0) if x.ndim == len(self.stride) + 1 else x
        if self.padding_mode == "zeros":
            return batch
        return nn.functional.pad(batch, self._reversed_padding_repeated_twice, self.padding_mode)

    def forward(self, input: Tensor) -> Tensor:
        batch, steps = self.as_batch(input), (self.stride, None, self.dilation)
        call = self._begin(batch, self.weight)
        output = operators.conv_general(call, steps, self.zero_padding(), None, self.groups)
        if 0 in output.shape[2:]:
            raise InvalidValueError(
                f"the input has shape {tuple(input.shape)}, which is smaller than the kernel"
            )
        if self.bias is not None:
            output = output + self.bias.view(-1, *(1,) * len(self.stride))
        output = call.result(output, is_conv=True)
        return output if batch.ndim == input.ndim else output.squeeze(0)


def _mixin_for(kind: type) -> type[QtLayer] | None:
    """The mixin for a class that computes as a standard layer does; None for any other class."""
    mixins: dict[Any, type[QtLayer]] = {nn.Linear: QtLinear, nn.Conv1d: QtConv, nn.Conv2d: QtConv}
    if hugging_face := sys.modules.get("transformers.pytorch_utils"):
        mixins[hugging_face.Conv1D] = QtTransposedLinear
    for standard, mixin in mixins.items():
        methods = (name for name in ("forward", "_conv_forward") if hasattr(standard, name))
        if issubclass(kind, standard):
            return mixin if all(getattr(kind, m) is getattr(standard, m) for m in methods) else None
    return None


@functools.cache
def _quantized_class(kind: type) -> Any:
    mixin: Any = _mixin_for(kind)
    return type(f"Qt{kind.__name__}", (mixin, kind), {"float_class": kind})


def _blank_layer(kind: type) -> Any:
    return object.__new__(_quantized_class(kind))


def _float_class(module: nn.Module) -> type:
    return module.float_class if isinstance(module, QtLayer) else type(module)


def _find_layers(model: nn.Module) -> list[tuple[str, Any, type[QtLayer]]]:
    # Attention reads its out_proj's weight without calling it, so no rule could take effect there.
    unused = {id(m.out_proj) for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    return [
        (name, module, mixin)
        for name, module in model.named_modules()
        if id(module) not in unused and (mixin := _mixin_for(_float_class(module)))
    ]


def _do_nothing(*_: Any) -> None:
    """A hook, whose presence keeps PyTorch from a fused kernel that would skip the layers."""


def _avoid_fused_paths(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and not module._forward_pre_hooks:
            module.register_forward_pre_hook(_do_nothing)


def quantize_module(
    model: Model, rules: Any, *, seed: int = 0, sync_ranges: bool = True, quiet: bool = False
) -> Model:
    """Makes the Linear, Conv1d, Conv2d and GPT-2 Conv1D layers that `rules` match train quantized.

    The model is changed in place and returned; its parameters stay the same objects. Unless
    `quiet`, what each rule matched goes to standard error. `seed` is that of stochastic rounding.
    With `sync_ranges`, the ranks of a process group agree on static ranges at each training step,
    so all of them must then call the same layers in the same order.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    layers = _find_layers(model)
    words = [layer_words(seed, name) for name, _, _ in layers]
    chosen = choose_rules(rules, [(name, mixin.op_name) for name, _, mixin in layers], quiet)
    for (name, module, _), rule in zip(layers, chosen, strict=True):
        if rule and isinstance(module, nn.modules.lazy.LazyModuleMixin):
            raise InvalidValueError(f"'{name}' is a lazy layer; run the model once first")
        if rule and "forward" in vars(module):
            raise InvalidValueError(f"'{name}' has had its forward replaced; quantize before that")
    for (_, module, _), rule, own_words in zip(layers, chosen, words, strict=True):
        if rule is not None:
            module.__class__ = _quantized_class(_float_class(module))
            module._adopt(rule, own_words, bool(sync_ranges))
        elif isinstance(module, QtLayer):
            module._adopt(QtRule(), own_words, False)
            module.__class__ = module.float_class
            del module.rule
    _avoid_fused_paths(model)
    return model
