"""Reads rows into float64 tiles, with each column contiguous."""

from collections.abc import Iterator

import numpy as np

from gpuaurora._rows import Rows
from gpuaurora._types import Array

SEGMENT_ROWS = 4096


def segments(rows: Rows, at_least: int = 0) -> Iterator[Rows]:
    """The models along one axis, a run of rows at a time."""
    length = max(SEGMENT_ROWS, at_least)
    for start in range(0, max(rows.n, 1), length):
        yield (rows if rows.n <= length else rows.between(start, start + length)).flat(np)


def clear_unused(columns: list[Array], rows: Rows) -> Array | None:
    """Zero, in place, the rows of ``(models, width, n)`` tiles that count nowhere.

    Returns the weights, 0 on those rows, or None if every row has weight 1.
    """
    weights = None if rows.weights is None else rows.weights.astype(float)
    unused = np.zeros((1, 1), bool) if weights is None else weights == 0
    if rows.omit:
        for tile in columns:
            unused = unused | np.isnan(tile).any(axis=1)
        if weights is not None:
            unused |= np.isnan(weights)
    if not unused.any():
        return weights
    bits = np.subtract(unused, 1, dtype=np.int64)  # a mask clears NaN too, and is much faster than a choice
    for tile in columns:
        np.bitwise_and(tile.view(np.int64), bits[: len(tile), None], out=tile.view(np.int64))
    return (bits & (np.ones(1) if weights is None else weights).view(np.int64)).view(float)


def load(rows: Rows, ones: bool) -> tuple[Array, Array | None]:
    """``[X | y]'`` or ``[X | y | 1]'`` for flat rows, and the weights as `clear_unused` gives them."""
    p = rows.p
    tile = np.empty((rows.count, p + 1 + ones, rows.n))
    tile[:, :p] = rows.X.mT
    tile[:, p] = rows.target
    tile[:, p + 1 :] = 1
    return tile, clear_unused([tile], rows)
