"""An NNX model as a Host, and quantize_module for it. It is changed in place."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from flax import nnx

from samebits._base.errors import InvalidValueError
from samebits.jax._handlers import OWN_OPS
from samebits.jax._layer import Adapter
from samebits.jax._modules import Packed, QtProduct, QtState
from samebits.jax._nnx_layers import Kind, kind_of, probe_of, set_product
from samebits.jax._weights import Weight, stored_rule
from samebits.rules.rule import QtRule, some_names
from samebits.training.batches import Batch, Calibration
from samebits.training.layers import Choice, Found, check_fits, layer_words

_KEPT = "samebits_calibration"


def _modules(model: Any) -> Iterator[tuple[str, Any]]:
    for path, module in nnx.iter_modules(model):
        if not isinstance(module, QtProduct):
            yield ".".join(map(str, path)), module


def _product_of(module: Any, kind: Kind) -> Any:
    product = getattr(module, kind.attribute, None)
    return product if isinstance(product, QtProduct) else None


def _value(holder: Any, name: str) -> Any:
    variable = vars(holder).get(name) if holder is not None else None
    return variable[...] if isinstance(variable, nnx.Variable) else None


def _weight_of(name: str, module: Any, kind: Kind) -> Weight:
    product, kernel = _product_of(module, kind), _value(module, kind.kernel)
    packed = _value(product, "packed")
    probe = probe_of(module, module.param_dtype if kernel is None else kernel.dtype)
    stack = packed.shape[:-2] if kernel is None else kernel.shape[: -len(probe.kernel_shape)]
    return Weight(
        name,
        kind.op,
        probe,
        tuple(stack),
        kernel,
        packed,
        _value(module, "bias"),
        product and product.rule,
        _value(product, "act_range"),
        _value(product, "act_batches"),
        product and product.adapter(),
        "it has a mask" if getattr(module, "mask", None) is not None else "",
    )


def _depth(weight: Weight) -> int:
    return int(weight.canonical_shape()[-1])


class NnxHost:
    def __init__(self, model: Any) -> None:
        self._model = model
        self._layers = {name: (x, kind) for name, x in _modules(model) if (kind := kind_of(x))}

    @property
    def calibration(self) -> Calibration | None:
        return getattr(self._model, _KEPT, None)

    @calibration.setter
    def calibration(self, kept: Calibration | None) -> None:
        if kept is not None:
            setattr(self._model, _KEPT, nnx.static(kept))
        elif hasattr(self._model, _KEPT):
            delattr(self._model, _KEPT)

    def forward(self) -> Callable[..., Any]:
        return partial(getattr(self._model, "float_class", type(self._model)).__call__, self._model)

    def weights(self) -> list[Weight]:
        return [_weight_of(name, *layer) for name, layer in self._layers.items()]

    def describe(self) -> tuple[Sequence[Found], int]:
        found = []
        for name, module in _modules(self._model):
            own = {k: x for k, x in vars(module).items() if isinstance(x, nnx.Param)}
            if name in self._layers:
                kind = self._layers[name][1]
                kernel = own.get(kind.kernel)
                found.append(
                    Found(name, kind.op, {} if kernel is None else {id(kernel): kernel.size})
                )
            elif not isinstance(
                module, nnx.LoRA | nnx.LayerNorm | nnx.RMSNorm | nnx.BatchNorm | nnx.GroupNorm
            ):
                matrices = {id(x): x.size for x in own.values() if sum(n > 1 for n in x.shape) > 1}
                found += [Found(name, None, matrices, type(module).__name__)] * bool(matrices)
        return found, sum(x.size for x in jax.tree.leaves(nnx.state(self._model, nnx.Param)))

    def copy(self) -> "NnxHost":
        return NnxHost(nnx.clone(self._model))

    def _set_rule(self, weight: Weight, rule: QtRule | None, seed: int = 0) -> Any:
        module, kind = self._layers[weight.name]
        words, former = layer_words(seed, weight.name), _product_of(module, kind)
        product = kind.product(rule, weight.name, words, weight.stack, former)
        set_product(module, kind, product)
        return product

    def _product(self, weight: Weight) -> Any:
        return _product_of(*self._layers[weight.name]) or self._set_rule(weight, None)

    def runner(
        self, takes_ranges: bool = False, rules: Mapping[str, QtRule] | None = None
    ) -> Callable[[Batch], Any]:
        self._twin = twin = self.copy()
        for weight in twin.weights() if takes_ranges or rules else ():
            product = twin._product(weight)
            product.rule = (rules or {}).get(weight.name, product.rule)
        twin._model.eval()
        for _, product in nnx.iter_modules(twin._model) if takes_ranges else ():
            if isinstance(product, QtProduct):
                product.use_running_average = False
                for name in [name for name in vars(product) if name.endswith("_batches")]:
                    getattr(product, name)[...] *= 0

        def run(batch: Batch) -> Any:
            # A module's variables belong to the trace in which it was made.
            model = twin._model if takes_ranges else nnx.clone(twin._model)
            return model(*batch.arguments, **batch.keywords)

        return run

    def keep_ranges(self) -> None:
        own = dict(nnx.iter_modules(self._model))
        for path, product in nnx.iter_modules(self._twin._model):
            for name in [name for name in vars(product) if name.endswith("_batches")]:
                if isinstance(product, QtProduct) and getattr(product, name)[...].any():
                    for key in (name, name.replace("_batches", "_range")):
                        setattr(own[path], key, QtState(getattr(product, key)[...]))

    def set_packed(self, weight: Weight, rule: QtRule, packed: Any) -> None:
        module, kind = self._layers[weight.name]
        product = kind.product(None, weight.name, (), weight.stack, _product_of(module, kind))
        product.rule, product.packed = rule, Packed(jnp.asarray(packed))
        delattr(module, kind.kernel)
        set_product(module, kind, product)

    def set_adapter(self, weight: Weight, adapter: Adapter) -> None:
        product = self._product(weight)
        product.lora_a, product.lora_b = nnx.LoRAParam(adapter.down), nnx.LoRAParam(adapter.up)
        product.lora_scale = adapter.scale

    def set_merged(self, weight: Weight, kernel: Any, bias: Any) -> None:
        (module, kind), product = self._layers[weight.name], self._product(weight)
        del product.lora_a, product.lora_b, product.lora_scale
        if weight.packed is not None or weight.rule is None:
            set_product(module, kind, None)
        module.kernel = (
            nnx.Param(kernel) if weight.kernel is None else module.kernel.replace(kernel)
        )
        if bias is not None:
            module.bias[...] = bias

    def _load(self, entries: dict[str, Any]) -> None:
        for weight in self.weights():
            key = f"{weight.name}.{self._layers[weight.name][1].attribute}.packed".removeprefix(".")
            if key in entries and weight.kernel is not None:
                self.set_packed(
                    weight, stored_rule(weight.name, entries[key], weight), entries[key]
                )
        own = {".".join(map(str, path)): x for path, x in nnx.to_flat_state(nnx.state(self._model))}
        wanted = {key for key, x in own.items() if not isinstance(x, nnx.RngState)}
        if not any(key.endswith(".packed") for key in entries):
            raise InvalidValueError("state_dict has no converted weight; it must come from convert")
        for problem, names in (
            ("lacks", sorted(wanted - entries.keys())),
            ("has, unlike the model,", sorted(entries.keys() - own.keys())),
            (
                "has another shape for",
                [k for k in wanted & entries.keys() if own[k].shape != entries[k].shape],
            ),
        ):
            if names:
                raise InvalidValueError(f"state_dict {problem} {some_names(names)}")
        for key in wanted:
            own[key].set_value(jnp.asarray(entries[key]))

    def load(self, state: Any) -> None:
        pure = nnx.to_pure_dict(state) if isinstance(state, nnx.State) else state
        entries = {
            ".".join(map(str, path)): x for path, x in nnx.traversals.flatten_mapping(pure).items()
        }
        self.copy()._load(entries)  # an error then leaves this model as it was
        self._load(entries)

    def result(self) -> Any:
        return self._model

    def quantize(self, rules: Any, seed: int, quiet: bool) -> None:
        found, count = self.describe()
        choice, weights = Choice(rules, found, is_training=True), self.weights()
        chosen = [choice.rule_for(weight.name, weight.op) for weight in weights]
        for weight, rule in zip(weights, chosen, strict=True):
            if rule and weight.kernel is None:
                raise InvalidValueError(
                    f"'{weight.name}' is converted, so it has no float weight to train"
                )
            if rule and weight.op != "conv":
                check_fits(weight.name, rule, partial(_depth, weight))
        if not quiet:
            choice.report(count)
        for weight, rule in zip(weights, chosen, strict=True):
            if rule or (weight.adapter and weight.kernel is not None):
                self._set_rule(weight, rule, seed)
            elif weight.kernel is not None:
                set_product(*self._layers[weight.name], None)
        reaches_own_code = any(rule.like_qwix for rule in choice.rules)
        for name, module in list(_modules(self._model)):
            if name not in self._layers and callable(module):
                own = tuple((op, choice.own_code_rule(name, op)) for op in OWN_OPS)
                words, former = layer_words(seed, name), getattr(module, "qt_product", None)
                set_product(
                    module,
                    None,
                    QtProduct(own, name, words, (), former) if reaches_own_code else None,
                )
