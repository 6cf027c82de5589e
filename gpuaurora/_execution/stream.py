"""Runs a job on a GPU. Inputs that are elsewhere are uploaded in chunks, within half of its free memory."""

import sys
from concurrent.futures import Future
from dataclasses import replace
from typing import cast

from gpuaurora._batch.broadcasting import chunk_at, collapse, is_shared
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._device.gpu import Gpu
from gpuaurora._device.host import is_on_host
from gpuaurora._device.teams import segments
from gpuaurora._device.threads import pool_of, threads
from gpuaurora._execution.gather import Gatherer
from gpuaurora._execution.job import Job
from gpuaurora._execution.plan import FitChunk
from gpuaurora._execution.progress import ProgressBar
from gpuaurora._execution.row_range import stored_bytes, to_row_range
from gpuaurora._execution.uploads import Upload, UploadPipeline, UploadReader, wait_for
from gpuaurora._layouts.base import Arrangement
from gpuaurora._least_squares.window_trees import largest_node
from gpuaurora._types import Array

MOST_COPIERS = 16  # threads, each with a pinned buffer; more would only queue for the bus


def _is_resident(backend: Backend, rows: Rows) -> bool:
    return all(backend.holds(array) for array, _ in rows.arrays())


def _budget(backend: Gpu, rows: Rows) -> int:
    """The bytes that a call may use. Rows on the GPU need only a little scratch, so the driver is not asked."""
    return sys.maxsize if _is_resident(backend, rows) else backend.free_bytes() // 2


def _place(job: Job, budget: int) -> Arrangement:
    """The models that the layout makes. What they all read, a table or shared arrays, is uploaded if it fits."""
    backend, rows = job.backend, job.rows
    whole_table = job.over is not None and job.over.ragged
    arranged = None if whole_table else job.arrange(backend, rows)
    rows = rows if arranged is None else arranged.rows

    def needs_upload(array: Array, inner: int) -> bool:
        return not backend.holds(array) and (whole_table or is_shared(array, inner))

    size = sum(collapse(array).nbytes for array, inner in rows.arrays() if needs_upload(array, inner))
    # Sorting labels and finding the windows' row ranges take about eight integers a row.
    fits = size + 64 * rows.n * whole_table <= budget or not size
    if not (fits or whole_table):
        chunk_size = job.chunk_size(rows)
        fits = not (chunk_size.divisible or chunk_size.row_chunk)
    if fits and not _is_resident(backend, rows):
        rows = rows.apply(lambda array, inner: backend.put(array) if needs_upload(array, inner) else array, rows.batch)
    if arranged is not None:
        return arranged._replace(rows=rows)
    arranged = job.arrange(backend if fits else destination_of((), backend.name), rows)
    if job.over and arranged.rows.height is not None and not job.over.overlapping:
        # Groups take the GPU's size classes, wherever they were sorted.
        arranged.rows.height = max(arranged.rows.n, backend.size_classes[0])
    return arranged


class _BatchChunker:
    """Cuts a batch into chunks that fit the upload pipeline's budget."""

    def __init__(self, job: Job, rows: Rows, pipeline: UploadPipeline, progress: ProgressBar, cramped: bool) -> None:
        """`cramped` says that the work which the models share has already failed once for lack of memory."""
        backend = pipeline.backend
        self.pipeline, self.chunk_size = pipeline, job.chunk_size(rows)
        self.row_reader = UploadReader(pipeline, progress, self.chunk_size.row_chunk)
        self.resident = _is_resident(backend, rows)
        self.to_row_ranges = rows.height is not None and is_on_host(rows.begin)
        self.overlapping = job.over is not None and job.over.overlapping
        shared = [array for array, inner in rows.arrays() if is_shared(array, inner) and rows.height is None]
        too_tall = self.chunk_size.row_chunk or (cramped and self.chunk_size.divisible and rows.shares_design)
        if rows.reader is None and (too_tall or not all(map(backend.holds, shared))):
            rows = replace(rows, reader=self.row_reader)
        self.rows = rows
        # Windows are never read in row chunks, since each of them would read the whole series again.
        self.divisible = self.chunk_size.divisible and not (self.overlapping or rows.reader)

    def _chunk(self, start: int, most: int) -> Upload:
        stop, slices = chunk_at(self.rows.batch, start, most)
        rows = self.rows.within(slices)
        if self.to_row_ranges:
            spans = rows.end - rows.begin
            rows = to_row_range(rows, largest_node(int(spans.max(initial=0))) if self.overlapping else 1)
        size = 8 * self.chunk_size.doubles * rows.count + (stored_bytes(rows) if rows.reader is None else 0)
        return Upload(stop, rows, size, rows.count <= 1 and not self.divisible)

    def cut(self, start: int) -> Upload:
        """The batch chunk that begins at model `start`. If it exceeds the budget, it is read in row chunks."""
        rows, budget, chunk_bytes = self.rows, self.pipeline.budget, self.pipeline.chunk_bytes
        size = 8 * self.chunk_size.doubles
        if rows.reader is None:
            size += stored_bytes(rows) // max(rows.count, 1)
        elif rows.reader is not self.row_reader:  # Dask's workers read the rows, and only records come here
            return Upload(rows.count, rows, budget, True)
        elif not self.chunk_size.row_chunk:
            size += 8 * (rows.p + 3) * segments(rows.n)[0]
        chunk = self._chunk(start, min((budget // 4 if self.resident else chunk_bytes) // size, self.chunk_size.models))
        # The mean size misleads if groups are uneven, so halve the chunk, unless most of its bytes are shared.
        while chunk.size > 2 * chunk_bytes and chunk.rows.count > 1 and not self.resident:
            half = self._chunk(start, chunk.rows.count // 2)
            if half.size > 0.75 * chunk.size and (chunk.size <= budget or self.overlapping):
                break
            chunk = half
        if chunk.size > budget and self.divisible and chunk.rows.count:
            return Upload(chunk.stop, replace(chunk.rows, reader=self.row_reader), budget, True)
        return chunk


def _stream(job: Job, pipeline: UploadPipeline, shared_budget: int) -> tuple[Outcome, Arrangement] | None:
    """Fit every batch chunk. None if what the models share, which may take `shared_budget`, did not fit after all."""
    backend = pipeline.backend
    progress = ProgressBar(job.progress, 0)
    try:
        arranged = _place(job, shared_budget)
        chunker = _BatchChunker(job, arranged.rows, pipeline, progress, not shared_budget)
        # A chunk of windows that is cut to its row range builds its own tree of cross products.
        prepared: FitChunk | None = None if chunker.to_row_ranges and chunker.overlapping else job.prepare(chunker.rows)
    except MemoryError:
        if shared_budget:
            return None
        raise
    pipeline.budget = _budget(backend, arranged.rows)
    progress.total = arranged.rows.count
    gatherer = Gatherer(backend, job.destination, progress.total)
    downloads: list[Future] = []

    def fit(_: slice, rows: Rows) -> Outcome:
        return (prepared or job.prepare(rows))(rows)

    with progress:
        for flat, outcome in pipeline.process(progress.total, chunker.cut, fit):
            wait_for(downloads)
            downloads = pipeline.submit(gatherer.add(flat, outcome))
            del outcome
            progress.advance(flat.stop - flat.start)
        wait_for(downloads)
    return gatherer.finish(), arranged


def _in_one_chunk(job: Job) -> tuple[Outcome, Arrangement] | None:
    """Fit rows that are already on the GPU as one chunk, with no pipeline. None if that is not possible."""
    rows, backend = job.rows, cast(Gpu, job.backend)
    if job.over is not None or backend is not job.destination or not _is_resident(backend, rows):
        return None
    chunk_size = job.chunk_size(rows)
    if chunk_size.row_chunk or rows.count > chunk_size.models:
        return None
    try:
        with ProgressBar(job.progress, rows.count) as progress:
            outcome = job.prepare(rows)(rows)
            progress.advance(rows.count)
    except MemoryError:
        return None
    return outcome, job.arrange(backend, rows)


def run_on_gpu(job: Job) -> tuple[Outcome, Arrangement]:
    backend = cast(Gpu, job.backend)
    with backend.activate():
        if done := _in_one_chunk(job):
            return done
        with pool_of(min(threads(), MOST_COPIERS)) as pool:
            pipeline = UploadPipeline(backend, pool, _budget(backend, job.rows))
            return _stream(job, pipeline, pipeline.budget) or cast(tuple, _stream(job, pipeline, 0))
