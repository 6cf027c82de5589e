"""Sums and inner products that are right to one ulp."""

import math

import numpy as np

from gpuaurora._backend.numpy import quick_products
from gpuaurora._backend.numpy.compensated import two_product, two_sum
from gpuaurora._rows import batch_of, cut, window_shape, windows
from gpuaurora._types import Array

TILE = 2**15  # terms in one step, which then stays in cache
BITS = 150  # kept below the largest term


def _condense(terms: Array) -> Array:
    """A few rows whose sum is that of the rows of `terms`, to `BITS` bits (Rump, Ogita and Oishi's extraction).

    Each is the exact sum of the terms' parts above some unit, which is smaller for each row. Overwrites `terms`.
    """
    plain = terms.sum(axis=0)
    exponent = np.maximum(np.frexp(np.maximum(terms.max(axis=0), -terms.min(axis=0)))[1], -1000)
    shift = np.maximum(exponent - 900, 0)  # keeps the offsets finite
    if shift.any():
        terms *= np.ldexp(1.0, -shift)
    bits = 51 - math.ceil(math.log2(len(terms)))
    offset = np.ldexp(1.5, exponent - shift + 52 - bits)
    sums = np.empty((-(-BITS // bits), *plain.shape))
    top = np.empty_like(terms)
    for level in range(len(sums)):
        np.add(terms, offset, out=top)
        top -= offset
        terms -= top
        sums[level] = top.sum(axis=0)
        offset *= 2.0**-bits
    sums = np.ldexp(sums, shift)
    overflowed = ~np.isfinite(sums).all(axis=0)
    sums[:, overflowed] = 0
    sums[0, overflowed] = plain[overflowed]
    return sums


def _round(sums: Array) -> Array:
    hi, lo = sums[0], 0.0
    for part in sums[1:]:
        hi, lost = two_sum(hi, part)
        lo = lo + lost
    return np.where(np.isfinite(hi), hi + lo, hi)


def _terms(a: Array, b: Array | None, b_low: Array | None, shape: tuple[int, ...]) -> list[Array]:
    """Arrays ``(k, items)`` whose rows add up to the inner products."""

    def lay_out(array: Array) -> Array:
        whole = np.broadcast_to(array, (*shape, a.shape[-1]))
        return np.array(np.moveaxis(whole, -1, 0), float, order="C").reshape(a.shape[-1], math.prod(shape))

    left = lay_out(a)
    if b is None:
        return [left]
    product, error = two_product(left, lay_out(b))
    error = np.where(np.isfinite(error), error, 0)
    return [product, error if b_low is None else error + left * lay_out(b_low)]


def dot(
    a: Array,
    b: Array | None = None,
    *,
    b_low: Array | None = None,
    minus_from: Array | None = None,
    exact: bool = True,
) -> Array:
    batch, length = batch_of((a, 1), (b, 1), (minus_from, 0)), a.shape[-1]
    if not exact and b is not None:
        total = np.empty(batch)
        for _, window in windows(batch, 4 * TILE // max(length, 1)):
            # The order of einsum's sum follows the strides.
            left, right = (np.ascontiguousarray(cut(x, 1, window), float) for x in (a, b))
            total[window] = np.einsum("...k,...k->...", left, right)
        return total if minus_from is None else minus_from - total
    if not (length and math.prod(batch) and quick_products.suits(a, b, batch)):
        return _carefully(a, b, b_low, minus_from)
    out, settled = quick_products.dot(a, b, b_low, minus_from, batch or (1,))
    left, run = np.flatnonzero(~settled), max(TILE // length, 1)
    for first in range(0, len(left), run):
        at = np.unravel_index(left[first : first + run] if run > 1 else left[first], out.shape)
        vectors = [x if x is None else np.broadcast_to(x, (*out.shape, length))[at] for x in (a, b, b_low)]
        out[at] = _carefully(
            vectors[0],
            vectors[1],
            vectors[2],
            None if minus_from is None else np.broadcast_to(minus_from, out.shape)[at],
        )
    return out.reshape(batch)


def _carefully(a: Array, b: Array | None, b_low: Array | None, minus_from: Array | None) -> Array:
    batch, length = batch_of((a, 1), (b, 1), (minus_from, 0)), a.shape[-1]
    out = np.empty(math.prod(batch))
    for flat, window in windows(batch, TILE // max(length, 1)):
        shape = window_shape(window)
        start = 0.0 if minus_from is None else cut(minus_from, 0, window)
        carried = -np.array(np.broadcast_to(start, shape), float).reshape(1, -1)
        for first in range(0, length, TILE):
            run = [None if x is None else cut(x, 1, window)[..., first : first + TILE] for x in (a, b, b_low)]
            terms = np.concatenate([carried, *_terms(run[0], run[1], run[2], shape)])
            carried = _condense(terms if terms.shape[1] > 16 else np.asfortranarray(terms))
        out[flat] = _round(carried)
    return (out if minus_from is None else 0.0 - out).reshape(batch) + 0.0
