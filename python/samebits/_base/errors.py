"""The exceptions, and the checks that raise the commonest ones.

Each exception derives from Error and, where one fits, from the matching built-in.
"""

import logging
from collections.abc import Collection
from typing import Any

# For what the user should know, but is no error.
log = logging.getLogger("samebits")


class Error(Exception):
    """The base of everything that samebits raises on bad input.

    The attributes are the parts of a message such as "cannot load 'x.onnx': in a Conv node, ...",
    so that no caller has to parse one. A part that the error does not hold apart is "".

    action: what could not be done with a file: "read", "write" or "load".
    path: that file.
    node: the graph's node in which the error arose.
    reason: the rest of the message.
    """

    def __init__(
        self, *args: object, action: str = "", path: str = "", node: str = "", reason: str = ""
    ) -> None:
        super().__init__(*args)
        self.action, self.path, self.node, self.reason = action, path, node, reason or str(self)


class ModelError(Error):
    """A model is missing, malformed, or needs something that samebits lacks."""


class InvalidValueError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class FileError(Error, OSError):
    """A file could not be read or written."""

    @classmethod
    def cannot(cls, action: str, path: object, reason: str) -> "FileError":
        message = f"cannot {action} '{path}': {reason}"
        return cls(message, action=action, path=str(path), reason=reason)


class OutOfMemoryError(Error, MemoryError):
    """The system refused an allocation."""


class InvalidIndexError(InvalidValueError, IndexError):
    """An index does not fit the tensor."""


def check_type(name: str, value: object, kind: Any, wanted: str) -> None:
    if not isinstance(value, kind):
        raise InvalidTypeError(f"{name} is {type(value).__name__}; it must be {wanted}")


def check_value(name: str, value: object, is_allowed: object, wanted: str) -> None:
    if not is_allowed:
        shown = repr(value) if isinstance(value, str) else value
        raise InvalidValueError(f"{name} is {shown}; it must be {wanted}")


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    is_known = isinstance(value, str) and value in choices
    check_value(name, value, is_known, f"one of {', '.join(choices)}")
