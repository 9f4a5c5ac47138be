"""Jinja's sandbox, with the tags, filters and functions that transformers gives a chat template."""

import json
from functools import lru_cache
from typing import Any, NoReturn

from jinja2 import Template, nodes
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from samebits._base.errors import InvalidValueError


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's text for training. Here it is only a scope."""

    tags = {"generation"}  # noqa: RUF012 (Jinja declares it as an instance's attribute)

    def parse(self, parser: Parser) -> nodes.Node:
        line = parser.stream.expect("name:generation").lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.Scope(body, lineno=line)


class _PublicNamespace(Namespace):
    """Takes no name such as __html__, by which a template could pose as another kind of object."""

    def __init__(self, /, *pairs: Any, **values: Any) -> None:
        super().__init__()
        for name, value in dict(*pairs, **values).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"a namespace's attribute {name!r} is unsafe")
        super().__setitem__(name, value)


class _DictMaker:
    """Stands for `dict`, so that a template cannot reach the type and its unbound methods."""

    fromkeys = dict.fromkeys

    def __call__(self, /, *pairs: Any, **values: Any) -> dict[Any, Any]:
        return dict(*pairs, **values)


def _raise_exception(message: str) -> NoReturn:
    raise InvalidValueError(f"the model's chat template refuses these messages: {message}")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: int | str | None = None,
    separators: tuple[str, str] | None = None,
    sort_keys: bool = False,
) -> str:
    """Replaces Jinja's tojson filter, which would escape HTML and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


_SANDBOX = ImmutableSandboxedEnvironment(
    trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
)
_SANDBOX.filters["tojson"] = _to_json
_SANDBOX.globals.update(
    raise_exception=_raise_exception, namespace=_PublicNamespace, dict=_DictMaker()
)


@lru_cache(maxsize=16)
def compiled(source: str) -> Template:
    return _SANDBOX.from_string(source)
