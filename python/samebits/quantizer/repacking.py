"""Writes a checkpoint that another tool has quantized as ONNX, with its weights as they are."""

import math
from pathlib import Path

from samebits.models.model import Model
from samebits.models.weights import is_plain, short_name
from samebits.quantizer.reports.report import Layer, Report


def repack(source: Model, path: Path) -> Report:
    output_bytes = source.graph().write(path)
    weights, layers = source.used_weights(), []
    for name, weight in weights.stored.items():
        if len(weight.shape) == 2 and short_name(name) in weights.used:
            is_table = "embed" in name or name.endswith(("wte.weight", "wpe.weight"))
            is_float = is_plain(weight)
            layers.append(
                Layer(
                    name.removesuffix(".weight"),
                    "embedding" if is_table else "linear",
                    weight.shape if is_table else weight.shape[::-1],
                    "float" if is_float else weight.dtype,
                    "float" if is_float or is_table else "dynamic",
                    reason="the checkpoint has it so" if is_float else None,
                    tile_size=weight.tile_size,
                    bits=8 * weight.stored_bytes / math.prod(weight.shape),
                )
            )
    count = sum(math.prod(layer.shape) for layer in layers)
    return Report(
        "", source.checkpoint.stored_bytes, output_bytes, layers, bits=8 * output_bytes / count
    )
