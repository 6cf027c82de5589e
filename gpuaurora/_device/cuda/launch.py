"""Compiles a kernel for a GPU, and launches it."""

from typing import Any

import cupy

from gpuaurora._device.kernel import Kernel, KernelSpec
from gpuaurora._device.source import assemble
from gpuaurora._types import Array

_DEFAULT_SHARED = 48 * 1024  # the bytes of shared memory that a block has without opting in to more
STATIC_SHARED = 2048  # the bytes reserved for static __shared__ arrays, in a kernel that also has scratch


class CudaKernel(Kernel):
    """A compiled kernel. Each block holds a whole number of teams, and launches go on the current stream."""

    def __init__(self, spec: KernelSpec) -> None:
        self.threads, self.teams = spec.threads, spec.threads // spec.team
        self.block_doubles = self.teams * (spec.doubles | 1) if spec.doubles else 0
        self.shared = 8 * self.block_doubles if spec.in_shared else 0
        own = {"ON_HOST": 0, "THREADS": self.threads, "SCRATCH_DOUBLES": spec.doubles, "IN_SHARED": spec.in_shared}
        source = assemble(spec.name, {**spec.config, **own}, spec.headers)
        self.raw = cupy.RawKernel(source, spec.name.rpartition("/")[2], ("-std=c++17",))
        if self.shared > _DEFAULT_SHARED - STATIC_SHARED:
            self.raw.max_dynamic_shared_size_bytes = self.shared

    def blocks(self, jobs: int) -> int:
        return -(-jobs // self.teams)

    def overflow(self, jobs: int) -> Array | None:
        return None if self.shared else cupy.empty((self.blocks(jobs), self.block_doubles))

    def __call__(self, jobs: int, *args: Any, size: float = 1) -> None:
        if jobs:
            self.raw((self.blocks(jobs),), (self.threads,), args, shared_mem=self.shared)


def shared_doubles(device: int) -> int:
    """The dynamic shared memory that a block may ask for, less room for the kernels' static arrays."""
    return (cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"] - STATIC_SHARED) // 8


def address(array: Array | None) -> int:
    return 0 if array is None else array.data.ptr
