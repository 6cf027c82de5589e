"""A whole generalised linear fit of rows that are on the device."""

from dataclasses import dataclass, replace

from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.fit import Outcome
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._covariance.sandwich import LEVERAGE_POWERS
from gpuaurora._covariance.sandwich import allow_for_forced
from gpuaurora._covariance.sandwich import robust_fields
from gpuaurora._covariance.sandwich import sandwich_root
from gpuaurora._glm.separation import settle_suspects
from gpuaurora._least_squares.size_classes import by_size
from gpuaurora._least_squares.size_classes import collect
from gpuaurora._linalg.stacks import inverse_factor
from gpuaurora._glm.state import Limits
from gpuaurora._glm.state import Phase
from gpuaurora._glm.state import Scheme
from gpuaurora._glm.state import records
from gpuaurora._least_squares.records import Settings
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._batch.rows import Rows
from gpuaurora._batch.rows import as_float64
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
    backend.solve(collect(backend, rows, layouts(rows.p).triangle.size, backend.fold), solved, None, settings)
    solution.factor[models] = solved.factor
    if backend.get(solved.seen)[Pending.RESCALE]:
        extreme = rows.only(models[solved.status == Pending.RESCALE.value])
        solution.factor[extreme.models] = solve_exactly(backend, extreme, settings)[0].factor[extreme.models]


def _iterate(
    backend: Backend, rows: Rows, scheme: Scheme, limits: Limits, alpha: Array | None
) -> tuple[Solution, bool]:
    """Every model by the fast route, then those that left it by the careful one."""
    xp, p = backend.xp, 1 if scheme.intercept_only else rows.p
    layout = records(p).iterate
    iterate = xp.zeros((rows.count, layout.size))
    if alpha is not None:
        iterate[:, layout.alpha] = alpha
    if limits.has_start:
        iterate[:, layout.base] = as_float64(rows.per_model(xp, rows.extras["start"]))
    solution = Solution.allocate(xp, rows.count, p, xp.zeros((rows.count, layouts(p).factor.size)), iterate)
    for part in by_size(backend, rows) if rows.count else ():
        backend.iterate(part, solution, scheme, limits)
    seen = backend.get(solution.seen).tobytes()
    if seen[Pending.RETRY] and len(left := xp.flatnonzero(solution.status == Pending.RETRY.value)):
        unstarted = left[iterate[left, layout.phase] == float(Phase.START)]
        if scheme.intercept_only:
            solution.factor[unstarted] = 1.0
        elif len(unstarted):
            _decide_aliasing(backend, rows, unstarted, solution)
        while len(left):
            for part in by_size(backend, rows.only(left)):
                backend.iterate(part, solution, replace(scheme, careful=True), limits)
            left = settle_suspects(backend, rows, solution, scheme, limits)
        seen = backend.get(solution.seen).tobytes()
    return solution, any(seen[FINAL_FAULTS])


def _null_deviance(backend: Backend, rows: Rows, scheme: Scheme, solution: Solution) -> None:
    """With an offset, the null model of columns that span a constant is a fit of its own, at the same theta."""
    xp, layout, null_layout = backend.xp, records(rows.p).iterate, records(1).iterate
    iterate = solution.estimate
    null_scheme = replace(scheme, estimates_theta=False, intercept_only=True, chosen_dispersion=None)
    null, _ = _iterate(backend, rows, null_scheme, Limits(100, 1e-6, 1, False, 0), iterate[:, layout.alpha])
    deviance = xp.where(null.status == Status.NOT_CONVERGED.value, xp.nan, null.estimate[:, null_layout.deviance])
    iterate[:, layout.null_deviance] = xp.where(
        iterate[:, layout.constant] > 0, deviance, iterate[:, layout.null_deviance]
    )


def _robust_root(backend: Backend, rows: Rows, solution: Solution, options: GeneralisedOptions) -> Array:
    F = layouts(rows.p).factor
    limits = options.limits._replace(leverage_power=LEVERAGE_POWERS.get(options.cov_type, 0.0))
    scheme, size = replace(options.scheme, careful=True), records(rows.p).sweep.size
    sweeps = collect(backend, rows, size, lambda part: backend.sweep(part, solution, scheme, limits, Phase.SANDWICH))
    root, factor = inverse_factor(backend.xp, solution.factor, rows.p), solution.factor
    meat = backend.cholesky(sweeps, rows.p) * solution.estimate[:, records(rows.p).iterate.unit, None, None]
    cov_root = sandwich_root(backend, root, meat, factor[:, F.nobs], factor[:, F.rank], options.cov_type)
    return allow_for_forced(backend, rows, solution, options.scheme, cov_root, options.cov_type)


def fit_generalised(backend: Backend, rows: Rows, options: GeneralisedOptions) -> Outcome:
    xp, scheme = backend.xp, options.scheme
    own = {"theta": as_float64(rows.per_model(xp, rows.extras["theta"])[:, 0])} if "theta" in rows.extras else {}
    alpha = 1 / own["theta"] if own else None
    if own:
        own["theta"] = xp.where(own["theta"] > 0, own["theta"], xp.nan)
    solution, flagged = _iterate(backend, rows, scheme, options.limits, alpha)
    if scheme.has_offset and options.wants_null:
        _null_deviance(backend, rows, scheme, solution)
    own |= {name: getattr(solution, name) for name in ("coef", "stderr", "status", "estimate", "factor")}
    if options.cov_type != "nonrobust":
        own |= robust_fields(backend, _robust_root(backend, rows, solution, options), solution.stderr)
    return Outcome(own, {}, flagged)
