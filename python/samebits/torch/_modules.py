"""Gives a model's layers a quantized forward pass, and leaves the rest of each layer as it is."""

from functools import partial
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from samebits._base.errors import InvalidValueError, check_type
from samebits.rules.rule import QtRule
from samebits.torch._classes import (
    Layer,
    Mode,
    _do_nothing,  # noqa: F401 (pickles of samebits 0.1.0 name it here)
    avoid_fused_paths,
    blank_layer,
    count_parameters,
    describe_modules,
    find_layers,
    float_class,
    rebased,
    standard_form,
)
from samebits.torch._forms import Part
from samebits.torch._layer import STATE
from samebits.training.layers import Choice, check_fits, layer_words, spans_rows
from samebits.training.product import rule_text

Model = TypeVar("Model", bound=nn.Module)


class QtCompound(Mode):
    prefix = "Qt"


class QtLayer(Mode):
    """The mode of a product that trains. TorchScript can compile it.

    The layer's state_dict gains entries only if its rule has a static range or stochastic rounding.
    """

    prefix = "Qt"
    rule: QtRule
    # What the form and the float class have.
    matrix: Any
    weight: Tensor
    padding_idx: int | None
    max_norm: float | None
    norm_type: float
    scale_grad_by_freq: bool
    sparse: bool
    training: bool
    _buffers: dict[str, Any]

    def _adopt(
        self, rule: QtRule, name: str, words: tuple[int, ...], sync_ranges: bool, device: Any
    ) -> None:
        self.rule, self._sync_ranges = rule, sync_ranges
        is_static, is_stochastic = rule.act_static_scale, rule.bwd_stochastic_rounding
        # torch.compile would compile each of a model's blocks anew if these were not tensors.
        letters = list(name.encode())
        self._name = torch.tensor(letters, dtype=torch.uint8, device="cpu") if is_static else None
        self._words = (
            torch.tensor(words, dtype=torch.int32, device="cpu") if is_stochastic else None
        )
        for buffer, is_wanted in zip(STATE, (is_static, is_static, is_stochastic), strict=True):
            if not is_wanted:
                self._buffers.pop(buffer, None)
            elif buffer not in self._buffers:
                self._buffers[buffer] = _blank_state(buffer, device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "rule":  # the forward pass reads it as text, which TorchScript can hold
            self._rule_text = rule_text(value)
            self._spans_rows = spans_rows(value)
        super().__setattr__(name, value)

    def _operand(self) -> Tensor:
        matrix: Tensor = self.matrix()
        return matrix

    def _multiply(
        self,
        input: Tensor,
        operand: Tensor,
        bias: Tensor | None,
        window: list[int],
        sizes: Tensor | None = None,
    ) -> Tensor:
        output: Tensor = torch.ops.samebits.layer_qt(
            input,
            operand,
            bias,
            window,
            self._rule_text,
            self.act_range if hasattr(self, "act_range") else None,
            self.act_batches if hasattr(self, "act_batches") else None,
            self.rounding_step if hasattr(self, "rounding_step") else None,
            self._name,
            self._words,
            self.training,
            self._sync_ranges,
            sizes,
        )
        return output

    def _look_up(self, ids: Tensor) -> Tensor:
        """Only the rows that are read are rounded, unless the rule ties a row to others."""
        padding, by_frequency = self.padding_idx, self.scale_grad_by_freq
        rows = nn.functional.embedding(
            ids, self.weight, padding, self.max_norm, self.norm_type, by_frequency, self.sparse
        )
        if not self._spans_rows:
            return torch.ops.samebits.table_qt(rows, self._rule_text)
        table = torch.ops.samebits.table_qt(self.weight, self._rule_text)
        return nn.functional.embedding(ids, table, padding, scale_grad_by_freq=by_frequency)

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
        for name in self._buffers.keys() & STATE if given or isinstance(self, Part) else ():
            blank = _blank_state(name, (given or [self._buffers[name]])[0].device)
            state[prefix + name] = state.get(prefix + name, blank).to(blank.dtype)
            if self.rule.act_batch_axes is not None:  # its shape follows the inputs
                self._buffers[name].resize_(state[prefix + name].shape)
        super()._load_from_state_dict(state, prefix, *rest)  # type: ignore[misc]

    def extra_repr(self) -> str:
        own = super().extra_repr()  # type: ignore[misc]
        return f"{own}{', ' if own else ''}rule={self.rule!r}"

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        if "_key_words" in state:  # an earlier release's pickle
            self._adopt(self.rule, "", vars(self).pop("_key_words"), self._sync_ranges, "cpu")


def _blank_state(name: str, device: torch.device) -> Tensor:
    if name == "act_range":
        return torch.zeros(2, dtype=torch.float32, device=device)
    return torch.zeros((), dtype=torch.int64, device=device)


def _blank_layer(kind: type) -> Any:
    """Pickles of samebits 0.1.0 call this."""
    return blank_layer(QtLayer, standard_form(kind), kind)


def drop_rule(product: Any) -> None:
    """Removes all that QtLayer has added, but not the class."""
    for name in STATE:
        product._buffers.pop(name, None)
    for name in ("rule", "_rule_text", "_spans_rows", "_sync_ranges", "_name", "_words"):
        vars(product).pop(name, None)


def _depth(layer: Layer, part: str) -> int:
    return int(layer.matrices()[part].shape[-1])


def _check(layer: Layer, rule: QtRule) -> None:
    layer.check_changeable()
    for part in layer.part_names() if layer.op != "conv" else ():
        check_fits(layer.product_name(part), rule, partial(_depth, layer, part))


def _apply_rule(layer: Layer, rule: QtRule | None, seed: int, sync_ranges: bool) -> None:
    module = layer.module
    if rule is not None:
        device = next(module.parameters(), None)
        device = (module.weight if device is None else device).device
        layer.set_modes(QtLayer, QtCompound)
        for part, product in layer.products().items():
            name = layer.product_name(part)
            product._adopt(rule, name, layer_words(seed, name), sync_ranges, device)
    elif isinstance(module, Mode):
        drop_rule(module)
        if layer.is_compound:
            vars(module)["_modules"].pop("parts", None)
        module.__class__ = rebased(type(module), float_class(type(module)))


def is_converted(layer: Layer) -> bool:
    return isinstance(layer.module, Mode) and not isinstance(layer.module, QtLayer | QtCompound)


def quantize_module(
    model: Model, rules: Any, *, seed: int = 0, sync_ranges: bool = True, quiet: bool = False
) -> Model:
    """Makes the layers that `rules` match train quantized. docs/training.md lists their kinds.

    The model is changed in place and returned; its parameters stay the same objects. Unless
    `quiet`, a summary goes to standard error. `seed` is that of stochastic rounding. With
    `sync_ranges`, the ranks of a process group agree on static ranges at each training step, so all
    of them must then call the same layers in the same order.
    """
    check_type("model", model, nn.Module, "a torch.nn.Module")
    layer_words(seed, "")
    layers = find_layers(model)
    choice = Choice(rules, describe_modules(model, layers), is_training=True)
    chosen = [choice.rule_for(layer.rule_name, layer.op) for layer in layers]
    for layer, rule in zip(layers, chosen, strict=True):
        if rule and is_converted(layer):
            raise InvalidValueError(
                f"'{layer.name}' is converted, so it has no float weight to train; use add_lora, "
                "or quantize the model from before convert"
            )
        if rule:
            _check(layer, rule)
    if not quiet:
        choice.report(count_parameters(model))
    for layer, rule in zip(layers, chosen, strict=True):
        if not is_converted(layer):
            _apply_rule(layer, rule, seed, bool(sync_ranges))
    avoid_fused_paths(model)
    return model
