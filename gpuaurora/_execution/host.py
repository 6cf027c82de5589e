"""Runs a job on the host, one batch chunk at a time. The kernels share each chunk among the cores."""

from collections.abc import Iterator
from functools import partial

from gpuaurora._batch.broadcasting import batch_chunks, chunk_shape, cut, is_shared
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.row_chunks import HostReader
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.host import is_on_host, to_host
from gpuaurora._execution.gather import Gatherer
from gpuaurora._execution.job import Job
from gpuaurora._execution.progress import ProgressBar
from gpuaurora._execution.row_range import gathered, to_row_range
from gpuaurora._layouts.base import Arrangement
from gpuaurora._least_squares.window_trees import LONGEST_RUN
from gpuaurora._types import Array


def _is_placed(backend: Backend, rows: Rows) -> bool:
    """Whether the backend can read every array as it is. A reader converts each row chunk as it reads it."""
    return rows.reader is not None or all(backend.holds(array) for array, _ in rows.arrays())


def _placed(backend: Backend, rows: Rows) -> Rows:
    """`rows` in arrays that the backend can read. Of a long table, only these models' rows are converted."""
    if _is_placed(backend, rows):
        return rows
    own = rows if rows.height is None else gathered(to_row_range(rows))
    return own.apply(lambda array, _: backend.put(array), rows.batch)


def _arranged(job: Job) -> Arrangement:
    """The models that the layout makes. A table that they all read is converted once, beforehand."""
    backend, rows = job.backend, job.rows
    if job.over is not None and not all(is_on_host(array) for array, _ in rows.arrays()):
        rows = rows.apply(lambda array, _: to_host(array), rows.batch)
    if job.over is not None and (job.over.overlapping or not job.over.ragged):  # every model may read every row
        rows = _placed(backend, rows)
    return job.arrange(backend, rows)


def _chunks(rows: Rows, most: int) -> Iterator[tuple[slice | Array, Rows]]:
    return ((flat, rows.within(chunk)) for flat, chunk in batch_chunks(rows.batch, most))


def _runs_of_windows(rows: Rows, most: int) -> Iterator[tuple[slice | Array, Rows]]:
    """Chunks of windows that follow each other in time, and so share their rows. No walk's run is cut."""
    for flat, chunk in batch_chunks(rows.batch, max(most // LONGEST_RUN, 1) * LONGEST_RUN):
        if rows.order is None or chunk_shape(chunk)[-1] == rows.batch[-1]:
            yield flat, rows.within(chunk)
        else:
            numbers = rows.order[chunk[-1]]
            own = partial(cut, chunk=(*chunk[:-1], numbers))
            yield numbers + (flat.start - chunk[-1].start), rows.apply(own, chunk_shape(chunk))


def run_on_host(job: Job) -> tuple[Outcome, Arrangement]:
    backend = job.backend
    with backend.activate():
        arranged = _arranged(job)
        rows = arranged.rows
        chunk_size, progress = job.chunk_size(rows), ProgressBar(job.progress, rows.count)
        most_models = rows.count if rows.reader is not None else chunk_size.models
        if chunk_size.row_chunk is not None and rows.reader is None:
            rows = rows.apply(lambda array, _: to_host(array), rows.batch)
            rows.reader = HostReader(chunk_size.row_chunk, lambda read: progress.advance(rows=read))
        placed = _is_placed(backend, rows)
        if rows.height is None and not placed:
            rows = rows.apply(lambda array, inner: backend.put(array) if is_shared(array, inner) else array, rows.batch)
        with progress:
            fit_run = job.prepare(rows)
            if rows.count <= most_models and job.destination.on_host:
                outcome = fit_run(rows if placed else _placed(backend, rows))
                progress.advance(rows.count)
                return outcome, arranged
            gatherer = Gatherer(backend, job.destination, rows.count)
            cuts_series = job.over is not None and job.over.overlapping and rows.batch[-1] > most_models
            for flat, chunk in (_runs_of_windows if cuts_series else _chunks)(rows, most_models):
                gatherer.add(flat, fit_run(_placed(backend, chunk)))
                progress.advance(chunk.count)
    return gatherer.finish(), arranged
