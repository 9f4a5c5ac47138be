"""Reads the arrays of an .npz or .npy file, whole or a few rows at a time, and writes .npz."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import IO, BinaryIO

import numpy as np
from numpy.lib import format as npy

from samebits._base.arrays import Array
from samebits._base.errors import InvalidValueError
from samebits._base.files import reading

_DAMAGE = (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error)
# Arrays are read in pieces, so that a header with a false size cannot exhaust the memory.
_PIECE_BYTES = 2**24


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        with reading(path):
            yield
    except _DAMAGE as error:
        raise InvalidValueError(
            f"'{path}' is not an .npz file of named arrays, as numpy.savez writes, or an .npy "
            f"file of one: {error}"
        ) from None


class StoredArray:
    """An array in a file, whose rows are read once, in order."""

    def __init__(self, file: IO[bytes], path: Path) -> None:
        self._file, self._path = file, path
        is_first_version = npy.read_magic(file) == (1, 0)
        read_header = npy.read_array_header_1_0 if is_first_version else npy.read_array_header_2_0
        self.shape, self._is_fortran, self.dtype = read_header(file)
        if self.dtype.hasobject:
            raise ValueError("it holds pickled objects, which can run code and are never read")
        if min(self.shape, default=0) < 0:
            raise ValueError(f"an array has the shape {list(self.shape)}")

    def _read(self, shape: tuple[int, ...]) -> Array:
        size = math.prod(shape) * self.dtype.itemsize
        data = bytearray()
        with _reading(self._path):
            while len(data) < size:
                piece = self._file.read(min(size - len(data), _PIECE_BYTES))
                if not piece:
                    raise EOFError("it ends inside an array")
                data += piece
            return np.frombuffer(data, self.dtype).reshape(shape)

    def whole(self) -> Array:
        return self._read(self.shape[::-1]).T if self._is_fortran else self._read(self.shape)

    def batches(self, rows: int) -> Iterator[Array]:
        # In Fortran's order a row is spread over the whole file.
        whole = self.whole() if self._is_fortran else None
        for start in range(0, self.shape[0], rows):
            count = min(rows, self.shape[0] - start)
            yield self._read((count, *self.shape[1:])) if whole is None else whole[start:][:count]


@contextmanager
def open_arrays(path: Path) -> Iterator[dict[str, StoredArray]]:
    with ExitStack() as stack:
        with _reading(path):
            if path.suffix.lower() == ".npy":
                files: dict[str, IO[bytes]] = {path.stem: stack.enter_context(path.open("rb"))}
            else:
                archive = stack.enter_context(zipfile.ZipFile(path))
                files = {
                    name.removesuffix(".npy"): stack.enter_context(archive.open(name))
                    for name in archive.namelist()
                    if name.endswith(".npy")
                }
            arrays = {name: StoredArray(file, path) for name, file in files.items()}
        yield arrays


def read_arrays(path: Path) -> dict[str, Array]:
    with open_arrays(path) as arrays:
        return {name: array.whole() for name, array in arrays.items()}


def read_one_array(path: Path) -> Array:
    with open_arrays(path) as arrays:
        if len(arrays) != 1:
            raise InvalidValueError(f"'{path}' holds {len(arrays)} arrays; it must hold one")
        return next(iter(arrays.values())).whole()


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """Like numpy.savez, but takes any names and writes no time, so the bytes are reproducible."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)
