"""The NumPy twins of the P-spline kernels.

A row of an R factor is ``[d, u..., z]``, and stands for ``sqrt(d) [1, u | z]``. The last axes of the working arrays are
lanes that take the same steps: series, or trials of lambda.
"""

import numpy as np

from gpuaurora._pspline.records import (
    ALIASED,
    EMPTY,
    EMPTY_SHARE,
    RSS,
    WEIGHT,
    BandedR,
    Basis,
    PenalisedSolution,
    PenalisedStats,
)
from gpuaurora._types import Array

_BLOCK_ROWS = 512  # the most rows in a block of `_condensed`, which is the length of its Python loop
_LANES = 2**13  # lanes or points at a time, which bounds the memory
# Complex-step differentiation: the weights are multiplied by ``1 + i _COMPLEX_STEP``, and each result's imaginary part
# over the step is its derivative.
_COMPLEX_STEP = 2.0**-150


def _intervals(x: Array, breaks: Array) -> Array:
    """The index of each point's interval among `breaks`: guessed as if they were evenly spaced, else searched for."""
    last = len(breaks) - 2
    found = ((x - breaks[0]) * ((last + 1) / (breaks[-1] - breaks[0]))).astype(np.intp).clip(0, last)
    wrong = np.flatnonzero((x < breaks.take(found)) | (x >= breaks[1:].take(found)))
    found[wrong] = np.searchsorted(breaks[1:-1], x.take(wrong), side="right")
    return found


def nonzero_splines(x: Array, knots: Array, degree: int) -> tuple[Array, Array]:
    """De Boor's recurrence. SciPy's finds each interval by a linear search from the last, which is slow if unsorted."""
    first, values = np.empty(len(x), np.int32), np.ones((degree + 1, len(x)))
    for start in range(0, len(x), _LANES):
        part = slice(start, start + _LANES)
        points, found = x[part], values[:, part]
        first[part] = at = _intervals(points, knots[degree : len(knots) - degree])
        near = [knots[j:].take(at) for j in range(1, 2 * degree + 1)]  # the interval lies between the middle two
        for p in range(1, degree + 1):
            carried: Array = 0.0
            for j, (low, high) in enumerate(zip(near[degree - p : degree], near[degree:], strict=False)):
                share = found[j] / (high - low)
                found[j], carried = carried + share * (high - points), share * (points - low)
            found[p] = carried
    return first, values


def evaluate_splines(basis: Basis, coef: Array) -> Array:
    series = np.arange(len(coef))[:, None]
    return sum(values * coef[series, basis.first + i] for i, values in enumerate(basis.values))


def _rotate(active: Array, row: Array) -> Array:
    """Rotate ``row = [weight, entries..., y]`` into the `active` rows of R, in place, by square-root-free Givens.

    Returns what the row adds to the residual sum of squares. A weight of 0 changes nothing.
    """
    weight, x = row[0], row[1:].copy()
    for pivot in active:
        weighted = weight * x[0]
        total = pivot[0] + weighted * x[0]
        kept, taken, left = pivot[0] / total, weighted / total, x[1:] - x[0] * pivot[1:]
        pivot[0], pivot[1:], weight = total, kept * pivot[1:] + taken * x[1:], weight * kept
        x[:-2], x[-2], x[-1] = left[:-1], 0, left[-1]
    return weight * x[-1] * x[-1]


def _givens_qr(first: Array, rows: Array, k: int) -> tuple[Array, Array]:
    """R as ``(k, fields, lanes)``, and the rss, from ``rows (n, fields + 1, lanes)`` sorted by first column."""
    width, lanes = rows.shape[1] - 2, np.arange(rows.shape[2])
    band, squares = np.zeros((k, len(lanes), width + 1)), np.zeros(len(lanes))
    band[..., 0] = EMPTY
    for start, row in zip(first, rows, strict=True):
        reached = start + np.arange(width)[:, None], lanes
        active = band[reached]
        squares += _rotate(active.swapaxes(1, 2), row)
        band[reached] = active
    return band.swapaxes(1, 2), squares


def _condensed(first: Array, rows: Array) -> tuple[Array, Array, Array]:
    """The first level of TSQR: replace each block of rows that share a first column by the rows of its R factor.

    Returns their first columns, the rows, and the sum of the blocks' residual sums of squares.
    """
    (_, fields, count), index = rows.shape, np.arange(len(rows))[:, None]
    starts = (np.diff(first, axis=0, prepend=-1) != 0) | (index % _BLOCK_ROWS == 0)
    block, place = starts.cumsum(axis=0) - 1, index - np.maximum.accumulate(starts * index)
    blocks, width, series = block.max() + 1, fields - 2, np.arange(count)
    by_block, block_first = np.zeros((place.max() + 1, fields, blocks, count)), np.zeros((blocks, count), int)
    by_block[place, :, block, series], block_first[block, series] = rows.swapaxes(1, 2), first
    band, squares = _givens_qr(np.zeros((len(by_block), 1), int), by_block.reshape(len(by_block), fields, -1), width)
    out = np.zeros((width, fields, blocks * count))
    for i, row in enumerate(band):
        out[i, 0], out[i, 1 + i], out[i, 2 + i : -1], out[i, -1] = row[0] - EMPTY, 1, row[1 : width - i], row[-1]
    out = out.reshape(width, fields, blocks, count).transpose(2, 0, 1, 3).reshape(-1, fields, count)
    return block_first.repeat(width, axis=0), out, squares.reshape(blocks, count).cumsum(axis=0)[-1]


def _factorise(first: Array, rows: Array, k: int, omit: bool) -> BandedR:
    """`band_qr` of ``rows (fields, series, n)``, whose fields are the weight, the B-splines and y. Overwrites them."""
    counted = (rows[0] != 0) & ~(omit & np.isnan(rows).any(axis=0))
    sound = counted & (rows[0] > 0) & np.isfinite(rows).all(axis=0)
    rows[:, ~sound] = 0
    tally = counted.sum(axis=1), (counted != sound).any(axis=1), rows[0].sum(axis=1), abs(rows[-1]).max(1, initial=0)
    first, rows, left_out = first.T, rows.transpose(2, 0, 1), 0.0
    if len(rows) > 4 * (rows.shape[1] - 2) * k:
        first, rows, left_out = _condensed(first, rows)
    band, squares = _givens_qr(first, rows, k)
    return BandedR(band.transpose(2, 0, 1), np.stack([squares + left_out, *tally], axis=1))


def band_qr(basis: Basis, y: Array, weights: Array | None, count: int, k: int, omit: bool) -> BandedR:
    (width, _, n), inputs = basis.values.shape, (basis.first, 1 if weights is None else weights, *basis.values, y)
    out, step = BandedR(np.empty((count, k, width + 1)), np.empty((count, 5))), _LANES // max(n, 1) + 1
    for start in range(0, count, step):
        first, *columns = (np.broadcast_to(array, (count, n))[start : start + step] for array in inputs)
        rows = np.array(columns, float, order="C")
        out.rows[start : start + step], out.tally[start : start + step] = _factorise(first, rows, k, omit)
    return out


def merge_bands(basis: Basis, y: Array, weights: Array, k: int) -> BandedR:
    return band_qr(basis, y, weights, len(y), k, False)


def _penalise(
    banded_r: BandedR, series: Array, lam: Array, order: int, derivatives: bool, factor: Array | None
) -> Array:
    """The fields of `PenalisedStats` for each pair of `series` and `lam`. Also fills in `factor`, if there is one."""
    (_, k, fields), tally = banded_r.rows.shape, banded_r.tally[series]
    size, least = max(fields - 1, order + 1), ALIASED * tally[:, WEIGHT]
    number, scaling = (complex, 1 + 1j * _COMPLEX_STEP) if derivatives else (float, 1)
    active, (data, penalty) = np.zeros((size, size + 1, len(lam)), number), np.zeros((2, size + 2, len(lam)), number)
    active[:, 0] = empty = EMPTY + EMPTY_SHARE * tally[:, WEIGHT] * derivatives
    penalty[0], penalty[1 : order + 2] = lam, np.diff(np.eye(order + 1), order).reshape(-1, 1)
    squares, (log_det, rank, edf) = tally[:, RSS] * scaling, np.zeros((3, len(lam)))
    unpenalised, (norms, partial_sums) = lam <= least, np.zeros((2, size + 1, len(lam)))
    for j in range(k):
        d, *u, z = banded_r.rows[series, j].T
        data[0], data[1:fields], data[-1] = d * scaling, [np.ones(len(d)), *u], z
        for row in [data, penalty][:: 1 if fields - 1 < size else -1]:  # the narrower first
            squares += _rotate(active, row) if row is data or j + order < k else 0
        done = active[0].copy()
        active[:-1], active[-1], active[-1, 0] = active[1:], 0, empty
        kept = done[0].real > least
        if unpenalised.any():
            # Without a penalty, small pivots can magnify rounding until a dependent column seems independent. As
            # LINPACK's condition estimator does, solve U't = ±(column norms), with the signs that maximise |t|.
            norms[:-1] = norms[1:] + d * data[1:-1].real ** 2
            t = -np.copysign(np.sqrt(norms[0]) + abs(partial_sums[0]), partial_sums[0])
            kept &= ~unpenalised | (done[0].real > ALIASED * t * t)
            partial_sums[: size - 1] = partial_sums[1:size] + np.where(kept, t * done[1:-1].real, 0)
        if not kept.all():  # rotate the rest of an aliased column's row into the later rows
            rest = active[..., ~kept]
            squares[~kept] += _rotate(rest, np.insert(done[:, ~kept], size, 0, axis=0))
            active[..., ~kept], done[:, ~kept] = rest, 0
        pivot = np.where(kept, done[0].real, 1)
        log_det, rank, edf = log_det + np.log(pivot), rank + kept, edf + done[0].imag / pivot
        if factor is not None:
            factor[series, j] = done.real.T
    return np.array([log_det, squares.real, rank, edf / _COMPLEX_STEP, squares.imag / _COMPLEX_STEP])


def add_penalty(
    banded_r: BandedR, lam: Array, order: int, derivatives: bool, factor: Array | None = None
) -> PenalisedStats:
    out, wanted = np.full((5, lam.size), np.nan), np.flatnonzero(~np.isnan(lam))
    for start in range(0, len(wanted), _LANES):
        lanes = wanted[start : start + _LANES]
        out[:, lanes] = _penalise(banded_r, lanes % lam.shape[-1], lam.flat[lanes], order, derivatives, factor)
    log_det, penalised_rss, rank, edf, rss = out.reshape(5, *lam.shape)
    return PenalisedStats(log_det, penalised_rss, rank, edf if derivatives else None, rss if derivatives else None)


def solve_penalised(banded_r: BandedR, lam: Array, order: int, derivatives: bool | None) -> PenalisedSolution:
    count, k, fields = banded_r.rows.shape
    factor = np.full((count, k, max(fields, order + 2)), np.nan)
    stats, coef = add_penalty(banded_r, lam, order, bool(derivatives), factor), factor[..., -1].copy()
    for j in reversed(range(k if count else 0)):
        for m in range(1, min(factor.shape[2] - 1, k - j)):
            coef[:, j] -= factor[:, j, m] * coef[:, j + m]
    return PenalisedSolution(stats, coef, factor)
