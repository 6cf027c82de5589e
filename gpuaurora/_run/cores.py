"""Runs a job on the CPU: in cache-sized runs of models or pieces of rows, on every core."""

import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuaurora._backend.numpy import CPU
from gpuaurora._core.linear import Outcome
from gpuaurora._layouts.base import Arrangement
from gpuaurora._pieces import Cut
from gpuaurora._rows import Rows, Window, is_shared, windows
from gpuaurora._run.appetite import piece_rows
from gpuaurora._run.crop import crop
from gpuaurora._run.gather import Gatherer
from gpuaurora._run.job import FitRun, Job
from gpuaurora._run.progress import Progress
from gpuaurora._threads import one_blas_thread, pool_of, stop_if_abandoned, threads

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
            stop_if_abandoned()
            with CPU.activate():
                piece = self.piece(rows, start, start + self.length)
                result = work(slice(start, start + self.length), piece if piece.height is None else piece.flat(np))
            self.progress.advance(rows=min(self.length, rows.n - start))
            return result

        return list(self.spread(read, range(0, rows.n, self.length)))


def _even(count: int, at_once: int, workers: int) -> int:
    """The length of equal runs, of which every thread gets as many."""
    runs = -(-count // max(at_once, 1))
    return count if runs <= 1 else -(-count // (workers * -(-runs // workers)))


def _tall_groups(job: Job, rows: Rows) -> dict[int, int]:
    """The number and the length of each group that is too tall to be copied whole."""
    least = 2 * piece_rows(rows.p)
    if job.over is None or job.over.overlapping or rows.height is None or rows.height < least:
        return {}
    lengths = (rows.extras["end"] - rows.extras["begin"])[:, 0]
    return {int(number): int(lengths[number]) for number in np.flatnonzero(lengths >= least)}


def _runs_around(gaps: Iterable[int], count: int, length: int) -> Iterator[tuple[slice, Window]]:
    """Runs of a batch with one axis, which leave out the models of these rising numbers."""
    for before, stop in itertools.pairwise([-1, *gaps, count]):
        for start in range(before + 1, stop, length):
            yield (run := slice(start, min(start + length, stop))), (run,)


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
    progress, tall = Progress(job.progress, rows.count), _tall_groups(job, rows)

    def gather(fit_run: FitRun, flat: slice, part: Rows) -> None:
        with CPU.activate():
            gatherer.add(flat, fit_run(_on_host(part)))
        progress.advance(part.count)

    def fit(rows: Rows, spread: Callable[..., Any], length: int) -> None:
        fit_run = job.prepare(CPU, rows)
        if length >= rows.count and not tall:
            gather(fit_run, slice(0, rows.count), rows)
            return
        runs = _runs_around(tall, rows.count, length) if tall else windows(rows.batch, length)
        list(spread(lambda run: gather(fit_run, run[0], rows.within(run[1])), runs))

    def fit_tall_group(number: int, spread: Callable[..., Any]) -> None:
        flat, pieces = slice(number, number + 1), _Slices(piece_rows(rows.p), spread, progress)
        group = replace(rows.within((flat,)), height=tall[number], pieces=pieces)
        if group.order is None:  # its rows are a run of the table, and are read in place
            group = replace(crop(group), height=None)
        gather(job.prepare(CPU, group), flat, group)

    with progress:
        if rows.pieces is not None or (rows.count <= appetite.at_once and appetite.piece is None and not tall):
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
            # A group with more than one thread's share of these rows has the pool to itself.
            share = sum(tall.values()) / workers
            list(spread(partial(fit_tall_group, spread=map), [at for at, length in tall.items() if length <= share]))
            for number in [at for at, length in tall.items() if length > share]:
                fit_tall_group(number, spread)
    return gatherer.finish(), arranged
