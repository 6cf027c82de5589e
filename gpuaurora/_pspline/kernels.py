"""Launches the kernels of splines. What they write has the series as its last axis in memory, one to a lane."""

from functools import cache

import numpy as np

from gpuaurora._pspline import records as _bands
from gpuaurora._device.structs import describe
from gpuaurora._device.structs import integers
from gpuaurora._device.kernel import Device
from gpuaurora._device.kernel import Kernel
from gpuaurora._device.kernel import Recipe
from gpuaurora._device.source import c_type
from gpuaurora._pspline.records import PEAK
from gpuaurora._pspline.records import RSS
from gpuaurora._pspline.records import Basis
from gpuaurora._pspline.records import Solved
from gpuaurora._pspline.records import Sweep
from gpuaurora._pspline.records import Triangles
from gpuaurora._types import Array

__all__ = ["evaluate", "fold", "merge", "solve", "sweep"]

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
def _kernel(device: Device, name: str, team: int, packs: bool, **config: object) -> Kernel:
    return device.compile(Recipe(name, {"AXES": 1, **config}, team, 128, traced=_CONSTANTS, packs=packs))


def _operands(basis: Basis) -> list[tuple[Array | None, int]]:
    return [(basis.first, 1), (basis.values.transpose(1, 2, 0), 2)]


def fold(device: Device, basis: Basis, y: Array, weights: Array | None, count: int, k: int, omit: bool) -> Triangles:
    width, _, n = basis.values.shape
    whole = n <= max(_LONGEST_WHOLE, 2 * k)
    length, segments = (n, 1) if whole else (SEGMENT, -(-n // SEGMENT))
    places = k + (segments - 1) * width
    out = device.xp.empty((places, width + 1 + (not whole), count))
    first = None if whole else device.xp.empty((places, count), np.int32)
    tallies = device.xp.empty((segments, 5, count))
    types = {"YType": c_type(y.dtype), "WeightType": "double" if weights is None else c_type(weights.dtype)}
    alike = whole and (len(basis.first) == 1 or not basis.first.strides[0])  # so the series can move in step
    kernel = _kernel(
        device,
        "band_fold",
        1,
        alike and device.on_host,
        WIDTH=width,
        WHOLE=whole,
        WEIGHTED=weights is not None,
        **types,
    )
    _, fields = describe(device, (count,), [*_operands(basis), (y, 1), (weights, 1)])
    kernel(
        count * segments, integers(*fields, n, k, count, length, segments, omit), out, first, tallies, size=5 * length
    )
    if first is None:
        return Triangles(out.transpose(2, 0, 1), tallies[0].T)
    merged = merge(device, Basis(first.T, out[:, 1:-1].transpose(1, 2, 0)), out[:, -1].T, out[:, 0].T, k)
    tally = tallies.sum(axis=0)
    tally[PEAK] = tallies[:, PEAK].max(axis=0)
    tally[RSS] += merged.tally[:, RSS]
    return Triangles(merged.rows, tally.T)


def merge(device: Device, basis: Basis, y: Array, weights: Array, k: int) -> Triangles:
    return fold(device, basis, y, weights, len(y), k, False)


def _sweep(
    device: Device, triangles: Triangles, lam: Array, order: int, rates: bool, factor: Array | None, coef: Array | None
) -> Sweep:
    (count, k, fields_per_row), trials = triangles.rows.shape, 1 if lam.ndim == 1 else len(lam)
    out = device.xp.empty((5 if rates else 3, *lam.shape))
    kernel = _kernel(
        device, "band_sweep", 1, True, WIDTH=fields_per_row - 1, ORDER=order, RATES=rates, SOLVE=coef is not None
    )
    _, fields = describe(device, (count,), [(triangles.rows, 2), (triangles.tally, 1)])
    jobs = (count + -count % device.teams.WARP) * trials
    kernel(jobs, integers(*fields, k, count, trials), device.xp.ascontiguousarray(lam), out, factor, coef, size=8 * k)
    return Sweep(out[0], out[1], out[2], out[3] if rates else None, out[4] if rates else None)


def sweep(device: Device, triangles: Triangles, lam: Array, order: int, rates: bool) -> Sweep:
    return _sweep(device, triangles, lam, order, rates, None, None)


def solve(device: Device, triangles: Triangles, lam: Array, order: int, rates: bool) -> Solved:
    count, k, fields_per_row = triangles.rows.shape
    factor, coef = device.xp.empty((k, max(fields_per_row, order + 2), count)), device.xp.empty((k, count))
    swept = _sweep(device, triangles, lam, order, rates, factor, coef)
    return Solved(swept, device.xp.ascontiguousarray(coef.T), factor.transpose(2, 0, 1))


def evaluate(device: Device, basis: Basis, coef: Array) -> Array:
    (width, _, n), count = basis.values.shape, len(coef)
    out, spans = device.xp.empty((count, n)), -(-n // _SPAN)
    _, fields = describe(device, (count,), [*_operands(basis), (coef, 1)])
    kernel = _kernel(device, "band_evaluate", device.teams.lanes(32), False, WIDTH=width, SPAN=_SPAN)
    kernel(count * spans, integers(*fields, n, count, spans), out, size=min(n, _SPAN))
    return out
