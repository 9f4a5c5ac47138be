"""The values of a QTensor whose parts are a framework's arrays. It follows ops/quantize.cpp."""

from typing import Any

from samebits import _core
from samebits.tensor.leaves import Layout, Leaves
from samebits.training.device_codes import Arrays


def _for_each_element(xp: Arrays, parameter: Any, layout: Layout, shape: tuple[int, ...]) -> Any:
    """A scale or a zero point, in a shape that is broadcast against the codes."""
    sizes = [1] * len(shape)
    if layout.axis is not None:
        sizes[layout.axis] = shape[layout.axis]
    if layout.tile_size is None:
        return parameter.reshape(sizes)
    tiles = xp.arange(shape[-1]) // min(layout.tile_size, max(shape[-1], 1))
    return parameter.reshape(*sizes[:-1], -1)[..., tiles]


def _trellis_levels(xp: Arrays, format: _core.Format, codes: Any) -> Any:
    rows, parity = xp.arange(codes.shape[0]), codes * 0
    for distance in _core.TRELLIS_DISTANCES:
        earlier = codes[xp.np.clip(rows - distance, 0, None)] >> (format.bits - 1)
        parity = parity ^ (earlier * (rows % _core.TRELLIS_ROWS >= distance)[:, None])
    levels = xp.floats(format.values)[codes]
    return xp.np.where(parity != 0, -1 - levels, levels)


def leaf_values(xp: Arrays, leaves: Leaves) -> Any:
    format, codes = _core.quantized_format(leaves.dtype), xp.cast(leaves.int_repr(), "int32")
    scale, zero_point = (
        _for_each_element(xp, x, leaves.layout, tuple(codes.shape)) for x in leaves.arrays[1:]
    )
    if format.is_integer:
        return xp.cast(codes - zero_point, "float32") * scale
    steps = (
        _trellis_levels(xp, format, codes) if format.is_trellis else xp.floats(format.values)[codes]
    )
    return steps * scale
