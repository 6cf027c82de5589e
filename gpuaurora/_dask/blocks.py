"""Grids of tasks, usually with an ordinary fit as each result: building them, mapping over them and joining them."""

import bisect
import copy
import itertools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.sizeof import sizeof
from dask.task_spec import List, Task, TaskRef

from gpuaurora._batch.broadcasting import BatchChunk, collapse
from gpuaurora._dask.arrays import Chunks, Index, Operand, backend_like, blocks_of, common_grid, edges
from gpuaurora._device.threads import inside_worker
from gpuaurora._results.fields import RECORD, Batch
from gpuaurora._types import Array, Shape


@sizeof.register(Batch)
def _size_of_fit(fit: Batch) -> int:
    """Workers place and spill results by their size."""
    return sum(collapse(values).nbytes for values in (*fit._stored.values(), fit._records) if values is not None)


class Unfused(Task):
    """A task that Dask does not fuse with the fit that it reads.

    Collections of different kinds are optimised apart, so each would compute its own fused copy of that fit.
    """

    __slots__ = ()

    @property
    def block_fusion(self) -> bool:
        return True


@dataclass(frozen=True)
class BlockGrid:
    """A task for each block of a grid. Its key ends in `padding` zeros, for axes that every block has whole."""

    graph: HighLevelGraph
    name: str
    chunks: Chunks
    padding: int = 0

    @classmethod
    def of(
        cls, name: str, tasks: Sequence[Any], chunks: Chunks, sources: Sequence[Any], padding: int = 0
    ) -> "BlockGrid":
        layer = {task.key: task for task in tasks}
        return cls(HighLevelGraph.from_collections(name, layer, dependencies=sources), name, chunks, padding)

    @property
    def shape(self) -> Shape:
        return tuple(map(sum, self.chunks))

    def key(self, index: Sequence[int]) -> tuple[Any, ...]:
        return self.name, *index, *(0,) * self.padding

    def __dask_graph__(self) -> HighLevelGraph:
        return self.graph

    def __dask_layers__(self) -> tuple[str]:
        return (self.name,)

    def __dask_keys__(self) -> list[Any]:
        return [self.key(index) for index, _ in blocks_of(self.chunks)]

    def as_array(self, tail: Shape, dtype: Any, samples: Iterable[Array]) -> da.Array:
        """For tasks that give arrays with these axes after the grid's, from inputs like `samples`."""
        chunks = (*self.chunks, *((size,) for size in tail))
        return da.Array(self.graph, self.name, chunks, meta=backend_like(samples).xp.empty((0,) * len(chunks), dtype))


def from_arrays(
    label: str,
    function: Callable[..., Any],
    leading: Sequence[Any],
    arrays: Sequence[tuple[da.Array, int]],
    grid: Chunks,
) -> BlockGrid:
    """``function(*leading, *blocks)`` for ``(array, inner)`` pairs on the grid, in the task that reads the blocks."""
    axes, arguments = list(range(len(grid))), [part for value in leading for part in (value, None)]
    for array, inner in arrays:
        # Dask fuses blockwise tasks only if no axis is contracted, so the result keeps them all.
        whole = range(len(axes), len(axes) + inner)
        arguments += [array, (*range(len(grid) - array.ndim + inner, len(grid)), *whole)]
        axes += whole
    meta = np.empty((0,) * len(axes), object)
    unused = dict.fromkeys(range(len(grid) - max(array.ndim - inner for array, inner in arrays)), 1)
    result = da.blockwise(
        function, tuple(axes), *arguments, token=label, meta=meta, new_axes=unused, align_arrays=False
    )
    return BlockGrid(result.dask, result.name, grid, len(axes) - len(grid))


def _sources(chunks: Chunks, grid: Chunks) -> list[list[tuple[int, slice]]]:
    """Along each of the last axes of `grid`: the block of `chunks` that each of its blocks lies in, and where."""
    found = []
    for sizes, wanted in zip(chunks, grid[len(grid) - len(chunks) :], strict=True):
        starts, along = edges(sizes), []
        for start, stop in itertools.pairwise(edges(wanted)):
            number = bisect.bisect_right(starts, start, hi=len(sizes)) - 1
            broadcasts, origin = starts[-1] != sum(wanted), starts[number]
            whole = broadcasts or stop - start == sizes[number]
            along.append((0 if broadcasts else number, slice(None) if whole else slice(start - origin, stop - origin)))
        found.append(along)
    return found


def _locate(sources: list[list[tuple[int, slice]]], index: Index) -> tuple[Index, BatchChunk]:
    """The source block that the grid's block `index` lies in, and its slices within that."""
    pairs = [along[at] for along, at in zip(sources, index[len(index) - len(sources) :], strict=True)]
    return tuple(number for number, _ in pairs), tuple(part for _, part in pairs)


def _apply(
    function: Callable[..., Any], fits: list[Any], batch_chunks: list[BatchChunk], names: list[str], arrays: list[Array]
) -> Any:
    # A fit caches the fields that it computes, and a task must not change its inputs.
    own = [
        fit[chunk] if any(part != slice(None) for part in chunk) else copy.copy(fit)
        for fit, chunk in zip(fits, batch_chunks, strict=True)
    ]
    with inside_worker():
        return function(*own, **dict(zip(names, arrays, strict=True)))


def map_blocks(
    label: str,
    function: Callable[..., Any],
    fits: Sequence[BlockGrid],
    operands: Mapping[str, Operand] | None = None,
    along_rows: bool = False,
    padding: int = 0,
) -> BlockGrid:
    """``function(*fits, **operands)`` for each block of the grid that they all broadcast to.

    With `along_rows`, the operands have one more leading axis than the fits, after the batch.
    """
    operands = operands or {}
    chunkings = [(*fit.chunks, *[(1,)] * along_rows) for fit in fits] + [each.chunks for each in operands.values()]
    grid = common_grid(np.broadcast_shapes(*(tuple(map(sum, chunks)) for chunks in chunkings)), chunkings)
    arrays = [operand.on_grid(grid) for operand in operands.values()]
    name = f"{label}-{tokenize(function, [fit.name for fit in fits], list(operands), arrays, grid, padding)}"
    of_fits = [_sources(fit.chunks, grid[: len(grid) - along_rows]) for fit in fits]
    of_arrays = [
        _sources(array.chunks[: len(operand.leading)], grid)
        for array, operand in zip(arrays, operands.values(), strict=True)
    ]

    def task(index: Index) -> Task:
        places = [_locate(sources, index[: len(index) - along_rows]) for sources in of_fits]
        own = List(*(TaskRef(fit.key(at)) for fit, (at, _) in zip(fits, places, strict=True)))
        inputs = [
            TaskRef((array.name, *_locate(sources, index)[0], *(0,) * (array.ndim - len(sources))))
            for array, sources in zip(arrays, of_arrays, strict=True)
        ]
        batch_chunks = [chunk for _, chunk in places]
        return Unfused(
            (name, *index, *(0,) * padding), _apply, function, own, batch_chunks, list(operands), List(*inputs)
        )

    return BlockGrid.of(name, [task(index) for index, _ in blocks_of(grid)], grid, [*fits, *arrays], padding)


def _with_one_table(fits: Sequence[Batch]) -> Sequence[Batch]:
    """Copies of the fits that share one table of null-vector records, with their models' numbers shifted to match."""
    tables = [fit._records for fit in fits if fit._records is not None]
    if not tables:
        return fits
    backend, copies, before = fits[0]._backend, [copy.copy(fit) for fit in fits], 0
    with backend.activate():
        xp = backend.xp
        table = xp.concatenate([backend.put(part) for part in (tables[0][:1], *(own[1:] for own in tables))])
        for fit in copies:
            numbers = xp.zeros(fit.shape, np.int32)
            if fit._records is not None:
                own = backend.put(fit._stored[RECORD])
                numbers, before = xp.where(own > 0, own + before, 0), before + len(fit._records) - 1
            fit._records, fit._stored = table, fit._stored | {RECORD: numbers}
    return copies


def join(fits: Sequence[Batch], chunks: Chunks) -> Any:
    """One fit from those of every block, in the order of `blocks_of`. It shares no memory with them."""
    fits = _with_one_table(fits)
    shape, whole = tuple(map(sum, chunks)), copy.copy(fits[0])
    backend, axes = whole._backend, len(chunks)
    stored = {}
    with backend.activate():
        xp = backend.xp
        for name in [name for name in whole._stored if all(name in fit._stored for fit in fits)]:
            parts = [backend.put(fit._stored[name]) for fit in fits]
            if _is_common(xp, parts, fits):
                stored[name] = parts[0].copy()
                continue
            stored[name] = xp.empty(shape + parts[0].shape[axes:], parts[0].dtype)
            for (_, chunk), part in zip(blocks_of(chunks), parts, strict=True):
                stored[name][(*chunk, ...)] = part
    whole._stored, whole.shape, whole.device = stored, shape, ", ".join(sorted({fit.device for fit in fits}))
    return whole


def _is_common(xp: Any, parts: list[Array], fits: Sequence[Batch]) -> bool:
    """Whether all models share these values, as they do the factor of one design."""
    axes = len(fits[0].shape)
    if any(math.prod(part.shape[:axes]) != 1 for part in parts) or all(math.prod(fit.shape) == 1 for fit in fits):
        return False
    return all(bool(xp.array_equal(part, parts[0], equal_nan=True)) for part in parts)
