"""What a file of another engine provides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import ClassVar

from samebits import _core
from samebits._base.errors import InvalidValueError, ModelError
from samebits.models.model import Model
from samebits.rules.rule import Rule


class Target(ABC):
    """Such a file holds only weights, so no cure but GPTQ goes into it.

    Making one refuses a model that the file cannot hold, before any long work.
    """

    NAME: ClassVar[str]

    def __init__(self, source: Model) -> None:
        if not source.is_checkpoint:
            raise ModelError(
                f"'{source.path}' is an ONNX file; {self.NAME} is written from a checkpoint, whose "
                "tensors have the names that other engines look for"
            )
        self.source = source

    @abstractmethod
    def default_rules(self, layers: Sequence[_core.Layer], weights: str) -> list[Rule]: ...

    @abstractmethod
    def misfit(self, layer: _core.Layer, rule: Rule) -> str:
        """Why the file cannot hold a layer that is quantized so; empty if it can."""

    def check(self, layers: Sequence[_core.Layer], rules: Sequence[Rule]) -> None:
        for layer, rule in zip(layers, rules, strict=True):
            is_changed = rule.rotate or rule.act_static_scale
            reason = "it holds no rotation or static scale" if is_changed else ""
            if rule.weight_qtype and (reason := reason or self.misfit(layer, rule)):
                raise InvalidValueError(
                    f"{self.NAME} cannot have the layer '{layer.name}' in {rule.weight_qtype}: "
                    f"{reason}"
                )

    @abstractmethod
    def write(self, path: Path, quantized: Mapping[str, _core.QTensor]) -> Model:
        """`quantized` has matrices of [out, in] by their tensors' names. Returns what it wrote."""
