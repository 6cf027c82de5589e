"""The primitives of splines in NumPy, vectorised over the series."""

from typing import Any

import numpy as np
import scipy

from gpuaurora._backend.numpy.band_fold import fold, merge
from gpuaurora._backend.numpy.band_sweep import sweeps
from gpuaurora._bands import Basis, Solved, Sweep, Triangles
from gpuaurora._types import Array

__all__ = ["PIECE", "design_matrix", "evaluate", "fold", "merge", "solve", "sweep"]

PIECE = 2**16


def design_matrix(x: Array, knots: Array, degree: int) -> Any:
    build = scipy.interpolate.BSpline.design_matrix
    # SciPy walks from each point's interval to the next one's, which for points in no order takes n k steps.
    if len(knots) < 100 or np.count_nonzero(x[1:] < x[:-1]) * len(knots) < 50 * len(x):
        return build(x, knots, degree, extrapolate=True)
    order = np.argsort(x)
    place = np.empty_like(order)
    place[order] = np.arange(len(x))
    return build(x[order], knots, degree, extrapolate=True)[place]


def sweep(triangles: Triangles, lam: Array, order: int, rates: bool) -> Sweep:
    return sweeps(triangles, lam, order, rates)


def solve(triangles: Triangles, lam: Array, order: int, rates: bool) -> Solved:
    count, k, fields = triangles.rows.shape
    factor = np.empty((k, max(fields, order + 2), count))
    factor[..., np.isnan(lam)] = np.nan
    swept = sweeps(triangles, lam, order, rates, factor)
    coef = factor[:, -1].copy()
    for j in reversed(range(k)):
        for m in range(1, min(factor.shape[1] - 1, k - j)):
            coef[j] -= factor[j, m] * coef[j + m]
    return Solved(swept, np.ascontiguousarray(coef.T), factor.transpose(2, 0, 1))


def evaluate(basis: Basis, coef: Array) -> Array:
    (width, sets, n), (count, k) = basis.values.shape, coef.shape
    out, run = np.empty((count, n)), max(2**16 // max(n, 1), 1)

    def matrix(first: Array, values: Array) -> Any:
        columns = (first + k * np.arange(len(first))[:, None])[..., None] + np.arange(width)
        parts = values.transpose(1, 2, 0).ravel(), columns.ravel(), np.arange(first.size + 1) * width
        return scipy.sparse.csr_array(parts, (first.size, len(first) * k))

    shared = matrix(*basis) if sets == 1 else None
    for start in range(0, count, run):
        part = slice(start, start + run)
        if shared is None:
            out[part] = (matrix(basis.first[part], basis.values[:, part]) @ coef[part].ravel()).reshape(out[part].shape)
        else:
            out[part] = (shared @ coef[part].T).T
    return out
