"""Runs a call on its aligned arguments, and leaves their labels with its result."""

import inspect
import itertools
from collections.abc import Callable, Hashable
from typing import Any

import numpy as np

from gpuaurora._batch.axes import Axis, has_names
from gpuaurora._interop.labelled.alignment import AxisOrder, align, choose_terms, in_order
from gpuaurora._interop.labelled.arguments import (
    RANK,
    Argument,
    is_holder,
    labelled_arguments,
    normalise_shapes,
    parameters,
    rebuilt,
)
from gpuaurora._interop.labelled.coordinates import gather, with_dimensions
from gpuaurora._interop.labelled.dimensions import label_axes
from gpuaurora._interop.labelled.kept import Axes, Dimensions
from gpuaurora._interop.labelled.time_order import check_coordinate, is_serial, warn_unless_in_time_order
from gpuaurora._interop.precision import as_design


def _index_of_mask(fit: Any, mask: Any) -> tuple[Any, ...]:
    """The index that puts a boolean DataArray on the fit's dimensions of the same names, aligned with them."""
    axes = getattr(fit, "_axes", None)
    if not (axes and has_names(mask) and mask.dtype == bool):
        return (mask,)
    dims = {key.axis: key.dim for key in axes.all_keys if key.axis is not None and key.dim in mask.dims}
    if len(dims) != mask.ndim:
        return (mask,)
    own = [dims[axis] for axis in sorted(dims)]
    if max(dims) - min(dims) >= len(dims):
        raise ValueError(
            f"the mask's dimensions {mask.dims} are not adjacent in the fit: broadcast it to those between"
        )
    each = Argument("the mask", mask, mask.transpose(*own), own)
    align([each], axes.labels, {})
    return *[slice(None)] * min(dims), each.value


def _keep_labels(fit: Any, labels: dict[Hashable, Any], dims: Dimensions, given: dict[str, Any], coords: Any) -> None:
    over, calendar = given.get("over"), fit._axes and fit._axes.calendar
    rows = labels.get(Axis.ROWS) if _has_rows(given) else None
    axes = Axes.of(fit.shape, labels, dims, over, row_labels=rows, coords=coords, calendar=calendar)
    tie = getattr(fit, "_wrapping", None)
    for each in (fit, tie.plain) if tie else (fit,):
        each._axes = axes


def _has_rows(given: dict[str, Any]) -> bool:
    """Whether the fit has results for each row: its windows, or a spline's fitted values."""
    return ("x" in given and "p0" not in given) or getattr(given.get("over"), "overlapping", False)


def by_labels(function: Callable[..., Any], run: Callable[..., Any], args: tuple, kwargs: dict, fit: Any) -> Any:
    """Align the arguments of `function`, with each other and with `fit` for a method, and call `run` on them."""
    positions = parameters(function)[: len(args)]
    if "data" in (given := dict(zip(positions, args, strict=False)) | kwargs):  # a formula has yet to make X of it
        return run(*args, **kwargs)
    given = normalise_shapes(given, fit)
    args, kwargs = (*map(given.get, positions), *args[len(positions) :]), {name: given[name] for name in kwargs}
    direct = labelled_arguments(given)
    held = {name: labelled_arguments(value._made_from) for name, value in given.items() if is_holder(value)}
    arguments = sorted(itertools.chain(direct, *held.values()), key=lambda each: RANK[each.name])
    if function.__name__ == "_select" and len(args) == 2:
        return run(args[0], *_index_of_mask(*args))
    dim = given.get("dim")
    if (not arguments and dim is None) or ("self" in given and fit is None):
        return run(*args, **kwargs)
    if not isinstance(dim, Hashable):
        raise TypeError(f"dim must be the name of one dimension, not {dim!r:.60}; to fit along several, stack them")

    axes: Axes = getattr(fit, "_axes", None) or Axes({})
    over = given.get("over")
    ragged = getattr(over, "ragged", False)
    windows = axes.has_windows or getattr(over, "overlapping", False)
    scanned = len(fit.shape) == 2 and axes.scanned if fit else bool(over) and not ragged
    known = axes.dimensions if dim is None else Dimensions(rows=dim, stated=True)
    dims = label_axes(arguments, given, known, axes.labels, ragged=ragged, windows=windows, scanned=scanned)
    first, of_fit = arguments[0], axes.labels
    if first.name in ("X", "X_new") and first.axes[-1:] == [Axis.TERMS]:
        choose_terms(first, axes, given.get("columns") is None)
    if first.name == "L" and getattr(fit, "_caption", None):  # a formula named the terms
        of_fit = {Axis.TERMS: tuple(fit.names)}
    labels = align(arguments, of_fit, given)
    if first.name == "X" and hasattr(type(first.value), "columns") and "over" in inspect.signature(function).parameters:
        first.value = as_design(first.value)
    given |= {each.name: each.value for each in direct} | {
        name: rebuilt(given[name], own) for name, own in held.items()
    }
    coords = None
    if fit is None:
        coords = gather(arguments, (dims.traits, *dims.models, *[dims.rows] * _has_rows(given)), dims.rows)
        if dims.stated or (dims.rows is not None and is_serial(given)):
            check_coordinate(labels.get(Axis.ROWS), dims.rows, given)

    # Groups and windows identify rows by position. So put the rows in the fit's order, and the result back in the
    # caller's.
    order = None
    if Axis.ROWS in of_fit and Axis.ROWS in labels and given.get("groups") is None:
        order = AxisOrder(Axis.ROWS, of_fit[Axis.ROWS]).places(first, labels[Axis.ROWS])
    if order is not None:
        given = {name: in_order(value, name, order) for name, value in given.items()}
    result = run(*map(given.get, positions), *args[len(positions) :], **{name: given[name] for name in kwargs})
    if fit is None and hasattr(result, "_axes"):
        own = {axis: own for axis, own in labels.items() if axis is not Axis.TERMS or first.name == "X"}
        _keep_labels(result, own, dims, given, coords)
        if windows and Axis.ROWS in labels:
            given["over"]._warn_of_disorder(labels[Axis.ROWS])
        elif is_serial(given) and not ragged and "order" not in given:
            warn_unless_in_time_order(labels.get(Axis.ROWS))
    result = result if order is None else result[..., np.argsort(order)]
    return with_dimensions(result, arguments, dims, axes) if axes.dimensions.stated else result
