"""Calls that compute: those whose models have their rows in several blocks."""

from dataclasses import replace
from typing import Any

import dask
import numpy as np

from gpuaurora._batch.lazy import computed
from gpuaurora._batch.row_chunks import ChunkReader
from gpuaurora._batch.rows import Rows
from gpuaurora._dask.job import PER_MODEL, Job
from gpuaurora._dask.lazy_fit import fit_in_blocks
from gpuaurora._dask.row_chunks import BlocksOfGroups, BlocksOfStack
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._device.crossover import Workload
from gpuaurora._device.host import to_host
from gpuaurora._device.threads import inside_worker
from gpuaurora._layouts.base import Arrangement
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import group_of_rows
from gpuaurora._least_squares.records import schemas


def stays_lazy(job: Job) -> bool:
    """Splines, windows and scans take whole series, however those were cut."""
    if job.over is not None:
        return not isinstance(job.over, Groups)
    return "x" in job.operands or (bool(job.shape) and len(job.row_chunks) == 1)


def _rows_are_lighter(job: Job) -> bool:
    """Whether a pass would send more in triangles than the rows that they stand for, as for short series."""
    rows = job.plan.rows
    triangles = rows.count * len(job.row_chunks) * schemas(rows.p).triangle.size
    return rows.count > 1 and triangles > sum(each.array.size for each in job.along_rows.values())


def _device_of_worker(workload: Workload | None) -> str:
    with inside_worker():
        return choose(None, CPU, workload).name


def _backend(job: Job) -> Backend:
    """The solves here and the passes on the workers must be on one kind of device, as each kind rounds its own way."""
    device, home = job.plan.call.device, job.home
    workload = job.workload(() if job.over else job.grid, job.row_chunks)
    backend = choose(device, home, workload)
    if (
        device is None
        and backend is not home
        and dask.delayed(_device_of_worker)(workload).compute() in (CPU.name, "numpy")
    ):
        return home
    return backend


def _numbered(rows: Rows, reader: ChunkReader) -> Rows:
    numbers = np.arange(rows.count).reshape(*rows.batch, 1)
    return replace(rows, reader=reader, number=numbers)


class _GroupsInBlocks(Groups):
    """The same models, as a stack whose rows are not at hand."""

    def __init__(self, job: Job, table: BlocksOfStack) -> None:
        self._labels, self._table = job.over._labels, table

    def arrange(self, backend: Backend, home: Backend, rows: Rows, min_rows: int) -> Arrangement:
        grouped, matching, *_ = super().arrange(backend, home, rows, min_rows)
        if not grouped.count:
            return Arrangement(replace(grouped, reader=None), matching)
        order = None if grouped.order is None else to_host(grouped.order)
        bounds = np.append(to_host(grouped.begin[0]), to_host(grouped.end))
        reader = BlocksOfGroups(self._table, group_of_rows(np, rows.n, order, bounds))
        return Arrangement(_numbered(replace(rows, batch=grouped.batch), reader), matching)


def _in_whole_series(job: Job) -> Any:
    fit, call, home = fit_in_blocks(job).compute(), job.plan.call, job.home
    if call.on_status != "ignore":
        with home.activate():
            call._report(home, home.put(fit._stored["status"]).ravel(), fit.shape)
    return fit


def fit_now(job: Job) -> Any:
    """An ordinary fit, with its warning."""
    if stays_lazy(job):
        return _in_whole_series(job)
    if job.over and not any(each.lazy for each in job.along_rows.values()):
        return job.recipe.plan({name: computed(each.array) for name, each in job.operands.items()}).run()
    if job.over is None and (len(job.row_chunks) == 1 or not job.plan.rows.count or _rows_are_lighter(job)):
        return _in_whole_series(job)
    backend, home = _backend(job), job.home
    # A worker's GPU is its own, unless the caller numbered one.
    device = job.plan.call.device or backend.name.partition(":")[0]
    with home.activate():
        arrays = {
            name: computed(each.array) if name in PER_MODEL else home.put(each.ones(name))
            for name, each in job.operands.items()
        }
    stack = BlocksOfStack(job, device)
    schema = {"over": _GroupsInBlocks(job, stack)} if job.over else {}
    plan = job.recipe.plan(arrays, device=backend.name, **schema)
    # Under groups, these are the rows of the whole table, whose rank those of the groups are held against.
    return job.recipe.run(replace(plan, rows=_numbered(plan.rows, stack)))
