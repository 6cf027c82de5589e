"""Launches the P-spline kernels. Their R factors have the series as the last axis in memory, for coalesced access."""

from functools import cache

import numpy as np

from gpuaurora._device.backend import primitive
from gpuaurora._device.kernel import Kernel, KernelBackend, KernelSpec
from gpuaurora._device.source import c_type
from gpuaurora._device.structs import integers, operand_fields
from gpuaurora._pspline import records as records
from gpuaurora._pspline import twins
from gpuaurora._pspline.records import PEAK, RSS, BandedR, Basis, PenalisedSolution, PenalisedStats
from gpuaurora._types import Array

SEGMENT = 128  # the rows that one thread factorises, of a series that is split
# A series is not split if it has at most this many rows, or twice its number of B-splines. Only whole ones are packed.
_LONGEST_WHOLE, _LONGEST_PACKED = 1024, 4096
_SPAN = 512  # the points that one warp evaluates
_CONSTANTS = "".join(
    f"constexpr {'double' if isinstance(value, float) else 'int'} {name} = {value!r};\n"
    for name, value in vars(records).items()
    if name.isupper()
)


@cache
def _kernel(backend: KernelBackend, name: str, team: int, packs: bool, **config: object) -> Kernel:
    return backend.compile(
        KernelSpec(f"pspline/{name}", {"AXES": 1, **config}, team, 128, headers={"traced.h": _CONSTANTS}, packs=packs)
    )


def _operands(basis: Basis) -> list[tuple[Array | None, int]]:
    return [(basis.first, 1), (basis.values.transpose(1, 2, 0), 2)]


@primitive(twins.band_qr)
def band_qr(
    backend: KernelBackend, basis: Basis, y: Array, weights: Array | None, count: int, k: int, omit: bool
) -> BandedR:
    """The banded R factor of each of `count` series with `k` B-splines. The rows must be sorted by `basis.first`.

    With `omit`, a NaN drops its row. A long series is split into segments, whose R factors are merged, as in TSQR.
    """
    width, _, n = basis.values.shape
    whole = n <= max(_LONGEST_PACKED if backend.widest_pack else _LONGEST_WHOLE, 2 * k)
    length, segments = (n, 1) if whole else (SEGMENT, -(-n // SEGMENT))
    places = k + (segments - 1) * width
    out = backend.xp.empty((places, width + 1 + (not whole), count))
    first = None if whole else backend.xp.empty((places, count), np.int32)
    tallies = backend.xp.empty((segments, 5, count))
    types = {"YType": c_type(y.dtype), "WeightType": "double" if weights is None else c_type(weights.dtype)}
    alike = whole and (len(basis.first) == 1 or not basis.first.strides[0])  # series that share a basis fit a pack
    kernel = _kernel(
        backend,
        "band_qr",
        1,
        alike and backend.widest_pack > 0,
        WIDTH=width,
        WHOLE=whole,
        WEIGHTED=weights is not None,
        **types,
    )
    _, fields = operand_fields(backend, (count,), [*_operands(basis), (y, 1), (weights, 1)])
    kernel(
        count * segments, integers(*fields, n, k, count, length, segments, omit), out, first, tallies, size=5 * length
    )
    if first is None:
        return BandedR(out.transpose(2, 0, 1), tallies[0].T)
    merged = merge_bands(backend, Basis(first.T, out[:, 1:-1].transpose(1, 2, 0)), out[:, -1].T, out[:, 0].T, k)
    tally = tallies.sum(axis=0)
    tally[PEAK] = tallies[:, PEAK].max(axis=0)
    tally[RSS] += merged.tally[:, RSS]
    return BandedR(merged.rows, tally.T)


@primitive(twins.merge_bands)
def merge_bands(backend: KernelBackend, basis: Basis, y: Array, weights: Array, k: int) -> BandedR:
    """`band_qr` of stacked rows of R factors. Each series has its own, and they need not sum to 1 as B-splines do."""
    return band_qr(backend, basis, y, weights, len(y), k, False)


def _launch_add_penalty(
    backend: KernelBackend,
    banded_r: BandedR,
    lam: Array,
    order: int,
    derivatives: bool,
    factor: Array | None,
    coef: Array | None,
) -> PenalisedStats:
    (count, k, fields_per_row), trials = banded_r.rows.shape, 1 if lam.ndim == 1 else len(lam)
    out = backend.xp.empty((5 if derivatives else 3, *lam.shape))
    kernel = _kernel(
        backend,
        "add_penalty",
        1,
        True,
        WIDTH=fields_per_row - 1,
        ORDER=order,
        DERIVATIVES=derivatives,
        SOLVE=coef is not None,
    )
    _, fields = operand_fields(backend, (count,), [(banded_r.rows, 2), (banded_r.tally, 1)])
    jobs = (count + -count % backend.teams.WARP) * trials
    kernel(jobs, integers(*fields, k, count, trials), backend.xp.ascontiguousarray(lam), out, factor, coef, size=8 * k)
    return PenalisedStats(out[0], out[1], out[2], out[3] if derivatives else None, out[4] if derivatives else None)


@primitive(twins.add_penalty)
def add_penalty(backend: KernelBackend, banded_r: BandedR, lam: Array, order: int, derivatives: bool) -> PenalisedStats:
    """Rotate the rows of ``sqrt(lam) D`` into the R factors, for ``lam (trials, count)``. A NaN there is skipped.

    D takes differences of this `order`. With `derivatives`, the edf and the rss are computed too.
    """
    return _launch_add_penalty(backend, banded_r, lam, order, derivatives, None, None)


@primitive(twins.solve_penalised)
def solve_penalised(
    backend: KernelBackend, banded_r: BandedR, lam: Array, order: int, derivatives: bool | None
) -> PenalisedSolution:
    """`add_penalty` for ``lam (count,)``, then back substitution. With ``derivatives=None``, only if they are cheap."""
    # A thread with one series gets them almost free. In packs of series, they would double the time.
    if derivatives is None:
        derivatives = not backend.widest_pack
    count, k, fields_per_row = banded_r.rows.shape
    factor, coef = backend.xp.empty((k, max(fields_per_row, order + 2), count)), backend.xp.empty((k, count))
    stats = _launch_add_penalty(backend, banded_r, lam, order, derivatives, factor, coef)
    return PenalisedSolution(stats, backend.xp.ascontiguousarray(coef.T), factor.transpose(2, 0, 1))


@primitive(twins.evaluate_splines)
def evaluate_splines(backend: KernelBackend, basis: Basis, coef: Array) -> Array:
    """``(count, n)``: the splines at the points of `basis`, as the sum over i of ``values[i] coef[first + i]``."""
    (width, _, n), count = basis.values.shape, len(coef)
    out, spans = backend.xp.empty((count, n)), -(-n // _SPAN)
    _, fields = operand_fields(backend, (count,), [*_operands(basis), (coef, 1)])
    kernel = _kernel(backend, "band_evaluate", backend.teams.lanes(32), False, WIDTH=width, SPAN=_SPAN)
    kernel(count * spans, integers(*fields, n, count, spans), out, size=min(n, _SPAN))
    return out


@primitive(twins.nonzero_splines)
def nonzero_splines(backend: KernelBackend, x: Array, knots: Array, degree: int) -> tuple[Array, Array]:
    """`first` and `values` of a `Basis`, for a vector `x` that is not empty and lies between the end knots.

    There is no kernel of ours: arrays on the host go to the twin, and those on a GPU to cupyx.
    """
    if backend.on_host:
        return twins.nonzero_splines(x, knots, degree)
    matrix = backend.scipy("interpolate").BSpline.design_matrix(x, knots, degree, extrapolate=True)
    return matrix.indices[:: degree + 1].astype("int32"), matrix.data.reshape(len(x), degree + 1).T.copy()
