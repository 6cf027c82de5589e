"""The criteria that choose lambda, as traced functions of ``rho = log(lambda / unit)``: REML, GCV, and "auto".

Here n is `nobs`, k the number of B-splines, and `floor` the rounding level of a sum of squares, from `noise_floor`.
"""

from typing import NamedTuple

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._pspline.records import PenalisedStats
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

# These three are empirical margins.
TILT = 1e-9  # ``TILT rho`` is subtracted from a score, so that a flat criterion gives the smoothest fit
ROUNDING = 1e-28  # the rounding error of a sum of squares, relative to that of the data: about (45 eps)^2
LEAST_DF = 1e-5  # with fewer residual degrees of freedom, GCV is one rounding error over another
# "auto" overrules REML if log GCV, while the edf grows by its last factor of FAR, falls by more than ABRUPT times its
# fall until then, plus ``CLEAR_GAIN + CHANCE_GAIN / n``. These were set by simulation, so that noise seldom passes,
# even if it is correlated.
FAR, ABRUPT, CLEAR_GAIN, CHANCE_GAIN = 3, 4, 0.1, 14
MOST_EDF = 0.9  # an empirical share of n: nearer to interpolation, GCV is too erratic to overrule REML
ERRATIC = 6  # empirical too: ``ERRATIC (1 / df - 3 / n)`` is added to log GCV when the residual df is under n / 3
INTERPOLATES = 0.5  # a fit with fewer residual degrees of freedom says nothing of the noise
AS_LIKELY = 2  # a rise in the REML score: what AIC charges for one parameter


class _Trial(NamedTuple):
    """A value of rho and the `PenalisedStats` there. `elementwise` passes the fields one by one."""

    rho: Value
    log_det: Value
    penalised_rss: Value
    rank: Value


def noise_floor(weight: Value, peak: Value) -> Value:
    """The sum of squares that rounding alone can leave, given the total weight and the largest ``|y|``."""
    return np.fmax(ROUNDING * weight * peak * peak, 1e-300)


def _usable(score: Value, rho: Value, sound: Value) -> Value:
    return np.where(sound & np.isfinite(score), score - TILT * rho, np.inf)


def reml_score(nobs: Value, floor: Value, k: Value, order: Value, *trial: Value) -> Value:
    """-2 times the restricted log-likelihood with the variance profiled out, up to a constant, for a `_Trial`."""
    at = _Trial(*trial)
    score = (nobs - order) * np.log(np.fmax(at.penalised_rss, floor)) + at.log_det - (k - order) * at.rho
    return _usable(score, at.rho, at.rank == k)


def gcv_score(edf: Value, rss: Value, rank: Value, rho: Value, nobs: Value, floor: Value, k: Value) -> Value:
    """``n log(rss / (n - edf)^2)``: GCV on the scale of `reml_score`."""
    df = nobs - edf
    return _usable(nobs * np.log(np.fmax(rss, floor) / (df * df)), rho, (rank == k) & (df > LEAST_DF))


def _gcv_between(nobs: Value, floor: Value, k: Value, *ends: Value) -> tuple[Value, Value]:
    """Log GCV and the edf between two neighbours of the grid, which are `_Trial`s with the larger rho first.

    The edf is ``k - d log_det / d rho`` and the rss ``P - lambda dP / d lambda``, where P is the penalised rss. So
    finite differences of REML's inputs give both, with no further factorisation.
    """
    high, low = _Trial(*ends[:4]), _Trial(*ends[4:])
    edf, shrinkage = k - (high.log_det - low.log_det) / (high.rho - low.rho), np.exp(low.rho - high.rho)
    rss = (low.penalised_rss - shrinkage * high.penalised_rss) / (1 - shrinkage)
    score = np.log(np.fmax(rss, floor) / ((nobs - edf) * (nobs - edf)))
    score = score + ERRATIC * np.fmax(1 / (nobs - edf) - 3 / nobs, 0)
    return np.where((high.rank + low.rank == 2 * k) & (edf <= MOST_EDF * nobs) & np.isfinite(score), score, np.inf), edf


def _baselines(
    score: Value, edf: Value, high: Value, excess: Value, best_edf: Value, reml: Value, nobs: Value
) -> tuple[Value, Value, Value, Value]:
    """Mask an interval's values for four minima. `excess` is the REML score at `high` above the least.

    The first is of log GCV over the fits at least as smooth as REML's. The second also takes in the fits whose edf is
    at most 1 / FAR of that at GCV's minimum. The third is REML's residual df. The last is minus the largest rho that
    is nearly as likely as REML's, and leaves up to about one degree of freedom.
    """
    smoother = high >= reml
    return (
        np.where(smoother, score, np.inf),
        np.where(smoother | (edf * FAR <= best_edf), score, np.inf),
        np.where(smoother & np.isfinite(edf), nobs - edf, np.inf),
        np.where((excess <= AS_LIKELY) & (nobs - edf <= 2 * INTERPOLATES), -high, -reml),
    )


def _overrule(reml: Value, high: Value, low: Value, best: Value, nobs: Value, *baselines: Value) -> Value:
    """The middle of GCV's best interval if log GCV fell abruptly from the `_baselines` to `best`.

    Otherwise REML's rho; or, if that interpolates, a larger one that is nearly as likely.
    """
    start, part_way, df, smoothest = baselines
    early, late, reml = start - part_way, part_way - best, np.where(df < INTERPOLATES, -smoothest, reml)
    return np.where(late - ABRUPT * early > CLEAR_GAIN + CHANCE_GAIN / nobs, 0.5 * (high + low), reml)


def overrule_reml(
    backend: Backend, reml: Array, rho: Array, excess: Array, stats: PenalisedStats, nobs: Array, floor: Array, k: int
) -> Array:
    """The "auto" criterion: REML's rho, unless GCV on the grid `rho` shows a short cycle that REML smoothed away.

    REML's prior expects higher frequencies to be weaker, so it can take a short cycle for noise. GCV does not, but it
    also follows correlated noise. As the edf grows, such noise lowers GCV gradually, and a cycle abruptly.

    On a short series REML can also put the noise at 0, which leaves bands of no width. `excess`, the grid's REML scores
    above the least, shows how much noise the data allow.
    """
    ends = (values[part] for part in (slice(-1), slice(1, None)) for values in (rho, *stats[:3]))
    scores, edf = elementwise(backend, _gcv_between, nobs, floor, k, *ends)
    at, series = scores.argmin(axis=0), backend.xp.arange(len(reml))
    masked = elementwise(backend, _baselines, scores, edf, rho[:-1], excess[:-1], edf[at, series], reml, nobs)
    baselines = (each.min(axis=0) for each in masked)
    return elementwise(
        backend, _overrule, reml, rho[at, series], rho[at + 1, series], scores[at, series], nobs, *baselines
    )
