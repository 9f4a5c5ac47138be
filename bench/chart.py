"""The README's chart, from the speed table's rows for one thread."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

_PEERS = {
    "vs_exact": ("ONNX Runtime int8, exact mode", "#7db7e0"),
    "vs_default": ("ONNX Runtime int8", "#1b6ca8"),
    "vs_openvino": ("OpenVINO int8", "#e08a3c"),
}


def draw(result: Mapping[str, Any], path: Path) -> None:
    import matplotlib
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
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "samebits"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
