"""What the eager operators share: their operands, and the parameters of a quantized result."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_floats, as_int
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError
from samebits.tensor.parameters import make_quantization
from samebits.tensor.qtensor import QTensor


def as_operand(value: Any, name: str) -> Array | QTensor:
    if isinstance(value, QTensor):
        return value
    array = as_floats(value, name)
    if array.dtype.kind != "f":
        raise InvalidTypeError(f"{name} is {array.dtype}; it must be floats or a QTensor")
    return array


def as_quantized(value: Any, name: str) -> QTensor:
    if not isinstance(value, QTensor):
        raise InvalidTypeError(f"{name} is {type(value).__name__}; it must be a QTensor")
    return value


def per_axis(value: Any, name: str, axes: int, smallest: int) -> list[int]:
    """One size stands for every axis."""
    sizes = [as_int(size, name) for size in (value if np.ndim(value) else [value] * axes)]
    if len(sizes) != axes or any(size < smallest for size in sizes):
        raise InvalidValueError(
            f"{name} is {value!r}; it must be one integer or {axes}, each at least {smallest}"
        )
    return sizes


def output_parameters(
    x: Array | QTensor, scale: Any, zero_point: Any, dtype: str | None
) -> _core.Quantization | None:
    """None for a float result."""
    if scale is None:
        if dtype is not None or np.any(zero_point):
            raise InvalidValueError("output_dtype or output_zero_point is set, but no output_scale")
        return None
    if dtype is None:
        dtype = x.dtype if isinstance(x, QTensor) else "uint8"
    elif dtype not in ("uint8", "int8"):
        raise InvalidValueError(f"output_dtype is {dtype!r}; it must be 'uint8' or 'int8'")
    return make_quantization(dtype, (), scale, zero_point, prefix="output_")


def run_operator(
    op: str,
    operands: Sequence[Array | QTensor | None],
    attributes: Mapping[str, int | str | list[int]],
    output: _core.Quantization | None,
) -> Any:
    """Runs an ONNX operator as a Session would. The result is a QTensor if `output` is given."""
    cores = [operand._core if isinstance(operand, QTensor) else operand for operand in operands]
    try:
        result = _core.run_eagerly(op, cores, attributes, output)
    except (InvalidValueError, ModelError) as error:
        raise InvalidValueError(error.reason) from None  # the caller knows of no model or node
    return result if output is None else QTensor(result)
