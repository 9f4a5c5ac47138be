"""Reads and writes rules.toml, which has a [[rule]] table for each Rule."""

import dataclasses
import difflib
import json
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from samebits import _core
from samebits._base.errors import Error, InvalidValueError, check_value
from samebits._base.files import reading
from samebits._base.lines import decode
from samebits.rules.rule import Rule

_KEYS = [field.name for field in dataclasses.fields(Rule)]
WEIGHT_FORMATS = tuple(
    name for found in _core.weight_formats() for name in (found.name, found.alias) if name
)
_QTYPES = {"weight_qtype": WEIGHT_FORMATS, "act_qtype": ("int8", "uint8")}


def _refuse_unknown(keys: Iterable[str], known: list[str], where: str) -> None:
    for key in keys:
        if key not in known:
            close = difflib.get_close_matches(key.lower(), known, 1)
            hint = f"did you mean '{close[0]}'? The" if close else "the"
            raise InvalidValueError(
                f"{where} has the unknown key '{key}'; {hint} keys are {', '.join(known)}"
            )


def _value(key: str, value: Any) -> Any:
    """A file spells None as 'float', and has only the types that a model's layers take."""
    if key in ("act_static_scale", "rotate"):
        check_value(key, value, isinstance(value, bool), "true or false, without quotes")
    if key not in _QTYPES:
        return value
    allowed = ", ".join(map(repr, _QTYPES[key]))
    check_value(key, value, value in (*_QTYPES[key], "float"), f"{allowed} or 'float'")
    return None if value == "float" else value


def _rule(table: dict[str, Any], where: str) -> Rule:
    _refuse_unknown(table, _KEYS, where)
    try:
        return Rule(**{key: _value(key, value) for key, value in table.items()})
    except Error as error:
        raise InvalidValueError(f"in {where}, {error}") from None


def read_rules(path: Path) -> list[Rule]:
    with reading(path):
        data = path.read_bytes()
    try:
        content = tomllib.loads(decode(data))
    except (ValueError, RecursionError) as error:
        hint = "; put an expression with a backslash in single quotes" * ("'\\'" in str(error))
        raise InvalidValueError(f"'{path}' is not a TOML file: {error}{hint}") from None
    _refuse_unknown(content, ["rule"], f"'{path}'")
    tables = content.get("rule")
    if not isinstance(tables, list) or not all(isinstance(table, dict) for table in tables):
        raise InvalidValueError(f"'{path}' has no rule; each one starts with a line [[rule]]")
    return [_rule(table, f"rules[{index}] of '{path}'") for index, table in enumerate(tables)]


def _toml(value: Any) -> str:
    if isinstance(value, str) and value.isprintable() and "'" not in value:
        return f"'{value}'"
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")


def rules_text(rules: Iterable[Rule]) -> str:
    lines = ["# With the same model, data and cures, these rules give the same bytes."]
    for rule in rules:
        options = {"module_path": rule.module_path, "weight_qtype": "float"}
        options |= rule._changed_options()
        lines += ["", "[[rule]]", *(f"{key} = {_toml(value)}" for key, value in options.items())]
    return "\n".join(lines) + "\n"
