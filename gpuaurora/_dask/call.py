"""A fitting call with Dask arguments: its checks, its grid of blocks, and the graph that fits each block."""

import copy
import math
import numbers
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
from dask.base import tokenize
from dask.utils import parse_bytes

from gpuaurora._batch.lazy import computed, held_name
from gpuaurora._dask.arrays import Chunks, Operand, at_most, backend_like, common_grid
from gpuaurora._dask.blocks import BlockGrid, from_arrays
from gpuaurora._dask.partial_call import (
    DESIGN_ARGUMENTS,
    INNER_AXES,
    PER_MODEL,
    PER_TERM,
    PartialCall,
    fit_block,
    with_held_array,
)
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.crossover import STARTING, Workload
from gpuaurora._device.threads import inside_worker
from gpuaurora._execution.plan import Plan
from gpuaurora._execution.run import run
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.rolling import Rolling
from gpuaurora._layouts.row_matching import ByColumn, RowMatching
from gpuaurora._layouts.scan import Scan
from gpuaurora._status import DeviceError
from gpuaurora._types import Shape

_SHOWN_AS = {"over": "columns", "family": "theta"}  # the names of held arrays, for error messages


@dataclass(frozen=True)
class DaskCall:
    partial_call: PartialCall
    operands: dict[str, Operand]
    plan: Plan  # made from stand-ins for the lazy arrays, so it is never run

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: dict[str, Any]) -> "DaskCall":
        """Split the arguments into arrays and options. Raises what the call in memory would, before it read data."""
        options, operands = {}, {}
        for name, value in arguments.items():
            holder = held_name(value)
            array = getattr(value, holder) if holder else None if name in _SHOWN_AS else value
            if name not in INNER_AXES or array is None or (name in PER_MODEL and isinstance(array, str | numbers.Real)):
                options[name] = computed(value)
                continue
            operands[name] = Operand.of(array, _SHOWN_AS.get(name, name), INNER_AXES[name])
            if holder:
                options[name] = with_held_array(value, None)
        if options.get("device") is None:  # this process's default, or else each worker's own
            options["device"] = os.environ.get("GPUAURORA_DEVICE") or None
        with suppress(DeviceError):  # the workers may have a GPU that this process lacks
            choose(options["device"], destination_of(()))
        stand_ins = {name: operand.stand_in(_SHOWN_AS.get(name, name)) for name, operand in operands.items()}
        plan = PartialCall(function, options).plan(stand_ins)
        shared = [operands[name].shared for name in DESIGN_ARGUMENTS if name in operands]
        shares_design = all(shared) and plan.rows.count > 1 and plan.over is None
        options = options | {"keep": plan.options.keep}  # which may have been an iterator
        call = cls(PartialCall(function, options, shares_design), operands, plan)
        return call._with_layout() if call.over else call

    def _with_layout(self) -> "DaskCall":
        """Make the layout's checks that need no data, and give windows, or a scan's columns, their batch axis."""
        if not isinstance(self.over, Groups | Rolling | Scan):
            raise TypeError(f"{type(self.over).__name__} takes no Dask arrays")
        self.over.check(self.plan.rows)
        if self.plan.check_models and isinstance(self.over, Rolling | Scan):  # groups are counted only when sorted
            self.plan.check_models(self.plan.rows, self.shape, self.plan.rows.p + isinstance(self.over, Scan))
        if isinstance(self.over, Scan):
            if self.over._pairs is not None:
                raise ValueError("pairs= takes arrays in memory, memory maps or sparse matrices, but no Dask arrays")
            own = {name: each for name, each in self.along_rows.items() if name not in ("X", "over")}
            traits = {name: Operand(ByColumn.by_trait(self.shape, each.array), 1) for name, each in own.items()}
            return replace(self, operands=self.operands | traits)
        if not isinstance(self.over, Rolling):
            return self
        # The windows are a batch axis that every block has whole.
        per_model = {name: each for name, each in self.operands.items() if name in PER_MODEL and each.leading}
        whole = {name: Operand(each.array, each.inner + 1) for name, each in per_model.items()}
        return replace(self, operands=self.operands | whole)

    @property
    def over(self) -> Any:
        return self.plan.over

    @property
    def is_spline(self) -> bool:
        return "x" in self.operands and not self.plan.parameters

    @property
    def windows(self) -> Shape:
        """The last axis of the batch, if the models are windows."""
        return (self.plan.rows.n,) if isinstance(self.over, Rolling) else ()

    @property
    def series(self) -> Shape:
        """The shape of the batch axes that can be cut into blocks: all but that of rolling windows."""
        return self.over._shape(self.plan.rows) if isinstance(self.over, Scan) else self.plan.rows.batch

    @property
    def shape(self) -> Shape:
        return (*self.series, *self.windows)

    @property
    def matching(self) -> RowMatching:
        if isinstance(self.over, Scan):
            return ByColumn(self.over._missing)
        return self.over._matching_of(*self.windows) if self.windows else RowMatching()

    @property
    def destination(self) -> Backend:
        """The backend that holds the results."""
        return backend_like(
            [*(each.sample for each in self.operands.values()), *(self.over.arrays() if self.over else ())]
        )

    @property
    def along_rows(self) -> dict[str, Operand]:
        """The operands that have an axis of rows."""
        return {name: each for name, each in self.operands.items() if name not in PER_MODEL}

    @property
    def row_blocks(self) -> tuple[int, ...]:
        """The sizes of the blocks along the rows."""
        lazy = [each for each in self.along_rows.values() if each.lazy]
        return common_grid((self.plan.rows.n,), [(each.array.chunks[-each.inner],) for each in lazy])[0]

    @property
    def grid(self) -> Chunks:
        """The blocks of the batch, as the caller cut them."""
        return common_grid(self.series, [each.chunks for each in self.operands.values()])

    def _grid_of_whole_series(self) -> Chunks:
        """The grid for blocks with all their rows. It is cut finer if joining rows would exceed Dask's chunk size."""
        if len(self.row_blocks) == 1:
            return self.grid
        own = [each for each in self.operands.values() if not each.shared]
        inputs = sum(each.array.nbytes // max(math.prod(each.leading), 1) for each in own)
        results = 8 * math.prod(self.windows) * ((self.plan.parameters or self.plan.rows.p) + 8) ** 2 // 2
        limit = parse_bytes(dask.config.get("array.chunk-size"))
        return at_most(self.grid, limit // (inputs + results))

    def workload(self, grid: Chunks, row_blocks: tuple[int, ...] = (1,)) -> Workload | None:
        """The largest block's workload; or None if all blocks together would not repay a worker's start on a GPU."""
        rows, share = self.plan.rows, math.prod(map(max, grid)) / max(math.prod(self.series), 1)
        entries = self.plan.entries()
        part = share * max(row_blocks) / max(sum(row_blocks), 1)
        stored = sum(each.array.nbytes for each in self.operands.values() if not each.shared or rows.count == 1)
        models, effort = round(share * math.prod(self.shape)), self.plan.effort
        block = Workload(round(part * entries), rows.p, models, effort, round(part * stored), one_of_many=True)
        with inside_worker():
            saving = (block.cpu_seconds() - block.gpu_seconds()) * math.prod(map(len, (*grid, row_blocks)))
        return block if saving > STARTING else None

    def prototype(self) -> Any:
        """An ordinary fit of no models, which has the fields, dtypes and attributes of the real one."""
        rows = self.plan.rows
        p = self.plan.parameters or rows.p + isinstance(self.over, Scan)
        n = rows.n if self.is_spline or self.plan.facts.get("cov_type") in ("cluster", "HAC") else 1
        tails = {"X": (n, p), "family": (), "lam": ()} | dict.fromkeys(PER_TERM, (p,))
        arrays = {name: np.ones((0, *tails.get(name, (n,)))) for name in self.operands if name != "over"}
        with inside_worker():
            if not (self.over and self.over.last_term_only):
                return run(self.partial_call.plan(arrays, device="cpu", **({"over": None} if self.over else {})))
            arrays |= {name: np.ones((n, rows.p) if name == "X" else n) for name in self.along_rows}
            return run(self.partial_call.plan(arrays | {"over": np.ones((0, n))}, device="cpu"))

    def blocks(self) -> BlockGrid:
        """A fit of each block of the batch, with all of its rows."""
        grid = self._grid_of_whole_series()
        partial_call = replace(
            self.partial_call, options=copy.deepcopy(self.partial_call.options), workload=self.workload(grid)
        )
        # The options are a task of their own, since a layout's labels may be long.
        held = dask.delayed(partial_call, f"call-{tokenize(partial_call)}", traverse=False)
        arrays = [(each.on_grid(grid), each.inner) for each in self.operands.values()]
        fits = from_arrays(partial_call.function.__name__, fit_block, (held, " ".join(self.operands)), arrays, grid)
        windows = tuple((size,) for size in self.windows)
        return replace(fits, chunks=grid + windows, padding=fits.padding - len(windows))
