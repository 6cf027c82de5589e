"""Compiles kernels, packs their arguments and launches them."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any

import cupy
import numpy as np

from gpuaurora._backend.cuda.source import assemble
from gpuaurora._types import Array, Shape

_DEFAULT_SHARED = 48 * 1024  # bytes that a block has without asking
STATIC_SHARED = 2048  # the most that the static arrays take, in a kernel that also has scratch


class Kernel:
    """A compiled kernel whose blocks hold whole teams, each with `doubles` of scratch.

    That is in dynamic shared memory, or else in the array from `overflow`. A size that is not the kernel's own is a
    compile error: see kernels/scratch.cuh.
    """

    def __init__(
        self,
        name: str,
        config: Mapping[str, object],
        team: int,
        threads: int,
        doubles: int = 0,
        traced: str = "",
        in_shared: bool = True,
    ) -> None:
        self.threads, self.teams = threads, threads // team
        self.block_doubles = self.teams * (doubles | 1) if doubles else 0
        self.shared = 8 * self.block_doubles if in_shared else 0
        config = {**config, "THREADS": threads, "SCRATCH_DOUBLES": doubles, "IN_SHARED": in_shared}
        self.raw = cupy.RawKernel(assemble(name, config, traced), name, ("-std=c++17",))
        if self.shared > _DEFAULT_SHARED - STATIC_SHARED:
            self.raw.max_dynamic_shared_size_bytes = self.shared

    def blocks(self, jobs: int) -> int:
        return -(-jobs // self.teams)

    def overflow(self, jobs: int) -> Array | None:
        """The scratch of a launch, if it is not in shared memory."""
        return None if self.shared else cupy.empty((self.blocks(jobs), self.block_doubles))

    def __call__(self, jobs: int, *args: Any) -> None:
        """Run one team for each job, on the current stream."""
        if jobs:
            self.raw((self.blocks(jobs),), (self.threads,), args, shared_mem=self.shared)


@cache
def shared_doubles(device: int) -> int:
    """The dynamic shared memory that a block may ask for, less room for the kernels' static arrays."""
    return (cupy.cuda.Device(device).attributes["MaxSharedMemoryPerBlockOptin"] - STATIC_SHARED) // 8


def address(array: Array | None) -> int:
    return 0 if array is None else array.data.ptr


@cache
def _packer(form: str) -> tuple[Callable[..., bytes], np.dtype]:
    return struct.Struct(form).pack, np.dtype(f"V{struct.calcsize(form)}")


def by_value(form: str, *fields: float) -> Array:
    """A struct argument. `form` is in the notation of the `struct` module."""
    pack, dtype = _packer(form)
    return np.frombuffer(pack(*fields), dtype)


def integers(*fields: int) -> Array:
    """A struct argument whose fields are all 64-bit integers or pointers."""
    return by_value(f"{len(fields)}q", *fields)


def describe(batch: Shape, operands: Sequence[tuple[Array | None, int]]) -> tuple[int, list[int]]:
    """The fields of a Batch and its Operands, from ``(array, inner axes)`` pairs, and the number of batch axes.

    Axes that every operand steps through evenly are merged, so that most batches have one.
    """
    layouts = tuple([None if array is None else (array.shape, array.strides, inner) for array, inner in operands])
    axes, template = _strides(batch, layouts)
    fields = template.copy()
    fields[axes :: axes + 3] = [0 if array is None else array.data.ptr for array, _ in operands]
    return axes, fields


@lru_cache(maxsize=1024)
def _strides(batch: Shape, layouts: tuple[tuple[Shape, Shape, int] | None, ...]) -> tuple[int, list[int]]:
    """All of `describe` but the addresses, which is most of the work and seldom changes from call to call."""
    shaped = [layout or ((), (), 0) for layout in layouts]
    extents: list[int] = []
    steps: list[list[int]] = []
    for back in range(1, len(batch) + 1):
        if batch[-back] == 1:
            continue
        here = [
            strides[-back - inner] if len(shape) >= back + inner and shape[-back - inner] != 1 else 0
            for shape, strides, inner in shaped
        ]
        if steps and here == [step * extents[0] for step in steps[0]]:
            extents[0] *= batch[-back]
        else:
            extents.insert(0, batch[-back])
            steps.insert(0, here)
    if not steps:
        extents, steps = [1], [[0] * len(layouts)]
    fields = extents.copy()
    for which, (_, strides, inner) in enumerate(shaped):
        fields += [0, *[axis[which] for axis in steps], *(*strides[len(strides) - inner :], 0, 0)[:2]]
    return len(extents), fields
