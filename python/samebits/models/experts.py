"""A mixture of experts: a router sends each token through a few of many gated MLPs."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from samebits._base.errors import InvalidValueError
from samebits.models.config import Config
from samebits.models.layers import Layers, Value


@dataclass(frozen=True)
class Experts:
    count: int
    chosen: int  # for each token
    normalizes: bool  # whether the chosen experts' shares add up to 1

    @classmethod
    def read(cls, config: Config, count: int, chosen: int, normalizes: bool) -> "Experts":
        """`count` and `chosen` are the family's defaults."""
        count = config.count("num_local_experts", config.count("num_experts", count))
        chosen = config.count("num_experts_per_tok", chosen)
        if chosen > count:
            raise config.wrong("num_experts_per_tok", f"at most the {count} experts")
        return cls(count, chosen, normalizes)

    def add(
        self, net: Layers, name: str, x: Value, sums: Value, mlp: Callable[[str, Value], Value]
    ) -> Value:
        """Adds the experts' results for x to `sums`. Of equal scores, the lower number wins.

        Each expert is ordinary layers, which the quantizer can treat like any others. They become
        one node when the model is loaded.
        """
        shares = net.op("Softmax", net.linear(f"{name}.gate", x, has_bias=False), axis=-1)
        if net.width(shares) != self.count:
            raise InvalidValueError(f"'{name}' has {net.width(shares)} experts, not {self.count}")
        count = net.graph.add_constant(np.array([self.chosen]))
        best, choices = net.graph.add_node("TopK", [shares, count], {"axis": -1}, outputs=2)
        if self.normalizes:
            shares = net.op("Div", shares, net.op("ReduceSum", best, [-1]))
        for expert in range(self.count):
            number = np.array(expert)
            result = mlp(f"{name}.experts.{expert}", net.op("ExpertRows", x, choices, number))
            own = f"{name}.experts"
            sums = net.op("AddExpert", sums, result, shares, choices, number, name=own)
        return sums
