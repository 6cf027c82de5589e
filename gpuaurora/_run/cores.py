"""Runs a job on the CPU: in cache-sized runs of models or pieces of rows, on every core."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gpuaurora._backend.numpy import CPU
from gpuaurora._core.linear import Outcome
from gpuaurora._layouts.base import Arrangement
from gpuaurora._pieces import Cut
from gpuaurora._rows import Rows, Window, is_shared, windows
from gpuaurora._run.gather import Gatherer
from gpuaurora._run.job import Job
from gpuaurora._run.progress import Progress
from gpuaurora._threads import one_blas_thread, pool_of, threads

WIDE = 256  # columns, from which BLAS keeps the cores busy with one model
TINY = 4096  # entries, under which BLAS starts no threads of its own


def _on_host(rows: Rows) -> Rows:
    if all(CPU.holds(array) for array, _ in rows.arrays()):
        return rows
    return rows.apply(lambda array, _: CPU.put(array), rows.batch)


@dataclass(frozen=True)
class _Slices(Cut):
    length: int
    spread: Callable[..., Any]  # `map`, or a pool's
    progress: Progress

    def each(self, backend: Any, rows: Rows, work: Callable[[slice, Rows], Any]) -> list[Any]:
        def read(start: int) -> Any:
            with CPU.activate():
                result = work(slice(start, start + self.length), self.piece(rows, start, start + self.length))
            self.progress.advance(rows=min(self.length, rows.n - start))
            return result

        return list(self.spread(read, range(0, rows.n, self.length)))


def _even(count: int, at_once: int, workers: int) -> int:
    """The length of equal runs, of which every thread gets as many."""
    runs = -(-count // max(at_once, 1))
    return count if runs <= 1 else -(-count // (workers * -(-runs // workers)))


def run_on_cores(job: Job) -> tuple[Outcome, Arrangement]:
    rows = job.rows
    if rows.p >= WIDE or (job.over is None and rows.count * rows.n * (rows.p + 2) < TINY):
        return _run(job, 1)
    with one_blas_thread:
        return _run(job, threads())


def _run(job: Job, workers: int) -> tuple[Outcome, Arrangement]:
    arranged = job.arrange(CPU, _on_host(job.rows) if job.over else job.rows)
    rows = arranged.rows
    if job.home is not CPU:
        rows = rows.apply(lambda array, inner: CPU.put(array) if is_shared(array, inner) else array, rows.batch)
    appetite, gatherer = job.appetite(CPU, rows), Gatherer(CPU, job.home, rows.count)
    progress = Progress(job.progress, rows.count)

    def fit(rows: Rows, spread: Callable[..., Any], length: int) -> None:
        fit_run = job.prepare(CPU, rows)

        def gather(run: tuple[slice, Window]) -> None:
            part = rows if length >= rows.count else rows.within(run[1])
            with CPU.activate():
                gatherer.add(run[0], fit_run(_on_host(part)))
            progress.advance(part.count)

        list(spread(gather, windows(rows.batch, length)))

    with progress:
        if rows.pieces is not None or (rows.count <= appetite.at_once and appetite.piece is None):
            fit(rows, map, rows.count)
            return gatherer.finish(), arranged
        with pool_of(workers) as pool:
            spread = pool.map if workers > 1 else map
            if appetite.piece is None:
                fit(rows, spread, _even(rows.count, appetite.at_once, workers))
            elif rows.n >= 2 * workers * appetite.piece or rows.count <= appetite.at_once:
                fit(replace(rows, pieces=_Slices(appetite.piece, spread, progress)), map, appetite.at_once)
            else:  # too few pieces to keep the threads busy
                fit(replace(rows, pieces=_Slices(appetite.piece, map, progress)), spread, appetite.at_once)
    return gatherer.finish(), arranged
