"""Generalised least squares for errors whose correlation at a distance of d rows is ``rho^d``, with rho by REML.

It starts from the ordinary fit. Let v be a row's ``z = B'x`` and its residual, which are orthonormal over the rows
however ill-conditioned X is. The Gram matrix of the whitened v is then a sum of positive semidefinite terms::

    (v_first v_first' + v_last v_last') / 2 + sum over gaps d of (k D_d + S_d / k) / 4,   k = (1 + rho^d) / (1 - rho^d)

D_d and S_d sum the outer products of the differences, and of the sums, of the successive rows that are d apart. They
take one pass, after which each trial of rho costs a Cholesky factorisation, whatever the number of rows.
"""

from dataclasses import replace

from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.kernels import ar1_updates
from gpuaurora._covariance.sandwich import least_squares_fitted
from gpuaurora._covariance.scores import ar1_schema
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.records import Solution, schemas
from gpuaurora._least_squares.size_classes import collect
from gpuaurora._status import Status
from gpuaurora._types import Array


def with_ar1_errors(backend: Backend, rows: Rows, solution: Solution) -> dict[str, Array]:
    """Turn an ordinary `solution` into the generalised one. Returns the fields `rho` and `r2`.

    A model keeps its coefficients, and has NaN for rho, if it is exact, or has under two residual degrees of freedom.
    """
    xp, F, E, U = backend.xp, schemas(rows.p).factor, schemas(rows.p).estimate, ar1_schema(rows.p)
    fitted = least_squares_fitted(xp, solution, None)

    def updates_of(backend: Backend, part: Rows) -> Array:
        whole = replace(part, reader=None).apply(lambda array, _: backend.put(array), part.batch)
        return ar1_updates(backend, whole.only(part.models), fitted)

    update = collect(backend, rows, U.size, updates_of)
    solution.unshare(xp)
    factor, estimate = solution.factor, solution.estimate
    unit, total, df = estimate[:, E.residual], estimate[:, E.total], factor[:, F.nobs] - factor[:, F.rank]
    is_solved = solution.status <= Status.RANK_DEFICIENT.value
    if len(kept := xp.flatnonzero(~(is_solved & (df > 1) & (unit > 0)))):
        update[kept] = 0.0
        update[kept, U.inverse], update[kept, U.rho] = factor[kept, F.inverse], xp.nan
        update[kept, U.unscaled_stderr], update[kept, U.plain_squares] = factor[kept, F.unscaled_stderr], 1.0
        update[kept, U.squares] = xp.where(unit[kept] == 0, 1.0, xp.nan)
    r2 = xp.where(is_solved & (total > 0), 1 - (unit / total) ** 2 * update[:, U.plain_squares], xp.nan)
    solution.coef += unit[:, None] * update[:, U.change] + estimate[:, E.low]
    factor[:, F.inverse], factor[:, F.unscaled_stderr] = update[:, U.inverse], update[:, U.unscaled_stderr]
    factor[:, F.log_weights] -= update[:, U.log_determinant]
    unit *= xp.sqrt(update[:, U.squares])
    estimate[:, E.rss], estimate[:, E.low] = unit * unit, 0.0
    stderr = update[:, U.unscaled_stderr] * (unit / xp.sqrt(df))[:, None]
    solution.stderr = xp.where(xp.isnan(solution.stderr), xp.nan, stderr)
    return {"rho": update[:, U.rho].copy(), "r2": r2}
