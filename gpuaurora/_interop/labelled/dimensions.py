"""Finds which dimensions of xarray's arrays are the models, the rows and the terms, and puts them in that order."""

import warnings
from collections.abc import Hashable
from typing import Any

import numpy as np

from gpuaurora._batch.axes import Axis, along, has_names, kind_of, labels_of, times_of
from gpuaurora._interop.labelled.arguments import INNER, TERM, Argument, unlabelled
from gpuaurora._interop.labelled.kept import Dimensions
from gpuaurora._status import callers_level

# These names only ever make a call ask for `dim`. They choose nothing.
_TIME = ("t", "time", "times", "date", "dates", "datetime", "day", "month", "year", "valid_time")
_SPACE = ("x", "y", "lat", "lon", "latitude", "longitude", "north", "east", "northing", "easting")


def _is_time(value: Any, dim: Hashable) -> bool:
    index = value.indexes.get(dim)
    return str(dim).lower() in _TIME or (index is not None and (hasattr(index, "calendar") or bool(times_of(index))))


def _terms_of(X: Argument, others: list[Argument], rows: Hashable, known: Dimensions) -> Hashable:
    """The dimension of X that is named as terms are, or else its last that the models and the rows do not have."""
    taken = {rows, *known.models, *(dim for each in others if Axis.TERMS not in each.inner for dim in each.value.dims)}
    free = [dim for dim in X.value.dims if dim not in taken]
    if not free:
        raise ValueError(
            f"{X.name} needs a dimension of its own for the terms, but its dimensions {X.value.dims} are all those of "
            f"the rows or the models: for one term, pass {X.name}.expand_dims('term'), and for several a Dataset"
        )
    return next((dim for dim in (known.terms, TERM) if dim in free), free[-1])


def _last_as_rows(first: Argument, dims: list[Hashable], given: dict[str, Any]) -> Hashable:
    """The last of `dims`, which is where an array has its rows; unless the names or the lengths say otherwise."""
    value, rows, rivals = first.value, dims[-1], dims[:-1]
    for name in ("X", "X_new", "x"):
        if name != first.name and rivals and len(shape := np.shape(given.get(name, 0))) >= len(INNER[name]):
            n = shape[-len(INNER[name])]
            rivals = [dim for dim in rivals if value.sizes[dim] == n]
            if rivals and value.sizes[rows] != n:
                raise ValueError(
                    f"{name} has {n:,} rows, but the last dimension of {first.name}, {rows!r}, has "
                    f"{value.sizes[rows]:,}: pass dim={rivals[0]!r} to fit along that one"
                )
    likelier = [dim for dim in rivals if _is_time(value, dim)]
    if str(rows).lower() in _SPACE:
        likelier += [dim for dim in rivals if str(dim).lower() not in _SPACE]
    if likelier and not _is_time(value, rows):
        message = (
            f"{first.name} has the dimensions {value.dims}, whose order puts the rows along {rows!r}: say which are "
            f"meant, with dim={likelier[0]!r} or dim={rows!r}"
        )
        if len(dims) > 2:
            raise ValueError(message)
        warnings.warn(message, UserWarning, stacklevel=callers_level())  # a regression for each date is common
    return rows


def _rows_and_terms(named: list[Argument], known: Dimensions, given: dict[str, Any]) -> Dimensions:
    """`known`, with the dimensions that this call has for its rows and its terms."""
    first = next((each for each in named if Axis.ROWS in each.inner), None)
    if first is None:
        return known
    dims, rows, terms = first.value.dims, known.rows, known.terms
    if "dim" in given and known.stated and rows not in dims:
        raise ValueError(f"dim is {rows!r}, but the dimensions of {first.name} are {dims}")
    if Axis.TERMS in first.inner:
        terms = _terms_of(first, [each for each in named if each is not first], rows, known)
    if rows not in dims:
        free = [dim for dim in dims if dim not in (terms, known.traits, *known.models)]
        if not free:
            raise ValueError(
                f"{first.name} needs a dimension for the rows, but has only {dims}: for one row in each model, pass "
                f"{first.name}.expand_dims('row')"
            )
        rows = _last_as_rows(first, free, given)
    return known._replace(rows=rows, terms=terms)


def _tail(each: Argument, dims: Dimensions, source: str) -> list[Hashable]:
    """The dimensions of an argument that come after the batch."""
    own = each.value.dims
    terms = TERM if TERM in own and dims.terms not in own else own[-1] if dims.terms is None and own else dims.terms
    tail = [dims.rows if axis is Axis.ROWS else terms for axis in each.inner]
    for axis, dim in zip(each.inner, tail, strict=True):
        if dim not in own and "[" not in each.name:  # a curve's further predictors may be the same in every row
            raise ValueError(
                f"{source} has its {axis.value} along {dim!r}, but the dimensions of {each.name} are {own}: "
                "rename or broadcast one of them, or pass its .data to pair them by position"
            )
    return tail


def _transpose(
    named: list[Argument], known: tuple[Hashable, ...], dims: Dimensions, source: str
) -> tuple[Hashable, ...]:
    """Transposes the arrays to one order of the batch's dimensions, which it returns. It ends with `known`."""
    tails = [_tail(each, dims, source) for each in named]
    batches = [[dim for dim in each.value.dims if dim not in tail] for each, tail in zip(named, tails, strict=True)]
    widest = max([list(known), *batches], key=len)
    order = (*(dim for dim in widest if dim not in known), *known)
    for each, batch, tail in zip(named, batches, tails, strict=True):
        if not set(batch) <= set(widest) or (batch is widest and not set(known) <= set(batch)):
            raise ValueError(
                f"the models of {each.name} lie along {tuple(batch)}, and the others along "
                f"{known if batch is widest else tuple(widest)}: rename or broadcast the dimensions, or pass its .data "
                "to pair them by position"
            )
        if scalars := [dim for dim in order if dim in each.value.coords and dim not in each.value.dims]:
            each.value = each.value.drop_vars(scalars)  # they say where it was taken from, and it broadcasts
        each.value = each.value.drop_vars([dim for dim in tail if dim not in each.value.dims], errors="ignore")
        each.value = along(each.value, (*order, *tail))
        each.axes = [*order, *each.inner][len(order) + len(tail) - each.value.ndim :]
    return order


def _check_sizes(named: list[Argument], of_fit: dict[Hashable, Any]) -> None:
    """A dimension has one length. It broadcasts only from a length of 1 with no coordinate."""
    sizes = {dim: ("the fit", len(labels)) for dim, labels in of_fit.items()}
    for each in named:
        for dim, size in each.value.sizes.items():
            if (size == 1 and dim not in each.value.coords) or each.axes[each.value.dims.index(dim)] is Axis.TERMS:
                continue
            source, wanted = sizes.setdefault(dim, (each.name, size))
            if size != wanted:
                raise ValueError(
                    f"{source} has {wanted:,} entries along {dim!r}, and {each.name} has {size:,}: select the same "
                    "coordinates in both, as xarray.align does"
                )


def _check_plain(named: list[Argument], given: dict[str, Any]) -> None:
    """Beside an array that was transposed, one without names may not have batch axes: it could be in either order."""
    moved = [each for each in named if Axis.ROWS in each.inner and each.value.dims != each.given.dims]
    for name, value in unlabelled(given).items() if any(each.value.ndim > len(each.inner) for each in moved) else ():
        if name != "over" and np.prod(np.shape(value)[: -len(INNER[name])]) > 1:
            raise ValueError(
                f"{name} has the shape {np.shape(value)} and no names of dimensions, so dim= cannot tell which axis is "
                "which: make it a DataArray"
            )


def label_axes(
    arguments: list[Argument],
    given: dict[str, Any],
    known: Dimensions,
    of_fit: dict[Hashable, Any],
    *,
    ragged: bool,
    windows: bool,
    scanned: bool,
) -> Dimensions:
    """Set what each axis of each argument indexes, transpose xarray's, and return the names of their dimensions."""

    def is_trait(each: Argument) -> bool:
        """In a scan, the traits and the columns have an axis each."""
        return scanned and each.name in ("y", "weights", "offset") and len(labels_of(each.value)) == 2

    def has_batch(each: Argument) -> bool:
        """Whether its leading axes are the rows' batch axes. Under groups and windows, per-model inputs' are not."""
        return each.name != "L" and (Axis.ROWS in each.inner or not ragged)

    for each in arguments:
        leading = len(labels_of(each.value)) - len(each.inner)
        batch = Axis.MODELS if kind_of(each.value) == "pandas" and has_batch(each) else None
        batch = Axis.TRAITS if batch and is_trait(each) else batch
        each.axes = [*[batch] * leading, *each.inner] if leading >= 0 else [None] * each.value.ndim
        if scanned and each.name == "theta" and leading == 2 and batch:  # an axis of length 1 broadcasts
            each.axes = [
                axis if size > 1 else None for axis, size in zip((Axis.TRAITS, batch), each.value.shape, strict=True)
            ]

    def is_named(value: Any) -> bool:
        return has_names(value) or (known.stated and kind_of(value) == "xarray" and known.rows in value.dims)

    named = [each for each in arguments if is_named(each.value) and each.value.ndim >= len(each.inner)]
    per_window = [
        each for each in named if windows and known.stated and Axis.ROWS not in each.inner and each.name != "L"
    ]
    named = [each for each in named if has_batch(each) and not any(each is other for other in per_window)]
    if "dim" in given and known.stated and not any(Axis.ROWS in each.inner for each in named):
        raise ValueError(f"dim is {known.rows!r}, but no input is an xarray DataArray with that dimension")
    dims, source = _rows_and_terms(named, known, given), named[0].name if named else "the fit"
    if traits := list(filter(is_trait, named)):
        dims = dims._replace(traits=_transpose(traits, (), dims, source)[-1])
        for each in traits:
            each.axes[0] = Axis.TRAITS
    dims = dims._replace(models=_transpose([each for each in named if not is_trait(each)], known.models, dims, source))
    _transpose(per_window, (*dims.models, dims.rows), dims, source)
    for each in per_window:
        each.axes = [Axis.ROWS if axis == dims.rows else axis for axis in each.axes]
    _check_sizes(named + per_window, {dim: of_fit[dim] for dim in known.models if dim in of_fit})
    if dims.stated:
        _check_plain(named, given)
    return dims
