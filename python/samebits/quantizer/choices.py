"""Between rules, which name layers, and the core's choice for each layer."""

import re
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.rules.rule import OP_NAMES, Rule, assign_rules

INT4_GROUP = 32
QTYPES = {"weight_qtype": ("int8", "int4"), "act_qtype": ("int8", "uint8")}
CURES = ("smooth", "bias", "gptq")


class Site(NamedTuple):
    """A layer of the float model."""

    name: str
    op: str
    shape: list[int]
    refusal: str


class Choice(NamedTuple):
    """By default, float."""

    weight_bits: int = 0
    activations: str = "float"
    tile_size: int = 0
    weight_method: str = "absmax"
    activation_method: str = "absmax"
    is_signed: bool = False

    @property
    def weights(self) -> str:
        return f"int{self.weight_bits}" if self.weight_bits else "float"


def cure_switches(cures: str | Iterable[str] | None) -> tuple[bool, bool, bool, bool]:
    """Smoothing, bias correction, and GPTQ for int4 and for int8."""
    if cures is None:
        return True, True, True, False
    if not isinstance(cures, Iterable):
        raise InvalidTypeError(f"cures is {cures!r}; it must be a list of names, or None")
    names = [name.strip() for name in cures.split(",")] if isinstance(cures, str) else list(cures)
    for name in names:
        if name not in CURES and names != ["none"]:
            raise InvalidValueError(f"cures has {name!r}; give some of {', '.join(CURES)}, or none")
    return "smooth" in names, "bias" in names, "gptq" in names, "gptq" in names


def _from_rule(rule: Rule, site: Site) -> Choice:
    for name, allowed in QTYPES.items():
        if getattr(rule, name) not in (*allowed, None):
            raise InvalidValueError(
                f"{rule!r} has {name} {getattr(rule, name)!r}; a model's layers take "
                f"{' or '.join(allowed)}, or None for float"
            )
    if site.refusal:
        return Choice()
    bits = int((rule.weight_qtype or "int0").removeprefix("int"))
    tile_size = rule.tile_size or (INT4_GROUP if bits == 4 else 0)
    weights = Choice(bits, "float", tile_size, rule.weight_calibration_method)
    if rule.act_qtype is None or site.op == "embedding":
        return weights
    return weights._replace(
        activations="static" if rule.act_static_scale else "dynamic",
        activation_method=rule.act_calibration_method,
        is_signed=rule.act_static_scale and rule.act_qtype == "int8",
    )


def from_rules(rules: Sequence[Rule], sites: Sequence[Site]) -> dict[int, Choice]:
    """For the layers that a rule matches, by their numbers."""
    numbers = [index for index, site in enumerate(sites) if site.op in OP_NAMES]
    winners = assign_rules(rules, [(sites[index].name, sites[index].op) for index in numbers])
    return {
        index: _from_rule(rules[winner], sites[index])
        for index, winner in zip(numbers, winners, strict=True)
        if winner is not None
    }


def to_rules(sites: Sequence[Site], choices: Sequence[Choice]) -> list[Rule]:
    """A rule for every layer, so that they do not depend on any default."""

    def rule_for(site: Site, choice: Choice) -> Rule:
        is_unsigned = choice.activations == "static" and not choice.is_signed
        return Rule(
            module_path=re.escape(site.name),
            weight_qtype=choice.weights if choice.weight_bits else None,
            act_qtype=None if choice.activations == "float" else "uint8" if is_unsigned else "int8",
            tile_size=choice.tile_size or None,
            act_static_scale=choice.activations == "static",
            weight_calibration_method=choice.weight_method,
            act_calibration_method=choice.activation_method,
        )

    return [rule_for(*pair) for pair in zip(sites, choices, strict=True) if not pair[0].refusal]
