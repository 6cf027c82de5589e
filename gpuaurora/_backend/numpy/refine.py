"""One step of iterative refinement, with the residual and the sums in two doubles."""

from dataclasses import replace

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy.compensated import Pair, power_above, split, split_product, two_product, two_sum
from gpuaurora._backend.numpy.solver import conclude
from gpuaurora._backend.numpy.tiles import clear_unused, segments
from gpuaurora._records import Solution, layouts, unpack
from gpuaurora._rows import Rows
from gpuaurora._rules import Level
from gpuaurora._status import Pending
from gpuaurora._types import Array

# Bits in a piece, and the number of pieces. The columns and the vectors have norms of at most 1, so by Cauchy-Schwarz
# the leading products add exactly at any length. Later ones have room for a segment's rows.
_SPLITS = {Level.COARSE: (25, 1), Level.FINE: (20, 3)}


def _factors(solution: Solution, at: Array) -> Array:
    return solution.factor if len(solution.factor) == 1 else solution.factor[at]


def _tiles(rows: Rows, shared: bool) -> tuple[Array, Array, Array | None]:
    """``X'``, y and the weights, with unused rows zeroed. A shared design is loaded once."""
    X = np.empty((1 if shared else rows.count, rows.p, rows.n))
    y = np.empty((rows.count, 1, rows.n))
    X[...], y[:, 0] = rows.X.mT, rows.target
    if shared and rows.omit:
        # A gap in a response stays NaN, which sends that model on to a factor of its own.
        gaps = np.isnan(X).any(axis=1) if rows.weights is None else np.isnan(X).any(axis=1) | np.isnan(rows.weights)
        rows = replace(rows, weights=np.where(gaps, 0.0, 1.0 if rows.weights is None else rows.weights), omit=False)
    return X, y[:, 0], clear_unused([X, y], rows)


def _exact_sums(
    X: Array, y: Array, weights: Array | None, coef: Pair, scale: Array, response: Array, level: Level
) -> tuple[Pair, Array]:
    """``X'W r`` and ``r'W r`` for ``r = y - X coef``. Overwrites X."""
    bits, levels = _SPLITS[level]
    if weights is not None:
        # Powers of two carry each row's weight exactly, so that no entry is over its column's weighted norm.
        rescale = power_above(np.sqrt(weights)) / 2
        X *= rescale[: len(X), None]
        y, weights = y * rescale, weights / rescale / rescale
    unit = power_above(scale)
    X *= np.where(scale > 0, 1 / unit, 0)[:, :, None]
    pieces, left = split(X, 1.0, bits, levels)
    pieces.append(left[-1])

    coef = coef[0] * unit, coef[1] * unit
    size = power_above(response + abs(coef[0]).sum(axis=1))[:, None]
    fitted, fitted_low = split_product(pieces, coef, size, bits)
    residual, low = two_sum(y, -fitted)
    residual, low = two_sum(residual, low - fitted_low)
    weighed = residual
    if weights is not None:
        weighed, lost = two_product(weights, residual)
        low = lost + weights * low
    norm = power_above(np.sqrt(np.vecdot(weighed, weighed)))[:, None]
    hi, lo = split_product([piece.mT for piece in pieces], (weighed, low), norm, bits)
    return (hi * unit, lo * unit), np.vecdot(weighed, residual)


def gradient(rows: Rows, solution: Solution, level: Level) -> Array:
    layout = layouts(rows.p)
    at = slice(None) if rows.models is None else rows.models
    factor, estimate = _factors(solution, at), solution.estimate[at]
    solution.seen[Pending.REFINING] = 0
    parts = np.zeros((rows.count, 2, layout.sums.size))
    sums = parts[:, 0]
    hi, lo = np.zeros((2, rows.count, rows.p))
    for segment in segments(rows):
        X, y, weights = _tiles(segment, len(solution.factor) < len(solution.coef))
        distance = y if level == Level.PLAIN else y - estimate[:, layout.estimate.center, None]
        weighed = distance if weights is None else weights * distance
        sums[:, layout.sums.shifted] += weighed.sum(axis=1)
        sums[:, layout.sums.shifted_squares] += np.vecdot(weighed, distance)
        if level == Level.PLAIN:
            hi += (X @ weighed[:, :, None])[:, :, 0]
            sums[:, layout.sums.squares] = sums[:, layout.sums.shifted_squares]
            sums[:, layout.sums.magnitude] += abs(y).sum(axis=1)
            sums[:, layout.sums.nobs] += segment.n if weights is None else (weights != 0).sum(axis=1)
            continue
        coef = solution.coef[at], estimate[:, layout.estimate.low]
        scale, response = factor[:, layout.factor.scale], estimate[:, layout.estimate.response]
        (part, part_low), squares = _exact_sums(X, y, weights, coef, scale, response, level)
        hi, lost = two_sum(hi, part)
        lo += lost + part_low
        sums[:, layout.sums.squares] += squares
    sums[:, layout.sums.gradient], parts[:, 1, layout.sums.gradient] = two_sum(hi, lo)
    return parts


def worth_a_coarse_pass(solution: Solution, models: Array) -> Array:
    """Those of these models that are REFINING, and that the cheaper kind of pass is likely to finish."""
    models = models[solution.status[models] == Pending.REFINING.value]
    F, E = layouts(solution.coef.shape[1]).factor, layouts(solution.coef.shape[1]).estimate
    factor, estimate, sizes = _factors(solution, models), solution.estimate[models], abs(solution.coef[models])
    smallest = np.fmin.reduce(sizes / factor[:, F.spread], axis=1, initial=np.inf)
    size = estimate[:, E.response] + np.vecdot(sizes, factor[:, F.scale])
    return models[
        rules.coarse_may_finish(estimate[:, E.rss], smallest, size, factor[:, F.frobenius], factor[:, F.nobs])
    ]


def correct(sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
    p = solution.coef.shape[1]
    F, E, S = layouts(p).factor, layouts(p).estimate, layouts(p).sums
    at: Array = slice(None) if models is None else models
    if level == Level.PLAIN:
        solution.coef[at] = solution.estimate[at] = 0
        solution.estimate[at, E.response] = np.sqrt(sums[:, S.squares])
    elif not (active := solution.status[at] == Pending.REFINING).all():
        at, sums = np.arange(len(solution.coef))[at][active], sums[active]
    factor, estimate, coef = _factors(solution, at), solution.estimate[at], solution.coef[at]
    scale, spread, nobs = factor[:, F.scale], factor[:, F.spread], factor[:, F.nobs]
    size = estimate[:, E.response] + np.vecdot(abs(coef), scale)

    inverse = unpack(np, factor[:, F.inverse], p)
    step = sums[:, None, S.gradient] @ inverse
    change = (step @ inverse.mT)[:, 0]
    if level == Level.CROSS:  # see `is_noise`
        sizes = abs(inverse)
        estimate[:, E.moved] += rules.CROSS_ROUNDING * ((abs(coef) * scale * scale)[:, None] @ sizes @ sizes.mT)[:, 0]
    coef, low = two_sum(coef, estimate[:, E.low] + change)
    precisions = {Level.PLAIN: 1.0, Level.COARSE: rules.coarse_precision(nobs), Level.FINE: rules.FINE_PRECISION}
    precision = precisions.get(level, rules.CROSS_PRECISION * np.fmax(factor[:, F.frobenius], 1))
    verdict = rules.judge_step(
        factor[:, F.status],
        sums[:, S.squares],
        np.vecdot(step, step)[:, 0],
        estimate[:, E.residual],
        estimate[:, E.step],
        np.where(scale > 0, abs(coef) / spread, np.inf).min(axis=1),
        size,
        factor[:, F.frobenius],
        factor[:, F.contraction],
        nobs - factor[:, F.rank],
        precision,
        np.float64(level),
    )
    centring = sums[:, S.shifted], factor[:, F.ones], factor[:, F.constant]
    if level == Level.PLAIN:
        response = estimate[:, E.response], sums[:, S.magnitude], sums[:, S.nobs]
        verdict = verdict._replace(status=rules.judge_response(verdict.status, factor[:, F.status], *response, nobs))
        estimate[:, E.center] = rules.mean_of(*centring)
    else:
        estimate[:, E.moved] += abs(change)
        noise = rules.is_noise(coef, estimate[:, E.moved], spread * verdict.noise[:, None], verdict.rss[:, None], level)
        coef, estimate[:, E.low] = np.where(noise, 0, coef), np.where(noise, 0, low)
    if level == Level.CROSS:
        margin = rules.cross_margin(coef, spread, verdict.rss[:, None], size[:, None]).min(axis=1)
        facts = verdict.rss, size, estimate[:, E.response], factor[:, F.frobenius], nobs, margin
        verdict = verdict._replace(status=rules.judge_cross(verdict.status, *facts))
    estimate[:, E.total] = rules.sum_about_mean(sums[:, S.shifted_squares], *centring)
    solution.estimate[at] = estimate
    conclude(solution, at, verdict, coef, factor)
