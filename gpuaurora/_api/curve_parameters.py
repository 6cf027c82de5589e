"""Checks the names, the start and the bounds of a curve's parameters, and matches them by their labels."""

import inspect
from collections.abc import Callable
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


def parameter_names(model: Callable[..., Any], p0: Any) -> tuple[str, ...]:
    """The names of the model's parameters, which p0 must have a value for each of."""
    shape = _shape_of_start(_terms_last(p0))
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
    if not set(labels) & set(names):
        return values
    if len(labels) != len(names) or set(labels) != set(names):
        raise ValueError(f"{what} is labelled {labels!r:.200}, but the model's parameters are {list(names)!r:.200}")
    return values[list(names)] if is_pandas else values.sel({values.dims[-1]: list(names)})


def as_bounds(bounds: Any, p: int) -> tuple[Any, Any]:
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


def check_models(models: Rows, batch: Shape, _: int) -> None:
    if _batch_with_inputs(models, batch) != batch:
        raise ValueError(f"p0 and bounds must be the same for all models, or have the batch shape {batch}")


def in_order(values: Any, what: str, names: tuple[str, ...], over: Layout | None) -> Any:
    """A start or a bound, with its parameters in the model's order, and its groups in theirs."""
    return _by_group(_by_name(_terms_last(values), names, what), over, what)


def attach(rows: Rows, names: tuple[str, ...], over: Layout | None, p0: Any, lower: Any, upper: Any) -> None:
    """Check the start and the bounds, and make them inputs of `rows`, whose batch they may widen."""
    given = {"p0": p0, "lower": lower, "upper": upper}
    rows.start, rows.lower, rows.upper = (_for_parameters(each, what, len(names)) for what, each in given.items())
    _check_shared_inputs(rows, names)
    if over is None:
        rows.batch = _batch_with_inputs(rows, rows.batch)
