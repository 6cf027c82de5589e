"""A fitting call, taken apart into the arrays that are cut into blocks and the options that go to every task."""

import copy
import math
import numbers
import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import dask
import numpy as np
from dask.base import tokenize
from dask.utils import parse_bytes

from gpuaurora._batch.lazy import computed, held_name
from gpuaurora._batch.rows import Rows
from gpuaurora._dask.arrays import Chunks, Operand, at_most, common_grid, home_like
from gpuaurora._dask.blocks import Blocks, from_arrays
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, home_of
from gpuaurora._device.cpu.backend import CPU
from gpuaurora._device.crossover import STARTING, Workload
from gpuaurora._device.threads import inside_worker
from gpuaurora._execution.plan import Plan, plan_of
from gpuaurora._layouts.rolling import Rolling
from gpuaurora._layouts.row_matching import ByColumn, RowMatching
from gpuaurora._layouts.scan import Scan
from gpuaurora._status import DeviceError
from gpuaurora._types import Array, Shape

# The axes of each input after the batch. A layout's input is the columns of a scan, and a family's is theta.
INNER = {"X": 2, "x": 1, "y": 1, "weights": 1, "offset": 1, "over": 1, "start": 1, "family": 0, "lam": 0}
PER_MODEL = ("start", "family", "lam")  # the others go along the rows
_DESIGN = ("X", "x", "weights")
_SHOWN_AS = {"over": "columns", "family": "theta"}


def _holding(holder: Any, array: Array | None) -> Any:
    """A copy of a layout or a family, with another array."""
    other = copy.copy(holder)
    object.__setattr__(other, str(held_name(holder)), array)
    return other


@dataclass(frozen=True)
class Recipe:
    """All of a call but its arrays."""

    function: Callable[..., Any]
    options: dict[str, Any]
    shares_design: bool = False  # whether the whole batch does
    workload: Workload | None = None  # by which every block's device is chosen

    def plan(self, arrays: Mapping[str, Array], **changes: Any) -> Plan:
        held = {name: _holding(self.options[name], array) for name, array in arrays.items() if name in self.options}
        return plan_of(self.function, self.options | dict(arrays) | held | changes)

    def run(self, plan: Plan) -> Any:
        """By the route that the whole batch takes in memory, whatever the shapes and the strides at hand suggest."""

        def prepare(backend: Backend, rows: Rows) -> Any:
            if plan.call.over is None and rows.count and rows.shares_design != self.shares_design:
                rows = replace(rows, batch=(2, *rows.batch) if self.shares_design else (1,) * len(rows.batch))
            return plan.prepare(backend, rows)

        return replace(plan, prepare=prepare).run()


def _first_for_all(array: Array, inner: int) -> Array:
    first = array[(slice(0, 1),) * (array.ndim - inner)]
    return array if first.shape == array.shape else np.broadcast_to(first, array.shape)


def _fit_block(recipe: Recipe, names: str, *blocks: Array) -> Any:
    with inside_worker():
        arrays = dict(zip(names.split(), blocks, strict=True))
        if recipe.shares_design:  # pickling spells out an axis that was broadcast
            arrays |= {name: _first_for_all(arrays[name], INNER[name]) for name in _DESIGN if name in arrays}
        plan = recipe.plan(arrays, on_status="ignore")
        call = plan.call
        # A short last block must not go to another device than the rest.
        home = home_of([*blocks, *(call.over.arrays() if call.over else ())])
        call.device = choose(call.device, home, recipe.workload).name
        return recipe.run(plan)


@dataclass(frozen=True)
class Job:
    recipe: Recipe
    operands: dict[str, Operand]
    plan: Plan  # of stand-ins for the lazy arrays

    @classmethod
    def of(cls, function: Callable[..., Any], arguments: dict[str, Any]) -> "Job":
        """Raises what the same call in memory would raise before it read any data."""
        options, operands = {}, {}
        for name, value in arguments.items():
            holder = held_name(value)
            array = getattr(value, holder) if holder else None if name in _SHOWN_AS else value
            if name not in INNER or array is None or (name in PER_MODEL and isinstance(array, str | numbers.Real)):
                options[name] = computed(value)
                continue
            operands[name] = Operand.of(array, _SHOWN_AS.get(name, name), INNER[name])
            if holder:
                options[name] = _holding(value, None)
        if options.get("device") is None:  # or the workers' own, if this process has none
            options["device"] = os.environ.get("GPUAURORA_DEVICE") or None
        with suppress(DeviceError):  # the workers may have a GPU that this process lacks
            choose(options["device"], CPU)
        stand_ins = {name: operand.stand_in(_SHOWN_AS.get(name, name)) for name, operand in operands.items()}
        plan = Recipe(function, options).plan(stand_ins)
        design = [operands[name].shared for name in _DESIGN if name in operands]
        options = options | {"keep": plan.call.keep}  # which may have been an iterator
        job = cls(Recipe(function, options, all(design) and plan.rows.count > 1), operands, plan)
        return job._in_layout() if job.over else job

    def _in_layout(self) -> "Job":
        self.over.check(self.plan.rows)
        if self.plan.rows.inputs() and isinstance(self.over, Rolling | Scan):  # `glm` checks them against the models
            column = self.over._columns if isinstance(self.over, Scan) else None
            self.plan.prepare(CPU, replace(self.plan.rows, batch=self.shape, column=column))
        if not isinstance(self.over, Rolling):
            return self
        # The windows are a batch axis that every block has whole.
        extras = {name: each for name, each in self.operands.items() if name in PER_MODEL and each.leading}
        whole = {name: Operand(each.array, each.inner + 1) for name, each in extras.items()}
        return replace(self, operands=self.operands | whole)

    @property
    def over(self) -> Any:
        return self.plan.call.over

    @property
    def windows(self) -> Shape:
        """The last axis of the batch, if the models are windows."""
        return (self.plan.rows.n,) if isinstance(self.over, Rolling) else ()

    @property
    def series(self) -> Shape:
        """The batch axes that can be cut."""
        return self.operands["over"].leading if isinstance(self.over, Scan) else self.plan.rows.batch

    @property
    def shape(self) -> Shape:
        return (*self.series, *self.windows)

    @property
    def matching(self) -> RowMatching:
        if isinstance(self.over, Scan):
            return ByColumn(self.over._missing)
        return self.over.matching(*self.windows) if self.windows else RowMatching()

    @property
    def home(self) -> Backend:
        """Where results go."""
        return home_like(
            [*(each.sample for each in self.operands.values()), *(self.over.arrays() if self.over else ())]
        )

    @property
    def along_rows(self) -> dict[str, Operand]:
        return {name: each for name, each in self.operands.items() if name not in PER_MODEL}

    @property
    def row_chunks(self) -> tuple[int, ...]:
        lazy = [each for each in self.along_rows.values() if each.lazy]
        return common_grid((self.plan.rows.n,), [(each.array.chunks[-each.inner],) for each in lazy])[0]

    @property
    def grid(self) -> Chunks:
        """The blocks of the batch, as the caller cut them."""
        return common_grid(self.series, [each.chunks for each in self.operands.values()])

    def _grid_of_whole_series(self) -> Chunks:
        """Where rows have to be brought together, the batch is cut finer, so that blocks do not outgrow Dask's."""
        if len(self.row_chunks) == 1:
            return self.grid
        own = [each for each in self.operands.values() if not each.shared]
        inputs = sum(each.array.nbytes // max(math.prod(each.leading), 1) for each in own)
        results = 8 * math.prod(self.windows) * (self.plan.rows.p + 8) ** 2 // 2
        limit = parse_bytes(dask.config.get("array.chunk-size"))
        return at_most(self.grid, limit // (inputs + results))

    def workload(self, grid: Chunks, row_chunks: tuple[int, ...] = (1,)) -> Workload | None:
        """Of the largest block; or None if all the blocks together would not repay a worker's start on a GPU."""
        rows, share = self.plan.rows, math.prod(map(max, grid)) / max(math.prod(self.series), 1)
        entries = self.over.work(rows) if self.over else rows.count * rows.n * rows.p
        part = share * max(row_chunks) / max(sum(row_chunks), 1)
        stored = sum(each.array.nbytes for each in self.operands.values() if not each.shared or rows.count == 1)
        models, effort = round(share * math.prod(self.shape)), self.plan.call.effort
        block = Workload(round(part * entries), rows.p, models, effort, round(part * stored), one_of_many=True)
        with inside_worker():
            saving = (block.cpu_seconds() - block.gpu_seconds()) * math.prod(map(len, (*grid, row_chunks)))
        return block if saving > STARTING else None

    def blank(self) -> Any:
        """A fit of no models, which knows the fields and the facts of the real one."""
        rows = self.plan.rows
        n, p = (rows.n, 1) if "x" in self.operands else (1, rows.p + isinstance(self.over, Scan))
        tails = {"X": (n, p), "start": (p,), "family": (), "lam": ()}
        arrays = {name: np.ones((0, *tails.get(name, (n,)))) for name in self.operands if name != "over"}
        with inside_worker():
            return self.recipe.plan(arrays, device="cpu", **({"over": None} if self.over else {})).run()

    def blocks(self) -> Blocks:
        """A fit of each block of the batch, with all of its rows."""
        grid = self._grid_of_whole_series()
        recipe = replace(self.recipe, options=copy.deepcopy(self.recipe.options), workload=self.workload(grid))
        # The recipe is a task of its own, since a layout's labels may be long.
        held = dask.delayed(recipe, f"recipe-{tokenize(recipe)}", traverse=False)
        arrays = [(each.on_grid(grid), each.inner) for each in self.operands.values()]
        fits = from_arrays(recipe.function.__name__, _fit_block, (held, " ".join(self.operands)), arrays, grid)
        windows = tuple((size,) for size in self.windows)
        return replace(fits, chunks=grid + windows, padding=fits.padding - len(windows))
