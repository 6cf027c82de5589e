"""From X'WX and the score to a model's next state: Cholesky factorisation, back substitution, a traced decision."""

from typing import Any

import numpy as np

from gpuaurora._glm import steps
from gpuaurora._glm.phases import passes
from gpuaurora._glm.state import (
    Action,
    CholeskySummary,
    FinalSums,
    IrlsControl,
    IrlsState,
    Phase,
    Scheme,
    StartSums,
    StepSums,
    irls_schemas,
)
from gpuaurora._least_squares.records import Solution, inverse_factor, schemas, unpack_triangle
from gpuaurora._least_squares.rules import GRAM_NOISE, spans_constant
from gpuaurora._least_squares.twins.solver import cholesky, substitute
from gpuaurora._least_squares.twins.tsqr import pack
from gpuaurora._linalg.twins.compensated import add, two_sum
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array

_SUMS: dict[Phase, Any] = {Phase.START: StartSums, Phase.STEP: StepSums, Phase.FINAL: FinalSums}


def _solve(
    accumulators: Array, sums: Any, iterate: Array, factor: Array, p: int, preconditioned: bool
) -> tuple[Array, Array, CholeskySummary]:
    """Factor X'WX and solve.

    Returns ``[R^-1 | step | coefficients of the constant]`` in the caller's columns; the weighted norms of the columns,
    with 0 for an aliased one; and the summary.
    """
    F, V, j = schemas(p).factor, irls_schemas(p).iterate, np.arange(p)
    R = unpack_triangle(np, accumulators[:, schemas(p).triangle.entries], p + 2)
    scale, slope = np.sqrt(R.diagonal(0, 1, 2)[:, :p], order="C"), np.vecdot(R[:, :p, p], iterate[:, V.step])
    size = np.vecdot(abs(iterate[:, V.point]), scale)
    if preconditioned:
        basis, size = inverse_factor(np, factor, p), np.zeros(len(R))
        R[:, j, j] *= 1 + steps.CHOLESKY_SHIFT
        R[:, :p, p] = ((R[:, :p, p] + accumulators[:, irls_schemas(p).accumulator.low])[:, None] @ basis)[:, 0]
    R[:, -1, -1] = ones = sums.prior if isinstance(sums, StartSums) else 0.0
    cholesky(R)
    kept = steps.is_pivot(R.diagonal(0, 1, 2)[:, :p], scale)
    scale, solved = np.where(kept, scale, 0), substitute(R, kept)
    on_unit_columns = scale[..., None] * solved
    constant = spans_constant(np.sqrt(ones), R[:, -1, -1], abs(on_unit_columns[..., -1]).sum(axis=1), GRAM_NOISE)
    pivots = R.diagonal(0, 1, 2)[:, :p] / (basis.diagonal(0, 1, 2) if preconditioned else 1)
    summary = CholeskySummary(
        columns=np.float64(p),
        rank=kept.sum(axis=1, dtype=float),
        full_rank=factor[:, F.rank] if preconditioned else np.float64(p),
        frobenius=np.sqrt((on_unit_columns[..., :p] ** 2).sum(axis=(1, 2))),
        decrement=np.sqrt(np.vecdot(R[:, :p, p], R[:, :p, p])),
        slope=slope,
        size=size,
        constant=factor[:, F.constant] if preconditioned else constant,
        log_determinant=2 * np.log(abs(np.where(kept, pivots, 1))).sum(axis=1),
    )
    return basis @ solved if preconditioned else solved, scale, summary


def _commit(inverse: Array, scale: Array, action: Action, iterate: Array, factor: Array, preconditioned: bool) -> None:
    """Store the new R^-1 and its row norms, the unscaled standard errors, in the models whose action says so."""
    F, V = schemas(scale.shape[1]).factor, irls_schemas(scale.shape[1]).iterate
    # Dividing by the last standard errors keeps the squares in range.
    peak = np.where(preconditioned & (factor[:, F.unscaled_stderr] > 0), factor[:, F.unscaled_stderr], 1)
    ratio = np.sqrt(((inverse / peak[..., None]) ** 2).sum(axis=2))
    np.copyto(iterate[:, V.diverges], steps.is_growing(ratio), where=(action.commit > 0) & (action.mark > 0))
    np.copyto(factor[:, F.inverse], pack(inverse), where=action.commit > 0)
    np.copyto(factor[:, F.unscaled_stderr], peak * ratio, where=action.commit > 0)
    np.copyto(factor[:, F.scale], scale, where=(action.commit > 0) & (not preconditioned))


def _store_results(iterate: Array, factor: Array, solution: Solution, at: Array) -> None:
    """Store the models' results and state. A model that is not done gets the status RETRY."""
    F, V = schemas(solution.coef.shape[1]).factor, irls_schemas(solution.coef.shape[1]).iterate
    status = np.where(iterate[:, V.phase] == Phase.DONE, iterate[:, V.outcome], Pending.RETRY).astype(np.int8)
    failed = ((status == Status.TOO_FEW_ROWS) | (status == Status.INVALID_DATA))[:, None]
    defined = ~failed & (factor[:, F.scale] > 0) & (iterate[:, V.diverges] == 0)
    solution.coef[at] = np.where(failed, np.nan, iterate[:, V.point])
    solution.stderr[at] = np.where(
        defined, factor[:, F.unscaled_stderr] * np.sqrt(iterate[:, V.dispersion, None]), np.nan
    )
    solution.estimate[at], solution.factor[at], solution.status[at], solution.seen[status] = iterate, factor, status, 1


def advance(
    accumulators: Array, solution: Solution, models: Array | None, scheme: Scheme, control: IrlsControl, phase: Phase
) -> None:
    p, at = solution.coef.shape[1], slice(None) if models is None else models
    F, V, iterate, factor = schemas(p).factor, irls_schemas(p).iterate, solution.estimate[at], solution.factor[at]
    sums = _SUMS[phase]._make(accumulators[:, irls_schemas(p).accumulator.totals].T[: len(_SUMS[phase]._fields)].copy())
    solved, scale, summary = _solve(accumulators, sums, iterate, factor, p, scheme.preconditioned)
    before, control = (
        IrlsState._make(iterate[:, irls_schemas(p).state].T.copy()),
        IrlsControl._make(np.array(control, float)),
    )
    state, action = passes(scheme)[phase].decide(scheme, sums, summary, before, control)
    for field, values in state._asdict().items():
        iterate[:, getattr(V, field)] = values
    action = Action._make(np.asarray(values, float)[..., None] for values in action)
    _commit(solved[..., :p], scale, action, iterate, factor, scheme.preconditioned)

    change, base, low, step = solved[..., p], iterate[:, V.base], iterate[:, V.base_low], np.zeros(scale.shape)
    if phase == Phase.START:
        factor[:, F.rank], factor[:, F.nobs], factor[:, F.status] = summary.rank, state.nobs, state.outcome
        iterate[:, V.null] = iterate[:, V.null_eta, None] * solved[..., p + 1]
        base = np.where((action.take > 0) & ~((control.has_start > 0) & (scale > 0)), change, base)
    else:
        accepts, restarts = action.accept > 0, action.restart > 0
        base = np.where(accepts, iterate[:, V.point], np.where(restarts, iterate[:, V.null], base))
        low = np.where(accepts, iterate[:, V.point_low], np.where(restarts, 0, low))
        share = np.where(accepts, action.take, np.where(restarts, 0, action.keep))
        step = np.where(share != 0, share * np.where(accepts, change, iterate[:, V.step]), 0)
    noise = (action.noise > 0) & (abs(base) <= factor[:, F.unscaled_stderr] * action.noise)
    base, low = np.where(noise, 0, base), np.where(noise, 0, low)
    iterate[:, V.base], iterate[:, V.base_low], iterate[:, V.step] = base, low, step
    iterate[:, V.point], iterate[:, V.point_low] = two_sum(*add((base, low), (step, 0.0)))
    _store_results(iterate, factor, solution, at)
