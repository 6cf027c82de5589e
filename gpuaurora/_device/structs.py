"""Packs the structs that kernels take."""

import struct
from collections.abc import Callable, Sequence
from functools import cache, lru_cache

import numpy as np

from gpuaurora._device.kernel import KernelBackend
from gpuaurora._types import Array, Shape


@cache
def _packer(form: str) -> tuple[Callable[..., bytes], np.dtype]:
    return struct.Struct(form).pack, np.dtype(f"V{struct.calcsize(form)}")


def by_value(form: str, *fields: float) -> Array:
    """A struct argument. `form` is in the notation of the `struct` module."""
    pack, dtype = _packer(form)
    return np.ndarray((1,), dtype, pack(*fields))


def integers(*fields: int) -> Array:
    """A struct argument whose fields are all 64-bit integers or pointers."""
    return by_value(f"{len(fields)}q", *fields)


def operand_fields(
    backend: KernelBackend, batch: Shape, operands: Sequence[tuple[Array | None, int]]
) -> tuple[int, list[int]]:
    """The number of batch axes, and the fields of a Batch and its Operands (see kernels/common/operand.cuh).

    `operands` are ``(array, number of axes after the batch)`` pairs. Adjacent batch axes are merged where every
    operand's strides allow, so that most batches have one.
    """
    geometries = tuple([None if array is None else (array.shape, array.strides, inner) for array, inner in operands])
    axes, template = _strides(batch, geometries)
    fields = template.copy()
    fields[axes :: axes + 3] = [0 if array is None else backend.address(array) for array, _ in operands]
    return axes, fields


@lru_cache(maxsize=1024)
def _strides(batch: Shape, geometries: tuple[tuple[Shape, Shape, int] | None, ...]) -> tuple[int, list[int]]:
    """`operand_fields` with zeros for the addresses. It is cached because shapes and strides seldom change."""
    shaped = [geometry or ((), (), 0) for geometry in geometries]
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
        extents, steps = [1], [[0] * len(geometries)]
    fields = extents.copy()
    for which, (_, strides, inner) in enumerate(shaped):
        fields += [0, *[axis[which] for axis in steps], *(*strides[len(strides) - inner :], 0, 0)[:2]]
    return len(extents), fields
