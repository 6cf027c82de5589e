"""Sandwich and discounted covariances of generalised linear models, with the expected information as the bread."""

from dataclasses import dataclass, replace
from typing import Any

from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import covariance_fields, redo_by_qr, rows_in_basis, sandwich_by_cholesky
from gpuaurora._covariance.scores import Covariance, Estimator, Fitted, FittedRow, RowScore
from gpuaurora._device.backend import Backend
from gpuaurora._glm.distributions import Distribution
from gpuaurora._glm.means import Mean
from gpuaurora._glm.state import Dispersion, Scheme, irls_schemas
from gpuaurora._least_squares.discounts import store_spread, unit_spread
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.records import EFFECTIVE_DF, Settings, Solution, Spread, schemas, upper_places
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._least_squares.size_classes import in_copies
from gpuaurora._least_squares.twins.tiles import load
from gpuaurora._least_squares.window_trees import squared_discounts
from gpuaurora._linalg.products import dot
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

# The relative error allowed for in the Cholesky factor of X'WX. IRLS keeps the normal equations only while they leave
# about 9 digits.
_CHOLESKY_ERROR = 1e-7


@dataclass(frozen=True)
class _GlmScore:
    """A row's derivative of the log-likelihood in eta, and its expected information. Equal ones share a kernel."""

    distribution: Distribution
    link: type[Mean]

    def __call__(self, row: FittedRow, unit: Value, alpha: Value) -> RowScore:
        slopes = self.distribution.slopes(row.y, self.link(row.linear + row.offset), alpha)
        return RowScore(row.prior * slopes.score / unit, row.prior * slopes.expected)


def _root_of_weight(xp: Any, score: Array, weight: Array) -> Array:
    return xp.sqrt(weight)


def _in_own_basis(xp: Any, fitted: Fitted) -> Fitted:
    p = fitted.coef.shape[1]
    return fitted._replace(root=xp.eye(p).ravel()[xp.asarray(upper_places(p))][None])


def _with_qr_roots(backend: Backend, rows: Rows, fitted: Fitted, estimator: Estimator, aliased: Array) -> Fitted:
    """`fitted`, in which the selected models have ``R^-1`` from Householder QR of ``W^1/2 X``, and its error bound."""
    xp, F = backend.xp, schemas(rows.p).factor
    root, error = fitted.root.copy(), xp.full(len(fitted.root), _CHOLESKY_ERROR)
    unchanged_basis = _in_own_basis(xp, fitted)
    for part in in_copies(backend, rows):
        models, weighted = part.numbers(xp), rows_in_basis(backend, part, unchanged_basis, estimator, _root_of_weight)
        factor = solve_exactly(backend, weighted, Settings(0.0, refine=False, dropped=aliased[models]))[0].factor
        # Near separation the weights can leave QR no digits. Such a model keeps the factor of IRLS.
        # The limit is a choice: at a contraction of 1 the factor has no correct digit.
        usable = (factor[:, F.status] <= Status.RANK_DEFICIENT.value) & (factor[:, F.contraction] < 0.25)
        models, factor = models[usable], factor[usable]
        root[models], error[models] = factor[:, F.inverse], factor[:, F.contraction]
    return fitted._replace(root=root, root_error=error)


def _fitted(xp: Any, solution: Solution) -> Fitted:
    factor, iterate, p = solution.factor, solution.estimate, solution.coef.shape[1]
    F, V = schemas(p).factor, irls_schemas(p).iterate
    return Fitted(
        root=factor[:, F.inverse],
        root_error=xp.full(1, _CHOLESKY_ERROR),
        coef=solution.coef,
        low=iterate[:, V.point_low],
        unit=xp.where(iterate[:, V.dispersion] == 0, 0.0, iterate[:, V.unit]),
        parameter=iterate[:, V.alpha],
        nobs=factor[:, F.nobs],
        rank=factor[:, F.rank],
        scale=factor[:, F.scale],
        stderr=solution.stderr,
    )


def discounted_covariance(backend: Backend, windows: Rows, solution: Solution, scheme: Scheme) -> dict[str, Array]:
    """The covariance and the dispersion of windows with a half-life: see _least_squares/discounts.py."""
    xp, p, V = backend.xp, windows.p, irls_schemas(windows.p).iterate
    fitted, spread = _fitted(xp, solution), Spread.allocate(xp, windows.count, p)
    unchanged_basis, estimator = (
        _in_own_basis(xp, fitted),
        Estimator(_GlmScore(scheme.distribution, scheme.link), "HC0"),
    )
    for part in in_copies(backend, windows) if windows.count else ():
        models, places = part.numbers(xp), part.per_model(xp, part.begin) + xp.arange(part.n)
        is_used = load(replace(part, halflife=xp.inf), xp).weights != 0
        discounts = xp.where(is_used, part.discount(xp, xp.where(is_used, places, 0)), 0.0)
        totals = [dot(backend, discounts, each) for each in (xp.ones(part.n), discounts)]
        weighted = rows_in_basis(backend, squared_discounts(part), unchanged_basis, estimator, _root_of_weight)
        own, middle = fitted.of(models), r_factors(backend, weighted, if_invalid=xp.nan)[:, :p, :p]
        unit = unit_spread(backend, solution.factor[models], own.square_root(xp), middle, totals)
        dispersion = solution.estimate[models, V.dispersion]
        if not scheme.knows_dispersion:
            dispersion *= (own.nobs - own.rank) / unit.divisor
            dispersion = dispersion if scheme.dispersion == Dispersion.PEARSON else xp.maximum(dispersion, 1.0)
            solution.estimate[models, V.dispersion] = dispersion
        store_spread(xp, spread, models, unit, xp.sqrt(dispersion), solution.stderr)
    return {"cov_root": spread.cov_root, EFFECTIVE_DF: spread.df}


def glm_covariance(
    backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, cov_type: str, lags: int
) -> dict[str, Array]:
    """The `covariance_fields` at the coefficients that IRLS has left in `solution`."""
    xp, factor, iterate = backend.xp, solution.factor, solution.estimate
    F, V, fitted = schemas(rows.p).factor, irls_schemas(rows.p).iterate, _fitted(xp, solution)
    estimator = Estimator(_GlmScore(scheme.distribution, scheme.link), cov_type, lags)
    result = Covariance.allocate(xp, rows.count, rows.p)
    sandwich_by_cholesky(backend, rows, fitted, estimator, result)
    if estimator.power:
        # To tell a leverage of 1 from one near it takes a factor whose error is known. In an ill-conditioned model,
        # which IRLS has preconditioned, rounding may have hidden such a row altogether.
        has_residuals = (fitted.unit > 0) & (fitted.nobs > fitted.rank) & ~xp.isnan(fitted.coef[:, 0])
        if len(models := xp.flatnonzero(result.needs_qr | ((iterate[:, V.preconditioned] > 0) & has_residuals))):
            fitted = _with_qr_roots(backend, rows.only(models), fitted, estimator, factor[:, F.scale] == 0)
            sandwich_by_cholesky(backend, rows.only(models), fitted, estimator, result)
    redo_by_qr(backend, rows, fitted, estimator, result)
    return covariance_fields(xp, fitted, estimator, result)
