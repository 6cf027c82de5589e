"""Calls on Dask arrays that compute at once and give an ordinary fit, as when a model's rows lie in several blocks.

The solver then runs in this process, and each of its passes over the rows is one Dask graph.
"""

from dataclasses import replace
from typing import Any

import dask
import numpy as np
from dask.utils import parse_bytes

from gpuaurora._batch.lazy import computed
from gpuaurora._batch.row_chunks import ChunkReader
from gpuaurora._batch.rows import Rows
from gpuaurora._dask.block_reader import BlocksOfGroups, BlocksOfStack
from gpuaurora._dask.call import DaskCall
from gpuaurora._dask.lazy_fit import fit_in_blocks
from gpuaurora._dask.partial_call import PER_MODEL
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.crossover import Workload
from gpuaurora._device.host import to_host
from gpuaurora._device.threads import inside_worker
from gpuaurora._execution.report import report_statuses
from gpuaurora._execution.run import run
from gpuaurora._layouts.base import Arrangement
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import group_of_rows
from gpuaurora._least_squares.records import schemas


def _takes_whole_series(call: DaskCall) -> bool:
    if call.plan.facts.get("errors") == "ar1":
        return True
    series = 8 * call.plan.rows.n * (call.plan.rows.p + len(call.along_rows))
    is_cube = call.over is None and call.partial_call.options.get("dim") is not None
    return is_cube and series <= parse_bytes(dask.config.get("array.chunk-size"))


def stays_lazy(call: DaskCall) -> bool:
    """Whether each block can be fitted alone, so that the result is a lazy fit.

    Splines, windows, scans and AR(1) errors are rechunked to whole series, as is a cube with `dim` if a series fits
    in a chunk. A stack must have a batch, and otherwise its rows in one block.
    """
    if call.over is not None:
        return not isinstance(call.over, Groups)
    return call.is_spline or (bool(call.shape) and (len(call.row_blocks) == 1 or _takes_whole_series(call)))


def _rows_are_smaller_than_factors(call: DaskCall) -> bool:
    """Whether the rows are smaller than the R factors that their blocks would send, as for short series."""
    rows = call.plan.rows
    factors = rows.count * len(call.row_blocks) * schemas(call.plan.parameters or rows.p).triangle.size
    return rows.count > 1 and factors > sum(each.array.size for each in call.along_rows.values())


def _worker_chooses_host(workload: Workload | None) -> bool:
    with inside_worker():
        return choose(None, destination_of(()), workload).on_host


def _backend(call: DaskCall) -> Backend:
    """The backend for the solves here. The workers' passes must use the same kind, as each kind rounds differently."""
    device, destination = call.plan.options.device, call.destination
    workload = call.workload(() if call.over else call.grid, call.row_blocks)
    backend = choose(device, destination, workload)
    if device is None and backend is not destination and dask.delayed(_worker_chooses_host)(workload).compute():
        return destination
    return backend


def _with_reader(rows: Rows, reader: ChunkReader) -> Rows:
    numbers = np.arange(rows.count).reshape(*rows.batch, 1)
    return replace(rows, reader=reader, number=numbers)


class _GroupsInBlocks(Groups):
    """Groups of a table in Dask blocks. They are arranged as a stack of models, whose rows a reader supplies."""

    def __init__(self, call: DaskCall, table: BlocksOfStack) -> None:
        self._labels, self._table = call.over._labels, table

    def arrange(self, backend: Backend, destination: Backend, rows: Rows, min_rows: int) -> Arrangement:
        grouped, matching, *_ = super().arrange(backend, destination, rows, min_rows)
        if not grouped.count:
            return Arrangement(replace(grouped, reader=None), matching)
        order = None if grouped.order is None else to_host(grouped.order)
        bounds = np.append(to_host(grouped.begin[0]), to_host(grouped.end))
        reader = BlocksOfGroups(self._table, group_of_rows(np, rows.n, order, bounds))
        return Arrangement(_with_reader(replace(rows, batch=grouped.batch), reader), matching)


def _in_whole_series(call: DaskCall) -> Any:
    """Fit each block of the batch with all of its rows, and join the fits."""
    fit = fit_in_blocks(call).compute()
    if call.plan.options.on_status != "ignore":
        destination = call.destination
        with destination.activate():
            status = destination.put(fit._stored["status"])
        report_statuses(call.plan, destination, status, fit.shape)
    return fit


def fit_eagerly(call: DaskCall) -> Any:
    """An ordinary fit, whose statuses are reported as for a call in memory."""
    if stays_lazy(call):
        return _in_whole_series(call)
    if call.over and (_takes_whole_series(call) or not any(each.lazy for each in call.along_rows.values())):
        return run(call.partial_call.plan({name: computed(each.array) for name, each in call.operands.items()}))
    if call.over is None and (
        len(call.row_blocks) == 1
        or not call.plan.rows.count
        or _takes_whole_series(call)
        or _rows_are_smaller_than_factors(call)
    ):
        return _in_whole_series(call)
    backend, destination = _backend(call), call.destination
    # Each worker uses its own GPU, unless the caller gave a number.
    device = call.plan.options.device or backend.device_kind
    with destination.activate():
        arrays = {
            name: computed(each.array) if name in PER_MODEL else destination.put(each.ones(name))
            for name, each in call.operands.items()
        }
    stack = BlocksOfStack(call, device)
    layout = {"over": _GroupsInBlocks(call, stack)} if call.over else {}
    plan = call.partial_call.plan(arrays, device=backend.name, **layout)
    # With groups, this reader serves the whole table, whose rank each group's is compared with.
    return run(replace(plan, rows=_with_reader(plan.rows, stack)))
