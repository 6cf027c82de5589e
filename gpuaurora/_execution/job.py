"""What a fitting call asks of the code that runs it."""

from collections.abc import Callable
from dataclasses import dataclass

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._execution.chunk_size import ChunkSize
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._results.fields import Batch

FitRun = Callable[[Rows], Outcome]


@dataclass(slots=True)
class Job:
    rows: Rows  # as given, before a layout makes models of them
    over: Layout | None
    min_rows: int
    backend: Backend
    home: Backend  # where the results go
    # Does the work that all these rows share, and returns the function that fits a run of them.
    prepare: Callable[[Backend, Rows], FitRun]
    chunk_size: Callable[[Backend, Rows], ChunkSize]
    progress: bool | None

    def arrange(self, backend: Backend, rows: Rows) -> Arrangement:
        """The models, with a layout's sorting and spans done on `backend`."""
        if self.over is None:
            return Arrangement(rows, Batch._matching)
        with backend.activate():
            return self.over.arrange(backend, self.home, rows, self.min_rows)
