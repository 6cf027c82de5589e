"""Whether a call has the process to itself."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from gpuaurora._threads import cores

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


def threads() -> int:
    return 1 if _inside.get() else cores()
