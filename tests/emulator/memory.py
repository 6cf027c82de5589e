"""Device memory: host buffers with a margin on each side, in which a stray write shows and a stray read gives NaN."""

import ctypes
import weakref

import numpy as np
from cupy.cuda.memory import OutOfMemoryError

from . import devices, meter

POISON = 0xFF  # NaN as a float of any width, and -1 as an integer
ALIGNMENT = 256  # what cudaMalloc promises
MARGIN = bytes([POISON]) * 512
DEVICE_DTYPES = "?bhilqBHILQefdFD"

_live = {}  # weak references to the allocations, by address


class MemoryPool:
    """The default pool. It caches nothing, and its limit holds for the current device."""

    def __init__(self):
        self._limits = {}

    def get_limit(self):
        return self._limits.get(devices.current_id(), 0)

    def set_limit(self, size=None):
        self._limits[devices.current_id()] = size or 0

    def used_bytes(self):
        return meter.held[devices.current_id()]

    def free_bytes(self):
        return 0

    def free_all_blocks(self):
        """There are none."""


pool = MemoryPool()


class Allocation(bytearray):
    """The bytes behind a device array and all its views."""

    blank = False  # whether it began unwritten

    def __init__(self, nbytes):
        if pool.get_limit() and pool.used_bytes() + nbytes > pool.get_limit():
            raise OutOfMemoryError(nbytes, pool.used_bytes(), pool.get_limit())
        super().__init__(nbytes + 2 * len(MARGIN) + ALIGNMENT)
        address = ctypes.addressof(ctypes.c_char.from_buffer(self))
        ctypes.memset(address, POISON, len(self))
        self.start = len(MARGIN) + -(address + len(MARGIN)) % ALIGNMENT
        self.nbytes = nbytes
        self.device_id = devices.current_id()
        _live[address] = weakref.ref(self)
        meter.count_bytes(nbytes, self.device_id)
        weakref.finalize(self, _release, address, nbytes, self.device_id).atexit = False

    def margins_intact(self):
        return self.endswith(MARGIN, 0, self.start) and self.startswith(MARGIN, self.start + self.nbytes)


def _release(address, nbytes, device_id):
    del _live[address]
    meter.count_bytes(-nbytes, device_id)


def upload(values, *, keep_layout=False):
    """Copy a dense NumPy array to new memory on the current device, in C order unless `keep_layout`."""
    if values.dtype.char not in DEVICE_DTYPES:
        raise ValueError(f"Unsupported dtype {values.dtype}")
    allocation = Allocation(values.nbytes)
    strides = (0,) * values.ndim if not values.size else values.strides if keep_layout else None
    copy = np.ndarray(values.shape, values.dtype.newbyteorder("="), allocation, allocation.start, strides)
    copy[...] = values
    return copy


def poison(values):
    """Overwrite the whole allocation behind `values`, as if it had never been written."""
    allocation_of(values).blank = True
    np.frombuffer(allocation_of(values), np.uint8).fill(POISON)


def allocation_of(values):
    """The allocation that a NumPy array is a view of, or None if it is in host memory."""
    while values is not None and not isinstance(values, Allocation):
        values = getattr(values, "base", None)
    return values


def extents():
    """The address and size of every live array, in order, and whether it began unwritten."""
    alive = [(address, reference()) for address, reference in sorted(_live.copy().items())]
    found = [(address + array.start, array.nbytes, array.blank) for address, array in alive if array is not None]
    return np.array(found, np.uint64).reshape(-1, 3)


def find_overrun():
    """The size of an allocation whose margins were written, or None. The margins are repaired, to report it once."""
    for reference in _live.copy().values():
        allocation = reference()
        if allocation is not None and not allocation.margins_intact():
            end = allocation.start + allocation.nbytes
            allocation[allocation.start - len(MARGIN) : allocation.start] = MARGIN
            allocation[end : end + len(MARGIN)] = MARGIN
            return allocation.nbytes
    return None
