"""A training product in its canonical form, and the shapes of all that it makes and saves.

A dot is lhs [M, K] with rhs [G, N, K], whose matrices each take one group of lhs's rows. A
convolution is channels-last: lhs [samples, pixels..., channels], rhs [outputs, taps..., channels].
A table is a dot without a geometry, whose output is its one matrix, rounded.
"""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from samebits import _core
from samebits.rules.rule import LARGEST_TILE, LHS, QtRule, resolve

Shape = tuple[int, ...]
MASK_BITS = 8


class Saved(NamedTuple):
    """An operand as backward needs it; see Operand in train/operand.h. Any part may be None."""

    values: Any = None
    scale: Any = None
    zero_point: Any = None
    mask: Any = None


SAVED_DTYPES = Saved("int8", "float32", "int8", "uint8")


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


def _at_least_zero(size: int) -> int:
    """A symbolic size is taken to be large enough."""
    return max(size, 0) if isinstance(size, int) else size


@dataclass(frozen=True)
class Product:
    """One call of an operator, without its arrays.

    A dot's `geometry` is two numbers: how many elements of the canonical form one unit of tile_size
    stands for, and the same for bwd_weight_grad_tile_size; see tile_unit. A convolution's is its
    number of groups, and then for each axis the last five members of WindowAxis. A dot that
    `is_transposed` gets its rhs as [G, K, N].
    """

    rule: QtRule
    geometry: tuple[int, ...]
    lhs_shape: Shape
    rhs_shape: Shape
    is_transposed: bool = False

    @classmethod
    def of_layer(cls, rule: QtRule, shape: Sequence[int]) -> "Product":
        """A stand-in for any call of a linear layer or a convolution that has such a weight."""
        if len(shape) > 2:
            return cls(rule, (1,), tuple(shape), tuple(shape))
        return cls(rule, (tile_unit(rule.tile_size, shape[1:]), 0), (0, shape[1]), (1, *shape))

    @property
    def is_table(self) -> bool:
        return not self.geometry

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
            axes.append(WindowAxis(size, _at_least_zero(room // stride + 1), kernel, *steps))
        return axes

    def output_shape(self) -> Shape:
        if self.is_table:
            return self.rhs_shape[1:]
        if self.is_conv:
            return (self.lhs_shape[0], *(axis.output for axis in self.axes()), self.rhs_shape[0])
        return (self.lhs_shape[0], self.rhs_shape[1])

    def _tile_size(self, size: float | None, which: int) -> int | None:
        if self.is_conv or size is None:
            return None
        unit = tile_unit(size, self.rhs_shape[-1:]) if self.is_table else self.geometry[which]
        return min(math.ceil(size) * unit, LARGEST_TILE) or None

    def resolved(self) -> _core.Rule:
        """The rule, with its tile sizes counted in elements of the canonical form."""
        tile_size = self._tile_size(self.rule.tile_size, 0)
        gradient_tile_size = self._tile_size(self.rule.bwd_weight_grad_tile_size, 1)
        return _resolved_for(self.rule, tile_size, gradient_tile_size, self.is_conv)

    def saves_codes(self, side: int) -> bool:
        """Tiles' scales do not fit the axis that backward contracts, so tiles save the floats."""
        rule, operand = self.rule, _core.forward_rule(self.resolved(), side)
        wants_floats = rule.use_original_residuals and not rule.bwd_qtype and not self.is_conv
        if operand.format is None or operand.format.has_blocks or wants_floats or self.is_table:
            return False
        has_one_range = operand.is_constant and rule.act_batch_axes is None
        return has_one_range or not 0 < operand.tile_size < self.matrix(side)[1]

    def saved_shapes(self, side: int) -> Saved:
        """The sizes may be symbolic here, as they are under torch.compile."""
        keeps_mask = _core.forward_rule(self.resolved(), side).keeps_mask
        keeps_mask = keeps_mask and not (self.is_table and side == LHS)
        rows, depth = self.matrix(side)
        mask = (rows, (depth + MASK_BITS - 1) // MASK_BITS)
        kept = Saved(mask=mask if keeps_mask else None)
        if not self.saves_codes(side):
            return kept
        return kept._replace(values=(rows, depth), scale=(rows, 1), zero_point=(rows, 1))

    def to_save(self, side: int, operand: Saved) -> Saved:
        if not self.saves_codes(side):
            return Saved(mask=operand.mask)
        return operand._replace(scale=operand.scale[:, :1], zero_point=operand.zero_point[:, :1])


def tile_unit(tile_size: float | None, sizes: Sequence[int]) -> int:
    """The elements in one unit of a tile size that cuts the first of these axes, once they are
    flattened. A fraction counts as one unit.
    """
    if not tile_size:
        return 1
    steps = max(round(sizes[0] * tile_size), 1) if tile_size < 1 and len(sizes) > 0 else 1
    return steps * math.prod(sizes[1:])


@functools.lru_cache(maxsize=1024)
def _resolved_for(
    rule: QtRule, tile_size: int | None, gradient_tile_size: int | None, is_conv: bool
) -> _core.Rule:
    own = _core.Rule.from_text(resolve(rule).text)
    own.tile_size, own.bwd_weight_grad_tile_size = tile_size or 0, gradient_tile_size or 0
    if is_conv:
        own.rotate, own.use_original_residuals = False, True
        own.clip_gradients = rule.clip_gradients and not rule.like_qwix
    for format in (own.act_qtype, own.weight_qtype):
        if format and format.has_blocks and not is_conv:
            own.tile_size = format.group_size  # integers meet only if their tiles are alike
    return own


def range_rule(rule: QtRule, is_conv: bool) -> _core.Rule:
    """The rule by which a batch's range is found."""
    return _resolved_for(rule, None, None, is_conv)


def rule_text(rule: QtRule) -> str:
    return rule._text  # type: ignore[attr-defined, no-any-return]


@functools.lru_cache(maxsize=1024)
def rule_from_text(text: str) -> QtRule:
    return QtRule(**json.loads(text))


def for_backward(side: int, inputs: Sequence[Any], saved: Sequence[Saved]) -> Saved:
    """All that one side's gradient needs of the two operands."""
    other = saved[1 - side]
    values = inputs[1 - side] if other.values is None else other.values
    return other._replace(values=values, mask=saved[side].mask)
