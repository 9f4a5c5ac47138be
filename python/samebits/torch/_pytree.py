"""Makes QTensor one of PyTorch's pytrees."""

import json
from collections.abc import Iterable
from typing import Any

import numpy as np
import torch
from torch.utils import _pytree as pytree

from samebits.tensor.leaves import LEAF_NAMES, Layout, Leaves
from samebits.tensor.qtensor import QTensor
from samebits.torch._engines import TorchArrays
from samebits.training.leaf_values import leaf_values


def _values(leaves: Leaves) -> Any:
    return leaf_values(TorchArrays(leaves.int_repr().device), leaves)


def _flatten(q: QTensor) -> tuple[list[Any], Layout]:
    leaves = q._leaves()
    return [
        torch.from_numpy(x) if isinstance(x, np.ndarray) else x for x in leaves.arrays
    ], leaves.layout


def _flatten_with_keys(q: QTensor) -> tuple[list[Any], Layout]:
    arrays, layout = _flatten(q)
    return list(zip(map(pytree.GetAttrKey, LEAF_NAMES), arrays, strict=True)), layout


def _unflatten(arrays: Iterable[Any], layout: Layout) -> QTensor:
    return QTensor._of_leaves(Leaves(tuple(arrays), layout, _values))


pytree.register_pytree_node(
    QTensor,
    _flatten,
    _unflatten,
    serialized_type_name="samebits.QTensor",
    to_dumpable_context=json.dumps,
    from_dumpable_context=lambda text: Layout(*json.loads(text)),
    flatten_with_keys_fn=_flatten_with_keys,
)
