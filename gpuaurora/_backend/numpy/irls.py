"""The sweep over the working rows of IRLS, and the solve and update that follow it."""

from typing import Any

import numpy as np

from gpuaurora._backend.numpy.compensated import power_above, split, split_product, two_sum
from gpuaurora._backend.numpy.solver import cholesky, substitute
from gpuaurora._backend.numpy.tiles import segments
from gpuaurora._irls import steps
from gpuaurora._irls.rows import ROWS
from gpuaurora._irls.state import CloseSums, Limits, Observation, Phase, Progress, Scheme, Solved, StartSums, StepSums
from gpuaurora._irls.state import records as records_of
from gpuaurora._records import Solution, layouts, unpack, upper_places
from gpuaurora._rows import Rows
from gpuaurora._rules import GRAM_NOISE, spans_constant
from gpuaurora._special import times
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array

_SUMS: dict[Phase, Any] = {Phase.START: StartSums, Phase.STEP: StepSums, Phase.CLOSE: CloseSums}
_BITS, _LEVELS = 20, 2  # of the careful route's split products
_TILE = 2**14  # rows in one step, whose temporaries then stay in cache


def _load(rows: Rows, scheme: Scheme) -> tuple[Array, Array, Array, Array, Array | None]:
    """``X'``, y, the prior weights and the offset of flat rows, and flags for the rows that count, unless all do."""
    X = np.array(rows.X.mT, float, order="C")
    y, prior, offset = (
        default if array is None else array.astype(float, copy=False)
        for array, default in ((rows.y, 0.0), (rows.weights, 1.0), (rows.offset, 0.0))
    )
    unused: Array = np.equal(prior, 0)
    if rows.omit:
        unused = unused | np.isnan(X).any(axis=1) | np.isnan(y) | np.isnan(prior) | np.isnan(offset)
    if scheme.intercept_only:
        X = np.ones((1, 1, rows.n))
    if not unused.any():
        return X, y, prior, offset, None
    return np.where(unused[:, None], 0.0, X), y, prior, offset, ~unused


def _add_segment(
    rows: Rows, iterate: Array, basis: Array, sums: tuple[Array, ...], scheme: Scheme, limits: Limits, phase: Phase
) -> None:
    """Add flat rows to the Gram matrices, the low parts and the totals in `sums`."""
    G, low, totals = sums
    p = low.shape[1]
    layout = records_of(p).iterate
    X, y, prior, offset, live = _load(rows, scheme)
    in_basis = X
    change = reach = extent = np.float64(0)
    if scheme.careful:
        in_basis = basis.mT @ X
        reach = np.einsum("bjn,bjn->bn", in_basis, in_basis)
        unit = power_above(abs(X).max(axis=2, initial=0))
        pieces, left = split(X / unit[:, :, None], 1.0, _BITS, _LEVELS)
        pieces.append(left[-1])
    if phase == Phase.START:
        linear = np.float64(0) if np.isfinite(X).all() else (0 * X).sum(axis=1)
    elif scheme.careful:
        point = iterate[:, layout.point] * unit, iterate[:, layout.point_low] * unit
        linear = np.add(*split_product(pieces, point, power_above(abs(point[0]).max(axis=1))[:, None], _BITS))
        change = (iterate[:, None, layout.step] @ X)[:, 0]
        extent = (np.sqrt(np.vecdot(basis, basis))[:, None] @ abs(X))[:, 0]
    else:
        linear = (iterate[:, None, layout.point] @ X)[:, 0]

    model = Progress(*iterate[:, records_of(p).progress].T[:, :, None])
    values: Any = ROWS[phase](scheme, Observation(y, prior, offset, linear, change, reach, extent), model, limits)
    shape = (len(iterate), rows.n)
    weight, score, *shares = (
        value if live is None or (np.ndim(value) == 0 and value == 0) else np.where(live, value, 0.0)
        for value in values
    )
    for k, share in enumerate(shares, 2):
        if np.ndim(share) or share != 0:
            totals[:, k] += np.broadcast_to(share, shape).sum(axis=1)
    weighed = in_basis * np.broadcast_to(weight, shape)[:, None]
    G[:, :p, :p] += weighed @ in_basis.mT
    if phase == Phase.START:
        G[:, :p, p + 1] += weighed @ np.ones(rows.n)
    score = np.broadcast_to(score, shape)
    if scheme.careful:
        bound = power_above(abs(score).max(axis=1, initial=0))[:, None]
        hi, lo = split_product([piece.mT for piece in pieces], (score, 0.0), bound, _BITS)
        G[:, :p, p], lost = two_sum(G[:, :p, p], hi * unit)
        low += lost + lo * unit
    else:
        G[:, :p, p] += (X @ np.ascontiguousarray(score)[:, :, None])[:, :, 0]


def sweep(rows: Rows, solution: Solution, scheme: Scheme, limits: Limits, phase: Phase) -> Array:
    p, at = solution.coef.shape[1], slice(None) if rows.models is None else rows.models
    layout = records_of(p).sweep
    sweeps, G = np.zeros((rows.count, layout.size)), np.zeros((rows.count, p + 2, p + 2))
    iterate = solution.estimate[at]
    basis = unpack(np, solution.factor[at][:, layouts(p).factor.inverse], p) if scheme.careful else G
    for segment in segments(rows):
        run = max(_TILE // max(segment.n, 1), 1)
        for first in range(0, rows.count, run):
            part = slice(first, min(first + run, rows.count))
            sums = G[part], sweeps[part, layout.low], sweeps[part, layout.totals]
            _add_segment(segment.within((part,)), iterate[part], basis[part], sums, scheme, limits, phase)
    sweeps[:, layouts(p).triangle.entries] = G[:, *np.divmod(upper_places(p + 2), p + 2)]
    return sweeps


def _solve(
    sweeps: Array, iterate: Array, factor: Array, p: int, scheme: Scheme, ones: Array
) -> tuple[Solved, Array, Array]:
    """The scalars of the solve; ``[inverse factor | step | coefficients of the constant]``; the columns' norms."""
    F, V = layouts(p).factor, records_of(p).iterate
    G = unpack(np, sweeps[:, layouts(p).triangle.entries], p + 2)
    diagonal = np.einsum("bjj->bj", G)[:, :p]
    scale, slope = np.sqrt(diagonal), np.vecdot(G[:, :p, p], iterate[:, V.step])
    if scheme.careful:
        basis = unpack(np, factor[:, F.inverse], p)
        G[:, :p, p] = ((G[:, :p, p] + sweeps[:, records_of(p).sweep.low])[:, None] @ basis)[:, 0]
        diagonal *= 1 + steps.CHOLESKY_SHIFT
    size = 0.0 if scheme.careful else np.vecdot(abs(iterate[:, V.point]), scale)
    G[:, p + 1, p + 1] = ones
    cholesky(G)
    kept = steps.is_pivot(diagonal, scale)
    scale = np.where(kept, scale, 0)
    solved = substitute(G, scale)[0]
    frobenius = np.sqrt((scale[:, None] ** 2 @ solved[:, :, :p] ** 2).sum(axis=(1, 2)))
    if scheme.careful:
        full_rank, constant, solved = factor[:, F.rank], factor[:, F.constant], basis @ solved
    else:
        ones_size = np.vecdot(abs(solved[:, :, p + 1]), scale)
        full_rank, constant = p, spans_constant(np.sqrt(ones), G[:, p + 1, p + 1], ones_size, GRAM_NOISE)
    decrement = np.sqrt(np.vecdot(G[:, :p, p], G[:, :p, p]))
    return Solved(p, kept.sum(axis=1), full_rank, frobenius, decrement, slope, size, constant), solved, scale


def advance(
    sweeps: Array, solution: Solution, models: Array | None, scheme: Scheme, limits: Limits, phase: Phase
) -> None:
    p, at = solution.coef.shape[1], slice(None) if models is None else models
    F, V = layouts(p).factor, records_of(p).iterate
    iterate, factor = solution.estimate[at], solution.factor[at]
    sums = _SUMS[phase](*sweeps[:, records_of(p).sweep.totals].T[: len(_SUMS[phase]._fields)])
    solved, columns, scale = _solve(sweeps, iterate, factor, p, scheme, sums.prior if phase == Phase.START else 0.0)
    model = Progress(*iterate[:, records_of(p).progress].T.copy())
    progress, action = steps.DECISIONS[phase](scheme, sums, solved, model, limits)
    accept, restart, keep, take, commit, mark, noise = (np.reshape(flag, (-1, 1)) for flag in action)

    base, low, change = iterate[:, V.base], iterate[:, V.base_low], columns[:, :, p]
    step: Array = 0.0
    if phase == Phase.START:
        iterate[:, V.null] = progress.level[:, None] * columns[:, :, p + 1]
        base = np.where(take & ~((scale > 0) & bool(limits.has_start)), change, base)
        factor[:, F.rank], factor[:, F.nobs], factor[:, F.status] = solved.rank, progress.nobs, progress.outcome
    else:
        step = np.where(accept, times(take, change), np.where(restart, 0, times(keep, iterate[:, V.step])))
        base = np.where(accept, iterate[:, V.point], np.where(restart, iterate[:, V.null], base))
        low = np.where(accept, iterate[:, V.point_low], np.where(restart, 0, low))

    inverse = columns[:, :, :p]
    peak = np.where(factor[:, F.spread] > 0, factor[:, F.spread], 1) if scheme.careful else np.ones((1, 1))
    shrunk = inverse / peak[:, :, None]  # keeps the squares in range
    ratio = np.sqrt(np.vecdot(shrunk, shrunk))
    adopted = [(F.inverse, inverse[:, *np.divmod(upper_places(p), p)]), (F.spread, peak * ratio)]
    for field, values in adopted if scheme.careful else [*adopted, (F.scale, scale)]:
        np.copyto(factor[:, field], values, where=commit)
    np.copyto(iterate[:, V.diverges], steps.is_growing(ratio), where=mark != 0)
    is_noise = (noise > 0) & (abs(base) <= factor[:, F.spread] * noise)
    base, low = np.where(is_noise, 0, base), np.where(is_noise, 0, low)
    reached, lost = two_sum(base, step)
    iterate[:, V.point], iterate[:, V.point_low] = two_sum(reached, lost + low)
    iterate[:, V.base], iterate[:, V.base_low], iterate[:, V.step] = base, low, step
    for field, values in enumerate(progress, records_of(p).progress.start):
        iterate[:, field] = values
    solution.estimate[at], solution.factor[at] = iterate, factor

    status = np.where(progress.phase == Phase.DONE, progress.outcome, Pending.RETRY).astype(np.int8)
    failed = ((status == Status.TOO_FEW_ROWS) | (status == Status.INVALID_DATA))[:, None]
    defined = ~failed & (factor[:, F.scale] > 0) & (iterate[:, V.diverges] == 0)
    solution.coef[at] = np.where(failed, np.nan, iterate[:, V.point])
    solution.stderr[at] = np.where(defined, factor[:, F.spread] * np.sqrt(iterate[:, V.dispersion, None]), np.nan)
    solution.status[at] = status
    solution.seen[status] = 1
