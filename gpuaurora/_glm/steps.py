"""The decision that follows each kind of sweep: step, halve, stop, or change route."""

from collections.abc import Callable

import numpy as np

from gpuaurora._glm.distributions import Normal, Proportion
from gpuaurora._glm.means import IdentityMean
from gpuaurora._glm.state import (
    SUSPECTED,
    Action,
    CloseSums,
    Dispersion,
    Information,
    Limits,
    Move,
    Phase,
    Progress,
    Scheme,
    Solved,
    StartSums,
    StepSums,
)
from gpuaurora._glm.theta import next_alpha
from gpuaurora._least_squares.rules import HIGHEST_NORM, LOWEST_NORM
from gpuaurora._linalg.rules import EPS
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value

FAST_LIMIT = 1e3  # of the inverse factor's norm; the Gram matrix then leaves the standard errors 9 digits
CAREFUL_LIMIT = 1e6
MOST_HALVINGS = 40
LONGEST_STEP = 4.0  # in the logarithms of the means, as a weighted root mean square
PATIENCE = 4.0  # steps before closing again, after a close at which some mean was still on the move
REPRIEVE = PATIENCE + 8  # the same after separation was not proven; the steps beyond `PATIENCE` may be strides
STRIDE = 16.0  # Newton's steps in one. More, and the weights would fall too far for the basis to follow.
LONGEST_STRETCH = 1e26  # the basis has three digits left
CHOLESKY_SHIFT = 2e-14  # on the careful route, so that a factor exists however far the weights have moved


def is_pivot(diagonal: Value, norm: Value) -> Value:
    """Whether a column of the information has a place in its Cholesky factor."""
    return (diagonal > 0) & (norm >= LOWEST_NORM) & (norm <= HIGHEST_NORM)


def is_growing(ratio: Value) -> Value:
    """Whether a standard error that a step multiplied by `ratio` is on its way to infinity."""
    return ratio > 1.01


def _floors(sums: StepSums | CloseSums, solved: Solved) -> tuple[Value, Value]:
    """What rounding alone would give as the norm of the Pearson residuals, and as the decrement."""
    of_means = 8 * EPS * (np.sqrt(sums.rounding) + solved.size)
    return of_means, of_means + 8 * EPS * np.sqrt(sums.score_rounding)


def _scale(scheme: Scheme, model: Progress, pearson: Value, limits: Limits) -> Value:
    """The decrement of a step of one standard error, or less where that would move the means beyond recognition."""
    scale = np.fmin(np.sqrt(limits.dispersion), model.unit) if scheme.dispersion == Dispersion.GIVEN else model.unit
    if not scheme.scales_by_pearson:
        return scale
    return np.fmin(np.sqrt(pearson / np.fmax(model.nobs - model.rank, 1)), scale)


def _dispersion(scheme: Scheme, model: Progress, pearson: Value, limits: Limits) -> Value:
    if scheme.dispersion in (Dispersion.ONE, Dispersion.GIVEN):
        return 1.0 if scheme.dispersion == Dispersion.ONE else limits.dispersion
    df = model.nobs - model.rank
    estimate = np.where(df > 0, pearson / df, np.nan)
    return estimate if scheme.dispersion == Dispersion.PEARSON else np.where(estimate < 1, 1.0, estimate)


def after_start(scheme: Scheme, sums: StartSums, solved: Solved, model: Progress, limits: Limits) -> Move:
    """The null model becomes `level` times the coefficients of the constant."""
    invalid = (sums.invalid > 0) | ~(model.alpha < np.inf) | (np.copysign(1.0, model.alpha) < 0)
    failed = invalid | (sums.nobs < limits.min_rows)
    sound = (solved.rank == solved.full_rank) & (solved.frobenius <= FAST_LIMIT)
    retries = ~failed & ~sound & (not scheme.preconditioned)

    mean = sums.response / sums.prior
    # A response that is all on the edge of its range has no finite null model; start a little way in.
    level = scheme.link.link(mean)
    level = np.where(np.isfinite(level), level, scheme.link.link(scheme.distribution.guess(mean, sums.prior)))
    if scheme.has_offset:
        inward = scheme.distribution.inward(scheme.link)
        level = level + (inward * np.exp(np.log(sums.offset_power) / 8) if inward else -sums.offset / sums.prior)
    # A guess is kept off zero by a fixed amount, which must not set the unit of a response that is far smaller.
    at_mean = sums.prior * scheme.distribution.signal(IdentityMean(mean), model.alpha)
    positive = (at_mean > 0) & (not isinstance(scheme.distribution, Normal))
    unit = np.sqrt(np.where(positive, np.fmin(at_mean, sums.signal), sums.signal) / sums.nobs)
    outcome = np.where(solved.rank < solved.columns, Status.RANK_DEFICIENT, Status.OK)
    underflows = (sums.signal < LOWEST_NORM**2) & (sums.response != 0)
    outcome = np.where(underflows, Status.NOT_CONVERGED, outcome)
    progress = model._replace(
        phase=np.where(failed, Phase.DONE, np.where(retries, Phase.START, Phase.STEP)),
        preconditioned=np.where(retries, 1.0, model.preconditioned),
        outcome=np.where(invalid, Status.INVALID_DATA, np.where(failed, Status.TOO_FEW_ROWS, outcome)),
        first=1.0,
        loss=np.inf,
        decrement=np.nan,
        nobs=sums.nobs,
        weight=sums.prior,
        rank=solved.rank,
        constant=solved.constant,
        mean=mean,
        level=np.where(np.isfinite(level), level, 0.0),
        unit=np.fmin(unit, 1) if scheme.distribution.known_dispersion else unit,
        dispersion=np.nan,
    )
    return Move(progress, Action(0.0, 0.0, 0.0, ~retries, ~retries, 0.0, 0.0))


def after_step(scheme: Scheme, sums: StepSums, solved: Solved, model: Progress, limits: Limits) -> Move:
    decrement = solved.decrement
    blur, floor = _floors(sums, solved)

    # Is the trial point better? Where rounding hides the change in the loss, the slopes at the two ends tell.
    noise = 16 * EPS * sums.loss_size + np.where(np.isfinite(blur), blur * np.sqrt(sums.loss_size), 0.0)
    level_off = (solved.slope >= -0.9 * model.slope) | (decrement <= floor)
    better = (sums.loss < model.loss - noise) | ((sums.loss <= model.loss + noise) & level_off)
    poor_start = (model.first > 0) & (model.constant > 0) & (sums.loss > sums.null_loss + noise)
    better = better & np.isfinite(sums.loss) & ~poor_start

    # Did its information give a step? The observed may be indefinite, and then the expected is summed instead. If that
    # has collapsed, the step threw rows so far that nothing holds them, and a shorter one is better.
    factored = (solved.rank == model.rank) & np.isfinite(decrement)
    intact = factored & (solved.frobenius <= CAREFUL_LIMIT)
    sound = intact if scheme.preconditioned else factored & (solved.frobenius <= FAST_LIMIT)
    observed = (model.information != Information.EXPECTED) & (not scheme.canonical)
    tested = model.loss < np.inf
    again = better & ~sound & (observed | (not scheme.preconditioned))
    moves = better & ~again & (intact | (factored & ~tested))
    retreats = ~moves & ~again
    stuck = retreats & (model.first == 0) & (~tested | (model.halvings >= MOST_HALVINGS))

    # Newton's method squares the error, so the point after this step may already be the answer.
    scale = _scale(scheme, model, sums.pearson, limits)
    wanted, ratio = limits.tol * scale, decrement / model.decrement
    alike = (model.alike > 0) | scheme.canonical
    newton = (alike & (model.information == Information.OBSERVED)) | scheme.canonical
    far = (decrement > scale) & (model.steps < 8)
    information = np.where(far, Information.FLOORED, Information.OBSERVED)
    foreseen = newton & (decrement <= 1e-3 * scale) & (decrement * ratio * ratio <= 0.25 * wanted)
    near = sound & ((decrement <= np.fmax(wanted, floor)) | foreseen) & (model.wait <= 0)

    # A step that takes rows towards a perfect fit at infinity, and hardly moves another, is a sign of separation.
    exhausted = model.steps >= limits.max_iter
    # Their weights are left to fade, so that the deviance is the limit's, but not so far that the basis loses its
    # digits. Near a finite estimate, however large, the decrement does not creep: its ratio tends to 0.
    creeping = (decrement <= 1e-2 * model.unit) & (ratio > 0.3)
    stretched = creeping & (sums.stretch > LONGEST_STRETCH)
    faded = decrement <= np.fmax(1e-6 * model.unit, floor)
    was_separated = model.outcome == Status.SEPARATED
    leeway = np.where(stretched, 1e-3, np.where(faded & creeping, 1e-6, np.where(exhausted | faded, 1e-12, -1.0)))
    sign = (sums.forward > 0.01) & (sums.astray <= leeway * sums.forward)
    if isinstance(scheme.distribution, Proportion) and not scheme.has_offset:
        # So is a point that fits every row, though the steps may draw a far one back for ever.
        sign = sign | (sums.loss <= 1e-30 * model.unit * model.unit)
    reprieved = (model.wait > PATIENCE) & ~exhausted & ~stretched
    suspected = moves & sign & tested & alike & ~was_separated & ~reprieved & scheme.preconditioned
    # Any further, and rounding in the score could pass for a maximum.
    blind = (
        faded & (sums.stretch > 10 * LONGEST_STRETCH) & (sums.stretch < np.inf) & ~was_separated & scheme.preconditioned
    )
    finishes = moves & ((near & ~blind) | suspected | (was_separated & faded))
    gives_up = stuck | (moves & (exhausted | blind) & ~finishes)
    takes = moves & ~exhausted
    # Where the mean is exponential in eta, a long step can lower the loss and yet land where the way back is slow.
    share = np.fmin(LONGEST_STEP * np.sqrt(sums.signal) / decrement, 1) if scheme.link.ends[0] < 0 else 1.0
    if scheme.preconditioned:
        # Each of Newton's steps divides the weight of a far outlier by e, and it holds them until that is tiny.
        # A stride unsettles the other coefficients, so a plain step follows it.
        after_plain = model.slope < 2 * model.decrement * model.decrement
        share = np.where(reprieved & sign & after_plain & (sums.stretch < 1e-7 * LONGEST_STRETCH), STRIDE, share)

    # Halve a few times, then cut faster: a step from where the weights have vanished can be 1e50 too long.
    keep = np.where(again, 1.0, np.where(stuck, 0.0, np.where(model.halvings < 10, 0.5, 1 / 64)))

    outcome = np.where(gives_up, Status.NOT_CONVERGED, model.outcome)
    leaves = ((again & (intact | ~observed)) | (moves & ~near & creeping)) & (not scheme.preconditioned)
    progress = model._replace(
        phase=np.where(suspected, Phase.DONE, np.where(finishes | gives_up, Phase.CLOSE, Phase.STEP)),
        preconditioned=np.where(leaves, 1.0, model.preconditioned),
        outcome=np.where(suspected, SUSPECTED, outcome),
        n_iter=model.n_iter + np.where(takes, 1.0, 0.0),
        steps=model.steps + np.where(takes, 1.0, 0.0),
        halvings=np.where(moves | stuck, 0.0, model.halvings + 1),
        first=np.where(again, model.first, 0.0),
        faded=np.where(suspected, 100 * decrement * decrement, model.faded),
        loss=np.where(moves, sums.loss, model.loss) + np.where(leaves, noise, 0.0),  # the other route rounds otherwise
        slope=np.where(moves, share * decrement * decrement, model.slope * keep),
        decrement=np.where(moves, decrement, np.where(again, model.decrement, np.nan)),
        information=np.where(again & ~intact, Information.EXPECTED, np.where(moves, information, model.information)),
        alike=np.where(moves, information == model.information, np.where(again, 0.0, model.alike)),
        wait=np.where(moves, model.wait - 1, model.wait),
    )
    restart, take = retreats & (model.first > 0), np.where(takes | suspected, share, 0.0)
    return Move(progress, Action(moves, restart, keep, take, moves, suspected, 0.0))


def after_close(scheme: Scheme, sums: CloseSums, solved: Solved, model: Progress, limits: Limits) -> Move:
    family, decrement = scheme.distribution, solved.decrement
    blur, floor = _floors(sums, solved)
    wanted = limits.tol * _scale(scheme, model, sums.pearson, limits)
    valid = np.isfinite(sums.deviance)
    factored = valid & (solved.rank == model.rank) & np.isfinite(decrement)
    sound = factored & (solved.frobenius <= FAST_LIMIT)
    # At a finite estimate the next step would hardly move any mean. Near an edge it moves some by a fixed share.
    interior = (decrement * decrement * sums.edge <= 1e-4) | (decrement == 0)
    settled = decrement <= np.fmax(wanted, floor) if scheme.preconditioned else decrement + floor <= wanted
    verified = sound & settled & interior
    decided = model.outcome >= Status.NOT_CONVERGED
    preconditioned = np.where(verified, model.preconditioned, 1.0)

    # The last step was never tried. If it left the valid means, go back and close there.
    steps_back = ~valid & (model.halvings == 0)
    last_chance = (model.steps >= limits.max_iter) & (preconditioned == model.preconditioned)
    fails = ~verified & ~decided & ~steps_back & (last_chance | ~valid)
    ends = ~steps_back & (verified | decided | fails)

    exact = (sums.pearson <= blur * blur) & (model.outcome != Status.NOT_CONVERGED)
    deviance = np.where(exact, 0.0, np.fmax(sums.deviance, 0) + 0 * sums.deviance)
    progress = model._replace(
        phase=np.where(ends, Phase.DONE, np.where(steps_back, Phase.CLOSE, Phase.STEP)),
        preconditioned=np.where(ends, model.preconditioned, preconditioned),
        outcome=np.where(fails, Status.NOT_CONVERGED, model.outcome),
        halvings=np.where(steps_back, 1.0, 0.0),
        loss=np.inf,
        decrement=np.nan,
        alike=0.0,
        wait=np.where(interior | (not scheme.preconditioned), 0.0, PATIENCE),
        deviance=deviance,
        null_deviance=sums.null_deviance,
        loglik=family.loglik(deviance, sums.constant, model.nobs, model.weight),
        dispersion=_dispersion(scheme, model, np.where(exact, 0.0, sums.pearson), limits),
    )
    if scheme.estimates_theta:
        progress = next_alpha(progress, sums, limits)
    noise = np.where(ends & exact & (model.outcome <= Status.RANK_DEFICIENT), blur, 0.0)
    return Move(progress, Action(~steps_back, 0.0, 0.0, 0.0, factored, 0.0, noise))


DECISIONS: dict[Phase, Callable[..., Move]] = {
    Phase.START: after_start,
    Phase.STEP: after_step,
    Phase.CLOSE: after_close,
}
