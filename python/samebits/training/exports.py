"""What both frameworks' exports share."""

import warnings
from pathlib import Path

from samebits._base.errors import ModelError, check_type
from samebits.runtime.session import Session

# What export_traced, in convert/layer_writer.h, expects of a framework's file.
OPSET = 21
STAND_IN_DOMAIN, STAND_IN = "samebits_export", "Layer"


def check_names(keyword: str, names: object) -> None:
    check_type(keyword, names, list | tuple | None, "a list of strings")
    for index, name in enumerate(names if isinstance(names, list | tuple) else ()):
        check_type(f"{keyword}[{index}]", name, str, "a string")


def without_cropping(before: int, after: int, stride: int) -> tuple[tuple[int, int], int]:
    """A convolution's padding with no negative end, and how many of the first outputs to drop then.

    Cropping the input instead would change its range.
    """
    own = before % stride if before < 0 else before
    return (own, max(after, 0)), (own - before) // stride


def warn_unless_runnable(path: Path) -> None:
    try:
        Session(path, threads=1)
    except ModelError as error:
        warnings.warn(f"the file is written, but Session cannot run it: {error}", stacklevel=3)
