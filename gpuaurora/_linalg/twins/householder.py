"""Batched Householder QR in LAPACK's ``geqrf`` form, and products with its Q, in NumPy."""

import math

import numpy as np

from gpuaurora._batch.broadcasting import batch_chunks, batch_of, cut
from gpuaurora._linalg import rules
from gpuaurora._linalg.twins import TILE
from gpuaurora._types import Array


def _next_pivots(remaining: Array, original: Array, numbers: Array) -> Array:
    """For each matrix, the position of the largest remaining norm. Near ties go to the lowest column number."""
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


def qr(A: Array, by_norm: bool, order: Array | None = None) -> tuple[Array, Array, Array]:
    *leading, n, p = A.shape
    count = math.prod(leading)
    reflectors, tau = np.empty((count, n, p)), np.empty((count, min(n, p)))
    pivot = np.tile(np.arange(p), (count, 1)) if order is None else order.reshape(count, p)
    for flat, chunk in batch_chunks(tuple(leading), TILE // max(n * p, 1)):
        columns = cut(A, 2, chunk).mT.astype(float, order="C").reshape(flat.stop - flat.start, p, n)
        if by_norm:
            columns, tau[flat], pivot[flat] = _factor_by_norm(columns)
        elif columns.size:
            columns, tau[flat] = np.linalg.qr(columns[np.arange(len(columns))[:, None], pivot[flat]].mT, mode="raw")
        reflectors[flat] = columns.mT
    return reflectors.reshape(A.shape), tau.reshape(*leading, min(n, p)), pivot.reshape(*leading, p)


def apply_q(reflectors: Array, tau: Array, v: Array, transpose: bool) -> Array:
    batch = batch_of((reflectors, 2), (v, 1))
    out: Array = np.array(np.broadcast_to(v, (*batch, v.shape[-1])), float, order="C")
    steps = range(tau.shape[-1])
    for _, chunk in batch_chunks(batch, TILE // max(v.shape[-1], 1)):
        z, columns, scales = out[(*chunk, ...)], cut(reflectors, 2, chunk), cut(tau, 1, chunk)
        for k in steps if transpose else reversed(steps):
            reflector = columns[..., k:, k].copy()
            reflector[..., 0] = 1
            z[..., k:] -= (scales[..., k] * np.vecdot(reflector, z[..., k:]))[..., None] * reflector
    return out
