"""What both frameworks' low-rank adapters share."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from samebits._base.arrays import as_float, as_int
from samebits._base.errors import check_value
from samebits.rules.rule import Rule, matches, some_names

_LARGEST_RANK = 2**16


@dataclass(frozen=True)
class LoraSettings:
    rank: int
    alpha: float
    dropout: float = 0

    def __post_init__(self) -> None:
        is_rank = 1 <= as_int(self.rank, "rank") <= _LARGEST_RANK
        check_value("rank", self.rank, is_rank, f"from 1 to {_LARGEST_RANK}")
        check_value("alpha", self.alpha, math.isfinite(as_float(self.alpha, "alpha")), "finite")
        is_share = 0 <= as_float(self.dropout, "dropout") < 1
        check_value("dropout", self.dropout, is_share, "at least 0 and below 1")

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @staticmethod
    def choose(module_path: str, names: Sequence[str]) -> list[str]:
        """The linear layers that get an adapter. There must be one."""
        chosen = [name for name in names if matches(Rule(module_path), name, "linear")]
        wanted = f"the whole name of a linear layer; they are {some_names(names) or 'none'}"
        check_value("module_path", module_path, chosen, wanted)
        return chosen
