"""The public call for generalised linear models."""

import numbers
from collections.abc import Hashable, Iterable
from typing import Any

import numpy as np

from gpuaurora import families, links
from gpuaurora._api.dependence import check_dependence
from gpuaurora._api.fitting_call import fitting_call
from gpuaurora._batch.arguments import as_array, as_rows, broadcast_batch, one_of, tolerance, whole_number
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import COV_TYPES
from gpuaurora._device.backend import Backend
from gpuaurora._execution.plan import FitChunk, Plan, check_common_options, check_min_rows, for_layout
from gpuaurora._glm.distributions import BinomialDistribution
from gpuaurora._glm.fit import GeneralisedOptions, prepare_generalised
from gpuaurora._glm.state import Dispersion, IrlsControl, Scheme
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.base import Layout
from gpuaurora._results.generalised import GLMFit
from gpuaurora._types import ArrayLike, Shape

_FAMILIES = {kind.name: kind for kind in families.Family.__subclasses__() if kind is not families.Tweedie}
_LINKS = {kind._mean.name: kind for kind in links.Link.__subclasses__()}


def _resolve(name: str, value: Any, base: type, by_name: dict[str, Any]) -> Any:
    """The family or link object that `value` is or names."""
    if isinstance(value, base) and type(value) is not base:
        return value
    if isinstance(value, str) and value.lower() in by_name:
        return by_name[value.lower()]()
    choices = f"one of {', '.join(map(repr, by_name))}, or an object from {base.__module__}"
    example = "families.Tweedie(power=1.5)" if name == "family" else "links.Logit()"
    raise (ValueError if isinstance(value, str) else TypeError)(
        f"{name} must be {choices} such as {example}; not {value!r}"
    )


def _dispersion(value: Any) -> tuple[Dispersion | None, float]:
    """The rule for the dispersion, or None for the family's default; and its value if it is fixed, or else 1."""
    if value is None:
        return None, 1.0
    if isinstance(value, str) and value.lower() == "estimate":
        return Dispersion.PEARSON, 1.0
    number = value.item() if getattr(value, "shape", None) == () else value
    if isinstance(number, bool) or not isinstance(number, numbers.Real) or not 0 < float(number) < np.inf:
        raise ValueError(f'dispersion must be None, "estimate", or one positive number, not {value!r:.60}')
    return Dispersion.ONE if number == 1 else Dispersion.GIVEN, float(number)


def _firth(value: Any, family: families.Family, link: str, rule: Dispersion | None, cov_type: str) -> tuple[bool, bool]:
    """Whether every model is penalised, and whether only the separated ones are."""
    falls_back = isinstance(value, str) and value.lower() == "fallback"
    if not (falls_back or isinstance(value, bool | np.bool_)):
        raise ValueError(f'firth must be False, True or "fallback", not {value!r:.60}')
    if value and (family.name, link) not in (("binomial", "logit"), ("poisson", "log")):
        raise ValueError(
            "firth needs the binomial family with the logit link, or the poisson family with the log link; "
            f"not {family.name} with the {link} link"
        )
    if value and rule not in (None, Dispersion.ONE):
        raise ValueError("firth penalises a likelihood whose dispersion is 1, so it cannot take another dispersion")
    if value and cov_type != "nonrobust":
        raise ValueError(
            f"firth cannot be combined with cov_type={cov_type!r}: the residuals of separated rows come from the "
            "penalty alone, so a sandwich would understate the standard errors"
        )
    return bool(value) and not falls_back, falls_back


def _batch_with_inputs(rows: Rows, batch: Shape, p: int) -> Shape:
    """`batch`, broadcast with the batch axes of the start and the theta in `rows`, for models of `p` columns."""
    start, theta = rows.start, rows.theta
    if start is not None and start.shape[-1:] != (p,):
        raise ValueError(f"start has shape {start.shape}, but its last axis must be the {p} columns of the design")
    models = np.broadcast_to(0, batch)
    return broadcast_batch(
        **{"the models": (models, 0)}, start=(start, 1), theta=(theta if theta is None else theta[..., 0], 0)
    )


@any_library
@fitting_call
def glm(
    X: ArrayLike,
    y: ArrayLike,
    family: str | families.Family = "gaussian",
    link: str | links.Link | None = None,
    *,
    weights: ArrayLike | None = None,
    offset: ArrayLike | None = None,
    over: Layout | None = None,
    start: ArrayLike | None = None,
    max_iter: int = 100,
    tol: float = 1e-8,
    dispersion: float | str | None = None,
    firth: bool | str = False,
    cov_type: str = "nonrobust",
    cluster: ArrayLike | None = None,
    lags: int | None = None,
    dim: Hashable | None = None,
    nan_policy: str = "propagate",
    min_rows: int | None = None,
    keep: Iterable[str] | None = None,
    on_status: str = "warn",
    device: str | None = None,
    progress: bool | None = None,
) -> Plan[GLMFit]:
    """Fit a batch of generalised linear models by maximum likelihood.

    Parameters
    ----------
    X : (..., n, p) array
        The designs. No intercept is added. Leading axes of all the arrays broadcast to the batch shape.
    y : (..., n) array, or a sparse (B, n) matrix
        The responses, with the rows last. For the binomial they are proportions.
    family : str or `families.Family`
        The name of a family in `gpuaurora.families`, such as ``"binomial"``, ``"poisson"`` or ``"negative_binomial"``,
        whose theta is then estimated for each model. A fixed theta, and Tweedie's family, need the object itself.
    link : str or `links.Link`, optional
        The name of a link in `gpuaurora.links`, such as ``"log"`` or ``"probit"``. The default is as in R.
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
    dispersion : float or "estimate", optional
        A number fixes it, and tests are normal and chi-squared. ``"estimate"`` takes Pearson's chi-squared over
        `df_resid`, and tests are t and F. By default it is 1 for the binomial, Poisson and a fixed theta; estimated,
        but at least 1, where theta is estimated; and estimated for the other families.
    firth : bool or "fallback"
        Whether to penalise the likelihood by Jeffreys' prior, which keeps the estimates finite under separation. It
        serves the binomial's logit link and Poisson's log link. ``"fallback"`` penalises only the models that would be
        ``SEPARATED``. `GLMFit.firth` marks the penalised models.
    over, cov_type, cluster, lags, dim, nan_policy, min_rows, keep, on_status, device, progress
        As in `lstsq`.

    Returns
    -------
    GLMFit
        In the library and on the device of the inputs, or lazy, as for `lstsq`.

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
    rule, given = _dispersion(dispersion)
    penalises, falls_back = _firth(firth, chosen, mean.name, rule, cov_type)
    common = check_common_options(GLMFit, nan_policy, keep, on_status, device, progress)
    common = for_layout(common, GLMFit, over, *["theta"] * isinstance(chosen, families.NegativeBinomial))
    if firth and over is not None and over.discounts:
        raise ValueError("Firth's penalty takes weights for numbers of trials, which those of a halflife are not")
    if isinstance(chosen._distribution, BinomialDistribution) and np.shape(y)[-1:] == (2,) != np.shape(X)[-2:-1]:
        raise ValueError("y has two columns: pass the proportion of successes as y, and the trials as weights")
    rows = as_rows(X, y, weights, nan_policy == "omit", offset)
    most_steps = whole_number("max_iter", max_iter, 1)
    lags = check_dependence(rows, over, cov_type, cluster, lags)
    tol, min_rows = tolerance(tol), max(check_min_rows(min_rows, over, rows.p), lags + 1)
    limits = IrlsControl(most_steps, tol, min_rows, start is not None, given)
    if start is not None:
        rows.start = as_array(start, "start")
    if getattr(chosen, "theta", None) is not None:
        rows.theta = as_array(chosen.theta, "theta")[..., None]
    if over is None and rows.inputs():
        rows.batch = _batch_with_inputs(rows, rows.batch, rows.p)

    def check_models(models: Rows, batch: Shape, p: int) -> None:
        if _batch_with_inputs(models, batch, p) != batch:
            raise ValueError(f"start and theta must be the same for all models, or have the batch shape {batch}")

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        return prepare_generalised(backend, rows, options)

    estimates_theta = isinstance(chosen, families.NegativeBinomial) and chosen.theta is None
    scheme = Scheme(
        chosen._distribution, mean, offset is not None, estimates_theta, chosen_dispersion=rule, firth=penalises
    )
    if firth and common.keep is not None and "firth" not in common.keep:  # `lr_test` would be wrong without it
        common = common._replace(keep=(*common.keep, "firth"))
    wants_null = common.keep is None or "null_deviance" in common.keep
    options = GeneralisedOptions(scheme, limits, cov_type, lags, wants_null, falls_back)
    effort = 40.0 if estimates_theta else 20.0 if penalises else 6.0  # rough costs, for choosing a device
    facts = {"cov_type": cov_type, "family": chosen.name, "_scheme": scheme, "_weighted": weights is not None}
    facts |= {"_given_dispersion": given, "_may_penalise": bool(firth)}
    return Plan(GLMFit, rows, common, prepare, facts, effort, over, min_rows, check_models=check_models)
