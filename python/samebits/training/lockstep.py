"""Runs a model on many batches side by side, and stops them all at each layer.

GPTQ needs all of a layer's inputs before the next layer has any. A framework's model cannot be cut
into layers, so each run gets a thread, which serves only as a stack: one thread runs at a time.
"""

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

_current = threading.local()


class _Abandoned(BaseException):
    """Unwinds a run whose remaining layers are of no interest."""


class Run:
    def __init__(self, body: Callable[[], object]) -> None:
        # What the run is waiting to have answered; None once it has ended.
        self.request: Any = None
        self._answer: Any = None
        self._error: BaseException | None = None
        self._turn, self._pause = threading.Semaphore(0), threading.Semaphore(0)
        self._thread = threading.Thread(target=self._live, args=(body,), daemon=True)

    def _live(self, body: Callable[[], object]) -> None:
        _current.run = self
        try:
            body()
        except _Abandoned:
            pass
        except BaseException as error:
            self._error = error
        self.request = None
        self._pause.release()

    def _wait(self) -> None:
        self._pause.acquire()
        if self._error is not None:
            raise self._error

    def start(self) -> None:
        self._thread.start()
        self._wait()

    def resume(self, answer: Any) -> None:
        """Lets the run go on to its next request."""
        self._answer = answer
        self._turn.release()
        self._wait()

    def abandon(self) -> None:
        if self._thread.is_alive():
            self._answer = _Abandoned()
            self._turn.release()
            self._thread.join()


def ask(request: Any) -> Any:
    """Called inside a run. It returns what `resume` is given."""
    run: Run = _current.run
    if not isinstance(run._answer, _Abandoned):
        run.request = request
        run._pause.release()
        run._turn.acquire()
    if isinstance(run._answer, _Abandoned):
        raise run._answer
    answer, run._answer = run._answer, None
    return answer


@contextmanager
def side_by_side(bodies: Sequence[Callable[[], object]]) -> Iterator[list[Run]]:
    """Each run is at its first request. None outlives the block."""
    runs = [Run(body) for body in bodies]
    try:
        for run in runs:
            run.start()
        yield runs
    finally:
        for run in runs:
            run.abandon()
