"""The rows of a batch of models, described without copying them."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cache, singledispatch
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._types import Array, Shape

BatchChunk = tuple[slice, ...]  # a slice for each batch axis
_INPUTS = (
    "begin",
    "end",
    "start",
    "theta",
    "lam",
    "tree",
    "fine_tree",
    "planted",
    "table",
    "number",
    "y_row",
    "column_row",
)
_get_inputs = attrgetter(*_INPUTS)


class Deferred(NamedTuple):
    """Matrices, sparse or dense, whose rows are the models' vectors. Those are copied out a batch chunk at a time.

    Until then, the field of `Rows` that has the same name is a stand-in, which gives only a length and a dtype.
    """

    y: Any = None
    weights: Any = None
    offset: Any = None
    column: Any = None


@dataclass(slots=True)
class Rows:
    """The data of a batch: ``X (..., n, p)``, ``y (..., n)`` and ``weights (..., n)``, broadcast to `batch`.

    With a `height`, the models are ragged (groups or windows): each takes the rows ``order[begin:end]``, or
    ``begin:end`` if there is no `order`. With a `column` (a scan), each model's design is ``[X, column]``.
    """

    X: Array
    y: Array
    weights: Array | None
    batch: Shape
    omit: bool = False  # whether a row with a NaN is dropped
    models: Array | None = None  # flat indices of the selected models; None selects all
    offset: Array | None = None  # (..., n): a known part of each row's linear predictor
    height: int | None = None  # an upper bound on the number of rows of a ragged model
    order: Array | None = None  # (n,): row indices, sorted by group
    column: Array | None = None  # (..., n)
    missing: float = math.nan  # the value that stands for NaN in `column`
    reader: Any = None  # a `row_chunks.ChunkReader`, if the rows are read a row chunk at a time
    whole: int | None = None  # in a row chunk, `n` of the whole model, which fixes the length of its segments
    deferred: Deferred | None = None
    # Per-model inputs, which have no row axis. They are ``(..., 1)`` unless a shape is given.
    begin: Array = None
    end: Array = None
    start: Array = None  # (..., p): the starting coefficients of a GLM
    theta: Array = None  # the shape parameter of the negative binomial
    lam: Array = None  # the smoothing parameter
    tree: Array = None  # (..., k): a tree of Gram matrices of blocks of rows, in double-double, for rolling windows
    fine_tree: Array = None  # (..., k): the same tree in triple-double, built on first use
    planted: Array = None  # whether `fine_tree` has been filled
    table: Array = None  # which long table a ragged model's rows come from, where there are several
    number: Array = None  # the model's flat index in the whole batch, for rows that Dask holds
    y_row: Array = None  # the model's row of a `deferred` y, and of deferred weights and offsets
    column_row: Array = None  # its row of deferred scanned columns

    @property
    def n(self) -> int:
        return self.X.shape[-2] if self.height is None else self.height

    @property
    def mean_rows(self) -> float:
        """The mean number of rows of a model, or the upper bound `n` if `begin` and `end` are on a GPU."""
        if self.height is None or not self.count:
            return self.n
        begin, end = self.begin, self.end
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
        """The response of least squares, ``y - offset``."""
        return self.y if self.offset is None else as_float64(self.y) - as_float64(self.offset)

    @property
    def shares_design(self) -> bool:
        """Whether several models have the same X and the same weights."""
        several = self.count > 1 and self.plain
        return several and is_shared(self.X, 2) and (self.weights is None or is_shared(self.weights, 1))

    @property
    def shares_trait(self) -> bool:
        """Whether only the scanned column differs along the last batch axis. That is not so for a scan of pairs."""
        others = self.y, self.weights, self.offset, self.theta, self.y_row
        return all(array is None or array.shape[-2:-1] in ((), (1,)) for array in others)

    def arrays(self) -> list[tuple[Array, int]]:
        """Each array, with the number of its axes after the batch."""
        vectors = (self.y, self.weights, self.offset, self.order, self.column, *_get_inputs(self))
        return [(self.X, 2), *[(vector, 1) for vector in vectors if vector is not None]]

    def inputs(self) -> dict[str, Array]:
        """The per-model inputs that are present, by name."""
        return {name: array for name, array in zip(_INPUTS, _get_inputs(self), strict=True) if array is not None}

    def without_inputs(self) -> "Rows":
        absent: dict[str, Any] = dict.fromkeys(_INPUTS)
        return replace(self, **absent)

    def numbers(self, xp: Any) -> Array:
        """The flat indices of the selected models."""
        return xp.arange(self.count) if self.models is None else self.models

    def only(self, models: Array | None) -> "Rows":
        return replace(self, models=models)

    def apply(self, change: Callable[[Array, int], Array], batch: Shape) -> "Rows":
        """New rows from ``change(array, inner)``, where `inner` counts the array's axes after the batch."""
        weights, offset, order, column = (
            None if array is None else change(array, 1)
            for array in (self.weights, self.offset, self.order, self.column)
        )
        inputs = {name: change(array, 1) for name, array in self.inputs().items()}
        X, y = change(self.X, 2), change(self.y, 1)
        structure = self.height, order, column, self.missing, self.reader, self.whole, self.deferred
        return Rows(X, y, weights, batch, self.omit, None, offset, *structure, **inputs)

    def within(self, chunk: BatchChunk) -> "Rows":
        """A view of the models in `chunk`."""
        return self.apply(lambda array, inner: cut(array, inner, chunk), chunk_shape(chunk))

    def design(self, xp: Any) -> "Rows":
        """The first model alone, with a response of zeros."""
        first = self.within(tuple(slice(0, 1) for _ in self.batch))
        return replace(first, y=xp.broadcast_to(xp.zeros(1), (self.n,)))

    def between(self, start: int, stop: int) -> "Rows":
        """A view of rows ``start:stop`` of each model."""
        if self.height is not None:
            return replace(self, begin=self.begin + start, height=min(stop, self.height) - start)
        rows = self.apply(lambda array, inner: array[(..., slice(start, stop), slice(None))[: inner + 1]], self.batch)
        return replace(rows, models=self.models, **self.inputs())

    def per_model(self, xp: Any, array: Array, inner: int = 1) -> Array:
        """`array` broadcast to the batch, with the selected models along one axis. May copy."""
        tail = array.shape[array.ndim - inner :]
        whole = xp.broadcast_to(array, self.batch + tail)
        if self.models is None:
            return whole.reshape(self.count, *tail)
        return whole[xp.unravel_index(self.models, self.batch)]

    def at_places(self, xp: Any, array: Array, places: Array, inner: int = 1) -> Array:
        """Index the first axis of `array` after the batch, with each model's own row of ``places (models, k)``."""
        if is_shared(array, inner):
            return take(array[(0,) * (array.ndim - inner)], places, 0)
        whole = xp.broadcast_to(array, self.batch + array.shape[array.ndim - inner :])
        return whole[(*xp.unravel_index(self.numbers(xp)[:, None], self.batch), places)]

    def gather(self, xp: Any, places: Array, live: Array) -> "Rows":
        """Copy the rows of ragged models at ``places (models, k)`` into a stack. Rows not `live` get weight 0."""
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
        """The selected models along one batch axis, which has length 1 in an array that they share. May copy."""

        def flatten(array: Array, inner: int) -> Array:
            if is_shared(array, inner):
                return array[(0,) * (array.ndim - inner)][None]
            return self.per_model(xp, array, inner)

        return self.apply(flatten, (self.count,))

    def flat(self, xp: Any) -> "Rows":
        """As `chosen`, but with explicit designs: ragged models are padded to `height`, and `column` is joined to X."""
        if self.height is not None:
            places = self.per_model(xp, self.begin) + xp.arange(self.height)
            return self.gather(xp, places, places < self.per_model(xp, self.end))
        rows = self.chosen(xp)
        if rows.column is not None:
            X, column = xp.empty((self.count, self.n, self.p)), as_float64(rows.column)
            X[..., :-1], X[..., -1] = as_float64(rows.X), xp.where(column == self.missing, math.nan, column)
            rows.X, rows.column = X, None
        return rows


def take(table: Array, places: Array, axis: int) -> Array:
    """``table.take(places, axis)``, or fancy indexing where the faster `take` would first copy the whole table."""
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


def cut(array: Array, inner: int, chunk: BatchChunk) -> Array:
    """The part of `array` that the models in `chunk` read. Broadcast axes stay as they are."""
    leading = array.ndim - inner
    parts = chunk[len(chunk) - leading :]
    return array[(*(slice(None) if size == 1 else part for size, part in zip(array.shape, parts, strict=False)), ...)]


def chunk_shape(chunk: BatchChunk) -> Shape:
    return tuple(part.stop - part.start for part in chunk)


def batch_chunks(batch: Shape, limit: int) -> Iterator[tuple[slice, BatchChunk]]:
    """Split a batch into chunks of at most `limit` models. Yields each one's flat range and its slice per axis."""
    start = 0
    while True:
        stop, chunk = chunk_at(batch, start, limit)
        yield slice(start, stop), chunk
        if (start := stop) == math.prod(batch):
            return


def chunk_at(batch: Shape, start: int, limit: int) -> tuple[int, BatchChunk]:
    """The flat end and the slices of the largest batch chunk of at most `limit` models that begins at `start`.

    A batch chunk is both contiguous in C order and rectangular, so that slicing gives a view of it.
    """
    limit = max(limit, 1)
    if not start and math.prod(batch) <= limit:
        return math.prod(batch), tuple(slice(0, size) for size in batch)
    index = [start // math.prod(batch[a + 1 :]) % size for a, size in enumerate(batch)]
    axis = next(a for a in range(len(batch)) if math.prod(batch[a + 1 :]) <= limit and not any(index[a + 1 :]))
    inner = math.prod(batch[axis + 1 :])
    extent = min(limit // inner, batch[axis] - index[axis])
    lengths = (*[1] * axis, extent, *batch[axis + 1 :])
    return start + extent * inner, tuple(slice(i, i + length) for i, length in zip(index, lengths, strict=True))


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
