"""Reads rows that lie in Dask blocks: a task for each block gives records, and a tree of tasks combines them.

For R factors this is TSQR; for sums such as X'WX it is a tree reduction. Only the records leave a worker.
"""

import uuid
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import dask
import dask.array as da
import numpy as np
from dask.delayed import Delayed
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import DataNode, List, Task, TaskRef

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.broadcasting import batch_chunks, collapse
from gpuaurora._batch.predictors import predictor_names
from gpuaurora._batch.row_chunks import ChunkReader, Condense, State, Work, select_state
from gpuaurora._batch.rows import Rows
from gpuaurora._curves.columns import as_columns
from gpuaurora._dask.arrays import Operand, blocks_of, common_grid, edges
from gpuaurora._dask.blocks import from_arrays
from gpuaurora._dask.call import DaskCall
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.host import to_host
from gpuaurora._device.threads import inside_worker
from gpuaurora._layouts.labels import Labels, sort_rows
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._types import Array, Shape

FAN_IN = 8  # the results that one task of the tree combines


class Records(NamedTuple):
    """The records from some blocks. They travel as NumPy arrays, since workers may have different GPUs."""

    places: Array  # among the selected models, in increasing order
    values: Array  # (places, parts, size)


@dataclass(frozen=True)
class RowPass:
    """One pass over the rows: what to compute from each block, and how to combine the results."""

    work: Work
    condense: Condense
    device: str
    omit: bool
    has_response: bool

    def rows(self, block: dict[str, Array], batch: Shape) -> Rows:
        y = block["y"] if self.has_response else np.broadcast_to(0.0, block["y"].shape[-1:])
        optional: dict[str, Any] = {name: block.get(name) for name in ("offset", "cluster")}
        X = (
            block["X"]
            if "X" in block
            else as_columns([block[name] for name in predictor_names("x") if name in block], "x")
        )
        return Rows(X, y, block.get("weights"), batch, self.omit, **optional)

    def read(self, backend: Backend, places: Array, chunks: Iterator[tuple[Array, Rows]], state: State) -> Records:
        """The records of one block. `chunks` gives its batch chunks, each with its models' positions in `places`."""
        values = None
        for at, chunk in chunks:
            row_chunk = chunk.apply(lambda array, _: backend.put(array), chunk.batch)
            shares = (backend.put(np.array(share, order="C")) for share in select_state(state, at))
            part = self.work(backend, row_chunk, *shares)
            if values is None:
                values = np.empty((len(places), *self.condense(backend, part[:1]).shape[1:]))
            values[at] = backend.get(part if part.shape[1] == values.shape[1] else self.condense(backend, part))
        return Records(places, values)


def _bundle(names: str, *blocks: Array) -> dict[str, Array]:
    return {name: as_array(block, name) for name, block in zip(names.split(), blocks, strict=True)}


def _read_stack(
    row_pass: RowPass, block: dict[str, Array], share: tuple[Array, State], batch: Shape, models: Array
) -> Records:
    """The task for a block of a stack. `models` are the flat numbers of the selected models within the block."""
    source, rows = destination_of(block.values()), row_pass.rows(block, batch)
    backend = choose(row_pass.device, source)
    limit = max(backend.scratch_size // (rows.n * (rows.p + 2) + 2 * (rows.p + 2) ** 2), 1)

    def chunks() -> Iterator[tuple[Array, Rows]]:
        if len(models) == rows.count:
            yield from ((flat, rows.within(chunk)) for flat, chunk in batch_chunks(batch, limit))
            return
        for first in range(0, len(models), limit):
            at = slice(first, first + limit)
            with source.activate():
                copy = (
                    rows.apply(lambda array, _: source.put(array), batch).only(source.put(models[at])).chosen(source.xp)
                )
            yield at, copy

    with inside_worker(), backend.activate():
        return row_pass.read(backend, share[0], chunks(), share[1])


def _read_groups(
    row_pass: RowPass, block: dict[str, Array], share: tuple[Array, State], sorting: Any, groups: Array
) -> Records:
    """The task for a block of a table. `groups` are the positions of the selected ones among those that it holds."""
    backend = choose(row_pass.device, destination_of(block.values()))
    begin, end = sorting.bounds[groups, None], sorting.bounds[groups + 1, None]
    height = int((end - begin).max())
    rows = replace(row_pass.rows(block, (len(groups),)), begin=begin, end=end, height=height)

    def chunks() -> Iterator[tuple[Array, Rows]]:
        table = replace(rows, order=sorting.order).apply(lambda array, _: backend.put(array), rows.batch)
        for part in in_copies(backend, table):
            spans = {name: values[part.models] for name, values in table.inputs().items()}
            yield backend.get(part.models), replace(part, batch=(part.count,), models=None, **spans)

    with inside_worker(), backend.activate():
        return row_pass.read(backend, share[0], chunks(), share[1])


def _combine(row_pass: RowPass, results: list[Records]) -> Records:
    """One node of the tree. Only the models that are in several of the results need any arithmetic."""
    every, values = (np.concatenate(parts) for parts in zip(*results, strict=True))
    order = np.argsort(every, kind="stable")
    places, first, counts = np.unique(every[order], return_index=True, return_counts=True)
    combined, backend = values[order[first]], choose(row_pass.device, destination_of(()))
    with inside_worker(), backend.activate():
        for count in np.unique(counts[counts > 1]).tolist():
            alike, step = np.flatnonzero(counts == count), backend.scratch_size // (2 * count * values[0].size) + 1
            for at in np.split(alike, range(step, len(alike), step)):
                parts = values[order[first[at, None] + np.arange(count)]].reshape(len(at), -1, values.shape[-1])
                combined[at] = backend.get(row_pass.condense(backend, backend.put(parts)))
    return Records(places, combined)


class Leaves(NamedTuple):
    """BlockGrid that hold rows of the same models."""

    places: Array  # of those models, among the selected ones
    blocks: Sequence[tuple[Any, ...]]  # for each, its key and the last arguments of `read`


class _BlockReader(ChunkReader):
    """Builds and computes one graph for each pass."""

    read: Any  # the function that each block's task chunks
    device: str
    sources: list[Any]  # the collections that its tasks read

    @abstractmethod
    def trees(self, numbers: Array) -> Iterator[list[Leaves]]:
        """The blocks that hold rows of the models with these increasing numbers. No model is in two trees."""

    def map(self, backend: Backend, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        numbers = np.broadcast_to(to_host(rows.number)[..., 0], rows.batch).ravel()
        numbers = numbers if rows.models is None else numbers[to_host(rows.models)]
        # The stand-in for y holds ones, unless `Rows.design` has put zeros there to factor the design alone.
        row_pass = RowPass(work, condense, self.device, rows.omit, bool(rows.y[(0,) * rows.y.ndim]))
        state, token = tuple(map(to_host, state)), uuid.uuid4().hex
        tasks: list[Any] = [DataNode(f"pass-{token}", row_pass)]

        def add(label: str, kind: Any, *arguments: Any) -> TaskRef:
            tasks.append(kind((f"{label}-{token}", len(tasks)), *arguments))
            return TaskRef(tasks[-1].key)

        own, roots = TaskRef(tasks[0].key), []
        for tree in self.trees(numbers):
            level = []
            for places, blocks in tree:
                share = add("state", DataNode, (places, select_state(state, places)))
                level += [add("read", Task, self.read, own, TaskRef(key), share, *rest) for key, *rest in blocks]
            while len(level) > 1:
                children = [level[first : first + FAN_IN] for first in range(0, len(level), FAN_IN)]
                level = [add("combine", Task, _combine, own, List(*nodes)) for nodes in children]
            roots += level
        last = add("gather", Task, _gather, len(numbers), List(*roots))
        graph = HighLevelGraph.from_collections(token, {task.key: task for task in tasks}, dependencies=self.sources)
        return backend.put(_Result(last.key, graph, layer=token).compute())


class _Result(Delayed):
    """Optimised as an array is, so that the steps which make a block are fused into one task."""

    __slots__ = ()
    __dask_optimize__ = property(lambda self: da.Array.__dask_optimize__)


def _gather(count: int, results: list[Records]) -> Array:
    values = np.zeros((count, *results[0].values.shape[1:]))
    for places, part in results:
        values[places] = part
    return values


class BlocksOfStack(_BlockReader):
    """Reads a stack of models, which may be cut along the batch as well as along the rows.

    It takes the rows in `order`, which sorts them by any clusters.
    """

    read = staticmethod(_read_stack)

    def __init__(self, call: DaskCall, device: str) -> None:
        batch = common_grid(call.series, [each.chunks for each in call.along_rows.values()])
        # A block of no rows would part a cluster.
        self.device, self.grid, arrays = device, (*batch, tuple(filter(None, call.row_blocks)) or (0,)), {}
        self.order: Array | slice = slice(None)
        operands = call.along_rows
        if (cluster := call.plan.rows.cluster) is not None:
            operands = operands | {"cluster": Operand(cluster := to_host(cluster), 1)}
            if (order := sort_rows(destination_of(()), Labels(cluster, None)).order) is not None:
                self.order = order
        for name, each in operands.items():
            # The rows are now one more axis of the grid. What all models share must stay one array.
            array = each.array if each.lazy else collapse(each.array, each.inner)
            array = array[(..., self.order, slice(None))[: each.inner + 1]]
            placed = Operand(array, each.inner - 1).on_grid(self.grid, for_later=False)
            arrays[name] = placed if each.lazy else placed.persist(), each.inner - 1  # sent once, not in every pass
        self.blocks = from_arrays("rows", _bundle, (" ".join(arrays),), list(arrays.values()), self.grid)
        self.sources = [self.blocks]

    def trees(self, numbers: Array) -> Iterator[list[Leaves]]:
        *batch, along_rows = self.grid
        # With a first axis of length 1, a single model needs no case of its own.
        cuts = [np.array(edges(sizes)) for sizes in ((1,), *batch)]
        at: Any = np.unravel_index(numbers, [along[-1] for along in cuts])
        blocks: list[Array] = [
            np.searchsorted(along, places, "right") - 1 for along, places in zip(cuts, at, strict=True)
        ]
        flat: Array = np.ravel_multi_index(blocks, [len(along) - 1 for along in cuts])
        order: Array = np.argsort(flat, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(flat[order])) + 1):
            index = [int(along[places[0]]) for along in blocks]
            shape = [int(along[block + 1] - along[block]) for along, block in zip(cuts, index, strict=True)]
            within = [values[places] - along[block] for values, along, block in zip(at, cuts, index, strict=True)]
            rest = tuple(shape[1:]), np.ravel_multi_index(within, shape)
            yield [Leaves(places, [(self.blocks.key([*index[1:], row]), *rest) for row in range(len(along_rows))])]


class BlocksOfGroups(_BlockReader):
    """Reads the groups of one table. Each block's rows are sorted by group once, and the order is persisted."""

    read = staticmethod(_read_groups)

    def __init__(self, table: BlocksOfStack, group_of_row: Array) -> None:
        self.device, self.blocks = table.device, table.blocks
        host, group_of_row = destination_of((), table.device), group_of_row[table.order]
        sortings = [sort_rows(host, Labels(group_of_row[chunk], None)) for _, chunk in blocks_of(table.grid)]
        self.held = [sorting.distinct for sorting in sortings]
        self.sortings = dask.persist(*(dask.delayed(sorting, traverse=False) for sorting in sortings))
        self.sources = [*table.sources, *self.sortings]

    def trees(self, numbers: Array) -> Iterator[list[Leaves]]:
        tree = []
        for row, (held, sorting) in enumerate(zip(self.held, self.sortings, strict=True)):
            places = np.minimum(np.searchsorted(numbers, held), len(numbers) - 1)
            if len(found := np.flatnonzero(numbers[places] == held)):
                tree.append(Leaves(places[found], [(self.blocks.key([row]), TaskRef(sorting.key), found)]))
        yield tree
