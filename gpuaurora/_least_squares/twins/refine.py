"""One step of iterative refinement, with the residual and the sums in two doubles."""

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.records import Solution, schemas, unpack_triangle
from gpuaurora._least_squares.rules import Level
from gpuaurora._least_squares.twins.solver import conclude
from gpuaurora._least_squares.twins.tiles import tiles
from gpuaurora._linalg.twins.compensated import Pair, add, times, total, two_sum
from gpuaurora._status import Pending
from gpuaurora._types import Array


def linear_predictor(X: Array, coef: Pair) -> Pair:
    """``X coef`` for the transposed X of a tile."""
    return total(times((coef[0][..., None], coef[1][..., None]), X), axis=-2)


def gradient(rows: Rows, solution: Solution, level: Level) -> Array:
    """The sums records at the present coefficients, as high and low parts. COARSE is as precise as FINE here."""
    p, E, S = rows.p, schemas(rows.p).estimate, schemas(rows.p).sums
    solution.seen[Pending.REFINING] = 0
    numbers, (sums, lost) = rows.numbers(np), np.zeros((2, rows.count, S.size))
    for at, tile in tiles(rows):
        X, y, w = tile.columns[:, :p], tile.columns[:, p], tile.weights
        coef, estimate = solution.coef[numbers[at]], solution.estimate[numbers[at]]
        residual = two_sum(*add((y, 0.0), linear_predictor(X, (-coef, -estimate[:, E.low]))))
        hi, lo = times(residual, w)
        so_far = sums[at, S.gradient], lost[at, S.gradient]
        sums[at, S.gradient], lost[at, S.gradient] = two_sum(*add(so_far, total(times((hi[:, None], lo[:, None]), X))))
        distance = y - estimate[:, E.center, None]
        sums[at, S.squares] += np.vecdot(hi, residual[0])
        sums[at, S.shifted] += np.vecdot(w, distance)
        sums[at, S.shifted_squares] += np.vecdot(w * distance, distance)
    return np.stack([sums, lost], axis=1)


def correct(sums: Array, solution: Solution, models: Array | None, level: Level) -> None:
    p = solution.coef.shape[1]
    F, E, S = schemas(p).factor, schemas(p).estimate, schemas(p).sums
    at: Array = slice(None) if models is None else models
    if not (active := solution.status[at] == Pending.REFINING).all():
        at, sums = np.arange(len(solution.coef))[at][active], sums[active]
    factor = solution.factor if len(solution.factor) == 1 else solution.factor[at]
    estimate, coef = solution.estimate[at], solution.coef[at]
    scale, unscaled_stderr, nobs = factor[:, F.scale], factor[:, F.unscaled_stderr], factor[:, F.nobs]
    size = estimate[:, E.response] + np.vecdot(abs(coef), scale)

    inverse = unpack_triangle(np, factor[:, F.inverse], p)
    step = sums[:, None, S.gradient] @ inverse
    change = (step @ inverse.mT)[:, 0]
    if level == Level.CROSS:  # add the effect of rounding X'WX to `moved`, for `is_noise`
        sizes = abs(inverse)
        estimate[:, E.moved] += rules.CROSS_ROUNDING * ((abs(coef) * scale * scale)[:, None] @ sizes @ sizes.mT)[:, 0]
    coef, low = two_sum(coef, estimate[:, E.low] + change)
    coarse = rules.COARSE_PRECISION * np.sqrt(nobs)
    precisions = {Level.COARSE: coarse, Level.FINE: rules.FINE_PRECISION}
    design = rules.Conditioning(
        factor[:, F.status], factor[:, F.frobenius], factor[:, F.contraction], df=nobs - factor[:, F.rank]
    )
    correction = rules.RefinementStep(
        squares=sums[:, S.squares],
        gain=np.vecdot(step, step)[:, 0],
        bound=estimate[:, E.residual],
        previous=estimate[:, E.step],
        smallest=np.where(scale > 0, abs(coef) / unscaled_stderr, np.inf).min(axis=1),
        size=size,
        precision=precisions.get(level, rules.CROSS_PRECISION * np.fmax(design.frobenius, 1)),
        level=np.float64(level),
    )
    assessment = rules.assess_step(design, correction)
    centring = sums[:, S.shifted], factor[:, F.ones], factor[:, F.constant]
    estimate[:, E.moved] += abs(change)
    error = unscaled_stderr * assessment.noise[:, None]
    noise = rules.is_noise(coef, estimate[:, E.moved], error, assessment.rss[:, None], level)
    coef, estimate[:, E.low] = np.where(noise, 0, coef), np.where(noise, 0, low)
    if level == Level.CROSS:
        margin = rules.cross_margin(coef, unscaled_stderr, assessment.rss[:, None], size[:, None]).min(axis=1)
        facts = assessment.rss, size, estimate[:, E.response], factor[:, F.frobenius], nobs, margin
        assessment = assessment._replace(status=rules.cross_status(assessment.status, *facts))
    estimate[:, E.total] = rules.sum_about_mean(sums[:, S.shifted_squares], *centring)
    solution.estimate[at] = estimate
    conclude(solution, at, assessment, coef, factor)
