"""The rows of a batch of models, described without copying them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import cache, singledispatch
from typing import Any

import numpy as np

from gpuaurora._types import Array, Shape

Window = tuple[slice, ...]  # a slice for each batch axis


@dataclass(slots=True)
class Rows:
    """``X (..., n, p)``, ``y (..., n)`` and ``weights (..., n)``, whose leading axes broadcast to `batch`.

    With a `height`, the models are ragged: each has the rows at places ``extras["begin"]`` up to ``extras["end"]`` of
    `order`, or of the arrays themselves. With a `column`, each has that as one more column of X.
    """

    X: Array
    y: Array
    weights: Array | None
    batch: Shape
    omit: bool = False  # whether a row with a NaN is dropped
    models: Array | None = None  # flat numbers of the models meant, if not all
    extras: dict[str, Array] = field(default_factory=dict)  # other inputs ``(..., k)`` that each model has its share of
    offset: Array | None = None  # (..., n): a known part of each row's linear predictor
    height: int | None = None  # at least the rows of any of these models
    order: Array | None = None  # (n,) row numbers
    column: Array | None = None  # (..., n)
    missing: float = math.nan  # the value that stands for NaN in `column`
    pieces: Any = None  # the `_pieces.Pieces` that reads them, if the rows are not at hand
    whole: int | None = None  # in a piece, the `n` of the rows that it was cut from, which fixes its segments

    @property
    def n(self) -> int:
        return self.X.shape[-2] if self.height is None else self.height

    @property
    def mean_rows(self) -> float:
        """Of a model, roughly. Groups have a height of at least their device's smallest class."""
        if self.height is None or not self.count:
            return self.n
        begin, end = self.extras["begin"], self.extras["end"]
        return min(float((end - begin).mean()), self.n) if isinstance(begin, np.ndarray) else self.n

    @property
    def p(self) -> int:
        return self.X.shape[-1] + (self.column is not None)

    @property
    def plain(self) -> bool:
        """Whether X is each model's whole design."""
        return self.height is None and self.column is None

    @property
    def count(self) -> int:
        return math.prod(self.batch) if self.models is None else len(self.models)

    @property
    def target(self) -> Array:
        """What least squares fits: y less the offset."""
        return self.y if self.offset is None else as_float64(self.y) - as_float64(self.offset)

    @property
    def shares_design(self) -> bool:
        """Whether several models have the same X and the same weights."""
        several = self.count > 1 and self.plain
        return several and is_shared(self.X, 2) and (self.weights is None or is_shared(self.weights, 1))

    def arrays(self) -> list[tuple[Array, int]]:
        """Each array, with the number of its axes after the batch."""
        vectors = (self.y, self.weights, self.offset, self.order, self.column, *self.extras.values())
        return [(self.X, 2), *[(vector, 1) for vector in vectors if vector is not None]]

    def numbers(self, xp: Any) -> Array:
        """The flat numbers of the models meant."""
        return xp.arange(self.count) if self.models is None else self.models

    def only(self, models: Array | None) -> "Rows":
        return replace(self, models=models)

    def apply(self, change: Callable[[Array, int], Array], batch: Shape) -> "Rows":
        """New rows from ``change(array, inner)``, where `inner` counts the array's axes after the batch."""
        weights, offset, order, column = (
            None if array is None else change(array, 1)
            for array in (self.weights, self.offset, self.order, self.column)
        )
        extras = {name: change(array, 1) for name, array in self.extras.items()}
        X, y = change(self.X, 2), change(self.y, 1)
        layout = self.height, order, column, self.missing, self.pieces, self.whole
        return Rows(X, y, weights, batch, self.omit, None, extras, offset, *layout)

    def within(self, window: Window) -> "Rows":
        """A view of the models in `window`."""
        return self.apply(lambda array, inner: cut(array, inner, window), window_shape(window))

    def design(self, xp: Any) -> "Rows":
        """The first model alone, with a response of zeros."""
        first = self.within(tuple(slice(0, 1) for _ in self.batch))
        return replace(first, y=xp.broadcast_to(xp.zeros(1), (self.n,)))

    def between(self, start: int, stop: int) -> "Rows":
        """A view of these rows of the same models."""
        if self.height is not None:
            begin, end = self.extras["begin"], self.extras["end"]
            spans = {"begin": begin + start, "end": end}
            return replace(self, extras=self.extras | spans, height=min(stop, self.height) - start)
        rows = self.apply(lambda array, inner: array[(..., slice(start, stop), slice(None))[: inner + 1]], self.batch)
        return replace(rows, models=self.models, extras=self.extras)

    def per_model(self, xp: Any, array: Array, inner: int = 1) -> Array:
        """`array` with the models meant along one axis. May copy."""
        tail = array.shape[array.ndim - inner :]
        whole = xp.broadcast_to(array, self.batch + tail)
        if self.models is None:
            return whole.reshape(self.count, *tail)
        return whole[xp.unravel_index(self.models, self.batch)]

    def at_places(self, xp: Any, array: Array, places: Array, inner: int = 1) -> Array:
        """Each model's entries at its own ``(models, k)`` places on the first axis of `array` after the batch."""
        if is_shared(array, inner):
            return take(array[(0,) * (array.ndim - inner)], places, 0)
        whole = xp.broadcast_to(array, self.batch + array.shape[array.ndim - inner :])
        return whole[(*xp.unravel_index(self.numbers(xp)[:, None], self.batch), places)]

    def gather(self, xp: Any, places: Array, live: Array) -> "Rows":
        """Plain copies of ragged models' rows at ``(models, k)`` places. Those that are not `live` get weight 0."""
        if not self.X.shape[-2]:
            return Rows(xp.zeros((*live.shape, self.p)), live, live, (self.count,))
        places = xp.where(live, places, 0)
        places = places if self.order is None else self.order.take(places)
        y, weights, offset = (
            None if array is None else self.at_places(xp, array, places)
            for array in (self.y, self.weights, self.offset)
        )
        if not live.all():
            weights = live.astype(float) if weights is None else xp.where(live, weights, 0.0)
        return Rows(self.at_places(xp, self.X, places, 2), y, weights, (self.count,), self.omit, offset=offset)

    def chosen(self, xp: Any) -> "Rows":
        """The models meant, along one axis, which has length 1 in an array that they share. May copy."""

        def flatten(array: Array, inner: int) -> Array:
            if is_shared(array, inner):
                return array[(0,) * (array.ndim - inner)][None]
            return self.per_model(xp, array, inner)

        return self.apply(flatten, (self.count,))

    def flat(self, xp: Any) -> "Rows":
        """As `chosen`, and plain."""
        if self.height is not None:
            places = self.per_model(xp, self.extras["begin"]) + xp.arange(self.height)
            return self.gather(xp, places, places < self.per_model(xp, self.extras["end"]))
        rows = self.chosen(xp)
        if rows.column is not None:
            X, column = xp.empty((self.count, self.n, self.p)), as_float64(rows.column)
            X[..., :-1], X[..., -1] = as_float64(rows.X), xp.where(column == self.missing, math.nan, column)
            rows.X, rows.column = X, None
        return rows


def take(table: Array, places: Array, axis: int) -> Array:
    """`table.take`, which is faster than indexing, unless it would first copy the whole table."""
    if table.flags.c_contiguous and table.dtype.isnative:
        return table.take(places, axis=axis)
    return table[(*[slice(None)] * (axis % table.ndim), places)]


def is_shared(array: Array, inner: int) -> bool:
    """Whether every model reads the same memory of `array`."""
    leading = array.ndim - inner
    return all(size == 1 or (size > 1 and step == 0) for size, step in zip(array.shape[:leading], array.strides))  # noqa: B905


def collapse(array: Array, inner: int = 0) -> Array:
    """A view in which each broadcast batch axis has length 1."""
    steps = array.strides[: array.ndim - inner]
    return array[tuple(slice(None) if step else slice(0, 1) for step in steps)] if 0 in steps else array


def cut(array: Array, inner: int, window: Window) -> Array:
    """The part of `array` that the models in `window` read. Broadcast axes stay as they are."""
    leading = array.ndim - inner
    parts = window[len(window) - leading :]
    return array[(*(slice(None) if size == 1 else part for size, part in zip(array.shape, parts, strict=False)), ...)]


def window_shape(window: Window) -> Shape:
    return tuple(part.stop - part.start for part in window)


def windows(batch: Shape, limit: int) -> Iterator[tuple[slice, Window]]:
    """Cut a batch into runs of at most `limit` models. Yields each run's flat range and its window."""
    start = 0
    while True:
        stop, window = window_at(batch, start, limit)
        yield slice(start, stop), window
        if (start := stop) == math.prod(batch):
            return


def window_at(batch: Shape, start: int, limit: int) -> tuple[int, Window]:
    """The longest run of at most `limit` models from flat number `start` that is a window, and where it stops."""
    limit = max(limit, 1)
    if not start and math.prod(batch) <= limit:
        return math.prod(batch), tuple(slice(0, size) for size in batch)
    index = [start // math.prod(batch[a + 1 :]) % size for a, size in enumerate(batch)]
    axis = next(a for a in range(len(batch)) if math.prod(batch[a + 1 :]) <= limit and not any(index[a + 1 :]))
    inner = math.prod(batch[axis + 1 :])
    run = min(limit // inner, batch[axis] - index[axis])
    lengths = (*[1] * axis, run, *batch[axis + 1 :])
    return start + run * inner, tuple(slice(i, i + length) for i, length in zip(index, lengths, strict=True))


@cache
def readable(dtype: np.dtype) -> np.dtype:
    """The nearest dtype that the kernels read."""
    if dtype.kind == "f" and dtype.itemsize not in (4, 8):
        return np.dtype(np.float32 if dtype.itemsize < 4 else float)
    return dtype.newbyteorder("=")


@singledispatch
def as_float64(array: Array) -> Array:
    """The same values in float64, not copied if they are so already.

    An input goes through this before any array operation that is not a primitive or a plain copy: CuPy's casts,
    comparisons and arithmetic take a subnormal float32 for zero. The CUDA backend registers a cast that does not.
    """
    return array.astype(float, copy=False)


def batch_of(*operands: tuple[Array | None, int]) -> Shape:
    """The batch shape of ``(array, inner)`` pairs."""
    shapes = {array.shape[: array.ndim - inner] for array, inner in operands if array is not None}
    return shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
