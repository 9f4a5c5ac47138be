"""Gives a model's layers a quantized forward pass, and leaves the rest of each layer as it is."""

import functools
import inspect
import sys
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samebits._base.errors import InvalidValueError, check_type
from samebits.rules.rule import QtRule
from samebits.torch._layer import STATE
from samebits.training.layers import choose_rules, layer_words
from samebits.training.product import rule_text

Model = TypeVar("Model", bound=nn.Module)
# These modules of PyTorch give a layer a subclass that they make on the spot.
_SUBCLASS_MAKERS = ("torch.nn.utils.parametrize", "torch.distributed.")


class QtLayer:
    """A mixin that comes before a layer's own class. TorchScript can compile its forward pass.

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

    def _adopt(self, rule: QtRule, name: str, words: tuple[int, ...], sync_ranges: bool) -> None:
        self.rule, self._sync_ranges = rule, sync_ranges
        is_static, is_stochastic = rule.act_static_scale, rule.bwd_stochastic_rounding
        # torch.compile would compile each of a model's blocks anew if these were not tensors.
        letters = list(name.encode())
        self._name = torch.tensor(letters, dtype=torch.uint8, device="cpu") if is_static else None
        self._words = (
            torch.tensor(words, dtype=torch.int32, device="cpu") if is_stochastic else None
        )
        # Reading a parametrized weight can change it, as spectral_norm does.
        held = [*self.parameters()] or [self.weight]  # type: ignore[attr-defined]
        for buffer, is_wanted in zip(STATE, (is_static, is_static, is_stochastic), strict=True):
            if not is_wanted:
                self._buffers.pop(buffer, None)
            elif buffer not in self._buffers:
                self._buffers[buffer] = _blank_state(buffer, held[0].device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rule":  # the forward pass reads it as text, which TorchScript can hold
            self._rule_text = rule_text(value)
        super().__setattr__(name, value)

    def _run(self, input: Tensor, weight: Tensor, window: list[int]) -> Tensor:
        output: Tensor = torch.ops.samebits.layer_qt(
            input,
            weight,
            self.bias,
            window,
            self._rule_text,
            self.act_range if hasattr(self, "act_range") else None,
            self.act_batches if hasattr(self, "act_batches") else None,
            self.rounding_step if hasattr(self, "rounding_step") else None,
            self._name,
            self._words,
            self.training,
            self._sync_ranges,
        )
        return output

    def _apply(self, *arguments: Any, **options: Any) -> Any:
        """The state follows the model's device and nothing else.

        In 16 bits a range's average would stall, and to_empty would leave any bytes as a range.
        """
        before = {name: self._buffers[name] for name in STATE if name in self._buffers}
        super()._apply(*arguments, **options)  # type: ignore[misc]
        for name, old in before.items():
            device = self._buffers[name].device
            self._buffers[name] = _blank_state(name, device) if old.is_meta else old.to(device)
        return self

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A checkpoint of the float model loads too, and the state then starts afresh."""
        given = [x for key, x in state.items() if key.startswith(prefix) and torch.is_tensor(x)]
        for name in self._buffers.keys() & STATE if given else ():
            blank = _blank_state(name, given[0].device)
            state[prefix + name] = state.get(prefix + name, blank).to(blank.dtype)
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]

    def extra_repr(self) -> str:
        own = super().extra_repr()  # type: ignore[misc]
        return f"{own}{', ' if own else ''}rule={self.rule!r}"

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank_layer, (self.float_class,), self.__getstate__()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "_key_words" in state:  # an earlier release's pickle
            self._adopt(self.rule, "", vars(self).pop("_key_words"), self._sync_ranges)


def _blank_state(name: str, device: torch.device) -> Tensor:
    if name == "act_range":
        return torch.zeros(2, dtype=torch.float32, device=device)
    return torch.zeros((), dtype=torch.int64, device=device)


class QtLinear(QtLayer):
    op_name = "linear"

    def matrix(self) -> Tensor:
        """[outputs, inputs]"""
        return self.weight

    def forward(self, input: Tensor) -> Tensor:
        no_window: list[int] = []
        return self._run(input, self.matrix(), no_window)


class QtTransposedLinear(QtLinear):
    """Hugging Face's Conv1D, which is a linear layer with its weight as [inputs, outputs]."""

    def matrix(self) -> Tensor:
        return self.weight.t()

    def forward(self, x: Tensor) -> Tensor:  # x, as Conv1D names it
        no_window: list[int] = []
        return self._run(x, self.matrix(), no_window)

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
        return pairs if self.padding_mode == "zeros" else [(0, 0) for _ in pairs]

    def padded(self, x: Tensor) -> Tensor:
        """x with its padding, unless that is zeros, which the product adds by itself."""
        if self.padding_mode == "zeros":
            return x
        return nn.functional.pad(x, self._reversed_padding_repeated_twice, self.padding_mode)

    def forward(self, input: Tensor) -> Tensor:
        window, strides, dilations = [self.groups], list(self.stride), list(self.dilation)
        for axis, (before, after) in enumerate(self.zero_padding()):
            window += [strides[axis], dilations[axis], before, after]
        return self._run(self.padded(input), self.weight, window)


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
    # TorchScript reads the first annotations that it finds, and cannot compile the mixin's.
    members = {"float_class": kind, "__annotations__": inspect.get_annotations(kind)}
    return type(f"Qt{kind.__name__}", (mixin, kind), members)


def _blank_layer(kind: type) -> Any:
    return object.__new__(_quantized_class(kind))


def _float_class(kind: type) -> type:
    """A layer's own class, under those that samebits and PyTorch have put over it."""
    if kind.__module__.startswith(_SUBCLASS_MAKERS):
        return _float_class(kind.__bases__[-1])
    return getattr(kind, "float_class", kind)


def _rebased(kind: type, base: type) -> type:
    """`base`, under any classes that PyTorch has made for `kind`, which it expects first."""
    if not kind.__module__.startswith(_SUBCLASS_MAKERS):
        return base
    *mixins, former = kind.__bases__
    inner = _rebased(former, base)
    name = kind.__name__.removesuffix(former.__name__) + inner.__name__
    return type(name, (*mixins, inner), dict(vars(kind)))


def _find_layers(model: nn.Module) -> list[tuple[str, Any, type[QtLayer]]]:
    # Attention reads its out_proj's weight without calling it, so no rule could take effect there.
    unused = {id(m.out_proj) for m in model.modules() if isinstance(m, nn.MultiheadAttention)}
    return [
        (name, module, mixin)
        for name, module in model.named_modules()
        if id(module) not in unused and (mixin := _mixin_for(_float_class(type(module))))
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
    for (name, module, _), rule, own_words in zip(layers, chosen, words, strict=True):
        own_class = _float_class(type(module))
        if rule is not None:
            module.__class__ = _rebased(type(module), _quantized_class(own_class))
            module._adopt(rule, name, own_words, bool(sync_ranges))
        elif isinstance(module, QtLayer):
            module._adopt(QtRule(), name, own_words, False)
            module.__class__ = _rebased(type(module), own_class)
            del module.rule, module._rule_text, module._sync_ranges, module._name, module._words
    _avoid_fused_paths(model)
    return model
