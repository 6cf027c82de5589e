"""Moves arrays between the host and the GPU, in slices that several threads take through pinned buffers.

One thread cannot copy into pinned memory as fast as the bus drains it. So a transfer is a list of independent copies,
for the caller to spread over threads. Each runs on its thread's own stream, beside the kernels, and has finished when
it returns.
"""

import threading
from collections.abc import Callable
from functools import partial
from typing import Any

import cupy
import numpy as np

from gpuaurora._batch.broadcasting import batch_chunks, collapse
from gpuaurora._batch.dtypes import readable
from gpuaurora._types import Array

BUFFER = 2**23  # bytes. All buffers have one size, so CuPy's pool of pinned memory holds one for each thread.
DIRECT = 2**20  # arrays of fewer bytes are copied directly, without threads


class _PerThread(threading.local):
    def __init__(self) -> None:
        self.streams: dict[int, cupy.cuda.Stream] = {}


_own = _PerThread()


def _buffer() -> Any:
    """Pinned memory, or else ordinary memory, which the driver copies more slowly."""
    try:
        return cupy.cuda.alloc_pinned_memory(BUFFER)
    except cupy.cuda.runtime.CUDARuntimeError:
        return np.empty(BUFFER, np.uint8)


def _staging(device_slice: Array, ready: cupy.cuda.Event) -> tuple[Array, cupy.cuda.Stream]:
    """A pinned buffer shaped like the slice, and this thread's stream, which is made to wait for `ready`."""
    device = device_slice.device
    device.use()  # never restored: switching back to device 0, a new thread's default, would create a context there
    if device.id not in _own.streams:
        _own.streams[device.id] = cupy.cuda.Stream(non_blocking=True)
    stream = _own.streams[device.id]
    stream.wait_event(ready)
    return np.ndarray(device_slice.shape, device_slice.dtype, _buffer()), stream


def _up(host: Array, device: Array, ready: cupy.cuda.Event) -> None:
    pinned, stream = _staging(device, ready)
    np.copyto(pinned, host)
    device.set(pinned, stream)
    stream.synchronize()


def _down(host: Array, device: Array, ready: cupy.cuda.Event) -> None:
    pinned, stream = _staging(device, ready)
    np.copyto(host, device.get(stream, out=pinned))


def _slices(copy: Callable[..., None], host: Array, device: Array) -> list[Callable[[], None]]:
    ready = cupy.cuda.get_current_stream().record()
    length = min(max(device.nbytes // 8, 2 * DIRECT), BUFFER) // device.itemsize
    return [partial(copy, host[chunk], device[chunk], ready) for _, chunk in batch_chunks(device.shape, length)]


def upload(array: Array) -> tuple[Array, list[Callable[[], None]]]:
    stored, dtype = collapse(array), readable(array.dtype)
    if stored.nbytes < DIRECT:
        device, copies = cupy.asarray(stored.astype(dtype, copy=False)), []
    else:
        # Axes keep their order in memory, since the kernels take any strides and a host transposes slowly.
        axes = np.argsort([-abs(step) for step in stored.strides], kind="stable")
        stored = stored.transpose(axes)
        device = cupy.empty(stored.shape, dtype)
        device, copies = device.transpose(*np.argsort(axes).tolist()), _slices(_up, stored, device)
    return device if device.shape == array.shape else cupy.broadcast_to(device, array.shape), copies


def download(array: Array, out: Array) -> list[Callable[[], None]]:
    if array.nbytes < DIRECT:
        out[...] = array.get()
        return []
    return _slices(_down, out, cupy.ascontiguousarray(array))


def free_bytes() -> int:
    pool = cupy.get_default_memory_pool()
    free = cupy.cuda.Device().mem_info[0] + pool.free_bytes()
    return min(free, pool.get_limit() - pool.used_bytes()) if pool.get_limit() else free
