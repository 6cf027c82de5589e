"""Streams, events and pinned memory.

Kernels finish before their launch returns. A copy on another stream than the current one is as late as it may be: it
happens when that stream is synchronised, so a buffer that is reused or read too early gives wrong values.
"""

import itertools
import threading
import weakref

from cupy.cuda.runtime import CUDARuntimeError

from . import devices, meter, settings

OUT_OF_MEMORY = 2  # cudaErrorMemoryAllocation

_addresses = itertools.count(4096, 256)
_by_address = weakref.WeakValueDictionary()
_selection = threading.local()


class Event:
    pass


class Stream:
    def __init__(self, null=False, non_blocking=False):
        self.ptr, self.device_id = (0, -1) if null else (next(_addresses), devices.current_id())
        self._copies, self._has_waited = [], False
        _by_address[self.ptr] = self

    @staticmethod
    def from_external(stream):
        return _by_address[stream.__cuda_stream__()[1]]

    def __enter__(self):
        if self.ptr:
            devices.require_current(self.device_id)
        _stack().append(self)
        return self

    def __exit__(self, *exception):
        _stack().pop()

    def record(self, event=None):
        return event or Event()

    def wait_event(self, event):
        assert isinstance(event, Event)
        self._has_waited = True

    def synchronize(self):
        copies, self._copies, self._has_waited = self._copies, [], False
        for copy in copies:
            copy()

    def _copy(self, copy, device_id):
        if self is get_current_stream():
            return copy()
        assert self._has_waited, "a copy on another stream must wait for the kernels that use its memory"
        assert self.device_id == device_id, "a copy must be on a stream of the array's device"
        return self._copies.append(copy)


Stream.null = Stream(null=True)


def _stack():
    return vars(_selection).setdefault(devices.current_id(), [Stream.null])


def get_current_stream():
    return _stack()[-1]


class _Pinned(bytearray):
    pass


def alloc_pinned_memory(size):
    if not settings.current.pinnable:
        raise CUDARuntimeError(OUT_OF_MEMORY)
    buffer = _Pinned(size)
    meter.count_pinned(size)
    weakref.finalize(buffer, meter.count_pinned, -size).atexit = False
    return buffer
