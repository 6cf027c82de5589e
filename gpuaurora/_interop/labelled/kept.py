"""The labels that a fit keeps of its inputs, and those of a part of it."""

from collections.abc import Hashable
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.arguments import is_cupy
from gpuaurora._batch.axes import Axis, is_default
from gpuaurora._batch.broadcasting import collapse
from gpuaurora._types import Array, Shape


class Dimensions(NamedTuple):
    """The names that a call's xarray arguments have for its axes, or None where they have none."""

    models: tuple[Hashable, ...] = ()  # the last batch axes, but for those of windows and traits
    rows: Hashable = None
    terms: Hashable = None
    traits: Hashable = None
    stated: bool = False  # whether `dim=` named the rows


@dataclass(frozen=True)
class ModelKey:
    """One way to name a fit's models, such as by gene, or by variant."""

    labels: Any  # a pandas index, or None if the models are numbered
    places: Array  # of each model among the labels. It broadcasts to the batch shape
    dim: Hashable = None  # the name of the dimension, if xarray gave one
    axis: int | None = None  # the batch axis that it has to itself, if any
    of_windows: bool = False

    def runs_along(self, axis: int, shape: Shape) -> bool:
        return self.labels is not None and self.places.shape[axis] == self.places.size == shape[axis]

    def places_along(self, axes: list[int], shape: Shape) -> Array:
        """`places` with only these axes of a batch that is not empty. It must not vary along the others."""
        return np.broadcast_to(self.places, shape)[tuple(slice(None) if at in axes else 0 for at in range(len(shape)))]


def _axes_left(ndim: int, index: tuple[Any, ...], new_ndim: int) -> list[int | None]:
    """For each axis of ``array[index]``, the array's axis that it runs along; None if it is new or joins several."""
    arrays = [None if part is None or part is ... or isinstance(part, slice) else np.asarray(part) for part in index]
    widths = [
        int(part is not None and part is not ...) if array is None else array.ndim if array.dtype == bool else 1
        for part, array in zip(index, arrays, strict=True)
    ]
    left: list[int | None] = []
    picked: list[int] = []
    axis, starts = 0, []
    for part, array, width in zip(index, arrays, widths, strict=True):
        own = list(range(axis, axis := axis + (ndim - sum(widths) if part is ... else width)))
        if array is None:
            left += [None] if part is None else own
        else:
            picked += own if array.ndim else []
            starts.append(len(left))
    left += range(axis, ndim)
    # The axes of the arrays take their place, unless something separates them, and then they come first.
    at, count = starts[0] if len(set(starts)) == 1 else 0, new_ndim - len(left)
    return [*left[:at], *(picked if len(picked) == count == 1 else [None] * count), *left[at:]]


@dataclass(frozen=True)
class Axes:
    """The labels that a fit keeps of its inputs, to match the arguments of its methods and to name its results."""

    labels: dict[Hashable, Any]  # by `Axis` or dimension name. Rows have labels only under groups and rolling windows
    dimensions: Dimensions = Dimensions()  # noqa: RUF009
    scanned: bool = False  # whether a scanned term follows those that have labels
    all_keys: tuple[ModelKey, ...] = ()  # none, unless some axis of the batch has labels or a name
    row_labels: Any = None  # where a field or the batch has an entry for each row
    coords: Any = None  # an xarray Dataset of the inputs' coordinates
    calendar: Any = None  # how dates were counted in days

    @classmethod
    def of(cls, shape: Shape, labels: dict[Hashable, Any], dims: Dimensions, over: Any, **rest: Any) -> "Axes":
        """Those of a whole fit. It has a key for each axis of the batch, or for the traits and the columns of pairs."""
        pairs, ragged = getattr(over, "_pairs", None), getattr(over, "ragged", False)
        windows = [Axis.ROWS] * getattr(over, "overlapping", False)
        numbers = np.indices(shape, sparse=True) if pairs is None else pairs
        traits = [Axis.TRAITS] * (over is not None and not ragged)
        models = [] if ragged and not windows else dims.models or [Axis.MODELS]
        roles = [*[None] * len(numbers), *traits, *models, *windows][-len(numbers) :]
        names = {Axis.TRAITS: dims.traits, Axis.ROWS: dims.rows} | {dim: dim for dim in dims.models}
        keys = []
        for axis, (role, at) in enumerate(zip(roles, numbers, strict=False)):
            own = None if role is Axis.ROWS else labels.get(role)
            is_named = own is not None and not is_default(own) and (pairs is not None or len(own) == at.size)
            place = axis if pairs is None else None
            keys.append(ModelKey(own if is_named else None, at, names.get(role), place, role is Axis.ROWS))
        if not any(key.labels is not None or key.dim is not None or key.of_windows for key in keys):
            keys = []
        labels = {axis: own for axis, own in labels.items() if ragged or axis is not Axis.ROWS}
        if pairs is not None:  # the models are not those of any argument
            labels, dims = {axis: own for axis, own in labels.items() if axis is Axis.TERMS}, dims._replace(models=())
        return cls(labels, dims, bool(traits), tuple(keys), **rest)

    @property
    def dims(self) -> tuple[Hashable, ...]:
        return self.dimensions.models

    @property
    def keys(self) -> tuple[ModelKey, ...]:
        """The keys that name the models in a frame: none, unless one has labels."""
        return self.all_keys if any(key.labels is not None for key in self.all_keys) else ()

    @property
    def has_windows(self) -> bool:
        return any(key.of_windows and key.axis is not None for key in self.all_keys)

    def select(self, shape: Shape, index: tuple[Any, ...]) -> "Axes":
        """The labels of the models that `index` chooses from a batch of this shape."""
        labels: dict[Hashable, Any] = {axis: own for axis, own in self.labels.items() if axis is Axis.TERMS}
        if not self.all_keys:
            return replace(self, labels=labels)
        index = tuple(part.get() if is_cupy(part) else part for part in index)
        chosen = [np.asarray(np.broadcast_to(key.places, shape)[index]) for key in self.all_keys]
        left, shape = _axes_left(len(shape), index, chosen[0].ndim), chosen[0].shape
        moved = {was: axis for axis, was in enumerate(left) if was is not None}
        keys = tuple(
            replace(key, places=collapse(at), axis=None if key.axis is None else moved.get(key.axis))
            for key, at in zip(self.all_keys, chosen, strict=True)
        )
        roles = (Axis.MODELS, Axis.TRAITS)[: 1 + (self.scanned and len(shape) == 2)]
        for axis, role in zip(range(len(shape))[::-1], roles, strict=False):
            if len(own := [key for key in keys if key.runs_along(axis, shape)]) == 1:
                labels[role] = own[0].labels.take(own[0].places.ravel())
        by_axis = {key.axis: key for key in keys}
        last = [by_axis.get(axis) for axis in range(len(shape))[::-1]]
        named = takewhile(lambda key: key and key.dim is not None, (k for k in last if not (k and k.of_windows)))
        models: list[Any] = list(named)[: 1 if self.scanned else None]
        for key in models if all(shape) else ():
            if key.labels is not None:
                labels[key.dim] = key.labels.take(key.places_along([key.axis], shape))
        traits = by_axis[0].dim if self.scanned and len(shape) == 2 and 0 in by_axis else None
        dims = self.dimensions._replace(models=tuple(key.dim for key in models[::-1]), traits=traits)
        return replace(self, labels=labels, dimensions=dims, all_keys=keys)

    def names(self, p: int) -> list[str]:
        """A unique name for each of the `p` terms, or an empty list if the terms have no labels."""
        terms = self.labels.get(Axis.TERMS)
        if terms is None or is_default(terms):
            return []
        names: dict[str, None] = {}
        for label in [*map(str, terms), "(scanned)"][:p]:
            name, repeats = label, 0
            while name in names:
                name = f"{label}.{(repeats := repeats + 1)}"
            names[name] = None
        return list(names)
