"""What quantize_model and compare tell their caller while they work."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from samebits._base.errors import check_type, log

# Takes a stage's name, the steps that it has done, and how many it has at most, or None.
OnStage = Callable[[str, int, int | None], object]


def steps_of(stage: str, progress: OnStage | None) -> Callable[[int, int], None]:
    """What the core calls during one stage."""

    def report(done: int, total: int) -> None:
        if progress:
            progress(stage, done, total)

    return report


def as_progress(progress: OnStage | None) -> OnStage:
    check_type("progress", progress, Callable | None, "a function, or None")
    return (lambda *_: None) if progress is None else progress


@contextmanager
def each_note_once() -> Iterator[None]:
    """The data is read several times, and its reader's notes would be repeated."""
    seen: set[str] = set()
    thread = threading.get_ident()

    def is_new(record: logging.LogRecord) -> bool:
        if record.thread != thread:
            return True
        was_seen = record.getMessage() in seen
        seen.add(record.getMessage())
        return not was_seen

    log.addFilter(is_new)
    try:
        yield
    finally:
        log.removeFilter(is_new)
