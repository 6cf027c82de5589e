"""Fits a batch of curves whose rows are on the device."""

from typing import Any

import numpy as np

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._curves.rules import HELD, IDLE, RANK_TOL
from gpuaurora._curves.search import of_progress, search
from gpuaurora._curves.state import BOUNDED, FREE_COV_ROOT, FREE_INVERSE, Control, Curve, curve_schemas
from gpuaurora._curves.tangent import sandwich
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.kernels.qr import solve_from_r
from gpuaurora._least_squares.records import Settings, Solution, inverse_factor, schemas, unpack_triangle
from gpuaurora._linalg.stacks import transposed
from gpuaurora._status import Status
from gpuaurora._types import Array


def _undetermined(xp: Any, triangles: Array, factor: Array, is_aliased: Array) -> Array:
    """The aliased parameters, and those that can make up for a change in one of them."""
    p = is_aliased.shape[1]
    R = unpack_triangle(xp, triangles[:, schemas(p).triangle.entries], p + 2)[:, :p, :p]
    inverse, scale = inverse_factor(xp, factor, p), factor[:, schemas(p).factor.scale]
    shares = abs(inverse @ (transposed(R @ inverse) @ R)) * scale[..., None]  # of each column in each aliased one
    is_involved = shares > 1e-6 * shares.max(axis=1, keepdims=True)  # a margin for rounding
    return (is_involved & is_aliased[:, None]).any(axis=2)


def _factor(backend: Backend, triangles: Array, dropped: Array) -> Array:
    xp, (count, p) = backend.xp, dropped.shape
    estimate, factor = (xp.empty((count, each.size)) for each in (schemas(p).estimate, schemas(p).factor))
    solved = Solution.allocate(xp, count, p, estimate=estimate, factor=factor)
    solve_from_r(backend, triangles, solved, None, Settings(RANK_TOL, 0, False, True, dropped))
    return factor


def _results(backend: Backend, searches: Array, p: int, control: Control) -> dict[str, Array]:
    """The stored fields of searches that have ended, with the standard errors of the tangent plane."""
    xp, S, L, F = backend.xp, curve_schemas(p).search, curve_schemas(p).linear, schemas(p).factor
    status, linear = of_progress(searches, p, "status").astype(np.int8), searches[:, S.linear]
    coef, deviance = searches[:, S.base].copy(), linear[:, L.deviance].copy()
    failed = xp.flatnonzero((status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value))
    coef[failed] = deviance[failed] = np.nan
    at_bound = (coef == searches[:, S.lower]) | (coef == searches[:, S.upper])

    triangles, dropped = xp.ascontiguousarray(linear[:, L.triangle]), searches[:, S.dropped] > 0
    factor = _factor(backend, triangles, dropped)
    factor[:, F.status] = status
    is_unused = factor[:, F.scale] == 0
    aliased = is_unused & (searches[:, S.dropped] != HELD)
    aliased[failed] = False
    if len(at := xp.unique(xp.flatnonzero(aliased) // p)):
        # A parameter without effect has a column of rounding errors, which says nothing of the others.
        aliased[at] |= _undetermined(xp, triangles[at], factor[at], aliased[at] & ~dropped[at])
        status[at] = xp.maximum(status[at], Status.RANK_DEFICIENT.value)

    df = factor[:, F.nobs] - factor[:, F.rank]
    sigma = 1 + 0 * deviance if control.known_dispersion else xp.sqrt(deviance / xp.where(df > 0, df, np.nan))
    stderr = xp.where(is_unused | aliased, np.nan, factor[:, F.unscaled_stderr] * sigma[:, None])
    n_iter = of_progress(searches, p, "passes").astype(np.int64) - 1
    own = {"coef": coef, "stderr": stderr, "status": status, "factor": factor, "aliased": aliased, "at_bound": at_bound}
    return own | {"deviance": deviance, "data": linear[:, L.data].copy(), "n_iter": n_iter}


def _set_free(
    backend: Backend, rows: Rows, searches: Array, curve: Curve, own: dict[str, Array], cov_type: str
) -> dict[str, Array]:
    """What tests and the curve's own errors need, in which a parameter that merely ended at a bound is not fixed."""
    xp, p = backend.xp, curve.formula.p
    S, L, F = curve_schemas(p).search, curve_schemas(p).linear, schemas(p).factor
    is_free = searches[:, S.lower] < searches[:, S.upper]
    is_bounded, is_robust = is_free & (searches[:, S.dropped] == HELD), cov_type != "nonrobust"
    bounded, root = (
        xp.zeros(len(searches), np.int8),
        (own["cov_root"] if is_robust else own["factor"][:, F.inverse]).copy(),
    )
    if is_bounded.any():
        bounded[:] = is_bounded.sum(axis=1)
        at = xp.flatnonzero(bounded)
        triangles = xp.ascontiguousarray(searches[:, S.linear][at, L.triangle])
        factor = _factor(backend, triangles, ~is_free[at] | (searches[at, S.dropped] == IDLE))
        if is_robust:
            freed = own | {"factor": own["factor"].copy()}
            freed["factor"][at] = factor
            root[at] = sandwich(backend, rows, curve, freed, cov_type)["cov_root"][at]
        else:
            root[at] = factor[:, F.inverse]
    return {BOUNDED: bounded, FREE_COV_ROOT if is_robust else FREE_INVERSE: root}


def fit_curves(backend: Backend, rows: Rows, curve: Curve, control: Control, cov_type: str) -> Outcome:
    searches = search(backend, rows, curve, control)
    own = _results(backend, searches, curve.formula.p, control)
    if cov_type != "nonrobust":
        own |= sandwich(backend, rows, curve, own, cov_type)
    own |= _set_free(backend, rows, searches, curve, own, cov_type)
    return Outcome(own, {}, bool(own["status"].any()))
