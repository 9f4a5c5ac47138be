"""A text from each line of JSON."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from samebits._base.arrays import as_text
from samebits._base.errors import InvalidValueError
from samebits._base.lines import Lines
from samebits.data.texts.columns import choose_column


def is_json_object(line: str) -> bool:
    try:
        return isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


@dataclass
class JsonLines:
    lines: Lines
    column: str | None
    path: Path

    def __iter__(self) -> Iterator[str]:
        for number, line in enumerate(self.lines, 1):
            if line.strip():
                yield self._text_in(line, f"'{self.path}', line {number},")

    def _text_in(self, line: str, where: str) -> str:
        try:
            record = json.loads(line)
        except (ValueError, RecursionError) as error:
            reason = getattr(error, "msg", error)  # without a line number of its own
            raise InvalidValueError(
                f"{where} is not one whole JSON record ({reason}); JSON Lines has one on each "
                "line, with no brackets around them and no commas between"
            ) from None
        if isinstance(record, dict):
            record = list(record.values())[choose_column(list(record), self.column, where)]
        if not isinstance(record, str):
            raise InvalidValueError(f"{where} holds {json.dumps(record)[:40]} in place of a text")
        return as_text(record, where)
