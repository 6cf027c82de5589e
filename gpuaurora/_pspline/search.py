"""Chooses each series' lambda: a grid over every scale that can matter, then Brent's method in the best valleys.

All series search in step, on the device, in ``rho = log(lambda / unit)``. The unit is the weight that a coefficient
carries on average. A search that has ended asks for a lambda of NaN, which costs nothing.
"""

import math
from typing import NamedTuple

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._linalg.rules import EPS
from gpuaurora._pspline.kernels import add_penalty
from gpuaurora._pspline.records import ALIASED, NOBS, PEAK, WEIGHT, BandedR, Basis, PenalisedStats
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

VALLEYS = 3
MOST_STEPS = 40
LEAST_STEP = 5e-4  # in rho; nearer trials would differ by little more than rounding
TILT = 1e-9  # towards the smoother fit, where the criterion is flat
ROUNDING = 1e-28  # of a sum of squares, relative to that of the data
LEAST_DF = 1e-5  # below this, GCV is one rounding error over another
LEAST_LAMBDA = 4 * ALIASED  # of the total weight: under this, a coefficient in a gap would be dropped
EVEN = 3  # the logarithm of the mean weight over the typical one, up to which the usual grid serves
DEEPEST = 48  # further steps of 1 that reach LEAST_LAMBDA for any number of functions
# A cycle lowers the logarithm of GCV while the edf grows FAR times to its best: by ABRUPT times the fall before that,
# and CLEAR_GAIN + CHANCE_GAIN / n more. These are set by simulation, so that noise seldom passes, even if correlated.
FAR, ABRUPT, CLEAR_GAIN, CHANCE_GAIN = 3, 4, 0.1, 14
MOST_EDF = 0.9  # of the points: nearer to interpolation, GCV is too erratic to overrule REML
ERRATIC = 6  # over the residual degrees of freedom: a handicap on its logarithm, once they are under a third of n


def grid(k: int, order: int, depth: int = 0) -> Array:
    """Falling values of rho, with NaN at both ends. The steps of 1 go on for `depth` more than usual.

    The criteria are sums of logistic steps in rho, one for each eigenvalue of the penalty, so they have no features
    narrower than about 1. Beyond the eigenvalues they are nearly straight, and wider steps do. The last
    step is short, to show whether the criterion is still falling there.
    """
    top = math.ceil(max(2 * order, 1) * math.log(max(k / math.pi, 1))) + 2
    above, below = top + np.array([14, 8, 4, 1.5]), np.array([-10.5, -12.5, -15, -18, -22, -26, -29.5, -31.7, -32])
    points, bottom = np.concatenate([above, np.arange(top, -10 - depth, -1), below - depth]), math.log(LEAST_LAMBDA * k)
    if points[-1] < bottom:
        points = np.append(points[points > bottom + 0.6], [bottom + 0.3, bottom])
    return np.concatenate([[np.nan], points, [np.nan]])


def _log_share(weight: Value, total: Value, y: Value, spline: Value) -> Value:
    """Rounded, so that a sum is the same in any order. Shares that are lost in rounding all count alike."""
    usable = (weight > 0) & ~np.isnan(y) & ~np.isnan(spline)
    return np.where(usable, (np.log(np.fmax(weight / total, EPS**2)) + 2.0**44) - 2.0**44, 0)


def log_shares(backend: Backend, basis: Basis, y: Array, weights: Array | None, total: Array) -> Array:
    """The sum over each series' usable rows of the logarithm of their share of its `total` weight."""
    return elementwise(backend, _log_share, weights, total[:, None], y, basis.values[0]).sum(axis=1)


def _grids(backend: Backend, k: int, order: int, unevenness: Array | None) -> Array:
    """``(points, 1 or count)``, padded with NaN.

    A few heavy rows, such as pin a curve to a point, raise the unit far above the lambda that suits the others. The
    grid of such a series goes that much deeper.
    """
    xp, depth, deepest = backend.xp, 0, 0
    if unevenness is not None and unevenness.size:
        depth = xp.fmin(xp.fmax(xp.ceil(xp.log(unevenness)) - EVEN, 0), DEEPEST).astype(int)
        deepest = int(xp.max(depth))
    grids = [grid(k, order, steps) for steps in range(deepest + 1)]
    table = np.full((max(map(len, grids)), len(grids)), np.nan)
    for column, points in zip(table.T, grids, strict=True):
        column[: len(points)] = points
    return backend.put(table)[:, depth] if deepest else backend.put(table)


def search_truncated(lam: Value, weight: Value, typical: Value, k: Value) -> Value:
    """Whether heavy rows kept the search from the lambdas that would suit the others."""
    least, unit = LEAST_LAMBDA * weight, typical / k
    return (least > 1e-2 * unit) | ((least > 1e-9 * unit) & (lam < 2 * least))


def noise_floor(weight: Value, peak: Value) -> Value:
    return np.fmax(ROUNDING * weight * peak * peak, 1e-300)


def _lambda(rho: Value, unit: Value) -> Value:
    return np.exp(rho) * unit


def _usable(score: Value, rho: Value, sound: Value) -> Value:
    return np.where(sound & np.isfinite(score), score - TILT * rho, np.inf)


def _reml(
    log_det: Value, penalised_rss: Value, rank: Value, rho: Value, nobs: Value, floor: Value, k: Value, order: Value
) -> Value:
    score = (nobs - order) * np.log(np.fmax(penalised_rss, floor)) + log_det - (k - order) * rho
    return _usable(score, rho, rank == k)


def _gcv(edf: Value, rss: Value, rank: Value, rho: Value, nobs: Value, floor: Value, k: Value) -> Value:
    """n times its logarithm, which is on the scale of REML."""
    df = nobs - edf
    return _usable(nobs * np.log(np.fmax(rss, floor) / (df * df)), rho, (rank == k) & (df > LEAST_DF))


def _over_step(nobs: Value, floor: Value, k: Value, *ends: Value) -> tuple[Value, Value]:
    """The logarithm of GCV, and the edf, over a step of the grid.

    The edf and the rss are rates of what REML's sweeps give, so their means over the step need no more sweeps.
    """
    high, log_det_high, penalised_high, rank_high, low, log_det_low, penalised_low, rank_low = ends
    edf, shrinkage = k - (log_det_high - log_det_low) / (high - low), np.exp(low - high)
    rss = (penalised_low - shrinkage * penalised_high) / (1 - shrinkage)
    score = np.log(np.fmax(rss, floor) / ((nobs - edf) * (nobs - edf)))
    score = score + ERRATIC * np.fmax(1 / (nobs - edf) - 3 / nobs, 0)
    return np.where((rank_high + rank_low == 2 * k) & (edf <= MOST_EDF * nobs) & np.isfinite(score), score, np.inf), edf


def _rivals(score: Value, edf: Value, high: Value, best_edf: Value, reml: Value) -> tuple[Value, Value]:
    """The score if the step is no rougher than REML's choice; and if it is that, or far smoother than GCV's."""
    return np.where(high >= reml, score, np.inf), np.where((high >= reml) | (edf * FAR <= best_edf), score, np.inf)


def _overrule(reml: Value, high: Value, low: Value, best: Value, start: Value, part_way: Value, nobs: Value) -> Value:
    early, late = start - part_way, part_way - best
    return np.where(late - ABRUPT * early > CLEAR_GAIN + CHANCE_GAIN / nobs, 0.5 * (high + low), reml)


def _with_cycles(
    backend: Backend, reml: Array, rho: Array, stats: PenalisedStats, nobs: Array, floor: Array, k: int
) -> Array:
    """REML's rho, or the step of the grid with the least GCV if that has found a cycle.

    REML's prior expects faster waves to be weaker, so it can take a short cycle for noise, however plain to the eye.
    GCV does not, but it follows correlated noise too. That lowers it gradually as the edf grows, and a cycle abruptly.
    """
    ends = (values[part] for part in (slice(-1), slice(1, None)) for values in (rho, *stats[:3]))
    scores, edf = elementwise(backend, _over_step, nobs, floor, k, *ends)
    at, series = scores.argmin(axis=0), backend.xp.arange(len(reml))
    rivals = (each.min(axis=0) for each in elementwise(backend, _rivals, scores, edf, rho[:-1], edf[at, series], reml))
    return elementwise(
        backend, _overrule, reml, rho[at, series], rho[at + 1, series], scores[at, series], *rivals, nobs
    )


def _valley(before: Value, here: Value, after: Value, ratio: Value, best: Value) -> Value:
    """A grid point's score, if it is the bottom of a valley that may hold the lowest minimum; else infinity.

    `ratio` is the step after it over the step before. A convex function stays above its chords' extensions.
    """
    dip = np.fmax((before - here) * ratio, (after - here) / ratio)
    promising = (here < before) & (here <= after) & (here - np.where(np.isfinite(dip), dip, 0) <= best)
    return np.where(promising, here, np.inf)


class _Search(NamedTuple):
    """A bracket, the three best points so far with their scores, and the next trial: NaN once it has ended."""

    low: Value
    high: Value
    x: Value
    w: Value
    v: Value
    fx: Value
    fw: Value
    fv: Value
    trial: Value


def _propose(search: _Search, cautious: Value) -> _Search:
    """Aim at the vertex of the parabola through the points, or else cut the longer side at its golden section."""
    low, high, x, w, v, fx, fw, fv, going = search
    slope = (fw - fx) / (w - x)
    curvature = ((fv - fx) / (v - x) - slope) / (v - w)
    step = 0.5 * (w - x - slope / curvature)
    trusted = (curvature > 0) & (x + step > low) & (x + step < high)
    # The vertex is off by about the product of its distances to the other two points.
    found = trusted & (abs(step) < 2 * LEAST_STEP) & (abs((w - x) * (v - x)) < 2e-4)
    flat = np.fmax(fw, fv) - fx <= 1e-14 * abs(fx)
    running = ~np.isnan(going)
    ended = ~running | found | flat | (high - low < 4 * LEAST_STEP)
    longer = np.where(high - x > x - low, high - x, low - x)
    move = np.where(trusted & (cautious == 0), step, 0.381966 * longer)
    move = np.where(abs(move) < LEAST_STEP, np.where(longer > 0, LEAST_STEP, -LEAST_STEP), move)
    settled = np.where(running & ended & trusted & ~flat, x + step, x)
    return search._replace(x=settled, trial=np.where(ended, np.nan, x + move))


def _begin(high: Value, x: Value, low: Value, f_high: Value, fx: Value, f_low: Value) -> _Search:
    """From three neighbours of the grid. A valley at an end of the usable range is left as it is."""
    high_next = f_high < f_low
    w, v = np.where(high_next, high, low), np.where(high_next, low, high)
    going = np.where(np.isfinite(f_high + fx + f_low), x, np.nan)
    return _propose(_Search(low, high, x, w, v, fx, np.fmin(f_high, f_low), np.fmax(f_high, f_low), going), 0)


def _advance(score: Value, cautious: Value, *state: Value) -> _Search:
    """Take in the score of the trial. Where the search has ended, every comparison with its NaN fails."""
    low, high, x, w, v, fx, fw, fv, u = state
    fu = np.where(np.isnan(u), np.nan, score)
    first, second, third = fu < fx, fu < fw, fu < fv
    low = np.where(first, np.where(u > x, x, low), np.where(u < x, u, low))
    high = np.where(first, np.where(u < x, x, high), np.where(u > x, u, high))

    def ranked(new: Value, a: Value, b: Value, c: Value) -> tuple[Value, ...]:
        return (
            np.where(first, new, a),
            np.where(first, a, np.where(second, new, b)),
            np.where(second, b, np.where(third, new, c)),
        )

    return _propose(_Search._make((low, high, *ranked(u, x, w, v), *ranked(fu, fx, fw, fv), u)), cautious)


def choose_lambda(
    backend: Backend, banded_r: BandedR, unit: Array, typical: Array | None, order: int, criterion: str
) -> Array:
    """The lambda of each series, or NaN where `unit` is. Where no lambda is better than another, the largest.

    `typical` is the total weight if each row had the geometric mean, or None if there are no weights.
    """
    xp, (count, k, _) = backend.xp, banded_r.rows.shape
    nobs, weight, peak = (banded_r.tally[:, column] for column in (NOBS, WEIGHT, PEAK))
    floor = elementwise(backend, noise_floor, weight if typical is None else typical, peak)

    def sweep(rho: Array) -> PenalisedStats:
        return add_penalty(backend, banded_r, elementwise(backend, _lambda, rho, unit), order, criterion == "gcv")

    def score(rho: Array, stats: PenalisedStats) -> Array:
        if criterion == "gcv":
            return elementwise(backend, _gcv, stats.edf, stats.rss, stats.rank, rho, nobs, floor, k)
        return elementwise(backend, _reml, stats.log_det, stats.penalised_rss, stats.rank, rho, nobs, floor, k, order)

    rho = _grids(backend, k, order, None if typical is None else weight / typical)
    on_grid = sweep(rho)
    scores, steps = score(rho, on_grid), rho[1:] - rho[:-1]
    valleys = elementwise(
        backend, _valley, scores[:-2], scores[1:-1], scores[2:], steps[1:] / steps[:-1], scores.min(axis=0)
    )
    series, places, depths = xp.arange(count), [], []
    for _ in range(VALLEYS):
        places.append(valleys.argmin(axis=0))
        depths.append(valleys[places[-1], series])
        valleys[places[-1], series] = np.inf
    at, rho = xp.stack(places), xp.broadcast_to(rho, scores.shape)
    around = (rho[at + offset, series] for offset in range(3))
    search = _Search(
        *elementwise(backend, _begin, *around, scores[at, series], xp.stack(depths), scores[at + 2, series])
    )
    for step in range(MOST_STEPS):
        # Few searches end in under four steps, so the host does not wait to ask. Slow ones are made to shrink.
        if step >= 4 and xp.isnan(search.trial).all():
            break
        tried = score(search.trial, sweep(search.trial))
        search = _Search(*elementwise(backend, _advance, tried, step >= 10 and step % 2, *search))
    best = search.x[search.fx.argmin(axis=0), series]
    if criterion == "auto":
        best = _with_cycles(backend, best, rho, on_grid, nobs, floor, k)
    return elementwise(backend, _lambda, best, unit)
