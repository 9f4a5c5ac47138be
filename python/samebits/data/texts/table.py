"""A text from each row of a CSV or TSV file."""

import csv
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from samebits._base.errors import InvalidValueError, log
from samebits._base.lines import Lines
from samebits.data.texts.columns import choose_column, matches

_SEPARATORS = ",;\t|"
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?', re.IGNORECASE)  # a first line that Excel reads
_QUOTED = re.compile(r'"([^"]|"")*"')
_EMPTY_ROW = re.compile(rf'[\s"{_SEPARATORS}]*')
_LONGEST_FIELD = 2**31 - 1
_MOST_TITLE_LINES = 20
# A title, or a label and its value.
_MOST_TITLE_FIELDS = 2


class _Header(NamedTuple):
    lines_above: int
    separator: str
    names: list[str]


def _filled(row: Sequence[str]) -> int:
    return sum(bool(field.strip()) for field in row)


def _first_rows(lines: Sequence[str], start: int, separator: str) -> Iterator[_Header]:
    """The rows that are not blank, each as a possible header."""
    rows = csv.reader((line + "\n" for line in lines[start:]), delimiter=separator)
    above = start
    with suppress(csv.Error):  # reported when the rows are read
        for row in rows:
            if _filled(row):
                yield _Header(above, separator, row)
            above = start + rows.line_num


def _may_follow_titles(header: _Header, above: Sequence[_Header]) -> bool:
    """Whether the rows above can be titles: they are narrow, and narrower or set apart from it."""
    above = [row for row in above if not row.names[0].startswith("# ")]
    widest = max((_filled(row.names) for row in above), default=0)
    if widest > _MOST_TITLE_FIELDS or not all(row.names[0].strip() for row in above):
        return False
    return widest < _filled(header.names) or header.lines_above > above[-1].lines_above + 1


def _find_header(lines: Sequence[str], usual: str, column: str | None, path: Path) -> _Header:
    """The first row that names the column. The separator is the usual one if that fits."""
    declared = _DECLARED_SEPARATOR.fullmatch(lines[0]) if lines else None
    separators = declared[1] if declared else usual + _SEPARATORS
    tables = [list(_first_rows(lines, int(bool(declared)), each)) for each in separators]
    if not all(tables):
        raise InvalidValueError(
            f"'{path}' is empty; a table starts with a line that names its columns"
        )
    found = [
        row
        for rows in tables
        for at, row in enumerate(rows)
        if column is not None and matches(row.names, column) and _may_follow_titles(row, rows[:at])
    ]
    if not found:
        return next((rows[0] for rows in tables if len(rows[0].names) > 1), tables[0][0])
    first = min(found, key=lambda row: row.lines_above)
    for later in found:
        is_wider = _filled(first.names) == 1 < _filled(later.names)
        if is_wider and first.names[0].strip() and not matches(later.names[:1], column or ""):
            raise InvalidValueError(
                f"lines {first.lines_above + 1} and {later.lines_above + 1} of '{path}' could "
                f"each be the header that names '{column}'; remove the title, or quote the texts"
            )
    return first


def _may_be_title(name: str, below: Sequence[str]) -> bool:
    if name.startswith(("#", "```")):
        return True
    reach = len(below) - 1 if " " in name.strip() else 1
    return any(_EMPTY_ROW.fullmatch(line) for line in below[:reach])


def _is_unquoted_tsv(lines: Iterable[str]) -> bool:
    """Many TSV files use no quoting. Then each line is a record, and quotation marks are text."""
    widths = set()
    has_stray_quote = False
    for fields in (line.split("\t") for line in lines if line):
        widths.add(len(fields))
        has_stray_quote |= any(f.startswith('"') and not _QUOTED.fullmatch(f) for f in fields)
    return len(widths) == 1 and has_stray_quote


class Table:
    def __init__(self, lines: Lines, usual_separator: str, column: str | None, path: Path) -> None:
        csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_FIELD))
        self._lines, self._path = lines, path
        start = list(islice(lines, _MOST_TITLE_LINES + 1))
        self._header = above, separator, names = _find_header(start, usual_separator, column, path)
        self._index = choose_column(names, column, f"'{path}'")
        self._is_unquoted = separator == "\t" and _is_unquoted_tsv(islice(lines, above, None))
        self._noted: set[str] = set()
        self._advice = (
            f"put a text that holds {separator!r} or a quotation mark in quotation marks, and "
            "double those inside it" + ", or name the column with --column" * (column is None)
        )
        if column is None and _may_be_title(names[self._index], start[above + 1 :]):
            raise InvalidValueError(
                f"{names[self._index]!r} in '{path}' could be a title or the header; "
                "name the column with --column"
            )
        if column is None or above:
            shown = separator.join(names)
            log.warning("taking line %d of '%s', %r, as its header", above + 1, path, shown)

    def _note_once(self, oddity: str, line: int) -> None:
        if oddity not in self._noted:
            self._noted.add(oddity)
            log.warning(
                "line %d of '%s' has %s; it and any like it are records", line, self._path, oddity
            )

    def __iter__(self) -> Iterator[str]:
        above, separator, names = self._header
        rows = csv.reader(
            (line + "\n" for line in islice(self._lines, above, None)),
            delimiter=separator,
            quoting=csv.QUOTE_NONE if self._is_unquoted else csv.QUOTE_MINIMAL,
            skipinitialspace=len(names) > 1 and all(name[:1] == " " for name in names[1:]),
            strict=True,
        )
        try:
            for row in islice(rows, 1, None):
                if len(names) > 1 and len(row) <= 1 and not _filled(row):
                    continue  # a blank line is not a record, unless a record has only one field
                if row and (len(row) <= self._index or any(row[len(names) :])):
                    raise csv.Error(f"it has {len(row)} fields, and the header has {len(names)}")
                text = row[self._index] if row else ""
                # Perhaps a row of totals, or half of a text whose line break was not quoted.
                if not text.strip() or len(row) < len(names):
                    oddity = "too few fields" if text.strip() else "no text"
                    self._note_once(oddity, above + rows.line_num)
                yield text
        except csv.Error as error:
            raise InvalidValueError(
                f"'{self._path}', line {above + rows.line_num}: {error}; {self._advice}"
            ) from None
