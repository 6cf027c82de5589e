"""Launchers for sums and inner products, for rows times coefficients, and for leverages."""

import math
from functools import cache

import numpy as np

from gpuaurora._batch.broadcasting import batch_of, collapse
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.backend import Backend, primitive
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.source import c_type
from gpuaurora._device.structs import integers, operand_fields
from gpuaurora._linalg.stacks import transposed
from gpuaurora._linalg.twins import products as twins
from gpuaurora._types import Array


@cache
def _kernel(backend: KernelBackend, axes: int, lanes: int, dtypes: tuple[np.dtype | None, ...]) -> Kernel:
    a, b, b_low, start = (None if dtype is None else c_type(dtype) for dtype in dtypes)
    config = {"AXES": axes, "DotTeam": f"Team<1, {lanes}>", "SIGN": 1 if start is None else -1, "AType": a}
    config |= {"HAS_B": b is not None, "BType": b or "double", "HAS_B_LOW": b_low is not None}
    config |= {"HAS_START": start is not None, "StartType": start or "double"}
    return backend.compile(KernelSpec("linalg/dot", config, lanes, 128, packs=True))


@primitive(twins.dot)
def dot(
    backend: KernelBackend,
    a: Array,
    b: Array | None = None,
    *,
    b_low: Array | None = None,
    minus_from: Array | None = None,
    exact: bool = True,
) -> Array:
    """``sum(a * (b + b_low))`` over the last axis, or `minus_from` minus that sum. Leading axes broadcast.

    Without `b` it sums `a`. If `exact`, it accumulates in triple-double, and is within one ulp while ``sum|terms| /
    |sum|`` is below 1e25. ``exact=False`` lets the NumPy twin use plain float64.
    """
    # The kernel is limited by memory bandwidth, so it ignores `exact`.
    operands = (a, 1), (b, 1), (b_low, 1), (minus_from, 0)
    batch, length = batch_of(*operands), a.shape[-1]
    count = math.prod(batch)
    # Several lanes share a sum only if its terms are contiguous, so that their reads coalesce.
    lanes = backend.teams.lanes(1 if a.strides[-1] != a.itemsize or length <= 12 else 4 if length <= 96 else 32)
    segment_length = backend.teams.dot_segment(lanes, count, length)
    segments = max(-(-length // segment_length), 1)
    axes, fields = operand_fields(backend, batch, operands)
    out = backend.xp.empty(batch if segments == 1 else (3 * segments, count))
    kernel = _kernel(backend, axes, lanes, tuple(None if array is None else array.dtype for array, _ in operands))
    kernel(
        count * segments,
        integers(*fields, length, segment_length, segments, count),
        out,
        size=min(length, segment_length) + 4,
    )
    return out if segments == 1 else dot(backend, out.T).reshape(batch)


@cache
def _paired_kernel(backend: KernelBackend, words: int, right: np.dtype) -> Kernel:
    lanes = backend.teams.lanes(32)
    config = {"WORDS": words, "RightType": c_type(right), "PairTeam": f"Team<1, {lanes}>", "ROWS_AT_ONCE": 32 * words}
    return backend.compile(KernelSpec("linalg/paired_products", config, lanes, 128))


@primitive(twins.paired_products)
def paired_products(backend: KernelBackend, left: Array, right: Array, lefts: Array, rights: Array) -> Array:
    """``(left @ right.T)[:, lefts, rights]``, summed in float64. `left` is ``(words, k, n)``, with contiguous rows."""
    right, out = backend.xp.ascontiguousarray(right), backend.xp.empty((len(left), len(lefts)))
    n, steps = right.shape[1], (step // 8 for step in left.strides[:2])
    factors = integers(backend.address(left), backend.address(right), *steps, n, n)
    _paired_kernel(backend, len(left), right.dtype)(len(lefts), factors, lefts, rights, len(lefts), out, size=n / 4)
    return out


@cache
def _rows_times_coef_kernel(backend: KernelBackend, axes: int, X: np.dtype, y: np.dtype, exact: bool) -> Kernel:
    config = {"AXES": axes, "XType": c_type(X), "YType": c_type(y), "EXACT": exact}
    return backend.compile(KernelSpec("linalg/rows_times_coef", config, 1, 128, packs=True))


@primitive(twins.rows_times_coef)
def rows_times_coef(
    backend: KernelBackend,
    X: Array,
    coef: Array,
    *,
    low: Array | None = None,
    minus_from: Array | None = None,
    exact: bool = True,
    in_two: bool = False,
) -> Array:
    """``X @ (coef + low)``, or ``minus_from (..., n)`` minus that, for ``X (..., n, p)`` and float64 ``(..., p)``.

    Leading axes broadcast. If `exact`, it sums in double-double: before the result is rounded, its error is under 1e-30
    of ``abs(minus_from) + abs(X) @ abs(coef)``. Otherwise it sums in float64 and ignores `low`. With `in_two`, an exact
    result is not rounded, but returned as ``(2, ..., n)`` high and low words.
    """
    xp, p = backend.xp, X.shape[-1]
    shape = (*batch_of((X, 2), (coef, 1), (low, 1), (minus_from, 1)), X.shape[-2])
    span = backend.teams.ROW_SPAN
    pack = min(span, backend.teams.WARP)  # the rows that a thread sums at once
    if shape[-1] >= backend.teams.WARP and (stored := collapse(X, 2)).size <= math.prod(shape):
        # Lanes read a column-major X faster. Each design serves p models or more, so the result outweighs the copy.
        X = transposed(xp.ascontiguousarray(transposed(as_float64(stored))))
    y = None if minus_from is None else xp.broadcast_to(minus_from, shape)[..., None]
    coefs = (None if words is None else words[..., None, :] for words in (coef, low))
    matrices = [*(None if part is None else xp.broadcast_to(part, (*shape, p)) for part in (X, *coefs)), y]
    # If the rows would fill few of the lanes, the models of the last batch axis take their place.
    if swaps := len(shape) > 1 and shape[-1] < min(pack // 2, shape[-2]):
        shape = (*shape[:-2], shape[-1], shape[-2])
        matrices = [None if matrix is None else matrix.swapaxes(-2, -3) for matrix in matrices]
    axes, fields = operand_fields(backend, shape[:-1], [(matrix, 2) for matrix in matrices])
    count, n = math.prod(shape[:-1]), shape[-1]
    out, spans = xp.empty((2, *shape) if in_two else shape), -(-n // span)
    kernel = _rows_times_coef_kernel(backend, axes, X.dtype, out.dtype if y is None else y.dtype, exact)
    groups = -(-count // (group := max(span // max(n, pack), 1)))
    task = integers(*fields, n, p, count, span, spans, group, groups, in_two)
    kernel(groups * spans * pack, task, out, size=span / pack * (1 + p / 8))
    return xp.ascontiguousarray(transposed(out)) if swaps else out


@cache
def _leverage_kernel(backend: KernelBackend, p: int, axes: int, X: np.dtype, weights: np.dtype | None) -> Kernel:
    config: dict[str, object] = {"WIDTH": p, "AXES": axes, "XType": c_type(X), "WEIGHTED": weights is not None}
    config["WeightType"] = "double" if weights is None else c_type(weights)
    return backend.compile(KernelSpec("linalg/leverage", config, 1, 128))


@primitive(twins.leverage)
def leverage(backend: KernelBackend, X: Array, weights: Array | None, root: Array) -> Array:
    """The hat values ``w |x' root|^2`` of the rows x; 0 where w is 0.

    `root` is C-contiguous ``(..., p, p)``, with ``root root' = (X'WX)^-1``.
    """
    operands = (X, 2), (weights, 1), (root, 2)
    batch, (n, p) = batch_of(*operands), X.shape[-2:]
    axes, fields = operand_fields(backend, batch, operands)
    out = backend.xp.empty((*batch, n))
    kernel = _leverage_kernel(backend, p, axes, X.dtype, None if weights is None else weights.dtype)
    kernel(out.size, integers(*fields, n, math.prod(batch)), out, size=2 + p / 8)
    return out


def add_up(backend: Backend, parts: Array) -> Array:
    """The compensated sum of ``(models, parts, size)`` records over their parts, rounded to float64."""
    return parts[:, 0] if parts.shape[1] == 1 else dot(backend, parts.transpose(0, 2, 1))


def added(backend: Backend, parts: Array) -> Array:
    """`add_up` in double-double, as ``(models, 2, size)`` high and low words, for sums that will cancel later."""
    high = add_up(backend, parts)
    low = -dot(backend, parts.transpose(0, 2, 1), minus_from=high)
    return backend.xp.stack([high, backend.xp.where(backend.xp.isfinite(high), low, 0.0)], axis=1)
