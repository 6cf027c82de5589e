"""Folds B-spline rows into banded triangles.

Rotating row by row is far too slow in NumPy. Most series are well conditioned, and take Cholesky's method; the others
are redone by orthogonalising the rows of each knot interval, all intervals at once.
"""

import numpy as np
import scipy

from gpuaurora._backend.numpy.band_window import Window
from gpuaurora._bands import EMPTY, INVALID, NOBS, PEAK, RSS, WEIGHT, Basis, Triangles
from gpuaurora._types import Array

_TILE = 2**16  # points that stay in the cache
# Cholesky's method serves while it keeps some 10 digits of the coefficients and of the sum of squares.
_MOST_GROWTH = 1e6
_LEAST_UNEXPLAINED = 1e-5
_UNEVEN = 1e8  # of a series' weights, the largest over the least


def _part(array: Array, series: Array | slice) -> Array:
    return array if len(array) == 1 else array[series]


class _Rows:
    """The rows of some series, with NaN in `y` and 0 in `weights` wherever they do not count."""

    def __init__(self, marks: Array | None, y: Array, weights: Array | None, count: int, omit: bool) -> None:
        """`marks` is NaN or infinite where x is; None if it is finite throughout."""
        y = np.ascontiguousarray(y, float)  # the order of a sum follows the strides
        self.weighted = weights is not None or marks is not None
        self.tally = np.zeros((5, count))
        if (
            marks is None
            and weights is not None
            and ((weights > 0) & (weights < np.inf)).all()
            and not np.isnan(y).any()
        ):
            self.weights = np.ascontiguousarray(np.broadcast_to(weights, y.shape), float)
            self.tally[NOBS], self.tally[WEIGHT] = y.shape[1], self.weights.sum(axis=1)
        elif self.weighted:
            w = np.ones((1, 1)) if weights is None else np.ascontiguousarray(weights, float)
            marks = 0 if marks is None else marks
            missing = np.isnan(y) | np.isnan(w) | np.isnan(marks)
            counted = (w != 0) & ~missing if omit else (w != 0) | np.zeros_like(missing)
            sound = counted & ~missing & (w > 0) & (w < np.inf) & np.isfinite(marks)
            self.tally[INVALID], self.tally[NOBS] = (counted != sound).any(axis=1), counted.sum(axis=1)
            y, self.weights = np.where(sound, y, np.nan), np.where(sound, w, 0.0)
            self.tally[WEIGHT] = self.weights.sum(axis=1)
        else:
            self.weights = (~np.isnan(y)).astype(float)
            self.tally[NOBS] = self.tally[WEIGHT] = self.weights.sum(axis=1)
            self.tally[INVALID] = 0 if omit else self.tally[NOBS] < y.shape[1]
        self.y, self.top = y, np.fmax.reduce(y, axis=1, initial=-np.inf)
        self.tally[PEAK] = np.fmax(np.fmax(self.top, -np.fmin.reduce(y, axis=1, initial=np.inf)), 0)
        self.tally[INVALID] += np.isinf(self.tally[PEAK])
        self.top[~np.isfinite(self.top)] = 0


class _Sums:
    """Sums over the rows, times each B-spline or each product of two. The order is that of the rows."""

    def __init__(self, first: Array, values: Array, k: int) -> None:
        self.width, self.sets, n = values.shape
        self.k, size = k, self.sets * n
        index = np.int32 if self.width**2 * max(size, self.sets * k) < 2**31 else np.int64
        own = (first + k * np.arange(self.sets)[:, None]).astype(index).reshape(size, 1)
        entries = values.reshape(self.width, size).T
        a, b = np.triu_indices(self.width)

        def summing(data: Array, places: Array, fields: int) -> Array:
            starts = np.arange(size + 1, dtype=index) * data.shape[1]
            return scipy.sparse.csc_array((data.ravel(), places.ravel(), starts), (self.sets * k * fields, size))

        self.single = summing(entries, own + np.arange(self.width, dtype=index), 1)
        products = entries.take(a, axis=1)
        products *= entries.take(b, axis=1)
        self.double = summing(products, own * self.width + (a * self.width + b - a).astype(index), self.width)

    def __call__(self, matrix: Array, terms: Array) -> Array:
        """``(k, fields, series)`` for ``terms (series, n)``."""
        if self.sets == 1:
            return (matrix @ terms.T).reshape(self.k, -1, len(terms))
        return (matrix @ terms.ravel()).reshape(self.sets, self.k, -1).transpose(1, 2, 0)


def _cholesky(rows: Array) -> tuple[Array, Array]:
    """Turn ``[B'WB | B'Wy]`` into triangles, in place. Returns the explained sum of squares, and which are sound."""
    k, width, count = len(rows), rows.shape[1] - 1, rows.shape[2]
    # The inverse of a B-spline Gram matrix has the signs of a chessboard, so this probe finds its worst direction.
    probe = np.sqrt(rows[:, 0])
    probe[1::2] *= -1
    rows[:, 0] += EMPTY
    for j, row in enumerate(rows):
        scaled = row[1:] / row[0]
        for m in range(1, min(width, k - j)):
            rows[j + m, : width - m] -= scaled[m - 1] * row[m:width]
            rows[j + m, width] -= scaled[m - 1] * row[width]
            probe[j + m] -= scaled[m - 1] * probe[j]
        row[1:] = scaled
    explained = np.zeros(count)
    for row in rows:
        explained += row[0] * row[width] ** 2
    return explained, (probe * probe <= _MOST_GROWTH * rows[:, 0]).all(axis=0)


def _orthogonalise(first: Array, values: Array, rows: _Rows, k: int) -> tuple[Array, Array]:
    """Each interval's own triangle ``(width, width + 1, k, series)`` by modified Gram-Schmidt, and what is left."""
    width, (count, n) = len(values), rows.weights.shape
    keys = (first * np.int64(count) + np.arange(count)[:, None]).ravel()
    columns = [np.broadcast_to(column, (count, n)).flatten() for column in values]
    columns.append(np.where(rows.weights > 0, rows.y, 0.0).ravel())
    weights = rows.weights.ravel()
    blocks = np.zeros((width, width + 1, k * count))
    uneven = np.zeros(count, bool)
    if rows.weighted:
        least = rows.weights.min(axis=1, where=rows.weights > 0, initial=np.inf)
        uneven = rows.weights.max(axis=1, initial=0) > _UNEVEN * least
    for i in range(width):
        weighted = weights * columns[i]
        blocks[i, i] = np.bincount(keys, weighted * columns[i], k * count) + EMPTY
        for m in range(i + 1, width + 1):
            blocks[i, m] = np.bincount(keys, weighted * columns[m], k * count) / blocks[i, i]
            columns[m] -= blocks[i, m][keys] * columns[i]
            # That leaves a heavy row its rounding, which can outweigh the other rows. Projecting again takes it out.
            for j in range(i + 1 if uneven.any() else 0):
                share = np.bincount(keys, weights * columns[j] * columns[m], k * count) / blocks[j, j]
                share *= np.tile(uneven, k)
                blocks[j, m] += share
                columns[m] -= share[keys] * columns[j]
    left = (weights * columns[width] * columns[width]).reshape(count, n).sum(axis=1)
    return blocks.reshape(width, width + 1, k, count), left


def _chain(blocks: Array) -> tuple[Array, Array]:
    """Rotate the intervals' triangles into one band. Returns its rows, and the sum of squares that is left."""
    width, _, k, count = blocks.shape
    window, rows = Window(width), np.empty((k, width + 1, count))
    for j in range(k):
        for i in range(width if j + width <= k else 0):
            window.insert(blocks[i, i, j], [*[0.0] * i, 1.0, *blocks[i, i + 1 : width, j]], blocks[i, width, j])
        for field, entry in enumerate(window.shift()):
            rows[j, field] = entry
    return rows, window.squares


def merge(basis: Basis, y: Array, weights: Array, k: int) -> Triangles:
    rows = _Rows(None, y, weights, len(y), False)
    blocks, left = _orthogonalise(*basis, rows, k)
    triangles, squares = _chain(blocks)
    rows.tally[RSS] = left + squares
    return Triangles(triangles.transpose(2, 0, 1), rows.tally.T)


def fold(basis: Basis, y: Array, weights: Array | None, count: int, k: int, omit: bool) -> Triangles:
    width, sets, n = basis.values.shape
    finite = np.isfinite(basis.values[0])
    marks, values = (None, basis.values) if finite.all() else (basis.values[0], np.where(finite, basis.values, 0.0))
    run = max(_TILE // max(n, 1), 1)

    def design(series: Array | slice) -> tuple[Array, Array]:
        return (basis.first, values) if sets == 1 else (basis.first[series], values[:, series])

    def rows_of(series: Array | slice, size: int) -> _Rows:
        own_marks, own_weights = (None if array is None else _part(array, series) for array in (marks, weights))
        return _Rows(own_marks, np.broadcast_to(_part(y, series), (size, n)), own_weights, size, omit)

    triangles, tally, top = np.empty((k, width + 1, count)), np.empty((5, count)), np.empty(count)
    sums = None
    for start in range(0, count, run):
        series = slice(start, min(start + run, count))
        rows = rows_of(series, series.stop - start)
        sums = _Sums(*design(series), k) if sums is None or sets > 1 else sums
        # Measuring y from its top keeps an offset out of the squares, and lets fmin clear the NaNs.
        below = rows.y - rows.top[:, None]
        np.fmin(below, np.zeros(n), out=below)  # with a scalar, NumPy takes a slower loop
        weighted = below * rows.weights if rows.weighted else below
        alike = sets == 1 and (rows.weights[-1] == rows.weights[0]).all() and (rows.weights == rows.weights[0]).all()
        triangles[:, :width, series] = sums(sums.double, rows.weights[: 1 if alike else None])
        triangles[:, width:, series] = sums(sums.single, weighted)
        rows.tally[RSS] = np.einsum("ij,ij->i", weighted, below)
        tally[:, series], top[series] = rows.tally, rows.top
    del sums
    explained, sound = _cholesky(triangles)
    sound &= tally[RSS] - explained >= _LEAST_UNEXPLAINED * tally[RSS]
    tally[RSS] -= explained
    # B-splines sum to 1, so a constant adds itself to every coefficient.
    triangles[:, width] += top * sum((triangles[:, m] for m in range(1, width)), 1.0)

    redo = np.flatnonzero(~sound & (tally[INVALID] == 0))
    if len(redo):
        parts = [redo[start : start + run] for start in range(0, len(redo), run)]
        blocks, left = zip(*(_orthogonalise(*design(part), rows_of(part, len(part)), k) for part in parts), strict=True)
        triangles[..., redo], squares = _chain(np.concatenate(blocks, axis=-1))
        tally[RSS, redo] = np.concatenate(left) + squares
    return Triangles(triangles.transpose(2, 0, 1), tally.T)
