"""The public names, arguments and options are a contract.

After adding one on purpose: python tests/python/test_surface.py > tests/data/python-surface.txt
"""

import dataclasses
import importlib
import inspect
import re
import typing
from pathlib import Path

import typer

from samebits.cli._commands import app
from samebits.quantizer.reports.report import Layer, Output, Report
from samebits.tasks.reply import Completion

MODULES = [
    "samebits",
    *(f"samebits.{name}" for name in ("onnx_backend", "torch", "jax", "ray", "serve")),
]


def signature_of(function):
    """Without the annotations, whose spelling depends on the versions of Python and NumPy."""
    signature = inspect.signature(function)
    plain = [each.replace(annotation=each.empty) for each in signature.parameters.values()]
    return signature.replace(parameters=plain, return_annotation=signature.empty)


def describe_class(name, kind):
    if issubclass(kind, Exception):
        yield f"{name} < {kind.__base__.__name__}"
        return
    yield f"{name}{signature_of(kind.__init__)}"
    for member, value in inspect.getmembers(kind):
        if not member.startswith("_") or member in ("__call__", "__getitem__", "__len__"):
            if inspect.isroutine(value):
                yield f"{name}.{member}{signature_of(value)}"
            elif isinstance(value, property):
                yield f"{name}.{member}"


def python_surface():
    for module in map(importlib.import_module, MODULES):
        for name in module.__all__:
            value, full_name = getattr(module, name), f"{module.__name__}.{name}"
            if inspect.isclass(value):
                yield from describe_class(full_name, value)
            elif callable(value):
                yield f"{full_name}{signature_of(value)}"
    for kind in (Report, Output, Layer, Completion):
        yield f"{kind.__name__}: {' '.join(field.name for field in dataclasses.fields(kind))}"


def command_surface():
    for name, command in typer.main.get_command(app).commands.items():
        for option in command.params:
            spelling = "/".join(option.opts + option.secondary_opts)
            hint = typing.get_type_hints(inspect.unwrap(command.callback))[option.name]
            choices = re.findall(r"'([\w-]+)'", str(hint)) if "Literal" in str(hint) else []
            kind = "|".join(choices) or option.param_type_name
            default = "required" if option.required else f"= {option.default}"
            yield f"samebits {name} {spelling} ({kind}) {default}"


def test_the_surface_is_the_stored_one():
    stored = Path(__file__).parents[1] / "data/python-surface.txt"
    assert [*python_surface(), *command_surface()] == stored.read_text().splitlines()


def test_every_option_has_help():
    for name, command in typer.main.get_command(app).commands.items():
        assert command.help and all(option.help for option in command.params), name


if __name__ == "__main__":
    print(*python_surface(), *command_surface(), sep="\n")
