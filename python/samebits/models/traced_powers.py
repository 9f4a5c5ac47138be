"""The powers behind rotary frequencies, with the roundings of PyTorch's float32 pow on a CPU.

An export holds them as constants, and about one in a hundred is not the nearest float32. A model
that is built without PyTorch needs the same ones to give its export's bytes. That pow is exact
enough everywhere but in two float32 polynomials, whose coefficients are SLEEF's.
"""

import math

import numpy as np

from samebits import _core
from samebits._base.arrays import Array

_LOG_SERIES = (0.2403203547000885, 0.2851126790046692, 0.4000079929828644)
_TWO_THIRDS = 0.6666666269302368 + 3.6918386125961433e-09
_EXP_SERIES = (
    *(0.0013632464688271284, 0.00836596917361021, 0.04167108237743378),
    *(0.16666552424430847, 0.49999985098838806),
)
_LOG_2 = 0.6931471805599453
# The elements after the last whole run of this many come from an exactly rounded pow.
_RUN = 16


def _single(x: float) -> float:
    return float(np.float32(x))


def _series(coefficients: tuple[float, ...], x: float) -> float:
    total = 0.0
    for coefficient in coefficients:
        total = _single(total * _single(x) + coefficient)
    return total


def _power(base: float, exponent: float) -> float:
    twos = math.frexp(base / 0.75)[1] - 1
    rest = math.ldexp(base, -twos)
    ratio = (rest - 1) / (rest + 1)
    square = ratio * ratio
    odd_terms = square * ratio * (square * _series(_LOG_SERIES, square) + _TWO_THIRDS)
    logarithm = exponent * (twos * _LOG_2 + 2 * ratio + odd_terms)
    whole = round(logarithm / _LOG_2)
    part = logarithm - whole * _LOG_2
    return math.ldexp(1 + part + part * part * _series(_EXP_SERIES, part), whole)


def traced_powers(base: float, size: int) -> Array:
    """base ** (2 * pair / size) for each pair of a head."""
    exponents = [_single(2 * pair / size) for pair in range(size // 2)]
    in_runs = len(exponents) // _RUN * _RUN
    powers = [
        (_power if pair < in_runs else _core.portable_pow)(_single(base), exponent)
        for pair, exponent in enumerate(exponents)
    ]
    return np.array(powers, np.float32)
