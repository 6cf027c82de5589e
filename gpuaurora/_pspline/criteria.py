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


def _baselines(score: Value, edf: Value, high: Value, best_edf: Value, reml: Value) -> tuple[Value, Value]:
    """Mask an interval's log GCV for two minima: over the fits at least as smooth as REML's, and over more.

    The second also takes in the fits whose edf is at most 1 / FAR of that at GCV's minimum.
    """
    return np.where(high >= reml, score, np.inf), np.where((high >= reml) | (edf * FAR <= best_edf), score, np.inf)


def _overrule(reml: Value, high: Value, low: Value, best: Value, start: Value, part_way: Value, nobs: Value) -> Value:
    """The middle of GCV's best interval if log GCV fell abruptly from the `_baselines` to `best`; else REML's rho."""
    early, late = start - part_way, part_way - best
    return np.where(late - ABRUPT * early > CLEAR_GAIN + CHANCE_GAIN / nobs, 0.5 * (high + low), reml)


def overrule_for_cycles(
    backend: Backend, reml: Array, rho: Array, stats: PenalisedStats, nobs: Array, floor: Array, k: int
) -> Array:
    """The "auto" criterion: REML's rho, unless GCV on the grid `rho` shows a short cycle that REML smoothed away.

    REML's prior expects higher frequencies to be weaker, so it can take a short cycle for noise. GCV does not, but it
    also follows correlated noise. As the edf grows, such noise lowers GCV gradually, and a cycle abruptly.
    """
    ends = (values[part] for part in (slice(-1), slice(1, None)) for values in (rho, *stats[:3]))
    scores, edf = elementwise(backend, _gcv_between, nobs, floor, k, *ends)
    at, series = scores.argmin(axis=0), backend.xp.arange(len(reml))
    baselines = (
        each.min(axis=0) for each in elementwise(backend, _baselines, scores, edf, rho[:-1], edf[at, series], reml)
    )
    return elementwise(
        backend, _overrule, reml, rho[at, series], rho[at + 1, series], scores[at, series], *baselines, nobs
    )
