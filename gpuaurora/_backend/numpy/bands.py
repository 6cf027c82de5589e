"""The primitives of splines in NumPy, vectorised over the series."""

from typing import Any

import numpy as np
import scipy

from gpuaurora._backend.numpy.band_fold import fold, merge
from gpuaurora._backend.numpy.band_sweep import sweeps
from gpuaurora._bands import Basis, Solved, Sweep, Triangles
from gpuaurora._types import Array

__all__ = ["PIECE", "evaluate", "fold", "merge", "nonzero_splines", "solve", "sweep"]

PIECE = 2**16
_TILE = 2**13  # points


def _intervals(x: Array, breaks: Array) -> Array:
    """How many of the inner `breaks` are at or below each point. Where they are evenly spaced, a guess is right."""
    last = len(breaks) - 2
    found = ((x - breaks[0]) * ((last + 1) / (breaks[-1] - breaks[0]))).astype(np.intp).clip(0, last)
    wrong = np.flatnonzero((x < breaks.take(found)) | (x >= breaks[1:].take(found)))
    found[wrong] = np.searchsorted(breaks[1:-1], x.take(wrong), side="right")
    return found


def nonzero_splines(x: Array, knots: Array, degree: int) -> tuple[Array, Array]:
    """De Boor's recurrence. SciPy's walks from each point's interval to the next one's, and is several times slower."""
    first, values = np.empty(len(x), np.int32), np.empty((degree + 1, len(x)))
    for start in range(0, len(x), _TILE):
        points, found = x[start : start + _TILE], values[:, start : start + _TILE]
        first[start : start + _TILE] = at = _intervals(points, knots[degree : len(knots) - degree])
        near = [knots[j:].take(at) for j in range(1, 2 * degree + 1)]  # the interval lies between the middle two
        below, above = [points - knot for knot in near[:degree]], [knot - points for knot in near[degree:]]
        found[0] = 1
        for p in range(1, degree + 1):
            carried: Array = 0.0
            for j in range(p):
                share = found[j] / (near[degree + j] - near[degree - p + j])
                np.add(carried, share * above[j], out=found[j])
                carried = share * below[degree - p + j]
            found[p] = carried
    return first, values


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
