"""Sums and inner products."""

import numpy as np

from gpuaurora._linalg.twins.compensated import running_sum
from gpuaurora._linalg.twins.compensated import two_product
from gpuaurora._linalg.twins.compensated import two_sum
from gpuaurora._least_squares.twins.tiles import TILE
from gpuaurora._batch.rows import batch_of
from gpuaurora._batch.rows import cut
from gpuaurora._batch.rows import window_shape
from gpuaurora._batch.rows import windows
from gpuaurora._types import Array


def _in_three_doubles(start: Array, a: Array, b: Array | None, b_low: Array | None) -> Array:
    """``start + a (b + b_low)``, where `start` has the whole batch shape."""
    hi, middle, lo = start, np.zeros(start.shape), np.zeros(start.shape)
    for first in range(0, a.shape[-1], TILE):
        run = np.s_[..., first : first + TILE]
        terms = np.broadcast_to(a[run].astype(float), (*start.shape, a[run].shape[-1]))
        small = [] if b_low is None else [terms * b_low[run]]
        if b is not None:
            terms, lost = two_product(terms, b[run].astype(float))
            small.append(lost)
        hi, lost = running_sum(np.concatenate([hi[..., None], terms], axis=-1))
        middle, lost = running_sum(np.concatenate([middle[..., None], lost, *small], axis=-1))
        lo += lost.cumsum(axis=-1)[..., -1]  # the order of `sum` would follow the strides
    top, rest = two_sum(hi, middle)
    return np.where(np.isfinite(middle), top + (rest + lo), hi)


def dot(
    a: Array,
    b: Array | None = None,
    *,
    b_low: Array | None = None,
    minus_from: Array | None = None,
    exact: bool = True,
) -> Array:
    out = np.empty(batch_of((a, 1), (b, 1), (minus_from, 0)))
    for _, window in windows(out.shape, TILE // max(a.shape[-1], 1)):
        left, right, low = (None if x is None else cut(x, 1, window) for x in (a, b, b_low))
        start = np.zeros(window_shape(window))
        if minus_from is not None:
            start -= cut(minus_from, 0, window)
        if exact or b is None:
            total = _in_three_doubles(start, left, right, low)
        else:  # the order of einsum's sum follows the strides
            total = start + np.einsum("...k,...k->...", *(np.ascontiguousarray(x, float) for x in (left, right)))
        out[window] = total if minus_from is None else 0.0 - total
    return out
