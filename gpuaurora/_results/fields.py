"""The base of fit objects: stored arrays, fields computed from them on first use, and indexing by model."""

import copy
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any, Self

import numpy as np

from gpuaurora._batch.arguments import is_cupy
from gpuaurora._batch.axes import Axis, is_default, is_mask, mask_along
from gpuaurora._batch.outcome import Outcome
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._interop.boundary import Carrier, any_library, in_own_library, reads_own_fields, with_own_fields
from gpuaurora._interop.labelled import Axes
from gpuaurora._layouts.row_matching import ByGroup, ByWindow, RowMatching
from gpuaurora._types import Array, Shape

RECORD = "record"  # the key of the stored array that holds each model's index into `Batch._records`


class field:  # noqa: N801
    """A cached attribute of a fit: a batch-shaped array that is stored, or computed by the decorated method.

    The method may return batch axes of length 1 where models agree. The user gets a separate array and may modify it;
    other fields and methods read the fit's internal one.
    """

    def __init__(self, compute: Callable[[Any], Array]) -> None:
        self.compute, self.name, self.__doc__ = compute, compute.__name__, compute.__doc__

    def __get__(self, fit: "Batch | None", owner: type | None = None) -> Any:
        if fit is None:
            return self
        if reads_own_fields.get() and not fit._wrapping:
            return self.own(fit)
        if self.name not in fit.__dict__:
            fit.__dict__[self.name] = (
                _field_in_callers_library(fit, self.name) if fit._wrapping else self.for_caller(fit)
            )
        return fit.__dict__[self.name]

    def __set__(self, fit: "Batch", values: Array) -> None:
        fit.__dict__[self.name] = values

    def _values(self, fit: "Batch") -> Array:
        if (values := fit._stored.get(self.name)) is not None:
            return values
        if not fit._has(self.name):
            fit._need(self.name)
        return with_own_fields(self.compute, fit)

    def own(self, fit: "Batch") -> Array:
        """The fit's internal array, which is cached and must not be modified."""
        known = fit.__dict__.setdefault("_known", {})
        if self.name not in known:
            with fit._backend.activate():
                known[self.name] = fit._whole(self._values(fit))
        return known[self.name]

    def for_caller(self, fit: "Batch") -> Array:
        """An array that the user may modify. It is copied only if the fit also holds it, or it is a view."""
        if isinstance(stored := fit._stored.get(self.name), np.ndarray):  # a fast path that needs no backend
            return fit._whole(stored.copy())
        with fit._backend.activate():
            values = self._values(fit)
            held = (*fit._stored.values(), *fit.__dict__.get("_known", {}).values())
            is_new = getattr(values.flags, "owndata", False) and not any(values is array for array in held)
            return fit._whole(values if is_new else values.copy())


@any_library
def _field_in_callers_library(fit: "Batch", name: str) -> Array:
    """A field of a fit whose inputs came from another library, such as PyTorch, converted to that library."""
    return getattr(type(fit), name).for_caller(fit)


def _as_index(backend: Backend, part: Any) -> Any:
    """One component of an index, with lists, Series and arrays converted to arrays on `backend`."""
    if is_cupy(part):
        return backend.put(part)
    if isinstance(part, list) or np.ndim(part) > 0:
        numbers = np.asarray(part)
        return backend.put(numbers if numbers.size or numbers.dtype == bool else numbers.astype(int))
    return part


class Batch(Carrier):
    """Results of a batch of models.

    Attributes
    ----------
    shape : tuple of int
        The batch shape; ``()`` for one model.
    device : str
        Where the fit ran: ``"cpu"``, ``"numpy"``, ``"cuda:0"``, ...
    """

    _matching = RowMatching()
    _has_fields = True
    # estimability records (see _least_squares/estimable.py), for the models that need one. Record 0 is all zeros and
    # means none.
    _records: Array | None = None
    _axes: Axes | None = None  # the labels of its inputs, if they had any

    def __init__(self, stored: dict[str, Array], shape: Shape, p: int, device: str, kept: Iterable[str] | None) -> None:
        self._stored, self.shape, self._p, self.device, self._kept = stored, shape, p, device, kept

    @classmethod
    def assemble(
        cls, outcome: Outcome, shape: Shape, p: int, device: str, kept: Iterable[str] | None, **facts: Any
    ) -> Self:
        """Build a fit from flat results. Shared arrays get batch axes of length 1, and `facts` become attributes."""
        stored = dict(outcome.own)
        if len(shape) != 1:
            stored = {name: values.reshape(shape + values.shape[1:]) for name, values in stored.items()}
        for name, values in outcome.common.items():
            stored[name] = values.reshape((1,) * len(shape) + values.shape[1:])
        fit = cls(stored, shape, p, device, kept)
        fit.__dict__.update(facts)
        return fit

    @classmethod
    @cache
    def field_names(cls) -> tuple[str, ...]:
        return tuple(name for name in dir(cls) if isinstance(getattr(cls, name), field))

    @property
    def _backend(self) -> Backend:
        return destination_of([self._stored["status"]], self.device)

    @property
    def _xp(self) -> Any:
        return self._backend.xp

    def _held(self) -> list[Array]:
        return [self._stored["status"]]

    def _need(self, what: str) -> None:
        """Raise if the fit was made with `keep`, and so lacks the state that `what` is computed from."""
        if self._kept is not None:
            raise AttributeError(
                f"{what} is not available, because the fit was made with keep={self._kept!r}; "
                f"fit again {'with it in keep, or ' if what in self.field_names() else ''}without keep"
            )

    def _kept_arrays(self, names: Iterable[str]) -> dict[str, Array]:
        """The arrays to store for ``keep=names``."""
        return {name: getattr(type(self), name).own(self) for name in names}

    def _has(self, name: str) -> bool:
        return name in self.field_names() and (self._kept is None or name in self._kept)

    def _whole(self, values: Array) -> Array:
        """Broadcast `values` to the batch shape. Shared matrices stay a broadcast view; smaller values are copied."""
        axes = len(self.shape)
        if values.shape[:axes] != self.shape:
            broadcast = self._xp.broadcast_to(values, self.shape + values.shape[axes:])
            values = broadcast if values.ndim - axes > 1 else broadcast.copy()
        # One model's numbers are NumPy scalars, which hash and format as numbers do.
        return values if values.ndim else values[()]

    def __getstate__(self) -> dict[str, Any]:
        derived = {"_known", *self.field_names()}
        return {name: value for name, value in self.__dict__.items() if name not in derived}

    def __getitem__(self, index: Any) -> Self:
        """The fit of the models that `index` would choose from an array of the batch shape."""
        key = list(index) if isinstance(index, tuple) else [index]
        is_last = len(key) == len(self.shape) or any(part is ... for part in key[:-1])
        plain: Any = self._wrapping.plain if self._wrapping else self
        if key and is_mask(key[-1]) and is_last and not any(part is None for part in key):
            key[-1] = plain._in_own_order(key[-1])
        traits = plain._axes.labels.get(Axis.TRAITS) if plain._axes else None
        if key and is_mask(key[0]) and traits is not None and not is_default(key[0].index):
            key[0] = mask_along(key[0], traits)
        return self._select(*key)

    def _in_own_order(self, mask: Any) -> Any:
        """Align a boolean Series with the labels of the last batch axis: groups, windows or models."""
        if isinstance(self._matching, ByGroup):
            labels = self._matching.labels.get() if is_cupy(self._matching.labels) else self._matching.labels
        else:
            axis = Axis.ROWS if isinstance(self._matching, ByWindow) else Axis.MODELS
            known = self._axes or Axes({})
            labels = known.labels.get(known.dims[-1] if known.dims and axis is Axis.MODELS else axis)
        # A default index, as `to_frame` gives, means positions and not labels.
        return mask if labels is None or is_default(mask.index) else mask_along(mask, labels)

    @in_own_library
    def _select(self, *index: Any) -> Self:
        with self._backend.activate():
            key = tuple(_as_index(self._backend, part) for part in index)
            fit = self._take(*key)
            fit._matching = self._matching.select(self, key, fit.shape)
            fit._drop_unused_records()
        fit._axes = self._axes and self._axes.select(self.shape, key)
        return fit

    def _drop_unused_records(self) -> None:
        if self._records is not None:
            xp, numbers = self._xp, self._stored[RECORD]
            used = xp.unique(xp.concatenate([xp.zeros(1, numbers.dtype), numbers.ravel()]))
            places = xp.searchsorted(used, numbers.ravel()).astype(numbers.dtype)
            self._records, self._stored[RECORD] = self._records[used], places.reshape(numbers.shape)

    def _take(self, *key: Any) -> Self:
        """The models that `key` selects, as a stack without a layout."""
        xp, axes = self._xp, len(self.shape)
        shape = self._stored["status"][key].shape

        def choose(values: Array) -> Array:
            inner = values.shape[axes:]
            if values.shape[:axes] != self.shape:
                return values.reshape((1,) * len(shape) + inner)
            return xp.asarray(values[key + (slice(None),) * len(inner)])

        fit = copy.copy(self)
        fit._stored, fit.shape = {name: choose(values) for name, values in self._stored.items()}, shape
        fit._matching = RowMatching()
        return fit

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("a fit of one model has no length")
        return self.shape[0]

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Self]:
        return (self[index] for index in range(len(self)))
