"""The operators: their arguments' checks, and the moves to and from the canonical form.

torch.compile and jax.jit trace this module, so it looks at shapes and never at elements.
"""

import math
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, Generic, TypeVar

from samebits._base.arrays import as_int
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_value
from samebits.rules.rule import QtRule, as_qt_rule
from samebits.training.einsum import plan_einsum
from samebits.training.product import dilated, tile_unit
from samebits.training.row_ranges import Rows

_MOST_SPATIAL_AXES = 3
# Larger strides, dilations and paddings could overflow the core's index arithmetic.
_LARGEST_STEP = 2**20
_WORD = 2**32

Tensor = TypeVar("Tensor")


class Call(Generic[Tensor]):
    """One call of an operator. Each framework has a subclass, which checks the arrays, and whose
    class methods are that framework's public functions.
    """

    lhs: Any
    rhs: Any
    # How the canonical form has flattened lhs and rhs. These are set before `product` is called.
    rows: tuple[Rows, Rows]
    is_transposed = False
    # Whether `product` would rather have a dot's rhs as [G, K, N] than pay for transposing it.
    takes_transposed = False

    def __init__(self, lhs: Any, rhs: Any, rule: Any, key: Any, act_range: Any) -> None:
        self.lhs, self.rhs, self.rule = lhs, rhs, as_qt_rule(rule)
        if self.rule.bwd_stochastic_rounding and key is None:
            raise InvalidValueError("the rule has bwd_stochastic_rounding, so key= must be given")
        if self.rule.act_static_scale != (act_range is not None):
            raise InvalidValueError(
                "act_range=(low, high) must be given if the rule has act_static_scale, and only "
                "then"
            )

    @abstractmethod
    def product(self, lhs: Any, rhs: Any, sizes: Any, geometry: tuple[int, ...]) -> Any:
        """The differentiable product of operands in the canonical form."""

    @abstractmethod
    def permute(self, x: Any, order: Sequence[int]) -> Any: ...

    @abstractmethod
    def integers(self, value: Any, name: str) -> Any: ...

    @abstractmethod
    def result(self, output: Any, is_conv: bool = False) -> Tensor:
        """The float32 output in the dtype and the layout that the caller gets."""

    @classmethod
    def dot_general_qt(
        cls,
        lhs: Tensor,
        rhs: Tensor,
        dimension_numbers: Any,
        rule: QtRule,
        *,
        key: Any = None,
        act_range: Any = None,
    ) -> Tensor:
        """`jax.lax.dot_general` of an activation and a weight, quantized as `rule` says.

        `key`, an integer, a tensor or JAX's PRNG key, seeds stochastic rounding, and should be new
        at each step. `act_range` is (low, high), for a rule with `act_static_scale`.
        """
        call = cls(lhs, rhs, rule, key, act_range)
        return call.result(dot_general(call, dimension_numbers))

    @classmethod
    def einsum_qt(
        cls,
        equation: str,
        lhs: Tensor,
        rhs: Tensor,
        rule: QtRule,
        *,
        key: Any = None,
        act_range: Any = None,
    ) -> Tensor:
        """`einsum` of an activation and a weight, quantized as `rule` says.

        Tiles cut the contracted axis that comes last in lhs. `key` and `act_range` are as in
        `dot_general_qt`.
        """
        call = cls(lhs, rhs, rule, key, act_range)
        return call.result(einsum(call, equation))

    @classmethod
    def conv_general_qt(
        cls,
        lhs: Tensor,
        rhs: Tensor,
        window_strides: Sequence[int],
        padding: str | Sequence[tuple[int, int]],
        rule: QtRule,
        lhs_dilation: Sequence[int] | None = None,
        rhs_dilation: Sequence[int] | None = None,
        dimension_numbers: Any = None,
        feature_group_count: int = 1,
        *,
        key: Any = None,
        act_range: Any = None,
    ) -> Tensor:
        """`jax.lax.conv_general_dilated`, quantized as `rule` says; by default NCHW with OIHW.

        `key` and `act_range` are as in `dot_general_qt`.
        """
        call = cls(lhs, rhs, rule, key, act_range)
        steps = window_strides, lhs_dilation, rhs_dilation
        output = conv_general(call, steps, padding, dimension_numbers, feature_group_count)
        return call.result(output, is_conv=True)

    @classmethod
    def ragged_dot_qt(
        cls,
        lhs: Tensor,
        rhs: Tensor,
        group_sizes: Any,
        rule: QtRule,
        *,
        key: Any = None,
        act_range: Any = None,
    ) -> Tensor:
        """Multiplies consecutive groups of lhs [M, K]'s rows by their matrices of rhs [G, K, N].

        Rows past the last group give zeros. `key` and `act_range` are as in `dot_general_qt`.
        """
        call = cls(lhs, rhs, rule, key, act_range)
        return call.result(ragged_dot(call, call.integers(group_sizes, "group_sizes")))


def check_range_shape(act_range: Any) -> None:
    if tuple(act_range.shape) != (2,):
        raise InvalidValueError(
            f"act_range has shape {tuple(act_range.shape)}; it must be a pair, (low, high)"
        )


def key_words(number: Any, name: str = "key") -> list[int]:
    """An integer as the two int32 words that jax.random.key would make of it."""
    whole = as_int(number, name)
    return [(word + _WORD // 2) % _WORD - _WORD // 2 for word in (whole // _WORD, whole)]


def _integers(value: Any, name: str) -> tuple[int, ...]:
    if not isinstance(value, (tuple, list, range)):
        raise InvalidTypeError(f"{name} has {value!r} where a sequence of integers belongs")
    return tuple([as_int(item, f"an element of {name}") for item in value])


def _pairs(value: Any, count: int, name: str, form: str) -> list[Any]:
    fits = isinstance(value, (tuple, list)) and len(value) == count
    fits = fits and all([isinstance(pair, (tuple, list)) and len(pair) == 2 for pair in value])
    check_value(name, value, fits, form)
    return list(value)


def _inverse(order: Sequence[int]) -> list[int]:
    return [list(order).index(axis) for axis in range(len(order))]


def _sizes(x: Any, axes: Sequence[int]) -> list[int]:
    return [x.shape[axis] for axis in axes]


def _free_axes(x: Any, name: str, taken: tuple[int, ...]) -> tuple[int, ...]:
    if len(set(taken)) != len(taken) or not all([0 <= axis < x.ndim for axis in taken]):
        raise InvalidValueError(
            f"dimension_numbers names the axes {taken} of {name}, of shape {tuple(x.shape)}; they "
            f"must differ, and be from 0 to {x.ndim - 1}"
        )
    return tuple([axis for axis in range(x.ndim) if axis not in taken])


def _last_first(axes: tuple[int, ...], tile_size: int | None) -> tuple[int, ...]:
    """Puts the axis that tiles cut, the last, in front, so a tile is contiguous once flattened."""
    return axes if tile_size is None else axes[-1:] + axes[:-1]


def dot_general(call: Call[Any], dimension_numbers: Any) -> Any:
    lhs, rhs, rule = call.lhs, call.rhs, call.rule
    form = "((lhs contracted, rhs contracted), (lhs batch, rhs batch))"
    pairs = _pairs(dimension_numbers, 2, "dimension_numbers", form)
    lhs_depth, rhs_depth, lhs_batch, rhs_batch = [
        _integers(axes, "dimension_numbers") for pair in pairs for axes in pair
    ]
    lhs_free = _free_axes(lhs, "lhs", lhs_depth + lhs_batch)
    rhs_free = _free_axes(rhs, "rhs", rhs_depth + rhs_batch)
    for kind, left, right in (
        ("contracted", lhs_depth, rhs_depth),
        ("batch", lhs_batch, rhs_batch),
    ):
        if _sizes(lhs, left) != _sizes(rhs, right):
            raise InvalidValueError(
                f"the {kind} axes do not match: lhs has sizes {_sizes(lhs, left)} on axes {left}, "
                f"and rhs has {_sizes(rhs, right)} on axes {right}"
            )
    lhs_depth = _last_first(lhs_depth, rule.tile_size)
    rhs_depth = _last_first(rhs_depth, rule.tile_size)
    lhs_rows = _last_first(lhs_free, rule.bwd_weight_grad_tile_size)
    batch, rows, columns = _sizes(lhs, lhs_batch), _sizes(lhs, lhs_rows), _sizes(rhs, rhs_free)
    depth = _sizes(lhs, lhs_depth)
    groups, length = math.prod(batch), math.prod(depth)
    lhs = call.permute(lhs, lhs_batch + lhs_rows + lhs_depth).reshape(
        math.prod(batch + rows), length
    )
    call.is_transposed = call.takes_transposed and rhs.ndim - 1 in rhs_free and len(depth) > 0
    call.rows = (
        Rows(lhs_batch + lhs_rows, batch + rows, call.lhs.ndim),
        Rows(rhs_batch + rhs_free, batch + columns, rhs.ndim),
    )
    if call.is_transposed:
        rhs = call.permute(rhs, rhs_batch + rhs_depth + rhs_free)
        rhs = rhs.reshape(groups, length, math.prod(columns))
    else:
        rhs = call.permute(rhs, rhs_batch + rhs_free + rhs_depth)
        rhs = rhs.reshape(groups, math.prod(columns), length)
    units = tile_unit(rule.tile_size, depth), tile_unit(rule.bwd_weight_grad_tile_size, rows)
    output = call.product(lhs, rhs, None, units).reshape(batch + rows + columns)
    order = list(range(output.ndim))
    order[len(batch) : len(batch + rows)] = [len(batch) + lhs_rows.index(axis) for axis in lhs_free]
    return call.permute(output, order)


def einsum(call: Call[Any], equation: Any) -> Any:
    plan = plan_einsum(equation, call.lhs.shape, call.rhs.shape, call.rule.like_qwix)
    call.lhs, call.rhs = [
        x.sum(axes) if axes else x
        for x, axes in zip((call.lhs, call.rhs), plan.summed, strict=True)
    ]
    return call.permute(dot_general(call, plan.dimension_numbers), plan.order)


def round_table(call: Call[Any]) -> Any:
    """rhs, a matrix, with the values that its rows have as a weight. lhs is an empty matrix."""
    return call.product(call.lhs, call.rhs.reshape(1, *call.rhs.shape), None, ())


def ragged_dot(call: Call[Any], group_sizes: Any) -> Any:
    lhs, rhs = call.lhs, call.rhs
    if (
        (lhs.ndim, rhs.ndim, group_sizes.ndim) != (2, 3, 1)
        or lhs.shape[1] != rhs.shape[1]
        or group_sizes.shape[0] != rhs.shape[0]
    ):
        raise InvalidValueError(
            f"lhs, rhs and group_sizes have the shapes {tuple(lhs.shape)}, {tuple(rhs.shape)} and "
            f"{tuple(group_sizes.shape)}; they must be [M, K], [G, K, N] and [G]"
        )
    rule, (groups, depth, columns) = call.rule, rhs.shape
    units = (
        tile_unit(rule.tile_size, [depth]),
        tile_unit(rule.bwd_weight_grad_tile_size, lhs.shape[:1]),
    )
    call.is_transposed = call.takes_transposed
    call.rows = Rows((0,), lhs.shape[:1], 2), Rows((0, 2), (groups, columns), 3)
    matrices = rhs if call.is_transposed else call.permute(rhs, (0, 2, 1))
    return call.product(lhs, matrices, group_sizes, units)


def check_group_sizes(sizes: Sequence[int], rows: int) -> None:
    for index, size in enumerate(sizes):
        if size < 0:
            raise InvalidValueError(f"group_sizes[{index}] is {size}; it cannot be negative")
    if sum(sizes) > rows:
        raise InvalidValueError(
            f"group_sizes is {list(sizes)}, which adds up to more than the {rows} rows of lhs"
        )


def _conv_specs(numbers: Any, rank: int) -> list[tuple[int, ...]]:
    """For lhs, rhs and the output: the axes of samples (or outputs), channels, and space."""
    if numbers is None:
        return [tuple(range(rank))] * 3
    specs = []
    if isinstance(numbers, (tuple, list)) and len(numbers) == 3:
        if all([isinstance(spec, str) for spec in numbers]):
            space = "".join([letter for letter in numbers[1] if letter not in "OI"])
            for spec, letters in zip(numbers, ("NC", "OI", "NC"), strict=True):
                if len(spec) == rank:
                    specs.append(tuple([spec.find(letter) for letter in letters + space]))
        else:
            specs = [_integers(spec, "dimension_numbers") for spec in numbers]
    if len(specs) != 3 or not all([sorted(spec) == list(range(rank)) for spec in specs]):
        raise InvalidValueError(
            f"dimension_numbers is {numbers!r}; it must name each of the {rank} axes of lhs, rhs "
            "and the output once, as ('NHWC', 'HWIO', 'NHWC') does"
        )
    return specs


def _steps(value: Any, name: str, count: int) -> tuple[int, ...]:
    steps = (1,) * count if value is None else _integers(value, name)
    if len(steps) != count or not all([1 <= step <= _LARGEST_STEP for step in steps]):
        raise InvalidValueError(
            f"{name} is {value!r}; it must have a number from 1 to {_LARGEST_STEP} for each of "
            f"the {count} spatial axes"
        )
    return steps


def _paddings(
    padding: Any, sizes: Sequence[int], reaches: Sequence[int], strides: Sequence[int]
) -> list[tuple[int, ...]]:
    form = f"'SAME', 'SAME_LOWER', 'VALID', or (before, after) for each of {len(sizes)} axes"
    kind = padding.upper() if isinstance(padding, str) else None
    if kind == "VALID":
        return [(0, 0)] * len(sizes)
    if kind in ("SAME", "SAME_LOWER"):
        pads: list[tuple[int, ...]] = []
        for size, reach, stride in zip(sizes, reaches, strides, strict=True):
            total = max((size - 1) // stride * stride + reach - size, 0)
            before = total // 2 if kind == "SAME" else total - total // 2
            pads.append((before, total - before))
        return pads
    pads = [_integers(pair, "padding") for pair in _pairs(padding, len(sizes), "padding", form)]
    if not all([abs(pad) <= _LARGEST_STEP for pair in pads for pad in pair]):
        raise InvalidValueError(f"padding is {padding!r}; none can be beyond {_LARGEST_STEP}")
    return pads


def _check_conv_shapes(lhs: Any, rhs: Any, specs: list[tuple[int, ...]], groups: int) -> None:
    channels = lhs.shape[specs[0][1]]
    outputs, group_channels, *kernel = _sizes(rhs, specs[1])
    if groups < 1 or channels != groups * group_channels or outputs % groups != 0:
        raise InvalidValueError(
            f"the channels do not match: with feature_group_count {groups}, lhs's {channels} must "
            f"be that many times rhs's {group_channels}, and it must divide the {outputs} outputs"
        )
    if not all([size > 0 for size in kernel]):
        raise InvalidValueError(f"rhs has shape {tuple(rhs.shape)}, so its window is empty")


def conv_general(
    call: Call[Any], steps: Sequence[Any], padding: Any, numbers: Any, groups: Any
) -> Any:
    """`steps` is window_strides, lhs_dilation and rhs_dilation."""
    lhs, rhs = call.lhs, call.rhs
    spatial = lhs.ndim - 2
    if lhs.ndim != rhs.ndim or not 1 <= spatial <= _MOST_SPATIAL_AXES:
        raise InvalidValueError(
            f"lhs has shape {tuple(lhs.shape)} and rhs {tuple(rhs.shape)}; they must have the same "
            f"number of axes, with 1 to {_MOST_SPATIAL_AXES} spatial ones"
        )
    specs = _conv_specs(numbers, lhs.ndim)
    groups = as_int(groups, "feature_group_count")
    _check_conv_shapes(lhs, rhs, specs, groups)
    strides = _steps(steps[0], "window_strides", spatial)
    spreads = _steps(steps[1], "lhs_dilation", spatial)
    dilations = _steps(steps[2], "rhs_dilation", spatial)
    if isinstance(padding, str) and spreads != (1,) * spatial:
        raise InvalidValueError(f"padding is {padding!r}; with lhs_dilation it must be numbers")
    reaches = [dilated(rhs.shape[specs[1][2 + axis]], dilations[axis]) for axis in range(spatial)]
    pads = _paddings(padding, _sizes(lhs, specs[0][2:]), reaches, strides)
    geometry = [groups]
    for axis in range(spatial):
        geometry += [strides[axis], dilations[axis], spreads[axis], *pads[axis]]
    lhs_order, rhs_order, output_order = [(spec[0], *spec[2:], spec[1]) for spec in specs]
    lhs, rhs = call.permute(lhs, lhs_order), call.permute(rhs, rhs_order)
    call.rows = Rows(lhs_order[:1], lhs.shape[:1], lhs.ndim), Rows((), (), rhs.ndim)
    return call.permute(call.product(lhs, rhs, None, tuple(geometry)), _inverse(output_order))
