"""What a task that reads rows sets up around itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuaurora._threads import inside_worker


@contextmanager
def as_task() -> Iterator[None]:
    with inside_worker():
        yield
