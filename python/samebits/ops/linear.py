"""The linear layer as an eager call."""

from typing import Any

from samebits import _core
from samebits._base.arrays import as_floats
from samebits.ops.eager import output_parameters
from samebits.tensor.parameters import make_quantization
from samebits.tensor.qtensor import QTensor


class Linear:
    """y = x @ weight.T + bias, with the weight packed once.

    `weight` is [out, in]: a float array, or a QTensor of at most 8 bits with one scale, one for
    each output, or one for each tile of each output. It stays as small as it is given. With a
    QTensor, each row of a float x is quantized to int8, in tiles if the weight has them. Beside
    nf4, nvfp4 and the 8-bit floats, whose values are no small integers, x stays in float.
    """

    def __init__(self, weight: Any, bias: Any = None) -> None:
        offsets = None if bias is None else as_floats(bias, "bias")
        if isinstance(weight, QTensor):
            self._core = _core.Linear.from_quantized(weight._core, offsets)
        else:
            # NumPy has no bfloat16, so such a weight crosses as float32, and the core narrows it.
            is_bfloat16 = str(getattr(weight, "dtype", "")).endswith("bfloat16")
            self._core = _core.Linear.from_float(as_floats(weight, "weight"), offsets, is_bfloat16)

    def __call__(
        self,
        x: Any,
        output_scale: Any = None,
        output_zero_point: Any = 0,
        *,
        output_dtype: str | None = None,
    ) -> Any:
        """Maps floats, or 8-bit codes with one scale, from [..., in] to [..., out].

        With `output_scale` the result is a QTensor, of x's dtype or uint8; otherwise it is float32.
        """
        output = output_parameters(x, output_scale, output_zero_point, output_dtype)
        if isinstance(x, QTensor) and output is not None:
            return QTensor(self._core.codes_to_codes(x._core, output))
        if isinstance(x, QTensor):
            return self._core.codes_to_floats(x._core)
        y = self._core(as_floats(x, "x"))
        if output is None:
            return y
        shaped = make_quantization(output.dtype, y.shape, output.scale(), output.zero_point())
        return QTensor(_core.quantize(y, shaped))

    def __repr__(self) -> str:
        core = self._core
        return f"Linear(in_features={core.in_features}, out_features={core.out_features})"


def linear(
    x: Any,
    weight: Any,
    bias: Any = None,
    output_scale: Any = None,
    output_zero_point: Any = 0,
    *,
    output_dtype: str | None = None,
) -> Any:
    """Linear(weight, bias)(x, ...). To use a weight more than once, keep the Linear."""
    return Linear(weight, bias)(x, output_scale, output_zero_point, output_dtype=output_dtype)
