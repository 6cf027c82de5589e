"""What every fitting call does: checks the common options, picks the device, runs, and reports the statuses."""

import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from gpuaurora._arrays import one_of, whole_number
from gpuaurora._backend.numpy import CPU
from gpuaurora._backend.protocol import Backend
from gpuaurora._core.linear import Outcome
from gpuaurora._core.sizes import collect
from gpuaurora._dispatch import choose, home_of
from gpuaurora._layouts.base import Arrangement, Layout
from gpuaurora._records import layouts
from gpuaurora._results.fields import Batch
from gpuaurora._rows import Rows, is_shared
from gpuaurora._run import chunks
from gpuaurora._run.plan import plannable
from gpuaurora._status import FitError, FitWarning, Status, callers_level

_ADVICE = {
    Status.RANK_DEFICIENT: "fit.aliased marks the columns that the others explain",
    Status.TOO_FEW_ROWS: "fit.nobs has the usable rows",
    Status.INVALID_DATA: 'look for NaN (nan_policy="omit" drops those rows), infinity, negative weights, or y outside '
    "the family's range",
    Status.NOT_CONVERGED: "these hold the last iterate, not an estimate; the manual lists the causes",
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
    over: Layout | None = None
    min_rows: int = 1

    def __post_init__(self) -> None:
        one_of("nan_policy", self.nan_policy, ("propagate", "omit", "raise"))
        one_of("on_status", self.on_status, ("warn", "ignore", "raise"))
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

    def _arrange(self, rows: Rows) -> tuple[Backend, Backend, Arrangement]:
        """The device that computes, the one that results go to, and the models' rows."""
        over = self.over
        home = home_of([*(array for array, _ in rows.arrays()), *(over.arrays() if over else ())])
        if over is None:
            return (
                choose(self.device, home, rows.count * rows.n * rows.p, rows.p),
                home,
                Arrangement(rows, Batch._pairing),
            )
        over.check(rows)
        backend = choose(self.device, home, over.work(rows), rows.p)
        with backend.activate():
            return backend, home, over.arrange(backend, home, rows, self.min_rows)

    @plannable
    def run(
        self,
        rows: Rows,
        prepare: Callable[[Backend, Rows], Callable[[Rows], Outcome]],
        run_length: Callable[[Backend], int] | None = None,
        **facts: Any,
    ) -> Any:
        """Fit `rows` with the function that `prepare` returns. `facts` go to the fit's constructor.

        `run_length` gives the most models to fit at a time, where that is not as for a regression.
        """
        backend, home, (rows, pairing, quiet) = self._arrange(rows)
        if not (resident := _is_resident(backend, rows)):
            rows = chunks.place_shared(backend, rows)
            resident = _is_resident(backend, rows)
        fit_rows = prepare(backend, rows)

        def fit_run(part: Rows) -> Outcome:
            outcome = fit_rows(part)
            if self.nan_policy == "raise" and outcome.flagged:
                _refuse_missing(backend, part, outcome)
            if self.keep is None:
                return outcome
            fit = self.kind.assemble(outcome, (part.count,), rows.p, backend.name, None, **facts)
            return Outcome({name: getattr(fit, name) for name in self.keep}, {}, outcome.flagged)

        limit = rows.count if resident and self.keep is None and not self.over else _run_length(backend, rows, resident)
        limit = run_length(backend) if run_length else limit if rows.pieces is None else rows.count
        if resident and backend is home and rows.count <= limit:
            with backend.activate():
                outcome = fit_run(rows)
        else:
            outcome = chunks.run(backend, home, rows, limit, fit_run)
        fit = self.kind.assemble(outcome, rows.batch, rows.p, backend.name, self.keep, _pairing=pairing, **facts)
        if outcome.flagged and self.on_status != "ignore":
            with home.activate():
                status = outcome.own["status"]
                if quiet is not None:
                    status = (status.reshape(rows.batch) * ~home.put(quiet)).ravel()
                self._report(home, status, rows.batch)
        return fit

    def _report(self, home: Backend, status: Any, batch: tuple[int, ...]) -> None:
        counts = {code: int(home.xp.count_nonzero(status == code.value)) for code in _ADVICE}
        if not any(counts.values()):
            return
        first = int((status != Status.OK.value).argmax())
        place = ", ".join(map(str, np.unravel_index(first, batch)))
        found = "; ".join(f"{count:,} {code.name} ({_ADVICE[code]})" for code, count in counts.items() if count)
        message = f"{sum(counts.values()):,} of {len(status):,} models are not OK: {found}. "
        if batch:
            message += f"The first is fit[{place}], which is {Status(int(status[first])).name}. "
        message += 'Read fit.status, and pass on_status="ignore" if this is expected.'
        if self.on_status == "raise":
            raise FitError(message)
        warnings.warn(message, FitWarning, stacklevel=callers_level())


def _is_resident(backend: Backend, rows: Rows) -> bool:
    return backend is not CPU and all(backend.holds(array) for array, _ in rows.arrays())


def _run_length(backend: Backend, rows: Rows, resident: bool) -> int:
    """The models whose scratch and uploaded rows fill the backend's share of memory."""
    width = rows.p + 2
    if resident:
        return 4 * backend.scratch_size // (2 * width * width)
    if rows.height is not None:  # primitives take ragged rows in bounded pieces of their own
        return backend.scratch_size // (2 * width * width)
    read = (
        4
        if rows.column is not None or (rows.shares_design and not rows.omit)
        else width
        if backend is CPU or not is_shared(rows.X, 2)
        else 3
    )
    return backend.scratch_size // (rows.n * read + 2 * width * width)


def _refuse_missing(backend: Backend, rows: Rows, outcome: Outcome) -> None:
    """Raise if any model's data are invalid because a row that counts has a NaN."""
    invalid = backend.xp.flatnonzero(outcome.own["status"] == Status.INVALID_DATA.value)
    layout, done = layouts(rows.p).triangle, 0
    while done < len(invalid):  # in growing runs, as the first model usually tells
        part = rows.only(invalid[done : 8 * done + 8])
        every, complete = (
            collect(backend, replace(part, omit=omit), layout.size, backend.fold) for omit in (False, True)
        )
        if (complete[:, layout.nobs] < every[:, layout.nobs]).any():
            raise ValueError('the data contain NaN, and nan_policy is "raise"; "omit" would drop those rows')
        done += part.count
