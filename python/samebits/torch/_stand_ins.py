"""What PyTorch's exporter sees of a quantized product: one opaque node.

So none of its rewrites can change that layer's arithmetic. The core then reads the traced file, and
puts the layers in those nodes' places; see convert/layer_writer.h.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError
from samebits.torch._classes import Layer, Mode, find_layers
from samebits.torch._converted import RowwiseTable
from samebits.torch._engines import as_numpy
from samebits.torch._forms import BagForm
from samebits.torch._layer import window_steps
from samebits.torch._modules import is_converted
from samebits.torch._sites import frozen_sites
from samebits.training.exports import STAND_IN, STAND_IN_DOMAIN, without_cropping
from samebits.training.product import dilated

_STAND_IN = f"{STAND_IN_DOMAIN}::{STAND_IN}"


class Exported:
    """One product, with its stack of stored layers."""

    def __init__(self, layer: Layer, part: str, stack: Sequence[Any]) -> None:
        self.name, self.is_table = layer.product_name(part), layer.op == "embedding"
        self.stack = [_core.StoredLayer(bytes) for bytes in stack]
        bias = layer.bias(part)
        self._bias = None if bias is None else as_numpy(bias.float())
        self.use()  # a layer that a file cannot hold is refused before any tracing

    def use(self, index: int = 0, conv: dict[str, Any] | None = None) -> _core.LayerUse:
        name = f"{self.name}.{index}" if len(self.stack) > 1 else self.name
        return _core.LayerUse(name, self.stack[index], self._bias, conv or {}, self.is_table)


def exported_products(model: nn.Module) -> dict[nn.Module, Exported]:
    """Each quantized product but the tables of pack_rowwise. It may change hooks; restore them."""
    layers = [layer for layer in find_layers(model) if isinstance(layer.module, Mode)]
    if not any(
        x.rule.weight_qtype or x.rule.act_qtype for y in layers for x in y.products().values()
    ):
        raise InvalidValueError(
            "the model has no quantized layer; call quantize_module or convert first"
        )
    sites = frozen_sites([layer for layer in layers if not is_converted(layer)], "export")
    return {
        product: Exported(
            layer,
            part,
            list(np.atleast_2d(as_numpy(product.stored())))
            if is_converted(layer)
            else sites[layer, part].layers,
        )
        for layer in layers
        for part, product in layer.products().items()
        if not isinstance(product, RowwiseTable)
    }


def rowwise_parts(table: Any) -> tuple[Tensor, Tensor, Tensor]:
    """The codes, one a byte, and the rows' scales and offsets as columns."""
    bits, dtype = table._bits, torch.float32 if table._bits == 8 else torch.float16
    codes, ends = table.packed.tensor_split([-2 * dtype.itemsize], 1)
    codes = (codes[..., None] >> torch.arange(0, 8, bits, dtype=torch.uint8)) & (2**bits - 1)
    scale, offset = ends.clone().view(dtype).float().split(1, 1)
    return codes.flatten(1), scale.contiguous(), offset.contiguous()


def _rowwise_rows(table: Any, ids: Tensor) -> Tensor:
    return table._codes[ids].float() * table._scale[ids] + table._offset[ids]


def _with_gaps(x: Tensor, axis: int, spread: int) -> Tensor:
    wide = nn.functional.pad(x.movedim(axis, -1).unsqueeze(-1), (0, spread - 1)).flatten(-2)
    return nn.functional.pad(wide, (0, 1 - spread)).movedim(-1, axis)


class StandIns:
    """Gives each of a model's products a stand-in. Restore the model afterwards."""

    def __init__(self, model: nn.Module) -> None:
        self.uses: list[_core.LayerUse] = []
        for layer in find_layers(model):
            dtype = (
                isinstance(layer.module, Mode)
                and getattr(layer.module, layer.weight_names[0]).dtype
            )
            if dtype and dtype != torch.float32:
                raise InvalidTypeError(f"'{layer.name}' is {dtype}; export model.float()")
        for product, exported in exported_products(model).items():
            vars(product).update(
                _operand=lambda: None,
                _multiply=partial(self._multiply, exported),
                _look_up=partial(self._call, exported, 0),
            )
        for table in [module for module in model.modules() if isinstance(module, RowwiseTable)]:
            for name, part in zip(
                ("_codes", "_scale", "_offset"), rowwise_parts(table), strict=True
            ):
                table.register_buffer(name, part)
            bags: Any = BagForm._bags
            vars(table).update(_look_up=partial(_rowwise_rows, table), _bags=partial(bags, table))

    def _node(self, use: _core.LayerUse, x: Tensor, shape: Sequence[Any]) -> Tensor:
        self.uses.append(use)
        number = {"number": len(self.uses) - 1}
        return torch.onnx.ops.symbolic(
            _STAND_IN, [x], number, dtype=torch.float32, shape=shape, version=1
        )

    def _call(self, exported: Exported, index: int, x: Tensor) -> Tensor:
        outputs, inputs = exported.stack[index].shape
        shape = [*x.shape, inputs] if exported.is_table else [*x.shape[:-1], outputs]
        return self._node(exported.use(index), x, shape)

    def _multiply(
        self, exported: Exported, x: Tensor, _: Any, __: Any, window: list[int], sizes: Any = None
    ) -> Tensor:
        if window:
            return self._convolve(exported, x, window)
        output = self._call(exported, 0, x)
        if sizes is not None:  # every expert takes every row, and the row keeps its own expert's
            rows, ends = torch.arange(x.shape[0]).unsqueeze(1), sizes.cumsum(0)
            for index in range(1, len(exported.stack)):
                output = torch.where(
                    rows >= ends[index - 1], self._call(exported, index, x), output
                )
        return output

    def _convolve(self, exported: Exported, input: Tensor, window: list[int]) -> Tensor:
        outputs, *kernel, _ = exported.stack[0].shape
        groups, (strides, dilations, before, after, spreads) = window_steps(window)
        x = input if input.ndim == len(kernel) + 2 else input.unsqueeze(0)
        shape, kept, pads = [x.shape[0], outputs], [slice(None)] * 2, []
        for axis, spread in enumerate(spreads):
            x = x if spread == 1 else _with_gaps(x, 2 + axis, spread)
            room = x.shape[2 + axis] - dilated(kernel[axis], dilations[axis])
            own, skipped = without_cropping(before[axis], after[axis], strides[axis])
            pads.append(own)
            shape.append((room + sum(own)) // strides[axis] + 1)
            count = (room + before[axis] + after[axis]) // strides[axis] + 1
            kept.append(slice(skipped, skipped + count))
        ends = [pair[end] for end in (0, 1) for pair in pads]
        conv = {"strides": strides, "dilations": dilations, "group": groups, "pads": ends}
        output = self._node(exported.use(0, conv), x, shape)
        output = output[tuple(kept)] if min(*before, *after) < 0 else output
        return output if x.ndim == input.ndim else output.squeeze(0)
