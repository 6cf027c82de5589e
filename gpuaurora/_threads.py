"""Spreads host work over the cores that this call may use."""

import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager
from contextvars import ContextVar, copy_context
from functools import cache, partial
from typing import Any, TypeVar

from threadpoolctl import ThreadpoolController

Task = TypeVar("Task")
THREAD_NAME = "gpuaurora"
_inside = ContextVar("inside_worker", default=False)
_pool_ended: ContextVar[threading.Event | None] = ContextVar("pool_ended", default=None)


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
    """Threads that drop the work which they have not begun when the block ends, as by Ctrl-C."""
    ended = threading.Event()
    pool = ThreadPoolExecutor(count, THREAD_NAME, partial(_pool_ended.set, ended))
    try:
        yield pool
    finally:
        ended.set()
        pool.shutdown(cancel_futures=True)


def stop_if_abandoned() -> None:
    """For the loops of a pool's long tasks. Ctrl-C reaches only the main thread, which then waits for them."""
    if (ended := _pool_ended.get()) and ended.is_set():
        raise CancelledError


class WhileInUse:
    """Holds a process-wide setting from when the first thread enters until the last one leaves."""

    def __init__(self, setting: Callable[[], AbstractContextManager[Any]]) -> None:
        self.setting, self.held, self.lock, self.users = setting, ExitStack(), threading.Lock(), 0

    def __enter__(self) -> None:
        with self.lock:
            if not self.users:
                self.held.enter_context(self.setting())
            self.users += 1

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.users -= 1
            if not self.users:
                self.held.close()


@cache
def _blas() -> Any:
    return ThreadpoolController().select(user_api="blas")


# BLAS's own threads would fight ours for the cores, and make the last bits of a sum depend on their number.
one_blas_thread = WhileInUse(lambda: _blas().limit(limits=1))


def spread(work: Callable[[Task], None], tasks: Iterable[Task], fewest: int = 4) -> None:
    """Do each of these cache-sized tasks, on every core if there are several and this is not one of our threads."""
    tasks = list(tasks)
    if len(tasks) < fewest or threads() == 1 or threading.current_thread().name.startswith(THREAD_NAME):
        for task in tasks:
            work(task)
        return
    context = copy_context()  # which holds NumPy's error state
    with one_blas_thread, pool_of(threads()) as pool:
        list(pool.map(lambda task: context.copy().run(work, task), tasks))


def run_all(tasks: list[Callable[[], None]]) -> None:
    if tasks:
        with pool_of(threads()) as pool:
            list(pool.map(lambda task: task(), tasks))
