"""Sums, and products of a matrix and a vector, in two doubles and with a bound on their error.

A result counts only if every value within the bound rounds to it. It is then the correctly rounded one, so it cannot
depend on the order of the sums, or on how the work was cut up.
"""

import itertools
from typing import Any

import numpy as np

from gpuaurora._backend.numpy.compensated import power_above, shortened, split, split_product, two_sum
from gpuaurora._backend.numpy.stacks import Across, Each, Stacks
from gpuaurora._rows import Window, cut, is_shared, window_shape, windows
from gpuaurora._rules import EPS
from gpuaurora._threads import spread
from gpuaurora._types import Array, Shape

TILE = 2**16
SHORT = 64  # terms; longer inner products need a second level of pieces
SEGMENT = 4096  # terms that such pieces have room for
LEAST_ERROR = 1e-280  # covers whatever underflows

Bounded = tuple[Array, Array, Array]  # hi + lo, and the most that this is off by


def suits(a: Array, b: Array | None, batch: Shape) -> bool:
    """Whether these are plain sums, or the rows of matrices that each meet one vector."""
    return b is None or (a.ndim > 1 and a.shape[-2] == batch[-1] > 1 and (b.ndim == 1 or b.shape[-2] == 1))


def combination(stacks: Stacks, columns: Array, spare: Array, coef: Array, low: Array | None) -> tuple[Bounded, Array]:
    """``(coef + low) @ columns`` for a ``(models or 1, k, n)`` tile, and the powers of two that now scale it."""
    peak = np.abs(columns, out=spare).max(axis=-1)
    unit = np.where(peak < np.inf, 2.0**26 / power_above(peak), np.nan)
    columns *= unit[..., None]
    coef = coef / unit * (peak > 0)
    total = abs(coef).sum(axis=-1, keepdims=True)
    short = shortened(coef, total)
    tail = coef - short if low is None else coef - short + low / unit * (peak > 0)

    def times(vector: Array) -> Array:
        return vector @ spare[0] if len(spare) < len(vector) else stacks.apply(spare.mT, vector)

    np.rint(columns, out=spare)
    hi, lo = times(short), times(tail)
    np.subtract(columns, spare, out=spare)
    lo += times(coef)
    k = coef.shape[-1]
    return (hi, lo, total * (EPS * (k + 3) * (k + 2)) + LEAST_ERROR), unit


def _short_products(a: Array, b: Array, b_low: Array | None) -> Bounded:
    stacks: Stacks = Across if len(a) > 1 and (a.shape[1] <= 8 or a[0].size <= 128) else Each
    columns, spare = stacks.empty(a.mT.shape), stacks.empty(a.mT.shape)
    columns[...] = a.mT
    b, b_low = (x if x is None else np.array(x, float, order="F" if stacks is Across else "C") for x in (b, b_low))
    return combination(stacks, columns, spare, b, b_low)[0]


def _long_products(a: Array, b: Array, b_low: Array | None) -> Bounded:
    rows, b = np.array(a, float, order="C"), b.astype(float)
    # Squares that underflow would give too small a bound, and those that overflow give NaN.
    norms, norm = (np.sqrt(np.vecdot(x, x) + LEAST_ERROR) for x in (rows, b))
    unit, bound = power_above(norms), power_above(norm)[:, None]
    rows *= (1 / unit)[..., None]
    pieces, left = split(rows, 1.0, 23, 2)
    hi, lo = split_product([x.mT for x in (*pieces, left[-1])], (b, 0.0 if b_low is None else b_low), bound, 23)
    return hi * unit, lo * unit, norms * norm[:, None] * (EPS * 2.0**-42 * (a.shape[-1] + 3) ** 1.5) + LEAST_ERROR


def _sums(terms: Array) -> Bounded:
    k = terms.shape[-1]
    terms, ones = np.array(terms, float, order="F" if k < 64 else "C"), np.ones(k)
    top = abs(terms)
    total, least = top @ ones, top.min(axis=-1)
    offset = np.where(total < np.inf, 3 * power_above(total), np.nan)
    np.add(terms, offset[:, None], out=top)
    top -= offset[:, None]
    terms -= top
    # The rests add up exactly unless a term has bits far below theirs. Short sums often end on a tie, and need that.
    rests = k * EPS * offset
    return top @ ones, terms @ ones, (least < 2 * rests) * (k * EPS * rests + LEAST_ERROR)


def _stacked(array: Array, inner: int, window: Window) -> Array:
    """The models of a window along one axis, which has length 1 if they share the array."""
    part = cut(array, inner, window)
    tail = part.shape[part.ndim - inner :]
    if is_shared(part, inner):
        return part[(0,) * (part.ndim - inner)][None]
    return np.broadcast_to(part, window_shape(window) + tail).reshape(-1, *tail)


def _rounded(found: Bounded, minus_from: Array | None) -> tuple[Array, Array]:
    hi, lo, error = found
    if minus_from is not None:
        hi, lost = two_sum(minus_from.astype(float, copy=False), -hi)
        lo = lost - lo
    out = hi + (lo + error)
    return out + 0.0, (out == hi + (lo - error)) & (abs(out) < np.inf)


def dot(a: Array, b: Array | None, b_low: Array | None, minus_from: Array | None, batch: Shape) -> tuple[Array, Array]:
    """What `products.dot` gives, and flags for the results that are sure to be right."""
    k, height = a.shape[-1], batch[-1]
    short = b is not None and (k <= SHORT or k <= min(height, 4 * SHORT))
    length = min(k, TILE if b is None else SEGMENT)
    starts = range(0, k, length)
    out, settled = np.empty(batch), np.empty(batch, bool)
    parts: Array = np.empty((3, len(starts), *batch)) if len(starts) > 1 else None
    # Many vectors for one matrix make a product of two matrices, whose size is that of the result.
    cost = min(length, 4) if short and is_shared(a, 2) and height * k <= TILE else length

    def work(task: tuple[Window, int]) -> None:
        window, start = task
        terms, shape = np.s_[..., start : start + length], window_shape(window)
        if b is None:
            found: Any = _sums(_stacked(a[terms], 1, window))
        else:
            matrix = cut(a[terms], 1, window)
            matrix = _stacked(matrix, 2, tuple(slice(0, size) for size in shape[:-1]))
            vectors = (
                x if x is None else _stacked(np.atleast_2d(x[terms])[..., 0, :], 1, window[:-1]) for x in (b, b_low)
            )
            found = (_short_products if short else _long_products)(matrix, *vectors)
        flat = (out[window].size,) if b is None else (out[window].size // shape[-1], shape[-1])
        if parts is not None:
            parts[:, start // length][:, *window] = [np.broadcast_to(x, flat).reshape(shape) for x in found]
            return
        given = None if minus_from is None else np.broadcast_to(cut(minus_from, 0, window), shape).reshape(flat)
        out[window], settled[window] = (np.broadcast_to(x, flat).reshape(shape) for x in _rounded(found, given))

    spread(work, itertools.product([window for _, window in windows(batch, max(TILE // cost, 2))], starts), fewest=16)
    if parts is None:
        return out, settled
    hi, lo, error = _sums(np.moveaxis(parts[:2].reshape(2 * len(starts), -1), 0, -1))
    found = hi.reshape(batch), lo.reshape(batch), error.reshape(batch) + parts[2].sum(axis=0)
    return _rounded(found, minus_from)
