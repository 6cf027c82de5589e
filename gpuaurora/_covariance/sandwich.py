"""Heteroskedasticity-consistent covariances."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.rescale import square_triangles
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._linalg.stacks import inverse_factor
from gpuaurora._linalg.stacks import norm
from gpuaurora._linalg.stacks import transposed
from gpuaurora._glm.state import Scheme
from gpuaurora._glm.state import records
from gpuaurora._batch.row_chunks import State
from gpuaurora._batch.row_chunks import derive
from gpuaurora._batch.row_chunks import share_of
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._batch.rows import Rows
from gpuaurora._batch.rows import windows
from gpuaurora._least_squares.rules import discount
from gpuaurora._least_squares.rules import forced_margin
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
    if rows.plain and rows.pieces is None and rows.models is None:
        for flat, window in windows(rows.batch, backend.scratch_size // (8 * max(rows.n, 1))):
            yield flat, rows.within(window)
    else:
        for part in in_copies(backend, rows):
            yield part.models, part


def _linear_rows(backend: Backend, rows: Rows, coef: Array, low: Array) -> tuple[Array, Array | None]:
    coef, low = (values.reshape(*rows.batch, 1, rows.p) for values in (coef, low))
    return backend.dot(rows.X, coef, b_low=low, minus_from=rows.y), rows.weights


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
    leverage = backend.leverage(rows.X, weights, root) if power else 0.0
    prior = 1.0 if weights is None else weights
    weights = backend.map(meat_weight, residual, prior, leverage, unit.reshape(*rows.batch, 1), power, margin)
    if forced is not None:
        weights = xp.where(weights == np.inf, prior if forced else 0.0, 0.0 if forced else weights)
    return replace(rows, weights=weights, omit=False)


def _meat(backend: Backend, rows: Rows, change: Callable[..., Rows], state: State) -> Array:
    """Its triangle, in the basis of the root that `state` starts with. A fold keeps small variances' digits."""
    weighed = derive(backend, rows, change, *state)
    return square_triangles(backend, weighed, if_invalid=np.nan)[:, : rows.p, : rows.p] @ state[0]


def _without_forced(
    backend: Backend, rows: Rows, working: Working, cov_type: str, factor: Array, root: Array, unit: Array, *own: Array
) -> tuple[Array, Array]:
    """The covariances' roots, without the rows of leverage 1; and flags for the models that have such rows.

    Those rows have no residual to show their variance, so each coefficient that they move is NaN.
    """
    xp, F = backend.xp, layouts(rows.p).factor
    state = root, unit, forced_margin(factor[:, F.contraction]), *own
    change = partial(_meat_rows, working=working, power=LEVERAGE_POWERS[cov_type])
    forced, meat = (_meat(backend, rows, partial(change, forced=only), state) for only in (True, False))
    moved = norm(xp, root @ transposed(forced), axis=2) > 4 * factor[:, F.contraction, None] * norm(xp, root, axis=2)
    cov_root = sandwich_root(backend, root, meat, factor[:, F.nobs], factor[:, F.rank], cov_type) * unit[:, None, None]
    return xp.where(moved[:, :, None], np.nan, cov_root), moved.any(axis=1)


def _have_residuals(solution: Solution) -> Array:
    F = layouts(solution.coef.shape[1]).factor
    status = solution.status
    failed = (status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value)
    return ~failed & (solution.factor[:, F.nobs] > solution.factor[:, F.rank])


def robust_root(backend: Backend, rows: Rows, solution: Solution, root: Array, cov_type: str) -> Array:
    """The root of each linear model's robust covariance."""
    xp, p, factor = backend.xp, rows.p, solution.factor
    F, E = layouts(p).factor, layouts(p).estimate
    power, unit = LEVERAGE_POWERS.get(cov_type, 0.0), solution.estimate[:, E.residual]
    state = solution.coef, solution.estimate[:, E.low]
    margin, meat = forced_margin(factor[:, F.contraction]), xp.empty((rows.count, p, p))
    change = partial(_meat_rows, working=_linear_rows, power=power)
    for flat, part in _runs(backend, rows):
        meat[flat] = _meat(backend, part, change, share_of((root, unit, margin, *state), flat))
    cov_root = sandwich_root(backend, root, meat, factor[:, F.nobs], factor[:, F.rank], cov_type) * unit[:, None, None]
    if power and len(models := xp.flatnonzero(xp.isnan(meat[:, 0, 0]) & _have_residuals(solution))):
        for part in in_copies(backend, rows.only(models)):
            cov_root[part.models] = _without_forced(
                backend, part, _linear_rows, cov_type, *share_of((factor, root, unit, *state), part.models)
            )[0]
    return cov_root


@cache
def _working_row(scheme: Scheme) -> Callable[..., tuple[Value, Value]]:
    def of_row(eta: Value, y: Value, prior: Value, alpha: Value) -> tuple[Value, Value]:
        slopes = scheme.distribution.slopes(y, scheme.link(eta), alpha)
        counts = (prior > 0) & ~np.isnan(eta + y)
        return slopes.score / slopes.expected, np.where(counts, prior * slopes.expected, 0.0)

    return of_row


def _generalised_rows(backend: Backend, rows: Rows, coef: Array, alpha: Array, scheme: Scheme) -> tuple[Array, Array]:
    eta = backend.dot(rows.X, coef.reshape(*rows.batch, 1, rows.p))
    eta, prior = eta if rows.offset is None else eta + rows.offset, 1.0 if rows.weights is None else rows.weights
    return backend.map(_working_row(scheme), eta, rows.y, prior, alpha.reshape(*rows.batch, 1))


def allow_for_forced(
    backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, cov_root: Array, cov_type: str
) -> Array:
    """Mends the `cov_root` of the generalised models that have rows of leverage 1.

    A sweep gives NaN for all of such a model. If it is ill-conditioned, rounding may hide the rows from the sweep.
    """
    if cov_type not in LEVERAGE_POWERS:
        return cov_root
    xp, p, state = backend.xp, rows.p, records(rows.p).iterate
    spoilt, working = ~xp.isfinite(cov_root).all(axis=(1, 2)), partial(_generalised_rows, scheme=scheme)
    models = xp.flatnonzero((spoilt | (solution.estimate[:, state.careful] > 0)) & _have_residuals(solution))

    def weighed(backend: Backend, rows: Rows, *own: Array) -> Rows:
        rows = rows.flat(backend.xp)
        return replace(rows, weights=working(backend, rows, *own)[1], omit=False)

    for part in in_copies(backend, rows.only(models)) if len(models) else ():
        at = part.models
        own, unit = (solution.coef[at], solution.estimate[at, state.alpha]), solution.estimate[at, state.unit]
        # QR tells how far the leverages can be trusted, which the factor of a sweep does not.
        settings = Settings(0.0, refine=False, dropped=solution.factor[at, layouts(p).factor.scale] == 0)
        factor = solve_exactly(backend, derive(backend, part, weighed, *own), settings)[0].factor
        root = inverse_factor(xp, factor, p)
        mended, has_forced = _without_forced(backend, part, working, cov_type, factor, root, unit, *own)
        cov_root[at] = xp.where((has_forced | spoilt[at])[:, None, None], mended, cov_root[at])
    return cov_root
