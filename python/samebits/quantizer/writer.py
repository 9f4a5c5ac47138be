"""Has the core write a quantized model, and describes what it wrote."""

import math
from collections.abc import Sequence
from pathlib import Path

from samebits import _core
from samebits.models.layers import module_of
from samebits.models.model import Model
from samebits.quantizer.journal import Journal
from samebits.quantizer.reports.data import Batch, Samples
from samebits.quantizer.reports.progress import OnStage, steps_of
from samebits.quantizer.reports.report import Layer, Report
from samebits.quantizer.targets.target import Target
from samebits.rules.rule import Rule, resolve


def _described(layer: _core.Layer, rule: Rule, cures: list[str], size: int, other: str) -> Layer:
    activations = "static" if rule.act_static_scale else "dynamic" if rule.act_qtype else "float"
    return Layer(
        layer.name,
        layer.op,
        layer.shape,
        rule.weight_qtype or "float",
        activations,
        affine=activations == "dynamic" and rule.act_calibration_method == "minmax",
        reason=None if rule.weight_qtype else layer.refusal or f"a rule or {other} leaves it so",
        tile_size=rule.tile_size,
        cures=cures,
        bits=8 * size / math.prod(layer.shape),
    )


class Writer:
    """Writes the model to one path, as often as it is called with a rule for each layer."""

    def __init__(
        self,
        path: Path,
        samples: Samples,
        cures: _core.Cures,
        target: Target | None = None,
        attention: str = "float32",
    ) -> None:
        """Without a `target`, the file is ONNX."""
        self._path, self._target = path, target
        source = samples.ports.model
        self.core = _core.ModelQuantizer(source.graph(), str(source.path), attention == "int16")
        self._model, self._samples = Model(path, source.folder), samples
        self._written: list[Rule] = []
        self.layers = self.core.layers()
        # The cures, and the batches that they learn from.
        self.cures = cures
        self.fitting: Sequence[Batch] = samples.first

    def __call__(
        self, rules: list[Rule], progress: OnStage | None = None, journal: Journal | None = None
    ) -> Model:
        if rules == self._written:
            return self._model
        self.core.choose([resolve(rule) for rule in rules])
        if self.core.needs_ranges() and self._samples.source == "data":
            for batch in self._samples.stream():
                self.core.observe(batch)
        arguments = (
            self.fitting,
            self.cures,
            steps_of("quantizing", progress),
            journal.for_layers(rules, self.fitting) if journal else _core.Journal(),
        )
        if self._target:
            results = self._write_target(self._target, self.core.quantize_weights(*arguments))
        else:
            written = self.core.write(self._path, *arguments)
            results = written.output_bytes, written.cures, written.weight_bytes
        size, cures, weight_bytes = results
        each = zip(self.layers, rules, cures, weight_bytes, strict=True)
        self.report = Report(
            "",
            self._samples.ports.stored_bytes,
            size,
            [
                _described(*parts, "the kind of file" if self._target else "the search")
                for parts in each
            ],
            bits=8 * size / self.core.weight_count(),
        )
        self._written = rules
        return self._model

    def _write_target(
        self, target: Target, results: Sequence[tuple[_core.QTensor, list[str]] | None]
    ) -> tuple[int, list[list[str]], list[int]]:
        """Returns the file's size, and each layer's cures and size."""
        each = list(zip(self.layers, results, strict=True))
        quantized = {f"{module_of(layer.name)}.weight": own[0] for layer, own in each if own}
        self._model = target.write(self._path, quantized)
        cures = [own[1] if own and layer.op != "embedding" else [] for layer, own in each]
        sizes = [
            own[0].stored_bytes if own else layer.float_bytes * math.prod(layer.shape)
            for layer, own in each
        ]
        return self._path.stat().st_size, cures, sizes
