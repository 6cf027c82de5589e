"""Calls that compute: those whose models have their rows in several blocks."""

from dataclasses import replace
from typing import Any

import dask
import numpy as np

from gpuaurora._batch.lazy import computed
from gpuaurora._batch.row_chunks import ChunkReader
from gpuaurora._batch.rows import Rows
from gpuaurora._dask.block_reader import BlocksOfGroups, BlocksOfStack
from gpuaurora._dask.call import DaskCall
from gpuaurora._dask.lazy_fit import fit_in_blocks
from gpuaurora._dask.partial_call import PER_MODEL
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, home_of
from gpuaurora._device.crossover import Workload
from gpuaurora._device.host import to_host
from gpuaurora._device.threads import inside_worker
from gpuaurora._execution.report import report_statuses
from gpuaurora._execution.run import run
from gpuaurora._layouts.base import Arrangement
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import group_of_rows
from gpuaurora._least_squares.records import schemas


def stays_lazy(call: DaskCall) -> bool:
    """Splines, windows and scans take whole series, however those were cut."""
    if call.over is not None:
        return not isinstance(call.over, Groups)
    return "x" in call.operands or (bool(call.shape) and len(call.row_blocks) == 1)


def _rows_are_lighter(call: DaskCall) -> bool:
    """Whether a pass would send more in triangles than the rows that they stand for, as for short series."""
    rows = call.plan.rows
    triangles = rows.count * len(call.row_blocks) * schemas(rows.p).triangle.size
    return rows.count > 1 and triangles > sum(each.array.size for each in call.along_rows.values())


def _worker_chooses_host(workload: Workload | None) -> bool:
    with inside_worker():
        return choose(None, home_of(()), workload).on_host


def _backend(call: DaskCall) -> Backend:
    """The solves here and the passes on the workers must be on one kind of device, as each kind rounds its own way."""
    device, home = call.plan.options.device, call.home
    workload = call.workload(() if call.over else call.grid, call.row_blocks)
    backend = choose(device, home, workload)
    if device is None and backend is not home and dask.delayed(_worker_chooses_host)(workload).compute():
        return home
    return backend


def _numbered(rows: Rows, reader: ChunkReader) -> Rows:
    numbers = np.arange(rows.count).reshape(*rows.batch, 1)
    return replace(rows, reader=reader, number=numbers)


class _GroupsInBlocks(Groups):
    """The same models, as a stack whose rows are not at hand."""

    def __init__(self, call: DaskCall, table: BlocksOfStack) -> None:
        self._labels, self._table = call.over._labels, table

    def arrange(self, backend: Backend, home: Backend, rows: Rows, min_rows: int) -> Arrangement:
        grouped, matching, *_ = super().arrange(backend, home, rows, min_rows)
        if not grouped.count:
            return Arrangement(replace(grouped, reader=None), matching)
        order = None if grouped.order is None else to_host(grouped.order)
        bounds = np.append(to_host(grouped.begin[0]), to_host(grouped.end))
        reader = BlocksOfGroups(self._table, group_of_rows(np, rows.n, order, bounds))
        return Arrangement(_numbered(replace(rows, batch=grouped.batch), reader), matching)


def _in_whole_series(call: DaskCall) -> Any:
    fit = fit_in_blocks(call).compute()
    if call.plan.options.on_status != "ignore":
        home = call.home
        with home.activate():
            status = home.put(fit._stored["status"])
        report_statuses(call.plan, home, status, fit.shape)
    return fit


def fit_eagerly(call: DaskCall) -> Any:
    """An ordinary fit, with its warning."""
    if stays_lazy(call):
        return _in_whole_series(call)
    if call.over and not any(each.lazy for each in call.along_rows.values()):
        return run(call.partial.plan({name: computed(each.array) for name, each in call.operands.items()}))
    if call.over is None and (len(call.row_blocks) == 1 or not call.plan.rows.count or _rows_are_lighter(call)):
        return _in_whole_series(call)
    backend, home = _backend(call), call.home
    # A worker's GPU is its own, unless the caller numbered one.
    device = call.plan.options.device or backend.device_kind
    with home.activate():
        arrays = {
            name: computed(each.array) if name in PER_MODEL else home.put(each.ones(name))
            for name, each in call.operands.items()
        }
    stack = BlocksOfStack(call, device)
    layout = {"over": _GroupsInBlocks(call, stack)} if call.over else {}
    plan = call.partial.plan(arrays, device=backend.name, **layout)
    # Under groups, these are the rows of the whole table, whose rank those of the groups are held against.
    return run(replace(plan, rows=_numbered(plan.rows, stack)))
