"""Heteroskedasticity-consistent covariances."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial

import numpy as np

from gpuaurora._backend.protocol import Backend
from gpuaurora._core.rescale import square_triangles
from gpuaurora._core.sizes import in_copies
from gpuaurora._dense import norm, transposed
from gpuaurora._pieces import derive, share_of
from gpuaurora._records import Solution, layouts
from gpuaurora._rows import Rows, windows
from gpuaurora._rules import discount
from gpuaurora._trace import Value
from gpuaurora._types import Array

COV_TYPES = ("nonrobust", "HC0", "HC1", "HC2", "HC3")
LEVERAGE_POWERS = {"HC2": 1.0, "HC3": 2.0}


def meat_weight(residual: Value, weight: Value, leverage: Value, unit: Value, power: Value) -> Value:
    """``(w r / unit)^2 / (1 - h)^power``: 0 for a row that counts nowhere, infinite for one that is fitted by force."""
    scaled = np.sqrt(weight) * residual / unit
    factor = discount(leverage, power)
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


def _meat_rows(backend: Backend, rows: Rows, coef: Array, low: Array, unit: Array, root: Array, power: float) -> Rows:
    """The same rows, weighted so that their cross products are the meat."""
    rows, p = rows if rows.plain and rows.models is None else rows.flat(backend.xp), rows.p
    coef, low = (values.reshape(*rows.batch, 1, p) for values in (coef, low))
    residual = backend.dot(rows.X, coef, b_low=low, minus_from=rows.y)
    leverage: Array = 0.0
    if power:
        leverage = backend.leverage(
            rows.X, rows.weights, root[0] if len(root) == 1 else root.reshape(*rows.batch, p, p)
        )
    prior = 1.0 if rows.weights is None else rows.weights
    weights = backend.map(meat_weight, residual, prior, leverage, unit.reshape(*rows.batch, 1), power)
    return replace(rows, weights=weights, omit=False)


def robust_root(backend: Backend, rows: Rows, solution: Solution, root: Array, cov_type: str) -> Array:
    """The root of each model's robust covariance. The meat is folded, so that small variances keep their digits."""
    xp, p = backend.xp, rows.p
    F, E = layouts(p).factor, layouts(p).estimate
    power, unit = LEVERAGE_POWERS.get(cov_type, 0.0), solution.estimate[:, E.residual]
    state = solution.coef, solution.estimate[:, E.low], unit, root
    meat = xp.empty((rows.count, p, p))
    for flat, part in _runs(backend, rows):
        own = share_of(state, flat)
        weighed = derive(backend, part, partial(_meat_rows, power=power), *own)
        meat[flat] = square_triangles(backend, weighed, if_invalid=np.nan)[:, :p, :p] @ own[-1]
    nobs, rank = solution.factor[:, F.nobs], solution.factor[:, F.rank]
    return sandwich_root(backend, root, meat, nobs, rank, cov_type) * unit[:, None, None]
