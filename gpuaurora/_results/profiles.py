"""The negative binomial's adjusted profile likelihoods on a grid, and the trend in theta that they give together."""

import numpy as np

from gpuaurora._device.choice import destination_of
from gpuaurora._results.fields import Batch, field
from gpuaurora._results.prior import LEAST_MODELS
from gpuaurora._types import Array

ALPHAS = 3.0 ** np.arange(-8, 5)  # the grid of 1 / theta
LEAST_COUNT = 5  # a model with fewer counts in all says next to nothing of theta
_BINS = 200


class Profiles(Batch):
    """What `pooled_theta` keeps of each model."""

    @field
    def mean(self) -> Array:
        """The mean count; NaN if the data are invalid."""

    @field
    def adjusted(self) -> Array:
        """Cox and Reid's adjusted log-likelihood at each of `ALPHAS`, less its largest; NaN if it takes no part."""


def _peaks(curves: Array) -> Array:
    """The log alpha at which a cubic spline through each row of `curves` peaks. Alpha is within 6% of the true peak."""
    from scipy.interpolate import CubicSpline  # on use, since it is slow to import

    knots = np.log(ALPHAS)
    fine = np.linspace(knots[0], knots[-1], 2401)
    return fine[CubicSpline(knots, curves, axis=1)(fine).argmax(axis=1)]


def trended_theta(mean: Array, adjusted: Array) -> Array:
    """Each model's theta, from the fields of `Profiles`.

    The models are sorted by mean and summed in bins, which never part equal means. Around each bin, the likelihoods of
    its neighbours in rank are added with tricube weights, and maximised. Log theta is interpolated in the log mean.
    """
    backend = destination_of([adjusted])
    xp = backend.xp
    with backend.activate():
        means, adjusted = mean.ravel(), adjusted.reshape(-1, len(ALPHAS))
        used = xp.flatnonzero(xp.isfinite(adjusted).all(axis=1))
        if (count := len(used)) < LEAST_MODELS:
            raise ValueError(
                f"pooled_theta needs at least {LEAST_MODELS} models that have an estimate, residual degrees of freedom "
                f"and {LEAST_COUNT} counts in all, and found {count} among {len(means):,}. Counts must be finite and "
                "not negative, with a row for each model; an offset is a logarithm; and the design needs replicates"
            )
        used = used[xp.argsort(means[used])]
        ordered = means[used]
        ends = xp.unique(xp.searchsorted(ordered, ordered[(xp.arange(1, _BINS + 1) * count - 1) // _BINS], "right"))
        running = xp.cumsum(xp.concatenate([xp.log(ordered)[:, None], adjusted[used]], axis=1), axis=0)
        sums = np.diff(backend.get(running[ends - 1]), axis=0, prepend=0)
        sizes = np.diff(backend.get(ends), prepend=0)
        ranks, reach = np.cumsum(sizes) - sizes / 2, 50 + 1.5 * count ** (2 / 3)
        weights = np.maximum(1 - (abs(ranks - ranks[:, None]) / reach) ** 3, 0) ** 3
        pooled = weights @ sums
        centres, peaks = backend.put(pooled[:, 0] / (weights @ sizes)), backend.put(_peaks(pooled[:, 1:]))
        log_alpha = xp.interp(xp.log(xp.fmax(means, ordered[0])), centres, peaks)
        return xp.where(xp.isnan(means), np.nan, xp.exp(-log_alpha)).reshape(mean.shape)
