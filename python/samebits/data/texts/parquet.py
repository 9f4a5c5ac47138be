"""A text from each row of a Parquet file."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from samebits._base.errors import InvalidValueError
from samebits.data.texts.columns import choose_column

_ROWS = 1024
# With a buffer, a row group is read a page at a time.
_BUFFER_BYTES = 2**20


def is_parquet(start: bytes) -> bool:
    """A text may begin with PAR1 too, but not with the control character that comes next."""
    return start.startswith(b"PAR1\x15")


class ParquetColumn:
    def __init__(self, file: BinaryIO, column: str | None, path: Path) -> None:
        try:
            from pyarrow import parquet
        except ImportError:
            raise InvalidValueError(
                f"'{path}' is Parquet, which needs pyarrow: run pip install 'samebits[parquet]'"
            ) from None
        self._path = path
        with self._decoding():
            self._file = parquet.ParquetFile(file, buffer_size=_BUFFER_BYTES, pre_buffer=False)
            names = self._file.schema_arrow.names
        self._column = names[choose_column(names, column, f"'{path}'")]

    @contextmanager
    def _decoding(self) -> Iterator[None]:
        from pyarrow import ArrowException

        try:
            yield
        except (ArrowException, OSError) as error:
            reason = str(error).strip().partition("\n")[0]
            raise InvalidValueError(f"cannot read '{self._path}' as Parquet: {reason}") from None

    def _values(self) -> Iterator[object]:
        with self._decoding():
            for batch in self._file.iter_batches(_ROWS, columns=[self._column], use_threads=False):
                yield from batch.column(self._column).to_pylist()

    def __iter__(self) -> Iterator[str]:
        for number, value in enumerate(self._values(), 1):
            text = value.decode() if isinstance(value, bytes) else value  # older writers' strings
            if not isinstance(text, str):
                held = "null" if text is None else repr(text)[:40]
                raise InvalidValueError(
                    f"'{self._path}', row {number}, holds {held} in place of a text"
                )
            yield text
