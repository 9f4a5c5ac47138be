"""Lets a job that resumes tell whether its input is still the same."""

import hashlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Generic, TypeVar

from samebits._base.errors import InvalidValueError

Item = TypeVar("Item")


class Tally(Generic[Item]):
    """The number and the digest of the items that have been read from it."""

    def __init__(self, items: Iterable[Item], text_of: Callable[[Item], str] = str) -> None:
        self._items, self._text_of = iter(items), text_of
        self._hash, self.count = hashlib.sha256(), 0

    def __iter__(self) -> Iterator[Item]:
        for item in self._items:
            data = self._text_of(item).encode()
            self.count += 1
            self._hash.update(len(data).to_bytes(8, "little") + data)
            yield item

    def skip(self, count: int | None = None) -> None:
        for _ in islice(self, count):
            pass

    @property
    def digest(self) -> str:
        return self._hash.hexdigest()

    def check_unchanged(self, expected: str) -> None:
        if self.digest != expected:
            raise InvalidValueError(
                "the input changed while the job ran; start again with --restart"
            )
