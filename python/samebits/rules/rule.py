"""Rules, which say how the layers that they match are quantized."""

import dataclasses
import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from samebits import _core
from samebits._base.arrays import as_int, as_optional_int, as_text
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_type, check_value
from samebits.rules.qwix import options_of_qwix

OP_NAMES = ("linear", "conv", "ragged_dot", "embedding", "einsum", "attention", "recurrent")
_ALIASES = {"fp8_e4m3": "e4m3", "fp8_e5m2": "e5m2"}
_NAMES_SHOWN = 8
# The two operands of a product, as the core numbers them: the activation and the weight.
LHS, RHS = 0, 1
# Any larger tile size means the same, and this one fits the core's integers.
LARGEST_TILE = 2**62


def _qtype(value: Any, name: str) -> str | None:
    """The name of a format, which may be given as a dtype of NumPy, PyTorch or JAX."""
    if value is None:
        return None
    text = value.__name__ if isinstance(value, type) else str(value).removeprefix("torch.")
    return _core.rule_format(as_text(_ALIASES.get(text, text), name), name).name


def _check_method(operand: _core.OperandRule, name: str) -> None:
    if operand.format is None or operand.format.is_integer:
        return
    if operand.method.name == "mse" or not operand.is_symmetric:
        raise InvalidValueError(
            f"{name} is {operand.method.text!r}, which is for integers; {operand.format.name} "
            "takes absmax, rms, percentile or a fixed range that is symmetric"
        )


def _tile_size(value: Any, name: str, takes_fractions: bool) -> int | float | None:
    if takes_fractions and isinstance(value, float) and 0 < value < 1:
        return value
    if isinstance(value, bool):
        raise InvalidTypeError(f"{name} is {value}; it must be an integer")
    size = as_optional_int(value, name)
    check_value(name, size, size is None or size >= 1, "at least 1, or None for no tiles")
    return size


def _op_names(value: Any) -> tuple[str, ...]:
    if not np.iterable(value):
        raise InvalidTypeError(f"op_names is {value!r}; it must be a sequence of names")
    names = (value,) if isinstance(value, str) else tuple(value)
    for name in names:
        if not isinstance(name, str) or name not in OP_NAMES:
            raise InvalidValueError(f"op_names has {name!r}; the names are {', '.join(OP_NAMES)}")
    return names


@dataclass(frozen=True, repr=False)
class Rule:
    """How to quantize the layers whose whole name matches the expression `module_path`.

    `op_names` narrows that to some of linear, conv, ragged_dot, embedding, einsum, attention and
    recurrent. A type of None means float. Of several rules, the first that matches a layer wins.
    `rotate` turns a layer's input and weight by a Hadamard transform, which removes their outliers;
    None does so for a trellis.
    """

    module_path: str = ".*"
    op_names: Sequence[str] = ()
    weight_qtype: str | None = None
    act_qtype: str | None = None
    tile_size: int | None = None
    act_static_scale: bool = False
    weight_calibration_method: str = "absmax"
    act_calibration_method: str = "absmax"
    rotate: bool | None = dataclasses.field(default=None, kw_only=True)

    def __new__(cls, *_: Any, **options: Any) -> Self:
        known = [field.name for field in dataclasses.fields(cls)]
        if unknown := [name for name in options if name not in known]:
            raise InvalidTypeError(
                f"{cls.__name__} has no option {unknown[0]!r}; the options are {', '.join(known)}"
            )
        return super().__new__(cls)

    def __post_init__(self) -> None:
        try:
            re.compile(as_text(self.module_path, "module_path"))
        except (re.error, OverflowError, RecursionError) as error:
            raise InvalidValueError(
                f"module_path is {self.module_path!r}, which is not a regular expression: {error}"
                + "; write .* for any text" * self.module_path.startswith("*")
            ) from None
        self._set("op_names", _op_names(self.op_names))
        for field in dataclasses.fields(self):
            value = getattr(self, field.name)
            if field.name.endswith("_qtype"):
                self._set(field.name, _qtype(value, field.name))
            elif field.name.endswith("tile_size"):
                self._set(field.name, _tile_size(value, field.name, isinstance(self, QtRule)))
            elif field.name.endswith("_calibration_method"):
                as_text(value, field.name)
            elif isinstance(field.default, bool) and not isinstance(value, bool):
                raise InvalidTypeError(f"{field.name} is {value!r}; it must be True or False")
        check_type("rotate", self.rotate, bool | None, "True, False or None")
        for name in ("act_qtype", "bwd_qtype", *["weight_qtype"] * isinstance(self, QtRule)):
            if (own := getattr(self, name, None)) and _core.rule_format(own, name).gguf_block:
                raise InvalidValueError(
                    f"{name} is {own!r}, a type of GGUF's; it is only for quantize_model's weights"
                )
        if self.act_static_scale and self.act_qtype is None:
            raise InvalidValueError("act_static_scale is set, but act_qtype is None")
        resolved = resolve(self)
        _check_method(_core.forward_rule(resolved, RHS), "weight_calibration_method")
        _check_method(_core.forward_rule(resolved, LHS), "act_calibration_method")

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _changed_options(self) -> dict[str, Any]:
        values = ((field, getattr(self, field.name)) for field in dataclasses.fields(self))
        return {field.name: value for field, value in values if value != field.default}

    def __repr__(self) -> str:
        shown = ", ".join(f"{name}={value!r}" for name, value in self._changed_options().items())
        return f"{type(self).__name__}({shown})"


@dataclass(frozen=True, repr=False, kw_only=True)
class QtRule(Rule):
    """A Rule for training, which also says what the backward pass does.

    `bwd_qtype` quantizes the gradient, and `bwd_weight_grad_tile_size` gives it a scale for each
    tile of rows where it makes the weight's gradient. With `clip_gradients`, values outside their
    calibrated range get no gradient. `disable_channelwise_axes` leaves one scale for each tensor.
    A tile size may be a fraction of its axis. docs/training.md explains the last three options,
    which are Qwix's ways.
    """

    bwd_qtype: str | None = None
    bwd_calibration_method: str = "absmax"
    bwd_weight_grad_tile_size: int | None = None
    bwd_stochastic_rounding: bool = False
    disable_channelwise_axes: bool = False
    clip_gradients: bool = True
    use_original_residuals: bool = False
    act_batch_axes: Sequence[int] | None = None
    like_qwix: bool = False

    @classmethod
    def from_qwix(cls, rule: Any) -> Self:
        """The rule under which a model computes what it does under Qwix's QtProvider."""
        return cls(**options_of_qwix(rule))

    def __post_init__(self) -> None:
        if str(self.bwd_stochastic_rounding) == "uniform":
            self._set("bwd_stochastic_rounding", True)  # as Qwix spells it
        if (axes := self.act_batch_axes) is not None:
            check_type("act_batch_axes", axes, tuple | list, "a tuple of axes, or None")
            check_value("act_batch_axes", axes, self.act_static_scale, "None without static scales")
            self._set("act_batch_axes", tuple(as_int(axis, "a batch axis") for axis in axes))
        super().__post_init__()
        _check_groups(self)
        for name in ("bwd_weight_grad_tile_size", "bwd_stochastic_rounding"):
            if getattr(self, name) and self.bwd_qtype is None:
                raise InvalidValueError(f"{name} is set, but bwd_qtype is None")
        gradient, _ = _core.backward_rules(resolve(self), LHS)
        _check_method(gradient, "bwd_calibration_method")
        if self.bwd_stochastic_rounding and gradient.format and not gradient.format.is_integer:
            raise InvalidValueError(
                f"bwd_stochastic_rounding is for integers, and bwd_qtype is {self.bwd_qtype!r}"
            )
        # torch.compile can carry a rule into a graph only as text, and cannot trace json.dumps.
        self._set("_text", json.dumps(self._changed_options()))


def _check_groups(rule: QtRule) -> None:
    """Some formats prescribe which values share a scale."""
    own = resolve(rule)
    for name, tiles in (
        ("weight_qtype", "tile_size"),
        ("act_qtype", "tile_size"),
        ("bwd_qtype", "bwd_weight_grad_tile_size"),
    ):
        format, size = getattr(own, name), getattr(rule, tiles)
        if format and format.has_blocks:
            wanted = f"None or {format.group_size}, the block of {format.name}"
            check_value(tiles, size, size in (None, format.group_size), wanted)
        if format and format.is_trellis:
            is_weight = name == "weight_qtype"
            check_value(name, format.name, is_weight, "another type, as a trellis is for weights")
            for option in ("tile_size", "disable_channelwise_axes", "weight_calibration_method"):
                is_default = option not in rule._changed_options()
                wanted = f"left out, since {format.name} chooses a scale for each output"
                check_value(option, getattr(rule, option), is_default, wanted)


@functools.lru_cache(maxsize=1024)
def resolve(rule: Rule) -> _core.Rule:
    """The core's record of a rule, with its formats and methods looked up. Do not change it.

    A fractional tile size depends on the operands, and counts as none here.
    """
    resolved = _core.Rule()
    for name, value in rule._changed_options().items():
        if name.endswith("_qtype"):
            setattr(resolved, name, _core.rule_format(value, name))
        elif name.endswith("_calibration_method"):
            setattr(resolved, name, _core.CalibrationMethod(value, name))
        elif name.endswith("tile_size"):
            setattr(resolved, name, int(min(value, LARGEST_TILE)))
        elif hasattr(resolved, name):
            setattr(resolved, name, value)
    return resolved


def as_qt_rule(rule: Any, name: str = "rule") -> QtRule:
    check_type(name, rule, Rule, "a samebits.QtRule")
    return rule if isinstance(rule, QtRule) else QtRule(**rule._changed_options())


def as_rules(rules: Any) -> list[Rule]:
    """One rule stands for a list of one."""
    listed = list(rules) if np.iterable(rules) and not isinstance(rules, str) else [rules]
    for index, rule in enumerate(listed):
        check_type(f"rules[{index}]", rule, Rule, "a samebits.Rule or QtRule")
    return listed


def some_names(names: Sequence[str]) -> str:
    more = f" and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
    return ", ".join(repr(name) for name in names[:_NAMES_SHOWN]) + more


def matches(rule: Rule, name: str, op: str) -> bool:
    return op in (rule.op_names or OP_NAMES) and bool(re.fullmatch(rule.module_path, name))


def assign_rules(
    rules: Sequence[Rule],
    layers: Sequence[tuple[str, str]],
    matches: Callable[[Any, str, str], bool] = matches,
) -> list[int | None]:
    """For each (name, op), the number of the first rule that matches.

    Every rule must win one, unless it is Qwix's, which allows rules that are not used.
    """
    winners = [
        next((index for index, rule in enumerate(rules) if matches(rule, *layer)), None)
        for layer in layers
    ]
    for index, rule in enumerate(rules):
        if index in winners or getattr(rule, "like_qwix", False):
            continue
        if any(matches(rule, *layer) for layer in layers):
            reason = "an earlier rule takes every layer that it would"
        elif ops := {op for name, op in layers if re.fullmatch(rule.module_path, name)}:
            reason = f"op_names leaves out the layers that it names: {', '.join(sorted(ops))}"
        elif layers:
            names = some_names([name for name, _ in layers])
            is_part = any(re.search(rule.module_path, name) for name, _ in layers)
            hint = " (.* stands for the rest)" * is_part
            reason = f"module_path must match a whole name{hint}, and the layers are {names}"
        else:
            reason = "the model has no layer that can be quantized"
        raise InvalidValueError(f"rules[{index}], {rule!r}, matches nothing: {reason}")
    return winners
