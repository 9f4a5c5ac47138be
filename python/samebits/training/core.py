"""The engine that runs on the C++ core, on NumPy arrays. DeviceEngine has the same methods."""

from typing import Any

from samebits import _core
from samebits._base.arrays import Array
from samebits.rules.rule import LHS, RHS
from samebits.training.product import Product, Saved


def _in_core(product: Product) -> _core.CanonicalProduct:
    shapes = product.lhs_shape, product.rhs_shape
    return _core.CanonicalProduct(product.resolved(), product.geometry, *shapes)


class CoreEngine:
    """Runs a product's passes.

    `sizes` holds the groups' numbers of rows, or is None if they are equal. `key` is the int32
    words that seed stochastic rounding.
    """

    def forward(
        self, product: Product, lhs: Array, rhs: Array, sizes: Any, act_range: Any
    ) -> tuple[Array, Saved, Saved]:
        output, left, right = _in_core(product).forward(lhs, rhs, sizes, act_range)
        return output, product.to_save(LHS, Saved(*left)), product.to_save(RHS, Saved(*right))

    def backward(
        self, product: Product, side: int, gradient: Array, saved: Saved, sizes: Any, key: Any
    ) -> Array:
        """One side's gradient. `saved` is the other side's operand, with this side's mask."""
        return _in_core(product).backward(side, gradient, saved, sizes, key)

    def batch_range(self, rule: _core.Rule, x: Array) -> Array:
        return _core.batch_range(x, rule)

    def moved_range(self, ends: Array, batches: Array, seen: Array) -> Array:
        return _core.moved_range(ends, int(batches), seen)
