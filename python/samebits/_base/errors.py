"""The exceptions. Each derives from Error and, where one fits, from the matching built-in."""


class Error(Exception):
    """The base of everything that samebits raises on bad input."""


class ModelError(Error):
    """A model is missing, malformed, or needs something that samebits lacks."""


class InvalidValueError(Error, ValueError):
    """An argument has the right type and a wrong value."""


class InvalidTypeError(Error, TypeError):
    """An argument has the wrong type or dtype."""


class FileError(Error, OSError):
    """A file could not be read or written."""


class InvalidIndexError(InvalidValueError, IndexError):
    """An index does not fit the tensor."""
