"""The kernels, compiled for this processor."""

import sys
import warnings
from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np

from gpuaurora._batch.broadcasting import collapse
from gpuaurora._batch.dtypes import readable
from gpuaurora._batch.rows import Rows
from gpuaurora._device.cpu import compiler, lapack, launch, teams
from gpuaurora._device.cpu.target import NATIVE
from gpuaurora._device.host import NUMPY, Host, is_on_host, to_host
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.teams import segments
from gpuaurora._device.threads import threads
from gpuaurora._status import DeviceWarning, callers_level
from gpuaurora._types import Array


class CpuBackend(Host, KernelBackend):
    name = "cpu"
    model = f"{NATIVE.machine}, {NATIVE.level}"
    size_classes = (1024, 1)
    scratch_size = 2**20
    short_window = 32  # chosen by timing
    widest_pack = launch.WIDEST_PACK
    shared_doubles = sys.maxsize
    teams = teams
    update_r = staticmethod(lapack.update_r)
    address = staticmethod(launch.address)
    works = True  # until the compiler fails

    @cached_property
    def _probe(self) -> object:
        return self.run(lambda _, source: compiler.load(source), len, ('extern "C" int probe() { return 0; }',), {})

    def or_numpy(self) -> Host:
        """This backend, or NumPy's if the compiler fails. It is probed before work is chunked to suit the kernels."""
        return self if self._probe and self.works else NUMPY

    def run(self, launcher: Callable[..., Any], twin: Callable[..., Any], args: tuple, options: dict) -> Any:
        """Run the launcher, or the twin if the compiler fails in mid-call. Both use the same record schemas."""
        try:
            if self.works:
                return launcher(self, *args, **options)
        except compiler.CompileError as error:
            warned, self.works, self.name = not self.works, False, NUMPY.name
            if not warned:
                message = f"Using NumPy, which is far slower, because kernels cannot be compiled: {error}"
                warnings.warn(message, DeviceWarning, stacklevel=callers_level())
        return twin(*args, **options)

    def compile(self, spec: KernelSpec) -> Kernel:
        return launch.CpuKernel(spec)

    def holds(self, array: Array) -> bool:
        return is_on_host(array) and array.dtype == readable(array.dtype)

    def put(self, array: Array) -> Array:
        if self.holds(array):
            return array
        array = to_host(array)
        stored = collapse(array).astype(readable(array.dtype), copy=False)
        return stored if stored.shape == array.shape else np.broadcast_to(stored, array.shape)

    def chunk_rows(self, n: int, p: int) -> int | None:
        """A whole number of segments, so that chunking changes no rounding, and enough of them for every thread."""
        length, parts = segments(n)
        wanted = max(threads() * self.scratch_size // (length * (p + 2)), self.least_jobs(p)) if parts > 2 else 1
        return length * wanted if parts > 2 * wanted else None

    def least_jobs(self, p: int) -> int:
        """The fewest jobs that keep every thread busy: two SIMD packs each, or two jobs if `p` is too wide to pack."""
        return 2 * threads() * (NATIVE.pack if p <= launch.WIDEST_PACK else 1)

    def prefers_library_qr(self, p: int, calls: int) -> bool:
        """By the columns alone, so that a result does not depend on the batch. The crossover was chosen by timing."""
        return p >= 480

    def in_launch_order(self, rows: Rows) -> Rows:
        """Sort ragged models by length, since a SIMD pack takes as long as its longest model."""
        if rows.height is None or rows.count <= NATIVE.pack:
            return rows
        lengths = (rows.per_model(np, rows.end) - rows.per_model(np, rows.begin))[:, 0]
        if lengths.mean() >= 0.9 * lengths.max():
            return rows
        order = np.argsort(lengths.astype(np.uint16), kind="stable")  # NumPy sorts 16 bits by radix
        return rows.only(order if rows.models is None else rows.models[order])


CPU = CpuBackend()
