"""Restricts a long table on the host to the row ranges that some groups or windows read."""

from dataclasses import replace

import numpy as np

from gpuaurora._batch.broadcasting import collapse
from gpuaurora._batch.rows import Rows
from gpuaurora._types import Array


def _along_rows(rows: Rows, index: Array | slice) -> Rows:
    """`rows` with `index` applied to every array's axis of rows."""
    table = replace(rows.without_inputs(), order=None)
    table = table.apply(lambda array, inner: array[(..., index, slice(None))[: inner + 1]], rows.batch)
    return replace(table, models=rows.models, **rows.inputs())


def to_row_range(rows: Rows, grain: int = 1) -> Rows:
    """The same models, over only the union of their row ranges, each widened to multiples of `grain`.

    No row is copied. If that union is not one slice of the table, `order` lists its rows, for `gathered` to copy.
    """
    begin = rows.begin
    end = np.clip(rows.end, begin, begin + rows.n)
    live, places = end > begin, rows.X.shape[-2] if rows.order is None else len(rows.order)
    # Merge the ranges that overlap, and shift each merged range down to close the gaps before it.
    rising = np.argsort(begin[live], kind="stable")
    starts = begin[live][rising] // grain * grain
    stops = np.maximum.accumulate(np.minimum(-(-end[live][rising] // grain) * grain, places))
    gaps = np.flatnonzero(starts[1:] > stops[:-1])
    starts, stops = np.concatenate([starts[:1], starts[gaps + 1]]), np.concatenate([stops[gaps], stops[-1:]])
    if not len(starts):
        starts = stops = np.zeros(1, np.int64)
    shifts = stops - np.cumsum(stops - starts)
    moved = np.where(live, begin - shifts[np.searchsorted(starts, begin, side="right") - 1], 0)
    rows = replace(rows, begin=moved, end=moved + (end - begin))
    if len(starts) == 1 and rows.order is None:
        return _along_rows(rows, slice(int(starts[0]), int(stops[0])))
    kept = np.repeat(shifts, stops - starts)
    kept += np.arange(len(kept))
    return replace(rows, order=kept if rows.order is None else rows.order[kept])


def gathered(rows: Rows) -> Rows:
    """The result of `to_row_range`, with the rows that its `order` lists copied into arrays of their own."""
    return rows if rows.order is None else _along_rows(rows, rows.order)


def stored_bytes(rows: Rows) -> int:
    """The bytes of the arrays that are on the host, once they are `gathered`: what an upload would send."""

    def size(*arrays: Array | None) -> int:
        return sum(collapse(array).nbytes for array in arrays if isinstance(array, np.ndarray))

    table = size(rows.X, rows.y, rows.weights, rows.offset, rows.column, rows.cluster, rows.times)
    if isinstance(rows.order, np.ndarray):
        table = table * len(rows.order) // rows.X.shape[-2]
    return table + size(*rows.inputs().values())
