"""Decodes text files, whole or line by line."""

import codecs
import io
import re
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO

from samebits._base.errors import InvalidValueError

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)
_UNDECODED = re.compile("[\ud800-\udfff]")
_PIECE = 2**16


def _encoding_of(start: bytes) -> str:
    """The encoding that the byte order mark names. Python's codec drops any mark but UTF-8's."""
    return next((name for mark, name in _BYTE_ORDER_MARKS if start.startswith(mark)), "utf-8")


def decode(data: bytes) -> str:
    """A whole file's text, with no byte order mark and with LF for each line end."""
    return io.TextIOWrapper(io.BytesIO(data), _encoding_of(data)).read().removeprefix("\ufeff")


class Lines:
    """A file's lines, without their ends. Each iteration starts again from the first."""

    def __init__(self, file: BinaryIO, path: Path) -> None:
        encoding, self._path = _encoding_of(file.read(4)), path
        # Invalid UTF-8 is let through here, so that __iter__ can report the line's number.
        errors = "surrogateescape" if encoding == "utf-8" else "strict"
        self._text = io.TextIOWrapper(file, encoding, errors, newline="\n")
        self._text.seek(0)
        # A lone CR ends lines only in a file that has no other line ends.
        has_lf = any("\n" in piece for piece in iter(partial(self._text.readline, _PIECE), ""))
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
                    f"'{self._path}' has a NUL byte at line {number}; save it as UTF-8 text"
                )
            if line:
                yield line.removesuffix("\r\n").removesuffix(self._end)
