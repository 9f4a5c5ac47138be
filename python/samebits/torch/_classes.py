"""Finds a model's layers, and gives them classes in which a mode and a form come first."""

import functools
import inspect
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from samebits._base.errors import InvalidValueError
from samebits.torch import _compounds as compounds
from samebits.torch import _forms as forms
from samebits.training.layers import Found

# These modules of PyTorch give a layer a subclass that they make on the spot.
_SUBCLASS_MAKERS = ("torch.nn.utils.parametrize", "torch.distributed.")
_FORMS: dict[type, type] = {
    nn.Linear: forms.LinearForm,
    **dict.fromkeys((nn.Conv1d, nn.Conv2d, nn.Conv3d), forms.ConvForm),
    **dict.fromkeys(
        (nn.ConvTranspose1d, nn.ConvTranspose2d, nn.ConvTranspose3d), forms.TransposedConvForm
    ),
    nn.Embedding: forms.TableForm,
    nn.EmbeddingBag: forms.BagForm,
    nn.MultiheadAttention: compounds.AttentionForm,
    **dict.fromkeys((nn.LSTM, nn.GRU, nn.RNN), compounds.RecurrentForm),
    **dict.fromkeys((nn.LSTMCell, nn.GRUCell, nn.RNNCell), compounds.CellForm),
    forms.Part: forms.PartForm,
}


class Mode:
    """The first of a changed layer's classes."""

    prefix: str
    float_class: type
    form: type

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        mode = next(kind for kind in type(self).__mro__ if "prefix" in vars(kind))
        return blank_layer, (mode, self.form, self.float_class), self.__getstate__()


def standard_form(kind: type) -> Any:
    """The form of a class that computes as a standard layer does; None for any other class."""
    known = dict(_FORMS)
    if hugging_face := sys.modules.get("transformers.pytorch_utils"):
        known[hugging_face.Conv1D] = forms.TransposedLinearForm
    for standard, form in known.items():
        methods = (name for name in ("forward", "_conv_forward") if hasattr(standard, name))
        if issubclass(kind, standard):
            return form if all(getattr(kind, m) is getattr(standard, m) for m in methods) else None
    return None


def float_class(kind: type) -> type:
    """A layer's own class, under those that samebits and PyTorch have put over it."""
    if kind.__module__.startswith(_SUBCLASS_MAKERS):
        return float_class(kind.__bases__[-1])
    return getattr(kind, "float_class", kind)


def _form_of(module: nn.Module) -> Any:
    if isinstance(module, Mode):
        return module.form
    if all(hasattr(module, mark) for mark in compounds.ExpertsForm.MARKS):
        return compounds.ExpertsForm
    return standard_form(float_class(type(module)))


@functools.cache
def changed_class(mode: Any, form: type, kind: type) -> Any:
    # TorchScript reads the first annotations that it finds, and cannot compile the mixins'.
    annotations = inspect.get_annotations(kind) or {"training": bool}
    members = {"float_class": kind, "form": form, "__annotations__": annotations}
    return type(mode.prefix + kind.__name__, (mode, form, kind), members)


def blank_layer(mode: type, form: type, kind: type) -> Any:
    return object.__new__(changed_class(mode, form, kind))


def rebased(kind: type, base: type) -> type:
    """`base`, under any classes that PyTorch has made for `kind`, which it expects first."""
    if not kind.__module__.startswith(_SUBCLASS_MAKERS):
        return base
    *mixins, former = kind.__bases__
    inner = rebased(former, base)
    name = kind.__name__.removesuffix(former.__name__) + inner.__name__
    return type(name, (*mixins, inner), dict(vars(kind)))


def set_mode(module: Any, mode: type) -> None:
    kind = type(module)
    module.__class__ = rebased(kind, changed_class(mode, _form_of(module), float_class(kind)))


@dataclass(frozen=True, eq=False)
class Layer:
    """A module that has a form."""

    name: str
    module: Any
    form: Any
    # What rules see. An attention's out_proj goes by the attention's, and peft's wrapper is unseen.
    rule_name: str
    op: str

    @property
    def is_compound(self) -> bool:
        return issubclass(self.form, compounds.Compound)

    @property
    def weight_names(self) -> Sequence[str]:
        return self.form.names_of(self.module) if self.is_compound else ["weight"]

    def matrices(self) -> dict[str, Tensor]:
        """Each product's float weight, by its part's name, which is empty if it is the layer."""
        if self.is_compound:
            return dict(self.form.matrices_of(self.module))
        return {"": self.matrix_of(self.module.weight)}

    def matrix_of(self, weight: Tensor) -> Any:
        """The module need not have its form yet."""
        stand_in = object.__new__(self.form)
        vars(stand_in).update(weight=weight, groups=getattr(self.module, "groups", 1))
        return stand_in.matrix()

    def bias(self, part: str) -> Tensor | None:
        own = (
            self.form.biases_of(self.module).get(part)
            if part
            else getattr(self.module, "bias", None)
        )
        return own if isinstance(own, Tensor) else None

    def part_names(self) -> list[str]:
        return list(self.matrices()) if self.is_compound else [""]

    def product_name(self, part: str) -> str:
        return ".".join(filter(None, (self.name, part)))

    def product(self, part: str) -> Any:
        return self.module.parts[part] if part else self.module

    def products(self) -> dict[str, Any]:
        return dict(self.module.parts.items()) if self.is_compound else {"": self.module}

    def set_modes(self, mode: type, compound_mode: type) -> None:
        if self.is_compound:
            if not isinstance(self.module, Mode):
                parts = nn.ModuleDict({name: forms.Part() for name in self.part_names()})
                self.module.parts = parts.train(self.module.training)
            set_mode(self.module, compound_mode)
        for product in self.products().values():
            set_mode(product, mode)

    def check_changeable(self) -> None:
        module = self.module
        if isinstance(module, nn.modules.lazy.LazyModuleMixin):
            raise InvalidValueError(f"'{self.name}' is a lazy layer; run the model once first")
        if "forward" in vars(module):
            raise InvalidValueError(
                f"'{self.name}' has had its forward replaced; quantize before that"
            )
        if self.is_compound and not isinstance(module, Mode) and hasattr(module, "parts"):
            raise InvalidValueError(f"'{self.name}' has an attribute 'parts', which samebits needs")


def _adapters_in(model: nn.Module) -> set[nn.Module]:
    """They stay in float: those of add_lora and of peft, and the copies that peft trains whole."""
    holders = (
        getattr(module, name, None)
        for module in model.modules()
        for name in (*getattr(module, "adapter_layer_names", ()), "lora_A", "lora_B")
    )
    return {x for holder in holders if isinstance(holder, nn.Module) for x in holder.modules()}


def find_layers(model: nn.Module) -> list[Layer]:
    adapters, owners, layers = _adapters_in(model), {}, []
    for name, module in model.named_modules():
        form, rule_name = _form_of(module), name.removesuffix(".base_layer")
        if isinstance(module, nn.MultiheadAttention):
            owners[module.out_proj] = (rule_name, "attention") if form else None
        if not form or module in adapters or isinstance(module, forms.Part):
            continue
        if seen_as := owners.get(module, (rule_name, form.op_name)):
            layers.append(Layer(name, module, form, *seen_as))
    return layers


def _stored_weights(module: nn.Module, names: Sequence[str]) -> dict[Any, int]:
    """Reading a parametrized weight can change it, as spectral_norm does."""
    return {
        id(parameter): parameter.numel()
        for name, parameter in module.named_parameters()
        if name.removeprefix("parametrizations.").startswith(tuple(names))
        and not nn.parameter.is_lazy(parameter)
    }


def describe_modules(model: nn.Module, layers: Sequence[Layer]) -> list[Found]:
    """The layers as rules see them, and then the modules whose matrices no rule can reach."""
    found: dict[tuple[str, str], dict[Any, int]] = {}
    for layer in layers:
        weights = _stored_weights(layer.module, layer.weight_names)
        found.setdefault((layer.rule_name, layer.op), {}).update(weights)
    known = _adapters_in(model).union(*(layer.module.modules() for layer in layers))
    others = [
        Found(name, None, matrices, type(module).__name__)
        for name, module in model.named_modules()
        if module not in known
        and (matrices := {id(p): p.numel() for p in module.parameters(False) if _is_matrix(p)})
    ]
    return [Found(*key, weights) for key, weights in found.items()] + others


def _is_matrix(parameter: Tensor) -> bool:
    return not nn.parameter.is_lazy(parameter) and sum(size > 1 for size in parameter.shape) > 1


def count_parameters(model: nn.Module) -> int:
    return sum(p.numel() for p in model.parameters() if not nn.parameter.is_lazy(p))


def _do_nothing(*_: Any) -> None:
    """A hook, whose presence keeps PyTorch from a fused kernel that would skip the layers."""


def avoid_fused_paths(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoder):
            module.use_nested_tensor = False
        if isinstance(module, nn.TransformerEncoderLayer) and not module._forward_pre_hooks:
            module.register_forward_pre_hook(_do_nothing)


@contextmanager
def restoring(model: nn.Module, unless_done: bool = False) -> Iterator[None]:
    """Gives each module back its class and its attributes. No tensor's elements are copied."""
    saved = [
        (module, type(module), {k: _copied(k, v) for k, v in vars(module).items()})
        for module in model.modules()
    ]
    try:
        yield
        saved *= not unless_done
    finally:
        for module, kind, attributes in saved:
            module.__class__ = kind
            for key in vars(module).keys() - attributes.keys():
                del vars(module)[key]
            for key, value in attributes.items():
                _put_back(vars(module), key, value)


def _copied(key: str, value: Any) -> Any:
    """A copy of each of PyTorch's own registries. The user's containers stay the same objects."""
    return value.copy() if key.startswith("_") and isinstance(value, dict | set) else value


def _put_back(attributes: dict[str, Any], key: str, value: Any) -> None:
    """A hook's handle refers to the very dictionary that holds the hook."""
    present = attributes.get(key)
    if isinstance(value, dict | set) and type(present) is type(value) and present is not value:
        present.clear()
        present.update(value or ())
    else:
        attributes[key] = value


def settle_weight(layer: Layer) -> None:
    """Runs and removes the hooks that compute a weight, which dates from before the last step."""
    for key, hook in list(layer.module._forward_pre_hooks.items()):
        if isinstance(hook, BasePruningMethod | SpectralNorm | WeightNorm):
            hook(layer.module, ())
            del layer.module._forward_pre_hooks[key]
