"""Robust covariances of generalised linear models."""

from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial

import numpy as np

from gpuaurora._batch.row_chunks import derive
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import LEVERAGE_POWERS, have_residuals, sandwich_root, without_forced
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.iteration import sweep
from gpuaurora._glm.kernels import cholesky_factors
from gpuaurora._glm.state import Limits, Phase, Scheme, irls_schemas
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.records import Settings, Solution, inverse_factor, schemas
from gpuaurora._least_squares.size_classes import collect, in_copies
from gpuaurora._linalg.products import dot
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array


@cache
def _working_row(scheme: Scheme) -> Callable[..., tuple[Value, Value]]:
    def of_row(eta: Value, y: Value, prior: Value, alpha: Value) -> tuple[Value, Value]:
        slopes = scheme.distribution.slopes(y, scheme.link(eta), alpha)
        counts = (prior > 0) & ~np.isnan(eta + y)
        return slopes.score / slopes.expected, np.where(counts, prior * slopes.expected, 0.0)

    return of_row


def _generalised_rows(backend: Backend, rows: Rows, coef: Array, alpha: Array, scheme: Scheme) -> tuple[Array, Array]:
    eta = dot(backend, rows.X, coef.reshape(*rows.batch, 1, rows.p))
    eta, prior = eta if rows.offset is None else eta + rows.offset, 1.0 if rows.weights is None else rows.weights
    return elementwise(backend, _working_row(scheme), eta, rows.y, prior, alpha.reshape(*rows.batch, 1))


def allow_for_forced(
    backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, cov_root: Array, cov_type: str
) -> Array:
    """Mends the `cov_root` of the generalised models that have rows of leverage 1.

    A sweep gives NaN for all of such a model. If it is ill-conditioned, rounding may hide the rows from the sweep.
    """
    if cov_type not in LEVERAGE_POWERS:
        return cov_root
    xp, p, state = backend.xp, rows.p, irls_schemas(rows.p).iterate
    spoilt, working = ~xp.isfinite(cov_root).all(axis=(1, 2)), partial(_generalised_rows, scheme=scheme)
    models = xp.flatnonzero((spoilt | (solution.estimate[:, state.preconditioned] > 0)) & have_residuals(solution))

    def weighed(backend: Backend, rows: Rows, *own: Array) -> Rows:
        rows = rows.flat(backend.xp)
        return replace(rows, weights=working(backend, rows, *own)[1], omit=False)

    for part in in_copies(backend, rows.only(models)) if len(models) else ():
        at = part.models
        own, unit = (solution.coef[at], solution.estimate[at, state.alpha]), solution.estimate[at, state.unit]
        # QR tells how far the leverages can be trusted, which the factor of a sweep does not.
        settings = Settings(0.0, refine=False, dropped=solution.factor[at, schemas(p).factor.scale] == 0)
        factor = solve_exactly(backend, derive(backend, part, weighed, *own), settings)[0].factor
        root = inverse_factor(xp, factor, p)
        mended, has_forced = without_forced(backend, part, working, cov_type, factor, root, unit, *own)
        cov_root[at] = xp.where((has_forced | spoilt[at])[:, None, None], mended, cov_root[at])
    return cov_root


def sandwich_of(
    backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, cov_type: str
) -> Array:
    F = schemas(rows.p).factor
    limits = limits._replace(leverage_power=LEVERAGE_POWERS.get(cov_type, 0.0))
    preconditioned, size = replace(scheme, preconditioned=True), irls_schemas(rows.p).sweep.size
    sweeps = collect(
        backend,
        rows,
        size,
        lambda backend, part: sweep(backend, part, solution, preconditioned, limits, Phase.SANDWICH),
    )
    root, factor = inverse_factor(backend.xp, solution.factor, rows.p), solution.factor
    meat = (
        cholesky_factors(backend, sweeps, rows.p) * solution.estimate[:, irls_schemas(rows.p).iterate.unit, None, None]
    )
    cov_root = sandwich_root(backend, root, meat, factor[:, F.nobs], factor[:, F.rank], cov_type)
    return allow_for_forced(backend, rows, solution, scheme, cov_root, cov_type)
