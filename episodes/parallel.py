"""Working ahead on other threads, in order and in bounded memory."""

import os
from collections import deque
from collections.abc import Callable, Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

T = TypeVar("T")
R = TypeVar("R")


def thread_count() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min(cores or 1, 16)


def map_ahead(
    function: Callable[[T], R], items: Iterable[T], ahead: int | None = None
) -> Generator[R, None, None]:
    """Like `map`, with up to `ahead` results under way. Pillow releases the GIL as it decodes."""
    ahead = ahead or 2 * thread_count()
    pool = ThreadPoolExecutor(min(ahead, thread_count()))
    pending: deque[Future[R]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(function, item))
            if len(pending) > ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)
