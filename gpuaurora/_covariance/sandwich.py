"""Heteroskedasticity-consistent covariances."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gpuaurora._batch.row_chunks import State, derive, share_of
from gpuaurora._batch.rows import Rows, batch_chunks
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares.records import Solution, schemas
from gpuaurora._least_squares.rescale import square_triangles
from gpuaurora._least_squares.rules import discount, forced_margin
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._linalg.products import dot, leverage
from gpuaurora._linalg.stacks import norm, transposed
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

COV_TYPES = ("nonrobust", "HC0", "HC1", "HC2", "HC3")
LEVERAGE_POWERS = {"HC2": 1.0, "HC3": 2.0}

# Gives each row's residual and weight, from plain rows and the state of their models.
Working = Callable[..., tuple[Array, Array | None]]


def meat_weight(residual: Value, weight: Value, leverage: Value, unit: Value, power: Value, margin: Value) -> Value:
    """``(w r / unit)^2 / (1 - h)^power``: 0 for a row that counts nowhere, infinite for one that is fitted by force."""
    scaled = np.sqrt(weight) * residual / unit
    factor = discount(leverage, power, margin)
    counts = (weight > 0) & (unit > 0) & ~np.isnan(residual)
    return np.where(counts, np.where(factor < np.inf, weight * scaled * scaled * factor, np.inf), 0)


def robust_fields(backend: Backend, cov_root: Array, stderr: Array) -> dict[str, Array]:
    """What a fit stores of a robust covariance. A coefficient with no ordinary `stderr` has no robust one."""
    xp = backend.xp
    return {"cov_root": cov_root, "stderr": xp.where(xp.isnan(stderr), xp.nan, norm(xp, cov_root, axis=2))}


def sandwich_root(backend: Backend, root: Array, meat: Array, nobs: Array, rank: Array, cov_type: str) -> Array:
    """S with ``S S'`` the sandwich, from the bread ``root root'`` and the meat's triangle in the basis of `root`."""
    xp = backend.xp
    inflation = xp.where(nobs > rank, xp.sqrt(nobs / (nobs - rank)) if cov_type == "HC1" else 1.0, np.nan)
    return root @ transposed(meat) * inflation[:, None, None]


def _runs(backend: Backend, rows: Rows) -> Iterator[tuple[Array, Rows]]:
    """A few models at a time, with their flat numbers."""
    if rows.plain and rows.reader is None and rows.models is None:
        for flat, chunk in batch_chunks(rows.batch, backend.scratch_size // (8 * max(rows.n, 1))):
            yield flat, rows.within(chunk)
    else:
        for part in in_copies(backend, rows):
            yield part.models, part


def _linear_rows(backend: Backend, rows: Rows, coef: Array, low: Array) -> tuple[Array, Array | None]:
    coef, low = (values.reshape(*rows.batch, 1, rows.p) for values in (coef, low))
    return dot(backend, rows.X, coef, b_low=low, minus_from=rows.y), rows.weights


def _meat_rows(
    backend: Backend,
    rows: Rows,
    root: Array,
    unit: Array,
    margin: Array,
    *state: Array,
    working: Working,
    power: float,
    forced: bool | None = None,
) -> Rows:
    """The same rows, weighted so that their cross products are the meat.

    If `forced` is false, those that are fitted by force are left out. If it is true, only they count, as in the fit.
    """
    xp, p = backend.xp, rows.p
    rows = rows if rows.plain and rows.models is None else rows.flat(xp)
    residual, weights = working(backend, rows, *state)
    root, margin = (
        (root[0], margin) if len(root) == 1 else (root.reshape(*rows.batch, p, p), margin.reshape(*rows.batch, 1))
    )
    hat = leverage(backend, rows.X, weights, root) if power else 0.0
    prior = 1.0 if weights is None else weights
    weights = elementwise(backend, meat_weight, residual, prior, hat, unit.reshape(*rows.batch, 1), power, margin)
    if forced is not None:
        weights = xp.where(weights == np.inf, prior if forced else 0.0, 0.0 if forced else weights)
    return replace(rows, weights=weights, omit=False)


def _meat(backend: Backend, rows: Rows, change: Callable[..., Rows], state: State) -> Array:
    """Its triangle, in the basis of the root that `state` starts with. A fold keeps small variances' digits."""
    weighed = derive(backend, rows, change, *state)
    return square_triangles(backend, weighed, if_invalid=np.nan)[:, : rows.p, : rows.p] @ state[0]


def without_forced(
    backend: Backend, rows: Rows, working: Working, cov_type: str, factor: Array, root: Array, unit: Array, *own: Array
) -> tuple[Array, Array]:
    """The covariances' roots, without the rows of leverage 1; and flags for the models that have such rows.

    Those rows have no residual to show their variance, so each coefficient that they move is NaN.
    """
    xp, F = backend.xp, schemas(rows.p).factor
    state = root, unit, forced_margin(factor[:, F.contraction]), *own
    change = partial(_meat_rows, working=working, power=LEVERAGE_POWERS[cov_type])
    forced, meat = (_meat(backend, rows, partial(change, forced=only), state) for only in (True, False))
    moved = norm(xp, root @ transposed(forced), axis=2) > 4 * factor[:, F.contraction, None] * norm(xp, root, axis=2)
    cov_root = sandwich_root(backend, root, meat, factor[:, F.nobs], factor[:, F.rank], cov_type) * unit[:, None, None]
    return xp.where(moved[:, :, None], np.nan, cov_root), moved.any(axis=1)


def have_residuals(solution: Solution) -> Array:
    F = schemas(solution.coef.shape[1]).factor
    status = solution.status
    failed = (status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value)
    return ~failed & (solution.factor[:, F.nobs] > solution.factor[:, F.rank])


def robust_root(backend: Backend, rows: Rows, solution: Solution, root: Array, cov_type: str) -> Array:
    """The root of each linear model's robust covariance."""
    xp, p, factor = backend.xp, rows.p, solution.factor
    F, E = schemas(p).factor, schemas(p).estimate
    power, unit = LEVERAGE_POWERS.get(cov_type, 0.0), solution.estimate[:, E.residual]
    state = solution.coef, solution.estimate[:, E.low]
    margin, meat = forced_margin(factor[:, F.contraction]), xp.empty((rows.count, p, p))
    change = partial(_meat_rows, working=_linear_rows, power=power)
    for flat, part in _runs(backend, rows):
        meat[flat] = _meat(backend, part, change, share_of((root, unit, margin, *state), flat))
    cov_root = sandwich_root(backend, root, meat, factor[:, F.nobs], factor[:, F.rank], cov_type) * unit[:, None, None]
    if power and len(models := xp.flatnonzero(xp.isnan(meat[:, 0, 0]) & have_residuals(solution))):
        for part in in_copies(backend, rows.only(models)):
            cov_root[part.models] = without_forced(
                backend, part, _linear_rows, cov_type, *share_of((factor, root, unit, *state), part.models)
            )[0]
    return cov_root


def linear_covariance(backend: Backend, rows: Rows, solution: Solution, root: Array, cov_type: str) -> dict[str, Array]:
    return robust_fields(backend, robust_root(backend, rows, solution, root, cov_type), solution.stderr)
