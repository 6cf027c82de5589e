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


def describe(
    backend: KernelBackend, batch: Shape, operands: Sequence[tuple[Array | None, int]]
) -> tuple[int, list[int]]:
    """The fields of a Batch and its Operands, from ``(array, inner axes)`` pairs, and the number of batch axes.

    Axes that every operand steps through evenly are merged, so that most batches have one.
    """
    layouts = tuple([None if array is None else (array.shape, array.strides, inner) for array, inner in operands])
    axes, template = _strides(batch, layouts)
    fields = template.copy()
    fields[axes :: axes + 3] = [0 if array is None else backend.address(array) for array, _ in operands]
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
