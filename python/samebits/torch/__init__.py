"""Quantized training for PyTorch. docs/training.md is the guide."""

try:
    import torch as _torch  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "samebits.torch needs PyTorch: run pip install 'samebits[torch]'", name=error.name
    ) from None

from samebits.torch._export import export
from samebits.torch._functions import conv_general_qt, dot_general_qt, ragged_dot_qt
from samebits.torch._modules import quantize_module

__all__ = ["conv_general_qt", "dot_general_qt", "export", "quantize_module", "ragged_dot_qt"]
