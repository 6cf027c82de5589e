"""Small helpers on stacks of matrices, for either array library."""

from typing import Any

import numpy as np

from gpuaurora._types import Array


def norm(xp: Any, a: Array, axis: int) -> Array:
    """The Euclidean norm along `axis`, scaled by the largest entry to avoid overflow and underflow."""
    peak = abs(a).max(axis=axis, keepdims=True)
    unit = xp.where((peak > 0) & xp.isfinite(peak), peak, 1.0)
    return xp.sqrt(((a / unit) ** 2).sum(axis=axis)) * unit.squeeze(axis)


def transposed(a: Array) -> Array:
    return a.swapaxes(-1, -2)


def diagonal(a: Array) -> Array:
    return a.diagonal(axis1=-2, axis2=-1)


def kept_first(xp: Any, aliased: Array) -> Array:
    """The permutation that moves aliased columns to the end and otherwise keeps the order, as R's ``lm`` does."""
    return xp.argsort(aliased.astype("int8"), axis=-1, kind="stable")


def inner(a: Array, b: Array) -> Array:
    """Inner products along the last axis, in float64. CuPy has no `vecdot`."""
    return np.vecdot(a, b) if type(a) is np.ndarray else (a * b).sum(-1)
