"""The engine that runs on the C++ core, on NumPy arrays. DeviceEngine has the same methods."""

from typing import Any

from samebits import _core
from samebits._base.arrays import Array
from samebits.rules.rule import LHS, RHS, QtRule, resolve
from samebits.training.product import Product, Saved


def _geometry(product: Product) -> _core.ConvGeometry:
    (samples, *_, channels), outputs = product.lhs_shape, product.rhs_shape[0]
    return _core.ConvGeometry(samples, product.axes(), channels, outputs, product.groups)


def _group_sizes(product: Product, sizes: Array | None) -> list[int]:
    if sizes is None:
        return [product.lhs_shape[0] // max(product.groups, 1)] * product.groups
    return list(sizes.tolist())


class CoreEngine:
    """Runs a product's passes.

    `sizes` holds the groups' numbers of rows, or is None if they are equal. `key` is the int32
    words that seed stochastic rounding.
    """

    def forward(
        self, product: Product, lhs: Array, rhs: Array, sizes: Any, act_range: Any
    ) -> tuple[Array, Saved, Saved]:
        rule = product.resolved()
        if product.is_conv:
            output, *operands = _core.conv_forward(lhs, rhs, _geometry(product), rule, act_range)
        else:
            groups = _group_sizes(product, sizes)
            output, *operands = _core.dot_forward(lhs, rhs, groups, rule, act_range)
        left, right = (Saved(*parts) if parts else Saved() for parts in operands)
        return output, product.to_save(LHS, left), product.to_save(RHS, right)

    def backward(
        self, product: Product, side: int, gradient: Array, saved: Saved, sizes: Any, key: Any
    ) -> Array:
        """One side's gradient. `saved` is the other side's operand, with this side's mask."""
        words = None if key is None else key.tolist()
        shape = product.shape(side)
        job = _core.BackwardPass(product.resolved(), side, shape, gradient, saved, words)
        if product.is_conv:
            return _core.conv_backward(job, _geometry(product))
        return _core.dot_backward(job, _group_sizes(product, sizes))

    def batch_range(self, rule: QtRule, x: Array) -> Array:
        return _core.batch_range(x, resolve(rule))

    def moved_range(self, ends: Array, batches: Array, seen: Array) -> Array:
        return _core.moved_range(ends, int(batches), seen)
