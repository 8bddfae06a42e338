"""Messages and progress, on standard error."""

import logging
import sys
import time
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from fsl_wfrm.report.tables import printable
from fsl_wfrm.runtime.progress import OnProgress, Progress, ignore_progress

_SECONDS_BETWEEN_LINES = 30


def say(message: str) -> None:
    """A message may quote users' names, whose escape codes a terminal would obey."""
    # Looked up each time, because a live progress bar redirects sys.stderr above itself.
    print("\n".join(map(printable, message.split("\n"))), file=sys.stderr)


class _Messages(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        prefix = "Warning: " if record.levelno >= logging.WARNING else ""
        say(prefix + record.getMessage())


@contextmanager
def show_messages() -> Iterator[None]:
    logger, handler = logging.getLogger("fsl_wfrm"), _Messages()
    level = logger.level
    logger.addHandler(handler)
    logger.setLevel(logging.INFO)
    try:
        with warnings.catch_warnings():
            # We enforce our own limit on an image's size, with our own message.
            warnings.filterwarnings("ignore", message="Image size .* exceeds limit")
            yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)


def _status(progress: Progress, starts: dict[str, tuple[float, float]]) -> str:
    """With the time left, from the average pace since the task first reported."""
    start, first = starts.setdefault(progress.task, (time.monotonic(), progress.done))
    elapsed, left = time.monotonic() - start, "?"
    if progress.done >= progress.total:
        left = _duration(0)
    elif progress.done > first:
        left = _duration(elapsed * (progress.total - progress.done) / (progress.done - first))
    percent = int(100 * progress.done / progress.total) if progress.total else 100
    return f"{percent:3d}%  {_duration(elapsed)} gone, {left} left  {printable(progress.note)}"


def _duration(seconds: float) -> str:
    return str(timedelta(seconds=round(seconds)))


@contextmanager
def show_progress(*, quiet: bool = False, lines: bool = False) -> Iterator[OnProgress]:
    """Bars on a terminal. In a log file, or on a screen shared by workers, occasional `lines`."""
    starts: dict[str, tuple[float, float]] = {}
    if quiet:
        yield ignore_progress
        return
    if lines or not sys.stderr.isatty():
        due: dict[str, float] = {}

        def write_line(progress: Progress) -> None:
            text, now = _status(progress, starts), time.monotonic()
            finished = progress.done >= progress.total
            next_line = due.setdefault(progress.task, now + 5)
            if now >= next_line or (finished and next_line != float("inf")):
                due[progress.task] = float("inf") if finished else now + _SECONDS_BETWEEN_LINES
                print(f"{printable(progress.task)} {text}", file=sys.stderr)

        yield write_line
        return

    from rich import progress as bars
    from rich.console import Console

    columns = (bars.TextColumn("{task.description}", markup=False), bars.BarColumn(16))
    status = bars.TextColumn("{task.fields[status]}", markup=False)
    display = bars.Progress(
        *columns, status, console=Console(stderr=True), redirect_stdout=False, refresh_per_second=4
    )
    tasks: dict[str, bars.TaskID] = {}

    def draw(progress: Progress) -> None:
        if progress.task not in tasks:
            display.start()
            tasks[progress.task] = display.add_task(printable(progress.task), status="")
        display.update(
            tasks[progress.task],
            completed=progress.done,
            total=progress.total,
            status=_status(progress, starts),
        )

    try:
        yield draw
    finally:
        if tasks:
            display.stop()
