"""The R factor of wide models by LAPACK's or cuSOLVER's blocked Householder QR, one model at a time.

It is sequential TSQR: each block of rows of the weighted ``[X | y | 1]`` is stacked under the R factor so far. R starts
as zeros, so a column of zeros leaves a row of zeros in it, as the `solve_from_r` primitive requires.
"""

from typing import Any, NamedTuple

from gpuaurora._batch.broadcasting import chunk_at
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.teams import segments
from gpuaurora._least_squares.records import schemas
from gpuaurora._least_squares.twins.tiles import load
from gpuaurora._least_squares.twins.tsqr import store_r, tally
from gpuaurora._types import Array


def _block_rows(backend: Backend, p: int) -> int:
    """The rows that are gathered before R is updated.

    A dense QR of R and h more rows does ``1 + 2p / 3h`` times the work needed, which is 1.04 at ``h = 16 p``. A quarter
    of the scratch leaves room for the library's copies.
    """
    return max(min(16 * p, backend.scratch_size // (4 * (p + 2))), p, 1)


def suits_library(backend: Backend, rows: Rows) -> bool:
    """Whether `library_parts` should factor these models. Groups and windows always stay with the kernel."""
    calls = rows.count * -(-rows.n // _block_rows(backend, rows.p))
    return rows.height is None and calls > 0 and backend.prefers_library_qr(rows.p, calls)


class _Partial(NamedTuple):
    """A model after some of its rows. R is column-major, and does not yet include the blocks that are `waiting`."""

    R: Array
    waiting: tuple[Array, ...]
    record: Array  # a triangle record, (1, size), that holds the tallies


def _add_rows(backend: Backend, state: _Partial | None, rows: Rows) -> _Partial:
    """Add the rows of one model, a segment at a time. Row chunks are whole segments, so they change no rounding."""
    xp, p, length = backend.xp, rows.p, max(segments(rows.whole or rows.n)[0], 1)
    R, waiting, record = state or (xp.zeros((p + 2, p + 2)).T, (), xp.zeros((1, schemas(p).triangle.size)))
    record = record.copy()  # a GPU that runs out of memory starts the row chunk again from `state`
    for start in range(0, rows.n, length):
        tile = load(rows.between(start, start + length), xp)
        tally(tile, record, xp)
        columns = tile.columns[0]
        if rows.weights is not None:
            columns *= xp.sqrt(tile.weights)
        waiting += (columns.T,)
        if sum(map(len, waiting)) >= _block_rows(backend, p):
            R, waiting = backend.update_r(R, waiting), ()
    return _Partial(R, waiting, record)


def _finish(backend: Backend, state: _Partial) -> Array:
    R = backend.update_r(state.R, state.waiting) if state.waiting else state.R
    return store_r(R[None], state.record, backend.xp)


def _each_model(backend: Backend, rows: Rows) -> list[Rows]:
    """A view of each selected model."""
    numbers = range(rows.count) if rows.models is None else backend.get(rows.models).tolist()
    return [rows.within(chunk_at(rows.batch, number, 1)[1]) for number in numbers]


def library_parts(backend: Backend, rows: Rows) -> Array:
    """As `tsqr_parts`, with one part a model. The rows are on the device, or have a `ViewReader`."""
    if rows.reader is None:
        models = _each_model(backend, rows)
        return backend.xp.stack([_finish(backend, _add_rows(backend, None, model)) for model in models])
    states: list[Any] = [None] * rows.count

    def add(_: slice, row_chunk: Rows) -> None:
        states[:] = [_add_rows(backend, *pair) for pair in zip(states, _each_model(backend, row_chunk), strict=True)]

    rows.reader.each(backend, rows, add)
    return backend.xp.stack([_finish(backend, state) for state in states])
