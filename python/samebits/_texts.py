"""Reads texts from a file: one for each line, row or record, empty ones included."""

import codecs
import csv
import io
import json
import logging
import re
import sys
from pathlib import Path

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


def _decode(path: Path) -> str:
    try:
        data = sys.stdin.buffer.read() if str(path) == "-" else path.read_bytes()
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror}") from None
    encoding = next((name for mark, name in _BYTE_ORDER_MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding).removeprefix("\ufeff")
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidValueError(
            f"'{path}' is not {encoding.upper()} at line {line}; save it as UTF-8"
        ) from None
    if "\0" in text:
        raise InvalidValueError(f"'{path}' holds NUL bytes, so it is not text; save it as UTF-8")
    # A lone CR ends lines only in a file that has no other line ends.
    return text.replace("\r\n", "\n") if "\n" in text else text.replace("\r", "\n")


def _lines(text: str) -> list[str]:
    # Not splitlines(), which also splits at characters that may stand inside a text.
    return text.removesuffix("\n").split("\n") if text else []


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


def _find_separator(text: str, usual: str, column: str | None) -> str:
    """The usual separator, unless the header shows another."""
    header = text.partition("\n")[0]
    for separator in usual + _SEPARATORS:
        names = next(csv.reader([header], delimiter=separator), [])
        if len(names) > 1 if column is None else _matches(names, column):
            return separator
    return usual


def _is_unquoted_tsv(text: str) -> bool:
    """Many TSV files use no quoting. Then each line is a record, and quotation marks are text."""
    lines = [line.split("\t") for line in _lines(text) if line]
    fields = [field for line in lines for field in line if field.startswith('"')]
    return len({len(line) for line in lines}) == 1 and not all(
        _QUOTED.fullmatch(field) for field in fields
    )


def _read_table(text: str, usual_separator: str, column: str | None, path: Path) -> list[str]:
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    separator = _find_separator(text, usual_separator, column)
    is_plain = separator == "\t" and _is_unquoted_tsv(text)
    rows = csv.reader(
        io.StringIO(text),
        delimiter=separator,
        quoting=csv.QUOTE_NONE if is_plain else csv.QUOTE_MINIMAL,
        strict=True,
    )
    texts = []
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
            texts.append(row[index] if row else "")
    except csv.Error as error:
        raise InvalidValueError(
            f"'{path}', line {rows.line_num}: {error}; put a text that holds {separator!r} or a "
            "quotation mark in quotation marks, and double those inside it"
        ) from None
    return texts


def _read_json_lines(text: str, column: str | None, path: Path) -> list[str]:
    texts = []
    for number, line in enumerate(_lines(text), 1):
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
        texts.append(record)
    return texts


def read_texts(path: Path, column: str | None = None) -> list[str]:
    """The suffix decides: .csv and .tsv have a header, .jsonl has records, the rest are lines."""
    text = _decode(path)
    suffix = path.suffix.lower()
    if suffix in (".jsonl", ".ndjson"):
        return _read_json_lines(text, column, path)
    if suffix == ".json":
        raise InvalidValueError(f"'{path}' is JSON; save it as .jsonl, with one record a line")
    if suffix in (".csv", ".tsv") or column is not None:
        return _read_table(text, "\t" if suffix == ".tsv" else ",", column, path)
    return _lines(text)
