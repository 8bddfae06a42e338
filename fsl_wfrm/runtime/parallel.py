"""Working ahead on other cores, in order and in bounded memory."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import BrokenExecutor, Executor, Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from typing import TypeVar

from fsl_wfrm.errors import InputError

T = TypeVar("T")
R = TypeVar("R")


@cache
def core_count() -> int:
    """The cores that this process may use, within any container's quota."""
    import joblib  # Slow to import.

    return int(joblib.cpu_count())


def map_ahead(
    function: Callable[[T], R],
    items: Iterable[T],
    ahead: int | None = None,
    *,
    processes: bool = False,
) -> Generator[R, None, None]:
    """Like `map`, with up to `ahead` results under way.

    Threads start at once, and Pillow releases the GIL as it decodes. Processes are for millions of
    small images, where Python itself is the cost; loky's need no `__main__` guard in a script.
    """
    workers = core_count() if processes else min(core_count(), ahead or 16)
    ahead = ahead or 2 * workers
    pool: Executor = ThreadPoolExecutor(workers)
    if processes:
        import loky  # Only large conversions need it, and a GPU machine may lack it.

        pool = loky.ProcessPoolExecutor(workers, initializer=_end_with, initargs=(os.getpid(),))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    except BrokenExecutor as error:
        raise InputError(
            "A worker process was killed, perhaps for want of memory. Free some, and try again."
        ) from error
    finally:
        for future in pending:
            future.cancel()
        pool.shutdown()


def _end_with(parent: int) -> None:
    """End this process when that one ends. A killed parent cannot end its own workers."""
    import psutil

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(0.5)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
