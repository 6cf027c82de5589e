"""`Fit.moderate`: which fits it serves, what they tell the prior, and the fit that a prior makes of them."""

import copy
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.axes import is_default, kind_of
from gpuaurora._device.host import to_host
from gpuaurora._linalg.stacks import norm
from gpuaurora._status import Status
from gpuaurora._types import Array, ArrayLike, Shape

_TESTS = ("statistic", "pvalue", "log10_pvalue")


def _has_statistic(fit: Any) -> bool:
    return fit._has("statistic") or (fit._has("coef") and fit._has("stderr"))


def check(fit: Any) -> None:
    """Raise unless `fit` has estimated dispersions that can be moderated."""
    if fit._moderated:
        raise ValueError("this fit is moderated already, and a second prior would count the batch twice")
    if hasattr(fit, "_scheme") and fit._scheme.estimates_theta:
        raise ValueError(
            "theta was estimated for each model, which leaves dispersions that hardly vary, and moderating those gives "
            'false discoveries: fit with ga.families.NegativeBinomial(ga.pooled_theta(...)) and dispersion="estimate"'
        )
    if fit._known_dispersion and hasattr(fit, "_curve"):
        raise ValueError("moderate shrinks estimated dispersions, and that of a Poisson curve is 1")
    if fit._known_dispersion:
        raise ValueError('moderate shrinks estimated dispersions, and these are fixed: fit with dispersion="estimate"')
    if fit.cov_type != "nonrobust":
        raise ValueError(
            f"{fit.cov_type} standard errors make no use of the dispersion, so they cannot be moderated: "
            'fit with cov_type="nonrobust"'
        )
    if fit._discounted:
        raise ValueError("the dispersion of a window with a halflife is not chi-squared, so it cannot be moderated")
    lacking = [] if fit._has("dispersion") or fit._has("rss") else ["dispersion"]
    lacking += [] if fit._has("df_resid") or (fit._has("nobs") and fit._has("rank")) else ["df_resid"]
    if any(map(fit._has, _TESTS)) and not _has_statistic(fit):
        lacking += [name for name in ("coef", "stderr") if not fit._has(name)]
    if lacking:
        raise AttributeError(
            f"moderate is not available, because the fit was made with keep={fit._kept!r}; "
            f"fit again with {' and '.join(map(repr, lacking))} in keep too, or without keep"
        )


def in_models_order(fit: Any, trend: Any) -> Any:
    """`trend`, aligned with the fit's groups or windows if it is a Series. `by_labels` aligns those of a stack."""
    if kind_of(trend) != "pandas" or not trend.ndim == len(fit.shape) == 1:
        return trend
    if hasattr(fit, "groups") and not is_default(trend.index):
        groups = to_host(fit.groups)
        if (lacking := trend.index.unique().get_indexer(list(groups)) < 0).any():
            raise ValueError(
                f"the models of trend are not labelled as those of the fit: it lacks {groups[lacking].tolist()[0]!r}. "
                "Give it the groups' labels, or pass np.asarray(trend) to pair them by position"
            )
    return fit._in_own_order(trend)


def as_trend(trend: ArrayLike, shape: Shape) -> Array:
    values = as_array(trend, "trend")
    if values.shape != shape or not shape:
        found = f"has shape {values.shape}" if values.ndim else f"is {trend!r}"
        raise ValueError(
            f"trend must have a number for each model, such as its mean log count, in the shape {shape}; but {found}"
        )
    return values


def _own_estimate(fit: Any) -> tuple[Array, Array]:
    """Each model's dispersion and its degrees of freedom. Both are 0 where it has none."""
    xp, df = fit._xp, fit._df_tests
    dispersion = fit.dispersion if fit._has("dispersion") else fit.rss / df
    exists = (df > 0) & xp.isfinite(dispersion)
    return xp.where(exists, dispersion, 0.0), xp.where(exists, df, 0.0)


def evidence(fit: Any) -> Array:
    """What `estimate_prior` takes."""
    with fit._backend.activate():
        dispersion, df = _own_estimate(fit)
        count = fit._xp.full_like(dispersion, np.inf)
        if getattr(fit, "_has_theta", False):
            count[...] = fit._stored["response mean"] if fit._kept else fit._of_iterate("mean")
        return fit._xp.stack([dispersion, df * (fit.status <= Status.RANK_DEFICIENT.value), count], axis=-1)


def _stderr_at_one(fit: Any) -> Array:
    """The standard errors at dispersion 1, from the factor. It serves where the fit's own are 0, or do not exist."""
    return fit._xp.where(fit.aliased | fit._undefined | fit._inestimable, np.nan, norm(fit._xp, fit._root, axis=-1))


def with_prior(fit: Any, prior: Array) -> Any:
    """The moderated fit, given these models' part of what `estimate_prior` returned."""
    backend, xp = fit._backend, fit._xp
    with backend.activate():
        prior, status = backend.put(prior), fit.status
        scale, prior_df, batch_df = (prior[..., column].copy() for column in range(3))
        own, df = _own_estimate(fit)
        share = df / (df + prior_df)
        shrunk = share * own + (1 - share) * scale
        # Rows that separation fits exactly add nothing to Pearson's chi-squared, yet they count in `df_resid`.
        shrunk = xp.where(status >= Status.NOT_CONVERGED.value, xp.maximum(shrunk, scale), shrunk)
        failed = (status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value)
        shrunk = xp.where(failed, np.nan, shrunk)
        stored = {name: values for name, values in fit._stored.items() if name not in _TESTS}
        stored |= {"dispersion": shrunk, "prior_dispersion": scale, "prior_df": prior_df}
        stored["total df"] = xp.minimum(df + prior_df, batch_df)
        stretch = (xp.sqrt(shrunk) / xp.sqrt(xp.where(own > 0, own, np.nan)))[..., None]
        if "stderr" in stored:
            stored["stderr"] = fit.stderr * stretch
        if "cov" in stored:
            stored["cov"] = fit.cov * (stretch**2)[..., None]
        if "statistic" in fit._stored:
            stored["statistic"] = fit.statistic / stretch
        if fit._kept is None and len((at := xp.nonzero((own == 0) & ~failed))[0]):
            stored["stderr"][at] = _stderr_at_one(fit._take(*at)) * xp.sqrt(shrunk[at])[:, None]
    moderated = copy.copy(fit)
    moderated._stored, moderated._moderated = stored, True
    if fit._kept is not None:
        gained = ("dispersion", "prior_df", "prior_dispersion", *_TESTS * _has_statistic(fit))
        moderated._kept = tuple(dict.fromkeys((*fit._kept, *gained)))
    return moderated
