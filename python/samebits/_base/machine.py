"""Backends and threads. Neither changes a result."""

from collections.abc import Iterator
from contextlib import contextmanager

from samebits import _core
from samebits._base.arrays import as_int, as_optional_int


def backends() -> list[str]:
    """The backends that this CPU can run, best first. SAMEBITS_BACKEND picks one."""
    return _core.backends()


def set_num_threads(n: int) -> None:
    """Sets the number of threads for calls outside a Session. SAMEBITS_THREADS is the default."""
    _core.set_num_threads(as_int(n, "threads"))


@contextmanager
def using_threads(threads: int | None) -> Iterator[None]:
    """In the block, the calling thread's eager calls use this many threads; None is the default."""
    before = _core.exchange_own_threads(as_optional_int(threads, "threads"))
    try:
        yield
    finally:
        _core.exchange_own_threads(before)
