"""The primitives of splines in NumPy, vectorised over the series."""

from typing import Any

import numpy as np
import scipy

from gpuaurora._backend.numpy.band_fold import fold, merge
from gpuaurora._backend.numpy.band_window import Window
from gpuaurora._bands import ALIASED, EMPTY, FAINT, RSS, WEIGHT, Basis, Solved, Sweep, Triangles
from gpuaurora._types import Array

__all__ = ["PIECE", "design_matrix", "evaluate", "fold", "merge", "solve", "sweep"]

PIECE = 2**16
_LANES = 2**15  # sweeps that run side by side
_STEP = 2.0**-70  # an imaginary part this small carries a derivative exactly, with no difference taken


def design_matrix(x: Array, knots: Array, degree: int) -> Any:
    build = scipy.interpolate.BSpline.design_matrix
    # SciPy walks from each point's interval to the next one's, which for points in no order takes n k steps.
    if len(knots) < 100 or np.count_nonzero(x[1:] < x[:-1]) * len(knots) < 50 * len(x):
        return build(x, knots, degree, extrapolate=True)
    order = np.argsort(x)
    place = np.empty_like(order)
    place[order] = np.arange(len(x))
    return build(x[order], knots, degree, extrapolate=True)[place]


class _Growth:
    """With no penalty, a chain of small pivots can magnify rounding until a dependent column seems to have a pivot.

    This estimates that growth as LINPACK does: it solves U't = the columns' norms, with the signs that make t largest.
    """

    def __init__(self, size: int, lanes: int) -> None:
        self.squares, self.owed = np.zeros((2, size + 1, lanes))

    def needed(self, row: Array) -> Array:
        """Take the data's next row, and give the least pivot that its column needs."""
        self.squares[:-1] = self.squares[1:]
        self.squares[0] += row[0]
        self.squares[1 : len(row) - 1] += row[0] * row[1:-1] * row[1:-1]
        self.t = -np.copysign(np.sqrt(self.squares[0]) + abs(self.owed[0]), self.owed[0])
        return ALIASED * self.t * self.t

    def advance(self, u: list[Array]) -> None:
        self.owed[:-1] = self.owed[1:]
        for m, entry in enumerate(u):
            self.owed[m] += self.t * entry.real


def _sweep(rows: Array, tally: Array, series: Any, lam: Array, order: int, rates: bool, factor: Array | None) -> Array:
    """The fields of a Sweep, for these `series` of ``rows (k, fields, count)``."""
    k, width = len(rows), rows.shape[1] - 1
    difference = np.diff(np.eye(order + 1), order, axis=0)[0]
    penalty = (difference * difference[0]).tolist()  # leads with 1
    least_pivot = ALIASED * tally[series, WEIGHT]
    window = Window(max(width, order + 1), EMPTY + FAINT * tally[series, WEIGHT] if rates else EMPTY)
    out = np.zeros((5, len(lam)))
    unpenalised = lam <= least_pivot
    growth = _Growth(len(window.rows), len(lam)) if unpenalised.any() else None
    lam = lam.astype(complex) if rates else lam
    for j in range(k):
        row = rows[j][:, series]
        row = row.astype(complex) if rates else row
        data = row[0] * complex(1, _STEP) if rates else row[0], [1.0, *row[1:-1]], row[-1]
        # The narrower row goes first, while the window's last column is still empty.
        if width <= order:
            window.insert(*data)
        if j + order < k:
            window.insert(lam, penalty, 0.0)
        if width > order:
            window.insert(*data)
        pivot, *rest, response = done = window.shift()
        kept = pivot.real > least_pivot
        if growth:
            kept &= ~unpenalised | (pivot.real > growth.needed(row.real))
        if not kept.all():
            window.insert(np.where(kept, 0.0, pivot), rest, response)  # the row still bears on the later columns
            done, pivot = [np.where(kept, entry, 0.0) for entry in done], np.where(kept, pivot, 1.0)
        if growth:
            growth.advance(done[1:-1])
        out[0] += np.log(pivot.real)
        out[2] += kept
        if rates:
            out[3] += pivot.imag / pivot.real / _STEP
        if factor is not None:
            for field, entry in enumerate(done):
                factor[j, field, series] = entry.real
    out[1], out[4] = tally[series, RSS] + window.squares.real, tally[series, RSS] + window.squares.imag / _STEP
    return out


def _sweeps(triangles: Triangles, lam: Array, order: int, rates: bool, factor: Array | None = None) -> Sweep:
    rows, flat = np.ascontiguousarray(triangles.rows.transpose(1, 2, 0)), lam.ravel()
    out = np.full((5, flat.size), np.nan)
    wanted = np.flatnonzero(~np.isnan(flat))
    for start in range(0, len(wanted), _LANES):
        jobs = wanted[start : start + _LANES]
        series: Any = jobs % rows.shape[2]
        if (np.diff(series) == 1).all():
            series = slice(series[0], series[-1] + 1)
        out[:, jobs] = _sweep(rows, triangles.tally, series, flat[jobs], order, rates, factor)
    log_det, penalised, rank, edf, rss = out.reshape(5, *lam.shape)
    return Sweep(log_det, penalised, rank, edf if rates else None, rss if rates else None)


def sweep(triangles: Triangles, lam: Array, order: int, rates: bool) -> Sweep:
    return _sweeps(triangles, lam, order, rates)


def solve(triangles: Triangles, lam: Array, order: int, rates: bool) -> Solved:
    count, k, fields = triangles.rows.shape
    factor = np.empty((k, max(fields, order + 2), count))
    factor[..., np.isnan(lam)] = np.nan
    swept = _sweeps(triangles, lam, order, rates, factor)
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
