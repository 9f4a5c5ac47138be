"""A report as one HTML page, with its plots drawn in SVG."""

import math
from collections.abc import Sequence
from importlib import resources
from typing import NamedTuple

import jinja2
import numpy as np

from samebits.data.samples import batched
from samebits.quantizer.reports.report import Layer, Output, Report
from samebits.quantizer.reports.verdict import has_direction, judges_channels, measures_of
from samebits.quantizer.reports.wording import advice_on, extent_of, figures_of

_MOST_BARS = 256
_TOP_DB = 60


class Bar(NamedTuple):
    height: float  # from 0 to 1
    title: str
    is_marked: bool = False


class Plot(NamedTuple):
    caption: str
    bars: list[Bar]
    levels: list[str]  # labels from the bottom to the top, evenly spaced
    across: list[str]  # and from the left to the right


class Curve(NamedTuple):
    """Every place is a share of the plot's width or height."""

    caption: str
    line: list[tuple[float, float]]
    point: tuple[float, float]
    title: str
    levels: list[tuple[float, str]]
    across: list[tuple[float, str]]


def _size_curve(report: Report) -> Curve | None:
    is_language = report.kl_mean is not None
    loss = report.kl_mean if is_language else 1 - (report.cosine_mean or 1)
    if not report.curve or not report.bits or not loss or not 0 < loss < math.inf:
        return None
    sizes, logs = [bits for bits, _ in report.curve], np.log10([own for _, own in report.curve])
    logs += math.log10(loss) - np.interp(report.bits, sizes, logs)
    left, right = math.floor(min(sizes[0], report.bits)), math.floor(sizes[-1]) + 1
    bottom, top = math.floor(logs.min()), math.floor(logs.max()) + 1

    def place(bits: float, log: float) -> tuple[float, float]:
        return (bits - left) / (right - left), float(log - bottom) / (top - bottom)

    return Curve(
        "KL divergence, in nats a token" if is_language else "Cosine lost at the output",
        [place(*point) for point in zip(sizes, logs, strict=True)],
        place(report.bits, math.log10(loss)),
        f"{report.bits:.2f} bits a weight: {loss:.3g}",
        [(place(left, log)[1], f"{10.0**log:g}") for log in range(bottom, top + 1)],
        [
            (place(bits, bottom)[0], f"{bits}" + " bits" * (bits == right))
            for bits in range(left, right + 1)
        ],
    )


def _decibel_bar(value: float, name: str, is_marked: bool) -> Bar:
    return Bar(min(max(value / _TOP_DB, 0), 1), f"{name}: {value:.1f} dB", is_marked)


def _decibel_plot(caption: str, bars: list[Bar], across: list[str]) -> Plot:
    return Plot(caption, bars, ["0", str(_TOP_DB // 2), f"{_TOP_DB} dB"], across)


def _layer_plots(layers: Sequence[Layer], blamed: Sequence[Layer]) -> list[Plot]:
    top = max(layer.effect or 0 for layer in layers) or 1
    effects = [
        Bar((layer.effect or 0) / top, f"{layer.name}: {layer.effect:.1e}", layer in blamed)
        for layer in layers
    ]
    own = [_decibel_bar(layer.snr_db or 0, layer.name, layer in blamed) for layer in layers]
    levels, ends = ["0", f"{top / 2:.1e}", f"{top:.1e}"], ["first layer", "last layer"]
    return [
        Plot("Cosine lost at the output when one layer alone is quantized", effects, levels, ends),
        _decibel_plot("Signal to noise in each layer's own output", own, ends),
    ]


def _output_plots(output: Output) -> list[Plot]:
    top = max(output.cosine_counts)
    edges = [1 - 10 ** (-step / 2) for step in range(len(output.cosine_counts))]
    counts = [
        Bar(count / top, f"{count} samples from {edge:.6f}", edge < 0.89)
        for count, edge in zip(output.cosine_counts, edges, strict=True)
    ]
    nines = ["0", *(f"0.{'9' * count}" for count in range(1, len(edges) // 2)), "1"]
    plots = [Plot("Samples by their cosine to float", counts, ["0", str(top)], nines)]
    plots *= has_direction(output)
    if judges_channels(output) and (decibels := output.channel_snr_db):
        step, lost = math.ceil(len(decibels) / _MOST_BARS), set(output.lost_channels)
        groups = batched(range(len(decibels)), step)
        worst = [min(group, key=decibels.__getitem__) for group in groups]
        bars = [_decibel_bar(decibels[index], f"channel {index}", index in lost) for index in worst]
        caption = "Signal to noise by channel" + f", the worst of each {step}" * (step > 1)
        plots.append(_decibel_plot(caption, bars, ["0", str(len(decibels) - 1)]))
    return plots


def render(report: Report) -> str:
    measured = [layer for layer in report.layers if layer.effect is not None]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    source = resources.files(__package__).joinpath("page.html").read_text("utf-8")
    return environment.from_string(source).render(
        report=report,
        curve=_size_curve(report),
        advice=advice_on(report),
        extent=extent_of(report),
        figures_of=figures_of,
        measures_of=measures_of,
        judges_channels=judges_channels,
        blamed=report.blamed,
        total_effect=sum(layer.effect or 0 for layer in measured),
        layer_plots=_layer_plots(measured, report.blamed) if measured else [],
        outputs=[(output, _output_plots(output)) for output in report.outputs],
    )
