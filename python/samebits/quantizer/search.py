"""Finds the cheapest mix of precisions that keeps every output's mean cosine above a bound.

Each layer's effect on the output is measured at each precision. Upgrades are then ranked by the
effect that they remove for their cost, and whole models along that ranking are tried by bisection.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.errors import InvalidValueError, log
from samebits.models.model import Model
from samebits.quantizer.reports.data import Batch, Samples, samples_in
from samebits.quantizer.reports.layers import examine_layers, within_budget
from samebits.quantizer.reports.side_by_side import Pair, run_side_by_side
from samebits.rules.rule import Rule, resolve

# One batch in this many is kept from the search, to check its result.
_HELD_OUT = 4
# The search clears the bound by this many standard errors, so that other samples clear it too.
_MARGIN = 2
_TILE_SIZE = 32


def _unit_cost(rule: Rule) -> float:
    """The cost of one multiplication. It is fixed, so that no result depends on the machine."""
    weights = resolve(rule).weight_qtype
    if weights is None:
        return 4.0
    if rule.act_qtype is None:
        return (132 + weights.bits) / 40
    if rule.act_static_scale:
        return 0.9
    return 1.5 if rule.tile_size and not weights.group_size else (2 + weights.bits) / 10


def _ladder(layer: _core.Layer, start: Rule, dynamic: Rule) -> list[Rule]:
    """The precisions that a layer can move up through."""
    rungs = [start, dynamic]
    if layer.op == "linear":
        rungs.append(replace(dynamic, tile_size=_TILE_SIZE))
    rungs += [Rule(weight_qtype="int8"), Rule()]
    ladder = [start]
    for rung in rungs:
        if _unit_cost(rung) > _unit_cost(ladder[-1]) and not layer.refusal:
            ladder.append(rung)
    return ladder


class _Cosines:
    """Those of one output's samples with the float model's."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.samples = self.values = 0
        self._total = self._squares = 0.0

    def add(self, pairs: list[Pair], batch: Batch, position: int) -> None:
        for pair in pairs:
            exact, rounded = (np.ascontiguousarray(x, np.float32) for x in pair)
            if exact.size:
                *_, cosine = _core.compare_along(exact, rounded, 0)[0].tolist()
                self._total, self._squares = self._total + cosine, self._squares + cosine * cosine
                self.samples, self.values = self.samples + 1, self.values + exact.size

    @property
    def mean(self) -> float:
        return self._total / self.samples

    @property
    def deviation(self) -> float:
        return math.sqrt(max(self._squares / self.samples - self.mean * self.mean, 0))


class Search:
    def __init__(
        self, samples: Samples, write: Callable[[list[Rule]], Model], bound: float
    ) -> None:
        batches = samples.first
        if len(batches) < _HELD_OUT:
            raise InvalidValueError(
                f"min_cosine needs data to search on and more to check on, and there are only "
                f"{sum(map(samples_in, batches))} samples; give 100 or so"
            )
        self._ports, self._write, self._bound = samples.ports, write, bound
        self._held_out = batches[_HELD_OUT - 1 :: _HELD_OUT]
        self._used = [batch for index, batch in enumerate(batches, 1) if index % _HELD_OUT]

    def _cosines(self, rules: list[Rule], batches: Sequence[Batch]) -> list[_Cosines]:
        outputs = [_Cosines(name) for name in self._ports.outputs]
        run_side_by_side(self._ports, self._write(rules), enumerate(batches), outputs)
        return [output for output in outputs if output.samples]

    def _clears(self, rules: list[Rule]) -> bool:
        return all(
            output.mean - _MARGIN * output.deviation * math.sqrt(_HELD_OUT / output.samples)
            >= self._bound
            for output in self._cosines(rules, self._used)
        )

    def _rank(
        self, layers: Sequence[_core.Layer], ladders: list[list[Rule]]
    ) -> list[tuple[int, Rule]]:
        """Every upgrade, as a layer's index and its new rule, with the best value first."""
        effects: list[list[float]] = [[] for _ in layers]
        work = [1.0] * len(layers)
        batches = within_budget(self._ports, self._used)
        for rung in range(max(map(len, ladders)) - 1):
            rules = [ladder[max(min(rung, len(ladder) - 2), 0)] for ladder in ladders]
            examined = examine_layers(self._ports, self._write(rules), batches)
            for index, (measured, uses) in enumerate(examined):
                effects[index].append(measured.effect or 0)
                work[index] = math.prod(measured.shape) * max(uses, 1)
        upgrades = []
        for index, ladder in enumerate(ladders):
            lost = [*effects[index][: len(ladder) - 1], 0]
            costs = [_unit_cost(rule) for rule in ladder]
            at, ceiling = 0, math.inf
            while at < len(ladder) - 1:
                value, at = max(
                    ((lost[at] - lost[to]) / (costs[to] - costs[at]) / work[index], to)
                    for to in range(at + 1, len(ladder))
                )
                ceiling = min(value, ceiling)
                upgrades.append((-ceiling, index, at))
        return [(index, ladders[index][rung]) for _, index, rung in sorted(upgrades)]

    def _bisect(self, start: list[Rule], upgrades: list[tuple[int, Rule]]) -> list[Rule]:
        def after(count: int) -> list[Rule]:
            latest = dict(upgrades[:count])
            return [latest.get(index, rule) for index, rule in enumerate(start)]

        most = len(upgrades)
        while not any(rule.weight_qtype for rule in after(most)):
            most -= 1
        failing, passing = 0, most
        while passing - failing > 1:
            middle = (failing + passing) // 2
            failing, passing = (
                (failing, middle) if self._clears(after(middle)) else (middle, passing)
            )
        return after(passing)

    def run(
        self, layers: Sequence[_core.Layer], start: list[Rule], dynamic: list[Rule], fixed: set[int]
    ) -> tuple[list[Rule], dict[str, Any]]:
        """Returns each layer's rule and a summary, or raises if the bound cannot be met.

        `dynamic` holds the layers' rules for dynamic int8. The layers in `fixed` are not raised.
        """
        rules = start
        if not self._clears(start):
            ladders = [
                [start[index]] if index in fixed else _ladder(layer, start[index], dynamic[index])
                for index, layer in enumerate(layers)
            ]
            rules = self._bisect(start, self._rank(layers, ladders))
        if not (outputs := self._cosines(rules, self._held_out)):
            raise InvalidValueError(
                "min_cosine has nothing to go by: the float model gives no numbers for the data"
            )
        for output in outputs:
            if output.values == output.samples:
                log.warning(
                    "'%s' has one value a sample, so min_cosine keeps only its sign; go by the "
                    "verdict, and raise layers with rules",
                    output.name,
                )
        worst = min(outputs, key=lambda output: output.mean)
        raised = sum(new != old for new, old in zip(rules, start, strict=True))
        if worst.mean < self._bound:
            raise InvalidValueError(
                f"min_cosine {self._bound} cannot be met: with {raised} layers at a higher "
                f"precision, '{worst.name}' has a mean cosine of {worst.mean:.8f} on the "
                f"{worst.samples} samples that the search did not use; lower it, or give more data"
            )
        return rules, {
            "min_cosine": self._bound,
            "held_out_cosine": worst.mean,
            "held_out_samples": worst.samples,
            "raised_layers": raised,
        }
