"""A training product in its canonical form, and the shapes of all that it makes and saves.

A dot is lhs [M, K] with rhs [G, N, K], whose matrices each take one group of lhs's rows. A
convolution is channels-last: lhs [samples, pixels..., channels], rhs [outputs, taps..., channels].
"""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

from samebits import _core
from samebits.rules.rule import QtRule

LHS, RHS = 0, 1
Shape = tuple[int, ...]
MASK_BITS = 8


class Saved(NamedTuple):
    """An operand as backward needs it; see Operand in train/operand.h. Any part may be None."""

    values: Any = None
    scale: Any = None
    zero_point: Any = None
    mask: Any = None


SAVED_DTYPES = Saved("int8", "float32", "int8", "uint8")


@dataclass(frozen=True)
class Recipe:
    """How one operand is quantized; see train/recipe.h."""

    qtype: str | None
    method: str
    tile_size: int
    channelwise: bool
    is_static: bool = False
    clips: bool = False

    @property
    def method_name(self) -> str:
        return self.method.partition(",")[0].strip().lower()

    @property
    def numbers(self) -> list[float]:
        return [float(field) for field in self.method.split(",")[1:]]

    @property
    def factor(self) -> float:
        return (self.numbers or [1.0])[0]

    @property
    def is_integer(self) -> bool:
        return self.qtype is not None and "int" in self.qtype

    @property
    def bits(self) -> int:
        return int(str(self.qtype)[-1]) if self.is_integer else 8

    @property
    def is_constant(self) -> bool:
        return self.is_static or self.method_name == "fixed"

    @functools.cached_property
    def is_symmetric(self) -> bool:
        return self.for_core().is_symmetric()

    @functools.cached_property
    def keeps_mask(self) -> bool:
        covers_all = self.method_name in ("absmax", "minmax") and self.factor >= 1
        return self.clips and self.qtype is not None and (self.is_static or not covers_all)

    def for_core(self, act_range: Any = None) -> _core.Recipe:
        ends = None if act_range is None else (float(act_range[0]), float(act_range[1]))
        return _core.Recipe(
            self.qtype, self.method, self.tile_size, self.channelwise, self.keeps_mask, ends
        )


class WindowAxis(NamedTuple):
    """See ops/conv/window.h."""

    input: int
    output: int
    kernel: int
    stride: int
    dilation: int
    input_dilation: int
    pad_before: int
    pad_after: int


def dilated(size: int, dilation: int) -> int:
    return (size - 1) * dilation + 1 if size > 0 else 0


@dataclass(frozen=True)
class Product:
    """`geometry` is, for a dot, how many elements a unit of tile_size and of
    bwd_weight_grad_tile_size stands for. For a convolution it is the groups, and then for each axis
    the last five members of WindowAxis.
    """

    rule: QtRule
    geometry: tuple[int, ...]
    lhs_shape: Shape
    rhs_shape: Shape

    @property
    def is_conv(self) -> bool:
        return len(self.lhs_shape) > 2

    @property
    def groups(self) -> int:
        return self.geometry[0] if self.is_conv else self.rhs_shape[0]

    def shape(self, side: int) -> Shape:
        return (self.lhs_shape, self.rhs_shape)[side]

    def matrix(self, side: int) -> tuple[int, int]:
        """An operand's rows, each of which has a scale, and their length."""
        shape = self.shape(side)
        split = 1 if self.is_conv else -1
        return math.prod(shape[:split]), math.prod(shape[split:])

    def axes(self) -> list[WindowAxis]:
        axes = []
        for index, size in enumerate(self.lhs_shape[1:-1]):
            kernel = self.rhs_shape[1 + index]
            steps = self.geometry[1 + 5 * index : 6 + 5 * index]
            stride, dilation, input_dilation, before, after = steps
            room = dilated(size, input_dilation) + before + after - dilated(kernel, dilation)
            axes.append(WindowAxis(size, max(room // stride + 1, 0), kernel, *steps))
        return axes

    def output_shape(self) -> Shape:
        if self.is_conv:
            return (self.lhs_shape[0], *(axis.output for axis in self.axes()), self.rhs_shape[0])
        return (self.lhs_shape[0], self.rhs_shape[1])

    def _tile(self, size: int | None, unit: int) -> int:
        return 0 if self.is_conv or size is None else min(size * self.geometry[unit], 2**62)

    def recipe(self, side: int) -> Recipe:
        recipe = operand_recipe(self.rule, side)
        tile_size = self._tile(self.rule.tile_size, 0)
        return replace(recipe, tile_size=tile_size) if tile_size else recipe

    def gradient_recipe(self, side: int) -> Recipe:
        rule = self.rule
        return Recipe(
            rule.bwd_qtype,
            rule.bwd_calibration_method,
            self._tile(rule.bwd_weight_grad_tile_size, 1) if side == RHS else 0,
            not rule.disable_channelwise_axes,
        )

    def saves_codes(self, side: int) -> bool:
        """Tiles' scales do not fit the axis that backward contracts, so it needs the floats."""
        recipe = self.recipe(side)
        is_tiled = not recipe.is_constant and 0 < recipe.tile_size < self.matrix(side)[1]
        return recipe.qtype is not None and not is_tiled

    def saved_shapes(self, side: int) -> Saved:
        rows, depth = self.matrix(side)
        mask = (rows, (depth + MASK_BITS - 1) // MASK_BITS)
        kept = Saved(mask=mask if self.recipe(side).keeps_mask else None)
        if not self.saves_codes(side):
            return kept
        return kept._replace(values=(rows, depth), scale=(rows, 1), zero_point=(rows, 1))

    def to_save(self, side: int, operand: Saved) -> Saved:
        if not self.saves_codes(side):
            return Saved(mask=operand.mask)
        return operand._replace(scale=operand.scale[:, :1], zero_point=operand.zero_point[:, :1])


@functools.lru_cache(maxsize=1024)
def operand_recipe(rule: QtRule, side: int) -> Recipe:
    """Without tiles."""
    return Recipe(
        (rule.act_qtype, rule.weight_qtype)[side],
        (rule.act_calibration_method, rule.weight_calibration_method)[side],
        0,
        not rule.disable_channelwise_axes,
        side == LHS and rule.act_static_scale,
        rule.clip_gradients,
    )


def rule_text(rule: QtRule) -> str:
    return rule._text  # type: ignore[attr-defined, no-any-return]


@functools.lru_cache(maxsize=1024)
def rule_from_text(text: str) -> QtRule:
    return QtRule(**json.loads(text))


class Engine(Protocol):
    """The passes. `sizes` is None where the groups are equal, and `key` holds int32 words."""

    def forward(
        self, product: Product, lhs: Any, rhs: Any, sizes: Any, act_range: Any
    ) -> tuple[Any, Saved, Saved]: ...

    def backward(
        self, product: Product, side: int, gradient: Any, saved: Saved, sizes: Any, key: Any
    ) -> Any:
        """One side's gradient. `saved` is the other side's operand, with this side's mask."""

    def batch_range(self, recipe: Recipe, x: Any) -> Any: ...

    def moved_range(self, ends: Any, batches: Any, seen: Any) -> Any: ...


def for_backward(side: int, inputs: Sequence[Any], saved: Sequence[Saved]) -> Saved:
    """All that one side's gradient needs of the two operands."""
    other = saved[1 - side]
    values = inputs[1 - side] if other.values is None else other.values
    return other._replace(values=values, mask=saved[side].mask)
