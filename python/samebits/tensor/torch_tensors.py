"""Conversion from and to PyTorch's quantized tensors. torch is imported only here."""

from typing import Any

import numpy as np

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.tensor.parameters import make_quantization

_TORCH_NAMES = {
    "uint8": "quint8",
    "int8": "qint8",
    "int32": "qint32",
    "uint4": "quint4x2",
    "uint2": "quint2x4",
}


def from_torch(tensor: Any) -> _core.QTensor:
    if not getattr(tensor, "is_quantized", False):
        raise InvalidTypeError(
            f"the tensor is a {type(tensor).__name__} that is not quantized; use samebits.quantize"
        )
    dtype = {f"torch.{theirs}": ours for ours, theirs in _TORCH_NAMES.items()}[str(tensor.dtype)]
    tensor = tensor.cpu()
    if "per_channel" in str(tensor.qscheme()):
        scales, zero_points = tensor.q_per_channel_scales(), tensor.q_per_channel_zero_points()
        parameters = (scales, zero_points, tensor.q_per_channel_axis())
    else:
        parameters = (tensor.q_scale(), tensor.q_zero_point(), None)
    if dtype in ("uint4", "uint2") and (tensor.storage_offset() or not tensor.is_contiguous()):
        raise InvalidValueError(
            f"PyTorch cannot read the codes of a view of a {tensor.dtype} tensor; "
            "convert the whole one"
        )
    # PyTorch packs narrow codes as samebits does, and its int_repr leaves them packed.
    storage = tensor.int_repr().contiguous().numpy().reshape(-1).view(np.uint8)
    return _core.from_storage(storage, make_quantization(dtype, tuple(tensor.shape), *parameters))


def to_torch(q: _core.QTensor) -> Any:
    if q.dtype not in _TORCH_NAMES:
        raise InvalidTypeError(
            f"PyTorch has no quantized {q.dtype}; it has {', '.join(_TORCH_NAMES)}"
        )
    if q.tile_size is not None:
        raise InvalidValueError(f"tile_size is {q.tile_size}, and PyTorch has no tiled tensors")
    scale, zero_point = q.scale(), q.zero_point()
    is_float = zero_point.dtype.kind == "f"
    if is_float and q.axis is None:
        raise InvalidValueError("the zero point is a float, which PyTorch has only per channel")
    if not is_float and q.axis is not None and q.dtype in ("uint4", "uint2"):
        raise InvalidValueError(
            f"PyTorch needs float zero points for {q.dtype} per channel, and these are integers"
        )
    try:
        import torch

        dtype = getattr(torch, _TORCH_NAMES[q.dtype])
    except (ImportError, AttributeError):
        raise InvalidTypeError(
            "to_torch needs a PyTorch that still has quantized tensors, such as 2.10"
        ) from None
    if q.axis is None:
        tensor = torch._empty_affine_quantized(
            q.shape, scale=float(scale), zero_point=int(zero_point), dtype=dtype
        )
    else:
        tensor = torch._empty_per_channel_affine_quantized(
            q.shape,
            scales=torch.from_numpy(scale if is_float else scale.astype(np.float64)),
            zero_points=torch.from_numpy(zero_point if is_float else zero_point.astype(np.int64)),
            axis=q.axis,
            dtype=dtype,
        )
    storage = torch.empty(0, dtype=torch.uint8).set_(tensor.untyped_storage())
    storage.zero_()[: q.code_bytes] = torch.from_numpy(q.storage())
    return tensor
