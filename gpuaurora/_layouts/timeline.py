"""Puts rows in the order of their series and their times, and finds the span of that order which each window covers."""

from functools import cache
from typing import NamedTuple

import numpy as np

from gpuaurora._device.backend import Backend, primitive
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._layouts.labels import Labels, group_of_rows, sort_rows
from gpuaurora._layouts.times import MISSING
from gpuaurora._types import Array


class Timeline(NamedTuple):
    """The series that windows run along. `order` and `bounds` are as in `labels.Sorted`."""

    rows: int
    order: Array | None
    bounds: Array

    def on(self, backend: Backend) -> "Timeline":
        return Timeline(self.rows, None if self.order is None else backend.put(self.order), backend.put(self.bounds))

    def shifted(self, backend: Backend, steps: int) -> Array:
        """For each row, the index of the row `steps` later in the same series, or -1 if there is none."""
        xp, (_, order, bounds) = backend.xp, self.on(backend)
        series = group_of_rows(xp, self.rows, None, bounds)
        others = xp.arange(self.rows) + max(min(steps, self.rows), -self.rows)
        others = xp.where((series >= 0) & (others >= bounds[series]) & (others < bounds[series + 1]), others, -1)
        if order is not None:
            others[order] = xp.where(others < 0, -1, order[others])
        return others


def _rises(timeline: Timeline, times: Array) -> bool:
    """Whether no series goes back in time."""
    times = times if timeline.order is None else times.take(timeline.order)
    falls = times[1:] < times[:-1]
    falls[timeline.bounds[1:-1] - 1] = False
    return not falls[int(timeline.bounds[0]) : max(int(timeline.bounds[-1]) - 1, 0)].any()


def sort_series(backend: Backend, n: int, labels: Labels | None, times: Array | None) -> Timeline:
    """Sort the rows by label, and then by time. Ties keep their order. A row that lacks either is in no series."""
    xp = backend.xp
    times = None if times is None else backend.put(times)
    if times is not None and n and times.min() == MISSING:
        series = group_of_rows(xp, *sort_series(backend, n, labels, None))
        labels = Labels(xp.where(times == MISSING, -1, series), np.empty(0))
    if labels is None:
        timeline = Timeline(n, None, xp.asarray([0, n]))
    elif times is None or not _looks_shuffled(backend.put(labels.keys), times):
        timeline = Timeline(n, *sort_rows(backend, labels)[1:])
    else:
        return _by_time(backend, labels, times)
    return timeline if times is None or _rises(timeline, times) else _by_time(backend, labels, times)


def _looks_shuffled(keys: Array, times: Array) -> bool:
    """Whether the first row's series soon goes back in time, so that to sort by labels alone would be wasted."""
    own = times[: 2**16][keys[: 2**16] == keys[:1]]
    return bool((own[1:] < own[:-1]).any())


def _in_panel(keys: Array, steps: Array) -> Array | None:
    """The rows by key and then by step, read off a table with a cell for each pair, which is faster than a sort.

    None if the table would be mostly empty, or if two rows share a cell.
    """
    if keys.dtype.kind != "i":
        return None
    n, least, first = len(keys), int(keys.min()), int(steps.min())
    height, width = int(keys.max()) - least + 1, int(steps.max()) - first + 1
    if height * width > min(4 * n, 2**31):
        return None
    cells = np.subtract(keys, least, dtype=np.int64)
    cells *= width
    cells += np.subtract(steps, first, dtype=np.int64)
    table = np.full(height * width, -1, np.int32)
    table[cells] = np.arange(n, dtype=np.int32)
    order = table[table >= 0]
    return order.astype(np.int64) if len(order) == n else None


def _by_time(backend: Backend, labels: Labels | None, times: Array) -> Timeline:
    xp, n = backend.xp, len(times)
    # Dates in nanoseconds sort far faster as whole days.
    step = max(int(np.gcd.reduce(backend.get(times[:64]))), 1)
    steps = times // step
    steps = steps if (steps * step == times).all() else times
    order = _in_panel(backend.put(labels.keys), steps) if labels is not None and xp is np else None
    order = sort_rows(backend, Labels(steps, None)).order if order is None else order
    if labels is None:
        return Timeline(n, order, xp.asarray([0, n]))
    order = xp.arange(n) if order is None else order
    _, again, bounds = sort_rows(backend, labels._replace(keys=backend.put(labels.keys).take(order)))
    return Timeline(n, order if again is None else order.take(again), bounds)


def _by_bisection(timeline: Timeline, times: Array | None, oldest: int) -> tuple[Array, Array]:
    n, order, bounds = timeline
    series, places = group_of_rows(np, n, None, bounds), np.arange(n)
    times = places if times is None else times if order is None else times[order]
    low, high = np.where(series < 0, places, bounds[series]), places
    while (low < high).any():
        middle = (low + high) // 2
        is_recent = times - times[middle] <= oldest
        low, high = np.where(is_recent, low, middle + 1), np.where(is_recent, middle, high)
    spans = np.empty((2, n), np.int64)
    spans[:, places if order is None else order] = low + (series < 0), places + 1
    return spans[0], spans[1]


@cache
def _bounds_kernel(backend: KernelBackend, run: int) -> Kernel:
    return backend.compile(KernelSpec("layouts/window_bounds", {"RUN": run}, 1, 128))


@primitive(_by_bisection)
def window_bounds(backend: KernelBackend, timeline: Timeline, times: Array | None, oldest: int) -> tuple[Array, Array]:
    """For each row, the places `begin` and `end` of its series' rows, up to itself, whose age is at most `oldest`.

    Ages are in `times`, or without them in rows. A row of no series has an empty span.
    """
    n, order, bounds = timeline
    begin, end = backend.xp.empty(n, np.int64), backend.xp.empty(n, np.int64)
    run = 128 if backend.on_host else 1  # places for a thread. On a GPU, neighbours should write adjacent entries
    kernel = _bounds_kernel(backend, run)
    kernel(-(-n // run), n, order, bounds, len(bounds) - 1, times, oldest, begin, end, size=4 * run)
    return begin, end
