"""Checks the names, the start and the bounds of a curve's parameters, and matches them by their labels."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, broadcast_batch
from gpuaurora._batch.axes import is_default, kind_of
from gpuaurora._batch.lazy import computed
from gpuaurora._batch.rows import Rows
from gpuaurora._device.choice import destination_of
from gpuaurora._device.host import to_host
from gpuaurora._layouts.base import Layout
from gpuaurora._layouts.groups import Groups
from gpuaurora._layouts.labels import sort_rows
from gpuaurora._types import ArrayLike, Shape

MOST_PARAMETERS = 64


def _signature(model: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(model)
    except ValueError:  # it is not written in Python
        return None


def parameter_names(model: Callable[..., Any], p0: Any) -> tuple[str, ...]:
    """The names of the model's parameters, which p0 must have a value for each of."""
    shape = _shape_of_start(p0)
    p = shape[-1] if shape else 1
    if not 0 < p <= MOST_PARAMETERS:
        raise ValueError(f"p0 has shape {shape}, but its last axis must be from 1 to {MOST_PARAMETERS} parameters")
    if (signature := _signature(model)) is None:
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


def terms_last(values: Any, what: str, model: Callable[..., Any], data_dims: set[Any]) -> Any:
    """An xarray start or bound as an array that ends with the parameters. `data_dims` are those of x and y."""
    if hasattr(type(values), "to_dataarray"):  # a Dataset
        values = values.to_dataarray("term")
    if kind_of(values) != "xarray" or not values.ndim:
        return values
    own = [dim for dim in values.dims if dim not in data_dims]
    names = list(getattr(_signature(model), "parameters", ()))[1:]
    named = [dim for dim in own if dim == "term" or set(names).intersection(values.indexes.get(dim, ()))]
    if own:
        return values.transpose(..., (named or own)[-1])
    if len(names) == 1:
        return values.expand_dims("term", -1)
    raise ValueError(
        f"{what} lies along {values.dims}, as the data do, and has no dimension for the parameters: pass an "
        "xr.Dataset with a variable for each parameter, which may be a map or a number"
    )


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
    if p0 is None:
        raise TypeError("p0 has no default: give a start for each of the model's parameters, near its likely value")
    if isinstance(p0, dict):
        raise TypeError(
            "p0 must be an array in the order of the model's parameters, or to match by name, pd.Series(p0)"
        )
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
    is_by_position = labels == list(range(len(labels))) or len(labels) == 1 == values.ndim - 1
    if is_by_position and not set(labels) & set(names):
        return values
    if len(labels) != len(names) or set(labels) != set(names):
        raise ValueError(
            f"{what} is labelled {labels!r:.200}, but the model's parameters are {list(names)!r:.200}. To match by "
            "position, pass an array; for each model's own values, a table with a column for each parameter"
        )
    return values[list(names)] if is_pandas else values.sel({values.dims[-1]: list(names)})


def _filled(bound: Any, default: float) -> Any:
    """None means no bound."""
    if isinstance(bound, list | tuple):
        return [_filled(each, default) if each is None or isinstance(each, list | tuple) else each for each in bound]
    return default if bound is None else bound


def _check_not_pairs(bounds: Any, p0: Any) -> None:
    """With two parameters, a (lower, upper) for each has the shape of the bounds. The start tells which was meant."""
    if not all(isinstance(each, list | tuple | np.ndarray) and np.shape(each) == (2,) for each in bounds):
        return
    as_given, as_pairs = (
        np.array([_filled(lower, -np.inf), _filled(upper, np.inf)], float)
        for lower, upper in (bounds, zip(*bounds, strict=True))
    )
    if not (as_pairs[0] <= as_pairs[1]).all() or np.array_equal(as_given, as_pairs):
        return
    is_at_hand = isinstance(p0, list | tuple | np.ndarray) or kind_of(p0) == "pandas"
    start = np.asarray(p0, float) if is_at_hand else np.full(2, np.nan)
    is_outside, is_outside_pairs = (((start < low) | (start > high)).any() for low, high in (as_given, as_pairs))
    is_typed_as_pairs = isinstance(bounds, list) and all(isinstance(each, tuple) for each in bounds)
    if sum([is_typed_as_pairs, bool(is_outside), not is_outside_pairs]) >= 2:
        raise ValueError(
            f"bounds={bounds} looks like a pair for each parameter, which would be tuple(zip(*bounds)) here. If it is "
            "(lower, upper), pass a tuple, and a p0 that is within it"
        )


def as_bounds(bounds: Any, p: int, p0: Any) -> tuple[Any, Any]:
    bounds = (None, None) if bounds is None else (bounds.lb, bounds.ub) if hasattr(bounds, "lb") else bounds
    if not hasattr(bounds, "__len__") or isinstance(bounds, str | Mapping) or len(bounds) != 2:
        raise ValueError(f"bounds must be (lower, upper), each a number or one for each parameter; not {bounds!r:.80}")
    if p == 2:
        _check_not_pairs(bounds, p0)
    lower, upper = bounds
    return _filled(lower, -np.inf), _filled(upper, np.inf)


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


def check_models(models: Rows, batch: Shape, _: int) -> None:
    if _batch_with_inputs(models, batch) != batch:
        raise ValueError(f"p0 and bounds must be the same for all models, or have the batch shape {batch}")


def in_order(values: Any, what: str, names: tuple[str, ...], over: Layout | None) -> Any:
    """A start or a bound, with its parameters in the model's order, and its groups in theirs."""
    return _by_group(_by_name(values, names, what), over, what)


def attach(rows: Rows, names: tuple[str, ...], over: Layout | None, p0: Any, lower: Any, upper: Any) -> None:
    """Check the start and the bounds, and make them inputs of `rows`, whose batch they may widen."""
    given = {"p0": p0, "lower": lower, "upper": upper}
    rows.start, rows.lower, rows.upper = (_for_parameters(each, what, len(names)) for what, each in given.items())
    _check_shared_inputs(rows, names)
    if over is None:
        rows.batch = _batch_with_inputs(rows, rows.batch)
