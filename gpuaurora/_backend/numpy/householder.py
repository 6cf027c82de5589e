"""Householder QR that keeps its reflectors, and products with its Q."""

import math

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._rows import Window, batch_of, cut, windows
from gpuaurora._threads import spread
from gpuaurora._types import Array


def _next_pivots(remaining: Array, original: Array, numbers: Array) -> Array:
    """The place of each largest remaining norm. Ties, to within rounding, go to the lowest column number."""
    most = np.where(np.isnan(remaining), -1, remaining).argmax(axis=1)[:, None]
    best = np.take_along_axis(remaining, most, 1), np.take_along_axis(original, most, 1)
    return np.where(rules.is_behind(remaining, original, *best), np.iinfo(int).max, numbers).argmin(axis=1)


def _factor_by_norm(columns: Array) -> tuple[Array, Array, Array]:
    """Pivoted QR of ``(count, p, n)`` transposed matrices, in place, on columns scaled by powers of two."""
    count, p, n = columns.shape
    unit = np.ldexp(0.5, np.maximum(np.frexp(abs(columns).max(axis=2, initial=0))[1], -1021))
    columns /= unit[:, :, None]
    original = unit * np.sqrt(np.vecdot(columns, columns))
    tau, pivot, each = np.zeros((count, min(n, p))), np.tile(np.arange(p), (count, 1)), np.arange(count)
    for k in range(p):
        rest = columns[:, k:, k:]
        chosen = k + _next_pivots(unit[:, k:] * np.sqrt(np.vecdot(rest, rest)), original[:, k:], pivot[:, k:])
        for array in (columns, unit, original, pivot):
            array[each, chosen], array[:, k] = array[:, k].copy(), array[each, chosen]
        if k >= n:
            continue
        alpha, v = rest[:, 0, 0], rest[:, 0].copy()
        below = np.vecdot(v[:, 1:], v[:, 1:])
        skip = below < rules.NEGLIGIBLE_SQUARE
        beta = np.where(skip, alpha, -np.copysign(np.sqrt(alpha**2 + below), alpha))
        tau[:, k] = np.where(skip, 0, (beta - alpha) / beta)
        v *= np.where(skip, 0, 1 / (alpha - beta))[:, None]
        v[:, 0] = 1
        rest[:, 1:] -= (tau[:, k, None] * np.vecdot(rest[:, 1:], v[:, None]))[:, :, None] * v[:, None]
        rest[:, 0, 0], rest[:, 0, 1:] = beta, v[:, 1:]
    columns *= np.where(np.tri(p, n, dtype=bool), unit[:, :, None], 1)
    return columns, tau, pivot


def _guess_pivots(columns: Array) -> Array:
    """The order of pivoted Cholesky, which is QR's unless the columns are nearly dependent or nearly tied."""
    count, p, _ = columns.shape
    G, each = columns @ columns.mT, np.arange(count)
    remaining, R, pivot = G.diagonal(0, 1, 2).copy(), np.empty((count, p, p)), np.empty((count, p), int)
    earlier_first = 1 - np.arange(p) * 2.0**-40
    for k in range(p):
        pivot[:, k] = chosen = (remaining * earlier_first).argmax(axis=1)
        row = G[each, chosen] - (R[each, None, :k, chosen] @ R[:, :k])[:, 0]
        R[:, k] = row / np.sqrt(row[each, chosen, None])
        remaining = np.where(remaining < 0, remaining, np.fmax(remaining - R[:, k] ** 2, 0))
        remaining[each, chosen] = -1
    return pivot


def _follows_the_rule(factored: Array, pivot: Array) -> Array:
    """Whether `_next_pivots` would have taken the columns of these ``(count, p, n)`` factors in this order."""
    p = pivot.shape[1]
    later = np.tri(p, dtype=bool)
    remaining = np.sqrt((factored[:, :, :p] ** 2 * later) @ later.astype(float))  # of each column, at each step
    original, taken = remaining[:, :, :1], remaining.diagonal(0, 1, 2)[:, None]
    behind = rules.is_behind(remaining, original, taken, original.mT)
    # Half the allowance, so that columns which tie with the one taken also tie with one another.
    ahead = rules.is_behind(taken, original.mT / 2, remaining, original / 2)
    fair = ~later | (~ahead & (behind | (pivot[:, :, None] >= pivot[:, None])))
    in_range = (taken > rules.LOWEST_NORM) & (original.mT < rules.HIGHEST_NORM)
    return (fair & in_range).all(axis=(1, 2))


def _in_order(columns: Array, pivot: Array) -> tuple[Array, Array]:
    return np.linalg.qr(columns[np.arange(len(pivot))[:, None], pivot].mT, mode="raw")


def _by_norm(columns: Array) -> tuple[Array, Array, Array]:
    """LAPACK is much faster than a loop over the columns, but must be told their order."""
    if columns.shape[2] < columns.shape[1] or not columns.size:
        return _factor_by_norm(columns)
    pivot = _guess_pivots(columns)
    factored, tau = _in_order(columns, pivot)
    if (wrong := ~_follows_the_rule(factored, pivot)).any():
        factored[wrong], tau[wrong], pivot[wrong] = _factor_by_norm(columns[wrong])
    return factored, tau, pivot


def qr(A: Array, by_norm: bool, order: Array | None = None) -> tuple[Array, Array, Array]:
    *leading, n, p = A.shape
    count = math.prod(leading)
    reflectors, tau = np.empty((count, n, p)), np.empty((count, min(n, p)))
    pivot = np.tile(np.arange(p), (count, 1)) if order is None else order.reshape(count, p)

    def factor(run: tuple[slice, Window]) -> None:
        flat, window = run
        columns = cut(A, 2, window).astype(float, copy=False).reshape(flat.stop - flat.start, n, p).mT
        if by_norm:
            columns, tau[flat], pivot[flat] = _by_norm(columns.copy())
        elif columns.size:
            columns, tau[flat] = np.linalg.qr(columns.mT, "raw") if order is None else _in_order(columns, pivot[flat])
        reflectors[flat] = columns.mT

    spread(factor, windows(tuple(leading), 2**16 // max(n * p, 1)))
    return reflectors.reshape(A.shape), tau.reshape(*leading, min(n, p)), pivot.reshape(*leading, p)


def apply_q(reflectors: Array, tau: Array, v: Array, transpose: bool) -> Array:
    batch = batch_of((reflectors, 2), (v, 1))
    out: Array = np.array(np.broadcast_to(v, (*batch, v.shape[-1])), float, order="C")
    steps = range(tau.shape[-1])
    for _, window in windows(batch, 2**17 // max(v.shape[-1], 1)):
        z, columns, scales = out[(*window, ...)], cut(reflectors, 2, window), cut(tau, 1, window)
        for k in steps if transpose else reversed(steps):
            reflector = columns[..., k:, k].copy()
            reflector[..., 0] = 1
            z[..., k:] -= (scales[..., k] * np.vecdot(reflector, z[..., k:]))[..., None] * reflector
    return out
