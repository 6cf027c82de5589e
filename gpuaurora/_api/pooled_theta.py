"""The public call for a negative binomial's theta that is pooled over a batch."""

import inspect
import re
import sys
from collections.abc import Hashable
from dataclasses import replace
from typing import Any

import numpy as np

from gpuaurora._api.fitting_call import fitting_call
from gpuaurora._api.glm import glm
from gpuaurora._batch.arguments import as_matrix
from gpuaurora._batch.axes import Axis, kind_of
from gpuaurora._batch.lazy import is_lazy
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._execution.plan import FitChunk, Plan
from gpuaurora._interop.boundary import any_library
from gpuaurora._interop.labelled import Axes
from gpuaurora._least_squares.records import packed_places
from gpuaurora._results.generalised import GLMFit
from gpuaurora._results.profiles import ALPHAS, LEAST_COUNT, Profiles, trended_theta
from gpuaurora._status import Status
from gpuaurora._types import Array, ArrayLike
from gpuaurora.families import NegativeBinomial

_TOL = 0.05  # in standard errors. It changes theta by less than 1 part in 10,000


def _along_grid(backend: Backend, rows: Rows, fit_chunk: FitChunk, facts: dict[str, Any]) -> Outcome:
    """Fit a batch chunk at each of `ALPHAS` in turn, each time from the last coefficients."""
    xp, diagonal = backend.xp, backend.put(packed_places(rows.p).diagonal().copy())
    adjusted, takes_part = xp.empty((rows.count, len(ALPHAS))), xp.ones(rows.count, bool)
    for place, alpha in enumerate(ALPHAS):
        # A theta of NaN makes a model invalid, so that it costs no more steps.
        theta = xp.where(takes_part, 1 / float(alpha), np.nan).reshape(*rows.batch, 1)
        outcome = fit_chunk(replace(rows, theta=theta))
        fit = GLMFit.assemble(outcome, (rows.count,), rows.p, backend.name, None, **facts)
        status = outcome.own["status"]
        if not place:
            first = Outcome({"status": status, "mean": fit._of_iterate("mean")}, {}, outcome.flagged)
            takes_part = (fit.df_resid > 0) & (first.own["mean"] * fit.nobs > LEAST_COUNT - 0.5)
        takes_part &= status <= Status.RANK_DEFICIENT.value
        # The adjustment is -log det(X'WX) / 2, the sum of the logs of the diagonal of R^-1, which is 0 where aliased.
        pivots = abs(fit._of_factor("inverse")[:, diagonal])
        adjusted[:, place] = fit._of_iterate("loglik") + xp.log(xp.where(pivots > 0, pivots, 1.0)).sum(axis=1)
        rows = replace(rows, start=outcome.own["coef"].reshape(*rows.batch, rows.p))
    first.own["adjusted"] = xp.where(takes_part[:, None], adjusted - adjusted.max(axis=1, keepdims=True), np.nan)
    return first


@any_library
@fitting_call
def profiles(
    X: ArrayLike,
    y: ArrayLike,
    offset: ArrayLike,
    weights: ArrayLike,
    dim: Hashable | None,
    nan_policy: str,
    device: Any,
    progress: Any,
    keep: None = None,
    on_status: str = "ignore",
) -> Plan[Profiles]:
    """The plan of `glm`, with each batch chunk fitted along the whole grid while it is on the device.

    Dask passes `keep` and `on_status` to every planner.
    """
    options: dict[str, Any] = {"dim": dim, "nan_policy": nan_policy, "device": device, "progress": progress}
    options |= {"on_status": on_status, "keep": "loglik", "start": np.full(as_matrix(X).shape[-1], np.nan)}
    plan = inspect.unwrap(glm)(X, y, NegativeBinomial(1.0), offset=offset, weights=weights, tol=_TOL, **options)

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        fit_chunk = plan.prepare(backend, rows, shares_design)
        return lambda chunk: _along_grid(backend, chunk, fit_chunk, plan.facts)

    common, effort = plan.options._replace(keep=keep), plan.effort * len(ALPHAS)
    return replace(plan, fit_type=Profiles, options=common, prepare=prepare, facts={}, effort=effort)


def _pooled(fit: Any) -> Array:
    if not is_lazy(fit):
        return trended_theta(fit.mean, fit.adjusted)
    from gpuaurora._dask.arrays import at_once

    return at_once(trended_theta, [fit.mean, fit.adjusted], fit.shape).rechunk(fit.chunks)


@any_library
def pooled_theta(
    X: ArrayLike,
    counts: ArrayLike,
    *,
    offset: ArrayLike | None = None,
    weights: ArrayLike | None = None,
    dim: Hashable | None = None,
    nan_policy: str = "propagate",
    device: str | None = None,
    progress: bool | None = None,
) -> Any:
    """Estimate a negative binomial's theta for each model from all the models of like mean count.

    It maximises the sum of their Cox-Reid adjusted log-likelihoods under the log link, as edgeR's trended dispersion
    does. Models without an estimate, or with fewer than 5 counts in all, take no part; at least three must be left.

    Parameters
    ----------
    X : (..., n, p) array
        The design of the full model.
    counts : (..., n) array, or a sparse (B, n) matrix
        The responses, such as a row for each gene and a column for each sample.
    offset, weights : (..., n) arrays, optional
        As in `glm`. The offset is usually the log of each sample's library size.
    dim, nan_policy, device, progress
        As in `lstsq`.

    Returns
    -------
    array of the batch shape
        Theta, which is 1 over edgeR's dispersion; NaN where the data are invalid. It has the library, the device and
        any pandas or xarray labels of the inputs, and is lazy where a fit would be.

    Examples
    --------
    >>> import numpy as np
    >>> import gpuaurora as ga
    >>> counts = np.random.default_rng(0).negative_binomial(5, 0.05, (1000, 8))
    >>> print(np.median(ga.pooled_theta(np.ones((8, 1)), counts)).round())
    5.0
    """
    try:
        fit = profiles(X, counts, offset, weights, nan_policy=nan_policy, device=device, progress=progress, dim=dim)
    except (TypeError, ValueError) as error:  # the checks of `glm` know the counts as y
        error.args = tuple(re.sub(r"\by\b", "counts", each) if isinstance(each, str) else each for each in error.args)
        raise
    theta, axes = _pooled(fit), fit._axes or Axes({})
    if kind_of(counts) == "xarray" and len(axes.dims) == len(fit.shape):
        return type(counts)(theta, axes.coords.coords, axes.dims, name="theta")
    if kind_of(counts) == "pandas" and isinstance(theta, np.ndarray) and theta.shape == (len(counts),):
        return sys.modules["pandas"].Series(theta, axes.labels[Axis.MODELS], name="theta")
    return theta
