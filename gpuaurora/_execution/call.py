"""What every fitting call does: checks the common options, picks the device, runs, and reports the statuses."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import one_of, whole_number
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows, collapse
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, home_of
from gpuaurora._device.crossover import Workload
from gpuaurora._device.threads import is_inside_worker
from gpuaurora._execution.chunk_size import ChunkSize, of_regression
from gpuaurora._execution.estimability import Estimability
from gpuaurora._execution.host import run_on_cores
from gpuaurora._execution.job import FitRun, Job
from gpuaurora._execution.plan import plannable
from gpuaurora._execution.stream import run_on_gpu
from gpuaurora._layouts.base import Layout
from gpuaurora._least_squares.passes import tsqr
from gpuaurora._least_squares.records import schemas
from gpuaurora._least_squares.size_classes import collect
from gpuaurora._results.fields import Batch
from gpuaurora._results.fit import Fit
from gpuaurora._status import FitError, FitWarning, Status, callers_level

_FEW_ENTRIES = 10_000  # for which no GPU is started, however they are stored
_ADVICE = {
    Status.RANK_DEFICIENT: "fit.aliased marks the columns that the others explain",
    Status.TOO_FEW_ROWS: "fit.nobs has the usable rows",
    Status.INVALID_DATA: 'look for NaN (nan_policy="omit" drops those rows), infinity, negative weights, or y outside '
    "the family's range",
    Status.NOT_CONVERGED: "no estimates: the iteration stopped short, or smooth needs knots where x is crowded",
    Status.SEPARATED: "no finite estimate exists; ga.lr_test still compares such models",
}


@dataclass(slots=True)
class Call:
    """The options that all fitting calls take."""

    kind: type[Batch]
    nan_policy: str
    keep: Iterable[str] | None
    on_status: str
    device: str | None
    progress: bool | None
    over: Layout | None = None
    min_rows: int = 1
    effort: float = 1.0  # on the CPU, relative to least squares
    rank_tol: float | None = None  # if it is not the default

    def __post_init__(self) -> None:
        one_of("nan_policy", self.nan_policy, ("propagate", "omit", "raise"))
        one_of("on_status", self.on_status, ("warn", "ignore", "raise"))
        if not (self.progress is None or isinstance(self.progress, bool | np.bool_)):
            raise ValueError(f"progress must be None, True or False, not {self.progress!r}")
        self.progress = None if self.progress is None else bool(self.progress)
        if self.over is not None and not isinstance(self.over, Layout):
            raise TypeError(f"over must be ga.Groups(...), ga.Rolling(...) or ga.Scan(...), not {self.over!r:.60}")
        if self.keep is not None:
            self.keep = tuple(dict.fromkeys([*([self.keep] if isinstance(self.keep, str) else self.keep), "status"]))
            for name in self.keep:
                one_of("each name in keep", name, self.kind.field_names())

    def least_rows(self, min_rows: int | None, p: int) -> int:
        given = None if min_rows is None else whole_number("min_rows", min_rows, 1)
        self.min_rows = (given or 1) if self.over is None else self.over.least_rows(given, p)
        return self.min_rows

    def workload(self, rows: Rows) -> Workload:
        over = self.over
        entries = over.work(rows) if over else rows.count * rows.n * rows.p
        stored = None
        if entries > _FEW_ENTRIES:
            arrays = [array for array, _ in rows.arrays()] + (over.arrays() if over else [])
            stored = sum(collapse(array).nbytes for array in arrays)
        return Workload(entries, rows.p, rows.count, self.effort, stored)

    @plannable
    def run(
        self,
        rows: Rows,
        prepare: Callable[[Backend, Rows], FitRun],
        chunk_size: Callable[[Backend, Rows], ChunkSize] | None = None,
        **facts: Any,
    ) -> Any:
        """Fit `rows` with the function that `prepare` returns. `facts` go to the fit's constructor.

        `chunk_size` is for fits that use memory otherwise than a regression.
        """
        over = self.over
        home = home_of([*(array for array, _ in rows.arrays()), *(over.arrays() if over else ())])
        if over is not None:
            over.check(rows)
        backend = choose(self.device, home, self.workload(rows))
        estimability = None
        if Estimability.is_needed(rows, over) and issubclass(self.kind, Fit):
            estimability = Estimability(rows, over, home, self.rank_tol)
            rows = estimability.rows

        def prepare_run(backend: Backend, rows: Rows) -> FitRun:
            fit_rows = prepare(backend, rows)
            if estimability is None:
                return lambda part: self._finish_run(backend, part, fit_rows(part), **facts)
            return lambda part: estimability.mask(backend, part, fit_rows(part), partial(self._finish_run, **facts))

        progress = self.progress if not is_inside_worker() else False
        job = Job(rows, over, self.min_rows, backend, home, prepare_run, chunk_size or self._chunk_size, progress)
        try:
            outcome, (rows, matching, quiet) = run_on_cores(job) if backend.on_host else run_on_gpu(job)
        except KeyboardInterrupt as interrupt:
            # A notebook keeps the last traceback, whose frames would keep every buffer.
            raise interrupt.with_traceback(None) from None
        if estimability is not None:
            facts = facts | estimability.conclude(outcome)
        fit = self.kind.assemble(outcome, rows.batch, rows.p, backend.name, self.keep, _matching=matching, **facts)
        if outcome.flagged and self.on_status != "ignore":
            with home.activate():
                status = outcome.own["status"]
                if quiet is not None:
                    status = (status.reshape(rows.batch) * ~home.put(quiet)).ravel()
                self._report(home, status, rows.batch)
        return fit

    def _finish_run(self, backend: Backend, rows: Rows, outcome: Outcome, **facts: Any) -> Outcome:
        if self.nan_policy == "raise" and outcome.flagged:
            _refuse_missing(backend, rows, outcome)
        if self.keep is None:
            return outcome
        fit = self.kind.assemble(outcome, (rows.count,), rows.p, backend.name, None, **facts)
        return Outcome(fit._kept_arrays(self.keep), {}, outcome.flagged)

    def _chunk_size(self, backend: Backend, rows: Rows) -> ChunkSize:
        return of_regression(backend, rows, self.over, self.keep is None)

    def _report(self, home: Backend, status: Any, batch: tuple[int, ...]) -> None:
        counts = {code: int(home.xp.count_nonzero(status == code.value)) for code in _ADVICE}
        if not any(counts.values()):
            return
        first = int((status != Status.OK.value).argmax())
        place = ", ".join(map(str, np.unravel_index(first, batch)))
        advice = _ADVICE | (self.over.advice(self.min_rows) if self.over else {})
        found = "; ".join(f"{count:,} {code.name} ({advice[code]})" for code, count in counts.items() if count)
        message = f"{sum(counts.values()):,} of {len(status):,} models are not OK: {found}. "
        if batch:
            message += f"The first is fit[{place}], which is {Status(int(status[first])).name}. "
        message += 'Read fit.status, and pass on_status="ignore" if this is expected.'
        if self.on_status == "raise":
            raise FitError(message)
        warnings.warn(message, FitWarning, stacklevel=callers_level())


def _refuse_missing(backend: Backend, rows: Rows, outcome: Outcome) -> None:
    """Raise if any model's data are invalid because a row that counts has a NaN."""
    invalid = backend.xp.flatnonzero(outcome.own["status"] == Status.INVALID_DATA.value)
    schema, done = schemas(rows.p).triangle, 0
    while done < len(invalid):  # in growing runs, as the first model usually tells
        part = rows.only(invalid[done : 8 * done + 8])
        every, complete = (collect(backend, replace(part, omit=omit), schema.size, tsqr) for omit in (False, True))
        if (complete[:, schema.nobs] < every[:, schema.nobs]).any():
            raise ValueError('the data contain NaN, and nan_policy is "raise"; "omit" would drop those rows')
        done += part.count
