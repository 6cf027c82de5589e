"""The empirical Bayes prior of a batch's dispersions (Smyth 2004).

Each estimate is its model's true dispersion times ``chi2(df) / df``, and the true dispersions are drawn from
``scale * prior_df / chi2(prior_df)``. Both parameters follow from the mean and the variance of the estimates' logs.

Pearson's dispersion of a few small counts is bounded, so it varies less than that, and hides how much the true ones
vary. The moments are therefore those of the models with large counts. Only a trend is fitted to all.
"""

import math
from typing import Any

import numpy as np
from scipy import special

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.choice import destination_of
from gpuaurora._types import Array

LEAST_MODELS = 3
_FLOOR = 1e-5  # times the median: where a smaller dispersion counts in the prior, as in limma. An exact fit has no log
_LARGE_COUNT = 50.0  # an empirical margin
_LEAST_SHARE, _LEAST_LARGE = 0.25, 200  # so many of the models count as large, however small their counts


def _log_bias(df: Array) -> Array:
    """The mean of ``log(chi2(df) / df)``."""
    return special.digamma(df / 2) - np.log(df / 2)


def _df_of_log_variance(variance: float) -> float:
    """The df at which the variance of ``log chi2(df)``, which is ``trigamma(df / 2)``, has this value."""
    half = 0.5 + 1 / variance
    for _ in range(50 if half < 1e7 else 0):  # Newton's method on 1 / trigamma, which is convex and nearly linear
        trigamma = special.polygamma(1, half)
        half += (step := trigamma * (1 - trigamma / variance) / special.polygamma(2, half))
        if abs(step) < 1e-13 * half:
            break
    return 2 * float(half)


def _natural_splines(xp: Any, trend: Array, used: Array) -> Array:
    """A basis, at every model, of the natural cubic splines with up to four knots at quantiles of ``trend[used]``."""
    if bool(xp.isnan(trend[used]).any()):
        raise ValueError("trend is NaN for some models that have an estimate: give each a number, or index them out")
    finite = trend[used & xp.isfinite(trend)]
    distinct = len(xp.unique(finite))
    if distinct < 2:
        return xp.ones((len(trend), 1))
    count = min(2 + (len(finite) >= 6) + (len(finite) >= 30), distinct)
    low, *inner, high = sorted(set(xp.quantile(finite, xp.linspace(0, 1, count)).tolist()))
    # The log of a mean of 0 is infinite, and counts as the nearest finite value.
    x = (xp.where(xp.isinf(trend), xp.clip(trend, low, high), trend) - low) / (high - low)
    knots = [(knot - low) / (high - low) for knot in (low, *inner)]
    *cubics, last = ((xp.maximum(x - knot, 0) ** 3 - xp.maximum(x - 1, 0) ** 3) / (1 - knot) for knot in knots)
    return xp.stack([xp.ones(len(x)), x, *(cubic - last for cubic in cubics)], axis=1)


def _has_large_counts(xp: Any, count: Array) -> Array:
    least = max(math.ceil(_LEAST_SHARE * len(count)), min(_LEAST_LARGE, len(count)))
    is_large = count >= _LARGE_COUNT
    return is_large if int(is_large.sum()) >= least else count >= xp.sort(count)[-least]


def estimate_prior(evidence: Array, trend: Array | None = None) -> Array:
    """For each model ``(..., 3)``: the prior's dispersion, its degrees of freedom, and the batch's total of them.

    `evidence` ``(..., 3)`` has each model's dispersion; its degrees of freedom, which are 0 if it takes no part; and
    its mean count, which is infinite unless it is a negative binomial.
    """
    backend = destination_of([evidence])
    xp = backend.xp
    with backend.activate():
        evidence_of_models = evidence.reshape(-1, 3)
        used = evidence_of_models[:, 1] > 0
        dispersion, df, count = evidence_of_models[used].T
        if len(df) < LEAST_MODELS:
            raise ValueError(
                f"moderate estimates a prior from the batch, and needs at least {LEAST_MODELS} models that have an "
                f"estimate and residual degrees of freedom; this fit has {len(df)}"
            )
        if not (median := float(xp.median(dispersion))):
            raise ValueError(
                "over half of the models fit exactly, so their dispersions give no prior: index out those with a "
                "constant response, as in fit[fit.dispersion > 0].moderate()"
            )
        dispersion = xp.maximum(dispersion, _FLOOR * median)
        dfs = xp.unique(df)  # a batch has few, so SciPy evaluates their special functions
        places, on_host = xp.searchsorted(dfs, df), backend.get(dfs)
        logs = xp.log(dispersion) - backend.put(_log_bias(on_host))[places]
        large = _has_large_counts(xp, count)
        basis = None if trend is None else _natural_splines(xp, as_float64(backend.put(trend)).ravel(), used)
        if is_flat := basis is None or basis.shape[1] == 1:
            centre, terms = xp.full(len(used), float(logs[large].mean())), 1
        else:
            centre, terms = basis @ xp.linalg.lstsq(basis[used], logs, rcond=None)[0], basis.shape[1]
        sampling = backend.put(special.polygamma(1, on_host / 2))[places]
        squares = ((logs - centre[used]) ** 2)[large]
        excess = float(squares.sum() / (len(squares) - terms) - sampling[large].mean())
        prior = xp.empty((len(used), 3))
        if excess > 0:
            prior_df = _df_of_log_variance(excess)
            prior[:, 0] = xp.exp(centre + _log_bias(prior_df))
        else:  # the estimates vary no more than if all models had the same dispersion
            prior_df = math.inf
            prior[:, 0] = dispersion[large].mean() if is_flat else xp.exp(centre)
        prior[:, 1], prior[:, 2] = prior_df, df.sum()
        return prior.reshape(*evidence.shape[:-1], 3)
