"""Launches the kernels of splines. What they write has the series as its last axis in memory, one to a lane."""

from functools import cache

import cupy
import numpy as np

from gpuaurora import _bands
from gpuaurora._backend.cuda.launch import Kernel, describe, integers
from gpuaurora._backend.cuda.source import c_type
from gpuaurora._bands import PEAK, RSS, Basis, Solved, Sweep, Triangles
from gpuaurora._types import Array

PIECE = 2**22
SEGMENT = 128  # rows
_LONGEST_WHOLE = 1024  # rows that one thread folds
_SPAN = 512  # points that a warp evaluates
_CONSTANTS = "".join(
    f"constexpr {'double' if isinstance(value, float) else 'int'} {name} = {value!r};\n"
    for name, value in vars(_bands).items()
    if name.isupper()
)


@cache
def _compiled(device: int, name: str, team: int, **config: object) -> Kernel:
    return Kernel(name, {"AXES": 1, **config}, team, 128, traced=_CONSTANTS)


def _kernel(name: str, team: int, **config: object) -> Kernel:
    return _compiled(cupy.cuda.runtime.getDevice(), name, team, **config)


def nonzero_splines(x: Array, knots: Array, degree: int) -> tuple[Array, Array]:
    from cupyx.scipy.interpolate import BSpline  # on use, since it loads cuBLAS and cuSPARSE

    matrix = BSpline.design_matrix(x, knots, degree, extrapolate=True)
    return matrix.indices[:: degree + 1].astype("int32"), matrix.data.reshape(len(x), degree + 1).T.copy()


def _operands(basis: Basis) -> list[tuple[Array | None, int]]:
    return [(basis.first, 1), (basis.values.transpose(1, 2, 0), 2)]


def fold(basis: Basis, y: Array, weights: Array | None, count: int, k: int, omit: bool) -> Triangles:
    width, _, n = basis.values.shape
    whole = n <= max(_LONGEST_WHOLE, 2 * k)
    length, segments = (n, 1) if whole else (SEGMENT, -(-n // SEGMENT))
    places = k + (segments - 1) * width
    out = cupy.empty((places, width + 1 + (not whole), count))
    first = None if whole else cupy.empty((places, count), np.int32)
    tallies = cupy.empty((segments, 5, count))
    types = {"YType": c_type(y.dtype), "WeightType": "double" if weights is None else c_type(weights.dtype)}
    kernel = _kernel("band_fold", 1, WIDTH=width, WHOLE=whole, WEIGHTED=weights is not None, **types)
    _, fields = describe((count,), [*_operands(basis), (y, 1), (weights, 1)])
    kernel(count * segments, integers(*fields, n, k, count, length, segments, omit), out, first, tallies)
    if first is None:
        return Triangles(out.transpose(2, 0, 1), tallies[0].T)
    merged = merge(Basis(first.T, out[:, 1:-1].transpose(1, 2, 0)), out[:, -1].T, out[:, 0].T, k)
    tally = tallies.sum(axis=0)
    tally[PEAK] = tallies[:, PEAK].max(axis=0)
    tally[RSS] += merged.tally[:, RSS]
    return Triangles(merged.rows, tally.T)


def merge(basis: Basis, y: Array, weights: Array, k: int) -> Triangles:
    return fold(basis, y, weights, len(y), k, False)


def _sweep(
    triangles: Triangles, lam: Array, order: int, rates: bool, factor: Array | None, coef: Array | None
) -> Sweep:
    (count, k, fields_per_row), trials = triangles.rows.shape, 1 if lam.ndim == 1 else len(lam)
    out = cupy.empty((5 if rates else 3, *lam.shape))
    kernel = _kernel("band_sweep", 32, WIDTH=fields_per_row - 1, ORDER=order, RATES=rates, SOLVE=coef is not None)
    _, fields = describe((count,), [(triangles.rows, 2), (triangles.tally, 1)])
    kernel(
        -(-count // 32) * trials, integers(*fields, k, count, trials), cupy.ascontiguousarray(lam), out, factor, coef
    )
    return Sweep(out[0], out[1], out[2], out[3] if rates else None, out[4] if rates else None)


def sweep(triangles: Triangles, lam: Array, order: int, rates: bool) -> Sweep:
    return _sweep(triangles, lam, order, rates, None, None)


def solve(triangles: Triangles, lam: Array, order: int, rates: bool) -> Solved:
    count, k, fields_per_row = triangles.rows.shape
    factor, coef = cupy.empty((k, max(fields_per_row, order + 2), count)), cupy.empty((k, count))
    swept = _sweep(triangles, lam, order, rates, factor, coef)
    return Solved(swept, cupy.ascontiguousarray(coef.T), factor.transpose(2, 0, 1))


def evaluate(basis: Basis, coef: Array) -> Array:
    (width, _, n), count = basis.values.shape, len(coef)
    out, spans = cupy.empty((count, n)), -(-n // _SPAN)
    _, fields = describe((count,), [*_operands(basis), (coef, 1)])
    _kernel("band_evaluate", 32, WIDTH=width, SPAN=_SPAN)(count * spans, integers(*fields, n, count, spans), out)
    return out
