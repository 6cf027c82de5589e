"""Orders the work of a call against the other streams that its arrays are used on."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

from gpuaurora._device.backend import Backend
from gpuaurora._interop.base import Library


@dataclass(frozen=True)
class _Handle:
    """A stream's address in the ``__cuda_stream__`` protocol, which CuPy needs and older PyTorch streams lack."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


@cache  # PyTorch takes its streams from a small pool, and never destroys them
def borrowed(backend: Backend, address: int) -> Any:
    """Another library's stream as CuPy's. `backend` must be active."""
    return backend.xp.cuda.Stream.from_external(_Handle(address))


@contextmanager
def on_stream_of(library: Library, others: Iterable[Any]) -> Iterator[None]:
    """Work on `library`'s current stream, after all that is queued on the `others` and before whatever they get next.

    The second wait matters as much as the first. A memory pool reuses a freed block at once on the stream that
    allocated it, whichever other stream is still reading it.
    """
    if library.backend.on_host:
        yield
        return
    with library.backend.activate():
        stream = library.stream()
        apart = {other.ptr: other for other in others if other.ptr != stream.ptr}.values()
        for other in apart:
            stream.wait_event(other.record())
        try:
            with stream:
                yield
        finally:
            for other in apart:
                other.wait_event(stream.record())
