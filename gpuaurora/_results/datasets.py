"""Converts fits to xarray Datasets."""

import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np

from gpuaurora._batch.axes import is_default
from gpuaurora._device.host import to_host
from gpuaurora._interop.labelled import Axes
from gpuaurora._interop.labelled.arguments import TERM
from gpuaurora._layouts.row_matching import ByGroup, ByWindow
from gpuaurora._status import Status
from gpuaurora._types import Array

# A status's meanings, as the CF conventions have them.
_FLAGS = {"flag_values": [code.value for code in Status], "flag_meanings": " ".join(code.name for code in Status)}


def _xarray() -> Any:
    try:
        import xarray as xr
    except ImportError as error:
        raise ImportError("to_dataset needs xarray: pip install xarray") from error
    return xr


def on_host(fit: Any, name: str) -> Array:
    """A field of an ordinary fit, as a NumPy array of its own."""
    with fit._backend.activate():
        return np.asarray(to_host(getattr(type(fit), name).for_caller(fit)))


def _unused(name: Hashable, taken: Collection[Hashable]) -> Hashable:
    return _unused(f"{name}_key", taken) if name in taken else name


def _storable(labels: Any) -> Array:
    """Labels in a dtype that netCDF and Zarr can hold: numbers, dates in UTC, or else text."""
    import pandas as pd  # which xarray needs

    index = pd.Index(np.asarray(labels), tupleize_cols=False).infer_objects()
    if index.inferred_type in ("date", "period"):
        index = index.to_timestamp() if index.inferred_type == "period" else pd.DatetimeIndex(index)
    values = np.asarray(index.tz_convert(None) if getattr(index, "tz", None) else index)
    return values if values.dtype.kind in "biufMm" else np.array([str(label) for label in values], object)


def _with_labels(coords: Any, dim: Hashable, labels: Any) -> Any:
    """Add a pandas index along `dim`, unless that has one. Each level of several is a coordinate of its own."""
    if labels is None or is_default(labels) or dim in coords.coords:
        return coords
    levels = [f"{dim}_{level}" if name is None else str(name) for level, name in enumerate(labels.names)]
    names = [dim] if len(levels) == 1 else [_unused(name, {dim, *coords.coords}) for name in levels]
    return coords.assign_coords({name: (dim, _storable(labels.get_level_values(at))) for at, name in enumerate(names)})


def _name(dim: Hashable, labels: Any, default: str, taken: Collection[Hashable]) -> Hashable:
    if dim is not None:
        return dim
    return _unused(default if labels is None or labels.name is None else str(labels.name), taken)


def _models(fit: Any, axes: Axes, coords: Any) -> tuple[list[Hashable], Any]:
    """The name of each batch axis, and `coords` with the labels of the models, cut down to those that the fit has."""
    keys, shape, xr = axes.all_keys, fit.shape, _xarray()
    names: list[Hashable] = []
    taken = {axes.dimensions.rows, *coords.coords, *(key.dim for key in keys)}
    several = sum(not key.of_windows for key in keys) > 1
    for number, key in enumerate(keys):
        labels = axes.row_labels if key.of_windows else key.labels
        default = "window" if key.of_windows else "model" + f"_{number}" * several
        names.append(_name(key.dim, labels, default, {*taken, *names}))
        coords = _with_labels(coords, names[-1], labels)
    known: dict[int | None, Hashable] = {key.axis: name for key, name in zip(keys, names, strict=True)}
    if shape and isinstance(fit._matching, ByWindow):
        known.setdefault(len(shape) - 1, "window")
    others = [axis for axis in range(len(shape)) if axis not in known]
    stem = "group" if isinstance(fit._matching, ByGroup) else "model"
    known |= {axis: _unused(stem + f"_{axis}" * (len(others) > 1), {*coords.dims, *known.values()}) for axis in others}
    dims, chosen = [known[axis] for axis in range(len(shape))], {}
    for key, name in zip(keys, names, strict=True):
        along = others if key.axis is None else [key.axis]
        if name in coords.dims and math.prod(shape):
            places = key.places_along(along, shape)
            if key.axis is None or not np.array_equal(places, np.arange(coords.sizes[name])):
                chosen[name] = xr.Variable([dims[axis] for axis in along], places)
        elif name in coords.dims and (key.axis is None or coords.sizes[name] != shape[key.axis]):
            coords = coords.drop_dims(name)
    return dims, coords.isel(chosen)


def to_dataset(fit: Any, like: Any, terms: Sequence[str] | None, read: Callable[[str], Array]) -> Any:
    """The Dataset of `fit`, whose fields `read` gives. `like` is an ordinary fit with the same options."""
    xr, axes = _xarray(), fit._axes or Axes({})
    dims, coords = _models(fit, axes, xr.Dataset() if axes.coords is None else axes.coords.copy(deep=True))
    if keys := like._key_columns():
        if len(keys) == len(dims) == 1 and isinstance(fit._matching, ByGroup):
            dims = list(keys)
    elif isinstance(fit._matching, ByGroup):
        keys = {"group": to_host(fit._matching.labels)}
    for name, labels in keys.items():
        coords = coords.assign_coords({name: (dims, _storable(labels).reshape(fit.shape))})

    fields = {
        name: read(name)
        for name in dict.fromkeys([*like._dataset_fields, *(like._kept or ()), "status"])
        if like._has(name)
    }
    # The fields and their dimensions keep their names.
    taken = {*fields, TERM, f"{TERM}_2", "knot"}
    clashes = {name: _unused(name, {*taken, *coords.coords}) for name in taken & {*coords.coords, *dims}}
    coords = coords.rename({old: new for old, new in clashes.items() if old in {*coords.coords, *coords.dims}})
    dims = [clashes.get(dim, dim) for dim in dims]  # type: ignore[arg-type]
    tails: dict[str, list[Hashable]] = {"knots": ["knot"]}
    if "fitted" in fields:
        tails["fitted"] = [_name(axes.dimensions.rows, axes.row_labels, "row", {*taken, *dims})]
        coords = _with_labels(coords, tails["fitted"][0], axes.row_labels)
    elif axes.dimensions.rows in coords.dims and axes.dimensions.rows not in dims:
        coords = coords.drop_dims(axes.dimensions.rows)
    if terms is not None and any(values.ndim > len(dims) for values in fields.values()):
        squares = any(values.ndim == len(dims) + 2 for values in fields.values())
        coords = coords.assign_coords(dict.fromkeys([TERM, f"{TERM}_2"][: 1 + squares], np.array(terms, object)))
    variables = {
        name: xr.Variable(
            [*dims, *tails.get(name, [TERM, f"{TERM}_2"][: values.ndim - len(dims)])],
            values,
            coords.attrs | (_FLAGS if name == "status" else {}),
        )
        for name, values in fields.items()
    }
    if axes.calendar and "knots" in variables:
        variables["knots"].attrs["long_name"] = f"days after {axes.calendar.origin}"
    return xr.Dataset(variables, coords.coords)
