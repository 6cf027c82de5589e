"""Brings the inputs of a call, lazy or in memory, to one grid of blocks."""

import itertools
import math
import mmap
import uuid
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.task_spec import DataNode

from gpuaurora._batch.arguments import as_array, is_cupy, is_sparse
from gpuaurora._batch.broadcasting import BatchChunk, collapse, is_shared
from gpuaurora._batch.lazy import dask_array
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of, gpu
from gpuaurora._device.host import to_host
from gpuaurora._types import Array, ArrayLike, Shape

Chunks = tuple[tuple[int, ...], ...]  # the sizes of the blocks along each axis
Index = tuple[int, ...]  # of a block


class Operand(NamedTuple):
    """An input array. Its leading axes lie along the grid's last axes, and its last `inner` axes are never cut."""

    array: Array
    inner: int = 0

    @classmethod
    def of(cls, value: ArrayLike, name: str, inner: int = 0) -> "Operand":
        array = dask_array(value)
        if is_sparse(value) and name in ("y", "columns"):
            raise TypeError(
                f"{name} is sparse, which cannot go with Dask arrays: compute those, or pass {name}.toarray()"
            )
        if array is None:
            return cls(as_array(value, name, streamed=True), inner)
        if any(map(math.isnan, array.shape)):
            raise ValueError(
                f"{name} has chunks of unknown size, as after indexing by a mask: call its compute_chunk_sizes(), "
                "or keep the rows and give them weight 0"
            )
        return cls(array, inner)

    @property
    def lazy(self) -> bool:
        return isinstance(self.array, da.Array)

    @property
    def leading(self) -> Shape:
        return self.array.shape[: max(self.array.ndim - self.inner, 0)]

    @property
    def chunks(self) -> Chunks:
        """The sizes of its blocks along the leading axes."""
        return self.array.chunks[: len(self.leading)] if self.lazy else tuple((size,) for size in self.leading)

    @property
    def shared(self) -> bool:
        """Whether a call in memory would find it the same for all models."""
        return math.prod(self.leading) == 1 if self.lazy else is_shared(self.array, self.inner)

    @property
    def sample(self) -> Array:
        """An array of the library, and on the device, of its blocks."""
        return self.array._meta if self.lazy else self.array

    def ones(self, name: str) -> Array:
        """A broadcast array of ones, with its shape and the dtype that a call would read it in."""
        dtype = as_array(np.empty(0, self.array.dtype), name).dtype
        return np.broadcast_to(np.ones((), dtype), self.array.shape)

    def stand_in(self, name: str) -> Array:
        """An array in memory that a call's checks of shapes and dtypes can take in its place."""
        return self.ones(name) if self.lazy else self.array

    def on_grid(self, grid: Chunks, for_later: bool = True) -> da.Array:
        """As a Dask array with the grid's blocks along each leading axis that does not broadcast."""
        along = grid[len(grid) - len(self.leading) :]
        chunks = [sizes if sum(sizes) == size else (size,) for size, sizes in zip(self.leading, along, strict=True)]
        whole = (*chunks, *((size,) for size in self.array.shape[len(chunks) :]))
        if not self.lazy:
            return from_memory(self.array, whole, for_later)
        if not self.array.size:
            return from_memory(backend_like([self.sample]).xp.empty(self.array.shape, self.array.dtype), whole)
        # The other method sends blocks as plain NumPy buffers.
        return self.array.rechunk(whole, method=None if type(self.sample) is np.ndarray else "tasks")


def backend_like(samples: Iterable[Array]) -> Backend:
    """This process's backend for arrays like these. An empty sample says nothing of which GPU its blocks are on."""
    on_gpu = [sample for sample in samples if is_cupy(sample)]
    held = [sample for sample in on_gpu if sample.size]
    return gpu() if on_gpu and not held else destination_of(held)


def at_once(function: Callable[..., Array], arrays: Sequence[da.Array], shape: Shape) -> da.Array:
    """``function(*arrays)`` on the whole arrays, in one task. It gives floats of this shape, in the first's library."""
    whole = [Operand(array).on_grid(tuple((size,) for size in array.shape)) for array in arrays]
    task = dask.delayed(function, pure=True)(*(array.to_delayed(optimize_graph=False).item() for array in whole))
    return da.from_delayed(task, shape, meta=backend_like([arrays[0]._meta]).xp.empty((0,) * len(shape)))


def edges(sizes: Sequence[int]) -> list[int]:
    return [0, *itertools.accumulate(sizes)]


def blocks_of(chunks: Chunks) -> Iterator[tuple[Index, BatchChunk]]:
    """Each block's index, and its place in the whole."""
    spans = [[slice(*span) for span in itertools.pairwise(edges(sizes))] for sizes in chunks]
    return zip(itertools.product(*(range(len(sizes)) for sizes in chunks)), itertools.product(*spans), strict=True)


def common_grid(shape: Shape, chunkings: Iterable[Chunks]) -> Chunks:
    """The largest blocks of which each lies within one block of every chunking. None is empty, unless all are."""
    cuts = [{0, size} for size in shape]
    for chunks in chunkings:
        for axis, sizes in enumerate(chunks, len(shape) - len(chunks)):
            if sum(sizes) == shape[axis]:
                cuts[axis].update(edges(sizes))
    return tuple(tuple(np.diff(sorted(places)).tolist()) or (0,) for places in cuts)


def at_most(grid: Chunks, models: int) -> Chunks:
    """The grid with its blocks cut evenly, outer axes first, until none has more than this many models."""
    finer = list(grid)
    for axis, sizes in enumerate(grid):
        longest = max(models // max(math.prod(map(max, grid[axis + 1 :])), 1), 1)
        parts = [(size, max(-(-size // longest), 1)) for size in sizes]
        finer[axis] = tuple((size + k) // count for size, count in parts for k in range(count))
    return tuple(finer)


def _is_mapped(array: Any) -> bool:
    while isinstance(array, np.ndarray):
        array = array.base
    return isinstance(array, mmap.mmap)


def from_memory(array: Array, chunks: Chunks, for_later: bool = True) -> da.Array:
    """Like `da.from_array`, but each value is hashed once, and neither a broadcast axis nor a memory map is copied.

    Other arrays are copied if the graph is `for_later`, as they may change before it runs. Otherwise nothing is copied
    or hashed.
    """
    backend, stored, keeps = destination_of([array]), collapse(array), _is_mapped(array) or not for_later
    own = tuple(sizes if sum(sizes) == size else (size,) for size, sizes in zip(stored.shape, chunks, strict=True))
    with backend.activate():
        parts = {index: stored[(*chunk, ...)] for index, chunk in blocks_of(own)}
        parts = parts if keeps else {index: part.copy(order="C") for index, part in parts.items()}
        digests = [tokenize(np.ascontiguousarray(to_host(part))) for part in parts.values() if for_later]
        meta = backend.xp.empty((0,) * array.ndim, array.dtype)
    name = f"array-{tokenize(digests, own, backend.name) if for_later else uuid.uuid4().hex}"
    whole = da.Array({(name, *at): DataNode((name, *at), part) for at, part in parts.items()}, name, own, meta=meta)
    return whole if stored.shape == array.shape else da.broadcast_to(whole, array.shape, chunks, meta)
