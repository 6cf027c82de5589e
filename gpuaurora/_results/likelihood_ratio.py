"""The comparison of nested fits."""

import math
from dataclasses import dataclass

import numpy as np

from gpuaurora._arrays import broadcast_batch, is_cupy
from gpuaurora._dispatch import home_of
from gpuaurora._interop.boundary import any_library
from gpuaurora._lazy import accepts_dask
from gpuaurora._results.fit import Fit
from gpuaurora._status import Status
from gpuaurora._tails import KNOWN_DISPERSION, log_f_tail
from gpuaurora._types import Array


@dataclass(frozen=True)
class LikelihoodRatioTest:
    """What `lr_test` returns: arrays of the batch shape.

    Attributes
    ----------
    statistic : array
        Chi-squared where the dispersion is known, and otherwise F on `df` and the full model's `df_resid`.
    pvalue, log10_pvalue : array
        The p-value, and its logarithm to base 10.
    df : array
        The difference in rank.
    """

    statistic: Array
    pvalue: Array
    log10_pvalue: Array
    df: Array


def _check_groups(full: Fit, reduced: Fit) -> None:
    """Models are compared by position, so grouped fits must have the same label at each."""
    if not full.shape or full.shape != reduced.shape or not (hasattr(full, "groups") and hasattr(reduced, "groups")):
        return
    one, other = (labels.get() if is_cupy(labels) else labels for labels in (full.groups, reduced.groups))
    if (differs := one != other).any():
        raise ValueError(
            f"the fits are of different groups: full has {one[differs][0]} where reduced has {other[differs][0]}"
        )


@any_library
@accepts_dask
def lr_test(full: Fit, reduced: Fit) -> LikelihoodRatioTest:
    """Compare nested fits of the same data, model by model, as R's ``anova`` does.

    Where the dispersion is known, the statistic is twice the gain in `loglik`, which is chi-squared; this holds under
    separation too. Otherwise it is F: the fall in the deviance, for each degree of freedom, over `full.dispersion`.

    The result is NaN where the two differ in their number of rows, their weights or a fixed theta; where either has no
    fit or did not converge; where their ranks are equal; and where the reduced model fits better, which shows that it
    is not nested in the full one.

    Parameters
    ----------
    full, reduced : LinearFit or GLMFit
        The larger model and the smaller, of one family and link. Their batch shapes broadcast.

    Returns
    -------
    LikelihoodRatioTest
        A test for each pair of models.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> X, y = [[1, 0], [1, 0], [1, 1], [1, 1]], [1, 3, 5, 7]
    >>> test = ga.lr_test(ga.lstsq(X, y), ga.lstsq([[1]] * 4, y))
    >>> print(f"F = {test.statistic:.1f}, p = {test.pvalue:.4f}")
    F = 8.0, p = 0.1056
    """
    if not isinstance(full, Fit) or not isinstance(reduced, Fit):
        raise TypeError(f"lr_test compares two fits, not {type(full).__name__} and {type(reduced).__name__}")
    if full._likelihood != reduced._likelihood:
        raise ValueError(f"the fits are not nested: one is {full._likelihood} and the other {reduced._likelihood}")
    if full._p < reduced._p:
        raise ValueError(f"full has {full._p} columns and reduced has {reduced._p}: pass the larger model first")
    broadcast_batch(full=(full.status, 0), reduced=(reduced.status, 0))
    _check_groups(full, reduced)
    backend = home_of([full.status, reduced.status])
    xp = backend.xp

    def both(name: str) -> list[Array]:
        return [backend.put(getattr(fit, name)) for fit in (full, reduced)]

    with backend.activate():
        (rank, lesser_rank), (nobs, other_nobs), (status, other_status) = both("rank"), both("nobs"), both("status")
        df = rank - lesser_rank
        if full._known_dispersion:
            more, less = both("loglik")
            gain, slack, df_resid = 2 * (more - less), 1e-6 + 1e-12 * abs(more), KNOWN_DISPERSION
        else:
            (less, more), sigma = both("_root_deviance"), backend.put(full._sigma)
            gain, df_resid = (more - less) / sigma * ((more + less) / sigma), nobs - rank
            slack = 1e-7 * df_resid
        converged = (status != Status.NOT_CONVERGED.value) & (other_status != Status.NOT_CONVERGED.value)
        comparable = (nobs == other_nobs) & (df > 0) & (gain > -slack) & converged
        for name in full._premises(reduced):
            one, other = both(name)
            comparable = comparable & ((one == other) | (abs(one - other) <= 1e-9 * abs(one)))
        gain = xp.where(comparable, xp.maximum(gain, 0), np.nan)
        log_p = backend.map(log_f_tail, gain / df, df, df_resid)
        statistic = gain if full._known_dispersion else gain / df
        return LikelihoodRatioTest(*(x[()] for x in (statistic, xp.exp(log_p), log_p / math.log(10), df)))
