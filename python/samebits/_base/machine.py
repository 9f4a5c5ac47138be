"""Backends and threads. Neither changes a result."""

from samebits import _core
from samebits._base.arrays import as_int


def backends() -> list[str]:
    """The backends that this CPU can run, best first. SAMEBITS_BACKEND picks one."""
    return _core.backends()


def set_num_threads(n: int) -> None:
    """Sets the number of threads for calls outside a Session. SAMEBITS_THREADS is the default."""
    _core.set_num_threads(as_int(n, "threads"))
