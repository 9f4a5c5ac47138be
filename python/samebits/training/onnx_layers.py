"""A trained layer as ONNX nodes that Session runs with the training forward pass's arithmetic."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from onnx import helper, numpy_helper

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError
from samebits.rules.rule import LHS, RHS, QtRule, resolve
from samebits.training.product import Saved

DOMAIN = "samebits"
_CODE_OFFSET = 128


@dataclass(frozen=True)
class TrainedLayer:
    name: str
    rule: QtRule
    weight: Array  # with the outputs first
    bias: Array | None
    act_range: Array | None
    conv_attributes: dict[str, Any] | None  # None for a linear layer

    @property
    def tile_size(self) -> int:
        """0 if there is only one tile."""
        size = self.rule.tile_size or 0
        has_tiles = self.conv_attributes is None and size < self.weight.shape[1]
        return size if has_tiles else 0


def _dynamic_obstacle(layer: TrainedLayer, acts: Any, weights: Any) -> str | None:
    instead = "can be exported only with act_static_scale"
    if acts.format.bits != 8:
        return f"act_qtype {acts.format.name!r} {instead}"
    if acts.method.name not in ("absmax", "minmax") or acts.method.factor != 1:
        return f"act_calibration_method {acts.method.text!r} {instead}"
    if not acts.channelwise:
        return f"disable_channelwise_axes {instead}"
    if not weights.is_symmetric and layer.conv_attributes is None:
        return f"weight_calibration_method {weights.method.text!r} has zero points, and {instead}"
    return None


def _obstacle(layer: TrainedLayer) -> str | None:
    rule = layer.rule
    acts, weights = _core.forward_rule(resolve(rule), LHS), _core.forward_rule(resolve(rule), RHS)
    for name, recipe in (("weight_qtype", weights), ("act_qtype", acts)):
        if recipe.format and not recipe.format.is_integer:
            return f"{name} {recipe.format.name!r} cannot be exported; integer types can"
    if weights.format is None:
        return "weight_qtype is None, and a quantized layer in a file has integer weights"
    if layer.tile_size and acts.format:
        return f"tile_size {rule.tile_size} can be exported only if act_qtype is None"
    if rule.act_static_scale and layer.act_range is None:
        return "it has no static range yet; run the model in training mode first"
    if not np.isfinite(layer.weight).all():
        return "its weight holds NaN or infinity"
    return _dynamic_obstacle(layer, acts, weights) if acts.format and not acts.is_constant else None


def check_exportable(layer: TrainedLayer) -> None:
    if reason := _obstacle(layer):
        raise InvalidValueError(f"cannot export the layer '{layer.name}': {reason}")


def _quantize(layer: TrainedLayer) -> tuple[Saved, Saved]:
    """By the forward pass itself, on a row of zeros."""
    weight = layer.weight.reshape(1, len(layer.weight), -1)
    row = np.zeros((1, weight.shape[2]), np.float32)
    rule = resolve(replace(layer.rule, tile_size=layer.tile_size or None))
    _, inputs, codes = _core.dot_forward(row, weight, [1], rule, layer.act_range)
    return Saved(*(inputs or ())), Saved(*(codes or ()))


class LayerWriter:
    """Collects nodes and constants. Equal weights are stored once."""

    def __init__(self) -> None:
        self.nodes: list[Any] = []
        self.constants: list[Any] = []
        self._stored: dict[tuple[Any, ...], str] = {}
        self._calls: dict[str, int] = {}
        self._prefix = ""

    def _constant(self, role: str, value: Any, shared: bool = True) -> str:
        array = np.asarray(value)
        key = (array.dtype, array.shape, array.tobytes(), shared or self._prefix)
        if key not in self._stored:
            self._stored[key] = f"{self._prefix}.{role}"
            self.constants.append(numpy_helper.from_array(array, self._stored[key]))
        return self._stored[key]

    def _add(self, op: str, role: str, inputs: list[str], count: int = 1, **attributes: Any) -> Any:
        """The node of the product, whose role is empty, has the layer's own name."""
        name = f"{self._prefix}.{role}" if role else self._prefix
        outputs = [f"{name}:{index}" for index in range(count)]
        self.nodes.append(helper.make_node(op, inputs, outputs, name, **attributes))
        return outputs if count > 1 else outputs[0]

    def _static_input(self, x: str, recipe: Any, saved: Saved) -> str:
        """QuantizeLinear would divide, so it is given x * (1 / scale) and a scale of 1."""
        scale, zero = saved.scale[0, 0], int(saved.zero_point[0, 0])
        x = self._add("Mul", "scaled", [x, self._constant("act_inverse", np.float32(1) / scale)])
        if recipe.format.bits < 8:
            half = 2 ** (recipe.format.bits - 1)
            low = self._constant("act_lowest", np.float32(-half - zero))
            high = self._constant("act_highest", np.float32(half - 1 - zero))
            x = self._add("Clip", "clipped", [x, low, high])
        zero_point = self._constant("act_zero_point", np.uint8(zero + _CODE_OFFSET))
        x = self._add(
            "QuantizeLinear", "codes", [x, self._constant("one", np.float32(1)), zero_point]
        )
        parameters = [self._constant("act_scale", scale), zero_point]
        return self._add("DequantizeLinear", "input", [x, *parameters])  # type: ignore[no-any-return]

    def _product(self, layer: TrainedLayer, x: str) -> Any:
        acts = _core.forward_rule(resolve(layer.rule), LHS)
        inputs, weights = _quantize(layer)
        codes = weights.values.reshape(layer.weight.shape)
        is_conv = layer.conv_attributes is not None
        scale, zero_point = (
            part.T if layer.tile_size else part[:, 0]
            for part in (np.where(weights.scale == 0, 1, weights.scale), weights.zero_point)
        )
        stored = [
            self._constant("weight.int8", codes if is_conv else codes.T),
            self._constant("weight.scale", scale),
        ]
        if acts.format and acts.is_constant:
            x = self._static_input(x, acts, inputs)
        elif acts.format and not is_conv:
            op = "DynamicLinear" if acts.is_symmetric else "DynamicAffineLinear"
            return self._add(op, "", [x, *stored], domain=DOMAIN)
        elif acts.format:
            op = "QuantizeSamples" if acts.is_symmetric else "QuantizeAffineSamples"
            parts = self._add(op, "codes", [x], 3, domain=DOMAIN)
            x = self._add("DequantizeLinear", "input", parts, axis=0)
        # ONNX Runtime's exact mode fails on weights that share their zero points.
        stored.append(self._constant("weight.zero_point", zero_point, shared=False))
        along = {"axis": 0 if is_conv else 1}
        if layer.tile_size:
            along = {"axis": 0, "block_size": layer.tile_size}
        weight = self._add("DequantizeLinear", "weights", stored, 1, **along)
        if layer.conv_attributes is None:
            return self._add("MatMul", "", [x, weight])
        bias = [] if layer.bias is None else [self._constant("bias", layer.bias)]
        return self._add("Conv", "", [x, weight, *bias], **layer.conv_attributes)

    def write(self, layer: TrainedLayer, x: str, y: str) -> None:
        name = layer.name or "layer"
        calls = self._calls[name] = self._calls.get(name, 0) + 1
        self._prefix = name if calls == 1 else f"{name}#{calls}"
        product = self._product(layer, x)
        if layer.bias is not None and layer.conv_attributes is None:
            self._add("Add", "biased", [product, self._constant("bias", layer.bias)])
        self.nodes[-1].output[0] = y
