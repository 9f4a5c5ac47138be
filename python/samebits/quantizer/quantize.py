"""Quantizes a model's file, and keeps its tokenizer and configuration with it."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from samebits import _core
from samebits._base.arrays import PathArgument, as_flag, as_float, as_int, as_path
from samebits._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    ModelError,
    check_choice,
    check_type,
    check_value,
    log,
)
from samebits._base.files import (
    staging_folder,
)
from samebits._base.machine import using_threads
from samebits.data.samples import Data
from samebits.models.model import Model
from samebits.models.resolve import open_model
from samebits.quantizer import journal as journals
from samebits.quantizer.bits import BitSearch
from samebits.quantizer.destination import Destination
from samebits.quantizer.folders import publish_folder
from samebits.quantizer.layer_losses import with_rotations
from samebits.quantizer.layer_rules import default_rules, matched_rules, named_rules
from samebits.quantizer.own_text import own_text, with_varied_text
from samebits.quantizer.repacking import repack
from samebits.quantizer.reports.budget import as_budget
from samebits.quantizer.reports.compare import with_layers, with_outputs
from samebits.quantizer.reports.data import Samples
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.progress import OnStage, as_progress, each_note_once
from samebits.quantizer.reports.report import Report
from samebits.quantizer.search import Search
from samebits.quantizer.targets.gguf import MIXES
from samebits.quantizer.targets.target import Target
from samebits.quantizer.writer import Writer
from samebits.rules.rule import Rule, as_rules, resolve
from samebits.rules.rules_file import WEIGHT_FORMATS, read_rules, rules_text

_CURES = ("smooth", "bias", "gptq", "rotate")
_NEEDS_DATA = "a folder of images, a file of texts, an .npz file, or an iterable of inputs"


@dataclasses.dataclass(frozen=True)
class _Options:
    """Those of quantize_model that decide the file."""

    weights: str
    activations: str
    rules: tuple[Rule, ...]
    min_cosine: float | None
    cures: str | Iterable[str] | None
    bits: float | None
    cache: str
    attention: str | None

    def changed(self) -> list[str]:
        usual = {"weights": "int8", "activations": "dynamic", "rules": (), "cache": "float32"}
        return [
            name
            for name, value in vars(self).items()
            if (value != usual[name] if name in usual else value is not None)
        ]

    def check(self, kind: str, has_data: bool) -> None:
        weights, activations, min_cosine, bits = (
            self.weights,
            self.activations,
            self.min_cosine,
            self.bits,
        )
        check_choice("weights", weights, (*WEIGHT_FORMATS, *MIXES))
        check_choice("activations", activations, ("dynamic", "static", "float"))
        check_choice("cache", self.cache, ("float32", "int8"))
        if self.attention is not None:
            check_choice("attention", self.attention, ("int16", "float32"))
        if weights in MIXES and kind != "gguf":
            raise InvalidValueError(f"weights is {weights}, a mix for an output that ends in .gguf")
        if kind != "onnx" and (own := {*self.changed()} - {"weights", "rules", "cures"}):
            raise InvalidValueError(f"{min(own)} is for ONNX; {kind} takes weights, rules and data")
        if weights != "int8" and activations == "static":
            raise InvalidValueError(
                f"{weights} weights take dynamic or float activations, not static ones"
            )
        if bits is not None and (
            weights != "int8" or activations == "static" or min_cosine is not None
        ):
            raise InvalidValueError(
                "bits chooses each layer's format, so it does not go with weights, min_cosine or "
                "static activations; use rules to set single layers"
            )
        if min_cosine is not None and not 0 < as_float(min_cosine, "min_cosine") <= 1:
            raise InvalidValueError(f"min_cosine is {min_cosine}; it must be above 0 and at most 1")
        if not has_data and (activations == "static" or min_cosine is not None):
            option = "min_cosine needs" if min_cosine is not None else "static activations need"
            raise InvalidValueError(f"{option} data to calibrate on (--data): {_NEEDS_DATA}")


def _can_write_text(samples: Samples) -> bool:
    ports = samples.ports
    return samples.source == "built-in sentences" and ports.is_decoder and "logits" in ports.outputs


def _takes_gptq(write: Writer, rules: list[Rule]) -> bool:
    each = zip(write.layers, rules, strict=True)
    return any(layer.takes_gptq(resolve(rule), write.cures) for layer, rule in each)


def _chosen_cures(
    cures: str | Iterable[str] | None, samples: Samples, target: Target | None
) -> tuple[_core.Cures, bool]:
    """The core's cures, and whether to rotate the int8 layers that lose most."""
    # The built-in sentences show outliers and means, but not the correlations that GPTQ needs.
    has_text = samples.source == "data" or _can_write_text(samples)
    if cures is None and target:
        return _core.Cures(smooth=False, bias=False, gptq=has_text, gptq_for_int8=False), False
    if cures is None:
        # A folder with only older tokenizer files was released without cures, and keeps its bytes.
        learns = samples.source == "data" or samples.ports.model.has("tokenizer.json")
        own = _core.Cures(smooth=learns, bias=learns, gptq=has_text and learns, gptq_for_int8=False)
        return own, learns and samples.ports.is_text_embedder
    if isinstance(cures, bytes) or not np.iterable(cures):
        raise InvalidTypeError(f"cures is {cures!r}; it must be a list of names, or None")
    names = [name.strip() for name in cures.split(",")] if isinstance(cures, str) else list(cures)
    for index, name in enumerate(names):
        check_type(f"cures[{index}]", name, str, "a name")
    for name in names:
        if name not in _CURES and names != ["none"]:
            raise InvalidValueError(
                f"cures has {name!r}; give some of {', '.join(_CURES)}, or none"
            )
    smooth, bias, gptq, rotate = (name in names for name in _CURES)
    if target and (smooth or bias or rotate):
        raise InvalidValueError(f"cures has {', '.join(names)}; {target.NAME} takes gptq, or none")
    if not has_text and (gptq or ((smooth or bias or rotate) and not samples.first)):
        raise InvalidValueError(f"these cures need data (--data): {_NEEDS_DATA}")
    return _core.Cures(smooth=smooth, bias=bias, gptq=gptq, gptq_for_int8=gptq), rotate


def _quantize(
    samples: Samples,
    options: _Options,
    destination: Destination,
    staged: Path,
    seed: int,
    progress: OnStage,
) -> tuple[Report, Model, journals.Journal]:
    """Writes the model into `staged`. Nothing of the float weights is kept afterwards."""
    files, model, bits, min_cosine = (
        samples.ports.model,
        destination.model,
        options.bits,
        options.min_cosine,
    )
    target = destination.target(files)
    own_cures, rotates = _chosen_cures(options.cures, samples, target)
    usual = "float32" if target or options.activations == "float" else "int16"
    write = Writer(staged / model.name, samples, own_cures, target, options.attention or usual)
    if options.cache == "int8":
        write.core.use_int8_cache()
    layers = write.layers
    matched = matched_rules(layers, options.rules)
    defaults = (
        target.default_rules(layers, options.weights)
        if target
        else default_rules(layers, options.weights, options.activations)
    )
    chosen = [matched.get(index, rule) for index, rule in enumerate(defaults)]
    if target:
        target.check(layers, chosen)
    samples.warn_if_few()
    sizing = None if bits is None else BitSearch(write, chosen, matched, bits)
    has_gptq = _takes_gptq(write, sizing.trial if sizing else chosen)
    is_long = has_gptq and write.core.weight_count() >= journals.FEWEST_WEIGHTS
    journal = journals.Journal(destination.output, files, write.cures.flags(), is_long)
    has_data = samples.source == "data"
    takes_texts = has_gptq and samples.ports.is_decoder and bool(samples.ports.tokenizer)
    # GPTQ is the only cure that another engine's file holds, so there it gets more text.
    writes_text = (has_gptq and not has_data) or (takes_texts and target is not None)
    write.fitting = (
        with_varied_text(samples, bool(target)) if takes_texts and has_data else samples.first
    )
    if writes_text:
        written = own_text(samples, seed, journal, progress)
        write.fitting = [*write.fitting, *written] if has_data else written
    summary = None
    curve: list[tuple[float, float]] = []
    if sizing:
        chosen, curve = sizing.run(samples.ports, journal, progress)
    elif rotates:
        chosen = with_rotations(write, chosen, matched, samples.ports, progress)
    if min_cosine is not None:
        progress("searching", 0, None)
        if any(rule.act_static_scale for rule in chosen):
            samples.keep_all()  # each trial calibrates anew
        chosen, summary = Search(samples, write, float(min_cosine)).run(
            layers, chosen, default_rules(layers, "int8", "dynamic"), set(matched)
        )
    if sizing or summary:
        name = model.with_suffix(".rules.toml").name if destination.is_file else "rules.toml"
        (staged / name).write_text(rules_text(named_rules(layers, chosen)), "utf-8")
        summary = summary and summary | {"rules": str(model.with_name(name))}
    quantized = write(chosen, progress, journal)
    report = dataclasses.replace(
        write.report,
        search=summary,
        curve=curve,
        cache=options.cache if samples.ports.is_decoder and not target else None,
        seed=seed if writes_text else None,
    )
    return report, quantized, journal


def _is_quantized(source: Model, options: _Options, kind: str) -> bool:
    if not source.is_checkpoint or not source.checkpoint.is_quantized:
        return False
    if changed := [*options.changed(), *[kind] * (kind != "onnx")]:
        raise ModelError(
            f"'{source.path}' is quantized already, so its weights can only be written to ONNX as "
            f"they are; for {changed[0]}, quantize the float model"
        )
    log.warning("the model is quantized already, and its weights are kept as they are")
    return True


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
    pair_column: str | None = None,
    check_samples: int | None = None,
    threads: int | None = None,
    progress: OnStage | None = None,
    bits: float | None = None,
    seed: int = 0,
    cache: str = "float32",
    to: str | None = None,
    attention: str | None = None,
) -> Report:
    """Writes a quantized model, and checks it against the float model.

    An `output` that ends in .onnx or .gguf is one such file. Any other is a folder that also gets
    the tokenizer and configuration, with standard ONNX or, with `to="compressed-tensors"`, in that
    format. A source that is quantized already goes to ONNX with its weights as they are.

    `data` is a folder of images, a file of texts with its `column` (and a
    `pair_column` for pairs), an .npz file, or an iterable of texts, of pairs of texts or of
    {input name: array}. Layers that no rule matches follow `weights` and `activations`.
    `min_cosine` raises layers' precision until the mean cosine reaches it, and writes the rules
    that it found. Each layer is measured if `examine` is set, and the noisiest after a collapse.

    `bits` is the file's size in bits a weight, for which each layer's format is chosen to lose the
    least. A language model without `data` writes its own text from `seed`, if GPTQ needs some.
    With `cache="int8"`, its keys and values are kept in 8 bits. `attention` is int16, or float32,
    which is the default beside float activations.

    `check_samples` replaces the check's default budget. `progress` is called with a stage's name,
    the steps that it has done, and how many it has at most, or None if that is not known.
    """
    bits, seed = None if bits is None else as_float(bits, "bits"), as_int(seed, "seed")
    check_value("seed", seed, seed >= 0, "0 or more")
    is_path = isinstance(rules, str | os.PathLike)
    listed = read_rules(as_path(rules, "rules")) if is_path else as_rules(rules)
    options = _Options(
        weights, activations, tuple(listed), min_cosine, cures, bits, cache, attention
    )
    destination = Destination(as_path(output, "output"), to)
    options.check(destination.kind, data is not None)
    examine = as_flag(examine, "examine")
    budget, progress = as_budget(check_samples), as_progress(progress)
    with using_threads(threads), each_note_once():
        files = open_model(source, revision)
        destination.check(files)
        model, journal = destination.model, None
        is_quantized = _is_quantized(files, options, destination.kind)
        samples = Samples(data, Ports(files), column, pair_column)
        with staging_folder(destination.output) as staged:
            destination.stage_companions(files, staged)
            if is_quantized:
                report = repack(files, staged / model.name)
                quantized = Model(staged / model.name, files.folder)
            else:
                report, quantized, journal = _quantize(
                    samples, options, destination, staged, seed, progress
                )
            report = dataclasses.replace(report, output=str(model))
            report = with_outputs(report, quantized, samples, budget, progress)
            if not is_quantized and (examine or report.verdict == "collapsed"):
                report = with_layers(report, quantized, samples, progress, traces_all=examine)
            files.check_unchanged()
            publish_folder(staged, model)
        if journal:
            journal.discard()
    if bits is not None and (report.bits or 0) > bits:
        log.warning(
            "the file has %.3f bits a weight, more than the %g asked for", report.bits, bits
        )
    if report.verdict == "collapsed":
        log.warning("the quantized model has collapsed: %s", "; ".join(report.problems))
    return report
