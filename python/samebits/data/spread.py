"""Chooses a few samples from all over the data, at a cost that does not grow with the data."""

import zlib
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import TypeVar

_Item = TypeVar("_Item")

# No more of the data is looked at than this many items.
_MOST_ITEMS = 100_000


def _position_in(part: int, parts: int, count: int) -> int:
    """Its place within the part varies, or data with alternating classes could show only one."""
    start, end = part * count // parts, (part + 1) * count // parts
    return start + zlib.crc32(b"%d" % part) % (end - start)


class Spread:
    """Takes at most `most` items, one from each equal part, and remembers which."""

    def __init__(self, most: int) -> None:
        self.most = most
        # The positions of the items that were taken last, once the first has been yielded.
        self.positions: list[int] = []
        self.left_some_out = False

    def take(
        self,
        read: Callable[[], Iterable[_Item]],
        size_of: Callable[[_Item], int] = lambda _: 0,
        most_size: int = 1,
    ) -> Iterator[_Item]:
        """Calls `read` twice: to count the items, up to a total size, and then to take them."""
        count = size = 0
        for item in read():
            if count >= self.most and (count >= _MOST_ITEMS or size >= most_size):
                self.left_some_out = True
                break
            count, size = count + 1, size + size_of(item)
        taken = min(count, self.most)
        self.left_some_out |= taken < count
        self.positions = [_position_in(part, taken, count) for part in range(taken)]
        wanted = set(self.positions)
        yield from (item for at, item in enumerate(islice(read(), count)) if at in wanted)
