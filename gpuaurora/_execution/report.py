"""Tells the caller about models that are not OK, as `on_status` and ``nan_policy="raise"`` ask."""

import warnings
from dataclasses import replace

import numpy as np

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._execution.plan import Plan
from gpuaurora._least_squares.passes import tsqr
from gpuaurora._least_squares.records import schemas
from gpuaurora._least_squares.size_classes import collect
from gpuaurora._status import FitError, FitWarning, Status, callers_level
from gpuaurora._types import Array, Shape

_ADVICE = {
    Status.RANK_DEFICIENT: "fit.aliased marks the columns that the others explain",
    Status.TOO_FEW_ROWS: "fit.nobs has the usable rows",
    Status.INVALID_DATA: 'look for NaN (nan_policy="omit" drops those rows), infinity, negative weights, or y outside '
    "the family's range",
    Status.NOT_CONVERGED: "no estimates: the iteration stopped short, or smooth needs knots where x is crowded",
    Status.SEPARATED: "no finite estimate exists; ga.lr_test still compares such models",
}


def report_statuses(plan: Plan, backend: Backend, status: Array, batch: Shape, quiet: Array | None = None) -> None:
    """Warn once, or raise, if any `status` is not OK.

    `quiet` flags the models along the last batch axis that are expected to fail, such as windows that are not yet full.
    """
    with backend.activate():
        status = (status if quiet is None else status.reshape(batch) * ~backend.put(quiet)).ravel()
        counts = {code: int(backend.xp.count_nonzero(status == code.value)) for code in _ADVICE}
        if not any(counts.values()):
            return
        first = int((status != Status.OK.value).argmax())
        first_status = Status(int(status[first]))
    place = ", ".join(map(str, np.unravel_index(first, batch)))
    advice = _ADVICE | (plan.advice or {}) | (plan.over.advice(plan.min_rows) if plan.over else {})
    found = "; ".join(f"{count:,} {code.name} ({advice[code]})" for code, count in counts.items() if count)
    message = f"{sum(counts.values()):,} of {len(status):,} models are not OK: {found}. "
    if batch:
        message += f"The first is fit[{place}], which is {first_status.name}. "
    message += 'Read fit.status, and pass on_status="ignore" if this is expected.'
    if plan.options.on_status == "raise":
        raise FitError(message)
    warnings.warn(message, FitWarning, stacklevel=callers_level())


def raise_on_nan(backend: Backend, rows: Rows, outcome: Outcome) -> None:
    """Raise if any model's data are invalid because of a NaN: that is, if omitting NaN leaves it fewer rows."""
    invalid = backend.xp.flatnonzero(outcome.own["status"] == Status.INVALID_DATA.value)
    schema, done = schemas(rows.p).triangle, 0
    while done < len(invalid):  # in growing chunks, since the first invalid model usually has one
        part = rows.only(invalid[done : 8 * done + 8])
        every, complete = (collect(backend, replace(part, omit=omit), schema.size, tsqr) for omit in (False, True))
        if (complete[:, schema.nobs] < every[:, schema.nobs]).any():
            raise ValueError('the data contain NaN, and nan_policy is "raise"; "omit" would drop those rows')
        done += part.count
