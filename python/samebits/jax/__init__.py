"""Quantized training for JAX and Flax NNX. docs/training.md is the guide."""

try:
    import flax as _flax  # noqa: F401
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "samebits.jax needs JAX and Flax: run pip install 'samebits[jax]'", name=error.name
    ) from None

from samebits.jax._functions import conv_general_qt, dot_general_qt, ragged_dot_qt
from samebits.jax._modules import quantize_module

__all__ = ["conv_general_qt", "dot_general_qt", "quantize_module", "ragged_dot_qt"]
