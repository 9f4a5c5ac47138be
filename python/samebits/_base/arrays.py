"""Turns callers' arguments into what the core takes, or says why that cannot be done."""

import operator
import os
import re
from collections.abc import Mapping, Set
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from samebits import _core
from samebits._base.errors import InvalidTypeError, InvalidValueError, check_type

Array = npt.NDArray[Any]
PathArgument = str | os.PathLike[str]

_PLAIN_DTYPES = frozenset(np.dtype(code) for code in "?bBhHiIlLqQefd")


def _from_dlpack(value: Any, name: str) -> Array:
    if getattr(value, "requires_grad", False):
        value = value.detach()
    try:
        return np.from_dlpack(value)
    except (BufferError, RuntimeError, TypeError, ValueError) as error:
        try:
            return _core.to_numpy(value)  # NumPy refuses bfloat16; the core widens it
        except TypeError:
            raise InvalidTypeError(
                f"{name} cannot be read as a plain array on the CPU: {error}"
            ) from None


def as_array(value: Any, name: str) -> Array:
    """A NumPy array of numbers in native byte order. bfloat16 is widened, which is exact."""
    if (
        type(value) is np.ndarray
        and value.dtype in _PLAIN_DTYPES
        and value.ndim <= _core.MAX_RANK
        and value.flags.aligned
    ):
        return value
    if not isinstance(value, np.ndarray) and hasattr(value, "__dlpack__"):
        value = _from_dlpack(value, name)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        kind = InvalidValueError if isinstance(error, ValueError) else InvalidTypeError
        raise kind(f"{name} cannot be read as an array: {error}") from None
    if array.dtype.kind == "V" and array.dtype.name == "bfloat16":
        array = array.astype(np.float32)
    if array.dtype.kind not in "fiub" or array.dtype.itemsize > 8:
        held = type(value).__name__ if array.dtype.kind == "O" else array.dtype
        raise InvalidTypeError(f"{name} is {held}; it must be an array of real numbers")
    if array.ndim > _core.MAX_RANK:
        raise InvalidValueError(
            f"{name} has {array.ndim} axes; at most {_core.MAX_RANK} are allowed"
        )
    if not (array.dtype.isnative and array.flags.aligned):
        array = array.astype(array.dtype.newbyteorder("="))
    return array


def as_floats(value: Any, name: str) -> Array:
    """Like as_array, but a list of whole numbers counts as floats, since a list has no dtype."""
    array = as_array(value, name)
    return array if hasattr(value, "dtype") else array.astype(np.float64)


def as_integers(value: Any, name: str) -> Array:
    """Like as_array, but an empty list counts as integers."""
    array = as_array(value, name)
    return array.astype(np.int64) if array.size == 0 and array.dtype.kind == "f" else array


def as_float(value: Any, name: str) -> float:
    array = as_array(value, name)
    if array.ndim != 0:
        raise InvalidTypeError(f"{name} is {value!r}; it must be a number")
    return float(array)


def as_int(value: Any, name: str) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise InvalidTypeError(f"{name} is {value!r}; it must be an integer") from None
    if not -(2**63) <= number < 2**63:
        raise InvalidValueError(f"{name} is {number}, which does not fit in 64 bits")
    return number


def as_optional_int(value: Any, name: str) -> int | None:
    return None if value is None else as_int(value, name)


def as_bytes(value: Any, name: str) -> int:
    """A size: a number of bytes, or a text such as 500MB or 1.5GiB."""
    if not isinstance(value, str):
        return as_int(value, name)
    found = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) ?(?:([kmgt])(i?))?b?", value.strip().lower())
    if found is None:
        raise InvalidValueError(f"{name} is {value!r}; it must be a size, such as 500MB or 4GB")
    unit = (1024 if found[3] else 1000) ** " kmgt".index(found[2] or " ")
    return as_int(int(float(found[1]) * unit), name)


def as_flag(value: Any, name: str) -> bool:
    try:
        return bool(value)
    except (ValueError, RuntimeError):  # as NumPy and PyTorch refuse an array
        raise InvalidTypeError(f"{name} is an array; it must be True or False") from None


def as_text(value: Any, name: str) -> str:
    if not isinstance(value, str):
        raise InvalidTypeError(f"{name} is {value!r}; it must be a string")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise InvalidValueError(
            f"{name} has a lone surrogate at position {error.start}, so it is not Unicode"
        ) from None
    return value


def as_list(value: Any, name: str, of: str) -> list[Any]:
    # A set is refused because it has no order for the results to follow.
    if isinstance(value, str | bytes | Set | Mapping) or not np.iterable(value):
        raise InvalidTypeError(f"{name} is {type(value).__name__}; it must be a list of {of}")
    return list(value)


def as_path(value: Any, name: str) -> Path:
    check_type(name, value, str | os.PathLike, "a string or a path")
    text = os.fsdecode(value)
    try:
        data = os.fsencode(text)
    except UnicodeEncodeError as error:
        raise InvalidValueError(f"{name} is {text!r}, which is not a path: {error}") from None
    if b"\0" in data:
        raise InvalidValueError(f"{name} is {text!r}; a path cannot hold NUL")
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path's method raises on ~nobody)
