"""What PyTorch's and JAX's modules share: choosing rules, the summary, seeds, and checks."""

import os
import re
import sys
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from samebits import _core
from samebits._base.arrays import as_path
from samebits._base.errors import InvalidValueError
from samebits.rules.rule import (
    LHS,
    QtRule,
    as_qt_rule,
    as_rules,
    assign_rules,
    matches,
    resolve,
    some_names,
)
from samebits.rules.rules_file import read_rules
from samebits.training.operators import key_words

# Training leaves these in float unless a rule asks for them, as it did before it could reach them.
_ON_REQUEST = ("embedding", "attention", "recurrent")
_RULES_SHOWN = 12
_TABLE_OPTIONS = (
    "weight_qtype",
    "tile_size",
    "weight_calibration_method",
    "rotate",
    "disable_channelwise_axes",
    "clip_gradients",
)


@dataclass(frozen=True)
class Found:
    """A module that has weights."""

    name: str
    # None if no rule can reach it.
    op: str | None
    # The number of elements of each weight, by anything that is equal for tied weights.
    weights: Mapping[Any, int] = field(default_factory=dict)
    kind: str = ""


def say(text: str) -> None:
    print(f"samebits: {text}", file=sys.stderr)


def counted(names: Sequence[str], noun: str = "layer") -> str:
    return f"{len(names)} {noun}{'s' * (len(names) > 1)}: {some_names(names)}"


def _unless_float(rule: QtRule | None) -> QtRule | None:
    return rule if rule and (rule.weight_qtype or rule.act_qtype or rule.bwd_qtype) else None


def _for_table(rule: QtRule) -> QtRule | None:
    """A table has no input to quantize, and its gradient is no product."""
    options = {name: getattr(rule, name) for name in _TABLE_OPTIONS}
    return _unless_float(QtRule(**options))


def listed_rules(rules: Any) -> list[QtRule]:
    """From one rule, several, or the path of a rules file."""
    is_path = isinstance(rules, os.PathLike) or (isinstance(rules, str) and rules.endswith(".toml"))
    listed = read_rules(as_path(rules, "rules")) if is_path else as_rules(rules)
    if not listed:
        raise InvalidValueError("rules is empty, so nothing would be quantized")
    return [as_qt_rule(rule) for rule in listed]


class Choice:
    """Which rule each of a model's modules gets."""

    def __init__(self, rules: Any, found: Sequence[Found], is_training: bool) -> None:
        self.rules = listed_rules(rules)
        self._found = found
        layers = [(module.name, module.op) for module in found if module.op]
        usual = [layer for layer in layers if layer[1] not in _ON_REQUEST]
        self._reticent = [
            rule
            for rule in self.rules
            if not rule.op_names
            and (rule.like_qwix or (is_training and any(matches(rule, *x) for x in usual)))
        ]
        self._winners = dict(
            zip(layers, assign_rules(self.rules, layers, self._matches), strict=True)
        )

    def _matches(self, rule: QtRule, name: str, op: str) -> bool:
        return matches(rule, name, op) and not (op in _ON_REQUEST and rule in self._reticent)

    def rule_for(self, name: str, op: str | None) -> QtRule | None:
        """None if the layer stays in float."""
        fitting = (rule for rule in self.rules if op and self._matches(rule, name, op))
        rule = _unless_float(next(fitting, None))
        return _for_table(rule) if rule and op == "embedding" else rule

    def own_code_rule(self, name: str, op: str) -> QtRule | None:
        """For a product that a module of JAX computes by itself."""
        rule = self.rule_for(name, op)
        return rule if rule and rule.like_qwix else None

    def _left_out(self, module: Found) -> str | None:
        """Why a module stays in float although a rule seems to be meant for it."""
        rule = next((r for r in self.rules if re.fullmatch(r.module_path, module.name)), None)
        if not (rule and rule.weight_qtype and module.weights):
            return None
        if module.op is None:
            reach = "a rule reaches only the products in the code of" if rule.like_qwix else ""
            return f"{reach or 'no rule can reach the weights of'} {module.kind}"
        is_passed = self._winners[module.name, module.op] is None and rule in self._reticent
        return f"add a rule with op_names=[{module.op!r}]" if is_passed else None

    def report(self, parameters: int) -> None:
        """`parameters` is the number of them in the whole model."""
        left_out = {module.name: self._left_out(module) for module in self._found}
        for number, rule in enumerate(self.rules[:_RULES_SHOWN]):
            if names := [name for (name, _), won in self._winners.items() if won == number]:
                say(f"{rule!r} matched {counted(names)}")
        if len(self.rules) > _RULES_SHOWN:
            say(f"{len(self.rules) - _RULES_SHOWN} more rules follow")
        unmatched = [layer for layer, won in self._winners.items() if won is None]
        if names := [name for name, op in unmatched if op not in _ON_REQUEST]:
            say(f"no rule matched {counted(names)}")
        quantized = {
            key: count
            for module in self._found
            if (own := self.rule_for(module.name, module.op)) and own.weight_qtype
            for key, count in module.weights.items()
        }
        share = sum(quantized.values()) / max(parameters, 1)
        say(f"{share:.1%} of the model's {parameters:,} parameters are quantized")
        for reason in dict.fromkeys(filter(None, left_out.values())):
            names = [name for name, own in left_out.items() if own == reason]
            say(f"warning: left in float, {counted(names, 'module')}; {reason}")


def check_fits(name: str, rule: QtRule, depth: Callable[[], int]) -> None:
    """For a layer that is no convolution. `depth` gives its number of inputs."""
    if resolve(rule).is_rotated:
        try:
            _core.plain_rotation(depth())
        except InvalidValueError as error:
            raise InvalidValueError(f"the layer {name!r} cannot take {rule!r}: {error}") from None


def layer_words(seed: Any, name: str) -> tuple[int, ...]:
    """The first words of a layer's key for stochastic rounding. The rank and the step follow."""
    return (*key_words(seed, "seed"), key_words(zlib.crc32(name.encode()))[1])


def spans_rows(rule: QtRule) -> bool:
    """Whether the codes of a weight's row depend on its other rows."""
    format = resolve(rule).weight_qtype
    return rule.disable_channelwise_axes or bool(
        format and (format.is_trellis or format.has_tensor_scale)
    )


def has_fixed_range(rule: QtRule) -> bool:
    """Such a static range is the same for every batch, so eval mode needs no calibration."""
    return _core.forward_rule(resolve(rule), LHS).method.name == "fixed"


def never_calibrated(name: str) -> str:
    return (
        f"{f'the layer {name!r}' if name else 'the layer'} has act_static_scale, and its range "
        "was never calibrated; eval mode records none. Call calibrate(model, data), or call "
        "model.train() and run some typical batches, or load a checkpoint that has the ranges"
    )


def check_calibrated(name: str, batches: int) -> None:
    if batches <= 0:
        raise InvalidValueError(never_calibrated(name))
