"""The comparison of nested fits."""

import math
from dataclasses import dataclass

import numpy as np

from gpuaurora._arrays import broadcast_batch
from gpuaurora._dispatch import home_of
from gpuaurora._results.linear import LinearFit
from gpuaurora._tails import log_f_tail
from gpuaurora._types import Array


@dataclass(frozen=True)
class LikelihoodRatioTest:
    """Arrays of the batch shape."""

    statistic: Array
    pvalue: Array
    log10_pvalue: Array
    df: Array  # the difference in rank


def lr_test(full: LinearFit, reduced: LinearFit) -> LikelihoodRatioTest:
    """Compare nested fits of the same data, model by model, with the F test of R's ``anova``.

    The result is NaN where the two used different numbers of rows, where either has no fit, where their ranks are
    equal, and where the reduced model fits better, which shows that it is not nested in the full one.
    """
    if not isinstance(full, LinearFit) or not isinstance(reduced, LinearFit):
        raise TypeError(f"lr_test compares two fits, not {type(full).__name__} and {type(reduced).__name__}")
    if full._p < reduced._p:
        raise ValueError(f"full has {full._p} columns and reduced has {reduced._p}: pass the larger model first")
    broadcast_batch(full=(full.status, 0), reduced=(reduced.status, 0))
    backend = home_of([full.status, reduced.status])
    xp = backend.xp

    def both(name: str) -> list[Array]:
        return [backend.put(getattr(fit, name)) for fit in (full, reduced)]

    with backend.activate():
        (rank, lesser_rank), (nobs, other_nobs), (less, more) = both("rank"), both("nobs"), both("_root_deviance")
        df, df_resid = rank - lesser_rank, nobs - rank
        gain = (more - less) / less * ((more + less) / less)
        comparable = (nobs == other_nobs) & (df > 0) & (df_resid > 0) & (gain > -1e-7)
        statistic = xp.where(comparable, xp.maximum(gain, 0) * df_resid / df, np.nan)
        log_p = backend.map(log_f_tail, statistic, df, df_resid)
        return LikelihoodRatioTest(*(x[()] for x in (statistic, xp.exp(log_p), log_p / math.log(10), df)))
