"""Reads rows of any layout, dtype and strides into float64 tiles of bounded size."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.rows import Rows
from gpuaurora._linalg.twins import TILE
from gpuaurora._types import Array


class Tile(NamedTuple):
    """Some rows of some models. A row with weight 0, or with an omitted NaN, holds zeros."""

    columns: Array  # (models, p + 2, n): [X | y - offset | 1], transposed
    weights: Array  # (models, n)
    y: Array  # (models, n)
    offset: Array  # (models, n), or 0


def load(rows: Rows, xp: Any = np) -> Tile:
    rows, p = rows.flat(xp), rows.p
    columns, weights = xp.ones((rows.count, p + 2, rows.n)), xp.ones((rows.count, rows.n))
    columns[:, :p], columns[:, p] = as_float64(rows.X).mT, as_float64(rows.y)
    if rows.weights is not None:
        weights[...] = as_float64(rows.weights)
    offset = xp.zeros(()) if rows.offset is None else as_float64(rows.offset).copy()
    if rows.omit:
        weights[xp.isnan(columns).any(axis=1) | xp.isnan(weights) | xp.isnan(offset)] = 0
    if (unused := weights == 0).any():
        columns.mT[unused], offset = 0, xp.where(unused, 0, offset)
    y = columns[:, p].copy()
    columns[:, p] -= offset
    return Tile(columns, weights, y, offset)


def tiles(rows: Rows) -> Iterator[tuple[slice, Tile]]:
    """Each tile, with the slice of the models of `rows` that it holds. Where rows are cut depends on `p` alone."""
    width, numbers = rows.p + 2, rows.numbers(np)
    height = max(TILE // width, 4 * width)
    chunk_size = max(TILE // (width * (min(rows.n, height) + width)), 1)
    for first in range(0, rows.count, chunk_size):
        some = rows if rows.count <= chunk_size else rows.only(numbers[first : first + chunk_size])
        for start in range(0, rows.n, height):
            yield slice(first, first + chunk_size), load(some.between(start, start + height))
