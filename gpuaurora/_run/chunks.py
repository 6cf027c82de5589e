"""Cuts a batch into runs of models, fits each, and gathers the results where they belong."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from gpuaurora._backend.numpy import CPU
from gpuaurora._backend.protocol import Backend
from gpuaurora._core.linear import Outcome
from gpuaurora._rows import Rows, Window, is_shared, windows
from gpuaurora._types import Array

MOST_THREADS = 4  # more only queue for the interpreter's lock


def move(array: Array, source: Backend, target: Backend) -> Array:
    if source is target:
        return array
    with source.activate():
        host = source.get(array)
    with target.activate():
        return target.put(host)


def place_shared(backend: Backend, rows: Rows) -> Rows:
    """Put on the device, once, the arrays that every run of models will read."""
    with backend.activate():
        return rows.apply(lambda array, inner: backend.put(array) if is_shared(array, inner) else array, rows.batch)


def _threads() -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(cores, MOST_THREADS)


class _Gatherer:
    """The results of a whole batch, filled run by run."""

    def __init__(self, backend: Backend, home: Backend, count: int) -> None:
        self.backend, self.home, self.count = backend, home, count
        self.own: dict[str, Array] = {}
        self.common: dict[str, Array] = {}
        self.using_common: list[slice] = []
        self.flagged = False
        self.lock = threading.Lock()

    def add(self, flat: slice, outcome: Outcome) -> None:
        with self.lock:
            self.flagged |= outcome.flagged
            if outcome.common:
                self.using_common.append(flat)
                self.common = self.common or {k: move(v, self.backend, self.home) for k, v in outcome.common.items()}
            with self.home.activate():
                for name, values in outcome.own.items():
                    if name not in self.own:
                        self.own[name] = self.home.xp.empty((self.count, *values.shape[1:]), values.dtype)
        for name, values in outcome.own.items():
            values = move(values, self.backend, self.home)  # noqa: PLW2901
            with self.home.activate():
                self.own[name][flat] = values

    def finish(self) -> Outcome:
        with self.home.activate():
            for name in self.common.keys() & self.own.keys():
                values = self.common.pop(name)
                for flat in self.using_common:
                    self.own[name][flat] = values
        return Outcome(self.own, self.common, self.flagged)


def run(backend: Backend, home: Backend, rows: Rows, limit: int, fit: Callable[[Rows], Outcome]) -> Outcome:
    """Apply `fit` to runs of at most `limit` models, on `backend`. The results are `home`'s arrays."""

    def fit_run(part: Rows) -> Outcome:
        with backend.activate():
            return fit(part.apply(lambda array, _: backend.put(array), part.batch))

    if rows.count <= limit and backend is home:
        return fit_run(rows)
    gatherer = _Gatherer(backend, home, rows.count)

    def gather(run: tuple[slice, Window]) -> None:
        gatherer.add(run[0], fit_run(rows.within(run[1])))

    if backend is CPU and home is CPU:
        pool = ThreadPoolExecutor(_threads())
        try:
            list(pool.map(gather, windows(rows.batch, limit)))
        finally:
            pool.shutdown(cancel_futures=True)
    else:
        for run in windows(rows.batch, limit):  # device work stays in this thread, on its current stream
            gather(run)
    return gatherer.finish()
