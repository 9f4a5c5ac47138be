"""How torch.func.vmap runs samebits' operators: once for each index of the mapped axis."""

from collections.abc import Callable, Sequence
from typing import Any

import torch


def one_by_one(operator: Callable[..., Any], info: Any, axes: Sequence[Any], *inputs: Any) -> Any:
    """A vmap rule. An operator that writes to an input writes through to the mapped tensor."""

    def inputs_at(index: int) -> list[Any]:
        pairs = zip(inputs, axes, strict=True)
        return [x.select(axis, index) if isinstance(axis, int) else x for x, axis in pairs]

    results = [operator(*inputs_at(index)) for index in range(info.batch_size)]
    if isinstance(results[0], torch.Tensor):
        return torch.stack(results), 0
    return tuple(map(torch.stack, zip(*results, strict=True))), (0,) * len(results[0])
