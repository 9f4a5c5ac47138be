"""Quantizes a model's file, and keeps its tokenizer and configuration with it."""

import dataclasses
import os
import shutil
from collections.abc import Iterable

import numpy as np

from samebits import _core
from samebits._base.arrays import PathArgument, as_flag, as_float, as_int, as_path
from samebits._base.errors import (
    InvalidTypeError,
    InvalidValueError,
    check_choice,
    check_type,
    check_value,
    log,
)
from samebits._base.files import (
    check_not_an_input,
    check_replaceable,
    staging_folder,
)
from samebits._base.machine import using_threads
from samebits.data.samples import Data
from samebits.models.model import open_model
from samebits.quantizer import journal as journals
from samebits.quantizer.bits import BitSearch
from samebits.quantizer.folders import check_folder, publish_folder
from samebits.quantizer.layer_losses import with_rotations
from samebits.quantizer.layer_rules import default_rules, matched_rules, named_rules
from samebits.quantizer.own_text import own_text, with_varied_text
from samebits.quantizer.reports.budget import as_budget
from samebits.quantizer.reports.compare import with_layers, with_outputs
from samebits.quantizer.reports.data import Samples
from samebits.quantizer.reports.ports import Ports
from samebits.quantizer.reports.progress import OnStage, as_progress, each_note_once
from samebits.quantizer.reports.report import Report
from samebits.quantizer.search import Search
from samebits.quantizer.writer import Writer
from samebits.rules.rule import Rule, as_rules, resolve
from samebits.rules.rules_file import WEIGHT_FORMATS, read_rules, rules_text

_CURES = ("smooth", "bias", "gptq", "rotate")
_NEEDS_DATA = "a folder of images, a file of texts, an .npz file, or an iterable of inputs"


def _check_options(
    weights: str, activations: str, min_cosine: float | None, bits: float | None, data: Data | None
) -> None:
    check_choice("weights", weights, WEIGHT_FORMATS)
    check_choice("activations", activations, ("dynamic", "static", "float"))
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
    if data is None and (activations == "static" or min_cosine is not None):
        option = "min_cosine needs" if min_cosine is not None else "static activations need"
        raise InvalidValueError(f"{option} data to calibrate on (--data): {_NEEDS_DATA}")


def _can_write_text(samples: Samples) -> bool:
    ports = samples.ports
    return samples.source == "built-in sentences" and ports.is_decoder and "logits" in ports.outputs


def _takes_gptq(write: Writer, rules: list[Rule]) -> bool:
    each = zip(write.layers, rules, strict=True)
    return any(layer.takes_gptq(resolve(rule), write.cures) for layer, rule in each)


def _chosen_cures(cures: str | Iterable[str] | None, samples: Samples) -> tuple[_core.Cures, bool]:
    """The core's cures, and whether to rotate the int8 layers that lose most."""
    # The built-in sentences show outliers and means, but not the correlations that GPTQ needs.
    has_text = samples.source == "data" or _can_write_text(samples)
    if cures is None:
        # A folder with only older tokenizer files was released without cures, and keeps its bytes.
        learns = (
            samples.source == "data" or (samples.ports.model.folder / "tokenizer.json").is_file()
        )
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
    if not has_text and (gptq or ((smooth or bias or rotate) and not samples.first)):
        raise InvalidValueError(f"these cures need data (--data): {_NEEDS_DATA}")
    return _core.Cures(smooth=smooth, bias=bias, gptq=gptq, gptq_for_int8=gptq), rotate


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
) -> Report:
    """Writes a quantized, standard ONNX file, and checks it against the float model.

    An `output` that ends in .onnx is one file; any other is a folder that also gets the tokenizer
    and configuration. `data` is a folder of images, a file of texts with its `column` (and a
    `pair_column` for pairs), an .npz file, or an iterable of texts, of pairs of texts or of
    {input name: array}. Layers that no rule matches follow `weights` and `activations`.
    `min_cosine` raises layers' precision until the mean cosine reaches it, and writes the rules
    that it found. Each layer is measured if `examine` is set, and the noisiest after a collapse.

    `bits` is the file's size in bits a weight, for which each layer's format is chosen to lose the
    least. A language model without `data` writes its own text from `seed`, if GPTQ needs some.
    With `cache="int8"`, its keys and values take about a quarter of the memory.

    `check_samples` replaces the check's default budget. `progress` is called with a stage's name,
    the steps that it has done, and how many it has at most, or None if that is not known.
    """
    bits, seed = None if bits is None else as_float(bits, "bits"), as_int(seed, "seed")
    check_value("seed", seed, seed >= 0, "0 or more")
    _check_options(weights, activations, min_cosine, bits, data)
    check_choice("cache", cache, ("float32", "int8"))
    is_path = isinstance(rules, str | os.PathLike)
    listed = read_rules(as_path(rules, "rules")) if is_path else as_rules(rules)
    target = as_path(output, "output")
    examine = as_flag(examine, "examine")
    budget, progress = as_budget(check_samples), as_progress(progress)
    with using_threads(threads), each_note_once():
        files = open_model(source, revision)
        is_file = target.suffix.lower() == ".onnx"
        model = target if is_file else target / "model.onnx"
        companions = {} if is_file else files.companions()
        if not is_file:
            check_folder(target, companions.keys())
        check_replaceable(model)
        check_not_an_input(model, files.path)
        samples = Samples(data, Ports(files), column, pair_column)
        with staging_folder(target) as staged:
            own_cures, rotates = _chosen_cures(cures, samples)
            write = Writer(staged / model.name, samples, own_cures)
            if cache == "int8":
                write.core.use_int8_cache()
            layers = write.layers
            matched = matched_rules(layers, listed)
            defaults = default_rules(layers, weights, activations)
            chosen = [matched.get(index, rule) for index, rule in enumerate(defaults)]
            samples.warn_if_few()
            sizing = None if bits is None else BitSearch(write, chosen, matched, bits)
            has_gptq = _takes_gptq(write, sizing.trial if sizing else chosen)
            is_long = has_gptq and write.core.weight_count() >= journals.FEWEST_WEIGHTS
            journal = journals.Journal(target, files, write.cures.flags(), is_long)
            writes_text = has_gptq and data is None
            if writes_text:
                write.fitting = own_text(samples, seed, journal, progress)
            elif has_gptq and samples.ports.is_decoder and samples.ports.tokenizer:
                write.fitting = with_varied_text(samples)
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
                name = model.with_suffix(".rules.toml").name if is_file else "rules.toml"
                (staged / name).write_text(rules_text(named_rules(layers, chosen)), "utf-8")
                summary = summary and summary | {"rules": str(model.with_name(name))}
            quantized = write(chosen, progress, journal)
            report = dataclasses.replace(
                write.report,
                output=str(model),
                search=summary,
                curve=curve,
                cache=cache if samples.ports.is_decoder else None,
                seed=seed if writes_text else None,
            )
            # They may hold a copy of the float weights, which the check opens again.
            del write, sizing
            report = with_outputs(report, quantized, samples, budget, progress)
            if examine or report.verdict == "collapsed":
                report = with_layers(report, quantized, samples, progress, traces_all=examine)
            for companion, original in companions.items():
                (staged / companion).parent.mkdir(exist_ok=True)
                shutil.copyfile(original, staged / companion)
            files.check_unchanged()
            publish_folder(staged, model)
        journal.discard()
    if bits is not None and (report.bits or 0) > bits:
        log.warning(
            "the file has %.3f bits a weight, more than the %g asked for", report.bits, bits
        )
    if report.verdict == "collapsed":
        log.warning("the quantized model has collapsed: %s", "; ".join(report.problems))
    return report
