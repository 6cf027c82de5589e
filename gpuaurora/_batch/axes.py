"""Reads and aligns the axis labels of pandas, xarray, Polars and Arrow objects, without importing those libraries."""

import sys
from collections.abc import Hashable, Sequence
from enum import Enum
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._types import Array

_KINDS = (
    ("pandas", "pandas", "DataFrame"),
    ("pandas", "pandas", "Series"),
    ("xarray", "xarray", "DataArray"),
    ("table", "polars", "DataFrame"),
    ("table", "pyarrow", "Table"),
)
ISO_DATE = r"\d{4}-\d\d-\d\d"  # ISO 8601 dates sort chronologically as text


class Axis(Enum):
    """The role of a labelled axis. The batch axes of a DataArray are identified by their dimension names instead."""

    ROWS = "rows"
    TERMS = "columns"
    MODELS = "models"
    TRAITS = "traits"  # of a scan, whose MODELS are its columns


@cache
def _kind_of_class(cls: type) -> str | None:
    for kind, module, base in _KINDS:
        if issubclass(cls, getattr(sys.modules.get(module), base, ())):
            return kind
    return None


def kind_of(value: object) -> str | None:
    """``"pandas"``, ``"xarray"``, ``"table"`` for a frame that names only its columns, or None."""
    return _kind_of_class(type(value))  # type: ignore[arg-type]


def has_names(value: Any) -> bool:
    """Whether `value` is a DataArray whose dimensions have names other than the defaults ``dim_0``, ``dim_1``, ..."""
    return kind_of(value) == "xarray" and value.dims != tuple(f"dim_{axis}" for axis in range(value.ndim))


def labels_of(value: Any) -> list[Any]:
    """The labels of each axis of `value`: a pandas index, a tuple of column names, or None."""
    kind = kind_of(value)
    if kind == "pandas":
        return value.axes
    if kind == "xarray":
        return [value.indexes.get(dim) for dim in value.dims]
    return [None, tuple(value.column_names if hasattr(value, "column_names") else value.columns)]


def is_default(labels: Any) -> bool:
    """Whether `labels` is the default index of pandas, 0, 1, 2, ..."""
    return type(labels).__name__ == "RangeIndex" and (labels.start, labels.step) == (0, 1)


def places(wanted: Any, given: Any) -> Array | None:
    """The position of each `wanted` label in `given`, or None if one is absent or either has duplicates."""
    if isinstance(wanted, tuple) or isinstance(given, tuple):
        place_of = {label: place for place, label in enumerate(given)}
        found = np.array([place_of.get(label, -1) for label in wanted], int)
        return found if len(place_of) == len(given) and len(set(wanted)) == len(wanted) and -1 not in found else None
    if not (wanted.is_unique and given.is_unique and wanted.nlevels == given.nlevels):
        return None
    if wanted.nlevels > 1 and list(wanted.names) != list(given.names):
        names = set(wanted.names)
        given = (
            given.reorder_levels(wanted.names) if names == set(given.names) and len(names) == given.nlevels else given
        )
    found = given.get_indexer(wanted)
    return None if (found < 0).any() else found


def is_mask(value: Any) -> bool:
    """Whether `value` is a boolean pandas Series."""
    return kind_of(value) == "pandas" and value.ndim == 1 and value.dtype.kind == "b"


def mask_along(mask: Any, labels: Any) -> Any:
    """The Series `mask` reordered to `labels` if its index is a permutation of them, and otherwise unchanged."""
    if len(labels) != len(mask):
        return mask
    if isinstance(labels, np.ndarray):
        labels = sys.modules["pandas"].Index(labels.tolist() if labels.dtype == object else labels)
    order = places(labels, mask.index)
    return mask if order is None else mask.take(order)


def _are_times(level: Any) -> bool:
    if level.inferred_type == "string":
        return bool(level.dropna().unique().astype(object).str.fullmatch(ISO_DATE + r"([ T][\d:.]+)?").all())
    return level.inferred_type in ("datetime64", "datetime", "date", "period")


def times_of(index: Any) -> list[Array]:
    """For each date-valued level of `index`, the chronological rank of every row; -1 where the date is missing."""
    levels = (index.get_level_values(level) for level in range(index.nlevels))
    return [level.factorize(sort=True)[0] for level in levels if _are_times(level)]


def are_equal(one: Any, other: Any) -> bool:
    return tuple(one) == tuple(other) if isinstance(one, tuple) or isinstance(other, tuple) else one.equals(other)


def take_labelled(value: Any, order: Array, axis: int) -> Any:
    """Select the positions `order` along `axis` of a labelled object."""
    kind = kind_of(value)
    if kind == "pandas":
        return value.take(order, axis=axis)
    if kind == "xarray":
        return value.isel({value.dims[axis]: order})
    names = labels_of(value)[axis]
    return value.select([names[place] for place in order])


def along(value: Any, dims: Sequence[Hashable]) -> Any:
    """A DataArray transposed to the order `dims`, ready to broadcast.

    A dimension that it lacks is inserted with length 1, unless it precedes all those that it has.
    """
    dims = dims[min(map(dims.index, value.dims), default=len(dims)) :]
    if tuple(dims) == value.dims:
        return value
    return value.expand_dims([dim for dim in dims if dim not in value.dims]).transpose(*dims)
