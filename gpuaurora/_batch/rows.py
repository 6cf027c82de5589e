"""The rows of a batch of models, described without copying them."""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.broadcasting import BatchChunk, chunk_shape, cut, is_shared, take
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._types import Array, Shape

_INPUTS = (
    "begin",
    "end",
    "start",
    "lower",
    "upper",
    "theta",
    "lam",
    "tree",
    "fine_tree",
    "fine_tree_built",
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
    Rows that are not ragged have an `order` only while a clustered sandwich reads them.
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
    cluster: Array = None  # (n,): a number from 0 up for each row, where the errors are clustered
    times: Array = None  # (n,) int64: what ages are counted in, if not in rows
    halflife: float = math.inf  # if finite, a ragged model's `weights` halve with each such age before its last row
    # Per-model inputs, which have no row axis. They are ``(..., 1)`` unless a shape is given.
    begin: Array = None
    end: Array = None
    start: Array = None  # (..., p): the starting coefficients of a GLM or a curve
    lower: Array = None  # (..., p): the bounds of a curve's parameters
    upper: Array = None
    theta: Array = None  # the shape parameter of the negative binomial
    lam: Array = None  # the smoothing parameter
    tree: Array = None  # (..., k): a tree of Gram matrices of blocks of rows, in double-double, for rolling windows
    fine_tree: Array = None  # (..., k): the same tree in triple-double, built on first use
    fine_tree_built: Array = None  # whether `fine_tree` has been filled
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
        return min(float((end.sum() - begin.sum()) / end.size), self.n) if isinstance(begin, np.ndarray) else self.n

    @property
    def p(self) -> int:
        return self.X.shape[-1] + (self.column is not None)

    @property
    def is_discounted(self) -> bool:
        return self.halflife < math.inf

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
        along_rows = self.y, self.weights, self.offset, self.order, self.column, self.cluster, self.times
        return [(self.X, 2), *[(vector, 1) for vector in along_rows + _get_inputs(self) if vector is not None]]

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
        weights, offset, order, column, cluster, times = (
            None if array is None else change(array, 1)
            for array in (self.weights, self.offset, self.order, self.column, self.cluster, self.times)
        )
        inputs = {name: change(array, 1) for name, array in self.inputs().items()}
        X, y = change(self.X, 2), change(self.y, 1)
        structure = self.height, order, column, self.missing, self.reader, self.whole, self.deferred, cluster
        return Rows(X, y, weights, batch, self.omit, None, offset, *structure, times, self.halflife, **inputs)

    def within(self, chunk: BatchChunk) -> "Rows":
        """A view of the models in `chunk`."""
        return self.apply(lambda array, inner: cut(array, inner, chunk), chunk_shape(chunk))

    def design(self, xp: Any) -> "Rows":
        """The first model alone, with a response of zeros."""
        first = self.within(tuple(slice(0, 1) for _ in self.batch))
        return replace(first, y=xp.broadcast_to(xp.zeros(1), (self.n,)))

    def between(self, start: int, stop: int) -> "Rows":
        """Rows ``start:stop`` of each model. They are a view, unless they are in an `order` and not ragged."""
        if self.height is not None:
            return replace(self, begin=self.begin + start, height=min(stop, self.height) - start)
        index = slice(start, stop) if self.order is None else self.order.reshape(-1)[start:stop]
        table = replace(self.without_inputs(), order=None)
        rows = table.apply(lambda array, inner: array[(..., index, slice(None))[: inner + 1]], self.batch)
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

    def discount(self, xp: Any, places: Array) -> Array:
        """The factors by which ragged models discount their rows at ``places (models, k)``."""
        now, then = xp.maximum(self.per_model(xp, self.end) - 1, 0), places
        if self.times is not None:
            now, then = (self.times.take(at if self.order is None else self.order.take(at)) for at in (now, then))
        return xp.exp2(xp.minimum(then - now, 0) / self.halflife)

    def gather(self, xp: Any, places: Array, live: Array) -> "Rows":
        """Copy the rows of ragged models at ``places (models, k)`` into a stack. Rows not `live` get weight 0."""
        if not self.X.shape[-2]:
            return Rows(xp.zeros((*live.shape, self.p)), live, live, (self.count,))
        places = xp.where(live, places, 0)
        discount = self.discount(xp, places) if self.is_discounted else None
        places = places if self.order is None else self.order.take(places)
        y, weights, offset, cluster = (
            None if array is None else self.at_places(xp, array, places)
            for array in (self.y, self.weights, self.offset, self.cluster)
        )
        weights = weights if discount is None else as_float64(weights) * discount
        if not live.all():
            weights = live.astype(float) if weights is None else xp.where(live, weights, 0.0)
        X = self.at_places(xp, self.X, places, 2)
        return Rows(X, y, weights, (self.count,), self.omit, offset=offset, cluster=cluster)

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
        rows = (self if self.order is None else self.between(0, self.n)).chosen(xp)
        if rows.column is not None:
            X, column = xp.empty((self.count, self.n, self.p)), as_float64(rows.column)
            X[..., :-1], X[..., -1] = as_float64(rows.X), xp.where(column == self.missing, math.nan, column)
            rows.X, rows.column = X, None
        return rows
