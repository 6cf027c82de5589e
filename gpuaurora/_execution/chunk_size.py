"""How many models, and how many of their rows, a device takes at a time."""

from typing import NamedTuple

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.teams import SEGMENT_ROWS, segments
from gpuaurora._device.threads import threads
from gpuaurora._layouts.base import Layout

BETWEEN_REPORTS = 2**27  # entries of X for each core, which take it about a fifth of a second


class ChunkSize(NamedTuple):
    """How a kind of fit uses a device's memory."""

    doubles: int  # of scratch and results, for each model
    at_once: int  # the most models to fit at a time
    row_chunk: int | None = None  # the rows that a model is always read by, if it is too tall to be read whole
    divisible: bool = False  # whether a model can be read by segments instead, when memory is short


def _for_copied_rows(backend: Backend, rows: Rows, over: Layout | None, doubles: int) -> ChunkSize:
    width = rows.p + 2
    if rows.height is not None:
        # Primitives take ragged rows in bounded pieces of their own, and in classes, which longer runs fill better.
        mean = 0 if over is not None and over.overlapping else rows.X.shape[-2] // max(rows.count, 1)
        return ChunkSize(doubles, backend.scratch_size // (doubles + mean * width // 4))
    row_chunk = backend.chunk_rows(rows.n, rows.p)
    read = 1 if rows.column is not None else 4 if rows.shares_design and not rows.omit else width
    at_once = backend.scratch_size // ((row_chunk or rows.n) * read + doubles)
    return ChunkSize(doubles, max(at_once, 1), row_chunk)


def _for_host_kernels(backend: Backend, rows: Rows, over: Layout | None, doubles: int, only_results: bool) -> ChunkSize:
    """The kernels read rows in place, so a chunk is bounded by its scratch, its copies, and the wait for progress."""
    if rows.count <= 1 and rows.n <= SEGMENT_ROWS:
        return ChunkSize(doubles, 1)
    cores, parts, row_chunk = threads(), 1, None
    if rows.height is None:
        parts, row_chunk = segments(rows.n)[1], backend.chunk_rows(rows.n, rows.p)
        from_products = rows.column is not None
        read = (row_chunk or rows.n) * (2 if from_products or rows.shares_design else rows.p + 2)
    else:
        from_products = rows.p > backend.widest_pack and over is not None and over.overlapping
        read = int(rows.mean_rows) * (rows.p + 2)
    scratch = 0 if only_results and parts == 1 and not from_products else parts * doubles
    copies = 0 if all(backend.holds(array) for array, _ in rows.arrays()) else read
    at_once = cores * BETWEEN_REPORTS // (read + doubles)
    if scratch + copies:
        at_once = min(at_once, cores * backend.scratch_size // (scratch + copies))
    return ChunkSize(doubles, max(at_once, -(-backend.least_jobs(rows.p) // parts)), row_chunk)


def regression_chunk_size(backend: Backend, rows: Rows, over: Layout | None, keeps_all: bool) -> ChunkSize:
    """A plain fit's scratch is its result, so if it `keeps_all` there is no memory to gain from chunks."""
    doubles = 2 * (rows.p + 2) ** 2
    if backend.copies_rows:
        return _for_copied_rows(backend, rows, over, doubles)
    if backend.on_host:
        return _for_host_kernels(backend, rows, over, doubles, keeps_all)
    at_once = rows.count if keeps_all and over is None else 4 * backend.scratch_size // doubles
    return ChunkSize(doubles + 64, at_once, None, segments(rows.n)[1] > 1)
