"""Reads a model's rows in row chunks, when it is taller than memory or its rows are spread over Dask workers.

A fit takes from its rows only small records that can be combined across chunks: R factors merge by TSQR, and sums
such as X'WX add. So the solvers are the same for any rows, and only the primitives that read rows go through
`map_row_chunks`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array

# ``work(backend, row_chunk, *state)`` gives ``(models, parts, size)`` records: a part for each segment of the rows.
Work = Callable[..., Array]
# ``condense(backend, records)`` combines the parts into a few equivalent ones. A part of zeros must change nothing.
Condense = Callable[[Any, Array], Array]
# Arrays, such as the current coefficients, whose first axis has an entry for each selected model, or one for all.
State = tuple[Array, ...]


class ChunkReader(ABC):
    """Supplies the rows of a `Rows` whose `reader` it is. Solvers then take only shapes and dtypes from the arrays."""

    @abstractmethod
    def map(self, backend: Any, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        """The records of the selected models, on `backend`: the parts of every row chunk, concatenated or condensed.

        `work` gets a backend, a row chunk on that backend with `models` None, and the state of that chunk's models.
        """


class ViewReader(ChunkReader):
    """Row chunks that are views of the rows' own arrays. Parts are not condensed here, so their order is fixed."""

    @abstractmethod
    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        """``work(span, row_chunk)`` for each span of rows, in order, with the row chunk on `backend`."""

    @staticmethod
    def row_chunk(rows: Rows, start: int, stop: int) -> Rows:
        return replace(rows.between(start, stop), reader=None, whole=rows.n)

    def map(self, backend: Any, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        def read(_: slice, row_chunk: Rows) -> Array:
            return work(backend, row_chunk if row_chunk.models is None else row_chunk.chosen(backend.xp), *state)

        return backend.xp.concatenate(self.each(backend, rows, read), axis=1)


@dataclass(frozen=True)
class HostReader(ViewReader):
    """Reads arrays on the host, `length` rows at a time, and calls `report` with the number of rows read."""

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


def map_row_chunks(backend: Any, rows: Rows, work: Work, condense: Condense, *state: Array) -> Array:
    """``work(backend, rows, *state)``, applied to each row chunk if the rows have a reader."""
    if rows.reader is None:
        return work(backend, rows, *state)
    return rows.reader.map(backend, rows, work, condense, state)


def select_state(state: State, models: Array | None) -> State:
    """The entries of `state` for these models, or for all if None. An array that they share stays as it is."""
    return state if models is None else tuple(values if len(values) == 1 else values[models] for values in state)


def max_of_parts(backend: Any, sizes: Array) -> Array:
    """A `Condense` that takes the maximum over the parts, for records of magnitudes."""
    return sizes.max(axis=1, keepdims=True)


@dataclass(frozen=True)
class _Derived(ChunkReader):
    """Reads the row chunks of `source`, and transforms each by `change`."""

    source: Rows
    change: Callable[..., Rows]
    state: State

    def map(self, backend: Any, rows: Rows, work: Work, condense: Condense, state: State) -> Array:
        source, change, own = self.source, self.change, len(self.state)
        if rows.models is not None:
            source = source.only(rows.models if source.models is None else source.models[rows.models])

        def changed(backend: Any, row_chunk: Rows, *both: Array) -> Array:
            return work(backend, replace(change(backend, row_chunk, *both[:own]), whole=row_chunk.whole), *both[own:])

        return map_row_chunks(backend, source, changed, condense, *select_state(self.state, rows.models), *state)


def transform_rows(backend: Any, rows: Rows, change: Callable[..., Rows], *state: Array) -> Rows:
    """``change(backend, rows, *state)``, which must give plain rows. With a reader, it is applied to each row chunk."""
    if rows.reader is None:
        return change(backend, rows, *state)
    X, y = np.broadcast_to(0.0, (rows.n, rows.p)), np.broadcast_to(0.0, rows.n)  # only their shapes are read
    return Rows(X, y, None, (rows.count,), reader=_Derived(rows, change, state))
