"""What PyTorch's and JAX's quantize_module share: choosing rules, seeds, and a range's check."""

import sys
import zlib
from collections.abc import Sequence
from typing import Any

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.rules.rule import LHS, QtRule, as_qt_rule, as_rules, assign_rules, resolve, some_names
from samebits.training.operators import key_words


def choose_rules(rules: Any, layers: Sequence[tuple[str, str]], quiet: bool) -> list[QtRule | None]:
    """Each (name, op)'s rule, or None if the layer stays in float. Prints what matched."""
    listed = [as_qt_rule(rule) for rule in as_rules(rules)]
    if not listed:
        raise InvalidValueError("rules is empty, so nothing would be quantized")
    winners = assign_rules(listed, layers)
    headings: list[tuple[int | None, str]] = [(i, f"{r!r} matched") for i, r in enumerate(listed)]
    for number, heading in [] if quiet else [*headings, (None, "no rule matched")]:
        names = [name for (name, _), won in zip(layers, winners, strict=True) if won == number]
        if names:
            count = f"{len(names)} layer{'s' * (len(names) > 1)}"
            print(f"samebits: {heading} {count}: {some_names(names)}", file=sys.stderr)
    chosen = [None if number is None else listed[number] for number in winners]
    return [r if r and (r.weight_qtype or r.act_qtype or r.bwd_qtype) else None for r in chosen]


def layer_words(seed: Any, name: str) -> tuple[int, ...]:
    """The first words of a layer's key for stochastic rounding. The rank and the step follow."""
    return (*key_words(seed, "seed"), key_words(zlib.crc32(name.encode()))[1])


def has_fixed_range(rule: QtRule) -> bool:
    """Such a static range is the same for every batch, so eval mode needs no calibration."""
    return _core.forward_rule(resolve(rule), LHS).method.name == "fixed"


def check_calibrated(name: str, batches: int) -> None:
    if batches <= 0:
        raise InvalidValueError(
            f"{f'the layer {name!r}' if name else 'the layer'} has act_static_scale, and its range "
            "was never calibrated; eval mode records none. Call model.train() and run some typical "
            "batches, which needs no gradients, or load a checkpoint that has the ranges"
        )
