"""A pipe that can be read again, and whose first lines can be read before its end has come."""

import io
import os
from typing import Any, BinaryIO

_PIECE = 2**16


class RereadablePipe(io.RawIOBase):
    """Copies the pipe to a file, no further than the line that is being read."""

    def __init__(self, pipe: BinaryIO, copy: BinaryIO) -> None:
        self._pipe, self._copy = pipe, copy
        self._size, self._has_ended = 0, False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def _copy_line(self) -> bytes:
        # A terminal would go on after Ctrl-D, so the end is remembered.
        line = b"" if self._has_ended else self._pipe.readline(_PIECE)
        self._has_ended = not line
        self._size += self._copy.write(line)
        return line

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        if whence == os.SEEK_END:
            self._copy.seek(0, os.SEEK_END)
            while self._copy_line():
                pass
        return self._copy.seek(offset, whence)

    def readinto(self, buffer: Any) -> int:
        if self._copy.tell() == self._size:
            self._copy.seek(-len(self._copy_line()), os.SEEK_CUR)
        data = self._copy.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)
