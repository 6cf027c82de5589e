"""Fits a batch of curves whose rows are on the device."""

from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.row_chunks import map_row_chunks, transform_rows
from gpuaurora._batch.rows import Rows
from gpuaurora._covariance.sandwich import redo_by_qr, sandwich_by_cholesky
from gpuaurora._covariance.scores import Covariance, Estimator, Fitted, least_squares_score
from gpuaurora._curves.kernels import descend_at_once, linearise_segments, step
from gpuaurora._curves.rules import RANK_TOL, curve_row
from gpuaurora._curves.state import Control, Curve, Progress, curve_schemas
from gpuaurora._curves.twins import differentiated
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.distributions import Distribution
from gpuaurora._least_squares.kernels.qr import merge, solve_from_r
from gpuaurora._least_squares.records import Settings, Solution, inverse_factor, schemas, unpack_triangle
from gpuaurora._least_squares.size_classes import by_size, in_copies
from gpuaurora._least_squares.twins.tiles import load
from gpuaurora._linalg.products import add_up
from gpuaurora._linalg.stacks import transposed
from gpuaurora._status import Status
from gpuaurora._trace.formula import Formula
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

# Models run in lockstep with their neighbours. After this many passes the few that are left are gathered, to go on
# together for twice as many.
_FIRST_PASSES = 16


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


@dataclass(frozen=True)
class WorkingRow:
    """A traced function of y, the weight and the model's inputs: the weighted residual and row of the Jacobian."""

    formula: Formula
    family: Distribution

    def __call__(self, y: Value, prior: Value, *inputs: Value) -> tuple[Value, ...]:
        mu, *slopes = differentiated(self.formula, 1)(*inputs)
        row = curve_row(self.family, y, mu, prior)
        return tuple(np.where(prior == 0, 0.0, each) for each in (row.residual, *(row.root * one for one in slopes)))


def model_inputs(curve: Curve, X: Array, coef: Array) -> list[Array | float]:
    """The inputs of a curve's formula, which broadcast to ``(..., n)``."""
    return [
        *(X[..., k] for k in range(X.shape[-1])),
        *(coef[..., j, None] for j in range(coef.shape[-1])),
        *curve.numbers,
    ]


def _tangent_rows(backend: Backend, rows: Rows, coef: Array, scale: Array, curve: Curve) -> Rows:
    """The least-squares problem that has the same scores as the curve at `coef`, where its coefficients are 0."""
    xp, tile = backend.xp, load(rows, backend.xp)
    inputs = model_inputs(curve, transposed(tile.columns[:, :-2]), coef)
    residual, *columns = elementwise(
        backend, WorkingRow(curve.formula, curve.distribution), tile.y, tile.weights, *inputs
    )
    return Rows(xp.where(scale[:, None] > 0, xp.stack(columns, axis=-1), 0.0), residual, None, (rows.count,))


def _sandwich(
    backend: Backend, rows: Rows, curve: Curve, own: dict[str, Array], unit: Array, cov_type: str
) -> dict[str, Array]:
    xp, p, F = backend.xp, curve.formula.p, schemas(curve.formula.p).factor
    estimator, fields = Estimator(least_squares_score, cov_type), Covariance.allocate(xp, rows.count, p)
    for part in in_copies(backend, rows):
        models = part.numbers(xp)
        coef, stderr, factor, units = (each[models] for each in (own["coef"], own["stderr"], own["factor"], unit))
        tangent = transform_rows(backend, part, partial(_tangent_rows, curve=curve), coef, factor[:, F.scale])
        if tangent.reader is not None:  # only the shape is read
            tangent.X = np.broadcast_to(0.0, (part.n, p))
        zeros, design = 0 * coef, (factor[:, F.nobs], factor[:, F.rank], factor[:, F.scale])
        fitted = Fitted(
            factor[:, F.inverse], factor[:, F.contraction], zeros, zeros, units, xp.zeros(1), *design, stderr
        )
        result = Covariance.allocate(xp, part.count, p)
        sandwich_by_cholesky(backend, tangent, fitted, estimator, result)
        redo_by_qr(backend, tangent, fitted, estimator, result)
        fields.cov_root[models], fields.stderr[models] = result.cov_root, result.stderr
    return {"cov_root": fields.cov_root, "stderr": fields.stderr}


def fit_curves(backend: Backend, rows: Rows, curve: Curve, control: Control, cov_type: str) -> Outcome:
    xp, p = backend.xp, curve.formula.p
    S, L, F = curve_schemas(p).search, curve_schemas(p).linear, schemas(p).factor
    start, lower, upper = (as_float64(each) for each in (rows.start, rows.lower, rows.upper))
    searches = xp.zeros((rows.count, S.size))
    start = xp.minimum(xp.maximum(start, lower), upper)
    for at, values in ((S.point, start), (S.base, start), (S.lower, lower), (S.upper, upper)):
        searches[:, at] = rows.per_model(xp, values)
    for part in by_size(backend, rows):
        _search(backend, part, searches, curve, control)

    status, linear, coef = (
        _of_progress(searches, p, "status").astype(np.int8),
        searches[:, S.linear],
        searches[:, S.base].copy(),
    )
    failed = xp.flatnonzero((status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value))
    coef[failed] = xp.nan
    at_bound = (coef == searches[:, S.lower]) | (coef == searches[:, S.upper])
    triangles, dropped = xp.ascontiguousarray(linear[:, L.triangle]), searches[:, S.dropped] > 0
    solved = Solution.allocate(
        xp,
        rows.count,
        p,
        estimate=xp.empty((rows.count, schemas(p).estimate.size)),
        factor=xp.empty((rows.count, F.size)),
    )
    solve_from_r(backend, triangles, solved, None, Settings(RANK_TOL, 0, False, True, dropped))
    factor = solved.factor
    factor[:, F.status] = status
    is_unused = factor[:, F.scale] == 0
    aliased = is_unused & ~at_bound
    aliased[failed] = False
    if len(deficient := xp.unique(xp.flatnonzero(aliased) // p)):
        # A parameter without effect has a column of rounding errors, which says nothing of the others.
        aliased[deficient] |= _undetermined(
            xp, triangles[deficient], factor[deficient], (aliased & ~dropped)[deficient]
        )
        status[deficient] = xp.maximum(status[deficient], Status.RANK_DEFICIENT.value)

    deviance, df = linear[:, L.deviance].copy(), factor[:, F.nobs] - factor[:, F.rank]
    deviance[failed] = xp.nan
    sigma = 1 + 0 * deviance if control.known_dispersion else xp.sqrt(deviance / xp.where(df > 0, df, xp.nan))
    stderr = xp.where(is_unused | aliased, xp.nan, factor[:, F.unscaled_stderr] * sigma[:, None])
    own = {"coef": coef, "stderr": stderr, "status": status, "factor": factor, "aliased": aliased, "at_bound": at_bound}
    own |= {"deviance": deviance, "data": linear[:, L.data].copy()}
    own["n_iter"] = _of_progress(searches, p, "passes").astype(np.int64) - 1
    if cov_type != "nonrobust":
        own |= _sandwich(backend, rows, curve, own, xp.sqrt(deviance), cov_type)
    return Outcome(own, {}, bool(status.any()))
