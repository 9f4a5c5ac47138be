"""Quantizes a model's file, and keeps its tokenizer and configuration with it."""

import dataclasses
import logging
import os
import shutil
from collections.abc import Iterable
from pathlib import Path

from samebits import _core
from samebits._base.arrays import PathArgument, as_float, as_path
from samebits._base.errors import InvalidValueError
from samebits._base.files import check_not_an_input, check_replaceable, publish, staging_folder
from samebits.hub.layout import companions_in
from samebits.models.model import Model, open_model
from samebits.quantizer.choices import Choice, Site, cure_switches, from_rules, to_rules
from samebits.quantizer.reports.compare import with_layers, with_outputs
from samebits.quantizer.reports.data import Data, Ports, Samples
from samebits.quantizer.reports.report import Layer, Report
from samebits.quantizer.search import Search
from samebits.rules.rule import Rule, as_rules
from samebits.rules.rules_file import read_rules, rules_text

_log = logging.getLogger("samebits")
_NEEDS_DATA = "a folder of images, a file of texts, an .npz file, or an iterable of inputs"


def _check_options(
    weights: str, activations: str, min_cosine: float | None, data: Data | None
) -> None:
    for name, value, allowed in (
        ("weights", weights, ("int8", "int4")),
        ("activations", activations, ("dynamic", "static", "float")),
    ):
        if value not in allowed:
            raise InvalidValueError(f"{name} is {value!r}; it must be one of {', '.join(allowed)}")
    if weights == "int4" and activations == "static":
        raise InvalidValueError("int4 weights take dynamic or float activations, not static ones")
    if min_cosine is not None and not 0 < as_float(min_cosine, "min_cosine") <= 1:
        raise InvalidValueError(f"min_cosine is {min_cosine}; it must be above 0 and at most 1")
    if data is None and (activations == "static" or min_cosine is not None):
        option = "min_cosine needs" if min_cosine is not None else "static activations need"
        raise InvalidValueError(f"{option} data to calibrate on (--data): {_NEEDS_DATA}")


def _companions_for(files: Model, folder: Path) -> set[Path]:
    if folder.exists() and not folder.is_dir():
        raise InvalidValueError(
            f"the output '{folder}' is a file; name a folder, or a file that ends in .onnx"
        )
    companions = companions_in(files.folder)
    if foreign := sorted(companions_in(folder) - companions):
        raise InvalidValueError(
            f"'{folder}' holds another model's {', '.join(map(str, foreign))}, which would be "
            "applied to this one; choose another folder, or remove that"
        )
    return companions


def _layer(site: Site, choice: Choice, cures: list[str]) -> Layer:
    return Layer(
        *site[:3],
        choice.weights,
        choice.activations,
        affine=choice.activations == "dynamic" and choice.activation_method == "minmax",
        reason=None if choice.weight_bits else site.refusal or "a rule or the search leaves it so",
        tile_size=choice.tile_size or None,
        cures=cures,
    )


class _Writer:
    """Writes the model with one set of choices after another, to the same path."""

    def __init__(
        self, source: Model, path: Path, samples: Samples, cures: str | Iterable[str] | None
    ) -> None:
        self._cures = cure_switches(cures)
        if samples.source != "data":
            # A few sentences show outliers and means, but not correlations.
            if cures is not None and (self._cures[2] or (any(self._cures) and not samples.first)):
                raise InvalidValueError(f"these cures need data (--data): {_NEEDS_DATA}")
            self._cures = (*self._cures[:2], False, False)
        self._core = _core.ModelQuantizer(source.graph(), str(source.path))
        self._path, self._samples = path, samples
        self._written: list[Choice] = []
        self.sites = [Site(*layer) for layer in self._core.layers()]

    def defaults(self, weights: str, activations: str) -> list[Choice]:
        bits = int(weights.removeprefix("int"))
        return [Choice(*choice) for choice in self._core.default_choices(bits, activations)]

    def __call__(self, choices: list[Choice]) -> Path:
        if choices == self._written:
            return self._path
        self._core.choose(choices)
        if self._core.needs_ranges() and self._samples.source == "data":
            for batch in self._samples.stream():
                self._core.observe(batch)
        before, after, cures = self._core.write(self._path, self._samples.first, self._cures)
        layers = [_layer(*parts) for parts in zip(self.sites, choices, cures, strict=True)]
        self.report = Report("", before, after, layers)
        self._written = choices
        return self._path


def _publish_all(staged: Path, model: Path) -> None:
    """The model goes last: until it is there, the folder does not look complete."""
    written = [path for path in staged.rglob("*") if path.is_file()]
    written.sort(key=lambda path: path == staged / model.name)
    publish({path: model.parent / path.relative_to(staged) for path in written})


def quantize_model(
    source: PathArgument,
    output: PathArgument,
    weights: str = "int8",
    activations: str = "dynamic",
    data: Data | None = None,
    rules: Iterable[Rule] | Rule | PathArgument = (),
    *,
    min_cosine: float | None = None,
    cures: str | Iterable[str] | None = None,
    examine: bool = False,
    column: str | None = None,
    revision: str | None = None,
) -> Report:
    """Writes a quantized, standard ONNX file, and checks it against the float model.

    An `output` that ends in .onnx is one file; any other is a folder that also gets the tokenizer
    and configuration. `data` is a folder of images, a file of texts with its `column`, an .npz
    file, or an iterable of {input name: array}. Layers that no rule matches follow `weights` and
    `activations`. `min_cosine` raises layers' precision until the mean cosine reaches it, and
    writes the rules that it found. Each layer is measured if `examine` is set, or after a collapse.
    """
    _check_options(weights, activations, min_cosine, data)
    is_path = isinstance(rules, str | os.PathLike)
    listed = read_rules(as_path(rules, "rules")) if is_path else as_rules(rules)
    target = as_path(output, "output")
    files = open_model(source, revision)
    is_file = target.suffix.lower() == ".onnx"
    model = target if is_file else target / "model.onnx"
    companions = set() if is_file else _companions_for(files, target)
    check_replaceable(model)
    check_not_an_input(model, files.path)
    ports = Ports(files)
    samples = Samples(data, files, ports, column)
    if min_cosine is not None:
        samples.keep_all()
    with staging_folder(target) as staged:
        write = _Writer(files, staged / model.name, samples, cures)
        ruled = from_rules(listed, write.sites)
        choices = [ruled.get(*pair) for pair in enumerate(write.defaults(weights, activations))]
        samples.warn_if_few()
        summary = None
        if min_cosine is not None:
            search = Search(files, ports, samples.first, write, float(min_cosine))
            choices, summary = search.run(
                write.sites, choices, write.defaults("int8", "dynamic"), set(ruled)
            )
            name = model.with_suffix(".rules.toml").name if is_file else "rules.toml"
            (staged / name).write_text(rules_text(to_rules(write.sites, choices)), "utf-8")
            summary["rules"] = str(model.with_name(name))
        path = write(choices)
        report = dataclasses.replace(write.report, output=str(model), search=summary)
        report = with_outputs(report, files, path, ports, samples)
        if examine or report.verdict == "collapsed":
            report = with_layers(report, files, path, ports, samples)
        for companion in companions:
            (staged / companion).parent.mkdir(exist_ok=True)
            shutil.copyfile(files.folder / companion, staged / companion)
        _publish_all(staged, model)
    if report.verdict == "collapsed":
        _log.warning("the quantized model has collapsed: %s", "; ".join(report.problems))
    return report
