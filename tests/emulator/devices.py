"""The stand-in for ``cupy.cuda``: two devices, of which each Python thread has a current one."""

import threading

from cupy.cuda.runtime import CUDARuntimeError

from . import meter, settings

DEVICE_COUNT = 2
MULTIPROCESSORS = 4
MEMORY = 8 * 2**30
CUDA_VERSION = 13000
INVALID_DEVICE = 101  # cudaErrorInvalidDevice


class _Selection(threading.local):
    def __init__(self):
        self.stack = [0]


_selection = _Selection()


def current_id():
    return _selection.stack[-1]


def _require_valid(device_id):
    if not 0 <= device_id < DEVICE_COUNT:
        raise CUDARuntimeError(INVALID_DEVICE)


def require_current(device_id):
    if device_id != current_id():
        raise ValueError(f"the array is on device {device_id}, but the current device is {current_id()}")


class Device:
    def __init__(self, device=None):
        self.id = current_id() if device is None else int(device)

    def __enter__(self):
        _require_valid(self.id)
        _selection.stack.append(self.id)
        return self

    def __exit__(self, *exception):
        _selection.stack.pop()

    def use(self):
        _require_valid(self.id)
        _selection.stack[-1] = self.id
        return self

    def __int__(self):
        return self.id

    def __eq__(self, other):
        return isinstance(other, Device) and other.id == self.id

    __hash__ = None  # as in CuPy

    def __repr__(self):
        return f"<CUDA Device {self.id}>"

    @property
    def attributes(self):
        _require_valid(self.id)
        return {
            "MaxSharedMemoryPerBlockOptin": settings.current.shared_memory_limit,
            "MultiProcessorCount": MULTIPROCESSORS,
        }

    @property
    def mem_info(self):
        return MEMORY - meter.held[self.id], MEMORY

    def synchronize(self):
        """Launches finish before they return, so there is nothing to wait for."""
        _require_valid(self.id)


def _properties(device_id):
    _require_valid(device_id)
    return {
        "name": b"Emulated GPU",
        "major": 7,
        "minor": 5,
        "totalGlobalMem": MEMORY,
        "multiProcessorCount": MULTIPROCESSORS,
        "sharedMemPerBlockOptin": settings.current.shared_memory_limit,
    }


RUNTIME_API = {
    "CUDARuntimeError": CUDARuntimeError,
    "driverGetVersion": lambda: CUDA_VERSION,
    "getDevice": current_id,
    "getDeviceCount": lambda: DEVICE_COUNT,
    "getDeviceProperties": _properties,
    "runtimeGetVersion": lambda: CUDA_VERSION,
}
