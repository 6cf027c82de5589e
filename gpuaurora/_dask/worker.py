"""What a task that reads rows sets up around itself."""

import ctypes
import platform
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from gpuaurora._threads import WhileInUse, inside_worker

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of glibc's settings


@contextmanager
def _keeping_pages(trim: int, mmap: int) -> Iterator[None]:
    """Dask's worker processes tell glibc to return all freed memory at once, so that it does not count against them.

    Each temporary of a fit then starts on fresh pages, which takes longer than the arithmetic. So in this block glibc
    keeps what it would keep by default. Afterwards the worker has its own settings back, and the rest is returned.
    """
    libc = ctypes.CDLL(None)
    libc.mallopt(_TRIM_THRESHOLD, 2**26)
    libc.mallopt(_MMAP_THRESHOLD, 2**25)
    try:
        yield
    finally:
        libc.mallopt(_TRIM_THRESHOLD, trim)
        libc.mallopt(_MMAP_THRESHOLD, mmap)
        libc.malloc_trim(0)


def _heap() -> WhileInUse | nullcontext[None]:
    """glibc reads the environment that the process began with. A cluster's parent has these variables only later."""
    if platform.libc_ver()[0] != "glibc":
        return nullcontext()
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    began = dict(entry.partition(b"=")[::2] for entry in entries)
    trim, mmap = began.get(b"MALLOC_TRIM_THRESHOLD_", b""), began.get(b"MALLOC_MMAP_THRESHOLD_", b"131072")
    is_eager = trim.isdigit() and mmap.isdigit() and int(trim) < 2**26
    return WhileInUse(lambda: _keeping_pages(int(trim), int(mmap))) if is_eager else nullcontext()


_HEAP = _heap()


@contextmanager
def as_task() -> Iterator[None]:
    with inside_worker(), _HEAP:
        yield
