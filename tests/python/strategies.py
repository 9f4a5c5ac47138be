"""Inputs for the property tests."""

import numpy as np
from hypothesis import strategies as st

RANGES = {
    "int2": (-2, 1),
    "uint2": (0, 3),
    "int4": (-8, 7),
    "uint4": (0, 15),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-(2**15), 2**15 - 1),
    "uint16": (0, 2**16 - 1),
    "int32": (-(2**31), 2**31 - 1),
}
METHODS = [
    "absmax",
    "absmax,0.8",
    "minmax",
    "minmax,1.1",
    "rms,3",
    "fixed,2",
    "fixed,-1,4",
    "percentile,95",
    "mse",
]

generators = st.integers(0, 2**32).map(np.random.default_rng)
shapes = st.lists(st.integers(1, 19), min_size=1, max_size=3).map(tuple)


@st.composite
def arrays(draw, shape=shapes, sizes=(1e-6, 1e-3, 0.1, 1, 300)):
    """Normal, heavy-tailed, one-sided, or on a grid that is full of rounding ties."""
    rng, shape = draw(generators), draw(shape)
    kinds = [
        rng.standard_normal(shape),
        rng.standard_t(2, shape).clip(-99, 99),
        1 + rng.random(shape),
        rng.integers(-9, 9, shape) / 2,
    ]
    return (draw(st.sampled_from(kinds)) * draw(st.sampled_from(sizes))).astype(np.float32)


@st.composite
def layouts(draw, rank):
    """Keywords for `quantize`."""
    tile_size = draw(st.none() | st.integers(1, 9))
    axes = list(range(rank if tile_size is None else rank - 1))
    return {"axis": draw(st.sampled_from([None, *axes])), "tile_size": tile_size}


def spread(q, parameters):
    """A QTensor's parameters, one for each element."""
    positions = np.indices(q.shape)
    channel = 0 if q.axis is None else positions[q.axis]
    if q.tile_size is not None:
        return parameters[channel, positions[-1] // q.tile_size]
    return np.broadcast_to(parameters, q.shape) if q.axis is None else parameters[channel]
