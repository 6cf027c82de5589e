"""Heteroskedasticity-consistent covariances."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from gpuaurora._backend.protocol import Backend
from gpuaurora._core.matrices import norm, transposed
from gpuaurora._core.rescale import square_triangles
from gpuaurora._core.sizes import in_copies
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


def _plain_runs(backend: Backend, rows: Rows) -> Iterator[tuple[Array, Rows]]:
    """A few models at a time, with their flat numbers: views of plain rows, and copies of the others."""
    if rows.plain:
        for flat, window in windows(rows.batch, backend.scratch_size // (8 * max(rows.n, 1))):
            yield flat, rows.within(window)
    else:
        for part in in_copies(backend, rows):
            yield part.models, part.flat(backend.xp)


def robust_root(backend: Backend, rows: Rows, solution: Solution, root: Array, cov_type: str) -> Array:
    """The root of each model's robust covariance. The meat is folded, not summed, so small variances keep digits."""
    xp, p = backend.xp, rows.p
    F, E = layouts(p).factor, layouts(p).estimate
    meat, unit = xp.empty((rows.count, p, p)), solution.estimate[:, E.residual]
    for flat, part in _plain_runs(backend, rows):
        coef, low = (a[flat].reshape(*part.batch, 1, p) for a in (solution.coef, solution.estimate[:, E.low]))
        residual = backend.dot(part.X, coef, b_low=low, minus_from=part.y)
        leverage: Array = 0.0
        if cov_type in LEVERAGE_POWERS:
            own = root[0] if len(root) == 1 else root[flat].reshape(*part.batch, p, p)
            leverage = backend.leverage(part.X, part.weights, own)
        prior = 1.0 if part.weights is None else part.weights
        power = LEVERAGE_POWERS.get(cov_type, 0.0)
        weights = backend.map(meat_weight, residual, prior, leverage, unit[flat].reshape(*part.batch, 1), power)
        R = square_triangles(backend, replace(part, weights=weights, omit=False))
        undefined = ~xp.isfinite(weights.sum(axis=-1)).reshape(-1, 1, 1)
        meat[flat] = xp.where(undefined, np.nan, R[:, :p, :p])
    nobs, rank = solution.factor[:, F.nobs], solution.factor[:, F.rank]
    return sandwich_root(backend, root, meat @ root, nobs, rank, cov_type) * unit[:, None, None]
