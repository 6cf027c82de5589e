"""The sweeps of IRLS, and the solve and update that follow each.

Here the records are transposed, with the models along the last axis, so that each operation is one long loop.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuaurora._backend.numpy.compensated import two_sum
from gpuaurora._backend.numpy.printed import pick, printed, selector
from gpuaurora._backend.numpy.stacks import cholesky_or_nan
from gpuaurora._backend.numpy.working_rows import Sums, sum_rows, tiles, total
from gpuaurora._irls import steps
from gpuaurora._irls.state import (
    Action,
    CloseSums,
    Limits,
    Phase,
    Progress,
    Scheme,
    Solved,
    StartSums,
    StepSums,
    records,
)
from gpuaurora._records import Solution, layouts, unpack, upper_places
from gpuaurora._rows import Rows
from gpuaurora._rules import GRAM_NOISE, NEGLIGIBLE_SQUARE, spans_constant
from gpuaurora._special import times
from gpuaurora._status import Pending, Status
from gpuaurora._trace import Value, branch
from gpuaurora._types import Array

_HELD_ENTRIES = 2**21  # of the rows, which are converted once for all sweeps
_SUMS: dict[Phase, Any] = {Phase.START: StartSums, Phase.STEP: StepSums, Phase.CLOSE: CloseSums}
_NARROW = 8  # columns; up to here, eliminating across the models beats a call of LAPACK for each
_FEW = 8  # models; up to here, deciding for each with scalars beats one decision with arrays


class Coefficient(NamedTuple):
    """The first vectors of an iterate record, in their order."""

    point: Value
    point_low: Value
    base: Value
    base_low: Value
    step: Value
    null: Value
    diverges: Value


def _started(action: Action, old: Coefficient, change: Value, spread: Value, null: Value, given: Value) -> Coefficient:
    base = np.where((action.take > 0) & ~(given > 0), change, old.base)
    return _placed(old._replace(base=base, step=0.0, null=null))


def _moved(action: Action, old: Coefficient, change: Value, spread: Value, ratio: Value) -> Coefficient:
    def either(accepted: Value, restarted: Value, kept: Value) -> Value:
        return branch(action.accept > 0, lambda: accepted, lambda: np.where(action.restart > 0, restarted, kept))

    def cleared(value: Value) -> Value:
        return branch(action.noise > 0, lambda: np.where(abs(base) <= spread * action.noise, 0.0, value), lambda: value)

    step = either(times(action.take, change), 0.0, times(action.keep, old.step))
    base, low = either(old.point, old.null, old.base), either(old.point_low, 0.0, old.base_low)
    diverges = branch(action.mark > 0, lambda: steps.is_growing(ratio), lambda: old.diverges)
    return _placed(old._replace(base=cleared(base), base_low=cleared(low), step=step, diverges=diverges))


def _placed(new: Coefficient) -> Coefficient:
    reached, lost = two_sum(new.base, new.step)
    point, point_low = two_sum(reached, lost + new.base_low)
    return new._replace(point=point, point_low=point_low)


def _factor(gram: Array, scale: Array) -> tuple[Array, Array, Array]:
    """For the Cholesky factor R of each information: ``R^-T``, its products with the score and X'W1, and R's diagonal.

    A column with no pivot has zeros, or its model NaN. `gram` is as in `Sums`, and the results have the models last.
    """
    count, _, p = gram.shape
    if p > _NARROW:
        # Below a border of ``[score | X'W1 | I]``, LAPACK's factor holds all the solves.
        bordered = np.zeros((count, 2 * p + 2, 2 * p + 2))
        bordered[:, : p + 2, :p] = gram
        diagonal, has_norm = np.einsum("bjj->bj", bordered), steps.is_pivot(scale, scale).T
        if not has_norm.all():
            bordered[:, :, :p] = np.where(has_norm[:, None], bordered[:, :, :p], 0)
            bordered[:, :p] = np.where(has_norm[:, :, None], bordered[:, :p], 0)
            diagonal[:, :p] += ~has_norm
        diagonal[:, p:], np.einsum("bjj->bj", bordered[:, p + 2 :, :p])[...] = np.inf, has_norm
        R = cholesky_or_nan(bordered)[:, :, :p].T.copy()
        return R[:, p + 2 :], R[:, p : p + 2], np.einsum("jjb->jb", R[:, :p])
    work = np.zeros((p, 2 * p + 2, count))
    work[:, : p + 2] = gram.T
    diagonals = work.reshape(-1, count)[:: 2 * p + 3], work.reshape(-1, count)[p + 2 :: 2 * p + 3]
    diagonals[1][...] = 1
    for k in range(p):
        row = work[k, k : k + p + 3]
        row *= np.where(row[0] <= NEGLIGIBLE_SQUARE, 0, 1 / np.sqrt(row[0]))
        work[k + 1 :, k + 1 : k + p + 3] -= row[1 : p - k, None] * row[1:]
    return work[:, p + 2 :], work[:, p : p + 2], diagonals[0]


def _basis(factor: Array, p: int) -> Array:
    return unpack(np, factor[layouts(p).factor.inverse].T, p)


def _decide(scheme: Scheme, phase: Phase, totals: Array, solved: Solved, iterate: Array, limits: Limits) -> Action:
    """Updates the progress, which ends `iterate`."""
    kind, count, limits = _SUMS[phase], iterate.shape[1], Limits._make(np.array(limits, float))
    sums, progress = totals[: len(kind._fields)], iterate[-len(Progress._fields) :]
    decision = printed(steps.DECISIONS[phase], scheme, scalars=count <= _FEW)
    if count > _FEW:
        updated, action = decision(kind._make(sums), solved, Progress._make(progress.copy()), limits)
        for field, values in zip(progress, updated, strict=True):
            field[...] = values
        return action
    actions = np.empty((len(Action._fields), count))
    for k, own in enumerate(zip(*solved, strict=True)):
        move = decision(kind._make(sums[:, k]), Solved._make(own), Progress._make(progress[:, k]), limits)
        progress[:, k], actions[:, k] = move
    return Action._make(actions)


def _advance(
    sums: Sums, iterate: Array, factor: Array, basis: Array | None, scheme: Scheme, limits: Limits, phase: Phase
) -> None:
    """Update `iterate` and `factor`. `sums` is spent."""
    gram, (count, p) = sums.gram, sums.low.shape
    F, V, starts = layouts(p).factor, records(p).iterate, phase == Phase.START
    old = Coefficient._make(iterate[: len(Coefficient._fields) * p].reshape(-1, p, count).copy())
    is_ranked = factor[F.rank] > 0
    if basis is None and (aliased := (factor[F.scale] == 0) & is_ranked).any():
        gram[:, :p][aliased.T] = 0
        gram.mT[aliased.T] = 0
    diagonal = gram.reshape(count, -1)[:, : p * p : p + 1]
    scale, slope = np.sqrt(diagonal.T.copy()), total(np.multiply(old.step, gram[:, p].T, order="C"))
    if basis is not None:
        gram[:, p] = ((gram[:, p] + sums.low)[:, None] @ basis)[:, 0]
        diagonal *= 1 + steps.CHOLESKY_SHIFT
    size = total(abs(old.point) * scale) if basis is None else np.zeros(count)
    inverse, halves, pivots = _factor(gram, scale)
    kept = steps.is_pivot(pivots, scale)
    scale, width = np.where(kept, scale, 0), np.full(count, float(p))
    change, squares = total(inverse * halves[:, :1]), total(inverse * inverse)
    frobenius, lengths = np.sqrt(total(scale * scale * squares)), total(halves * halves)
    to_ones = total(inverse * halves[:, 1:]) if starts else change
    if basis is None:
        full_rank, constant, spread = np.where(is_ranked, factor[F.rank], width), factor[F.constant], np.sqrt(squares)
        ratio = spread
        if starts:
            ones = sums.totals[StartSums._fields.index("prior")]
            left = np.sqrt(np.maximum(ones - lengths[1], 0))
            constant = spans_constant(np.sqrt(ones), left, total(abs(to_ones) * scale), GRAM_NOISE).astype(float)
    else:
        full_rank, constant = factor[F.rank], factor[F.constant]
        both = (basis @ np.concatenate([inverse, change[None], to_ones[None]]).T.copy()).T.copy()
        inverse, change, to_ones = both[:p], both[p], both[p + 1]
        peak = np.where(factor[F.spread] > 0, factor[F.spread], 1)
        ratio = np.sqrt(total((inverse / peak) ** 2))  # keeps the squares in range
        spread = peak * ratio
    rank = kept.sum(axis=0, dtype=float)
    solved = Solved(width, rank, full_rank, frobenius, np.sqrt(lengths[0]), slope, size, constant)
    action = _decide(scheme, phase, sums.totals, solved, iterate, limits)

    commit, (rows, columns) = selector(action.commit > 0), np.divmod(upper_places(p), p)
    adopted = [(F.inverse, inverse[columns, rows]), (F.spread, spread), (F.scale, scale)]
    for field, values in adopted if basis is None else adopted[:2]:
        factor[field] = pick(commit, values, factor[field])
    if starts:
        factor[F.rank], factor[F.nobs], factor[F.status] = rank, iterate[V.nobs], iterate[V.outcome]
        new = printed(_started)(action, old, change, spread, iterate[V.level] * to_ones, scale * limits.has_start)
    else:
        new = printed(_moved)(action, old, change, factor[F.spread], ratio)
    for k, values in enumerate(new):
        iterate[k * p : (k + 1) * p] = values


def _state(solution: Solution, models: Array | None) -> tuple[Array, Array]:
    at = slice(None) if models is None else models
    return solution.estimate[at].T.copy(), solution.factor[at].T.copy()


def _store(iterate: Array, factor: Array, solution: Solution, models: Array | None) -> None:
    p, at = solution.coef.shape[1], slice(None) if models is None else models
    F, V = layouts(p).factor, records(p).iterate
    solution.estimate[at], solution.factor[at] = iterate.T, factor.T
    status = np.where(iterate[V.phase] == Phase.DONE, iterate[V.outcome], Pending.RETRY).astype(np.int8)
    failed = (status == Status.TOO_FEW_ROWS) | (status == Status.INVALID_DATA)
    defined = ~failed & (factor[F.scale] > 0) & (iterate[V.diverges] == 0)
    solution.coef[at] = np.where(failed, np.nan, iterate[V.point]).T
    solution.stderr[at] = np.where(defined, factor[F.spread] * np.sqrt(iterate[V.dispersion]), np.nan).T
    solution.status[at] = status
    solution.seen[status] = 1


def sweep(rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
    p, (iterate, factor) = solution.coef.shape[1], _state(solution, rows.models)
    basis = _basis(factor, p) if scheme.careful else None
    sums = sum_rows(tiles(rows, scheme), iterate, basis, p, scheme, limits, phase)
    layout, (above, beside) = records(p).sweep, np.divmod(upper_places(p + 2)[:-3], p + 2)
    sweeps = np.zeros((rows.count, layout.size))
    sweeps[:, : len(above)] = sums.gram[:, beside, above]
    sweeps[:, layout.low], sweeps[:, layout.totals] = sums.low, sums.totals.T
    return sweeps


def advance(
    sweeps: Array, solution: Solution, models: Array | None, scheme: Scheme, limits: Limits, phase: Phase
) -> None:
    p, (iterate, factor) = solution.coef.shape[1], _state(solution, models)
    layout, basis = records(p).sweep, _basis(factor, p) if scheme.careful else None
    gram = unpack(np, sweeps[:, layouts(p).triangle.entries], p + 2)[:, :p].mT.copy()
    sums = Sums(gram, sweeps[:, layout.low], sweeps[:, layout.totals].T.copy())
    _advance(sums, iterate, factor, basis, scheme, limits, phase)
    _store(iterate, factor, solution, models)


def can_hold(rows: Rows) -> bool:
    designs = 1 if rows.shares_design and not rows.omit else rows.count
    return rows.pieces is None and rows.n * (designs * rows.p + 2 * rows.count) <= _HELD_ENTRIES


def iterate_at_once(rows: Rows, solution: Solution, scheme: Scheme, limits: Limits) -> None:
    """What alternating `sweep` and `advance` gives, with the rows and the records converted once."""
    p, (iterate, factor) = solution.coef.shape[1], _state(solution, rows.models)
    layout, held = records(p).iterate, list(tiles(rows, scheme))
    while True:
        phases = np.where(iterate[layout.careful] == scheme.careful, iterate[layout.phase], float(Phase.DONE))
        if (phase := Phase(int(phases.min()))) == Phase.DONE:
            return _store(iterate, factor, solution, rows.models)
        due = np.flatnonzero(phases == float(phase))
        every = len(due) == len(phases)
        own, own_factor = (iterate, factor) if every else (iterate.take(due, axis=1), factor.take(due, axis=1))
        basis = _basis(own_factor, p) if scheme.careful else None
        sums = sum_rows(held if every else (tile.of(due) for tile in held), own, basis, p, scheme, limits, phase)
        _advance(sums, own, own_factor, basis, scheme, limits, phase)
        if not every:
            iterate[:, due], factor[:, due] = own, own_factor
