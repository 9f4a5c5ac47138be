"""Reads a GGUF file's metadata and its list of tensors.

The gguf package's reader takes seconds for a vocabulary, and trusts the file's counts.
"""

import math
import struct
from pathlib import Path
from typing import Any, NamedTuple

from samebits import _core
from samebits._base.errors import ModelError
from samebits.hub.layout import GGUF_MAGIC


class TensorType(NamedTuple):
    number: int
    format: str
    size: int  # the weights of a block, and its bytes
    bytes: int


TYPES = {
    "F32": TensorType(0, "float32", 1, 4),
    "F16": TensorType(1, "float16", 1, 2),
    "BF16": TensorType(30, "bfloat16", 1, 2),
    "Q8_0": TensorType(8, "q8_0", 32, 34),
    "Q4_0": TensorType(2, "q4_0", 32, 18),
    "Q4_1": TensorType(3, "q4_1", 32, 20),
    "Q5_0": TensorType(6, "q5_0", 32, 22),
    "Q5_1": TensorType(7, "q5_1", 32, 24),
    "Q4_K": TensorType(12, "q4_k", 256, 144),
    "Q5_K": TensorType(13, "q5_k", 256, 176),
    "Q6_K": TensorType(14, "q6_k", 256, 210),
    "IQ4_NL": TensorType(20, "iq4_nl", 32, 18),
    "IQ4_XS": TensorType(23, "iq4_xs", 256, 136),
    "MXFP4": TensorType(39, "mxfp4", 32, 17),
}
_BY_NUMBER = {kind.number: kind for kind in TYPES.values()}
# By the number of a value's type. 8 is a string, and 9 an array.
_SCALARS = dict(zip((0, 1, 2, 3, 4, 5, 6, 7, 10, 11, 12), "BbHhIif?Qqd", strict=True))
_STRING, _ARRAY = 8, 9
_MOST_HEADER_BYTES = 2**27
_FIRST_READ = 2**22
_MOST_ITEMS = 2**22
_MOST_AXES = 4
_DEEPEST = 4


class StoredTensor(NamedTuple):
    file: _core.MappedFile
    type: TensorType
    shape: list[int]  # with the rows' axis last
    offset: int

    @property
    def bytes(self) -> int:
        return math.prod(self.shape) // self.type.size * self.type.bytes


def _type_name(number: int) -> str:
    from gguf import GGMLQuantizationType

    names = {kind.value: kind.name for kind in GGMLQuantizationType}
    return str(names.get(number, f"number {number}"))


class _Header:
    """Reads from the start on. Each count is checked against the bytes that are left."""

    def __init__(self, file: _core.MappedFile) -> None:
        self._file, self._bytes, self.at = file, b"", 0

    def _expect(self, count: int, what: str) -> None:
        end = self.at + count
        if end > self._file.size:
            raise ValueError(
                f"it is cut short or damaged: {what} at byte {self.at} needs {count} bytes, and "
                f"the file has {self._file.size}"
            )
        if end > _MOST_HEADER_BYTES:
            raise ValueError(f"its metadata takes more than {_MOST_HEADER_BYTES} bytes")
        if end > len(self._bytes):
            self._bytes = self._file.read(0, min(max(2 * end, _FIRST_READ), self._file.size))

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        size = count * struct.calcsize(code)
        self._expect(size, "a number")
        self.at += size
        return struct.unpack_from(f"<{count}{code}", self._bytes, self.at - size)

    def count(self, what: str, least_bytes: int) -> int:
        (count,) = self.numbers("Q")
        self._expect(count * least_bytes, f"a list of {count} {what}")
        if count > _MOST_ITEMS:
            raise ValueError(f"it has a list of {count} {what}; the most is {_MOST_ITEMS}")
        return int(count)

    def text(self) -> str:
        (size,) = self.numbers("Q")
        self._expect(size, "a string")
        self.at += size
        return self._bytes[self.at - size : self.at].decode(errors="replace")

    def value(self, kind: int, depth: int = 0) -> Any:
        if kind in _SCALARS:
            return self.numbers(_SCALARS[kind])[0]
        if kind == _STRING:
            return self.text()
        if kind != _ARRAY or depth == _DEEPEST:
            raise ValueError(f"a value before byte {self.at} has no known type, or is nested deep")
        (inner,) = self.numbers("I")
        count = self.count("values", 1 if inner in _SCALARS else 8)
        if inner in _SCALARS:
            return list(self.numbers(_SCALARS[inner], count))
        return [self.value(inner, depth + 1) for _ in range(count)]

    def tensor(self) -> tuple[str, StoredTensor]:
        name, (axes,) = self.text(), self.numbers("I")
        if not 1 <= axes <= _MOST_AXES:
            raise ValueError(f"the tensor {name[:100]!r} has {axes} axes; the most is {_MOST_AXES}")
        shape, (number,), (offset,) = self.numbers("Q", axes), self.numbers("I"), self.numbers("Q")
        if (kind := _BY_NUMBER.get(number)) is None:
            raise ValueError(
                f"the tensor {name[:100]!r} has the type {_type_name(number)}; samebits reads "
                f"{', '.join(TYPES)}"
            )
        if shape[0] % kind.size or 0 in shape:
            raise ValueError(
                f"the tensor {name[:100]!r} has the shape {list(shape[::-1])}; its rows must be "
                f"whole blocks of {kind.size}"
            )
        return name, StoredTensor(self._file, kind, list(shape[::-1]), offset)


def _read(file: _core.MappedFile) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    header = _Header(file)
    if (start := file.read(0, min(file.size, len(GGUF_MAGIC)))) != GGUF_MAGIC:
        hint = "; it is a Git LFS pointer, or a web page" * (start in (b"vers", b"<!DO", b"<!do"))
        raise ValueError(f"it starts with {start!r}, not with {GGUF_MAGIC!r}{hint}")
    _, version = header.numbers("I", 2)
    if version not in (2, 3):
        raise ValueError(f"its version is {version}; samebits reads 2 and 3, in little-endian")
    tensor_count, key_count = header.count("tensors", 32), header.count("keys", 13)
    metadata = {header.text(): header.value(*header.numbers("I")) for _ in range(key_count)}
    tensors = dict(header.tensor() for _ in range(tensor_count))
    if len(metadata) < key_count or len(tensors) < tensor_count:
        raise ValueError("it has a key or a tensor twice")
    alignment = metadata.get("general.alignment", 32)
    if type(alignment) is not int or alignment < 1:
        raise ValueError(f"general.alignment is {alignment!r:.40}; it must be a positive number")
    first = end = header.at + -header.at % alignment
    for name, tensor in sorted(tensors.items(), key=lambda item: item[1].offset):
        tensors[name] = tensor = tensor._replace(offset=first + tensor.offset)
        if tensor.offset < end or tensor.offset % alignment:
            raise ValueError(f"the tensor {name[:100]!r} overlaps another, or is not aligned")
        if (end := tensor.offset + tensor.bytes) > file.size:
            raise ValueError(
                f"it is cut short or damaged: the tensor {name[:100]!r} ends at byte {end}, and "
                f"the file has {file.size}"
            )
    return metadata, tensors


def read_container(
    file: _core.MappedFile, path: Path
) -> tuple[dict[str, Any], dict[str, StoredTensor]]:
    """The metadata by its keys, and the tensors by their names. No weight is read."""
    try:
        return _read(file)
    except ValueError as error:
        raise ModelError(f"cannot read '{path}' as GGUF: {error}") from None
