"""Runs a job on a GPU. Inputs that are elsewhere stream through a share of its free memory."""

import sys
from concurrent.futures import Future
from dataclasses import replace
from typing import cast

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows, chunk_at, collapse, is_shared
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import home_of
from gpuaurora._device.gpu import Gpu
from gpuaurora._device.host import is_on_host
from gpuaurora._device.teams import segments
from gpuaurora._device.threads import pool_of, threads
from gpuaurora._execution.gather import Gatherer
from gpuaurora._execution.job import Job
from gpuaurora._execution.plan import FitChunk
from gpuaurora._execution.progress import Progress
from gpuaurora._execution.row_range import stored_bytes, to_row_range
from gpuaurora._execution.uploads import Load, UploadPipeline, UploadReader, finish
from gpuaurora._layouts.base import Arrangement
from gpuaurora._least_squares.cross import largest_node
from gpuaurora._types import Array

MOST_COPIERS = 16  # threads, each with a pinned buffer; more would only queue for the bus


def _is_resident(backend: Backend, rows: Rows) -> bool:
    return all(backend.holds(array) for array, _ in rows.arrays())


def _room(backend: Gpu, rows: Rows) -> int:
    """Rows that are on the GPU need only scratch, which is small, so they are spared the question to the driver."""
    return sys.maxsize if _is_resident(backend, rows) else backend.free_bytes() // 2


def _place(job: Job, room: int) -> Arrangement:
    """The models, with what they all read put on the GPU if it fits in `room`: a layout's table, or shared arrays."""
    backend, rows = job.backend, job.rows
    whole_table = job.over is not None and job.over.ragged
    arranged = None if whole_table else job.arrange(backend, rows)
    rows = rows if arranged is None else arranged.rows

    def is_due(array: Array, inner: int) -> bool:
        return not backend.holds(array) and (whole_table or is_shared(array, inner))

    size = sum(collapse(array).nbytes for array, inner in rows.arrays() if is_due(array, inner))
    # Sorting labels and spanning windows take some eight integers a row.
    fits = size + 64 * rows.n * whole_table <= room or not size
    if not (fits or whole_table):
        chunk_size = job.chunk_size(rows)
        fits = not (chunk_size.divisible or chunk_size.row_chunk)
    if fits and not _is_resident(backend, rows):
        rows = rows.apply(lambda array, inner: backend.put(array) if is_due(array, inner) else array, rows.batch)
    if arranged is not None:
        return arranged._replace(rows=rows)
    arranged = job.arrange(backend if fits else home_of((), backend.name), rows)
    if job.over and arranged.rows.height is not None and not job.over.overlapping:
        # Groups take the GPU's size classes, wherever they were sorted
        arranged.rows.height = max(arranged.rows.n, backend.size_classes[0])
    return arranged


class _Loads:
    """Cuts a batch into loads that suit the conveyor's room."""

    def __init__(self, job: Job, rows: Rows, pipeline: UploadPipeline, progress: Progress, cramped: bool) -> None:
        """It is `cramped` if the work that the models share has already failed for lack of memory."""
        backend = pipeline.backend
        self.pipeline, self.chunk_size = pipeline, job.chunk_size(rows)
        self.by_rows = UploadReader(pipeline, progress, self.chunk_size.row_chunk)
        self.resident = _is_resident(backend, rows)
        self.crops = rows.height is not None and is_on_host(rows.begin)
        self.overlapping = job.over is not None and job.over.overlapping
        shared = [array for array, inner in rows.arrays() if is_shared(array, inner) and rows.height is None]
        too_tall = self.chunk_size.row_chunk or (cramped and self.chunk_size.divisible and rows.shares_design)
        if rows.reader is None and (too_tall or not all(map(backend.holds, shared))):
            rows = replace(rows, reader=self.by_rows)
        self.rows = rows
        # Windows never go by rows, since each of them would read the whole series again.
        self.divisible = self.chunk_size.divisible and not (self.overlapping or rows.reader)

    def _load(self, start: int, most: int) -> Load:
        stop, chunk = chunk_at(self.rows.batch, start, most)
        rows = self.rows.within(chunk)
        if self.crops:
            spans = rows.end - rows.begin
            rows = to_row_range(rows, largest_node(int(spans.max(initial=0))) if self.overlapping else 1)
        size = 8 * self.chunk_size.doubles * rows.count + (stored_bytes(rows) if rows.reader is None else 0)
        return Load(stop, rows, size, rows.count <= 1 and not self.divisible)

    def cut(self, start: int) -> Load:
        rows, room, usual = self.rows, self.pipeline.room, self.pipeline.usual
        size = 8 * self.chunk_size.doubles
        if rows.reader is None:
            size += stored_bytes(rows) // max(rows.count, 1)
        elif rows.reader is not self.by_rows:  # they are read elsewhere, and only records come here
            return Load(rows.count, rows, room, True)
        elif not self.chunk_size.row_chunk:
            size += 8 * (rows.p + 3) * segments(rows.n)[0]
        load = self._load(start, min((room // 4 if self.resident else usual) // size, self.chunk_size.at_once))
        # The average misleads where groups are uneven. Fewer models gain nothing where most of a load is shared.
        while load.size > 2 * usual and load.rows.count > 1 and not self.resident:
            half = self._load(start, load.rows.count // 2)
            if half.size > 0.75 * load.size and (load.size <= room or self.overlapping):
                break
            load = half
        if load.size > room and self.divisible and load.rows.count:
            return Load(load.stop, replace(load.rows, reader=self.by_rows), room, True)
        return load


def _stream(job: Job, pipeline: UploadPipeline, shared_room: int) -> tuple[Outcome, Arrangement] | None:
    """None if what the models share does not fit in memory after all."""
    backend = pipeline.backend
    progress = Progress(job.progress, 0)
    try:
        arranged = _place(job, shared_room)
        loads = _Loads(job, arranged.rows, pipeline, progress, not shared_room)
        # Cropped windows get a tree of their own rows.
        prepared: FitChunk | None = None if loads.crops and loads.overlapping else job.prepare(loads.rows)
    except MemoryError:
        if shared_room:
            return None
        raise
    pipeline.room = _room(backend, arranged.rows)
    progress.total = arranged.rows.count
    gatherer = Gatherer(backend, job.home, progress.total)
    downloads: list[Future] = []

    def fit(_: slice, rows: Rows) -> Outcome:
        return (prepared or job.prepare(rows))(rows)

    with progress:
        for flat, outcome in pipeline.carry(progress.total, loads.cut, fit):
            finish(downloads)
            downloads = pipeline.submit(gatherer.add(flat, outcome))
            del outcome
            progress.advance(flat.stop - flat.start)
        finish(downloads)
    return gatherer.finish(), arranged


def _at_once(job: Job) -> tuple[Outcome, Arrangement] | None:
    """The short way, for rows that are on the GPU and can be fitted in one run. None if they cannot."""
    rows, backend = job.rows, cast(Gpu, job.backend)
    if job.over is not None or backend is not job.home or not _is_resident(backend, rows):
        return None
    chunk_size = job.chunk_size(rows)
    if chunk_size.row_chunk or rows.count > chunk_size.at_once:
        return None
    try:
        with Progress(job.progress, rows.count) as progress:
            outcome = job.prepare(rows)(rows)
            progress.advance(rows.count)
    except MemoryError:
        return None
    return outcome, job.arrange(backend, rows)


def run_on_gpu(job: Job) -> tuple[Outcome, Arrangement]:
    backend = cast(Gpu, job.backend)
    with backend.activate():
        if done := _at_once(job):
            return done
        with pool_of(min(threads(), MOST_COPIERS)) as pool:
            pipeline = UploadPipeline(backend, pool, _room(backend, job.rows))
            return _stream(job, pipeline, pipeline.room) or cast(tuple, _stream(job, pipeline, 0))
