"""Reads the state dictionaries of models that torch.ao has quantized."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_type
from samebits.rules.rule import QtRule, resolve
from samebits.tensor.qtensor import QTensor
from samebits.tensor.quantize import as_quantized_tensor
from samebits.torch._classes import Layer
from samebits.torch._forms import TransposedLinearForm
from samebits.training.conversion import naming, origin_of

_RECURRENT = re.compile(r"(.*)_all_weight_values\.(\d+)\.param")
# A static model's ranges of activations, in eager mode and in FX mode.
_RANGE = re.compile(r"(.*\.)?(scale|zero_point)|.*_(scale|zero_point)_\d+")


def _plain(value: Any) -> Any:
    return QTensor.from_torch(value) if getattr(value, "is_quantized", False) else value


def _with_bias(prefix: str, suffix: str, pair: Any) -> Iterator[tuple[str, Any]]:
    weight, bias = pair
    yield f"{prefix}weight{suffix}", weight
    if bias is not None:
        yield f"{prefix}bias{suffix}", bias


def _unpacked(packed: Any) -> Any:
    """A weight and its bias, from one of PyTorch's packed objects."""
    return packed.__getstate__()[0][:2]


def _entries(key: str, value: Any) -> Iterator[tuple[str, Any]]:
    prefix, _, last = key.rpartition(".")
    owner = prefix.removesuffix("_packed_params")
    if last == "_packed_params":
        yield from _with_bias(owner, "", value)
    elif last == "_packed_weight":
        yield f"{owner}weight", value
    elif last in ("_packed_weight_ih", "_packed_weight_hh"):
        yield from _with_bias(key.removesuffix(last), last[-3:], _unpacked(value))
    elif cell := _RECURRENT.fullmatch(key):
        # The state does not say which layer and direction a cell is for. The model does.
        of_input, of_hidden = map(_unpacked, value.__getstate__()[0][4])
        yield from _with_bias(cell[1], f"_ih_cell{cell[2]}", of_input)
        yield from _with_bias(cell[1], f"_hh_cell{cell[2]}", of_hidden)
    elif value is not None and not isinstance(value, torch.dtype):
        yield key, value


def from_torch_ao(state_dict: Mapping[str, Any]) -> dict[str, Any]:
    """A state dictionary of torch.ao as QTensors and plain tensors, under a float model's names.

    `samebits.save` stores the result, and `convert` takes it, even once PyTorch has dropped its
    quantized tensors. Entries that are not torch.ao's stay as they are.
    """
    check_type("state_dict", state_dict, Mapping, "a dictionary")
    entries: dict[str, Any] = {}
    for key, value in state_dict.items():
        check_type("a key of state_dict", key, str, "a string")
        try:
            entries |= {name: _plain(own) for name, own in _entries(key, value)}
        except (AttributeError, IndexError, TypeError, ValueError) as error:
            raise InvalidTypeError(f"cannot read the entry {key!r} of torch.ao: {error}") from None
    return entries


def fit_to_model(state: dict[str, Any], model: torch.nn.Module) -> dict[str, Any]:
    """Names recurrent cells as the model does, and drops what torch.ao has added to it."""
    wanted, fitted = model.state_dict().keys(), {}
    is_foreign = any(isinstance(value, QTensor) for value in state.values())
    modules = dict(model.named_modules(remove_duplicate=False))
    for key, value in state.items():
        if cell := re.fullmatch(r"(.*?)\.?((?:weight|bias)_[ih]h)_cell(\d+)", key):
            directions = 1 + getattr(modules.get(cell[1]), "bidirectional", False)
            layer, is_reverse = divmod(int(cell[3]), directions)
            key = f"{cell[1]}.{cell[2]}_l{layer}{'_reverse' * is_reverse}".removeprefix(".")
        if key in wanted or not (is_foreign and _RANGE.fullmatch(key)):
            fitted[key] = torch.from_numpy(value) if isinstance(value, np.ndarray) else value
    return fitted


def _as_rows(table: QTensor) -> tuple[Tensor, int]:
    """PyTorch's own packing, in which a row's offset is -zero_point * scale."""
    bits = _core.quantized_format(table.dtype).bits
    if (
        table.axis != 0
        or table.ndim != 2
        or not table.dtype.startswith("uint")
        or bits not in (2, 4, 8)
    ):
        raise InvalidValueError(f"its table is {table.dtype}; it must be unsigned, with axis 0")
    dtype = np.float32 if bits == 8 else np.float16
    ends = np.stack([table.scale, -table.zero_point * table.scale], 1).astype(dtype)
    codes = table.int_repr().reshape(len(table), -1, 8 // bits) << np.arange(
        0, 8, bits, dtype=np.uint8
    )
    return torch.from_numpy(np.hstack([codes.sum(2, np.uint8), ends.view(np.uint8)])), bits


def import_weights(layer: Layer, prefix: str, state: dict[str, Any]) -> None:
    """Replaces a layer's QTensors in `state` with stored layers that have the same codes."""
    with naming(layer.name, "import"):
        for name in layer.weight_names:
            weight = state.pop(prefix + name, None)
            if not isinstance(weight, QTensor) or (
                layer.op in ("attention", "ragged_dot") and layer.is_compound
            ):
                raise InvalidValueError(
                    f"its {name} must be a QTensor of a linear, recurrent, convolutional or "
                    "embedding layer"
                )
            own = f"{prefix}parts.{name}." if layer.is_compound else prefix
            if layer.op == "embedding" and weight.zero_point.dtype.kind == "f":
                rows, bits = _as_rows(weight)
                state[own + "packed"], state[own + "bits"] = rows, torch.tensor(bits)
                continue
            weight = _with_outputs_first(layer, weight)
            inputs: dict[str, Any] = (
                {}
                if layer.op == "embedding"
                else {"act_qtype": "int8", "act_calibration_method": "minmax"}
            )
            rule = QtRule(weight_qtype=weight.dtype, **inputs)
            stored = _core.adopt_layer(origin_of(rule), resolve(rule), weight._core)
            state[own + "packed"] = torch.from_numpy(stored)


def _with_outputs_first(layer: Layer, weight: QTensor) -> QTensor:
    """And with a convolution's channels last. The form moves the codes as it would move floats."""
    if layer.is_compound or (layer.op != "conv" and layer.form is not TransposedLinearForm):
        return weight
    shape = [-1 if axis == weight.axis else 1 for axis in range(weight.ndim)]

    def moved(x: Any) -> Any:
        matrix = layer.matrix_of(torch.from_numpy(np.array(np.broadcast_to(x, weight.shape))))
        return (matrix.movedim(1, -1) if layer.op == "conv" else matrix).numpy()

    codes = moved(weight.int_repr())
    scale, zero_point = (
        moved(x.reshape(shape)).reshape(len(codes), -1) for x in (weight.scale, weight.zero_point)
    )
    if weight.tile_size or (scale != scale[:, :1]).any() or (zero_point != zero_point[:, :1]).any():
        raise InvalidValueError("its weight must have one scale, or one for each output")
    return as_quantized_tensor(codes, scale[:, 0], zero_point[:, 0], 0, weight.dtype)
