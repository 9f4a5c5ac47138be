"""A progress bar on standard error, if that is a terminal."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial

# Is called with the number of items that have just been finished.
Progress = Callable[[int], object]

# The time left is estimated over a long period, because each chunk starts with its slowest texts.
_SPEED_SECONDS = 600


@contextmanager
def progress_bar(
    title: str, total: int | None, is_wanted: bool = True
) -> Iterator[Callable[[int], Progress]]:
    """Yields start(done), which shows the bar and returns advance(count)."""
    if not (is_wanted and sys.stderr.isatty()):
        yield lambda done: lambda count: None
        return
    from rich import console, progress

    counts = progress.BarColumn(), progress.MofNCompleteColumn()
    time_left = () if total is None else (progress.TimeRemainingColumn(), "left")
    with progress.Progress(
        "{task.description}",
        *counts,
        *time_left,
        console=console.Console(stderr=True),
        transient=True,
        redirect_stdout=False,
        speed_estimate_period=_SPEED_SECONDS,
    ) as bar:
        yield lambda done: partial(bar.advance, bar.add_task(title, total=total, completed=done))
