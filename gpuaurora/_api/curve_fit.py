"""The public call for nonlinear models."""

import inspect
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuaurora import families
from gpuaurora._api.fitting_call import fitting_call
from gpuaurora._batch.arguments import as_array, as_rows, broadcast_batch, one_of, tolerance, whole_number
from gpuaurora._batch.axes import is_default, kind_of
from gpuaurora._batch.lazy import computed
from gpuaurora._batch.predictors import is_several, spread
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import COV_TYPES
from gpuaurora._curves.columns import as_columns
from gpuaurora._curves.fit import fit_curves
from gpuaurora._curves.state import Control, Curve, curve_schemas
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._device.host import to_host
from gpuaurora._execution.chunk_size import ChunkSize, regression_chunk_size
from gpuaurora._execution.plan import FitChunk, Plan, check_common_options, check_min_rows, for_layout
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.base import Layout
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import sort_rows
from gpuaurora._results.curve import CurveFit
from gpuaurora._status import Status
from gpuaurora._trace.formula import record
from gpuaurora._types import ArrayLike, Shape

MOST_PARAMETERS = 64
_FAMILIES = {kind.name: kind for kind in (families.Gaussian, families.Poisson)}
_EFFORT = 25.0  # for each parameter: a rough cost, for choosing a device
_ADVICE = {
    Status.RANK_DEFICIENT: "fit.aliased marks the parameters that the data do not determine, or that had no "
    "effect at p0, as happens at 0",
    Status.INVALID_DATA: 'look for NaN (nan_policy="omit" drops those rows), infinity, negative weights or counts, '
    "crossed bounds, y beyond 1e100 or 1e-100, and a p0 at which the curve or its slope is not finite, or at which a "
    "count's mean is not positive",
    Status.NOT_CONVERGED: "no minimum was reached: try another p0, or bounds where a parameter runs away",
}


class Traced(NamedTuple):
    """All that is kept of the caller's function."""

    curve: Curve
    names: tuple[str, ...]
    family: str


def _names(model: Callable[..., Any], shape: Shape) -> tuple[str, ...]:
    """The names of the model's parameters, for a p0 of this shape."""
    p = shape[-1] if shape else 1
    if not 0 < p <= MOST_PARAMETERS:
        raise ValueError(f"p0 has shape {shape}, but its last axis must be from 1 to {MOST_PARAMETERS} parameters")
    try:
        signature = inspect.signature(model)
    except ValueError:  # it is not written in Python
        return tuple(f"p{j}" for j in range(p))
    try:
        bound = signature.bind(*range(p + 1)).arguments
    except TypeError:
        raise ValueError(
            f"p0 has shape {shape}, so the model would get x and {p} parameters, but it takes {signature}: give a "
            "value for each parameter, along the last axis of p0"
        ) from None
    names = [
        [f"{name}{j}" for j in range(len(own))] if isinstance(own, tuple) else [name] for name, own in bound.items()
    ]
    return tuple(name for own in names for name in own)[1:]


def _terms_last(values: Any) -> Any:
    return values.transpose(..., "term") if kind_of(values) == "xarray" and "term" in values.dims else values


def _by_group(values: Any, over: Layout | None, what: str) -> Any:
    """A table with a labelled row for each group, in the order of the groups."""
    if not isinstance(over, Groups) or kind_of(values) not in ("pandas", "xarray") or values.ndim != 2:
        return values
    table = values if kind_of(values) == "pandas" else values.to_pandas()
    if is_default(table.index):
        return values
    groups = to_host(sort_rows(destination_of(()), getattr(over._wrapping, "plain", over)._labels).distinct)
    if not table.index.is_unique or (order := table.index.get_indexer(list(groups))).min(initial=0) < 0:
        raise ValueError(
            f"{what} needs one row with the label of each group, such as {groups[:3].tolist()}; or pass "
            f"np.asarray({what}), with the groups in sorted order"
        )
    return table.iloc[order]


def _shape_of_start(p0: ArrayLike) -> Shape:
    try:
        return tuple(np.shape(p0))
    except ValueError:
        raise ValueError(
            "p0 mixes numbers and arrays: for a start of each model's own, pass "
            "np.stack(np.broadcast_arrays(a, b, ...), axis=-1)"
        ) from None


def _by_name(values: Any, names: tuple[str, ...], what: str) -> Any:
    """A start or a bound, with the parameters in the model's order if it has their names."""
    if not np.ndim(values):
        return float(as_array(values, what))
    if kind_of(values) not in ("pandas", "xarray"):
        return computed(values) if np.ndim(values) == 1 else values
    is_pandas = kind_of(values) == "pandas"
    labels = list(values.axes[-1] if is_pandas else values.indexes.get(values.dims[-1], ()))
    if not set(labels) & set(names):
        return values
    if len(labels) != len(names) or set(labels) != set(names):
        raise ValueError(f"{what} is labelled {labels!r:.200}, but the model's parameters are {list(names)!r:.200}")
    return values[list(names)] if is_pandas else values.sel({values.dims[-1]: list(names)})


def _bounds(bounds: Any, p: int) -> tuple[Any, Any]:
    bounds = (None, None) if bounds is None else (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if not hasattr(bounds, "__len__") or isinstance(bounds, str | dict) or len(bounds) != 2:
        raise ValueError(f"bounds must be (lower, upper), each a number or one for each parameter; not {bounds!r:.80}")
    lower, upper = bounds
    is_pairs = (
        p == 2 and isinstance(bounds, list) and all(isinstance(each, tuple) and len(each) == 2 for each in bounds)
    )
    if is_pairs and any(low == high for low, high in zip(lower, upper, strict=True)):
        raise ValueError(
            f"bounds={bounds} looks like a pair for each parameter, which would be tuple(zip(*bounds)) here. If it is "
            "(lower, upper), and fixes a parameter, pass a tuple"
        )
    return -np.inf if lower is None else lower, np.inf if upper is None else upper


def _check_shared_inputs(rows: Rows, names: tuple[str, ...]) -> None:
    """A start or bounds that all models share are arguments, and raise. A model's own are data, and set its status."""
    start, lower, upper = (each if each.ndim == 1 and isinstance(each, np.ndarray) else None for each in _inputs(rows))
    if start is not None and np.isnan(start).any():
        raise ValueError(f"p0 must be a number for each parameter, but is {start}")
    if lower is not None and upper is not None:
        for name, low, high in zip(names, lower, upper, strict=True):
            if not (low <= high and low < np.inf and high > -np.inf):
                raise ValueError(
                    f"the bounds of {name} are {low:g} and {high:g}: give bounds=(lower, upper), with -np.inf and "
                    "np.inf where there is none"
                )


def _inputs(rows: Rows) -> tuple[Any, Any, Any]:
    return rows.start, rows.lower, rows.upper


def _for_parameters(values: ArrayLike, name: str, p: int) -> Any:
    array = as_array(values, name)
    if array.shape[-1:] not in ((), (1,), (p,)):
        raise ValueError(f"{name} has shape {array.shape}, but must be a number, or end with the {p} parameters")
    return array.reshape(1).repeat(p) if not array.ndim else array if array.shape[-1] == p else array.repeat(p, axis=-1)


def _batch_with_inputs(rows: Rows, batch: Shape) -> Shape:
    inputs = {name: (each, 1) for name, each in zip(("p0", "lower", "upper"), _inputs(rows), strict=True)}
    return broadcast_batch(**{"the models": (np.broadcast_to(0, batch), 0)}, **inputs)


def _check_models(models: Rows, batch: Shape, _: int) -> None:
    if _batch_with_inputs(models, batch) != batch:
        raise ValueError(f"p0 and bounds must be the same for all models, or have the batch shape {batch}")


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
    X, shape = as_columns([x, *predictors.values()], "x"), np.shape(y)
    if shape[-1:] != X.shape[-2:-1]:
        hint = ": pass y.T" if shape[:1] == X.shape[-2:-1] else ""
        hint = (
            ": for several predictors, pass a tuple of arrays, x=(x0, x1)"
            if shape[-1:] == X.shape[-3:-2] and shape
            else hint
        )
        raise ValueError(f"x has shape {X.shape[:-1]} and y has {tuple(shape)}, but each must end with the rows{hint}")
    rows = as_rows(X, y, weights, nan_policy == "omit")
    rows.start, rows.lower, rows.upper = map(
        partial(_for_parameters, p=p), (p0, lower, upper), ("p0", "lower", "upper")
    )
    _check_shared_inputs(rows, model.names)
    if over is None:
        rows.batch = _batch_with_inputs(rows, rows.batch)
    min_rows = check_min_rows(min_rows, over, p)
    control = Control(whole_number("max_iter", max_iter, 1), tolerance(tol), min_rows, model.family == "poisson")

    def prepare(backend: Backend, rows: Rows, shares_design: bool) -> FitChunk:
        return lambda chunk: fit_curves(backend, chunk, curve, control, cov_type)

    facts: dict[str, Any] = {"cov_type": cov_type, "family": model.family, "_curve": curve, "_names": model.names}
    facts["_weighted"] = weights is not None
    plan = Plan(CurveFit, rows, common, prepare, facts, _EFFORT * p / rows.p, over, min_rows, parameters=p)
    return replace(plan, chunk_size=partial(_chunk_size, over=over, p=p), check_models=_check_models, advice=_ADVICE)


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
        Each is a number or a ``(..., p)`` array. Equal bounds fix a parameter.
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
    if isinstance(p0, dict):
        raise TypeError(
            "p0 must be an array in the order of the model's parameters, or to match by name, pd.Series(p0)"
        )
    if not callable(model):
        raise TypeError(f"model must be a function, model(x, a, b, ...), and comes first; not {model!r:.60}")
    name: Any = family.lower() if isinstance(family, str) else getattr(family, "name", family)
    one_of("family", name, _FAMILIES)
    names = _names(model, _shape_of_start(_terms_last(p0)))
    predictors = spread(x if is_several(x) else (x,), "x")
    curve = Curve(*record(model, len(x) if is_several(x) else None, len(names)), _FAMILIES[name]()._distribution)
    inputs = {"p0": p0} | dict(zip(("lower", "upper"), _bounds(bounds, len(names)), strict=True))
    return fit_traced(
        model=Traced(curve, names, name),
        **predictors,
        y=y,
        **{what: _by_group(_by_name(_terms_last(values), names, what), over, what) for what, values in inputs.items()},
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
