"""From a sweep to a model's next state: a Cholesky factor and substitution, then a traced decision."""

from typing import Any

import numpy as np

from gpuaurora._linalg.twins.compensated import add
from gpuaurora._linalg.twins.compensated import two_sum
from gpuaurora._least_squares.twins.solver import cholesky
from gpuaurora._least_squares.twins.solver import substitute
from gpuaurora._least_squares.twins.tsqr import pack
from gpuaurora._linalg.stacks import inverse_factor
from gpuaurora._glm import steps
from gpuaurora._glm.state import Action
from gpuaurora._glm.state import CloseSums
from gpuaurora._glm.state import Limits
from gpuaurora._glm.state import Phase
from gpuaurora._glm.state import Progress
from gpuaurora._glm.state import Scheme
from gpuaurora._glm.state import Solved
from gpuaurora._glm.state import StartSums
from gpuaurora._glm.state import StepSums
from gpuaurora._glm.state import records
from gpuaurora._least_squares.records import Solution
from gpuaurora._least_squares.records import layouts
from gpuaurora._least_squares.records import unpack
from gpuaurora._least_squares.rules import GRAM_NOISE
from gpuaurora._least_squares.rules import spans_constant
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array

_SUMS: dict[Phase, Any] = {Phase.START: StartSums, Phase.STEP: StepSums, Phase.CLOSE: CloseSums}


def _solve(
    sweeps: Array, sums: Any, iterate: Array, factor: Array, p: int, careful: bool
) -> tuple[Array, Array, Solved]:
    """What `substitute` gives, in the caller's columns; the norms of the columns with a pivot; and the summary."""
    F, V, j = layouts(p).factor, records(p).iterate, np.arange(p)
    R = unpack(np, sweeps[:, layouts(p).triangle.entries], p + 2)
    scale, slope = np.sqrt(R.diagonal(0, 1, 2)[:, :p], order="C"), np.vecdot(R[:, :p, p], iterate[:, V.step])
    size = np.vecdot(abs(iterate[:, V.point]), scale)
    if careful:
        basis, size = inverse_factor(np, factor, p), np.zeros(len(R))
        R[:, j, j] *= 1 + steps.CHOLESKY_SHIFT
        R[:, :p, p] = ((R[:, :p, p] + sweeps[:, records(p).sweep.low])[:, None] @ basis)[:, 0]
    R[:, -1, -1] = ones = sums.prior if isinstance(sums, StartSums) else 0.0
    cholesky(R)
    kept = steps.is_pivot(R.diagonal(0, 1, 2)[:, :p], scale)
    scale, solved = np.where(kept, scale, 0), substitute(R, kept)
    on_unit_columns = scale[..., None] * solved
    constant = spans_constant(np.sqrt(ones), R[:, -1, -1], abs(on_unit_columns[..., -1]).sum(axis=1), GRAM_NOISE)
    summary = Solved(
        columns=np.float64(p),
        rank=kept.sum(axis=1, dtype=float),
        full_rank=factor[:, F.rank] if careful else np.float64(p),
        frobenius=np.sqrt((on_unit_columns[..., :p] ** 2).sum(axis=(1, 2))),
        decrement=np.sqrt(np.vecdot(R[:, :p, p], R[:, :p, p])),
        slope=slope,
        size=size,
        constant=factor[:, F.constant] if careful else constant,
    )
    return basis @ solved if careful else solved, scale, summary


def _commit(inverse: Array, scale: Array, action: Action, iterate: Array, factor: Array, careful: bool) -> None:
    """Adopt the new factor in the models that are to."""
    F, V = layouts(scale.shape[1]).factor, records(scale.shape[1]).iterate
    peak = np.where(careful & (factor[:, F.spread] > 0), factor[:, F.spread], 1)  # keeps the squares in range
    ratio = np.sqrt(((inverse / peak[..., None]) ** 2).sum(axis=2))
    np.copyto(iterate[:, V.diverges], steps.is_growing(ratio), where=(action.commit > 0) & (action.mark > 0))
    np.copyto(factor[:, F.inverse], pack(inverse), where=action.commit > 0)
    np.copyto(factor[:, F.spread], peak * ratio, where=action.commit > 0)
    np.copyto(factor[:, F.scale], scale, where=(action.commit > 0) & (not careful))


def _publish(iterate: Array, factor: Array, solution: Solution, at: Array) -> None:
    F, V = layouts(solution.coef.shape[1]).factor, records(solution.coef.shape[1]).iterate
    status = np.where(iterate[:, V.phase] == Phase.DONE, iterate[:, V.outcome], Pending.RETRY).astype(np.int8)
    failed = ((status == Status.TOO_FEW_ROWS) | (status == Status.INVALID_DATA))[:, None]
    defined = ~failed & (factor[:, F.scale] > 0) & (iterate[:, V.diverges] == 0)
    solution.coef[at] = np.where(failed, np.nan, iterate[:, V.point])
    solution.stderr[at] = np.where(defined, factor[:, F.spread] * np.sqrt(iterate[:, V.dispersion, None]), np.nan)
    solution.estimate[at], solution.factor[at], solution.status[at], solution.seen[status] = iterate, factor, status, 1


def advance(
    sweeps: Array, solution: Solution, models: Array | None, scheme: Scheme, limits: Limits, phase: Phase
) -> None:
    p, at = solution.coef.shape[1], slice(None) if models is None else models
    F, V, iterate, factor = layouts(p).factor, records(p).iterate, solution.estimate[at], solution.factor[at]
    sums = _SUMS[phase]._make(sweeps[:, records(p).sweep.totals].T[: len(_SUMS[phase]._fields)].copy())
    solved, scale, summary = _solve(sweeps, sums, iterate, factor, p, scheme.careful)
    before, limits = Progress._make(iterate[:, records(p).progress].T.copy()), Limits._make(np.array(limits, float))
    progress, action = steps.DECISIONS[phase](scheme, sums, summary, before, limits)
    for field, values in progress._asdict().items():
        iterate[:, getattr(V, field)] = values
    action = Action._make(np.asarray(values, float)[..., None] for values in action)
    _commit(solved[..., :p], scale, action, iterate, factor, scheme.careful)

    change, base, low, step = solved[..., p], iterate[:, V.base], iterate[:, V.base_low], np.zeros(scale.shape)
    if phase == Phase.START:
        factor[:, F.rank], factor[:, F.nobs], factor[:, F.status] = summary.rank, progress.nobs, progress.outcome
        iterate[:, V.null] = iterate[:, V.level, None] * solved[..., p + 1]
        base = np.where((action.take > 0) & ~((limits.has_start > 0) & (scale > 0)), change, base)
    else:
        accepts, restarts = action.accept > 0, action.restart > 0
        base = np.where(accepts, iterate[:, V.point], np.where(restarts, iterate[:, V.null], base))
        low = np.where(accepts, iterate[:, V.point_low], np.where(restarts, 0, low))
        share = np.where(accepts, action.take, np.where(restarts, 0, action.keep))
        step = np.where(share != 0, share * np.where(accepts, change, iterate[:, V.step]), 0)
    noise = (action.noise > 0) & (abs(base) <= factor[:, F.spread] * action.noise)
    base, low = np.where(noise, 0, base), np.where(noise, 0, low)
    iterate[:, V.base], iterate[:, V.base_low], iterate[:, V.step] = base, low, step
    iterate[:, V.point], iterate[:, V.point_low] = two_sum(*add((base, low), (step, 0.0)))
    _publish(iterate, factor, solution, at)
