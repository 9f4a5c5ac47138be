"""Gathers the names that the package exports."""

from samebits import onnx_backend
from samebits._base.errors import Error, ModelError
from samebits._base.machine import backends, set_num_threads
from samebits.ops.convolution import conv1d, conv2d, conv_transpose
from samebits.ops.integer_ops import activation, add, avg_pool, concat, max_pool, multiply, resize
from samebits.ops.linear import Linear, linear
from samebits.quantizer.quantize import quantize_model
from samebits.quantizer.reports.compare import compare
from samebits.rules.rule import QtRule, Rule
from samebits.runtime.session import Session
from samebits.tasks.classifier import Classifier
from samebits.tasks.embedder import Embedder
from samebits.tasks.generator import Generator
from samebits.tensor.observer import Observer
from samebits.tensor.qtensor import QTensor
from samebits.tensor.quantize import (
    as_quantized_tensor,
    dequantize_linear,
    fake_quantize,
    quantize,
    quantize_per_channel,
    quantize_per_tensor,
)
from samebits.tensor.range_search import choose_qparams_optimized, choose_qparams_rowwise
from samebits.tensor.storage import load, save
from samebits.tensor.tables import embedding_bag, pack_rowwise, unpack_rowwise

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
