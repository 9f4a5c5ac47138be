"""Static ranges under act_batch_axes, which are Qwix's: each row is calibrated by itself, and the
rows are averaged along those axes. The input's other axes, and its tiles, keep their own ranges.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from samebits import _core
from samebits._base.errors import InvalidValueError
from samebits.training import device_codes as codes
from samebits.training.device_codes import Arrays
from samebits.training.product import Product


class Rows(NamedTuple):
    """The axes of an operand that the canonical form has flattened into rows."""

    axes: Sequence[int]
    sizes: Sequence[int]
    rank: int


def seen_range(xp: Arrays, product: Product, side: int, x: Any, rows: Rows) -> Any:
    """[2, the rows' axes..., tiles], with 1 along the batch axes. Just [2] if that is all."""
    np, resolved = xp.np, product.resolved()
    rule = _core.forward_rule(resolved, side)
    matrix = x.reshape(1, *product.matrix(side))
    matrix = codes.rotate(xp, matrix, False) if resolved.is_rotated else matrix
    ones = codes.tiled(xp, np.ones_like(matrix), rule.tile_size)
    values = codes.tiled(xp, matrix, rule.tile_size)
    ends = np.stack(codes.calibrate(xp, values, rule, np.sum(ones, axis=3, keepdims=True)))
    sizes = rows.sizes if rule.channelwise else [1] * len(rows.sizes)
    ends = ends.reshape(2, *sizes, -1)
    batch_axes = {axis % rows.rank for axis in product.rule.act_batch_axes or ()}
    if averaged := tuple(1 + at for at, axis in enumerate(rows.axes) if axis in batch_axes):
        ends = np.mean(ends, axis=averaged, keepdims=True)
    return ends.reshape(2) if math.prod(ends.shape) == 2 else ends


def check_same_shape(name: str, stored: Sequence[int], seen: Sequence[int]) -> None:
    if tuple(stored) != tuple(seen):
        raise InvalidValueError(
            f"the layer {name!r} has static ranges of shape {tuple(stored)}, and this input needs "
            f"{tuple(seen)}; add each axis whose size varies to act_batch_axes"
        )


def averaged_range(xp: Arrays, ends: Any, batches: Any, seen: Any) -> tuple[Any, Any]:
    """The mean of all finite batches, and their number."""
    is_finite = xp.np.all(xp.np.isfinite(seen))
    moved = xp.np.where(batches > 0, ends + (seen - ends) / (batches + 1), seen)
    return xp.np.where(is_finite, moved, ends), batches + is_finite


def for_each_row(xp: Arrays, ends: Any, rows: Rows) -> Any:
    """As an engine takes it."""
    if ends.ndim == 1:
        return ends
    tiles = ends.shape[-1]
    return xp.np.broadcast_to(ends, (2, *rows.sizes, tiles)).reshape(2, -1, tiles)
