"""Compensated sums and inner products, rows times coefficients, and leverages, in NumPy."""

import math
from typing import Any

import numpy as np

from gpuaurora._batch.broadcasting import batch_chunks, batch_of, chunk_shape, cut
from gpuaurora._linalg.twins import TILE
from gpuaurora._linalg.twins.compensated import Pair, running_sum, two_product, two_sum
from gpuaurora._types import Array


def _in_three_doubles(start: Array, a: Array, b: Array | None, b_low: Array | None) -> Pair:
    """``start + sum(a * (b + b_low))``, summed in three doubles and rounded to two. `start` has the batch shape."""
    hi, middle, lo = start, np.zeros(start.shape), np.zeros(start.shape)
    for first in range(0, a.shape[-1], TILE):
        tile = np.s_[..., first : first + TILE]
        terms = np.broadcast_to(a[tile].astype(float), (*start.shape, a[tile].shape[-1]))
        small = [] if b_low is None else [terms * b_low[tile]]
        if b is not None:
            terms, lost = two_product(terms, b[tile].astype(float))
            small.append(lost)
        hi, lost = running_sum(np.concatenate([hi[..., None], terms], axis=-1))
        middle, lost = running_sum(np.concatenate([middle[..., None], lost, *small], axis=-1))
        lo += lost.cumsum(axis=-1)[..., -1]  # the order of `sum` would follow the strides
    top, rest = two_sum(hi, middle)
    top, rest = two_sum(top, rest + lo)
    return np.where(np.isfinite(middle), top, hi), np.where(np.isfinite(rest), rest, 0.0)


def dot(
    a: Array,
    b: Array | None = None,
    *,
    b_low: Array | None = None,
    minus_from: Array | None = None,
    exact: bool = True,
    in_two: bool = False,
) -> Array:
    out = np.empty((1 + in_two, *batch_of((a, 1), (b, 1), (b_low, 1), (minus_from, 0))))
    for _, chunk in batch_chunks(out.shape[1:], TILE // max(a.shape[-1], 1)):
        left, right, low = (None if x is None else cut(x, 1, chunk) for x in (a, b, b_low))
        start = np.zeros(chunk_shape(chunk))
        if minus_from is not None:
            start -= cut(minus_from, 0, chunk)
        if exact or b is None:
            total = np.stack(_in_three_doubles(start, left, right, low)[: len(out)])
        else:  # the order of einsum's sum follows the strides
            total = start + np.einsum("...k,...k->...", *(np.ascontiguousarray(x, float) for x in (left, right)))
        out[:, *chunk] = total if minus_from is None else 0.0 - total
    return out if in_two else out[0, ...]


def rows_times_coef(X: Array, coef: Array, *, low: Array | None = None, **options: Any) -> Array:
    return dot(X, coef[..., None, :], b_low=None if low is None else low[..., None, :], **options)


def leverage(X: Array, weights: Array | None, root: Array) -> Array:
    batch, (n, p) = batch_of((X, 2), (weights, 1), (root, 2)), X.shape[-2:]
    out = np.empty((math.prod(batch), n))
    tile_rows = max(TILE // p, 1)
    for flat, chunk in batch_chunks(batch, tile_rows // max(n, 1)):
        for first in range(0, n, tile_rows):
            rows = cut(X, 2, chunk)[..., first : first + tile_rows, :]
            w = np.ones(1) if weights is None else cut(weights, 1, chunk)[..., first : first + tile_rows].astype(float)
            # The order of a product's additions can follow the strides.
            projected = np.multiply(rows, np.sqrt(w)[..., None], order="C") @ cut(root, 2, chunk)
            values = np.where(w == 0, 0, np.vecdot(projected, projected))
            out[flat].reshape(*chunk_shape(chunk), n)[..., first : first + tile_rows] = values
    return out.reshape(*batch, n)


def paired_products(left: Array, right: Array, lefts: Array, rights: Array) -> Array:
    return np.stack([left[:, i] @ right[j] for i, j in zip(lefts, rights, strict=True)], axis=1)
