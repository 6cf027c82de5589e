"""Encodes group labels as sortable keys, and sorts the rows of a long table by them."""

import unicodedata
import warnings
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.arguments import is_cupy
from gpuaurora._batch.axes import kind_of
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.lazy import computed
from gpuaurora._batch.sorting import stable_order
from gpuaurora._device.backend import Backend
from gpuaurora._status import callers_level
from gpuaurora._types import Array, ArrayLike

# What pandas reads as missing and other readers leave as text.
_MARKERS = frozenset({"NA", "N/A", "n/a", "#N/A", "<NA>", "NaN", "nan", "NULL", "null", "None"})
_END = "\uffff"  # a separator: Unicode reserves this noncharacter for internal use


class Labels(NamedTuple):
    """The label of each row. Numeric labels are their own `keys`; others are indices into `names`, -1 if missing."""

    keys: Array
    names: Array | None


class Sorted(NamedTuple):
    distinct: Array  # the distinct labels, sorted
    order: Array | None  # the permutation that sorts the rows stably; None if they are sorted already
    bounds: Array  # group g is order[bounds[g]:bounds[g + 1]]; rows without a label are in no group


def is_missing(label: Any) -> bool:
    if isinstance(label, tuple):
        return any(map(is_missing, label))
    if isinstance(label, str):  # some readers make blank text of an empty cell
        return not label.strip()
    return label is None or type(label).__name__ == "NAType" or label != label


def _canonical_forms(levels: list[str]) -> list[str]:
    """Each label in NFKC and lower case, without a final full stop, zero-width characters or repeated spaces.

    The labels are joined into one string, which is faster than treating each.
    """
    text = unicodedata.normalize("NFKC", _END.join([*levels, ""])).casefold().replace("." + _END, _END)
    return " ".join(text.replace("\u200b", "").replace("\ufeff", "").split()).split(_END)[: len(levels)]


def warn_of_lookalikes(what: str, levels: list[str]) -> None:
    """Warn of text labels that look like missing values, or that have the same canonical form."""
    problems = []
    if markers := _MARKERS.intersection(levels):
        problems.append(f"{min(markers)!r}, which counts as a label and not as missing")
    if len(set(forms := _canonical_forms(levels))) < len(levels):
        first: dict[str, str] = {}
        pairs = ((first.setdefault(form, level), level) for form, level in zip(forms, levels, strict=True))
        one, other = next(pair for pair in pairs if pair[0] != pair[1])
        problems.append(f"both {one!a} and {other!a}, which count as different labels")
    if problems:
        message = f"{what} has {'; and '.join(problems)}. Clean the text, or make it categorical if that is meant"
        warnings.warn(message, UserWarning, stacklevel=callers_level())


def _trimmed(label: Any) -> Any:
    if isinstance(label, tuple):
        return label if (parts := tuple(map(_trimmed, label))) == label else parts
    return label.strip() if isinstance(label, str) else label


def _factorize(labels: Array) -> Labels:
    """Encode an object array by hashing, so that only the distinct labels need to be sorted."""
    places: dict[Any, int] = {}
    first_seen = np.fromiter((places.setdefault(label, len(places)) for label in labels), np.int64, len(labels))
    try:
        present = sorted(label for label in places if not is_missing(label))
    except TypeError:
        kinds = sorted({type(label).__name__ for label in places if not is_missing(label)})
        raise TypeError(f"the labels cannot be sorted, as they mix {' and '.join(kinds)}") from None
    trimmed = list(map(_trimmed, present))
    names = np.fromiter(trimmed, object, len(trimmed))
    merged = Labels(np.arange(len(names)), names) if trimmed == present else _factorize(names)
    ranks = np.full(len(places), -1)
    ranks[[places[label] for label in present]] = merged.keys
    return Labels(ranks[first_seen], merged.names)


def _holds_array(label: Any) -> bool:
    return any(map(_holds_array, label)) if isinstance(label, tuple) else hasattr(label, "__dlpack__")


def as_labels(values: ArrayLike, name: str) -> Labels:
    values = computed(values)
    if isinstance(values, list | tuple) and any(map(_holds_array, values[:1])):  # equal tensors hash differently
        raise TypeError(f"{name} is a list of separate arrays: pass one array, or the numbers that .tolist() gives")
    is_several = isinstance(values, list) and any(getattr(each, "ndim", 0) for each in values[:1])
    if is_several or kind_of(values) == "table" or (kind_of(values) == "pandas" and np.ndim(values) == 2):
        raise ValueError(
            f"{name} must have one label for each row, not columns of them: pass one column, or tuples such as "
            "list(zip(a, b))"
        )
    if np.ma.isMaskedArray(values):
        values = values.tolist()
    if isinstance(values, list | tuple) and not set(map(type, values)) <= {int, float, bool}:
        values = np.fromiter(values, object, len(values))  # NumPy would make text of numbers among text
    labels = values if is_cupy(values) else np.asarray(values)
    if labels.ndim != 1:
        raise ValueError(f"{name} must have one label for each row, but has shape {labels.shape}")
    if labels.dtype.kind == "f" and labels is not values and (abs(labels) >= np.float64(2**53)).any():
        # An integer column with missing values converts to float64, which merges integers beyond 2^53.
        exact: Any = values
        labels = np.fromiter(exact.to_pylist() if hasattr(exact, "to_pylist") else exact, object, len(labels))
    if labels.dtype.kind in "iubf":
        return Labels(labels, None)
    if labels.dtype.kind == "O":
        return _factorize(labels)
    names, keys = np.unique(labels, return_inverse=True)
    if names.dtype.kind in "UT" and ((trimmed := np.strings.strip(names)) != names).any():
        names, merged = np.unique(trimmed, return_inverse=True)
        keys = merged[keys]
    present = names == names  # all but NaT, which sorts last
    if names.dtype.kind in "UT":
        present &= names != ""
    return Labels(np.where(present, np.cumsum(present) - 1, -1)[keys], names[present])


def as_group_keys(values: ArrayLike, name: str) -> Labels:
    """`as_labels`, with a warning of look-alike text unless the labels are categorical."""
    labels = as_labels(values, name)
    is_declared = str(getattr(values, "dtype", getattr(values, "type", ""))).lower().startswith(("cat", "enum", "dict"))
    if labels.names is not None and not is_declared:
        warn_of_lookalikes(name, [label for label in labels.names.tolist() if isinstance(label, str)])
    return labels


def _comparable(keys: Array) -> Array:
    """Widen float32 keys on a GPU, where CuPy would compare subnormal ones as zero."""
    return as_float64(keys) if is_cupy(keys) and keys.dtype == np.float32 else keys


def sort_rows(backend: Backend, labels: Labels) -> Sorted:
    xp, given, order = backend.xp, backend.put(labels.keys), None
    keys = _comparable(given)
    if not (keys[1:] >= keys[:-1]).all():
        if xp is np and len(keys) < 2**31:
            order, keys = stable_order(keys)
        else:
            wide = keys.dtype.kind in "iu" and keys.itemsize > 4
            narrows = wide and int(keys.max()) - int(least := keys.min()) < 2**31  # a radix sort takes half as long
            order = xp.argsort((keys - least).astype(np.int32) if narrows else keys, kind="stable")
            keys = keys.take(order)
    start = int((keys < 0).sum()) if labels.names is not None else 0
    stop = len(keys) - int(xp.isnan(keys).sum()) if keys.dtype.kind == "f" else len(keys)
    changes = xp.flatnonzero(keys[start + 1 : stop] != keys[start : max(stop - 1, 0)]) + (start + 1)
    bounds = xp.concatenate([xp.asarray([start]), changes, xp.asarray([stop])])[: len(changes) + 1 + (stop > start)]
    firsts = bounds[:-1] if order is None else order.take(bounds[:-1])
    return Sorted(given.take(firsts) if labels.names is None else labels.names, order, bounds)


def find(backend: Backend, distinct: Array, labels: Labels) -> Array:
    """The index of each label in `distinct`, which need not be sorted, or -1 if it is absent."""
    xp = backend.xp
    kinds = {distinct.dtype.kind, labels.keys.dtype.kind}
    through_floats = kinds == {"i", "u"} and np.result_type(distinct.dtype, labels.keys.dtype).kind == "f"
    if labels.names is None and distinct.dtype.kind in "iubf" and not through_floats:
        known, wanted = _comparable(backend.put(distinct)), _comparable(backend.put(labels.keys))
        if not len(known):
            return xp.full(len(wanted), -1)
        order = xp.argsort(known)
        places = order[xp.minimum(xp.searchsorted(known[order], wanted), len(known) - 1)]
        return xp.where(known[places] == wanted, places, -1)
    keys, names = labels.keys.get() if is_cupy(labels.keys) else labels.keys, labels.names
    if names is None:
        names, keys = np.unique(keys, return_inverse=True)
    known = distinct.get() if is_cupy(distinct) else distinct
    if known.dtype.kind in "mM":  # dates compare by value, whatever their unit or class
        names = names.astype(np.result_type(known.dtype, names.dtype) if names.dtype != object else known.dtype)
        known = known.astype(names.dtype)
    place_of = {label: place for place, label in enumerate(known)}
    return backend.put(np.array([*(place_of.get(name, -1) for name in names), -1])[keys])


def group_of_rows(xp: Any, rows: int, order: Array | None, bounds: Array) -> Array:
    """The index of each row's group, or -1, from the `order` and `bounds` of `Sorted`."""
    if xp is np:
        numbers = np.repeat(np.r_[-1 : len(bounds) - 1, -1], np.diff(bounds, prepend=0, append=rows))
    else:
        numbers = xp.searchsorted(bounds, xp.arange(rows), side="right") - 1
        numbers = xp.where(numbers < len(bounds) - 1, numbers, -1)
    if order is None:
        return numbers
    unsorted = xp.empty_like(numbers)
    unsorted[order] = numbers
    return unsorted
