"""The README's charts: speed on one thread, and loss against size."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

_PEERS = {
    "vs_exact": ("ONNX Runtime int8, exact mode", "#7db7e0"),
    "vs_default": ("ONNX Runtime int8", "#1b6ca8"),
    "vs_openvino": ("OpenVINO int8", "#e08a3c"),
}


def draw(result: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in result["speed"] if row["threads"] == 1]
    figure = Figure(figsize=(8, 4.8), layout="constrained")
    axes = figure.subplots()
    # With VNNI, ONNX Runtime's default is exact, and its exact mode is only slower.
    keys = [key for key in _PEERS if key != "vs_exact" or "vnni" not in result["backend"]]
    height = 0.8 / len(keys)
    for index, key in enumerate(keys):
        label, colour = _PEERS[key]
        places = [place + height * (index + 0.5) - 0.4 for place in range(len(rows))]
        bars = axes.barh(places, [row[key][1] for row in rows], height, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [row["work"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"samebits' speed over the peer's, on one thread\n{result['cpu']}")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    _save(figure, path)


def draw_curve(result: Mapping[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    models = list(dict.fromkeys(row["model"] for row in result["low_bits"]))
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    for axes, model in zip(figure.subplots(1, len(models), squeeze=False)[0], models, strict=True):
        ours = [row for row in result["low_bits"] if row["model"] == model]
        for label, style, colour, rows in (
            ("samebits", "o-", "#1b6ca8", [row for row in ours if row["has_data"]]),
            ("samebits, no data", "o--", "#7db7e0", [row for row in ours if not row["has_data"]]),
            (
                "llama.cpp",
                "s-",
                "#e08a3c",
                [x for x in result["llama_losses"] if x["model"] == model],
            ),
        ):
            ordered = sorted(rows, key=lambda row: (row["mb"], -row["wikitext"]))
            points = np.reshape([(row["mb"], row["wikitext"]) for row in ordered], (-1, 2))
            axes.semilogy(*points.T, style, color=colour, label=label, markersize=4)
        axes.set(title=model, xlabel="MB", ylabel="KL divergence on WikiText")
        axes.yaxis.set_major_formatter("{x:g}")
        axes.yaxis.set_minor_formatter(lambda y, _: f"{y:g}" * (f"{y:e}"[0] in "25"))
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(
        *axes.get_legend_handles_labels(), loc="outside upper center", ncols=3, frameon=False
    )
    _save(figure, path)


def _save(figure: Any, path: Path) -> None:
    import matplotlib

    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebits"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
