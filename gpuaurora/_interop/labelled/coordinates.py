"""Gathers the coordinates of a call's xarray arguments, and puts them on a method's result."""

from collections.abc import Collection, Hashable
from typing import Any

from gpuaurora._batch.axes import Axis, kind_of
from gpuaurora._interop.labelled.arguments import Argument
from gpuaurora._interop.labelled.kept import Axes, Dimensions

_STORAGE = ("chunks", "preferred_chunks", "shards", "chunksizes")  # encodings that a part of an array cannot keep


def gather(arguments: list[Argument], dims: Collection[Hashable], rows: Hashable) -> Any:
    """A Dataset with a copy of the aligned arguments' coordinates that lie along `dims`, or None if none is xarray's.

    Where two differ, the response's is kept; but that is refused if no index has shown that the two are aligned.
    """
    arrays = [each for each in arguments if kind_of(each.value) == "xarray"]
    if not arrays:
        return None
    arrays.sort(key=lambda each: each.name != "y")
    found = arrays[0].value.coords.to_dataset()
    for each in arrays[1:]:
        own = each.value.coords.to_dataset()
        shared = [name for name in own.coords if name in found.coords]
        for name in shared:
            ours, theirs = found.variables[name], own.variables[name]
            is_aligned = all(dim in own.xindexes and dim in found.xindexes for dim in theirs.dims)
            is_read = ours.chunks is None and theirs.chunks is None and set(ours.dims) == set(theirs.dims)
            if not is_aligned and is_read and not ours.equals(theirs.transpose(*ours.dims)):
                raise ValueError(
                    f"the coordinate {name!r} of {each.name} differs from that of the other inputs: bring them to the "
                    f"same points, or pass {each.name}.drop_vars({name!r}) to pair them by position"
                )
        found = found.assign_coords(
            own.drop_dims([d for d in own.dims if d not in (*dims, rows)]).drop_vars(shared, errors="ignore").coords
        )
    found = found.drop_dims([dim for dim in found.dims if dim not in dims]).copy(deep=True)
    for variable in found.variables.values():
        variable.encoding = {name: value for name, value in variable.encoding.items() if name not in _STORAGE}
    response = arrays[0].value
    mapping = response.attrs.get("grid_mapping", response.encoding.get("grid_mapping"))
    return found.assign_attrs({"grid_mapping": mapping} if mapping in found.coords else {})


def with_dimensions(result: Any, arguments: list[Argument], dims: Dimensions, axes: Axes) -> Any:
    """A method's values for each row as a DataArray, if all their axes have names; and otherwise as they are."""
    arrays = [each for each in arguments if kind_of(each.value) == "xarray" and Axis.ROWS in each.inner]
    names = (*[dims.traits] * (dims.traits is not None), *dims.models, dims.rows)
    if not arrays or getattr(result, "ndim", None) != len(names) or not hasattr(result, "__array_function__"):
        return result
    array = type(arrays[0].value)(result, dims=names).assign_coords(gather(arrays, names, dims.rows).coords)
    whole = [key for key in axes.all_keys if key.dim in names[:-1] and key.axis is not None and key.places.size]
    fitted = axes.coords.drop_dims([dim for dim in axes.coords.dims if dim not in {key.dim for key in whole}])
    places = {key.dim: key.places_along([key.axis], key.places.shape) for key in whole}  # type: ignore[list-item]
    return array.assign_coords(fitted.isel(places, missing_dims="ignore").coords)
