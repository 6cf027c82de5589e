"""The size of a batch chunk and of a row chunk: how many models, and how many of their rows, are fitted at a time."""

from typing import NamedTuple

from gpuaurora._batch.arguments import is_sparse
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


def _deferred_doubles(backend: Backend, rows: Rows) -> int:
    """The size of one model's copies of deferred vectors. A range of dense columns on the backend is not copied."""
    if rows.deferred is None:
        return 0
    if len(rows.batch) == 2 and rows.column is not None:  # a scan of traits, where each copy serves several models
        column = rows.deferred.column
        return 0 if not is_sparse(column) and backend.holds(column) else rows.n
    return sum(rows.n * matrix.dtype.itemsize // 8 for matrix in rows.deferred if matrix is not None)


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


def _for_host_kernels(
    backend: Backend,
    rows: Rows,
    over: Layout | None,
    doubles: int,
    only_results: bool,
    projects: bool,
    sums_windows: bool,
) -> ChunkSize:
    """The kernels read rows in place, so a chunk is bounded only by scratch, casts and the time between reports.

    It is never so small that cores stand idle.
    """
    if rows.count <= 1 and rows.n <= SEGMENT_ROWS:
        return ChunkSize(doubles, 1)
    cores, parts, row_chunk = threads(), 1, None
    if rows.height is None:
        parts, row_chunk = segments(rows.n)[1], backend.chunk_rows(rows.n, rows.p)
        from_products, projects = False, projects and (rows.column is not None or rows.shares_design)
        read = (row_chunk or rows.n) * (2 if projects else rows.p + 2)
    else:
        projects = False
        from_products = rows.p > backend.widest_pack and over is not None and over.overlapping
        read = 0 if sums_windows else int(rows.mean_rows) * (rows.p + 2)
    scratch = 0 if only_results and parts == 1 and not from_products else parts * doubles
    if projects and row_chunk is None:  # a projection bounds its own sums
        scratch = 0 if only_results else doubles
    elif projects:
        scratch = doubles + parts * 4 * (rows.p + 2)
    copies = 0 if all(backend.holds(array) for array, _ in rows.arrays()) else read
    copies = max(copies, _deferred_doubles(backend, rows))
    # To gather the chunks of such windows would take as long as to fit them, so their reports are further apart.
    most_models = cores * BETWEEN_REPORTS * (4 if sums_windows else 1) // (read + doubles)
    if scratch + copies:
        most_models = min(most_models, cores * backend.scratch_size // (scratch + copies))
    return ChunkSize(doubles, max(most_models, -(-backend.least_jobs(rows.p) // parts)), row_chunk)


def regression_chunk_size(
    backend: Backend, rows: Rows, over: Layout | None, keeps_all: bool, projects: bool, sums_windows: bool
) -> ChunkSize:
    """For `lstsq` and `glm`, whose scratch is about two matrices of order ``p + 2`` a model.

    That scratch is mostly the result itself, so smaller chunks save no memory if the call `keeps_all` its fields.
    `sums_windows` says that a window costs the same at any length.
    """
    doubles = 2 * (rows.p + 2) ** 2
    if backend.copies_rows:
        return _for_copied_rows(backend, rows, over, doubles)
    if backend.on_host:
        return _for_host_kernels(backend, rows, over, doubles, keeps_all, projects, sums_windows)
    doubles += _deferred_doubles(backend, rows)
    most_models = (
        rows.count if keeps_all and over is None and rows.deferred is None else 4 * backend.scratch_size // doubles
    )
    return ChunkSize(doubles + 64, most_models, None, segments(rows.n)[1] > 1)
