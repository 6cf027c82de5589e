"""Chooses each series' lambda: a grid search, then Brent's method from the lowest local minima of the grid.

All series search in step, on the device, in ``rho = log(lambda / unit)``, where the unit is the total weight over the
number of B-splines. A search that has ended asks for a lambda of NaN, which `add_penalty` skips.
"""

import math

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._linalg.rules import EPS
from gpuaurora._pspline.criteria import gcv_score, noise_floor, overrule_reml, reml_score
from gpuaurora._pspline.kernels import add_penalty
from gpuaurora._pspline.records import ALIASED, NOBS, PEAK, WEIGHT, BandedR, Basis, PenalisedStats
from gpuaurora._trace.brent import BrentState, brent_start, brent_update
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

LOCAL_MINIMA = 3  # of the grid that are refined, for each series
MOST_STEPS = 40  # of Brent's method
# The least lambda, as a share of the total weight. Below it, the pivot of a B-spline with no data would be aliased.
LEAST_LAMBDA = 4 * ALIASED
EVEN = 3  # an empirical margin: the usual grid serves while log(mean weight / geometric mean weight) is at most this
DEEPEST = 48  # the further steps of 1 in rho that reach LEAST_LAMBDA for any number of B-splines


def rho_grid(k: int, order: int, depth: int = 0) -> Array:
    """Decreasing values of rho, with NaN at both ends. The steps of 1 go on for `depth` more than usual.

    The criteria are built of logistic functions of rho, one for each eigenvalue of the penalty, so they have no
    features narrower than about 1. The least nonzero eigenvalue is about ``(pi / k)^(2 order)``, which sets the top.
    Beyond the eigenvalues the criteria are nearly straight, and the steps are wider. The last step is short, to show
    whether the criterion is still falling there.
    """
    top = math.ceil(max(2 * order, 1) * math.log(max(k / math.pi, 1))) + 2
    above, below = top + np.array([14, 8, 4, 1.5]), np.array([-10.5, -12.5, -15, -18, -22, -26, -29.5, -31.7, -32])
    points, bottom = np.concatenate([above, np.arange(top, -10 - depth, -1), below - depth]), math.log(LEAST_LAMBDA * k)
    if points[-1] < bottom:
        points = np.append(points[points > bottom + 0.6], [bottom + 0.3, bottom])
    return np.concatenate([[np.nan], points, [np.nan]])


def _log_share(weight: Value, total: Value, y: Value, spline: Value) -> Value:
    """``log(weight / total)`` for a usable row, at least ``log(eps^2)``, and 0 for any other row.

    Adding and subtracting 2^44 rounds it to a multiple of 2^-9, so that a sum is exact, and the same in any order.
    """
    usable = (weight > 0) & ~np.isnan(y) & ~np.isnan(spline)
    return np.where(usable, (np.log(np.fmax(weight / total, EPS**2)) + 2.0**44) - 2.0**44, 0)


def log_shares(backend: Backend, basis: Basis, y: Array, weights: Array | None, total: Array) -> Array:
    """For each series, the sum of ``log(weight / total)`` over its usable rows, which gives their geometric mean."""
    return elementwise(backend, _log_share, weights, total[:, None], y, basis.values[0]).sum(axis=1)


def _grids(backend: Backend, k: int, order: int, unevenness: Array | None) -> Array:
    """The grids of rho as ``(points, 1 or count)``, padded with NaN. `unevenness` is mean over geometric mean weight.

    A few heavy rows, such as those that pin a curve to a point, raise the unit far above the lambda that suits the
    other rows. The grid of such a series extends that much lower.
    """
    xp, depth, deepest = backend.xp, 0, 0
    if unevenness is not None and unevenness.size:
        depth = xp.fmin(xp.fmax(xp.ceil(xp.log(unevenness)) - EVEN, 0), DEEPEST).astype(int)
        deepest = int(xp.max(depth))
    grids = [rho_grid(k, order, steps) for steps in range(deepest + 1)]
    table = np.full((max(map(len, grids)), len(grids)), np.nan)
    for column, points in zip(table.T, grids, strict=True):
        column[: len(points)] = points
    return backend.put(table)[:, depth] if deepest else backend.put(table)


def search_truncated(lam: Value, weight: Value, typical: Value, k: Value) -> Value:
    """Whether heavy rows raised the least lambda so far that the search may have missed the best one.

    That is so if the least lambda is large for the typical rows, or is not negligible and was chosen. The factors are
    empirical.
    """
    least, unit = LEAST_LAMBDA * weight, typical / k
    return (least > 1e-2 * unit) | ((least > 1e-9 * unit) & (lam < 2 * least))


def _lambda(rho: Value, unit: Value) -> Value:
    return np.exp(rho) * unit


def _local_minimum(before: Value, here: Value, after: Value, ratio: Value, best: Value) -> Value:
    """A grid point's score if it is a local minimum whose bracket may hold a score below `best`; else infinity.

    `ratio` is the step after the point over the step before it. `dip` bounds the further fall within the bracket, since
    a convex function stays above the extensions of its chords.
    """
    dip = np.fmax((before - here) * ratio, (after - here) / ratio)
    promising = (here < before) & (here <= after) & (here - np.where(np.isfinite(dip), dip, 0) <= best)
    return np.where(promising, here, np.inf)


def choose_lambda(
    backend: Backend, banded_r: BandedR, unit: Array, typical: Array | None, order: int, criterion: str
) -> Array:
    """The lambda that minimises the criterion for each series, or NaN where `unit` is. Ties go to the largest.

    `typical` is the number of rows times the geometric mean of their weights, or None if there are no weights.
    """
    xp, (count, k, _) = backend.xp, banded_r.rows.shape
    nobs, weight, peak = (banded_r.tally[:, column] for column in (NOBS, WEIGHT, PEAK))
    floor = elementwise(backend, noise_floor, weight if typical is None else typical, peak)

    def penalise(rho: Array) -> PenalisedStats:
        return add_penalty(backend, banded_r, elementwise(backend, _lambda, rho, unit), order, criterion == "gcv")

    def score(rho: Array, stats: PenalisedStats) -> Array:
        if criterion == "gcv":
            return elementwise(backend, gcv_score, stats.edf, stats.rss, stats.rank, rho, nobs, floor, k)
        return elementwise(backend, reml_score, nobs, floor, k, order, rho, *stats[:3])

    rho = _grids(backend, k, order, None if typical is None else weight / typical)
    on_grid = penalise(rho)
    scores, steps = score(rho, on_grid), rho[1:] - rho[:-1]
    minima = elementwise(
        backend, _local_minimum, scores[:-2], scores[1:-1], scores[2:], steps[1:] / steps[:-1], scores.min(axis=0)
    )
    series, places, lowest = xp.arange(count), [], []
    for _ in range(LOCAL_MINIMA):
        places.append(minima.argmin(axis=0))
        lowest.append(minima[places[-1], series])
        minima[places[-1], series] = np.inf
    at, rho = xp.stack(places), xp.broadcast_to(rho, scores.shape)
    around = (rho[at + offset, series] for offset in range(3))
    search = BrentState(
        *elementwise(backend, brent_start, *around, scores[at, series], xp.stack(lowest), scores[at + 2, series])
    )
    for step in range(MOST_STEPS):
        # Few searches end in under four steps, so the test, which waits for the device, starts there. From step 10,
        # every other step is a golden section, which is sure to shrink the bracket.
        if step >= 4 and xp.isnan(search.trial).all():
            break
        tried = score(search.trial, penalise(search.trial))
        search = BrentState(*elementwise(backend, brent_update, tried, step >= 10 and step % 2, *search))
    best = search.x[search.fx.argmin(axis=0), series]
    if criterion == "auto":
        best = overrule_reml(backend, best, rho, scores - search.fx.min(axis=0), on_grid, nobs, floor, k)
    return elementwise(backend, _lambda, best, unit)
