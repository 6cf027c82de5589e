"""Compiles a kernel for the CPU, and runs its blocks on every core.

A pack is a group of jobs that one thread runs together, one per SIMD lane. A turn is the range of blocks that a thread
claims at a time.
"""

import ctypes
import re
import struct
import threading
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._device.cpu import compiler
from gpuaurora._device.cpu.target import NATIVE, Target
from gpuaurora._device.kernel import Kernel, KernelSpec
from gpuaurora._device.source import assemble, read
from gpuaurora._device.teams import SEGMENT_ROWS
from gpuaurora._device.threads import threads, together
from gpuaurora._types import Array

WIDEST_PACK = 128  # columns. A pack of wider models would not fit in cache, and their columns vectorise anyway.
MOST_STAGED_ROWS = 32  # the most that least_squares/pack/segment.cuh stages at a time
KEPT_BYTES = 2**24  # the most scratch memory that a thread keeps between launches
# In nanoseconds: the least work per thread, the longest turn, and the time between returns to Python to see Ctrl-C.
WORTH_A_THREAD, LONGEST_TURN, BETWEEN_SIGNALS = 4e4, 5e6, 5e7

_ENTRY = re.compile(r'extern "C" __global__ void __launch_bounds__\([^)]*\)\s+\w+\(\s*')
# Unrolling is chosen for a GPU's many registers, and would take long to compile. It stays for the rows of a
# tile, the columns of a panel and the fields of a record.
_UNROLLING = re.compile(
    r"^#pragma unroll(?! ROWS| PANEL| FIELDS).*\n(?! *for \(int t = 0; t < T; \+\+t\) [^{])", re.MULTILINE
)
_WORD, _WORD_AT, _HEADER = struct.Struct("q").pack, ctypes.c_size_t.from_address, object.__basicsize__


def address(array: Array | None) -> int:
    """The data pointer, read from the first field of NumPy's C struct, as ``array.ctypes.data`` is too slow."""
    if array is None:
        return 0
    return _WORD_AT(id(array) + _HEADER).value if isinstance(array, np.ndarray) else array.ctypes.data


def prepare(spec: KernelSpec, target: Target = NATIVE) -> tuple[str, int, int]:
    """The source, the jobs of a block, and the doubles of memory that a thread needs."""
    config: dict[str, Any] = {**spec.config, "ON_HOST": 1, "THREADS": 1, "IN_SHARED": 1}
    config["SCRATCH_DOUBLES"] = doubles = spec.doubles
    pack = target.pack if spec.packs and config.get("P", 1) <= WIDEST_PACK else 1
    if pack > 1 and "STORED_COLUMNS" in config:
        rows = config["STAGED_ROWS"] = SEGMENT_ROWS if spec.rereads else MOST_STAGED_ROWS
        config["TILE_ROWS"] = max(config.get(f"{name}_ROWS", 1) for name in ("TSQR", "GRADIENT", "IRLS", "TILE"))
        vectors = sum(rows if config[name] else 1 for name in ("WEIGHTED", "HAS_OFFSET"))
        config["STAGED_DOUBLES"] = 2 + vectors + rows * (1 + config["STORED_COLUMNS"] + config["HAS_COLUMN"])
        doubles += config["STAGED_DOUBLES"]
    if pack > 1:
        config["PACK"] = pack
    body = assemble(spec.name, config, spec.headers, ("pack", "host") if pack > 1 else ("host",))
    body = _ENTRY.sub("static __forceinline__ void kernel(Dim blockIdx, double* shared, ", _UNROLLING.sub("", body))
    return (
        f"#define PACKED {int(pack > 1)}\n" + read("host/cuda.h") + body + read("host/launch.h"),
        pack,
        doubles * pack,
    )


def cython_function(module: Any, name: str) -> int:
    """The address of a C function that one of SciPy's Cython modules exports."""
    from scipy import LowLevelCallable

    pointer_of = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
        ("PyCapsule_GetPointer", ctypes.pythonapi)
    )
    found = LowLevelCallable.from_cython(module, name)
    return pointer_of(found.function, found.signature.encode())


@cache
def _special_functions() -> bytes:
    """The struct Special of host/cuda.h."""
    from scipy.special import cython_special

    return b"".join(_WORD(cython_function(cython_special, name)) for name in ("gammaln", "__pyx_fuse_1erfcx", "ndtri"))


class _Memory(threading.local):
    """A thread's scratch, reused between launches because page faults would cost more than a small launch."""

    def __init__(self) -> None:
        self.array, self.doubles, self.start = None, -1, 0

    def of_size(self, doubles: int) -> tuple[Array, int]:
        """An array, and a 64-byte-aligned address in it with `doubles` after it and a spare cache line before."""
        if doubles <= self.doubles:
            return self.array, self.start
        array: Array = np.empty(doubles + 16)
        start = address(array) // 64 * 64 + 128
        if array.nbytes <= KEPT_BYTES:
            self.array, self.doubles, self.start = array, doubles, start
        return array, start


_memory = _Memory()


class CpuKernel(Kernel):
    """A block is one thread, which takes one job or one pack of them."""

    def __init__(self, spec: KernelSpec) -> None:
        source, self.pack, self.doubles = prepare(spec)
        library = compiler.load(source)
        table = _special_functions()
        ctypes.memmove(ctypes.addressof(ctypes.c_char.in_dll(library, "special")), table, len(table))
        self.run = library.run
        self.run.argtypes, self.run.restype = (ctypes.c_void_p, ctypes.c_void_p, ctypes.c_longlong), ctypes.c_bool
        config: Any = spec.config
        width = config.get("P", config.get("WIDTH", 0)) + 2
        self.per_row = self.pack * width * (0.4 + width / 50 * ("P" in config))  # a block's rough cost per row, in ns

    def __call__(self, jobs: int, *args: Any, size: float = 1) -> None:
        if not jobs:
            return
        blocks, each = -(-jobs // self.pack), self.per_row * size + 20
        workers = min(int(blocks * each / WORTH_A_THREAD), blocks)
        workers = min(workers, threads()) if workers > 1 else 1
        turn = int(min(blocks / (16 * workers), LONGEST_TURN / each)) or 1
        turns = int(BETWEEN_SIGNALS / (turn * each)) + 1
        packed = bytearray(b"".join([struct.pack("3q", blocks, turn, 0), *map(_as_words, args)]))
        launch = ctypes.addressof(ctypes.c_char.from_buffer(packed))

        def take_turns() -> bool:
            _held, start = _memory.of_size(self.doubles)
            return self.run(launch, start, turns)

        together(take_turns, workers)


def _as_words(argument: Any) -> bytes:
    """A whole number, a struct, or the address of an array."""
    if not isinstance(argument, np.ndarray):
        return _WORD(argument or 0)
    return argument.tobytes() if argument.dtype.kind == "V" else _WORD(address(argument))
