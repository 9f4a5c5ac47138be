"""Quantization inside JAX and Flax. docs/training.md and docs/converting.md are the guides."""

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "samebits.jax needs JAX and Flax: run pip install 'samebits[jax]'", name=error.name
    ) from None

from samebits.jax import _pytree  # noqa: F401
from samebits.jax._convert import calibrate, convert, quantize_module
from samebits.jax._export import export
from samebits.jax._functions import conv_general_qt, dot_general_qt, einsum_qt, ragged_dot_qt
from samebits.jax._linear_codes import dequantize_linear, quantize_linear
from samebits.jax._lora import add_lora, merge_lora

__all__ = [
    "add_lora",
    "calibrate",
    "conv_general_qt",
    "convert",
    "dequantize_linear",
    "dot_general_qt",
    "einsum_qt",
    "export",
    "merge_lora",
    "quantize_linear",
    "quantize_module",
    "ragged_dot_qt",
]
