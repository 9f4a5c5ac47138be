"""A Flax Linen module, wrapped so that its products are quantized.

A scan slices only the collections that its author has named. So the wrapper puts its own two,
"packed" and "lora", among the parameters for the length of a call.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import jax
import jax.numpy as jnp
from flax import linen as nn
from flax.traverse_util import flatten_dict, unflatten_dict

from samebits._base.errors import InvalidValueError
from samebits.jax._handlers import layer_handler, own_code_handler
from samebits.jax._interception import intercepting
from samebits.jax._layer import Adapter, Layer
from samebits.jax._packed import float_weight
from samebits.jax._weights import Probe
from samebits.rules.rule import QtRule
from samebits.training.batches import Calibration
from samebits.training.conversion import current_callback
from samebits.training.layers import Choice, Found, layer_words

RANGES, PACKED, LORA = "quant_stats", "packed", "lora"
_OPS = {
    "linear": (nn.Dense, nn.DenseGeneral),
    "einsum": (nn.Einsum,),
    "conv": (nn.Conv, nn.ConvTranspose),
    "embedding": (nn.Embed,),
}
Path = tuple[str, ...]


def kernel_name(op: str) -> str:
    return "embedding" if op == "embedding" else "kernel"


@dataclass(frozen=True)
class Seen:
    """A layer that a run has shown."""

    op: str
    probe: Probe
    has_mask: bool


@dataclass(frozen=True)
class Gone:
    """The kernel of a converted layer."""

    rule: QtRule
    name: str
    shape: tuple[int, ...]
    dtype: Any


class _State:
    def __init__(self, module: Any, prefix: str) -> None:
        self._scope, self._prefix, self.is_starting = module.scope, prefix, module.is_initializing()
        self.is_training = module.is_mutable_collection(RANGES) and not self.is_starting

    def read(self, name: str, blank: Any) -> Any:
        if self.is_starting and not self._scope.has_variable(RANGES, self._prefix + name):
            self.write(name, blank)
        return self._scope.get_variable(RANGES, self._prefix + name, blank)

    def write(self, name: str, value: Any) -> None:
        if self._scope.is_mutable_collection(RANGES):
            self._scope.put_variable(RANGES, self._prefix + name, value)

    def more_key_words(self) -> Sequence[Any]:
        """Where the step cannot advance, only such a key gives each step new noise."""
        if self._scope.has_rng("stochastic_rounding"):
            return list(jax.random.key_data(self._scope.make_rng("stochastic_rounding")))
        return ()


def describe(seen: Mapping[Path, Seen], variables: Any) -> tuple[list[Found], int]:
    parameters = flatten_dict(nn.meta.unbox(variables.get("params", {})))
    sizes = {path: getattr(x, "size", 0) for path, x in parameters.items()}
    found = [
        Found(".".join(path), own.op, {path: sizes.get((*path, kernel_name(own.op)), 0)})
        for path, own in seen.items()
    ]
    for path, x in parameters.items():
        is_matrix = sum(size > 1 for size in getattr(x, "shape", ())) > 1
        if is_matrix and path[:-1] not in seen and path[-1] not in ("scale", "bias"):
            found.append(Found(".".join(path[:-1]), None, {path: x.size}, "a module's own"))
    return found, sum(sizes.values())


@dataclass(eq=False)
class LinenModel:
    """It has a module's `init`, `init_with_output` and `apply`, and hands on other attributes."""

    module: Any
    rules: Any = None
    seed: int = 0
    quiet: bool = True
    gone: Mapping[Path, Gone] = field(default_factory=dict)
    lora_scales: Mapping[Path, float] = field(default_factory=dict)
    calibration: Calibration | None = None
    # Rules that take the place of the chosen ones, by a layer's name.
    replaced: Mapping[str, QtRule] = field(default_factory=dict)
    # Linen makes its layers as it runs, so these two are known only after the first run.
    seen: dict[Path, Seen] = field(default_factory=dict)
    choice: Choice | None = None

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("module", "bind", "lazy_init"):
            raise AttributeError(name)
        return getattr(self.module, name)

    def rule_for(self, path: Path, op: str) -> QtRule | None:
        if path in self.gone:
            return self.gone[path].rule
        name = ".".join(path)
        return self.replaced.get(name) or (self.choice.rule_for(name, op) if self.choice else None)

    def _layer(self, module: Any, op: str, probe: Probe) -> Layer | None:
        path, read = module.scope.path, module.scope.get_variable
        self.seen[path] = Seen(op, probe, getattr(module, "mask", None) is not None)
        name, rule, adapter = ".".join(path), self.rule_for(path, op), None
        if path in self.lora_scales:
            adapter = Adapter(
                read("params", "lora_a"), read("params", "lora_b"), self.lora_scales[path]
            )
        if not (rule or adapter or current_callback()):
            return None
        words, packed = layer_words(self.seed, name), read("params", "codes")
        return Layer(name, rule, _State(module, ""), words, packed, adapter)

    def _own_layer(self, module: Any, op: str, count: int) -> Layer | None:
        name = ".".join(module.scope.path)
        rule = self.choice.own_code_rule(name, op) if self.choice else None
        return Layer(name, rule, _State(module, f"{op}{count}_"), layer_words(self.seed, name))

    def _intercept(
        self, method: Callable[..., Any], arguments: Any, options: Any, context: Any
    ) -> Any:
        module, handler = context.module, None
        op = next((op for op, kinds in _OPS.items() if isinstance(module, kinds)), None)
        if op and module.scope and context.method_name != "setup":
            handler = layer_handler(op, lambda probe: self._layer(module, op, probe))
        elif (
            module.scope and not op and self.choice and any(x.like_qwix for x in self.choice.rules)
        ):
            handler = own_code_handler(
                lambda own, count: self._own_layer(module, own, count),
                lambda: [
                    x
                    for x in nn.meta.unbox(dict(module.variables.get("params", {}))).values()
                    if hasattr(x, "shape")
                ],
            )
        with intercepting(handler):
            return method(*arguments, **options)

    def _run(self, call: Callable[[], Any], variables_of: Callable[[Any], Any]) -> Any:
        with nn.intercept_methods(self._intercept):
            if self.rules is not None and self.choice is None:
                found, count = describe(self.seen, variables_of(call()))
                self.choice = Choice(self.rules, found, is_training=True)
                if not self.quiet:
                    self.choice.report(count)
            return call()

    def init_with_output(self, *arguments: Any, **options: Any) -> Any:
        if self.gone or self.lora_scales:
            raise InvalidValueError(
                "this model's variables come from convert or add_lora, so it cannot make new ones"
            )
        return self._run(
            lambda: self.module.init_with_output(*arguments, **options), lambda x: x[1]
        )

    def init(self, *arguments: Any, **options: Any) -> Any:
        return self.init_with_output(*arguments, **options)[1]

    def _placeholder(self, path: Path, gone: Gone, codes: Any) -> Any:
        """Nothing reads a kernel but its product, whereas a module may read a table itself."""
        if gone.name == "kernel" or len(gone.shape) > 2:
            return jnp.zeros(gone.shape, gone.dtype)
        return float_weight(Layer(".".join(path), gone.rule).stored(gone.shape), codes[0]).astype(
            gone.dtype
        )

    def _with_own_as_parameters(self, variables: Any) -> Any:
        flat = flatten_dict({k: variables.get(k, {}) for k in ("params", PACKED, LORA)})
        parameters = {path[1:]: x for path, x in flat.items()}
        needed = [(PACKED, *path, "codes") for path in self.gone]
        needed += [
            (LORA, *path, name) for path in self.lora_scales for name in ("lora_a", "lora_b")
        ]
        if missing := [path for path in needed if path not in flat]:
            raise InvalidValueError(
                f"the variables lack {'/'.join(missing[0])}; pass those that came with this model"
            )
        for path, gone in self.gone.items():
            parameters[*path, gone.name] = self._placeholder(path, gone, parameters[*path, "codes"])
        others = {key: x for key, x in variables.items() if key not in (PACKED, LORA)}
        return others | {"params": unflatten_dict(parameters)}

    def apply(self, variables: Any, *arguments: Any, **options: Any) -> Any:
        has_own = bool(self.gone or self.lora_scales)
        whole = self._with_own_as_parameters(variables) if has_own else variables
        result = self._run(lambda: self.module.apply(whole, *arguments, **options), lambda _: whole)
        if has_own and options.get("mutable") and "params" in result[1]:
            own = {key: x for key, x in variables.items() if key in ("params", PACKED, LORA)}
            return result[0], {**result[1], **own}
        return result

    def changed(self, **fields: Any) -> "LinenModel":
        return replace(self, seen=dict(self.seen), **fields)
