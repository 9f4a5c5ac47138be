"""Gives each layer of a float model its own Rule, which the core has checked against the layer."""

import dataclasses
import re
from collections.abc import Sequence

from samebits import _core
from samebits.rules.rule import OP_NAMES, Rule, assign_rules, resolve


def from_core(rule: _core.Rule) -> Rule:
    return Rule(
        weight_qtype=rule.weight_qtype.name if rule.weight_qtype else None,
        act_qtype=rule.act_qtype.name if rule.act_qtype else None,
        tile_size=rule.tile_size or None,
        act_static_scale=rule.act_static_scale,
        weight_calibration_method=rule.weight_calibration_method.text,
        act_calibration_method=rule.act_calibration_method.text,
        # Rules say no more than they must.
        rotate=rule.rotate
        if rule.weight_qtype and rule.rotate != rule.weight_qtype.is_trellis
        else None,
    )


def default_rules(layers: Sequence[_core.Layer], weights: str, activations: str) -> list[Rule]:
    """What the options `weights` and `activations` mean for each layer."""
    options = Rule(
        weight_qtype=weights,
        act_qtype=None if activations == "float" else "int8",
        act_static_scale=activations == "static",
    )
    return [from_core(layer.default_rule(resolve(options))) for layer in layers]


def matched_rules(layers: Sequence[_core.Layer], rules: Sequence[Rule]) -> dict[int, Rule]:
    """Maps the index of each layer that one of the user's rules matches to that layer's rule."""
    indices = [index for index, layer in enumerate(layers) if layer.op in OP_NAMES]
    winners = assign_rules(rules, [(layers[index].name, layers[index].op) for index in indices])
    return {
        index: from_core(layers[index].fit_rule(resolve(rules[winner])))
        for index, winner in zip(indices, winners, strict=True)
        if winner is not None
    }


def named_rules(layers: Sequence[_core.Layer], rules: Sequence[Rule]) -> list[Rule]:
    """Makes each layer's rule match that layer alone, so that the list depends on no default."""
    return [
        dataclasses.replace(rule, module_path=re.escape(layer.name))
        for layer, rule in zip(layers, rules, strict=True)
        if not layer.refusal
    ]
