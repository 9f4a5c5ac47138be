"""Reads texts from a file: one for each line, row or record, empty ones included."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import BinaryIO, cast

from samebits._base.errors import InvalidValueError, log
from samebits._base.files import reading
from samebits._base.lines import Lines
from samebits.data.texts.json_lines import JsonLines, is_json_object
from samebits.data.texts.parquet import ParquetColumn, is_parquet
from samebits.data.texts.pipe import RereadablePipe
from samebits.data.texts.table import Table

SUFFIXES = (".txt", ".csv", ".tsv", ".jsonl", ".ndjson", ".json", ".parquet")
_PACKED = {
    b"PK\x03\x04": "a spreadsheet or a zip archive; save it as CSV",
    b"\x1f\x8b": "compressed; unpack it, or pipe it in and name the file -",
}


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except UnicodeDecodeError as error:
        raise InvalidValueError(
            f"'{path}' is not {error.encoding.upper()} throughout; save it as UTF-8"
        ) from None


def _open(path: Path, stack: ExitStack) -> BinaryIO:
    """A pipe is copied to a file, because it is read more than once."""
    file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
    if str(path) != "-" and file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    return cast(BinaryIO, RereadablePipe(file, copy))


def _choose_reader(file: BinaryIO, column: str | None, path: Path) -> Iterable[str]:
    suffix = path.suffix.lower()
    start = file.read(8)
    file.seek(0)
    if suffix == ".parquet" or is_parquet(start):
        return ParquetColumn(file, column, path)
    for mark, problem in _PACKED.items():
        if start.startswith(mark):
            raise InvalidValueError(f"'{path}' is {problem}")
    lines = Lines(file, path)
    if suffix in (".csv", ".tsv"):
        return Table(lines, "\t" if suffix == ".tsv" else ",", column, path)
    has_records = is_json_object(next((line for line in lines if line.strip()), ""))
    if suffix == ".json" and not has_records:
        raise InvalidValueError(f"'{path}' is not JSON Lines; save it with one record a line")
    if suffix in (".jsonl", ".ndjson", ".json") or (has_records and column is not None):
        return JsonLines(lines, column, path)
    if has_records:
        log.warning("taking each line of '%s' as a text; --column reads it as JSON Lines", path)
    return lines if column is None else Table(lines, ",", column, path)


class _Texts:
    def __init__(self, reader: Iterable[str], path: Path) -> None:
        self._reader, self._path = reader, path

    def __iter__(self) -> Iterator[str]:
        with _reading(self._path):
            yield from self._reader


@contextmanager
def open_texts(path: Path, column: str | None = None) -> Iterator[Iterable[str]]:
    """Each iteration streams the texts from the first. The path - is standard input."""
    with ExitStack() as stack:
        with _reading(path):
            reader = _choose_reader(_open(path, stack), column, path)
        yield _Texts(reader, path)


def stream_texts(path: Path, column: str | None = None) -> Iterator[str]:
    with open_texts(path, column) as texts:
        yield from texts


def read_texts(path: Path, column: str | None = None) -> list[str]:
    return list(stream_texts(path, column))
