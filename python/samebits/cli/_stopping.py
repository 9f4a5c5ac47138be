"""Ends a command promptly and silently on Ctrl-C or SIGTERM."""

import os
import signal
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from types import FrameType

_PATIENCE_SECONDS = 0.3


class _Stop(BaseException):
    """Not a KeyboardInterrupt, which libraries catch to print something or to wait for threads."""


def _handle(handler: Callable[[int, FrameType | None], object]) -> None:
    for number in (signal.SIGINT, signal.SIGTERM):
        if signal.getsignal(number) != signal.SIG_IGN:  # as it is for a shell's background job
            signal.signal(number, handler)


def exit_on_signal() -> None:
    """For the times when there is nothing to clean up."""
    _handle(lambda number, _: os._exit(128 + number))


@contextmanager
def unwinding_on_signal() -> Iterator[None]:
    """A signal becomes an exception in the block, so that temporary files are removed."""
    received: list[int] = []

    def stop(number: int, _: FrameType | None) -> None:
        received.append(number)
        sys.unraisablehook = lambda _: None
        # A finalizer may swallow the exception, or a library may wait for a download as it unwinds.
        again = (threading.get_ident(), number)
        threading.Timer(_PATIENCE_SECONDS, signal.pthread_kill, again).start()
        raise _Stop

    try:
        try:
            _handle(stop)
            yield
        finally:
            exit_on_signal()
    finally:
        # Whatever the exception has been turned into, and without waiting for other threads.
        if received:
            with suppress(OSError, ValueError):
                sys.stdout.flush()
            os._exit(128 + received[0])
