"""Reads rows that lie in Dask blocks: a task for each block gives records, and a tree of tasks combines them."""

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
from gpuaurora._batch.row_chunks import ChunkReader, Condense, State, Work, share_of
from gpuaurora._batch.rows import Rows, batch_chunks, collapse
from gpuaurora._dask.arrays import Operand, blocks_of, common_grid, edges
from gpuaurora._dask.blocks import from_arrays
from gpuaurora._dask.call import DaskCall
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, home_of
from gpuaurora._device.host import to_host
from gpuaurora._device.threads import inside_worker
from gpuaurora._layouts.labels import Labels, sort_rows
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._types import Array, Shape

FAN = 8  # the results that one task combines


class Records(NamedTuple):
    """What some blocks give. It travels as NumPy's, since a worker's GPU is its own."""

    places: Array  # among the models meant, rising
    values: Array  # (places, parts, size)


@dataclass(frozen=True)
class RowPass:
    """One reading of the rows."""

    work: Work
    condense: Condense
    device: str
    omit: bool
    has_response: bool

    def rows(self, block: dict[str, Array], batch: Shape) -> Rows:
        y = block["y"] if self.has_response else np.broadcast_to(0.0, block["y"].shape[-1:])
        return Rows(block["X"], y, block.get("weights"), batch, self.omit, offset=block.get("offset"))

    def read(self, backend: Backend, places: Array, runs: Iterator[tuple[Array, Rows]], state: State) -> Records:
        """`runs` are bounded pieces, with their models' places in `places`."""
        values = None
        for at, run in runs:
            row_chunk = run.apply(lambda array, _: backend.put(array), run.batch)
            shares = (backend.put(np.array(share, order="C")) for share in share_of(state, at))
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
    """`models` are the flat numbers, within the block, of those meant."""
    home, rows = home_of(block.values()), row_pass.rows(block, batch)
    backend = choose(row_pass.device, home)
    limit = max(backend.scratch_size // (rows.n * (rows.p + 2) + 2 * (rows.p + 2) ** 2), 1)

    def runs() -> Iterator[tuple[Array, Rows]]:
        if len(models) == rows.count:
            yield from ((flat, rows.within(chunk)) for flat, chunk in batch_chunks(batch, limit))
            return
        for first in range(0, len(models), limit):
            at = slice(first, first + limit)
            with home.activate():
                copy = rows.apply(lambda array, _: home.put(array), batch).only(home.put(models[at])).chosen(home.xp)
            yield at, copy

    with inside_worker(), backend.activate():
        return row_pass.read(backend, share[0], runs(), share[1])


def _read_groups(
    row_pass: RowPass, block: dict[str, Array], share: tuple[Array, State], sorting: Any, groups: Array
) -> Records:
    """`groups` are the places, among those that the block holds, of the ones meant."""
    backend = choose(row_pass.device, home_of(block.values()))
    begin, end = sorting.bounds[groups, None], sorting.bounds[groups + 1, None]
    height = int((end - begin).max())
    rows = replace(row_pass.rows(block, (len(groups),)), begin=begin, end=end, height=height)

    def runs() -> Iterator[tuple[Array, Rows]]:
        table = replace(rows, order=sorting.order).apply(lambda array, _: backend.put(array), rows.batch)
        for part in in_copies(backend, table):
            spans = {name: values[part.models] for name, values in table.inputs().items()}
            yield backend.get(part.models), replace(part, batch=(part.count,), models=None, **spans)

    with inside_worker(), backend.activate():
        return row_pass.read(backend, share[0], runs(), share[1])


def _combine(row_pass: RowPass, results: list[Records]) -> Records:
    """Only the models that are in several of the results need any arithmetic."""
    every, values = (np.concatenate(parts) for parts in zip(*results, strict=True))
    order = np.argsort(every, kind="stable")
    places, first, counts = np.unique(every[order], return_index=True, return_counts=True)
    combined, backend = values[order[first]], choose(row_pass.device, home_of(()))
    with inside_worker(), backend.activate():
        for count in np.unique(counts[counts > 1]).tolist():
            alike, run = np.flatnonzero(counts == count), backend.scratch_size // (2 * count * values[0].size) + 1
            for at in np.split(alike, range(run, len(alike), run)):
                parts = values[order[first[at, None] + np.arange(count)]].reshape(len(at), -1, values.shape[-1])
                combined[at] = backend.get(row_pass.condense(backend, backend.put(parts)))
    return Records(places, combined)


class Leaves(NamedTuple):
    """BlockGrid that hold rows of the same models."""

    places: Array  # of those models, among the ones meant
    blocks: Sequence[tuple[Any, ...]]  # for each, its key and the last arguments of `read`


class _Blocks(ChunkReader):
    read: Any
    device: str
    sources: list[Any]  # the collections that its tasks read

    @abstractmethod
    def trees(self, numbers: Array) -> Iterator[list[Leaves]]:
        """The blocks that hold rows of the models with these rising numbers. No model is in two trees."""

    def map(self, backend: Backend, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        numbers = np.broadcast_to(to_host(rows.number)[..., 0], rows.batch).ravel()
        numbers = numbers if rows.models is None else numbers[to_host(rows.models)]
        # The stand-in for y holds ones. `Rows.design` puts zeros in its place.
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
                share = add("state", DataNode, (places, share_of(state, places)))
                level += [add("read", Task, self.read, own, TaskRef(key), share, *rest) for key, *rest in blocks]
            while len(level) > 1:
                runs = [level[first : first + FAN] for first in range(0, len(level), FAN)]
                level = [add("combine", Task, _combine, own, List(*run)) for run in runs]
            roots += level
        last = add("gather", Task, _gather, len(numbers), List(*roots))
        graph = HighLevelGraph.from_collections(token, {task.key: task for task in tasks}, dependencies=self.sources)
        return backend.put(_Result(last.key, graph, layer=token).compute())


class _Result(Delayed):
    """Optimised as an array is, which merges the steps that make a block into one task."""

    __slots__ = ()
    __dask_optimize__ = property(lambda self: da.Array.__dask_optimize__)


def _gather(count: int, results: list[Records]) -> Array:
    values = np.zeros((count, *results[0].values.shape[1:]))
    for places, part in results:
        values[places] = part
    return values


class BlocksOfStack(_Blocks):
    read = staticmethod(_read_stack)

    def __init__(self, call: DaskCall, device: str) -> None:
        batch = common_grid(call.series, [each.chunks for each in call.along_rows.values()])
        self.device, self.grid, arrays = device, (*batch, call.row_blocks), {}
        for name, each in call.along_rows.items():
            # The rows are now one more axis of the grid. What all models share must stay one array.
            array = each.array if each.lazy else collapse(each.array, each.inner)
            placed = Operand(array, each.inner - 1).on_grid(self.grid, for_later=False)
            arrays[name] = placed if each.lazy else placed.persist(), each.inner - 1  # sent once, not in every pass
        self.blocks = from_arrays("rows", _bundle, (" ".join(arrays),), list(arrays.values()), self.grid)
        self.sources = [self.blocks]

    def trees(self, numbers: Array) -> Iterator[list[Leaves]]:
        *batch, along_rows = self.grid
        # With a first axis of length 1, a single model needs no case of its own.
        cuts = [np.array(edges(sizes)) for sizes in ((1,), *batch)]
        at: Any = np.unravel_index(numbers, [along[-1] for along in cuts])
        homes: list[Array] = [
            np.searchsorted(along, places, "right") - 1 for along, places in zip(cuts, at, strict=True)
        ]
        flat: Array = np.ravel_multi_index(homes, [len(along) - 1 for along in cuts])
        order: Array = np.argsort(flat, kind="stable")
        for places in np.split(order, np.flatnonzero(np.diff(flat[order])) + 1):
            index = [int(home[places[0]]) for home in homes]
            shape = [int(along[block + 1] - along[block]) for along, block in zip(cuts, index, strict=True)]
            within = [values[places] - along[block] for values, along, block in zip(at, cuts, index, strict=True)]
            rest = tuple(shape[1:]), np.ravel_multi_index(within, shape)
            yield [Leaves(places, [(self.blocks.key([*index[1:], row]), *rest) for row in range(len(along_rows))])]


class BlocksOfGroups(_Blocks):
    read = staticmethod(_read_groups)

    def __init__(self, table: BlocksOfStack, group_of_row: Array) -> None:
        self.device, self.blocks = table.device, table.blocks
        host = home_of((), table.device)
        sortings = [sort_rows(host, Labels(group_of_row[chunk], None)) for _, chunk in blocks_of(table.grid)]
        self.held = [sorting.distinct for sorting in sortings]
        self.sortings = dask.persist(*(dask.delayed(sorting, traverse=False) for sorting in sortings))
        self.sources = [*table.sources, *self.sortings]

    def trees(self, numbers: Array) -> Iterator[list[Leaves]]:
        tree = []
        for row, (held, sorting) in enumerate(zip(self.held, self.sortings, strict=True)):
            places = np.minimum(np.searchsorted(numbers, held), len(numbers) - 1)
            if len(meant := np.flatnonzero(numbers[places] == held)):
                tree.append(Leaves(places[meant], [(self.blocks.key([row]), TaskRef(sorting.key), meant)]))
        yield tree
