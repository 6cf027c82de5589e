"""Spreads host work over the cores that this call may use."""

import os
import sys
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache

THREAD_NAME = "gpuaurora"
_inside = ContextVar("inside_worker", default=False)


@contextmanager
def inside_worker() -> Iterator[None]:
    """Calls in this block are one of many tasks, so they take one thread and show no progress."""
    token = _inside.set(True)
    try:
        yield
    finally:
        _inside.reset(token)


def is_inside_worker() -> bool:
    return _inside.get()


def _allowed() -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "").partition(",")[0].strip()
    return int(asked) if asked.isdecimal() and int(asked) else sys.maxsize


# Read once, as OpenMP does: starting a Dask cluster sets it to 1 in the calling process too, for the workers' sake.
ALLOWED = _allowed()


def threads() -> int:
    """One for each core that the process may run on, or as many as ``OMP_NUM_THREADS`` allowed if that is fewer."""
    if _inside.get():
        return 1
    return min(len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1, ALLOWED)


@contextmanager
def pool_of(count: int) -> Iterator[ThreadPoolExecutor]:
    """A thread pool that cancels its pending tasks when the block exits, as on Ctrl-C."""
    pool = ThreadPoolExecutor(count, THREAD_NAME)
    try:
        yield pool
    finally:
        pool.shutdown(cancel_futures=True)


@cache
def _helpers(process: int) -> ThreadPoolExecutor:
    """A persistent pool, since starting a thread costs more than a small launch. `process` keys it across forks."""
    return ThreadPoolExecutor(max(os.cpu_count() or 1, 8), "gpuaurora-core")


def together(work: Callable[[], bool], workers: int) -> None:
    """Call `work` until it returns False, in this thread and in up to ``workers - 1`` others.

    All have stopped before this returns or raises, even on Ctrl-C, so `work` may use the caller's memory.
    """
    going = True
    failure: BaseException | None

    def keep_on() -> None:
        while going and work():
            pass

    if workers == 1:
        return keep_on()
    helping: list[Future] = []
    try:
        with suppress(RuntimeError):  # no thread can be started, as when the interpreter is closing
            for _ in range(workers - 1):
                helping.append(_helpers(os.getpid()).submit(keep_on))
        keep_on()
    finally:
        going, failure = False, None
        while helping:
            try:
                if not helping[-1].cancel():
                    failure = helping[-1].exception() or failure
                helping.pop()
            except KeyboardInterrupt as error:
                failure = error
        if failure:
            raise failure


def run_all(tasks: list[Callable[[], None]]) -> None:
    if tasks:
        with pool_of(threads()) as pool:
            list(pool.map(lambda task: task(), tasks))
