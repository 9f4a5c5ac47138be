"""What the eager operators share: their operands, and the parameters of a quantized result."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array, as_array, as_floats, as_int
from samebits._base.errors import InvalidTypeError, InvalidValueError, ModelError, check_value
from samebits.tensor.parameters import make_quantization
from samebits.tensor.qtensor import QTensor

Operand = Array | QTensor
Attributes = dict[str, Any]
Output = _core.Quantization | None  # None for a float result


def as_operand(value: Any, name: str) -> Operand:
    if isinstance(value, QTensor):
        return value
    array = as_floats(value, name)
    if array.dtype.kind != "f":
        raise InvalidTypeError(f"{name} is {array.dtype}; it must be floats or a QTensor")
    return array


def per_axis(value: Any, name: str, axes: int, smallest: int) -> list[int]:
    """One size stands for every axis."""
    sizes = [as_int(size, name) for size in (value if np.iterable(value) else [value] * axes)]
    fits = len(sizes) == axes and all(size >= smallest for size in sizes)
    check_value(name, value, fits, f"one integer or {axes}, each at least {smallest}")
    return sizes


def output_parameters(x: Operand, scale: Any, zero_point: Any, dtype: str | None) -> Output:
    if scale is None:
        has_zero_point = zero_point is not None and as_array(zero_point, "output_zero_point").any()
        if dtype is not None or has_zero_point:
            raise InvalidValueError("output_dtype or output_zero_point is set, but no output_scale")
        return None
    if dtype is None:
        dtype = x.dtype if isinstance(x, QTensor) else "uint8"
    else:
        is_known = isinstance(dtype, str | np.dtype) and dtype in ("uint8", "int8")
        check_value("output_dtype", dtype, is_known, "'uint8' or 'int8'")
    return make_quantization(dtype, (), scale, zero_point, prefix="output_")


def run_operator(
    op: str, operands: Sequence[Operand | None], attributes: Attributes, output: Output
) -> Any:
    """Runs an ONNX operator as a Session would. The result is a QTensor if `output` is given."""
    cores = [operand._core if isinstance(operand, QTensor) else operand for operand in operands]
    try:
        result = _core.run_eagerly(op, cores, attributes, output)
    except (InvalidValueError, ModelError) as error:
        raise InvalidValueError(error.reason) from None  # the caller knows of no model or node
    return result if output is None else QTensor(result)
