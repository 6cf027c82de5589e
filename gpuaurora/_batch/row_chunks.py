"""Rows that are not at hand: a model taller than memory, or one spread over workers, is read a piece at a time.

All that a fit takes from its rows are records that combine: triangles merge, and sums add. So the same solvers serve,
and only the primitives that read rows go through `across`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array

# ``work(backend, piece, *state)`` gives ``(models, parts, size)`` records.
Work = Callable[..., Array]
# ``condense(backend, records)`` gives the same in a few parts. A part of zeros changes nothing.
Condense = Callable[[Any, Array], Array]
# Arrays with an entry for each model meant along their first axis, or one for all.
State = tuple[Array, ...]


class ChunkReader(ABC):
    """The `reader` of a Rows, whose own arrays then tell the core only their shapes and dtypes."""

    @abstractmethod
    def map(self, backend: Any, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        """The records of the models meant, on `backend`, with every piece's parts side by side or condensed.

        `work` gets a piece on the device that it is given, with `models` None, and the state of the piece's models.
        """


class ViewReader(ChunkReader):
    """Pieces that are views of the rows' own arrays. Every part is kept, so the bits are those of the whole."""

    @abstractmethod
    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        """``work(span, piece)`` for each span of rows, in order, with the piece on `backend`."""

    @staticmethod
    def row_chunk(rows: Rows, start: int, stop: int) -> Rows:
        return replace(rows.between(start, stop), reader=None, whole=rows.n)

    def map(self, backend: Any, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        def read(_: slice, row_chunk: Rows) -> Array:
            return work(backend, row_chunk if row_chunk.models is None else row_chunk.chosen(backend.xp), *state)

        return backend.xp.concatenate(self.each(backend, rows, read), axis=1)


@dataclass(frozen=True)
class HostReader(ViewReader):
    """The pieces of rows that are on the host, which are read in turn."""

    length: int
    report: Callable[[int], None] = lambda rows: None

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        results = []
        for start in range(0, rows.n, self.length):
            row_chunk = self.row_chunk(rows, start, start + self.length)
            row_chunk = row_chunk.apply(lambda array, _: backend.put(array), rows.batch).only(rows.models)
            results.append(work(slice(start, start + self.length), row_chunk))
            self.report(row_chunk.n)
        return results


def across(backend: Any, rows: Rows, work: Work, condense: Condense, *state: Array) -> Array:
    """The records that `work` gives for these rows, wherever they are."""
    if rows.reader is None:
        return work(backend, rows, *state)
    return rows.reader.map(backend, rows, work, condense, state)


def share_of(state: State, models: Array | None) -> State:
    """The state of the models at these places."""
    return state if models is None else tuple(values if len(values) == 1 else values[models] for values in state)


def greatest(backend: Any, sizes: Array) -> Array:
    """Condenses magnitudes."""
    return sizes.max(axis=1, keepdims=True)


def stand_in(reader: ChunkReader, batch: tuple[int, ...], n: int, p: int, dtype: Any = float) -> Rows:
    """Rows with no data of their own."""
    return Rows(np.broadcast_to(np.zeros((), dtype), (n, p)), np.broadcast_to(0.0, n), None, batch, reader=reader)


@dataclass(frozen=True)
class _Derived(ChunkReader):
    source: Rows
    change: Callable[..., Rows]
    state: State

    def map(self, backend: Any, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        source, change, own = self.source, self.change, len(self.state)
        if rows.models is not None:
            source = source.only(rows.models if source.models is None else source.models[rows.models])

        def changed(backend: Any, row_chunk: Rows, *both: Array) -> Array:
            return work(backend, replace(change(backend, row_chunk, *both[:own]), whole=row_chunk.whole), *both[own:])

        return across(backend, source, changed, condense, *share_of(self.state, rows.models), *state)


def derive(backend: Any, rows: Rows, change: Callable[..., Rows], *state: Array) -> Rows:
    """The plain rows ``change(backend, rows, *state)`` of the models meant. Pieces are changed as they are read."""
    if rows.reader is None:
        return change(backend, rows, *state)
    return stand_in(_Derived(rows, change, state), (rows.count,), rows.n, rows.p)
