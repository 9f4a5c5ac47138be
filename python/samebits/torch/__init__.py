"""Quantization inside PyTorch. docs/training.md and docs/converting.md are the guides."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "samebits.torch needs PyTorch: run pip install 'samebits[torch]'", name=error.name
    ) from None

from samebits.torch import _pytree  # noqa: F401
from samebits.torch._calibrate import calibrate
from samebits.torch._convert import convert
from samebits.torch._export import export
from samebits.torch._functions import conv_general_qt, dot_general_qt, einsum_qt, ragged_dot_qt
from samebits.torch._linear_codes import dequantize_linear, quantize_linear
from samebits.torch._lora import add_lora, merge_lora
from samebits.torch._modules import quantize_module
from samebits.torch._torch_ao import from_torch_ao

__all__ = [
    "add_lora",
    "calibrate",
    "conv_general_qt",
    "convert",
    "dequantize_linear",
    "dot_general_qt",
    "einsum_qt",
    "export",
    "from_torch_ao",
    "merge_lora",
    "quantize_linear",
    "quantize_module",
    "ragged_dot_qt",
]
