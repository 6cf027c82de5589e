"""Spreads host work over the cores."""

import os
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def pool_of(threads: int) -> Iterator[ThreadPoolExecutor]:
    """Threads that drop the work which they have not begun when the block ends, as by Ctrl-C."""
    pool = ThreadPoolExecutor(threads, "gpuaurora")
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)
