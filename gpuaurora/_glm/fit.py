"""A whole generalised linear fit of rows that are on the device."""

from dataclasses import dataclass, replace

from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows, as_float64
from gpuaurora._device.backend import Backend
from gpuaurora._glm.iteration import run_irls
from gpuaurora._glm.robust import glm_covariance
from gpuaurora._glm.separation import settle_suspects
from gpuaurora._glm.state import Limits, Phase, Scheme, irls_schemas
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.kernels.qr import solve
from gpuaurora._least_squares.passes import tsqr
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._least_squares.records import Settings, Solution, schemas
from gpuaurora._least_squares.size_classes import by_size, collect
from gpuaurora._status import FINAL_FAULTS, Pending, Status
from gpuaurora._types import Array


@dataclass(slots=True)
class GeneralisedOptions:
    scheme: Scheme
    limits: Limits
    cov_type: str
    wants_null: bool  # whether the null deviance is to be kept


def _decide_aliasing(backend: Backend, rows: Rows, models: Array, solution: Solution) -> None:
    """Give these models the factor of their columns by QR, with the prior weights, as the basis to start from."""
    xp, rows, settings = backend.xp, rows.only(models), Settings(default_tol(rows.X, rows.column), refine=False)
    solved = Solution.allocate(xp, rows.count, rows.p)
    solve(backend, collect(backend, rows, schemas(rows.p).triangle.size, tsqr), solved, None, settings)
    solution.factor[models] = solved.factor
    if backend.get(solved.seen)[Pending.RESCALE]:
        extreme = rows.only(models[solved.status == Pending.RESCALE.value])
        solution.factor[extreme.models] = solve_exactly(backend, extreme, settings)[0].factor[extreme.models]


def _iterate(
    backend: Backend, rows: Rows, scheme: Scheme, limits: Limits, alpha: Array | None
) -> tuple[Solution, bool]:
    """Every model by the fast route, then those that left it by the careful one."""
    xp, p = backend.xp, 1 if scheme.intercept_only else rows.p
    schema = irls_schemas(p).iterate
    iterate = xp.zeros((rows.count, schema.size))
    if alpha is not None:
        iterate[:, schema.alpha] = alpha
    if limits.has_start:
        iterate[:, schema.base] = as_float64(rows.per_model(xp, rows.start))
    solution = Solution.allocate(xp, rows.count, p, xp.zeros((rows.count, schemas(p).factor.size)), iterate)
    for part in by_size(backend, rows) if rows.count else ():
        run_irls(backend, part, solution, scheme, limits)
    seen = backend.get(solution.seen).tobytes()
    if seen[Pending.RETRY] and len(left := xp.flatnonzero(solution.status == Pending.RETRY.value)):
        unstarted = left[iterate[left, schema.phase] == float(Phase.START)]
        if scheme.intercept_only:
            solution.factor[unstarted] = 1.0
        elif len(unstarted):
            _decide_aliasing(backend, rows, unstarted, solution)
        while len(left):
            for part in by_size(backend, rows.only(left)):
                run_irls(backend, part, solution, replace(scheme, preconditioned=True), limits)
            left = settle_suspects(backend, rows, solution, scheme, limits)
        seen = backend.get(solution.seen).tobytes()
    return solution, any(seen[FINAL_FAULTS])


def _null_deviance(backend: Backend, rows: Rows, scheme: Scheme, solution: Solution) -> None:
    """With an offset, the null model of columns that span a constant is a fit of its own, at the same theta."""
    xp, schema, null_schema = backend.xp, irls_schemas(rows.p).iterate, irls_schemas(1).iterate
    iterate = solution.estimate
    null_scheme = replace(scheme, estimates_theta=False, intercept_only=True, chosen_dispersion=None)
    null, _ = _iterate(backend, rows, null_scheme, Limits(100, 1e-6, 1, False, 0), iterate[:, schema.alpha])
    deviance = xp.where(null.status == Status.NOT_CONVERGED.value, xp.nan, null.estimate[:, null_schema.deviance])
    iterate[:, schema.null_deviance] = xp.where(
        iterate[:, schema.constant] > 0, deviance, iterate[:, schema.null_deviance]
    )


def fit_generalised(backend: Backend, rows: Rows, options: GeneralisedOptions) -> Outcome:
    xp, scheme = backend.xp, options.scheme
    own = {"theta": as_float64(rows.per_model(xp, rows.theta)[:, 0])} if rows.theta is not None else {}
    alpha = 1 / own["theta"] if own else None
    if own:
        own["theta"] = xp.where(own["theta"] > 0, own["theta"], xp.nan)
    solution, flagged = _iterate(backend, rows, scheme, options.limits, alpha)
    if scheme.has_offset and options.wants_null:
        _null_deviance(backend, rows, scheme, solution)
    own |= {name: getattr(solution, name) for name in ("coef", "stderr", "status", "estimate", "factor")}
    if options.cov_type != "nonrobust":
        own |= glm_covariance(backend, rows, solution, scheme, options.cov_type)
    return Outcome(own, {}, flagged)
