"""The Engine that runs on the C++ core, on NumPy arrays."""

from typing import Any

from samebits import _core
from samebits._base.arrays import Array
from samebits.training.product import LHS, RHS, Product, Recipe, Saved


def _geometry(product: Product) -> _core.ConvGeometry:
    samples, *_, channels = product.lhs_shape
    return _core.ConvGeometry(
        samples, product.axes(), channels, product.rhs_shape[0], product.groups
    )


def _group_sizes(product: Product, sizes: Array | None) -> list[int]:
    if sizes is None:
        return [product.lhs_shape[0] // max(product.groups, 1)] * product.groups
    return list(sizes.tolist())


class CoreEngine:
    def forward(
        self, product: Product, lhs: Array, rhs: Array, sizes: Any, act_range: Any
    ) -> tuple[Array, Saved, Saved]:
        recipes = product.recipe(LHS).for_core(act_range), product.recipe(RHS).for_core()
        if product.is_conv:
            output, left, right = _core.conv_forward(lhs, rhs, _geometry(product), *recipes)
        else:
            output, left, right = _core.dot_forward(
                lhs, rhs, _group_sizes(product, sizes), *recipes
            )
        return output, product.to_save(LHS, Saved(*left)), product.to_save(RHS, Saved(*right))

    def backward(
        self, product: Product, side: int, gradient: Array, saved: Saved, sizes: Any, key: Any
    ) -> Array:
        job = _core.BackwardPass(
            side,
            product.shape(side),
            saved.mask,
            gradient,
            product.recipe(1 - side).for_core(),
            saved.values,
            saved.scale,
            saved.zero_point,
            product.gradient_recipe(side).for_core(),
            None if key is None else key.tolist(),
        )
        if product.is_conv:
            return _core.conv_backward(job, _geometry(product))
        return _core.dot_backward(job, _group_sizes(product, sizes))

    def batch_range(self, recipe: Recipe, x: Array) -> Array:
        return _core.batch_range(x, recipe.for_core())

    def moved_range(self, ends: Array, batches: Array, seen: Array) -> Array:
        return _core.moved_range(ends, int(batches), seen)
