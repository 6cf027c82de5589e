"""Fits a batch of generalised linear models whose rows are on the device."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.outcome import Outcome
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._glm.iteration import run_irls
from gpuaurora._glm.robust import discounted_covariance, glm_covariance
from gpuaurora._glm.separation import check_separation
from gpuaurora._glm.state import MAYBE_SEPARATED, Dispersion, IrlsControl, Phase, Scheme, irls_schemas
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.kernels.qr import solve_from_r
from gpuaurora._least_squares.passes import tsqr
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._least_squares.records import Settings, Solution, schemas
from gpuaurora._least_squares.size_classes import by_size, collect
from gpuaurora._status import NOT_OK_CODES, Pending, Status
from gpuaurora._types import Array


@dataclass(slots=True)
class GeneralisedOptions:
    scheme: Scheme
    control: IrlsControl
    cov_type: str
    lags: int
    wants_null: bool  # whether the null deviance is to be kept
    falls_back: bool  # whether separated models are refitted by Firth's method


def _decide_aliasing(backend: Backend, rows: Rows, models: Array, solution: Solution) -> None:
    """Find these models' aliased columns and first preconditioner R, by Householder QR with the prior weights."""
    xp, rows, settings = backend.xp, rows.only(models), Settings(default_tol(rows.X), refine=False)
    solved = Solution.allocate(xp, rows.count, rows.p)
    solve_from_r(backend, collect(backend, rows, schemas(rows.p).triangle.size, tsqr), solved, None, settings)
    solution.factor[models] = solved.factor
    if backend.get(solved.seen)[Pending.RESCALE]:
        extreme = rows.only(models[solved.status == Pending.RESCALE.value])
        solution.factor[extreme.models] = solve_exactly(backend, extreme, settings)[0].factor[extreme.models]


def _allocate(backend: Backend, rows: Rows, p: int, alpha: Array | None) -> Solution:
    xp, schema = backend.xp, irls_schemas(p).iterate
    iterate = xp.zeros((rows.count, schema.size))
    if alpha is not None:
        iterate[:, schema.alpha] = alpha
    return Solution.allocate(xp, rows.count, p, xp.zeros((rows.count, schemas(p).factor.size)), iterate)


def _iterate(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, control: IrlsControl) -> bool:
    """Run IRLS from a state of zeros: by the normal equations, and then preconditioned for the models that need it.

    Returns whether any model may have ended with a fault.
    """
    xp, iterate, schema = backend.xp, solution.estimate, irls_schemas(solution.coef.shape[1]).iterate
    if control.has_start:
        at = slice(None) if rows.models is None else rows.models
        iterate[at, schema.base], iterate[at, schema.is_start] = as_float64(rows.per_model(xp, rows.start)), 1.0
    for part in by_size(backend, rows) if rows.count else ():
        run_irls(backend, part, solution, scheme, control)
    seen = backend.get(solution.seen).tobytes()
    if seen[Pending.RETRY] or seen[MAYBE_SEPARATED]:
        left = xp.flatnonzero(solution.status == Pending.RETRY.value)
        unstarted = left[iterate[left, schema.phase] == float(Phase.START)]
        if scheme.intercept_only:
            solution.factor[unstarted] = 1.0
        elif len(unstarted):
            _decide_aliasing(backend, rows, unstarted, solution)
        while True:
            check_separation(backend, rows, solution, scheme, control)
            if not len(left := xp.flatnonzero(solution.status == Pending.RETRY.value)):
                break
            for part in by_size(backend, rows.only(left)):
                run_irls(backend, part, solution, replace(scheme, preconditioned=True), control)
        # Extrapolation can overshoot, and leave too few rows with any weight. The few such models start again.
        lost = (solution.status == Status.NOT_CONVERGED.value) & (iterate[:, schema.suspicions] > 0)
        if len(lost := xp.flatnonzero(lost)):
            _refit(backend, rows.only(lost), solution, scheme, control._replace(hurries=False))
        seen = backend.get(solution.seen).tobytes()
    return any(seen[NOT_OK_CODES])


def _refit(backend: Backend, rows: Rows, solution: Solution, scheme: Scheme, control: IrlsControl) -> bool:
    """`_iterate` afresh, for some of a solution's models."""
    models, at = rows.models, irls_schemas(solution.coef.shape[1]).iterate.alpha
    alpha = 0.0 if scheme.estimates_theta else solution.estimate[models, at]
    solution.estimate[models], solution.factor[models] = 0.0, 0.0
    solution.estimate[models, at] = alpha
    return _iterate(backend, rows, solution, scheme, control)


def _null_deviance(backend: Backend, rows: Rows, scheme: Scheme, solution: Solution) -> None:
    """Fit the intercept-only model with the offset, at the same theta, for models whose columns span a constant."""
    xp, schema, null_schema = backend.xp, irls_schemas(rows.p).iterate, irls_schemas(1).iterate
    iterate = solution.estimate
    null_scheme = replace(scheme, estimates_theta=False, intercept_only=True, chosen_dispersion=None, firth=False)
    null = _allocate(backend, rows, 1, iterate[:, schema.alpha])
    _iterate(backend, rows, null, null_scheme, IrlsControl(max_iter=100, tol=1e-6, min_rows=1, has_start=False))
    deviance = xp.where(null.status == Status.NOT_CONVERGED.value, xp.nan, null.estimate[:, null_schema.deviance])
    iterate[:, schema.null_deviance] = xp.where(
        iterate[:, schema.constant] > 0, deviance, iterate[:, schema.null_deviance]
    )


def fit_generalised(backend: Backend, rows: Rows, options: GeneralisedOptions) -> Outcome:
    xp, scheme = backend.xp, options.scheme
    if rows.is_discounted and not scheme.knows_dispersion:  # any floor under it must follow the discounts
        scheme = replace(scheme, chosen_dispersion=Dispersion.PEARSON)
    own = {"theta": as_float64(rows.per_model(xp, rows.theta)[:, 0])} if rows.theta is not None else {}
    alpha = 1 / own["theta"] if own else None
    if own:
        own["theta"] = xp.where(own["theta"] > 0, own["theta"], xp.nan)
    solution = _allocate(backend, rows, rows.p, alpha)
    flagged = _iterate(backend, rows, solution, scheme, options.control._replace(wants_limits=not options.falls_back))
    if scheme.firth:
        own["firth"] = (solution.status != Status.TOO_FEW_ROWS.value) & (solution.status != Status.INVALID_DATA.value)
    elif options.falls_back:
        own["firth"] = solution.status == Status.SEPARATED.value
        if len(separated := xp.flatnonzero(own["firth"])):
            flagged = _refit(backend, rows.only(separated), solution, replace(scheme, firth=True), options.control)
    if scheme.has_offset and options.wants_null:
        _null_deviance(backend, rows, scheme, solution)
    own |= {name: getattr(solution, name) for name in ("coef", "stderr", "status", "estimate", "factor")}
    if rows.is_discounted:
        own |= discounted_covariance(backend, rows, solution, options.scheme)
    if options.cov_type != "nonrobust":
        own |= glm_covariance(backend, rows, solution, scheme, options.cov_type, options.lags)
    return Outcome(own, {}, flagged)


def _null_start(backend: Backend, rows: Rows, options: GeneralisedOptions) -> Array:
    """For each trait of a scan, the coefficients of the covariates alone and then a 0. NaN if there are none."""
    xp, traits = backend.xp, rows.batch[:-1]
    first = rows.within((*(slice(0, size) for size in traits), slice(0, 1)))
    first = first.apply(lambda array, _: backend.put(array), first.batch) if first.reader is None else first
    null = fit_generalised(
        backend, replace(first, column=None), replace(options, cov_type="nonrobust", wants_null=False)
    )
    start = xp.zeros((first.count, rows.p))
    start[:, :-1] = xp.where(null.own["status"][:, None] <= Status.RANK_DEFICIENT.value, null.own["coef"], xp.nan)
    return start.reshape(*traits, 1, rows.p)


def prepare_generalised(backend: Backend, rows: Rows, options: GeneralisedOptions) -> Callable[[Rows], Outcome]:
    """The function that fits a chunk of these models. A scan starts from its null model, which is usually close."""
    if rows.column is None or not rows.count or options.control.has_start or not rows.shares_trait:
        return lambda chunk: fit_generalised(backend, chunk, options)
    started = replace(options, control=options.control._replace(has_start=True))
    start = _null_start(backend, rows, options) if rows.count == rows.batch[-1] and rows.y_row is None else None

    def fit_chunk(chunk: Rows) -> Outcome:
        own = _null_start(backend, chunk, options) if start is None else start
        return fit_generalised(backend, replace(chunk, start=own), started)

    return fit_chunk
