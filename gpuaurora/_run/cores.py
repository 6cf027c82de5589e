"""Runs a job on the host, a chunk of models or of rows at a time. The kernels spread each chunk over the cores."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gpuaurora._backend.host import to_host
from gpuaurora._backend.protocol import Backend
from gpuaurora._core.linear import Outcome
from gpuaurora._layouts.base import Arrangement
from gpuaurora._pieces import Cut
from gpuaurora._rows import Rows, is_shared, windows
from gpuaurora._run.gather import Gatherer
from gpuaurora._run.job import Job
from gpuaurora._run.progress import Progress


def _placed(backend: Backend, rows: Rows) -> Rows:
    """With every array where the backend can read it. Pieces are placed as they are read."""
    if rows.pieces is not None or all(backend.holds(array) for array, _ in rows.arrays()):
        return rows
    return replace(rows.apply(lambda array, _: backend.put(array), rows.batch), models=rows.models)


@dataclass(frozen=True)
class _Slices(Cut):
    length: int
    progress: Progress

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        results = []
        for start in range(0, rows.n, self.length):
            piece = _placed(backend, self.piece(rows, start, start + self.length))
            results.append(work(slice(start, start + self.length), piece))
            self.progress.advance(rows=piece.n)
        return results


def run_on_cores(job: Job) -> tuple[Outcome, Arrangement]:
    backend, rows = job.backend, job.rows
    with backend.activate():
        arranged = job.arrange(backend, _placed(backend, rows) if job.over else rows)
        rows = arranged.rows
        appetite = job.appetite(backend, rows)
        with Progress(job.progress, rows.count) as progress:
            if rows.pieces is not None or (rows.count <= appetite.at_once and appetite.piece is None):
                runs = None
                rows = _placed(backend, rows)
            elif appetite.piece is None:
                runs = windows(rows.batch, appetite.at_once)
                rows = rows.apply(
                    lambda array, inner: backend.put(array) if is_shared(array, inner) else array, rows.batch
                )
            else:
                runs = windows(rows.batch, appetite.at_once)
                rows = rows.apply(lambda array, inner: to_host(array), rows.batch)
                rows.pieces = _Slices(appetite.piece, progress)
            fit_run = job.prepare(backend, rows)
            if runs is None and job.home.on_host:
                outcome = fit_run(rows)
                progress.advance(rows.count)
                return outcome, arranged
            gatherer = Gatherer(backend, job.home, rows.count)
            for flat, window in runs or windows(rows.batch, rows.count):
                part = rows if runs is None else _placed(backend, rows.within(window))
                gatherer.add(flat, fit_run(part))
                progress.advance(part.count)
    return gatherer.finish(), arranged
