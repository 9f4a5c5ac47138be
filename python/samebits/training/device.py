"""The engine for GPUs and TPUs, which runs in a framework's own operations.

It follows dot.cpp, convolution.cpp and operand_rule.cpp in train/, and is tested against them.
"""

import math
from dataclasses import replace
from typing import Any

from samebits import _core
from samebits.rules.rule import LHS, RHS
from samebits.training import device_codes as codes
from samebits.training.device_codes import Arrays, Operand
from samebits.training.product import SAVED_DTYPES, Product, Saved, WindowAxis

_AVERAGED_BATCHES = 100


class _Groups:
    """Moves rows between [M, ...] and [G, longest group, ...], which zeros fill."""

    def __init__(self, xp: Arrays, product: Product, sizes: Any) -> None:
        self._xp, self._sizes = xp, sizes
        self._rows, self._count = product.lhs_shape[0], product.groups
        self.real = None
        if sizes is None:
            return
        np = xp.np
        ends = np.cumsum(sizes, 0)
        starts = ends - sizes
        longest = max(xp.longest_group(sizes, self._rows), 1)
        self.real = xp.arange(longest) < sizes[:, None]
        self._sources = np.clip(starts[:, None] + xp.arange(longest), 0, self._rows - 1)
        rows = xp.arange(self._rows)
        self._used = (rows < ends[-1])[:, None]
        self._owners = np.clip(np.sum(rows[:, None] >= ends, axis=1), 0, self._count - 1)
        self._places = np.clip(rows - starts[self._owners], 0, longest - 1)

    def without_unused(self, x: Any) -> Any:
        return x if self._sizes is None else self._xp.np.where(self._used, x, 0.0)

    def spread(self, x: Any) -> Any:
        if self.real is None:
            return x.reshape(self._count, self._rows // self._count, *x.shape[1:])
        real = self.real.reshape(*self.real.shape, *(1,) * (x.ndim - 1))
        return self._xp.np.where(real, x[self._sources], 0)

    def spread_operand(self, operand: Operand) -> Operand:
        return operand.moved(lambda x: self.spread(x[0]))

    def collect(self, x: Any) -> Any:
        if self._sizes is None:
            return x.reshape(self._rows, x.shape[2])
        return self.without_unused(x[self._owners, self._places])

    def nan_unless_valid(self, x: Any) -> Any:
        """Wrong group sizes cannot raise an error when they are traced, so they give NaN."""
        if self._sizes is None:
            return x
        np, sizes = self._xp.np, self._sizes
        valid = np.all((sizes >= 0) & (sizes <= self._rows)) & (np.sum(sizes) <= self._rows)
        return np.where(valid, x, math.nan)


def _reversed_axis(axis: WindowAxis) -> WindowAxis:
    """Leads from an input pixel to the outputs that read it, for the same numbering of taps."""
    return axis._replace(
        input=axis.output,
        output=axis.input,
        stride=axis.input_dilation,
        input_dilation=axis.stride,
        dilation=-axis.dilation,
        pad_before=-axis.pad_before,
    )


def _patches(xp: Arrays, images: Operand, axes: list[WindowAxis], groups: int) -> Operand:
    """From a row for each sample to [groups, a row for each output pixel, 1, taps x channels]."""
    np = xp.np
    sources = xp.zeros((1, 1), "int32")
    inside = sources == 0
    for axis in axes:
        at = xp.arange(axis.output)[:, None] * axis.stride + xp.arange(axis.kernel) * axis.dilation
        at = (at - axis.pad_before)[None, :, None, :]
        index = at // axis.input_dilation
        hits = (at % axis.input_dilation == 0) & (index >= 0) & (index < axis.input)
        shape = (sources.shape[0] * axis.output, -1)
        inside = (inside[:, None, :, None] & hits).reshape(shape)
        sources = (sources[:, None, :, None] * axis.input + index).reshape(shape)
    samples, pixels = images.values.shape[1], sources.shape[0]
    taken = images.values.reshape(samples, math.prod(axis.input for axis in axes), -1)
    blank = 0 if images.zero_point is None else images.zero_point.reshape(samples, 1, 1, 1)
    taken = np.where(inside[:, :, None], taken[:, np.where(inside, sources, 0)], blank)
    taken = np.moveaxis(taken.reshape(samples * pixels, sources.shape[1], groups, -1), 2, 0)
    rows = xp.arange(samples * pixels) // pixels
    parameters = replace(images, values=None).moved(lambda x: x[:, rows])
    return replace(parameters, values=taken.reshape(groups, samples * pixels, 1, -1))


def _in_groups(operand: Operand, groups: int) -> Operand:
    return operand.moved(lambda x: x.reshape(groups, -1, *x.shape[2:]))


def _transposed(xp: Arrays, operand: Operand, tile_size: int = 0) -> Operand:
    """Swaps rows and depth. The operand has one tile, and no scale if it holds integers."""
    return operand.moved(lambda x: codes.tiled(xp, xp.np.swapaxes(x[:, :, 0], 1, 2), tile_size))


def _side_by_side(xp: Arrays, x: Any) -> Any:
    return xp.np.swapaxes(x, 0, 1).reshape(x.shape[1], -1)


class _Backward:
    """One side's gradient; see GradientFactors in train/pass.h."""

    def __init__(self, xp: Arrays, product: Product, side: int, saved: Saved, key: Any) -> None:
        self._xp, self._product, self._side, self._key = xp, product, side, key
        self._rule, requantized = _core.backward_rules(product.resolved(), side)
        own = _core.forward_rule(product.resolved(), 1 - side)
        rows = product.matrix(1 - side)[0]
        self._fold = self._requantized = None
        if saved.scale is None:
            self._other = Operand(_rotated(xp, product.resolved(), saved.values))
            self._requantized = requantized if requantized.format else None
        else:
            self._other = Operand(
                saved.values, own.format, saved.scale, saved.zero_point, not own.is_symmetric
            )
        self._other = self._other.moved(lambda x: x.reshape(1, rows, 1, -1))
        if saved.scale is not None and self._rule.format:
            self._fold = saved.scale.reshape(-1)
            self._other = replace(self._other, scale=None)
        if not (self._rule.format and self._rule.format.is_integer and self._other.is_integer):
            self._other = Operand(codes.dequantize(xp, self._other))

    def _noise(self, shape: tuple[int, int]) -> Any:
        return None if self._key is None else codes.noise(self._xp, self._key, self._side, shape)

    def _quantize_rows(self, matrix: Any) -> Operand:
        dither = self._noise(matrix.shape)
        return codes.quantize(self._xp, matrix[None], self._rule, dither=dither)[0]

    def _along_new_axis(self, other: Operand, real: Any = None) -> Operand:
        if self._requantized is None:
            return _transposed(self._xp, other, self._rule.tile_size)
        columns = self._xp.np.swapaxes(other.values[:, :, 0], 1, 2)
        return codes.quantize(self._xp, columns, self._requantized, real=real)[0]

    def of_inputs(self, gradient: Any, groups: _Groups) -> Any:
        count = self._product.groups
        gradient = groups.without_unused(gradient)
        if self._fold is not None:
            gradient = groups.collect(groups.spread(gradient) * self._fold.reshape(count, 1, -1))
        rows = groups.spread_operand(self._quantize_rows(gradient))
        weights = self._along_new_axis(_in_groups(self._other, count))
        return groups.collect(codes.multiply(self._xp, rows, weights))

    def of_weights(self, gradient: Any, groups: _Groups) -> Any:
        xp = self._xp
        if self._fold is not None:
            gradient = gradient * self._fold[:, None]
        dither = self._noise(gradient.shape[::-1])
        if dither is not None:
            dither = xp.np.swapaxes(groups.spread(dither.T), 1, 2)
        real = None if groups.real is None else groups.real[:, None]
        columns = xp.np.swapaxes(groups.spread(gradient), 1, 2)
        quantized = codes.quantize(xp, columns, self._rule, dither=dither, real=real)[0]
        inputs = self._along_new_axis(groups.spread_operand(self._other), real)
        return codes.multiply(xp, quantized, inputs)

    def of_images(self, gradient: Any) -> Any:
        xp, product = self._xp, self._product
        if self._fold is not None:
            gradient = gradient * self._fold
        rows, filters = codes.alike(
            xp, self._quantize_rows(gradient.reshape(gradient.shape[0], -1)), self._other
        )
        axes = [_reversed_axis(axis) for axis in product.axes()]
        taps, channels = math.prod(product.rhs_shape[1:-1]), product.rhs_shape[-1]

        def by_channel(x: Any) -> Any:
            x = xp.np.broadcast_to(x, filters.values.shape)
            x = xp.np.swapaxes(x.reshape(product.groups, -1, taps, channels), 1, 3)
            return x.reshape(product.groups, channels, 1, -1)

        turned = filters.moved(by_channel)
        if turned.zero_point is not None:
            turned = replace(turned, zero_point=turned.zero_point[:, :1])
        patches = _patches(xp, rows, axes, product.groups)
        return _side_by_side(xp, codes.multiply(xp, patches, turned))

    def of_filters(self, gradient: Any) -> Any:
        xp, product = self._xp, self._product
        if self._fold is not None:
            gradient = gradient * self._fold.reshape(-1, *(1,) * (gradient.ndim - 1))
        columns = self._quantize_rows(gradient.reshape(-1, gradient.shape[-1]).T)
        patches = _patches(xp, self._other, product.axes(), product.groups)
        return codes.multiply(xp, _in_groups(columns, product.groups), _transposed(xp, patches))


def _is_empty(product: Product) -> bool:
    lhs_shape = () if product.is_table else product.lhs_shape
    return 0 in (*lhs_shape, *product.rhs_shape, *product.output_shape())


def _rotated(xp: Arrays, rule: _core.Rule, x: Any, is_back: bool = False) -> Any:
    return codes.rotate(xp, x, is_back) if rule.is_rotated else x


class DeviceEngine:
    """Beyond what CoreEngine takes, `act_range` may be [2, rows, tiles], and a pair of lhs's range
    and rhs's.
    """

    def __init__(self, xp: Arrays) -> None:
        self._xp = xp

    def _quantize(self, product: Product, side: int, x: Any, ends: Any) -> tuple[Operand, Saved]:
        xp, resolved = self._xp, product.resolved()
        rows, depth = product.matrix(side)
        rule = _core.forward_rule(resolved, side)
        x = _rotated(xp, resolved, x.reshape(1, rows, depth))
        if ends is not None and ends.ndim > 1:
            ends = ends[:, None, :, :, None]
        keeps_mask = rule.keeps_mask or (ends is not None and resolved.clip_gradients)
        operand, outside = codes.quantize(xp, x, rule, ends, keeps_mask=keeps_mask)
        flat = operand.moved(lambda x: x.reshape(rows, -1)[:, :depth])
        mask = (
            None if outside is None else codes.pack_mask(xp, outside.reshape(rows, -1)[:, :depth])
        )
        return operand, product.to_save(side, Saved(flat.values, flat.scale, flat.zero_point, mask))

    def _blank(self, product: Product, side: int) -> Saved:
        parts = zip(product.saved_shapes(side), SAVED_DTYPES, strict=True)
        return Saved(*(shape and self._xp.zeros(shape, dtype) for shape, dtype in parts))

    def forward(
        self, product: Product, lhs: Any, rhs: Any, sizes: Any, act_range: Any
    ) -> tuple[Any, Saved, Saved]:
        xp = self._xp
        if _is_empty(product):
            output = xp.zeros(product.output_shape(), "float32")
            return output, self._blank(product, LHS), self._blank(product, RHS)
        lhs_range, rhs_range = act_range if isinstance(act_range, tuple) else (act_range, None)
        weights, right = self._quantize(product, RHS, rhs, rhs_range)
        if product.is_table:
            rows = codes.dequantize(xp, weights).reshape(rhs.shape[1], -1)[:, : rhs.shape[2]]
            return _rotated(xp, product.resolved(), rows, is_back=True), Saved(), right
        groups = _Groups(xp, product, sizes)
        inputs, left = self._quantize(product, LHS, groups.without_unused(lhs), lhs_range)
        inputs, weights = codes.alike(xp, inputs, _in_groups(weights, product.groups))
        if product.is_conv:
            patches = _patches(xp, inputs, product.axes(), product.groups)
            output = _side_by_side(xp, codes.multiply(xp, patches, weights))
        else:
            output = groups.collect(codes.multiply(xp, groups.spread_operand(inputs), weights))
        return groups.nan_unless_valid(output).reshape(product.output_shape()), left, right

    def backward(
        self, product: Product, side: int, gradient: Any, saved: Saved, sizes: Any, key: Any
    ) -> Any:
        xp = self._xp
        if _is_empty(product):
            return xp.zeros(product.shape(side), "float32")
        if product.is_table:
            result = _rotated(xp, product.resolved(), gradient)
        elif product.is_conv:
            job = _Backward(xp, product, side, saved, key)
            result = (job.of_images, job.of_filters)[side](gradient)
        else:
            job = _Backward(xp, product, side, saved, key)
            result = (job.of_inputs, job.of_weights)[side](gradient, _Groups(xp, product, sizes))
        if saved.mask is not None:
            rows, depth = product.matrix(side)
            outside = codes.unpack_mask(xp, saved.mask, depth)
            result = xp.np.where(outside, 0.0, result.reshape(rows, depth))
        return _rotated(xp, product.resolved(), result.reshape(product.shape(side)), is_back=True)

    def batch_range(self, rule: _core.Rule, x: Any) -> Any:
        xp = self._xp
        widest = (xp.cast(xp.arange(2), "float32") - 0.5) * math.inf
        if 0 in x.shape:
            return -widest
        whole = _rotated(xp, rule, x).reshape(1, 1, 1, -1)
        count = xp.np.full_like(whole[..., :1], whole.shape[3])
        operand = _core.forward_rule(rule, LHS)
        ends = xp.np.concatenate(codes.calibrate(xp, whole, operand, count), axis=0).reshape(2)
        return xp.np.where(xp.np.all(xp.np.isfinite(x)), ends, widest)

    def moved_range(self, ends: Any, batches: Any, seen: Any) -> Any:
        np = self._xp.np
        parts = self._xp.cast(np.clip(batches, 0, _AVERAGED_BATCHES - 1) + 1, "float32")
        moved = np.where(batches > 0, ends + self._xp.divide(seen - ends, parts), seen)
        return np.where(np.all(np.isfinite(seen)), moved, ends)

    def required(self, message: str, x: Any, holds: Any) -> Any:
        """A traced program on a device cannot raise an error, so x is spoiled instead."""
        return self._xp.np.where(holds, x, math.nan)
