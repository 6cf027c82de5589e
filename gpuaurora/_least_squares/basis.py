"""The columns that a batch of models shares, in the form that their own columns are projected on."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares.rules import TINY_VALUE
from gpuaurora._types import Array


def own_place(rows: Rows) -> int:
    """Which column of ``[X | y | 1]`` differs between the models: a scanned one if there is any, or else y."""
    return rows.p if rows.column is None else rows.p - 1


def own_vectors(rows: Rows) -> Array:
    return rows.y if rows.column is None else rows.column


def sparse_parts(n: int) -> int:
    """The parts in which a sparse vector of length `n` is summed, so that the rounding errors of each stay small."""
    return -(-n // 32_768)


class Tiles(NamedTuple):
    """The copy of a basis that the kernel `project` reads."""

    columns: Array
    norms: Array
    split: bool  # whether each entry is a head and a tail


@dataclass
class Basis:
    table: Array  # (n, p + 2): [X | y | 1] in float64, with zeros in column `own` and in the rows that are left out
    weights: Array | None  # (n,), which is 0 for a row that is left out; None if all rows count alike
    weighted: bool  # whether any weight may be other than 0 or 1
    own: int
    tiles: Tiles | None = None  # made on first use

    @classmethod
    def of(cls, xp: Any, rows: Rows) -> "Basis":
        """From the first of these models."""

        def first(array: Array, inner: int = 1) -> Array:
            return as_float64(array[(0,) * (array.ndim - inner)])

        table, own = xp.zeros((rows.n, rows.p + 2)), own_place(rows)
        table[:, : rows.X.shape[-1]], table[:, -1] = first(rows.X, 2), 1.0
        if rows.column is not None:
            table[:, -2] = first(rows.y)
        if rows.weights is None and not rows.omit:
            return cls(table, None, False, own)
        weights = xp.ones(rows.n) if rows.weights is None else first(rows.weights).copy()
        if rows.omit:
            weights = xp.where(xp.isnan(table).any(axis=1) | xp.isnan(weights), 0.0, weights)
        return cls(xp.where(weights[:, None] == 0, 0.0, table), weights, rows.weights is not None, own)

    def as_rows(self, batch: tuple[int, ...], **fields: Any) -> Rows:
        return Rows(self.table[:, :-2], self.table[:, -2], self.weights if self.weighted else None, batch, **fields)

    def tallies(self, xp: Any) -> Array:
        """The scalars of a triangle record."""
        weights = xp.ones(len(self.table)) if self.weights is None else self.weights
        table = self.table
        invalid = ~(xp.isfinite(table).all() & ((weights >= 0) & (weights < np.inf)).all())
        tiny = ((table > -TINY_VALUE) & (table < TINY_VALUE) & (table != 0)).any()
        tiny |= ((weights > 0) & (weights < TINY_VALUE)).any()
        logs = xp.log(xp.where(weights > 0, weights, 1.0)).sum() if self.weighted else xp.zeros(())
        return xp.stack([count.astype(float) for count in ((weights != 0).sum(), logs, invalid, tiny)])
