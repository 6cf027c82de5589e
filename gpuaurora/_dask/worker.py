"""What a task that reads rows sets up around itself."""

import ctypes
import platform
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path

from gpuaurora._threads import inside_worker, one_blas_thread

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # the names of glibc's settings


class _Heap:
    """Dask's worker processes tell glibc to return all freed memory at once, so that it does not count against them.

    Each temporary of a fit then starts on fresh pages, which takes longer than the arithmetic. So while a task of ours
    runs, glibc keeps what it would keep by default. The last task puts the worker's settings back and returns the rest.
    """

    def __init__(self, trim: int, mmap: int) -> None:
        self.libc, self.settings, self.lock, self.tasks = ctypes.CDLL(None), (trim, mmap), threading.Lock(), 0

    def _set(self, trim: int, mmap: int) -> None:
        self.libc.mallopt(_TRIM_THRESHOLD, trim)
        self.libc.mallopt(_MMAP_THRESHOLD, mmap)

    def __enter__(self) -> None:
        with self.lock:
            self.tasks += 1
            self._set(2**26, 2**25)

    def __exit__(self, *_: object) -> None:
        with self.lock:
            self.tasks -= 1
            if not self.tasks:
                self._set(*self.settings)
                self.libc.malloc_trim(0)


def _heap() -> _Heap | nullcontext[None]:
    """glibc reads the environment that the process began with. A cluster's parent has these variables only later."""
    if platform.libc_ver()[0] != "glibc":
        return nullcontext()
    entries = Path("/proc/self/environ").read_bytes().split(b"\0")
    began = dict(entry.partition(b"=")[::2] for entry in entries)
    trim, mmap = began.get(b"MALLOC_TRIM_THRESHOLD_", b""), began.get(b"MALLOC_MMAP_THRESHOLD_", b"131072")
    is_eager = trim.isdigit() and mmap.isdigit() and int(trim) < 2**26
    return _Heap(int(trim), int(mmap)) if is_eager else nullcontext()


_HEAP = _heap()


@contextmanager
def as_task() -> Iterator[None]:
    with inside_worker(), one_blas_thread, _HEAP:
        yield
