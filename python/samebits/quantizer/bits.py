"""Chooses each layer's format for a file of a given size, from measured losses."""

import math
from collections.abc import Collection
from functools import partial

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.quantizer.journal import Journal
from samebits.quantizer.layer_losses import measure_losses
from samebits.quantizer.layer_rules import from_core
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.progress import OnStage
from samebits.quantizer.writer import Writer
from samebits.rules.rule import Rule, resolve

_CURVE_POINTS = 64


class BitSearch:
    def __init__(
        self, write: Writer, start: list[Rule], fixed: Collection[int], bits: float
    ) -> None:
        """Refuses a size that cannot be reached, before any long work."""
        self._write, self._bits = write, bits
        is_fixed = [index in fixed for index in range(len(start))]
        self._budget = write.core.bit_budget([resolve(rule) for rule in start], is_fixed)
        least, most = self._budget.range()
        # Rounded so that both ends, as they are printed, are accepted.
        least, most = math.ceil(100 * least) / 100, math.ceil(100 * most) / 100
        if not least <= bits <= most:
            raise InvalidValueError(
                f"bits is {bits:g}, but this model's file can have from {least:g} to {most:g} bits "
                "a weight" + " with these rules" * bool(fixed)
            )
        self.trial = self._fitted(self._budget.trial_rules(bits))

    def _fitted(self, rules: list[_core.Rule]) -> list[Rule]:
        each = zip(self._write.layers, rules, strict=True)
        return [from_core(layer.fit_rule(rule)) for layer, rule in each]

    def run(
        self, ports: Ports, journal: Journal, progress: OnStage
    ) -> tuple[list[Rule], list[tuple[float, float]]]:
        """Returns each layer's rule, and the loss that is expected at other sizes."""
        measure = partial(measure_losses, self._write, self.trial, ports, progress)
        losses = journal.step("losses", self.trial, self._write.fitting, measure)
        curve = self._budget.curve(self._bits, losses) if any(losses) else []
        spread = [*curve[: -1 : math.ceil(len(curve) / _CURVE_POINTS) or 1], *curve[-1:]]
        return self._fitted(self._budget.choose(self._bits, losses)), spread
