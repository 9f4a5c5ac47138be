"""Writes a checkpoint in the compressed-tensors format, which transformers and vLLM load."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from samebits import _core
from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError, ModelError, check_choice
from samebits._base.files import writing
from samebits.models.model import Model
from samebits.models.packed_weights import pack
from samebits.models.weights import short_name
from samebits.quantizer.layer_rules import default_rules
from samebits.quantizer.targets.target import Target
from samebits.rules.rule import Rule

_FORMATS = [f"{sign}int{bits}" for sign in ("", "u") for bits in range(2, 9)]
_FORMAT = "pack-quantized"
_LABEL_HEADS = ("score.weight", "classifier.weight", "classifier.out_proj.weight")


def _scheme_of(weight: _core.QTensor) -> dict[str, Any]:
    has_groups = (weight.tile_size or 0) < weight.shape[1]
    return {
        "num_bits": _core.quantized_format(weight.dtype).bits,
        "type": "int",
        "symmetric": weight.dtype.startswith("int"),
        "strategy": "group" if has_groups else "channel",
        "group_size": weight.tile_size if has_groups else None,
    }


def _parts_of(weight: _core.QTensor) -> dict[str, Array]:
    format = _core.quantized_format(weight.dtype)
    scales = weight.scale()
    parts = {
        "weight_packed": pack(
            (weight.int_repr() - np.int16(format.lowest)).astype(np.uint8), format.bits
        ),
        "weight_scale": scales.astype(np.float16) if format.group_size else scales,
        "weight_shape": np.array(weight.shape),
    }
    if format.lowest == 0:
        zero_points = pack(weight.zero_point().T.astype(np.uint8), format.bits)
        parts["weight_zero_point"] = np.ascontiguousarray(zero_points.T)
    return parts


def _pattern(tensor: str) -> str:
    """A class of transformers may put another prefix before a module's name."""
    module = re.escape(short_name(tensor).removesuffix(".weight"))
    return rf"re:(.*\.)?{module}$"


class CompressedTensors(Target):
    NAME = "compressed-tensors"

    def __init__(self, source: Model) -> None:
        super().__init__(source)
        if source.config()["model_type"] == "gpt2":
            raise ModelError("compressed-tensors is for Linear modules, and GPT-2's are Conv1D")

    def default_rules(self, layers: Sequence[_core.Layer], weights: str) -> list[Rule]:
        """As is usual in this format, tables and a language model's head stay in float."""
        check_choice("for compressed-tensors, weights", weights, _FORMATS)
        if weights.startswith("uint") and any(".experts." in layer.name for layer in layers):
            raise InvalidValueError(
                f"weights is {weights}, and transformers reads no zero points for experts; "
                f"use {weights[1:]}"
            )
        each = zip(layers, default_rules(layers, weights, "float"), strict=True)
        return [
            Rule() if self.misfit(layer, rule) or layer.name == "lm_head" else rule
            for layer, rule in each
        ]

    def misfit(self, layer: _core.Layer, rule: Rule) -> str:
        if layer.op != "linear" or layer.table is not None:
            return "a table, and a head that is tied to one, stay in float"
        if rule.weight_qtype not in _FORMATS:
            return f"its formats are {', '.join(_FORMATS)}"
        if rule.weight_qtype.startswith("uint") and ".experts." in layer.name:
            return "transformers reads no zero points for experts"
        if rule.weight_qtype.startswith("int") and rule.weight_calibration_method.startswith(
            "minmax"
        ):
            return "a zero point needs an unsigned format"
        return "its rows are not whole tiles" if layer.shape[0] % (rule.tile_size or 1) else ""

    def write(self, path: Path, quantized: Mapping[str, _core.QTensor]) -> Model:
        weights = self.source.checkpoint.weights()
        floats = dict(weights.stored)
        arrays: dict[str, Array] = {}
        targets: dict[str, list[str]] = {}
        for name, weight in quantized.items():
            del floats[stored := weights.stored_name(name)]
            module = stored.removesuffix("weight")
            arrays |= {module + part: array for part, array in _parts_of(weight).items()}
            targets.setdefault(json.dumps(_scheme_of(weight)), []).append(_pattern(name))
        groups = {
            f"group_{index}": {
                "targets": own if len(targets) > 1 else ["Linear"],
                "weights": json.loads(scheme),
                "format": _FORMAT,
            }
            for index, (scheme, own) in enumerate(targets.items())
        }
        matrices = {"lm_head.weight", *(name for name in floats if len(floats[name].shape) == 2)}
        settings = {
            "quant_method": self.NAME,
            "format": _FORMAT,
            "quantization_status": "compressed",
            "config_groups": groups,
            "ignore": sorted(map(_pattern, matrices - {*quantized})),
        }
        config = {
            key: x for key, x in self.source.config().items() if key != "transformers_weights"
        }
        # An adapter may bring a head that its base's configuration knows nothing of.
        for head in filter(weights.__contains__, _LABEL_HEADS):
            if (count := weights[head].shape[0]) != len(config.get("id2label", "01")):
                config["id2label"] = {at: f"LABEL_{at}" for at in range(count)}
                config.pop("label2id", None)
        with writing(path):
            text = json.dumps(config | {"quantization_config": settings}, indent=2)
            (path.parent / "config.json").write_text(text, "utf-8")
        _core.save_safetensors(path, floats, arrays)
        return Model(path.parent, path.parent, is_checkpoint=True)
