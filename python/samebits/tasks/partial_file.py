"""A job's output, which grows in a folder beside its place, and survives a kill at any moment.

The file `rows` gets its header last, so no reader takes an unfinished .npy file for an array.
`state.json` is replaced after the rows that it counts are on the disk. See docs/formats.md.
"""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

from samebits._base.errors import FileError, InvalidValueError, log
from samebits._base.files import check_replaceable, publish, sync, uninterrupted, writing

# All that decides the rows' bytes, by the names that a refusal to resume gives.
Identity = Mapping[str, Any]

_FORMAT_VERSION = 1
_ROWS, _STATE, _NEXT_STATE = "rows", "state.json", "state.next"
_PIECE_BYTES = 2**20


def _checksum(state: Mapping[str, Any]) -> str:
    return hashlib.sha256(json.dumps(state, sort_keys=True).encode()).hexdigest()


class PartialFile:
    def __init__(self, folder: Path, file: BinaryIO, identity: Identity) -> None:
        self._folder, self._file, self._identity = folder, file, identity
        self._hash = hashlib.sha256()
        self.rows = self._bytes = 0
        #: What the caller stored with the last rows.
        self.progress: dict[str, Any] = {}

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def _refusal(self, reason: str) -> InvalidValueError:
        return InvalidValueError(f"cannot resume '{self._folder}': {reason}; --restart discards it")

    def _read_state(self) -> dict[str, Any]:
        try:
            state: dict[str, Any] = json.loads((self._folder / _STATE).read_bytes())
            version, checksum = state["format_version"], state.pop("checksum")
        except (ValueError, TypeError, KeyError, RecursionError):
            raise self._refusal(f"its {_STATE} is damaged") from None
        if version != _FORMAT_VERSION:
            raise self._refusal(f"its format is version {version}, which this samebits lacks")
        if checksum != _checksum(state):
            raise self._refusal(f"its {_STATE} is damaged")
        for name, value in self._identity.items():
            if state["identity"].get(name, value) != value:  # an earlier release stored fewer
                raise self._refusal(f"it was begun with another {name}")
        return state

    def restore(self, header_bytes: int, row_bytes: int) -> None:
        """Leaves the file at the end of the rows that the state vouches for."""
        self._file.seek(header_bytes)
        if (self._folder / _STATE).exists():
            state = self._read_state()
            self._bytes = size = state.get("bytes", state["rows"] * row_bytes)
            for start in range(0, size, _PIECE_BYTES):
                self._hash.update(self._file.read(min(_PIECE_BYTES, size - start)))
            if self.digest != state["digest"]:
                raise self._refusal("its rows are damaged")
            self.rows, self.progress = state["rows"], state["progress"]
        self._file.truncate()

    def append(self, rows: int, data: bytes, progress: dict[str, Any]) -> None:
        self._file.write(data)
        sync(self._file)
        self._hash.update(data)
        state = {
            "format_version": _FORMAT_VERSION,
            "identity": self._identity,
            "rows": self.rows + rows,
            "bytes": self._bytes + len(data),
            "digest": self.digest,
            "progress": progress,
        }
        with (self._folder / _NEXT_STATE).open("wb") as file:
            file.write(json.dumps(state | {"checksum": _checksum(state)}, indent=2).encode())
            sync(file)
        with uninterrupted():
            (self._folder / _NEXT_STATE).replace(self._folder / _STATE)
            self.rows, self.progress = self.rows + rows, progress
            self._bytes += len(data)


@contextmanager
def _locked(folder: Path) -> Iterator[BinaryIO]:
    folder.mkdir(parents=True, exist_ok=True)
    if foreign := sorted({path.name for path in folder.iterdir()} - {_ROWS, _STATE, _NEXT_STATE}):
        raise FileError.cannot("write", folder, f"it holds '{foreign[0]}', which is not ours")
    (folder / _ROWS).touch()
    file = (folder / _ROWS).open("r+b")
    try:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            # The run that held the lock may have just published this very file.
            is_ours = os.path.samestat(os.fstat(file.fileno()), (folder / _ROWS).stat())
        except (BlockingIOError, FileNotFoundError):
            is_ours = False
        if not is_ours:
            raise FileError.cannot("write", folder, "another run is writing it")
        yield file
    finally:
        with suppress(OSError):  # whatever counts was synced; a full disk would fail again here
            file.close()


@contextmanager
def open_partial_file(
    path: Path, identity: Identity, restart: bool, header: bytes = b"", row_bytes: int = 0
) -> Iterator[PartialFile]:
    """Goes on from a run with the same `identity`, and replaces `path` when the block succeeds.

    `row_bytes` is for a state of samebits 0.1.0, which counts rows and no bytes.
    """
    check_replaceable(path)
    folder = path.with_name(f"{path.name}.partial")
    with writing(path), _locked(folder) as file:
        if restart:
            (folder / _STATE).unlink(missing_ok=True)
        partial = PartialFile(folder, file, identity)
        partial.restore(len(header), row_bytes)
        try:
            yield partial
            file.seek(0)
            file.write(header)
            sync(file)
        except BaseException:
            if partial.rows:
                log.warning("%d rows are kept in '%s', to resume from", partial.rows, folder)
            else:
                shutil.rmtree(folder, ignore_errors=True)
            raise
        with uninterrupted():
            publish({folder / _ROWS: path})
            shutil.rmtree(folder, ignore_errors=True)
