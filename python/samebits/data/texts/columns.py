"""Finds the column that the user names, whatever its letter case."""

from collections.abc import Sequence

from samebits._base.errors import InvalidValueError


def matches(names: Sequence[str], column: str) -> list[int]:
    exact = [index for index, name in enumerate(names) if name == column]
    wanted = column.strip().casefold()
    return exact or [i for i, name in enumerate(names) if name.strip().casefold() == wanted]


def choose_column(names: Sequence[str], column: str | None, where: str) -> int:
    named = [index for index, name in enumerate(names) if name.strip() or len(names) == 1]
    found = named if column is None else matches(names, column)
    if len(found) == 1:
        return found[0]
    listed = ", ".join(repr(name) for name in names)
    if column is None:
        raise InvalidValueError(f"{where} has the columns {listed}; choose one with --column")
    problem = "more than one" if found else "no"
    raise InvalidValueError(f"{where} has {problem} column '{column}'; its columns are {listed}")
