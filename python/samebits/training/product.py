"""A training product in its canonical form, and the shapes of all that it makes and saves.

A dot is lhs [M, K] with rhs [G, N, K], whose matrices each take one group of lhs's rows. A
convolution is channels-last: lhs [samples, pixels..., channels], rhs [outputs, taps..., channels].
"""

import functools
import json
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from samebits import _core
from samebits.rules.rule import LARGEST_TILE, QtRule, resolve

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


@dataclass(frozen=True)
class Product:
    """One call of an operator, without its arrays.

    A dot's `geometry` is two numbers: how many elements of the canonical form one unit of tile_size
    stands for, and the same for bwd_weight_grad_tile_size. A convolution's is its number of groups,
    and then for each axis the last five members of WindowAxis.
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

    def _tile_size(self, size: int | None, unit: int) -> int | None:
        if self.is_conv or size is None:
            return None
        return min(size * self.geometry[unit], LARGEST_TILE) or None

    def resolved(self) -> _core.Rule:
        """The rule, with its tile sizes counted in elements of the canonical form."""
        tile_size = self._tile_size(self.rule.tile_size, 0)
        gradient_tile_size = self._tile_size(self.rule.bwd_weight_grad_tile_size, 1)
        return _resolved_with_tiles(self.rule, tile_size, gradient_tile_size)

    def saves_codes(self, side: int) -> bool:
        """Tiles' scales do not fit the axis that backward contracts, so tiles save the floats."""
        operand = _core.forward_rule(resolve(self.rule), side)
        tile_size = None if operand.is_constant else self._tile_size(self.rule.tile_size, 0)
        is_tiled = tile_size is not None and tile_size < self.matrix(side)[1]
        return operand.format is not None and not is_tiled

    def saved_shapes(self, side: int) -> Saved:
        """The sizes may be symbolic here, as they are under torch.compile."""
        keeps_mask = _core.forward_rule(resolve(self.rule), side).keeps_mask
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


@functools.lru_cache(maxsize=1024)
def _resolved_with_tiles(rule: QtRule, forward: int | None, gradient: int | None) -> _core.Rule:
    return resolve(replace(rule, tile_size=forward, bwd_weight_grad_tile_size=gradient))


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
