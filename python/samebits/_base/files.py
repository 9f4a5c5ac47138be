"""Names files in errors, and writes them so that a failure leaves the old ones in place."""

import errno
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from samebits._base.errors import FileError, InvalidValueError

FULL_DISK_ERRNOS = (errno.ENOSPC, errno.EDQUOT)


def is_full_disk(error: BaseException) -> bool:
    return isinstance(error, OSError) and error.errno in FULL_DISK_ERRNOS


def full_disk_behind(error: Exception) -> OSError | None:
    """Libraries in Rust or C++ raise errors of their own, which quote the system's words."""
    for number in FULL_DISK_ERRNOS:
        if getattr(error, "errno", None) == number or os.strerror(number) in str(error):
            return OSError(number, os.strerror(number))
    return None


def reason_of(error: OSError) -> str:
    if isinstance(error, FileError):
        return error.reason
    words = error.strerror or str(error)
    return f"the disk is full ({words})" if is_full_disk(error) else words


@contextmanager
def reading(source: Path) -> Iterator[None]:
    """Reports any OSError in the block as a failure to read `source`."""
    try:
        yield
    except OSError as error:
        raise FileError.cannot("read", source, reason_of(error)) from None


@contextmanager
def writing(target: Path) -> Iterator[None]:
    """Reports a failed write in the block under the name `target`, not a temporary file's."""
    try:
        yield
    except OSError as error:
        if isinstance(error, FileError) and error.action == "read":
            raise
        raise FileError.cannot("write", target, reason_of(error)) from None


@contextmanager
def staging_folder(target: Path) -> Iterator[Path]:
    """A temporary folder from which files can be renamed to `target`, or into it."""
    with writing(target):
        parent = next(folder for folder in (target, *target.absolute().parents) if folder.is_dir())
        # A name below a folder that does not exist yet would fail only after all the work.
        longest = os.pathconf(parent, "PC_NAME_MAX")
        if any(0 < longest < len(os.fsencode(name)) for name in target.parts):
            raise OSError(errno.ENAMETOOLONG, os.strerror(errno.ENAMETOOLONG))
        folder = tempfile.TemporaryDirectory(prefix=".samebits-", dir=parent)
        try:
            yield Path(folder.name)
        finally:
            with uninterrupted():
                folder.cleanup()


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Delays Ctrl-C and SIGTERM until the block ends."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (signal.SIGINT, signal.SIGTERM)
        if is_main and signal.getsignal(number) is not None
    }
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        if received:
            signal.raise_signal(received[0])


def sync(file: BinaryIO) -> None:
    file.flush()
    os.fsync(file.fileno())


def check_replaceable(path: Path) -> None:
    with writing(path):  # even looking fails if the name is too long
        if path.exists() and not path.is_file():
            raise FileError.cannot("write", path, "it exists and is not a regular file")


def check_not_an_input(output: Path, *inputs: Path) -> None:
    for path in inputs:
        with suppress(OSError):  # whoever reads or writes that path reports it
            if output.samefile(path):
                raise InvalidValueError(f"the output '{output}' is also an input; choose another")


def publish(targets: Mapping[Path, Path]) -> None:
    """Renames each staged file to its target, in order, after every step that may fail."""
    for staged, target in targets.items():
        check_replaceable(target)
        with staged.open("rb") as file:
            sync(file)
        if target.exists():
            shutil.copymode(target, staged)
        target.parent.mkdir(parents=True, exist_ok=True)
    with uninterrupted():
        for staged, target in targets.items():
            staged.replace(target)


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it is complete."""
    check_replaceable(path)
    with staging_folder(path) as folder:
        with (folder / path.name).open("wb") as file:
            yield file
        publish({folder / path.name: path})
