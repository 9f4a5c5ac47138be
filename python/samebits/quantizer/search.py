"""Finds the cheapest mix of precisions that keeps every output's mean cosine above a bound.

Each layer's effect on the output is measured at each precision. Upgrades are then ranked by the
effect that they remove for their cost, and whole models along that ranking are tried by bisection.
"""

import math
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from samebits._base.errors import InvalidValueError
from samebits.models.model import Model
from samebits.quantizer.choices import INT4_GROUP, Choice, Site
from samebits.quantizer.reports.data import Batch, Ports, samples_in
from samebits.quantizer.reports.layers import examine_layers
from samebits.quantizer.reports.outputs import Tally, tally_outputs

# One batch in this many is kept from the search, to check its result.
_HELD_OUT = 4
# The search clears the bound by this many standard errors, so that other samples clear it too.
_MARGIN = 2


def _unit_cost(choice: Choice) -> float:
    """Of one product, in a fixed model of time and size."""
    if choice.activations == "float":
        return {0: 4.0, 8: 3.5, 4: 3.4}[choice.weight_bits]
    if choice.weight_bits == 4:
        return 0.6
    return 0.9 if choice.activations == "static" else 1.5 if choice.tile_size else 1.0


def _ladder(site: Site, start: Choice, dynamic: Choice) -> list[Choice]:
    """The precisions that a layer can move up through."""
    rungs = [start, dynamic]
    if site.op == "linear":
        rungs.append(dynamic._replace(tile_size=INT4_GROUP))
    rungs += [Choice(8), Choice()]
    ladder = [start]
    for rung in rungs:
        if _unit_cost(rung) > _unit_cost(ladder[-1]) and not site.refusal:
            ladder.append(rung)
    return ladder


class Found(NamedTuple):
    choices: list[Choice]
    summary: dict[str, Any]


class Search:
    def __init__(
        self,
        floats: Model,
        ports: Ports,
        batches: Sequence[Batch],
        write: Callable[[list[Choice]], Path],
        bound: float,
    ) -> None:
        if len(batches) < _HELD_OUT:
            raise InvalidValueError(
                f"min_cosine needs data to search on and more to check on, and there are only "
                f"{sum(map(samples_in, batches))} samples; give 100 or so"
            )
        self._floats, self._ports, self._write, self._bound = floats, ports, write, bound
        self._held_out = batches[_HELD_OUT - 1 :: _HELD_OUT]
        self._used = [batch for index, batch in enumerate(batches, 1) if index % _HELD_OUT]

    def _tallies(self, choices: list[Choice], batches: Sequence[Batch]) -> Sequence[Tally]:
        return tally_outputs(self._floats, self._write(choices), self._ports, batches)

    def _clears(self, choices: list[Choice]) -> bool:
        return all(
            tally.mean - _MARGIN * tally.deviation * math.sqrt(_HELD_OUT / tally.samples)
            >= self._bound
            for tally in self._tallies(choices, self._used)
        )

    def _rank(self, sites: Sequence[Site], ladders: list[list[Choice]]) -> list[tuple[int, Choice]]:
        """Every upgrade, the best value first."""
        effects: list[list[float]] = [[] for _ in sites]
        work = [1.0] * len(sites)
        for rung in range(max(map(len, ladders)) - 1):
            choices = [ladder[max(min(rung, len(ladder) - 2), 0)] for ladder in ladders]
            examined = examine_layers(self._floats, self._write(choices), self._ports, self._used)
            for index, (layer, uses) in enumerate(examined):
                effects[index].append(layer.effect or 0)
                work[index] = math.prod(layer.shape) * max(uses, 1)
        upgrades = []
        for index, ladder in enumerate(ladders):
            lost = [*effects[index][: len(ladder) - 1], 0]
            at, ceiling = 0, math.inf
            while at < len(ladder) - 1:
                value, at = max(
                    (
                        (lost[at] - lost[to])
                        / (_unit_cost(ladder[to]) - _unit_cost(ladder[at]))
                        / work[index],
                        to,
                    )
                    for to in range(at + 1, len(ladder))
                )
                ceiling = min(value, ceiling)
                upgrades.append((-ceiling, index, at))
        return [(index, ladders[index][rung]) for _, index, rung in sorted(upgrades)]

    def _bisect(self, start: list[Choice], upgrades: list[tuple[int, Choice]]) -> list[Choice]:
        def after(count: int) -> list[Choice]:
            latest = dict(upgrades[:count])
            return [latest.get(index, choice) for index, choice in enumerate(start)]

        most = len(upgrades)
        while not any(choice.weight_bits for choice in after(most)):
            most -= 1
        failing, passing = 0, most
        while passing - failing > 1:
            middle = (failing + passing) // 2
            failing, passing = (
                (failing, middle) if self._clears(after(middle)) else (middle, passing)
            )
        return after(passing)

    def run(
        self, sites: Sequence[Site], start: list[Choice], dynamic: list[Choice], fixed: set[int]
    ) -> Found:
        """The layers in `fixed` keep their choice. Raises if the bound cannot be met."""
        choices = start
        if not self._clears(start):
            ladders = [
                [start[index]] if index in fixed else _ladder(site, start[index], dynamic[index])
                for index, site in enumerate(sites)
            ]
            choices = self._bisect(start, self._rank(sites, ladders))
        worst = min(self._tallies(choices, self._held_out), key=lambda tally: tally.mean)
        raised = sum(new != old for new, old in zip(choices, start, strict=True))
        if worst.mean < self._bound:
            raise InvalidValueError(
                f"min_cosine {self._bound} cannot be met: with {raised} layers at a higher "
                f"precision, '{worst.name}' has a mean cosine of {worst.mean:.8f} on the "
                f"{worst.samples} samples that the search did not use; lower it, or give more data"
            )
        return Found(
            choices,
            {
                "min_cosine": self._bound,
                "held_out_cosine": worst.mean,
                "held_out_samples": worst.samples,
                "raised_layers": raised,
            },
        )
