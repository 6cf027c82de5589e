"""What a task that reads rows sets up around itself."""

from collections.abc import Iterator
from contextlib import contextmanager

from gpuaurora._threads import inside_worker, one_blas_thread


@contextmanager
def as_task() -> Iterator[None]:
    with inside_worker(), one_blas_thread:
        yield
