"""A pass over a curve's rows, and a step of its search, in NumPy."""

from functools import cache

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._curves import rules
from gpuaurora._curves.state import Control, Curve, Data, Progress, curve_schemas
from gpuaurora._least_squares.records import (
    Settings,
    Solution,
    inverse_factor,
    packed_places,
    schemas,
    unpack_triangle,
)
from gpuaurora._least_squares.twins.solver import cholesky, solve_from_r
from gpuaurora._least_squares.twins.tiles import tiles
from gpuaurora._least_squares.twins.tsqr import store_r
from gpuaurora._trace.formula import Formula
from gpuaurora._types import Array

differentiated = cache(Formula.with_derivatives)


def linearise(rows: Rows, searches: Array, curve: Curve) -> Array:
    p, formula = curve.formula.p, differentiated(curve.formula, 2)
    S, L = curve_schemas(p).search, curve_schemas(p).linear
    sums, R = np.zeros((rows.count, L.size)), np.zeros((rows.count, p + 2, p + 2))
    for at, tile in tiles(rows):
        x, counts, own = tile.columns[:, :-2], tile.weights != 0, searches[at]
        point, base = (own[:, each].T[..., None] for each in (S.point, S.base))
        values = formula(*x.swapaxes(0, 1), *point, *np.array(curve.numbers))
        terms = rules.row_terms(curve.distribution, tile.y, tile.weights, values, rules.products_of_moves(point - base))
        data = rules.data_row(curve.distribution, tile.y, tile.weights, np.isfinite(x).all(axis=1))
        for place, term in enumerate([*terms[p + 2 : -2], *data, *terms[-2:]], L.curvature.start):
            sums[at, place] += np.where(counts, term, 0.0).sum(axis=1)
        columns = np.stack([np.where(counts, column, 0.0) for column in terms[: p + 2]], axis=1)
        columns[:, :p][own[:, S.lower] == own[:, S.upper]] = 0
        R[at] = np.linalg.qr(np.concatenate([R[at].mT, columns], axis=2).mT, mode="r")
    store_r(R, sums)
    return sums[:, None]


def _norm(vectors: Array) -> Array:
    return np.sqrt(np.vecdot(vectors, vectors))


def _times(matrices: Array, vectors: Array) -> Array:
    return (matrices @ vectors[..., None])[..., 0]


def _newton(inverse: Array, curvature: Array, gauss: Array) -> tuple[Array, Array]:
    """Newton's step in the basis of R, or else a direction of negative curvature; and whether it is the former."""
    count, p = gauss.shape
    U, z = np.zeros((count, p + 2, p + 2)), np.zeros((count, p))
    U[:, :p, :p], U[:, :p, p] = np.eye(p) - inverse.mT @ curvature @ inverse, gauss
    cholesky(U)
    failed = np.where(np.diagonal(U, axis1=1, axis2=2)[:, :p] == 0, np.arange(p), p).min(axis=1)
    for i in range(p)[::-1]:
        rest = np.where(i < failed, np.vecdot(U[:, i, i + 1 : p], z[:, i + 1 :]), 0)
        z[:, i] = np.where(i < failed, (np.where(failed == p, U[:, i, p], 0) - rest) / U[:, i, i], i == failed)
    return z, failed == p


def _damped(
    R: Array, residuals: Array, bend: Array, arrival: Array, previous: Array, radius: Array
) -> tuple[Array, ...]:
    """Marquardt's step for columns of unit scale, its acceleration and its damping, by the SVD."""
    factors: Array = np.linalg.svd(R)
    U, values, Vt = factors
    gradient = values * _times(U.mT, residuals)
    damping: Array = rules.first_damping(previous, _norm(gradient), radius)
    proposed = damping
    for _ in range(rules.MOST_DAMPINGS):
        damping = np.where(proposed > 0, proposed, damping)
        z = gradient / (diagonal := values**2 + damping[:, None])
        proposed = rules.next_damping(damping, _norm(z), np.vecdot(z, z / diagonal) / np.vecdot(z, z), radius)
        if not (proposed > 0).any():
            break
    step = _times(Vt.mT, z) * np.fmin(1, rules.SLACK * radius / _norm(z))[:, None]
    correction = _times(Vt.mT, values * _times(U.mT, bend) / diagonal)
    multiple = rules.acceleration(np.vecdot(step, arrival), _norm(step), _norm(arrival), _norm(correction))
    return step, np.where(multiple[:, None] > 0, -multiple[:, None] * correction, 0), damping


def _propose(searches: Array, p: int, control: Control) -> None:
    S, L, F = curve_schemas(p).search, curve_schemas(p).linear, schemas(p).factor
    base, lower, upper, scale, linear = (searches[:, at] for at in (S.base, S.lower, S.upper, S.scale, S.linear))
    triangle = unpack_triangle(np, linear[:, schemas(p).triangle.entries], p + 2)
    R, residuals, curvature = triangle[:, :p, :p], triangle[:, :p, p], linear[:, L.curvature][:, packed_places(p)]
    norm, gradient = _norm(R.mT), _times(R.mT, residuals)
    diagonal = np.where(lower == upper, 0, np.diagonal(curvature, axis1=1, axis2=2))
    scale[:] = rules.scale_of(scale, norm, diagonal)
    size = np.sqrt(linear[:, L.fitted]) + np.vecdot(abs(base), norm)
    is_idle = rules.has_no_effect(base, norm, scale, size[:, None])
    crests = is_idle & rules.is_on_crest(lower, upper, scale, diagonal)
    crest, has_crest = crests & (crests.cumsum(axis=1) == 1), crests.any(axis=1)
    held = is_idle | rules.is_blocked(base, lower, upper, gradient)
    searches[:, S.dropped] = rules.why_dropped(base, lower, upper, is_idle, scale, diagonal)

    state, solved = Progress(*searches[:, S.progress].T), Solution.allocate(np, len(R), p)
    for attempt in range(p + 1):  # each further attempt holds another parameter at its bound
        solve_from_r(linear[:, L.triangle], solved, None, Settings(rules.RANK_TOL, 0, False, True, held))
        inverse, is_free = inverse_factor(np, solved.factor, p), solved.factor[:, F.scale] > 0
        own = np.where(is_free[:, None] & is_free[..., None], curvature, 0)
        z, is_convex = _newton(inverse, own, gauss := _times((R @ inverse).mT, residuals))
        newton = _times(inverse, z)
        newton[~is_convex & (np.vecdot(gradient, newton) < 0)] *= -1
        newton[has_crest] = np.where(crest, np.where(base == upper, -1, 1) / np.sqrt(diagonal), 0)[has_crest]
        z[has_crest], is_convex[has_crest] = crest[has_crest], False
        own = np.where(crest[:, None] & crest[..., None], curvature, own)
        steps = np.vecdot(gauss, gauss), _norm(scale * solved.coef), np.vecdot(z, z), _norm(scale * newton), is_convex
        rest = solved.factor[:, F.frobenius], solved.factor[:, F.nobs] - is_free.sum(axis=1), linear[:, L.deviance]
        choice = rules.choose_step(state, control, rules.Proposal(*steps, *rest, size, _norm(scale * base)))
        state, damping = state if attempt else choice.progress, state.damping.copy()
        step = np.where(choice.newton[:, None] > 0, choice.newton[:, None] * newton, solved.coef)
        turn = np.zeros_like(step)
        if (at := (choice.is_damped > 0) & (state.is_done == 0)).any():
            unit = np.where(held | (scale == 0), 0, 1 / scale)[at]
            given = residuals, triangle[:, :p, p + 1], scale * searches[:, S.arrival], damping, state.radius
            *scaled, damping[at] = _damped(R[at] * unit[:, None], *(each[at] for each in given))
            step[at], turn[at] = scaled * unit
        if not (blocked := ~held & rules.is_blocked(base, lower, upper, step)).any():
            break
        held |= blocked

    fraction = np.fmin.reduce(rules.reach(base, lower, upper, step), axis=1, initial=1.0)
    searches[:, S.point] = rules.landing(base, lower, upper, step, fraction[:, None], turn)
    bend = _norm(_times(R, step)) ** 2 - np.where(choice.newton > 0, np.vecdot(step, _times(own, step)), 0)
    slope, length = 2 * fraction * np.vecdot(gradient, step), fraction * _norm(scale * step)
    state = state._replace(damping=damping, length=length, slope=slope, predicted=slope - fraction**2 * bend)
    searches[:, S.progress] = np.stack(state, axis=1)


def step(searches: Array, sums: Array, p: int, control: Control) -> None:
    S, L = curve_schemas(p).search, curve_schemas(p).linear
    state, linear, point = Progress(*searches[:, S.progress].T), searches[:, S.linear], searches[:, S.point]
    sums[:, L.data] = np.where(state.passes[:, None] > 0, linear[:, L.data], sums[:, L.data])
    data, entries = Data(*sums[:, L.data].T), sums[:, schemas(p).triangle.entries]
    sums[:, schemas(p).triangle.nobs] = data.nobs
    check = np.where(searches[:, S.lower] <= searches[:, S.upper], point, np.inf).sum(axis=1) + np.vecdot(
        entries, entries
    )
    after, before = (
        _norm(unpack_triangle(np, each[:, schemas(p).triangle.entries], p + 2)[..., :p].mT) for each in (sums, linear)
    )
    shares = np.where(searches[:, S.dropped] > 0, np.nan, (after / before) ** 2)
    curvature = sums[:, L.curvature][:, np.diagonal(packed_places(p))]
    lands = (point != searches[:, S.base]) & ((point == searches[:, S.lower]) | (point == searches[:, S.upper]))
    changes = (
        np.fmin.reduce(shares, axis=1, initial=1.0),
        np.fmax.reduce(shares, axis=1, initial=0.0),
        lands.any(axis=1),
        (lands & rules.is_stranded(after**2, before**2, curvature)).any(axis=1),
    )
    trial = rules.Trial(sums[:, L.deviance], linear[:, L.deviance], check, *changes)
    accepts, state = rules.judge_trial(state, control, data, trial)
    searches[accepts > 0, S.arrival] = (point - searches[:, S.base])[accepts > 0]
    linear[accepts > 0], searches[accepts > 0, S.base] = sums[accepts > 0], point[accepts > 0]
    searches[:, S.progress] = np.stack(state, axis=1)
    if len(going := searches[state.is_done == 0]):
        _propose(going, p, control)
        searches[state.is_done == 0] = going
