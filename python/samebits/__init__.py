"""Quantize neural networks and run them on CPUs, with the same bits everywhere."""

from samebits import onnx_backend
from samebits._classifier import Classifier
from samebits._convolution import conv1d, conv2d, conv_transpose
from samebits._embedder import Embedder
from samebits._errors import Error, ModelError
from samebits._generator import Generator
from samebits._integer_ops import activation, add, avg_pool, concat, max_pool, multiply, resize
from samebits._linear import Linear, linear
from samebits._machine import backends, set_num_threads
from samebits._observer import Observer
from samebits._qtensor import QTensor
from samebits._quantize import (
    as_quantized_tensor,
    dequantize_linear,
    fake_quantize,
    quantize,
    quantize_per_channel,
    quantize_per_tensor,
)
from samebits._quantizer.quantize import quantize_model
from samebits._range_search import choose_qparams_optimized, choose_qparams_rowwise
from samebits._reports.compare import compare
from samebits._rules import QtRule, Rule
from samebits._session import Session
from samebits._storage import load, save
from samebits._tables import embedding_bag, pack_rowwise, unpack_rowwise

__version__ = "0.1.0"

__all__ = [
    "Classifier",
    "Embedder",
    "Error",
    "Generator",
    "Linear",
    "ModelError",
    "Observer",
    "QTensor",
    "QtRule",
    "Rule",
    "Session",
    "activation",
    "add",
    "as_quantized_tensor",
    "avg_pool",
    "backends",
    "choose_qparams_optimized",
    "choose_qparams_rowwise",
    "compare",
    "concat",
    "conv1d",
    "conv2d",
    "conv_transpose",
    "dequantize_linear",
    "embedding_bag",
    "fake_quantize",
    "linear",
    "load",
    "max_pool",
    "multiply",
    "onnx_backend",
    "pack_rowwise",
    "quantize",
    "quantize_model",
    "quantize_per_channel",
    "quantize_per_tensor",
    "resize",
    "save",
    "set_num_threads",
    "unpack_rowwise",
]
