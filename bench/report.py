"""Turns the saved results into the tables of docs/performance.md."""

import json
import re
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parent.parent
RESULTS = ROOT / "bench" / "results"
PAGE = ROOT / "docs" / "performance.md"

Row = Mapping[str, Any]
Columns = dict[str, Callable[[Row], str]]


def _text(key: str, form: str = "") -> Callable[[Row], str]:
    return lambda row: format(row[key], form)


def _ratio(key: str) -> Callable[[Row], str]:
    return lambda row: "{1:.2f}× ({0:.2f}–{2:.2f})".format(*row[key])


_TABLES: dict[str, tuple[str, Columns]] = {
    "speed": (
        "MiniLM: speed against ONNX Runtime",
        {
            "batch×tokens": _text("shape"),
            "threads": _text("threads"),
            "int8, ms": _text("ms", ".2f"),
            "against its exact int8": _ratio("vs_exact"),
            "against its default int8": _ratio("vs_default"),
            "float32, ms": _text("float_ms", ".2f"),
            "against its float32": _ratio("vs_float"),
        },
    ),
    "accuracy": (
        "MiniLM: size and accuracy",
        {
            "model": _text("name"),
            "size": _text("size", ".1%"),
            "mean cosine": _text("cosine_mean", ".5f"),
            "worst cosine": _text("cosine_min", ".5f"),
            "Spearman": _text("spearman", ".4f"),
        },
    ),
    "footprint": (
        "MiniLM: quantizing, loading and memory",
        {
            "engine": _text("name"),
            "quantize, s": _text("quantize_s", ".2f"),
            "load, ms": _text("load_ms", ".0f"),
            "peak memory, MB": _text("peak_mb", ".0f"),
        },
    ),
    "products": (
        "The int8 product, one thread",
        {
            "M×K×N": _text("shape"),
            "GOP/s": _text("gops", ".0f"),
            "limit": _text("limit_gops", ".0f"),
            "share of the limit": lambda row: "{1:.0%} ({0:.0%}–{2:.0%})".format(*row["share"]),
            "against ONNX Runtime's default": _ratio("vs_default"),
        },
    ),
    "tensors": (
        "Tensors and tables against PyTorch, one thread",
        {
            "work": _text("work"),
            "samebits": _text("rate"),
            "against PyTorch": _ratio("vs_torch"),
            "share of memory bandwidth": _text("bandwidth", ".0%"),
        },
    ),
    "table_errors": (
        "Relative error of packed tables",
        {
            "bits": _text("bits"),
            "minmax": _text("minmax", ".4f"),
            "greedy": _text("greedy", ".4f"),
            "best": _text("best", ".4f"),
            "best is lower by": _text("gain", ".1%"),
            "rows where it is worse": _text("worse_rows"),
        },
    ),
    "table_memory": (
        "Packing a memory-mapped table at 4 bits",
        {
            "table, MB": _text("table_mb", ",.0f"),
            "output, MB": _text("output_mb", ".0f"),
            "peak beside the output, MB": _text("beside_mb", ".0f"),
        },
    ),
}


def render(result: Mapping[str, Any]) -> str:
    lines = [f"## Backend {result['backend']}", "", f"{result['cpu']}; {result['peers']}."]
    for key, (title, columns) in _TABLES.items():
        if key in result:
            rows = [list(columns), ["---"] * len(columns)]
            rows += [[cell(row) for cell in columns.values()] for row in result[key]]
            lines += ["", f"### {title}", "", *(f"| {' | '.join(row)} |" for row in rows)]
    return "\n".join(lines) + "\n"


def publish(result: Mapping[str, Any]) -> None:
    """Replaces this backend's figures, and leaves those of other CPUs."""
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / f"{result['backend']}.json").write_text(
        json.dumps(result, indent=1, ensure_ascii=False) + "\n", "utf-8"
    )
    tables = "\n".join(
        render(json.loads(path.read_bytes())) for path in sorted(RESULTS.glob("*.json"))
    )
    between_markers = re.compile(r"(?<=<!-- results -->\n).*(?=<!-- end of results -->)", re.DOTALL)
    PAGE.write_text(
        between_markers.sub(lambda _: f"\n{tables}\n", PAGE.read_text("utf-8")), "utf-8"
    )
