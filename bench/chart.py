"""The README's chart, from the speed table's rows for one thread."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PEERS = {
    "vs_exact": ("ONNX Runtime int8, exact mode", "#1b6ca8"),
    "vs_default": ("ONNX Runtime int8, default", "#7db7e0"),
    "vs_openvino": ("OpenVINO int8", "#e08a3c"),
}


def draw(result: Mapping[str, Any], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    rows = [row for row in result["speed"] if row["threads"] == 1]
    figure = Figure(figsize=(8, 5.5), layout="constrained")
    axes = figure.subplots()
    for index, (key, (label, colour)) in enumerate(_PEERS.items()):
        places = [place + 0.27 * (index - 1) for place in range(len(rows))]
        bars = axes.barh(places, [row[key][1] for row in rows], 0.27, color=colour, label=label)
        axes.bar_label(bars, fmt="%.2f×", padding=3, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8, zorder=0)
    axes.set_yticks(range(len(rows)), [row["work"] for row in rows])
    axes.invert_yaxis()
    axes.margins(x=0.08, y=0.02)
    axes.spines[["top", "right"]].set_visible(False)
    axes.set_xlabel(f"samebits' speed over the peer's, on one thread ({result['backend']})")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebits"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
