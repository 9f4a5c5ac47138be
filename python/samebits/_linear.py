"""The linear layer as an eager call."""

from typing import Any

from samebits import _core
from samebits._arrays import Array, as_floats
from samebits._qtensor import QTensor


class Linear:
    """y = x @ weight.T + bias, with the weight packed once.

    `weight` is [out, in]: a float array, or a QTensor with one scale or one for each output. With
    a QTensor, each row of x is quantized to int8 with a scale of its own.
    """

    def __init__(self, weight: Any, bias: Any = None) -> None:
        offsets = None if bias is None else as_floats(bias, "bias")
        if isinstance(weight, QTensor):
            self._core = _core.Linear.from_quantized(weight._core, offsets)
        else:
            self._core = _core.Linear.from_float(as_floats(weight, "weight"), offsets)

    def __call__(self, x: Any) -> Array:
        """Maps floats of shape [..., in] to float32 of shape [..., out]."""
        return self._core(as_floats(x, "x"))

    def __repr__(self) -> str:
        return (
            f"Linear(in_features={self._core.in_features}, out_features={self._core.out_features})"
        )


def linear(x: Any, weight: Any, bias: Any = None) -> Array:
    """Linear(weight, bias)(x). To use a weight more than once, keep the Linear."""
    return Linear(weight, bias)(x)
