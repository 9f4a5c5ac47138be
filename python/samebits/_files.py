"""Reads arrays, and writes files so that a failure leaves the old ones in place."""

import os
import shutil
import tempfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

import numpy as np

from samebits._arrays import Array
from samebits._errors import FileError, InvalidValueError


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A temporary folder from which files can be renamed to `target`, or into it."""
    try:
        parent = next(folder for folder in (target, *target.absolute().parents) if folder.is_dir())
        with tempfile.TemporaryDirectory(prefix=".samebits-", dir=parent) as name:
            yield Path(name)
    except OSError as error:
        if str(error).startswith("cannot read"):
            raise
        reason = error.strerror or str(error).rpartition("': ")[2]
        raise FileError(f"cannot write '{target}': {reason}") from None


def check_replaceable(path: Path) -> None:
    if path.exists() and not path.is_file():
        raise FileError(f"cannot write '{path}': it exists and is not a regular file")


def check_not_an_input(output: Path, *inputs: Path) -> None:
    if output.exists() and any(path.exists() and output.samefile(path) for path in inputs):
        raise InvalidValueError(f"the output '{output}' is also an input; choose another")


def publish(staged: Path, target: Path) -> None:
    check_replaceable(target)
    if target.exists():
        shutil.copymode(target, staged)
    target.parent.mkdir(parents=True, exist_ok=True)
    staged.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    check_replaceable(path)
    with staging_folder(path) as folder:
        with (folder / path.name).open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        publish(folder / path.name, path)


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with path.open("rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError("it is not a whole zip archive")
            file.seek(0)
            with np.load(file, allow_pickle=False) as archive:
                return {name: archive[name] for name in archive.files}
    except OSError as error:
        raise FileError(f"cannot read '{path}': {error.strerror or error}") from None
    except (ValueError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error) as error:
        raise InvalidValueError(
            f"'{path}' is not an .npz file of named arrays, as numpy.savez writes: {error}"
        ) from None


def write_arrays(file: BinaryIO, arrays: Mapping[str, Array]) -> None:
    """As numpy.savez, but for any names, and with no time stamp: equal arrays, equal files."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays.items():
            with archive.open(zipfile.ZipInfo(f"{name}.npy"), "w", force_zip64=True) as member:
                np.save(member, array)
