"""The public call for nonlinear models."""

from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial, wraps
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from gpuaurora import families
from gpuaurora._api.curve_parameters import as_bounds, attach, check_models, in_order, parameter_names, terms_last
from gpuaurora._api.fitting_call import fitting_call
from gpuaurora._batch.arguments import as_rows, one_of, tolerance, whole_number
from gpuaurora._batch.axes import kind_of, labels_of
from gpuaurora._batch.predictors import is_several, spread
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import COV_TYPES
from gpuaurora._curves.columns import as_columns, check_rows
from gpuaurora._curves.fit import fit_curves
from gpuaurora._curves.state import Control, Curve, curve_schemas
from gpuaurora._device.backend import Backend
from gpuaurora._execution.chunk_size import ChunkSize, regression_chunk_size
from gpuaurora._execution.plan import FitChunk, Plan, check_common_options, check_min_rows, for_layout
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.base import Layout
from gpuaurora._results.curve import CurveFit
from gpuaurora._status import Status
from gpuaurora._trace.formula import Formula, record
from gpuaurora._types import ArrayLike, Shape

_FAMILIES = {kind.name: kind for kind in (families.Gaussian, families.Poisson)}
_EFFORT = 25.0  # for each parameter: a rough cost, for choosing a device
_ADVICE = {
    Status.RANK_DEFICIENT: "fit.aliased marks the parameters that the data do not determine. They may have "
    "had no effect at p0, as happens at 0, or have run towards infinity: try another p0, or bounds",
    Status.INVALID_DATA: 'look for NaN (nan_policy="omit" drops those rows), infinity, negative weights or counts, '
    "crossed bounds, y beyond 1e100 or 1e-100, and a p0 at which the curve or its slope is not finite, or at which a "
    "count's mean is not positive",
    Status.NOT_CONVERGED: "no minimum was reached: try another p0, or bounds where a parameter runs away "
    "or the mean of counts would be negative",
}
_SCIPY_OPTIONS = {
    "sigma": "pass weights=1 / sigma**2",
    "absolute_sigma": "pass weights=1 / sigma**2, and read fit.cov_unscaled",
    "jac": "the model is differentiated exactly",
    "method": "the search is Levenberg and Marquardt's, with or without bounds",
    "check_finite": "see nan_policy",
    "full_output": "the fit has status, n_iter and residuals",
    **dict.fromkeys(("maxfev", "max_nfev"), "pass max_iter"),
    **dict.fromkeys(("ftol", "xtol", "gtol"), "pass tol, which is in standard errors"),
    **dict.fromkeys(("loss", "f_scale"), "for another loss, use ga.optimization"),
    **dict.fromkeys(("xdata", "ydata", "f"), "its first arguments are model, x and y"),
}
Arguments = ParamSpec("Arguments")


class Traced(NamedTuple):
    """All that is kept of the caller's function."""

    curve: Curve
    names: tuple[str, ...]
    family: str


def _without_column_axis(values: Any) -> Any:
    """A frame of one column is a vector."""
    if kind_of(values) not in ("pandas", "table") or values.shape[1:] != (1,) or len(values) == 1:
        return values
    return values.iloc[:, 0] if kind_of(values) == "pandas" else values[labels_of(values)[1][0]]


def _check_shapes(x: Shape, y: Shape) -> None:
    if len(x) == 2 and x[0] > x[1] == 1 and x in (y[-2:], (*y, 1)):
        hint = ": flatten each column by ravel()"
    elif y[-1:] == x[-1:]:
        return
    elif y and y[-1:] == x[-2:-1]:
        hint = ": for several predictors, pass a tuple of arrays, x=(x0, x1)"
    else:
        hint = ": pass y.T" if y[:1] == x[-1:] else ""
    raise ValueError(f"x has shape {x} and y has {y}, but each must end with the rows{hint}")


def _chunk_size(backend: Backend, rows: Rows, over: Layout | None, p: int) -> ChunkSize:
    """That of a regression, with room for each model's search."""
    usual, doubles = regression_chunk_size(backend, rows, over, False, False, False), 2 * curve_schemas(p).search.size
    room = (1 if backend.copies_rows else 4) * backend.scratch_size // doubles
    return usual._replace(doubles=usual.doubles + doubles, models=min(usual.models, max(room, backend.least_jobs(p))))


@any_library
@fitting_call
def fit_traced(
    model: Traced,
    x: ArrayLike,
    y: ArrayLike,
    p0: ArrayLike,
    lower: ArrayLike,
    upper: ArrayLike,
    weights: ArrayLike | None,
    over: Layout | None,
    max_iter: int,
    tol: float,
    cov_type: str,
    nan_policy: str,
    min_rows: int | None,
    keep: Iterable[str] | None,
    on_status: str,
    device: str | None,
    progress: bool | None,
    dim: Any = None,
    **predictors: ArrayLike,
) -> Plan[CurveFit]:
    """`curve_fit`, once its model has been traced, and each array is an argument of its own."""
    curve, p = model.curve, len(model.names)
    one_of("cov_type", cov_type, [name for name in COV_TYPES if name not in ("cluster", "HAC")])
    if isinstance(over, Layout) and not over.ragged:
        raise ValueError("a curve has no columns to scan: give each model its own predictor, as x=(x0, columns)")
    if isinstance(over, Layout) and over.discounts:
        raise ValueError(
            "a curve's standard errors take weights for precisions, which those of a halflife are not: use a window"
        )
    common = for_layout(check_common_options(CurveFit, nan_policy, keep, on_status, device, progress), CurveFit, over)
    X = as_columns([x, *predictors.values()], "x")
    _check_shapes(X.shape[:-1], tuple(np.shape(y)))
    if weights is not None:
        check_rows(tuple(np.shape(weights)), "weights", X.shape[:-1])
    rows = as_rows(X, y, weights, nan_policy == "omit")
    attach(rows, model.names, over, p0, lower, upper)
    min_rows = check_min_rows(min_rows, over, p)
    control = Control(whole_number("max_iter", max_iter, 1), tolerance(tol), min_rows, model.family == "poisson")

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        return lambda chunk: fit_curves(backend, chunk, curve, control, cov_type)

    facts: dict[str, Any] = {"cov_type": cov_type, "family": model.family, "_curve": curve, "_names": model.names}
    facts["_weighted"] = weights is not None
    plan = Plan(CurveFit, rows, common, prepare, facts, _EFFORT * p / rows.p, over, min_rows, parameters=p)
    return replace(plan, chunk_size=partial(_chunk_size, over=over, p=p), check_models=check_models, advice=_ADVICE)


def _translates_scipy(call: Callable[Arguments, CurveFit]) -> Callable[Arguments, CurveFit]:
    @wraps(call)
    def checked(*args: Arguments.args, **options: Arguments.kwargs) -> CurveFit:
        if found := [f"no {name}=: {_SCIPY_OPTIONS[name]}" for name in options if name in _SCIPY_OPTIONS]:
            raise TypeError(f"unlike SciPy's, this curve_fit has {'; and '.join(found)}")
        return call(*args, **options)

    return checked


def _recorded(model: Callable[..., Any], x: Any, p: int) -> tuple[Formula, tuple[float, ...]]:
    if not is_several(x):
        return record(model, None, p)
    as_given, scalars = getattr(x, "_make", tuple), [k for k, each in enumerate(x) if not np.ndim(each)]
    return record(lambda own, *parameters: model(as_given(own), *parameters), len(x), p, scalars)


@_translates_scipy
def curve_fit(
    model: Callable[..., Any],
    x: ArrayLike | tuple[ArrayLike, ...],
    y: ArrayLike,
    p0: ArrayLike,
    *,
    weights: ArrayLike | None = None,
    bounds: tuple[ArrayLike, ArrayLike] | None = None,
    family: str | families.Family = "gaussian",
    over: Layout | None = None,
    max_iter: int = 1000,
    tol: float = 1e-8,
    cov_type: str = "nonrobust",
    dim: Any = None,
    nan_policy: str = "propagate",
    min_rows: int | None = None,
    keep: Iterable[str] | None = None,
    on_status: str = "warn",
    device: str | None = None,
    progress: bool | None = None,
) -> CurveFit:
    """Fit a nonlinear model to each of a batch of data sets, by least squares or Poisson likelihood.

    Parameters
    ----------
    model : function
        ``model(x, a, b, ...)`` gives the curve, by operators, ``np.where`` and the usual functions of NumPy and
        ``scipy.special``. It is called once, to be differentiated and compiled. Its parameters name the results.
    x : (..., n) array, or a tuple of them
        The predictor, with the rows last. A tuple, whose arrays broadcast, reaches the model as a tuple.
    y : (..., n) array, or a sparse (B, n) matrix
        The responses. Leading axes of all the arrays broadcast to the batch shape.
    p0 : (..., p) array
        Where the search starts. A value outside its bounds moves to the nearer one.
    weights : (..., n) array, optional
        Precision weights: ``1 / sigma**2``.
    bounds : (lower, upper), optional
        Each is a number or a ``(..., p)`` array, and None is no bound. Equal bounds fix a parameter.
    family : {"gaussian", "poisson"}
        Least squares, or the Poisson likelihood of counts, with the model as their mean.
    over : Groups or Rolling, optional
        A model for each group or window of a long table.
    max_iter : int
        The most steps for each model, counting those that are rejected.
    tol : float
        Bounds the remaining error of each parameter, in standard errors, down to rounding.
    cov_type : {"nonrobust", "HC0", "HC1", "HC2", "HC3"}
        As in `lstsq`, with the Jacobian as the design.
    dim, nan_policy, min_rows, keep, on_status, device, progress
        As in `lstsq`.

    Returns
    -------
    CurveFit
        In the library and on the device of the inputs, or lazy, as for `lstsq`.

    Examples
    --------
    >>> import numpy as np
    >>> import gpuaurora as ga
    >>> fit = ga.curve_fit(lambda t, size, rate: size * np.exp(-rate * t), [0, 1, 2, 3], [8, 4, 2, 1], [1, 1])
    >>> fit.names, fit.coef.round(4)
    (['size', 'rate'], array([8.    , 0.6931]))
    """
    if not callable(model):
        raise TypeError(f"model must be a function, model(x, a, b, ...), and comes first; not {model!r:.60}")
    name: Any = family.lower() if isinstance(family, str) else getattr(family, "name", family)
    one_of("family", name, _FAMILIES)
    dims = {dim for each in (*(x if is_several(x) else [x]), y) if kind_of(each) == "xarray" for dim in each.dims}
    p0 = terms_last(p0, "p0", model, dims)
    names, (y, weights) = parameter_names(model, p0), map(_without_column_axis, (y, weights))
    predictors = spread(x if is_several(x) else (_without_column_axis(x),), "x")
    curve = Curve(*_recorded(model, x, len(names)), _FAMILIES[name]()._distribution)
    p0 = in_order(p0, "p0", names, over)
    limits = zip(("lower", "upper"), as_bounds(bounds, len(names), p0), strict=True)
    return fit_traced(
        model=Traced(curve, names, name),
        **predictors,
        y=y,
        p0=p0,
        **{what: in_order(terms_last(values, what, model, dims), what, names, over) for what, values in limits},
        weights=weights,
        over=over,
        max_iter=max_iter,
        tol=tol,
        cov_type=cov_type,
        dim=dim,
        nan_policy=nan_policy,
        min_rows=min_rows,
        keep=keep,
        on_status=on_status,
        device=device,
        progress=progress,
    )
