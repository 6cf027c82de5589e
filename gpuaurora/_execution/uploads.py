"""Carries loads of rows to a GPU while it works on earlier ones, within the memory that is free."""

from collections import deque
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, Future
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from gpuaurora._batch.row_chunks import ViewReader
from gpuaurora._batch.rows import Rows
from gpuaurora._device.gpu import Copies, Gpu
from gpuaurora._device.host import is_on_host, to_host
from gpuaurora._device.teams import segments
from gpuaurora._execution.progress import Progress
from gpuaurora._execution.row_range import gathered, stored_bytes, to_row_range
from gpuaurora._types import Array

IN_FLIGHT = 3  # loads: one being fitted, and enough behind it to keep the bus busy meanwhile


class Load(NamedTuple):
    """The models, or the rows, from where the last load ended up to `stop`."""

    stop: int
    rows: Rows
    size: int  # bytes on the GPU, with scratch
    least: bool  # whether there is no smaller one


def finish(futures: list[Future]) -> None:
    for future in futures:
        future.result()


class UploadPipeline:
    """`room` bounds the bytes of all loads in flight. It halves whenever an allocation fails."""

    def __init__(self, backend: Gpu, pool: Executor, room: int) -> None:
        self.backend, self.pool, self.room = backend, pool, room

    @property
    def usual(self) -> int:
        """The bytes of a load: small enough that the last one's work, which nothing overlaps, is short."""
        return min(4 * self.backend.scratch_size, self.room // (IN_FLIGHT + 1))

    def submit(self, copies: Copies) -> list[Future]:
        return [self.pool.submit(copy) for copy in copies]

    def _send(self, rows: Rows) -> tuple[Rows, list[Future]]:
        copies: Copies = []

        def upload(array: Array, _: int) -> Array:
            if self.backend.holds(array):
                return array
            placed, own = self.backend.upload(to_host(array))
            copies.extend(own)
            return placed

        if rows.reader is not None:
            inputs = {name: upload(array, 1) for name, array in rows.inputs().items()}
            return replace(rows, **inputs), self.submit(copies)
        placed = (gathered(rows) if is_on_host(rows.order) else rows).apply(upload, rows.batch)
        return replace(placed, models=rows.models), self.submit(copies)

    def carry(
        self, total: int, cut: Callable[[int], Load], work: Callable[[slice, Rows], Any]
    ) -> Iterator[tuple[slice, Any]]:
        """``work(span, rows)`` for each load that `cut` starts at a position, up to `total`, in order."""
        start, load, room = 0, cut(0), self.room
        ahead: deque[tuple[Load, Rows, list[Future]]] = deque()
        while True:
            try:
                while len(ahead) < IN_FLIGHT and not (ahead and ahead[-1][0].stop == total):
                    if ahead:
                        load = cut(ahead[-1][0].stop)
                        if load.size + sum(sent[0].size for sent in ahead) > self.room:
                            break
                    ahead.append((load, *self._send(load.rows)))
                load = ahead[0][0]
                finish(ahead[0][2])
                result = work(slice(start, load.stop), ahead[0][1])
            except MemoryError as error:
                load = ahead[0][0] if ahead else load
                if load.least and self.room <= load.size:
                    mend = 'free some, or pass device="cpu"'
                    error.__notes__ = [f"{self.backend.name} lacks memory for the smallest part of this job: {mend}."]
                    raise
                self.room = min(self.room, (IN_FLIGHT + 1) * load.size) // 2
                while ahead:
                    finish(ahead.pop()[2])
            else:
                ahead.popleft()
                if load.least and load.rows.reader is not None:  # the models after a tall one may need far less
                    self.room = room
                yield slice(start, load.stop), result
                del result
                if (start := load.stop) == total:
                    return
            if not ahead:
                load = cut(start)


@dataclass(frozen=True)
class UploadReader(ViewReader):
    """Rows that pass over the conveyor each time that they are read."""

    pipeline: UploadPipeline
    progress: Progress
    length: int | None  # of every piece, if the answer depends on it

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        unit = self.length or segments(rows.n)[0]
        # Rescaling and robust covariances work on float64 copies.
        row_size = 8 * max(rows.count, 1) * (rows.p + 3)

        def cut(start: int) -> Load:
            units = 1 if self.length else max(self.pipeline.usual // (unit * row_size), 1)
            stop = min(start + units * unit, rows.n)
            row_chunk = self.row_chunk(rows, start, stop)
            if row_chunk.height is not None and not all(backend.holds(array) for array, _ in row_chunk.arrays()):
                row_chunk = to_row_range(
                    replace(row_chunk, **{name: to_host(array) for name, array in row_chunk.inputs().items()})
                )
            return Load(stop, row_chunk, max(stored_bytes(row_chunk), (stop - start) * row_size), units == 1)

        results = []
        for span, result in self.pipeline.carry(rows.n, cut, work):
            results.append(result)
            self.progress.advance(rows=span.stop - span.start)
        return results
