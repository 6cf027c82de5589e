"""Likelihood-ratio and F tests of nested fits (analysis of deviance)."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import broadcast_batch, is_cupy
from gpuaurora._batch.axes import Axis, are_equal, places
from gpuaurora._batch.lazy import accepts_dask
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.state import Dispersion
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.row_matching import ByColumn
from gpuaurora._results import same_data
from gpuaurora._results.curve import CurveFit
from gpuaurora._results.fit import Fit
from gpuaurora._results.generalised import GLMFit
from gpuaurora._status import Status
from gpuaurora._trace.tails import KNOWN_DISPERSION, log_f_tail
from gpuaurora._types import Array

# Under complete separation the deviance tends to 0. A value below this, relative to the reduced model's deviance or
# absolute, is taken for that limit. The threshold is an empirical margin.
_ZERO_DEVIANCE = 1e-9


@dataclass(frozen=True)
class LikelihoodRatioTest:
    """What `lr_test` returns: arrays of the batch shape.

    Attributes
    ----------
    statistic : array
        Chi-squared where the dispersion is known, and otherwise F on `df` and those of the full model's t tests.
    pvalue, log10_pvalue : array
        The p-value, and its logarithm to base 10.
    df : array
        The difference in rank, in which a curve's parameter at a bound counts, unless equal bounds fix it.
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


def _check_order(full: Fit, reduced: Fit) -> None:
    """Labelled models, too, must be in the same order."""
    dims = [fit._axes.dims[::-1] if fit._axes else () for fit in (full, reduced)]
    if any(dim in dims[1] and dims[1].index(dim) != place for place, dim in enumerate(dims[0])):
        raise ValueError(
            f"the models of full lie along {dims[0][::-1]}, and those of reduced along {dims[1][::-1]}: transpose the "
            "inputs of both fits to one order"
        )
    one, other = (fit._axes.labels if fit._axes else {} for fit in (full, reduced))
    for axis in one.keys() & other.keys() - {Axis.ROWS, Axis.TERMS}:
        ours, theirs = one[axis], other[axis]
        if len(ours) == len(theirs) and not are_equal(ours, theirs) and places(ours, theirs) is not None:
            raise ValueError("the fits have the same models in different orders: fit both to the same table")


def _estimates_theta(fit: Fit) -> bool:
    return isinstance(fit, GLMFit) and fit._scheme.estimates_theta


def _n_estimated(fit: Fit) -> Array:
    with fit._backend.activate():
        return fit._n_estimated if isinstance(fit, CurveFit) else fit.rank


def _has_own_variance(fit: Fit) -> bool:
    """Whether the test estimates the variance afresh: a curve's `df_resid` takes a parameter at a bound for fixed."""
    return isinstance(fit, CurveFit) and not fit._known_dispersion and not fit._moderated


def _scaled_deviance_drop(backend: Backend, full: Fit, reduced: Fit, df_resid: Array) -> tuple[Array, Array]:
    """``(D_reduced - D_full) / dispersion``, and how far below 0 it may fall through numerical error.

    The first is the chi-squared statistic, or q times F. The second is an empirical margin, not a derived bound.
    """

    def both(name: str) -> list[Array]:
        return [backend.put(getattr(fit, name)) for fit in (full, reduced)]

    # Deviances at different thetas are not comparable, so such fits are compared by log-likelihood.
    own_thetas = _estimates_theta(full) and _estimates_theta(reduced)
    given = full._given_dispersion if isinstance(full, GLMFit) and full._known_dispersion else None
    if own_thetas or (given and isinstance(full, GLMFit) and full._scheme.distribution.known_dispersion):
        more, less = both("loglik")
        ratio, tolerance = 2 * (more - less), 1e-6 + 1e-12 * abs(more)
        if given:
            return ratio / given, tolerance / given
        # For normal errors of unknown variance, this turns the likelihood ratio into the exact F test.
        return backend.xp.expm1(ratio / backend.put(full.nobs)) * df_resid, tolerance
    less, more = both("_root_deviance")
    if _has_own_variance(full):
        sigma = less / backend.xp.sqrt(backend.xp.where(df_resid > 0, df_resid, np.nan))
    else:
        sigma = math.sqrt(given) if given else backend.put(full._sigma)
    return (more - less) / sigma * ((more + less) / sigma), 1e-7 * backend.xp.fmax(df_resid, (less / sigma) ** 2)


def _dispersion_is_undefined(backend: Backend, full: Fit, reduced: Fit) -> Array:
    """A mask of the separated fits with zero deviance, whose Pearson dispersion only reflects where IRLS stopped.

    A moderated fit has the prior's dispersion, which serves unless the reduced model has zero deviance too.
    """
    if not isinstance(full, GLMFit) or full._scheme.dispersion != Dispersion.PEARSON:
        return np.False_
    if _estimates_theta(full) and _estimates_theta(reduced):
        return np.False_
    fits: tuple[Any, Any] = full, reduced
    less, more = (backend.put(fit._root_deviance) ** 2 for fit in fits)
    separated, both = (backend.put(fit.status) == Status.SEPARATED.value for fit in fits)
    is_exact = (less <= _ZERO_DEVIANCE * more) & (not full._moderated)
    return separated & (is_exact | (both & (more <= _ZERO_DEVIANCE)))


@any_library
@accepts_dask
def lr_test(full: Fit, reduced: Fit) -> LikelihoodRatioTest:
    """Compare nested fits of the same data, model by model, as R's ``anova`` does.

    The statistic is the fall in the deviance over `full.dispersion`. It is chi-squared where that is fixed; otherwise
    it is divided by its degrees of freedom q, and is F. This holds under separation too. Where both fits estimated
    theta, LR, which is twice the gain in `loglik`, takes the place of the fall, and F is
    ``(exp(LR / nobs) - 1) * df_resid / q``.

    The result is NaN where either has no fit, did not converge or used Firth's penalty; where their ranks are equal;
    and where separation leaves no residual to estimate the dispersion from. It is NaN, with a `FitWarning`, where the
    two are seen to differ in their rows, weights, response or fixed theta; where only the full GLM has an offset; and
    where they are seen not to be nested. That shows when the reduced model fits better, or alone spans a constant; in
    a sample of the rows of two formulas; and in the coefficients of many least-squares fits on one design. Otherwise
    nesting is for the caller to ensure. Formulas with different responses raise. The test makes no use of a robust
    `cov_type`, and warns of one. If `full` was moderated, the test has its dispersion and degrees of freedom.

    Parameters
    ----------
    full, reduced : LinearFit, GLMFit or CurveFit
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
    if "ar1" in (full.errors, reduced.errors):
        raise ValueError('lr_test cannot compare fits with errors="ar1", as each has its own rho: use wald_test')
    if full._discounted or reduced._discounted:
        raise ValueError("lr_test cannot compare windows with a halflife, which have no likelihood: use wald_test")
    if full._likelihood != reduced._likelihood:
        raise ValueError(f"the fits are not nested: one is {full._likelihood} and the other {reduced._likelihood}")
    more, fewer = (fit._p + fit._covariates for fit in (full, reduced))
    if more < fewer:
        raise ValueError(f"full has {more} {full._terms_are} and reduced has {fewer}: pass the larger model first")
    if reduced._moderated and not full._moderated:
        raise ValueError("the test takes its dispersion from the full model, so moderate that fit, not the reduced one")
    if isinstance(full._matching, ByColumn) and len(full.shape) == 2 and len(reduced.shape) == 1:
        raise ValueError("a scan of several traits has those on its first axis, so pass reduced[:, None]")
    broadcast_batch(full=(full.status, 0), reduced=(reduced.status, 0))
    _check_groups(full, reduced)
    _check_order(full, reduced)
    same_data.check_responses(full, reduced)
    same_data.check_errors(full)
    backend = destination_of([full.status, reduced.status])
    xp = backend.xp
    with backend.activate():
        rank, status, other_status = (backend.put(x) for x in (_n_estimated(full), full.status, reduced.status))
        df, df_resid = rank - backend.put(_n_estimated(reduced)), backend.put(full.nobs) - rank
        drop, tolerance = _scaled_deviance_drop(backend, full, reduced, df_resid)
        converged = (status != Status.NOT_CONVERGED.value) & (other_status != Status.NOT_CONVERGED.value)
        testable = (df > 0) & converged & ~_dispersion_is_undefined(backend, full, reduced)
        for fit in (full, reduced):  # a penalised estimate does not maximise the likelihood
            if isinstance(fit, GLMFit) and fit._may_penalise:
                testable = testable & ~backend.put(fit.firth)
        comparable = (
            same_data.agree(backend, full, reduced, testable & (drop < -tolerance)) & testable & (drop > -tolerance)
        )
        drop = xp.where(comparable, xp.maximum(drop, 0), np.nan)
        df_tests = KNOWN_DISPERSION if full._known_dispersion else backend.put(full._df_dispersion)
        df_tests = df_resid if _has_own_variance(full) else df_tests
        log_p = elementwise(backend, log_f_tail, drop / df, df, df_tests)
        statistic = drop if full._known_dispersion else drop / df
        return LikelihoodRatioTest(*(x[()] for x in (statistic, xp.exp(log_p), log_p / math.log(10), df)))
