"""Sandwich covariances: HC0 to HC3, clustered, and Newey and West's.

With ``B B' = (X'WX)^-1``, the covariance is ``B M B'``. The meat M is the sum over rows of ``score^2 z z'``, where
``z = B'x``. In that basis M is near a multiple of the identity, however ill-conditioned X is, unless the rows'
variances differ greatly. So M is summed in one pass and factored by Cholesky. A model whose M is ill-conditioned, or
that has a row of leverage 1, is done again by Householder QR of its score vectors.

For dependent errors, M sums the outer products of totals of ``score z`` (see totals.py). It is often singular, as with
few clusters, and is always factored by Cholesky.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuaurora._batch.row_chunks import map_row_chunks, transform_rows
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.kernels import finish_sandwich, meat_parts, row_scores, sandwich_at_once
from gpuaurora._covariance.scores import Covariance, Estimator, Fitted, least_squares_score, root_scale
from gpuaurora._covariance.totals import by_cluster, closed, joined
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares.records import Solution, schemas
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._least_squares.size_classes import by_size, in_copies
from gpuaurora._linalg.products import add_up, added
from gpuaurora._linalg.stacks import norm, transposed
from gpuaurora._types import Array

COV_TYPES = ("nonrobust", "HC0", "HC1", "HC2", "HC3", "cluster", "HAC")
# Cholesky leaves about sqrt(EPS) of the meat's typical size where a standard error is 0. This allows for clustered
# standard errors that are typically some hundreds of times the ordinary ones.
LEAST_CLUSTERED_RATIO = 1e-5

# Gives the factor of each row's z, from the array library and the rows' scores and working weights.
Multiplier = Callable[[Any, Array, Array], Array]


def _state(rows: Rows, fitted: Fitted) -> Fitted:
    """Rows that are at hand find their models by number. A row chunk has only the selected models, in order."""
    return fitted if rows.reader is None else fitted.of(rows.models)


def _meats(backend: Backend, rows: Rows, *state: Array, estimator: Estimator) -> Array:
    return meat_parts(backend, rows, Fitted(*state), estimator)


def sandwich_by_cholesky(
    backend: Backend, rows: Rows, fitted: Fitted, estimator: Estimator, result: Covariance
) -> None:
    """Fill in `result` for the selected models, in one pass over their rows. `redo_by_qr` must follow."""
    condense = partial(joined, p=rows.p, estimator=estimator) if estimator.reach else added
    for alike in by_cluster(backend, rows) if rows.count else ():
        for part in by_size(backend, alike, copies=estimator.reach > 0):
            if sandwich_at_once(backend, part, fitted, estimator, result):
                continue
            meats = map_row_chunks(backend, part, partial(_meats, estimator=estimator), condense, *_state(part, fitted))
            meats = closed(backend, meats, rows.p, estimator) if estimator.reach else add_up(backend, meats)
            finish_sandwich(backend, meats, part.models, fitted, estimator, result)


def _multiplied(backend: Backend, rows: Rows, *state: Array, estimator: Estimator, multiplier: Multiplier) -> Rows:
    xp = backend.xp
    z, score, weight = row_scores(backend, rows, Fitted(*state), estimator)
    return Rows(z * multiplier(xp, score, weight)[..., None], xp.broadcast_to(xp.zeros(1), rows.n), None, (rows.count,))


def rows_in_basis(backend: Backend, rows: Rows, fitted: Fitted, estimator: Estimator, multiplier: Multiplier) -> Rows:
    """Copies of the selected models, in which each row is ``z = B'x`` times its multiplier, with a response of 0."""
    return transform_rows(
        backend, rows, partial(_multiplied, estimator=estimator, multiplier=multiplier), *_state(rows, fitted)
    )


def _all_scores(xp: Any, score: Array, weight: Array) -> Array:
    return score


def _unless_leverage_one(xp: Any, score: Array, weight: Array) -> Array:
    return xp.where(score == np.inf, 0.0, score)


def _if_leverage_one(xp: Any, score: Array, weight: Array) -> Array:
    return xp.where(score == np.inf, xp.sqrt(weight), 0.0)


def redo_by_qr(backend: Backend, rows: Rows, fitted: Fitted, estimator: Estimator, result: Covariance) -> None:
    """Recompute the models that `needs_qr` flags, from the R factor of their score vectors.

    Under HC2 and HC3 a row of leverage 1 has no residual to show its variance. It is left out of the meat, and each
    coefficient that depends on its y gets NaN.
    """
    xp, p = backend.xp, rows.p

    def root_times_factor(part: Rows, root: Array, multiplier: Multiplier) -> Array:
        R = r_factors(backend, rows_in_basis(backend, part, fitted, estimator, multiplier), if_invalid=np.nan)
        return root @ transposed(R[:, :p, :p])

    models = xp.flatnonzero(result.needs_qr)
    for part in in_copies(backend, rows.only(models)) if len(models) else ():
        own = fitted.of(part.models)
        root = own.square_root(xp)
        scale = elementwise(
            backend, root_scale, own.unit, own.coef[:, 0], own.nobs, own.rank, own.nobs, estimator.adjusts_df, 0
        )
        cov_root = root_times_factor(part, root, _unless_leverage_one if estimator.power else _all_scores)
        if estimator.power:
            # The part of each unscaled standard error that those rows account for, against 4 times its rounding.
            share = norm(xp, root_times_factor(part, root, _if_leverage_one), axis=2)
            cov_root[share > 4 * own.root_error[:, None] * norm(xp, root, axis=2)] = np.nan
        result.store(xp, part.models, cov_root * scale[:, None, None], own.stderr)


def covariance_fields(xp: Any, fitted: Fitted, estimator: Estimator, result: Covariance) -> dict[str, Array]:
    """What a fit stores of `result`.

    A term whose scores sum to 0 in every cluster, as a cluster's own mean does, has a variance of 0 whatever the data
    are. That estimates nothing, so its standard error is NaN.
    """
    if not estimator.is_clustered:
        return {"cov_root": result.cov_root, "stderr": result.stderr}
    stderr = xp.where(result.stderr < LEAST_CLUSTERED_RATIO * fitted.stderr, xp.nan, result.stderr)
    return {"cov_root": result.cov_root, "stderr": stderr, "n_clusters": result.clusters.astype(np.int64)}


def least_squares_fitted(xp: Any, solution: Solution, root: Array | None) -> Fitted:
    """`root` is a square B, or None for the solution's own ``R^-1``."""
    factor, estimate, schema = solution.factor, solution.estimate, schemas(solution.coef.shape[1])
    F, E = schema.factor, schema.estimate
    return Fitted(
        root=factor[:, F.inverse] if root is None else xp.ascontiguousarray(root),
        root_error=factor[:, F.contraction],
        coef=xp.ascontiguousarray(solution.coef),
        low=estimate[:, E.low],
        unit=estimate[:, E.residual],
        parameter=xp.zeros(1),
        nobs=factor[:, F.nobs],
        rank=factor[:, F.rank],
        scale=factor[:, F.scale],
        stderr=xp.ascontiguousarray(solution.stderr),
    )


def linear_covariance(
    backend: Backend, rows: Rows, solution: Solution, root: Array | None, cov_type: str, lags: int
) -> dict[str, Array]:
    """The `covariance_fields` of least-squares fits."""
    xp = backend.xp
    fitted, estimator = least_squares_fitted(xp, solution, root), Estimator(least_squares_score, cov_type, lags)
    result = Covariance.allocate(xp, rows.count, rows.p)
    sandwich_by_cholesky(backend, rows, fitted, estimator, result)
    redo_by_qr(backend, rows, fitted, estimator, result)
    return covariance_fields(xp, fitted, estimator, result)
