"""What the commands put out: lines, tables, JSON, a spinner, and the names of files."""

import json
import sys
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import Any

from rich.console import Console
from rich.table import Table
from rich.text import Text

from samebits._base.errors import InvalidValueError
from samebits.data.texts import SUFFIXES

_ANY_WIDTH = 10_000
_FORMATS = (*SUFFIXES, ".npy", ".npz", ".safetensors", ".pt", ".xlsx")


def check_output_name(output: Path, suffix: str) -> None:
    """Refuses a name whose suffix suggests a format other than the one that will be written."""
    if str(output) == "-":
        raise InvalidValueError(f"the output cannot be standard output; name an {suffix} file")
    if output.suffix.lower() in _FORMATS and output.suffix.lower() != suffix:
        held = "JSON Lines" if suffix == ".jsonl" else f"NumPy's {suffix} format"
        raise InvalidValueError(
            f"the output '{output}' would hold {held}; name it '{output.with_suffix(suffix)}'"
        )


def printable(text: str) -> str:
    """Escapes control characters, so that a name from a file cannot drive the terminal."""
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def say(line: str = "") -> None:
    print(printable(line))


def working(label: str) -> AbstractContextManager[object]:
    """A spinner on a terminal, while the work lasts."""
    console = Console(stderr=True)
    return console.status(label) if console.is_terminal else nullcontext()


def print_json(result: Any) -> None:
    print(json.dumps(result, indent=2))


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    table = Table(box=None, pad_edge=False)
    for title in header:
        table.add_column(title, overflow="fold")
    for row in rows:
        table.add_row(*(Text(printable(str(cell))) for cell in row))
    # Only a terminal folds long names. In a file they stay whole, so that they can be searched for.
    Console(width=None if sys.stdout.isatty() else _ANY_WIDTH).print(table)


def size_text(count: int) -> str:
    return f"{count / 1e6:.1f} MB" if count >= 1e6 else f"{count / 1e3:.1f} kB"
