"""The exceptions. Each derives from Error and, where one fits, from the matching built-in."""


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


class InvalidIndexError(InvalidValueError, IndexError):
    """An index does not fit the tensor."""
