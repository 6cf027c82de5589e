"""The size of a batch chunk and of a row chunk: how many models, and how many of their rows, are fitted at a time."""

from typing import NamedTuple

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.teams import SEGMENT_ROWS, segments
from gpuaurora._device.threads import threads
from gpuaurora._layouts.base import Layout

# Entries of X for each core between two updates of the progress bar, or checks for Ctrl-C: about a fifth of a second.
BETWEEN_REPORTS = 2**27


class ChunkSize(NamedTuple):
    """The memory that one model needs on a backend, and the chunk sizes that follow from it."""

    doubles: int  # of scratch and results, for each model
    models: int  # the most in a batch chunk
    row_chunk: int | None = None  # the rows of a row chunk, if a model is so tall that it is never read whole
    divisible: bool = False  # whether a model can be read in row chunks of whole segments when memory is short


def _for_copied_rows(backend: Backend, rows: Rows, over: Layout | None, doubles: int) -> ChunkSize:
    """For a backend whose primitives copy the rows that they read, so that the copies count as scratch."""
    width = rows.p + 2
    if rows.height is not None:
        # Primitives bound their own copies of ragged rows, by size class, and larger chunks fill the classes better.
        mean = 0 if over is not None and over.overlapping else rows.X.shape[-2] // max(rows.count, 1)
        return ChunkSize(doubles, backend.scratch_size // (doubles + mean * width // 4))
    row_chunk = backend.chunk_rows(rows.n, rows.p)
    read = 1 if rows.column is not None else 4 if rows.shares_design and not rows.omit else width
    most_models = backend.scratch_size // ((row_chunk or rows.n) * read + doubles)
    return ChunkSize(doubles, max(most_models, 1), row_chunk)


def _for_host_kernels(backend: Backend, rows: Rows, over: Layout | None, doubles: int, only_results: bool) -> ChunkSize:
    """The kernels read rows in place, so a chunk is bounded only by scratch, casts and the time between reports.

    It is never so small that cores stand idle.
    """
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
    most_models = cores * BETWEEN_REPORTS // (read + doubles)
    if scratch + copies:
        most_models = min(most_models, cores * backend.scratch_size // (scratch + copies))
    return ChunkSize(doubles, max(most_models, -(-backend.least_jobs(rows.p) // parts)), row_chunk)


def regression_chunk_size(backend: Backend, rows: Rows, over: Layout | None, keeps_all: bool) -> ChunkSize:
    """For `lstsq` and `glm`, whose scratch is about two matrices of order ``p + 2`` a model.

    That scratch is mostly the result itself, so smaller chunks save no memory if the call `keeps_all` its fields.
    """
    doubles = 2 * (rows.p + 2) ** 2
    if backend.copies_rows:
        return _for_copied_rows(backend, rows, over, doubles)
    if backend.on_host:
        return _for_host_kernels(backend, rows, over, doubles, keeps_all)
    most_models = rows.count if keeps_all and over is None else 4 * backend.scratch_size // doubles
    return ChunkSize(doubles + 64, most_models, None, segments(rows.n)[1] > 1)
