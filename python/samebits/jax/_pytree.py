"""Makes QTensor one of JAX's pytrees."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp

from samebits.jax._engines import JaxArrays
from samebits.tensor.leaves import LEAF_NAMES, Layout, Leaves
from samebits.tensor.qtensor import QTensor
from samebits.training.leaf_values import leaf_values


def _values(leaves: Leaves) -> Any:
    return leaf_values(JaxArrays(), Leaves(tuple(map(jnp.asarray, leaves.arrays)), leaves.layout))


def _flatten_with_keys(q: QTensor) -> tuple[list[Any], Layout]:
    leaves = q._leaves()
    return list(
        zip(map(jax.tree_util.GetAttrKey, LEAF_NAMES), leaves.arrays, strict=True)
    ), leaves.layout


def _unflatten(layout: Layout, arrays: Iterable[Any]) -> QTensor:
    return QTensor._of_leaves(Leaves(tuple(arrays), layout, _values))


jax.tree_util.register_pytree_with_keys(QTensor, _flatten_with_keys, _unflatten)
