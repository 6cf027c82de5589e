"""The stand-in for ``cupy.RawKernel``."""

import ctypes
import functools
import math
import operator

from . import compiler, devices, memory, meter, settings
from .arguments import Parameter, pack

SHARED_WITHOUT_OPT_IN = 48 * 1024
MAX_THREADS = 1024
MAX_GRID = (2**31 - 1, 65535, 65535)
MAX_BLOCK = (1024, 1024, 64)
MAX_PARAMETERS = 256

_seen = {}  # used as an ordered set


class KernelError(RuntimeError):
    """A launch that a GPU would refuse, or whose result it would leave undefined."""


def kernels_seen():
    """The distinct ``(code, name, options)`` of every kernel made in this process."""
    return list(_seen)


class Launch(ctypes.Structure):
    """Mirrors the struct in runtime.cpp."""

    _fields_ = (
        ("library", ctypes.c_void_p),
        ("arguments", ctypes.POINTER(ctypes.c_void_p)),
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("dynamic_shared_bytes", ctypes.c_size_t),
        ("order", ctypes.c_int),
        ("arrays", ctypes.c_void_p),
        ("array_count", ctypes.c_size_t),
    )


class Build:
    """A kernel compiled one way, and what can be read off its library."""

    def __init__(self, code, name, options, fused, sanitized):
        self.library = compiler.load_kernel(code, name, options, fused=fused, sanitized=sanitized)
        self.handle = ctypes.c_void_p(self.library._handle)
        parameters = (Parameter * MAX_PARAMETERS)()
        self.parameters = parameters[: self.library.emulator_describe(parameters)]
        runtime = compiler.load_runtime()
        self.static_shared_bytes = runtime.emulator_static_shared_bytes(self.handle)
        self.launch = runtime.emulator_launch
        self.launch.restype = ctypes.c_char_p


_build = functools.cache(Build)


class RawKernel:
    """Compiled when called, so that a cached kernel follows the current settings."""

    def __init__(self, code, name, options=()):
        if not isinstance(options, tuple):
            raise TypeError("options must be a tuple")
        self.code, self.name, self.options = code, name, options
        self._opted_in = {}  # bytes, by device
        _seen[code, name, options] = None

    def _current_build(self):
        return _build(self.code, self.name, self.options, settings.current.fused, settings.current.sanitized)

    def compile(self):
        self._current_build()

    @property
    def shared_size_bytes(self):
        return self._current_build().static_shared_bytes

    @property
    def max_dynamic_shared_size_bytes(self):
        return self._opted_in.get(devices.current_id(), SHARED_WITHOUT_OPT_IN - self.shared_size_bytes)

    @max_dynamic_shared_size_bytes.setter
    def max_dynamic_shared_size_bytes(self, nbytes):
        self._require_shared_fits(nbytes)
        self._opted_in[devices.current_id()] = nbytes

    def _require_shared_fits(self, dynamic_bytes):
        total, limit = self.shared_size_bytes + dynamic_bytes, settings.current.shared_memory_limit
        if total > limit:
            raise KernelError(f"{self.name}: {total} bytes of shared memory exceed the device's {limit}")

    def _check_configuration(self, grid, block, shared_mem):
        in_range = all(1 <= size <= limit for size, limit in zip(grid + block, MAX_GRID + MAX_BLOCK, strict=True))
        if not in_range or math.prod(block) > MAX_THREADS:
            raise KernelError(f"{self.name}: invalid grid {grid} or block {block}")
        self._require_shared_fits(shared_mem)
        if not 0 <= shared_mem <= self.max_dynamic_shared_size_bytes:
            raise KernelError(f"{self.name}: shared_mem={shared_mem} exceeds max_dynamic_shared_size_bytes")

    def __call__(self, grid, block, args, *, shared_mem=0):
        build = self._current_build()
        grid, block = _three_dimensions(grid), _three_dimensions(block)
        self._check_configuration(grid, block, shared_mem)
        if not isinstance(args, tuple) or len(args) != len(build.parameters):
            raise TypeError(f"{self.name} takes a tuple of {len(build.parameters)} arguments")
        values = [pack(args[i], wanted, f"argument {i} of {self.name}") for i, wanted in enumerate(build.parameters)]
        addresses = (ctypes.c_void_p * len(values))(*(value.ctypes.data for value in values))
        order = settings.LANE_ORDERS.index(settings.current.lane_order)

        request = Launch(build.handle, addresses, grid, block, shared_mem, order)
        if settings.current.sanitized:
            arrays = memory.extents()
            request.arrays, request.array_count = arrays.ctypes.data, len(arrays)

        meter.count_launch(self.name)
        if failure := build.launch(ctypes.byref(request)):
            lines = [f"{self.name}: {failure.decode()}", *compiler.source_of_fault(build.library, self.code)]
            raise KernelError("\n    ".join(lines))
        # Structs carry raw addresses, so any live array may have been written, not only the arguments.
        if (nbytes := memory.find_overrun()) is not None:
            raise KernelError(f"{self.name}: a write went outside an array of {nbytes} bytes")


def _three_dimensions(sizes):
    if not isinstance(sizes, tuple) or not 1 <= len(sizes) <= 3:
        raise TypeError(f"a grid or block is a tuple of one to three sizes, not {sizes!r}")
    return (*map(operator.index, sizes), 1, 1)[:3]
