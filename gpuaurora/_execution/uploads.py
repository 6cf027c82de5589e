"""The upload pipeline: sends chunks to a GPU while it works on earlier ones, within a budget of memory."""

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
from gpuaurora._execution.progress import ProgressBar
from gpuaurora._execution.row_range import gathered, stored_bytes, to_row_range
from gpuaurora._types import Array

IN_FLIGHT = 3  # chunks: one being fitted, and enough behind it to keep the bus busy meanwhile


class Upload(NamedTuple):
    """A batch chunk or a row chunk: the models, or the rows, from the previous one's `stop` up to its own."""

    stop: int
    rows: Rows
    size: int  # bytes on the GPU, with scratch
    indivisible: bool  # whether there is no smaller chunk to try


def wait_for(futures: list[Future]) -> None:
    for future in futures:
        future.result()


class UploadPipeline:
    """`budget` bounds the bytes of all chunks in flight. It is at least halved whenever an allocation fails."""

    def __init__(self, backend: Gpu, pool: Executor, budget: int) -> None:
        self.backend, self.pool, self.budget = backend, pool, budget

    @property
    def chunk_bytes(self) -> int:
        """The usual size of a chunk: small enough that the work on the last one, which overlaps no copy, is short."""
        return min(4 * self.backend.scratch_size, self.budget // (IN_FLIGHT + 1))

    def submit(self, copies: Copies) -> list[Future]:
        return [self.pool.submit(copy) for copy in copies]

    def _send(self, rows: Rows) -> tuple[Rows, list[Future]]:
        """Start the uploads. Returns the rows on the GPU, which are valid once the futures are done."""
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

    def process(
        self, total: int, cut: Callable[[int], Upload], work: Callable[[slice, Rows], Any]
    ) -> Iterator[tuple[slice, Any]]:
        """Yield ``span, work(span, rows)`` for consecutive chunks, in order, until `total` is reached.

        ``cut(start)`` gives the chunk that begins at `start`. After a MemoryError it is asked again, with less budget.
        """
        start, chunk, full_budget = 0, cut(0), self.budget
        ahead: deque[tuple[Upload, Rows, list[Future]]] = deque()
        while True:
            try:
                while len(ahead) < IN_FLIGHT and not (ahead and ahead[-1][0].stop == total):
                    if ahead:
                        chunk = cut(ahead[-1][0].stop)
                        if chunk.size + sum(sent[0].size for sent in ahead) > self.budget:
                            break
                    ahead.append((chunk, *self._send(chunk.rows)))
                chunk = ahead[0][0]
                wait_for(ahead[0][2])
                result = work(slice(start, chunk.stop), ahead[0][1])
            except MemoryError as error:
                chunk = ahead[0][0] if ahead else chunk
                if chunk.indivisible and self.budget <= chunk.size:
                    mend = 'free some, or pass device="cpu"'
                    error.__notes__ = [f"{self.backend.name} lacks memory for the smallest part of this job: {mend}."]
                    raise
                self.budget = min(self.budget, (IN_FLIGHT + 1) * chunk.size) // 2
                while ahead:
                    wait_for(ahead.pop()[2])
            else:
                ahead.popleft()
                if chunk.indivisible and chunk.rows.reader is not None:  # the models after a tall one may need far less
                    self.budget = full_budget
                yield slice(start, chunk.stop), result
                del result
                if (start := chunk.stop) == total:
                    return
            if not ahead:
                chunk = cut(start)


@dataclass(frozen=True)
class UploadReader(ViewReader):
    """Reads rows in row chunks that go through the upload pipeline, again in every pass."""

    pipeline: UploadPipeline
    progress: ProgressBar
    length: int | None  # of every row chunk, if the result depends on it; otherwise any number of whole segments

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        unit = self.length or segments(rows.n)[0]
        # Rescaling and robust covariances work on float64 copies.
        row_size = 8 * max(rows.count, 1) * (rows.p + 3)

        def cut(start: int) -> Upload:
            units = 1 if self.length else max(self.pipeline.chunk_bytes // (unit * row_size), 1)
            stop = min(start + units * unit, rows.n)
            row_chunk = self.row_chunk(rows, start, stop)
            if row_chunk.height is not None and not all(backend.holds(array) for array, _ in row_chunk.arrays()):
                row_chunk = to_row_range(
                    replace(row_chunk, **{name: to_host(array) for name, array in row_chunk.inputs().items()})
                )
            return Upload(stop, row_chunk, max(stored_bytes(row_chunk), (stop - start) * row_size), units == 1)

        results = []
        for span, result in self.pipeline.process(rows.n, cut, work):
            results.append(result)
            self.progress.advance(rows=span.stop - span.start)
        return results
