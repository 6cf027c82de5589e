"""Work on each entry or each row by itself, a tile at a time."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from gpuaurora._least_squares.twins.tiles import TILE
from gpuaurora._batch.rows import batch_of
from gpuaurora._batch.rows import cut
from gpuaurora._batch.rows import window_shape
from gpuaurora._batch.rows import windows
from gpuaurora._types import Array


def apply(function: Callable[..., Any], *inputs: Array | float) -> Any:
    arrays = [np.asarray(value) for value in inputs]
    batch = np.broadcast(*arrays).shape
    out: Array = None
    for _, window in windows(batch, TILE // 4):  # a formula has many temporaries
        result = function(*(cut(array, 0, window).astype(float) for array in arrays))
        parts = result if isinstance(result, tuple) else (result,)
        out = np.empty((len(parts), *batch)) if out is None else out
        for index, part in enumerate(parts):
            out[(index, *window)] = part
    return tuple(out[index, ...] for index in range(len(out))) if isinstance(result, tuple) else out[0, ...]


def leverage(X: Array, weights: Array | None, root: Array) -> Array:
    batch, (n, p) = batch_of((X, 2), (weights, 1), (root, 2)), X.shape[-2:]
    out = np.empty((math.prod(batch), n))
    run = max(TILE // p, 1)
    for flat, window in windows(batch, run // max(n, 1)):
        for first in range(0, n, run):
            rows = cut(X, 2, window)[..., first : first + run, :]
            w = np.ones(1) if weights is None else cut(weights, 1, window)[..., first : first + run].astype(float)
            # The order of a product's additions can follow the strides.
            projected = np.multiply(rows, np.sqrt(w)[..., None], order="C") @ cut(root, 2, window)
            values = np.where(w == 0, 0, np.vecdot(projected, projected))
            out[flat].reshape(*window_shape(window), n)[..., first : first + run] = values
    return out.reshape(*batch, n)
