"""The public call for generalised linear models."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuaurora import families, links
from gpuaurora._arrays import as_array, as_rows, as_vector, broadcast_batch, one_of, tolerance, whole_number
from gpuaurora._core.generalised import GeneralisedOptions, fit_generalised
from gpuaurora._core.robust import COV_TYPES
from gpuaurora._distributions import Proportion
from gpuaurora._irls.state import Limits, Scheme
from gpuaurora._results.generalised import GLMFit
from gpuaurora._run.call import Call
from gpuaurora._types import ArrayLike

_FAMILIES = {kind.name: kind for kind in families.Family.__subclasses__() if kind is not families.Tweedie}
_LINKS = {kind._mean.name: kind for kind in links.Link.__subclasses__()}


def _resolve(name: str, value: Any, base: type, by_name: dict[str, Any]) -> Any:
    if isinstance(value, base) and type(value) is not base:
        return value
    if isinstance(value, str) and value.lower() in by_name:
        return by_name[value.lower()]()
    choices = f"one of {', '.join(map(repr, by_name))}, or an object from {base.__module__}"
    example = "families.Tweedie(power=1.5)" if name == "family" else "links.Logit()"
    raise (ValueError if isinstance(value, str) else TypeError)(
        f"{name} must be {choices} such as {example}; not {value!r}"
    )


def glm(
    X: ArrayLike,
    y: ArrayLike,
    family: str | families.Family = "gaussian",
    link: str | links.Link | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    start: ArrayLike | None = None,
    max_iter: int = 100,
    tol: float = 1e-8,
    cov_type: str = "nonrobust",
    nan_policy: str = "propagate",
    min_rows: int = 1,
    keep: Iterable[str] | None = None,
    on_status: str = "warn",
    device: str | None = None,
) -> GLMFit:
    """Fit a batch of generalised linear models by maximum likelihood.

    Parameters
    ----------
    X : (..., n, p) array
    y : (..., n) array
        For the binomial, proportions.
    family : str or `families.Family`
        ``"gaussian"``, ``"binomial"``, ``"poisson"``, ``"gamma"``, ``"inverse_gaussian"``, ``"quasipoisson"``,
        ``"quasibinomial"``, or ``"negative_binomial"``, whose theta is estimated for each model.
    link : str or `links.Link`, optional
        ``"identity"``, ``"log"``, ``"logit"``, ``"probit"``, ``"cloglog"``, ``"cauchit"``, ``"inverse"``,
        ``"inverse_squared"`` or ``"sqrt"``. The default is R's.
    weights : (..., n) array, optional
        Prior weights; for the binomial, the numbers of trials.
    offset : (..., n) array, optional
        A known part of the linear predictor.
    start : (..., p) array, optional
        The first coefficients. A start that is invalid, or worse than the null model, gives way to the null model.
    max_iter : int
        The most steps for each model, and for each theta that is tried.
    tol : float
        Bounds the remaining error of each coefficient, in standard errors, down to rounding.
    cov_type, nan_policy, min_rows, keep, on_status, device
        As in `lstsq`.

    Returns
    -------
    GLMFit

    Examples
    --------
    >>> import gpuaurora as ga
    >>> fit = ga.glm([[1, 0], [1, 0], [1, 1], [1, 1]], [1, 3, 5, 7], "poisson")
    >>> fit.predict([[1, 0], [1, 1]]).round(9)
    array([2., 6.])
    """
    chosen = _resolve("family", family, families.Family, _FAMILIES)
    mean = _resolve("link", chosen.default_link if link is None else link, links.Link, _LINKS)._mean
    one_of("cov_type", cov_type, COV_TYPES)
    call = Call(GLMFit, nan_policy, keep, on_status, device)
    most_steps, least_rows = whole_number("max_iter", max_iter, 1), whole_number("min_rows", min_rows, 1)
    limits = Limits(most_steps, tolerance(tol), least_rows, start is not None, 0)

    if isinstance(chosen._distribution, Proportion) and np.shape(y)[-1:] == (2,) != np.shape(X)[-2:-1]:
        raise ValueError("y has two columns: pass the proportion of successes as y, and the trials as weights")
    rows = as_rows(X, y, weights, nan_policy == "omit", offset)
    if start is not None:
        rows.extras["start"] = as_vector(start, "start", rows.X, axis=-1)
    if getattr(chosen, "theta", None) is not None:
        rows.extras["theta"] = as_array(chosen.theta, "theta")[..., None]
    if rows.extras:
        extras = {name: (values[..., 0], 0) if name == "theta" else (values, 1) for name, values in rows.extras.items()}
        rows.batch = broadcast_batch(
            X=(rows.X, 2), y=(rows.y, 1), weights=(rows.weights, 1), offset=(rows.offset, 1), **extras
        )

    estimates_theta = isinstance(chosen, families.NegativeBinomial) and chosen.theta is None
    scheme = Scheme(chosen._distribution, mean, offset is not None, estimates_theta)
    options = GeneralisedOptions(scheme, limits, cov_type, call.keep is None or "null_deviance" in call.keep)
    facts = {"cov_type": cov_type, "family": chosen.name, "_scheme": scheme, "_weighted": weights is not None}
    return call.run(rows, lambda backend, _: lambda part: fit_generalised(backend, part, options), **facts)
