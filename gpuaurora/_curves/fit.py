"""Fits a batch of curves whose rows are on the device."""

from functools import partial
from typing import Any

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.row_chunks import map_row_chunks
from gpuaurora._batch.rows import Rows
from gpuaurora._curves.kernels import descend_at_once, linearise_segments, step
from gpuaurora._curves.rules import RANK_TOL
from gpuaurora._curves.state import Control, Curve, Progress, curve_schemas
from gpuaurora._curves.tangent import sandwich
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.kernels.qr import merge, solve_from_r
from gpuaurora._least_squares.records import Settings, Solution, inverse_factor, schemas, unpack_triangle
from gpuaurora._least_squares.size_classes import by_size
from gpuaurora._linalg.products import add_up
from gpuaurora._linalg.stacks import transposed
from gpuaurora._status import Status
from gpuaurora._types import Array

# Models run in lockstep with their neighbours. After this many passes the few that are left are gathered, to go on
# together for twice as many.
_FIRST_PASSES = 8


def _of_progress(searches: Array, p: int, name: str) -> Array:
    return searches[:, curve_schemas(p).search.progress.start + Progress._fields.index(name)]


def _joined(backend: Backend, parts: Array, p: int) -> Array:
    """The `linear` records of several segments as one: R factors merge, and the rest adds up."""
    if parts.shape[1] == 1:
        return parts
    xp, size = backend.xp, schemas(p).triangle.size
    triangles = merge(backend, xp.ascontiguousarray(parts[..., :size]), p)
    return xp.concatenate([triangles, add_up(backend, parts[..., size:])], axis=1)[:, None]


def _search(backend: Backend, rows: Rows, searches: Array, curve: Curve, control: Control) -> None:
    xp, p, passes = backend.xp, curve.formula.p, _FIRST_PASSES
    linearise, join = partial(linearise_segments, curve=curve), partial(_joined, p=p)
    while rows.count:
        models = rows.numbers(xp)
        if descend_at_once(backend, rows, searches, curve, control, passes):
            passes = min(2 * passes, 1024)
        else:
            own = searches[models]
            sums = join(backend, map_row_chunks(backend, rows, linearise, join, own))
            step(backend, own, xp.ascontiguousarray(sums[:, 0]), p, control)
            searches[models] = own
        going = models[_of_progress(searches, p, "is_done")[models] == 0]
        rows = rows if len(going) == rows.count else rows.only(going)


def _undetermined(xp: Any, triangles: Array, factor: Array, is_aliased: Array) -> Array:
    """The aliased parameters, and those that can make up for a change in one of them."""
    p = is_aliased.shape[1]
    R = unpack_triangle(xp, triangles[:, schemas(p).triangle.entries], p + 2)[:, :p, :p]
    inverse, scale = inverse_factor(xp, factor, p), factor[:, schemas(p).factor.scale]
    shares = abs(inverse @ (transposed(R @ inverse) @ R)) * scale[..., None]  # of each column in each aliased one
    is_involved = shares > 1e-6 * shares.max(axis=1, keepdims=True)  # a margin for rounding
    return (is_involved & is_aliased[:, None]).any(axis=2)


def _started(xp: Any, rows: Rows, p: int) -> Array:
    S = curve_schemas(p).search
    start, lower, upper = (as_float64(each) for each in (rows.start, rows.lower, rows.upper))
    searches, start = xp.zeros((rows.count, S.size)), xp.minimum(xp.maximum(start, lower), upper)
    for at, values in ((S.point, start), (S.base, start), (S.lower, lower), (S.upper, upper)):
        searches[:, at] = rows.per_model(xp, values)
    return searches


def _results(backend: Backend, searches: Array, p: int, control: Control) -> dict[str, Array]:
    """The stored fields of searches that have ended, with the standard errors of the tangent plane."""
    xp, S, L, F = backend.xp, curve_schemas(p).search, curve_schemas(p).linear, schemas(p).factor
    status, linear = _of_progress(searches, p, "status").astype(np.int8), searches[:, S.linear]
    coef, deviance = searches[:, S.base].copy(), linear[:, L.deviance].copy()
    failed = xp.flatnonzero((status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value))
    coef[failed] = deviance[failed] = np.nan
    at_bound = (coef == searches[:, S.lower]) | (coef == searches[:, S.upper])

    triangles, dropped = xp.ascontiguousarray(linear[:, L.triangle]), searches[:, S.dropped] > 0
    estimate, factor = (xp.empty((len(searches), size)) for size in (schemas(p).estimate.size, F.size))
    solved = Solution.allocate(xp, len(searches), p, estimate=estimate, factor=factor)
    solve_from_r(backend, triangles, solved, None, Settings(RANK_TOL, 0, False, True, dropped))
    factor[:, F.status] = status
    is_unused = factor[:, F.scale] == 0
    aliased = is_unused & ~at_bound
    aliased[failed] = False
    if len(at := xp.unique(xp.flatnonzero(aliased) // p)):
        # A parameter without effect has a column of rounding errors, which says nothing of the others.
        aliased[at] |= _undetermined(xp, triangles[at], factor[at], aliased[at] & ~dropped[at])
        status[at] = xp.maximum(status[at], Status.RANK_DEFICIENT.value)

    df = factor[:, F.nobs] - factor[:, F.rank]
    sigma = 1 + 0 * deviance if control.known_dispersion else xp.sqrt(deviance / xp.where(df > 0, df, np.nan))
    stderr = xp.where(is_unused | aliased, np.nan, factor[:, F.unscaled_stderr] * sigma[:, None])
    n_iter = _of_progress(searches, p, "passes").astype(np.int64) - 1
    own = {"coef": coef, "stderr": stderr, "status": status, "factor": factor, "aliased": aliased, "at_bound": at_bound}
    return own | {"deviance": deviance, "data": linear[:, L.data].copy(), "n_iter": n_iter}


def fit_curves(backend: Backend, rows: Rows, curve: Curve, control: Control, cov_type: str) -> Outcome:
    searches = _started(backend.xp, rows, curve.formula.p)
    for part in by_size(backend, rows):
        _search(backend, part, searches, curve, control)
    own = _results(backend, searches, curve.formula.p, control)
    if cov_type != "nonrobust":
        own |= sandwich(backend, rows, curve, own, backend.xp.sqrt(own["deviance"]), cov_type)
    return Outcome(own, {}, bool(own["status"].any()))
