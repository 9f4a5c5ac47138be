"""Reads texts from a file: one for each line, row or record, empty ones included."""

import codecs
import csv
import io
import json
import logging
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import BinaryIO

from samebits._errors import FileError, InvalidValueError

_log = logging.getLogger("samebits")

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_SEPARATORS = ",;\t|"
_QUOTED = re.compile(r'"([^"]|"")*"')
_UNDECODED = re.compile("[\ud800-\udfff]")
_LONGEST_FIELD = 2**31 - 1
_PIECE = 2**16


def encoding_of(start: bytes) -> str:
    """By the byte order mark, which decoding then drops unless it is UTF-8's."""
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8")


class _Lines:
    """A file's lines, without their ends. Each iteration starts again from the first."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        encoding, self._path = encoding_of(file.read(4)), path
        # Bad bytes of UTF-8 are let through, to be found in their line.
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        self._text = io.TextIOWrapper(file, encoding, errors, newline="\n")
        self._text.seek(0)
        # A lone CR ends lines only in a file that has no other line ends.
        has_lf = any("\n" in piece for piece in iter(partial(self._text.read, _PIECE), ""))
        self._end = "\n" if has_lf else "\r"
        self._text.seek(0)
        self._text.reconfigure(newline=self._end)

    def __iter__(self) -> Iterator[str]:
        self._text.seek(0)
        for number, read in enumerate(iter(self._text.readline, ""), 1):
            line = read.removeprefix("\ufeff") if number == 1 else read
            if _UNDECODED.search(line):
                raise InvalidValueError(
                    f"'{self._path}' is not UTF-8 at line {number}; save it as UTF-8"
                )
            if "\0" in line:
                raise InvalidValueError(
                    f"'{self._path}' holds NUL bytes, so it is not text; save it as UTF-8"
                )
            if line:
                yield line.removesuffix("\r\n").removesuffix(self._end)


def _open(path: Path, stack: ExitStack) -> BinaryIO:
    """A pipe is copied to a file, because some forms are told only by a first reading."""
    file = sys.stdin.buffer if str(path) == "-" else stack.enter_context(path.open("rb"))
    if str(path) != "-" and file.seekable():
        return file
    copy = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115 (the stack closes it)
    shutil.copyfileobj(file, copy)
    copy.seek(0)
    return copy


def _matches(names: list[str], column: str) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == column]
    wanted = column.strip().casefold()
    return exact or [i for i, name in enumerate(names) if name.strip().casefold() == wanted]


def _choose(names: list[str], column: str | None, where: str) -> int:
    found = list(range(len(names))) if column is None else _matches(names, column)
    if len(found) == 1:
        return found[0]
    listed = ", ".join(repr(name) for name in names)
    if column is None:
        raise InvalidValueError(f"{where} has the columns {listed}; choose one with --column")
    problem = "more than one" if found else "no"
    raise InvalidValueError(f"{where} has {problem} column '{column}'; its columns are {listed}")


def _find_separator(header: str, usual: str, column: str | None) -> str:
    """The usual separator, unless the header shows another."""
    for separator in usual + _SEPARATORS:
        names = next(csv.reader([header], delimiter=separator), [])
        if len(names) > 1 if column is None else _matches(names, column):
            return separator
    return usual


def _is_unquoted_tsv(lines: _Lines) -> bool:
    """Many TSV files use no quoting. Then each line is a record, and quotation marks are text."""
    widths = set()
    has_stray_quote = False
    for fields in (line.split("\t") for line in lines if line):
        widths.add(len(fields))
        has_stray_quote |= any(f.startswith('"') and not _QUOTED.fullmatch(f) for f in fields)
    return len(widths) == 1 and has_stray_quote


def _read_table(
    lines: _Lines, usual_separator: str, column: str | None, path: Path
) -> Iterator[str]:
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
    separator = _find_separator(next(iter(lines), ""), usual_separator, column)
    is_plain = separator == "\t" and _is_unquoted_tsv(lines)
    rows = csv.reader(
        (line + "\n" for line in lines),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=True,
    )
    try:
        header = next(rows, [])
        if not header:
            raise InvalidValueError(f"'{path}' must start with a line that names its columns")
        index = _choose(header, column, f"'{path}'")
        if column is None:
            _log.warning("taking the first line of '%s', %r, as its header", path, header[0])
        for row in rows:
            if len(header) > 1 and len(row) <= 1 and not "".join(row).strip():
                continue  # a blank line is not a record, unless a record has only one field
            if row and (len(row) <= index or any(row[len(header) :])):
                raise csv.Error(f"it has {len(row)} fields, and the header has {len(header)}")
            yield row[index] if row else ""
    except csv.Error as error:
        raise InvalidValueError(
            f"'{path}', line {rows.line_num}: {error}; put a text that holds {separator!r} or a "
            "quotation mark in quotation marks, and double those inside it"
        ) from None


def _read_json_lines(lines: _Lines, column: str | None, path: Path) -> Iterator[str]:
    for number, line in enumerate(lines, 1):
        if not line.strip():
            continue
        where = f"'{path}', line {number},"
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            raise InvalidValueError(f"{where} is not JSON: {error}") from None
        if isinstance(record, dict):
            record = list(record.values())[_choose(list(record), column, where)]
        if not isinstance(record, str):
            raise InvalidValueError(f"{where} holds {json.dumps(record)[:40]} in place of a text")
        yield record


def _read(lines: _Lines, column: str | None, path: Path) -> Iterator[str]:
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _read_json_lines(lines, column, path)
    if suffix == ".json":
        raise InvalidValueError(f"'{path}' is JSON; save it as .jsonl, with one record a line")
    if suffix in (".csv", ".tsv") or column is not None:
        return _read_table(lines, "\t" if suffix == ".tsv" else ",", column, path)
    return iter(lines)


def stream_texts(path: Path, column: str | None = None) -> Iterator[str]:
    """The suffix decides: .csv and .tsv have a header, .jsonl has records, the rest are lines."""
    try:
        with ExitStack() as stack:
            lines = _Lines(_open(path, stack), path)
            yield from _read(lines, column, path)
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror}") from None
    except UnicodeDecodeError as error:
        raise InvalidValueError(
            f"'{path}' is not {error.encoding.upper()} throughout; save it as UTF-8"
        ) from None


def read_texts(path: Path, column: str | None = None) -> list[str]:
    return list(stream_texts(path, column))
