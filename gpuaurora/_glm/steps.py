"""The decision after each pass of IRLS: take a step, cut it, stop, or change to preconditioning by R.

These are traced functions of one model's scalars, whose records are described in state.py. A threshold that is given no
derivation is an empirical margin.
"""

import numpy as np

from gpuaurora._glm.distributions import BinomialDistribution, GaussianDistribution
from gpuaurora._glm.means import IdentityMean
from gpuaurora._glm.scoring import is_improvement
from gpuaurora._glm.state import (
    MAYBE_SEPARATED,
    Action,
    CholeskySummary,
    Decision,
    Dispersion,
    FinalSums,
    Information,
    IrlsControl,
    IrlsState,
    Phase,
    Scheme,
    StartSums,
    StepSums,
)
from gpuaurora._glm.theta import next_alpha
from gpuaurora._least_squares.rules import HIGHEST_NORM, LOWEST_NORM
from gpuaurora._linalg.rules import EPS
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value

# Limits on `CholeskySummary.frobenius`. X'WX squares the condition number, so 1e3 leaves the standard errors a relative
# error of about 1e6 eps, or 9 digits, and 1e6 leaves a step about 3.
NORMAL_EQUATIONS_LIMIT = 1e3
PRECONDITIONED_LIMIT = 1e6
MOST_STEP_CUTS = 40
LONGEST_STEP = 4.0  # in the logarithms of the means, as a weighted root mean square
RECHECK_STEPS = 4.0  # steps to take after a final pass that found some mean still moving
UNPROVEN_STEPS = RECHECK_STEPS + 8  # the same after a failed proof of separation; the extra steps may be extrapolated
# The multiple of Newton's step to extrapolate by. With more, the weights would fall too far for the last R to serve.
EXTRAPOLATION = 16.0
MOST_CANCELLATION = 1e26  # EPS sqrt(1e26) = 1e-3, so X R^-1 has about three digits left
# Raises the preconditioned diagonal by this share, so that it factors however far the weights have moved.
CHOLESKY_SHIFT = 2e-14


def is_pivot(diagonal: Value, norm: Value) -> Value:
    """Whether a column is kept in the Cholesky factor: its pivot is positive, and its norm safe to square."""
    return (diagonal > 0) & (norm >= LOWEST_NORM) & (norm <= HIGHEST_NORM)


def is_growing(ratio: Value) -> Value:
    """Whether a standard error that a step multiplied by `ratio` is on its way to infinity."""
    return ratio > 1.01


def floors(sums: StepSums | FinalSums, solved: CholeskySummary) -> tuple[Value, Value]:
    """The norm of the Pearson residuals, and the decrement, that rounding errors alone would give."""
    of_means = 8 * EPS * (np.sqrt(sums.rounding) + solved.size)
    return of_means, of_means + 8 * EPS * np.sqrt(sums.score_rounding)


def share_after_cut(model: IrlsState) -> Value:
    """Halve a few times, then cut faster: a step from where the weights have vanished can be 1e50 too long."""
    return np.where(model.halvings < 10, 0.5, 1 / 64)


def _scale(scheme: Scheme, model: IrlsState, pearson: Value, control: IrlsControl) -> Value:
    """The decrement of a step of one standard error, capped at `model.unit` so that it is a small step in the means."""
    scale = np.fmin(np.sqrt(control.dispersion), model.unit) if scheme.dispersion == Dispersion.GIVEN else model.unit
    if not scheme.scales_by_pearson:
        return scale
    return np.fmin(np.sqrt(pearson / np.fmax(model.nobs - model.rank, 1)), scale)


def _dispersion(scheme: Scheme, model: IrlsState, pearson: Value, control: IrlsControl) -> Value:
    """The dispersion that scales the standard errors."""
    if scheme.dispersion in (Dispersion.ONE, Dispersion.GIVEN):
        return 1.0 if scheme.dispersion == Dispersion.ONE else control.dispersion
    df = model.nobs - model.rank
    estimate = np.where(df > 0, pearson / df, np.nan)
    return estimate if scheme.dispersion == Dispersion.PEARSON else np.where(estimate < 1, 1.0, estimate)


def after_start(
    scheme: Scheme, sums: StartSums, solved: CholeskySummary, model: IrlsState, control: IrlsControl
) -> Decision:
    """Check the data, and take the starting values. The null model is `null_eta` times the constant's coefficients."""
    invalid = (sums.invalid > 0) | ~(model.alpha < np.inf) | (np.copysign(1.0, model.alpha) < 0)
    failed = invalid | (sums.nobs < control.min_rows)
    well_conditioned = (solved.rank == solved.full_rank) & (solved.frobenius <= NORMAL_EQUATIONS_LIMIT)
    retries = ~failed & ~well_conditioned & (not scheme.preconditioned)

    mean = sums.response / sums.prior
    # If every y is on the boundary of the range of means, the null model is infinite; start a little way inside.
    null_eta = scheme.link.link(mean)
    null_eta = np.where(
        np.isfinite(null_eta), null_eta, scheme.link.link(scheme.distribution.initial_mean(mean, sums.prior))
    )
    if scheme.has_offset:
        sign = scheme.distribution.valid_direction(scheme.link)
        null_eta = null_eta + (sign * np.exp(np.log(sums.offset_power) / 8) if sign else -sums.offset / sums.prior)
    # Initial means are kept off zero by a fixed amount, which must not set the unit of a far smaller response.
    at_mean = sums.prior * scheme.distribution.signal_to_noise(IdentityMean(mean), model.alpha)
    positive = (at_mean > 0) & (not isinstance(scheme.distribution, GaussianDistribution))
    unit = np.sqrt(np.where(positive, np.fmin(at_mean, sums.signal_to_noise), sums.signal_to_noise) / sums.nobs)
    outcome = np.where(solved.rank < solved.columns, Status.RANK_DEFICIENT, Status.OK)
    underflows = (sums.signal_to_noise < LOWEST_NORM**2) & (sums.response != 0)
    outcome = np.where(underflows, Status.NOT_CONVERGED, outcome)
    state = model._replace(
        phase=np.where(failed, Phase.DONE, np.where(retries, Phase.START, Phase.STEP)),
        preconditioned=np.where(retries, 1.0, model.preconditioned),
        outcome=np.where(invalid, Status.INVALID_DATA, np.where(failed, Status.TOO_FEW_ROWS, outcome)),
        is_start=np.where(retries, model.is_start, 1.0),
        loss=np.inf,
        decrement=np.nan,
        nobs=sums.nobs,
        weight=sums.prior,
        rank=solved.rank,
        constant=solved.constant,
        mean=mean,
        null_eta=np.where(np.isfinite(null_eta), null_eta, 0.0),
        unit=np.fmin(unit, 1) if scheme.distribution.known_dispersion else unit,
        dispersion=np.nan,
    )
    return Decision(state, Action(0.0, 0.0, 0.0, ~retries, ~retries, 0.0, 0.0))


def after_step(
    scheme: Scheme, sums: StepSums, solved: CholeskySummary, model: IrlsState, control: IrlsControl
) -> Decision:
    """Accept the trial point or cut the step; then test for convergence and for signs of separation."""
    decrement = solved.decrement
    residual_floor, floor = floors(sums, solved)

    # Is the trial point better? Where rounding hides the change in the loss, the slopes at both ends of the step tell.
    from_means = np.where(np.isfinite(residual_floor), residual_floor * np.sqrt(sums.loss_size), 0.0)
    noise = 16 * EPS * sums.loss_size + from_means
    not_overshot = (solved.slope >= -0.9 * model.slope) | (decrement <= floor)
    better = is_improvement(sums.loss, model.loss, noise, not_overshot)
    poor_start = (model.is_start > 0) & (model.constant > 0) & (sums.loss > sums.null_loss + noise)
    better = better & np.isfinite(sums.loss) & ~poor_start

    # Did X'WX give a step? If the observed information is indefinite, repeat the pass with the expected; if the normal
    # equations are ill-conditioned, repeat it preconditioned. If the factorisation fails even then, the step has made
    # too many weights vanish, and it is cut.
    factored = (solved.rank == model.rank) & np.isfinite(decrement)
    usable = factored & (solved.frobenius <= PRECONDITIONED_LIMIT)
    well_conditioned = usable if scheme.preconditioned else factored & (solved.frobenius <= NORMAL_EQUATIONS_LIMIT)
    observed = (model.information != Information.EXPECTED) & (not scheme.canonical)
    tested = model.loss < np.inf
    repeats = better & ~well_conditioned & (observed | (not scheme.preconditioned))
    accepts = better & ~repeats & (usable | (factored & ~tested))
    cuts = ~accepts & ~repeats
    stuck = cuts & (model.is_start == 0) & (~tested | (model.halvings >= MOST_STEP_CUTS))

    # Convergence. Newton's method is quadratic, so the next decrement is predicted as decrement * ratio^2.
    scale = _scale(scheme, model, sums.pearson, control)
    tolerance, ratio = control.tol * scale, decrement / model.decrement
    same_information = (model.same_information > 0) | scheme.canonical
    newton = (same_information & (model.information == Information.OBSERVED)) | scheme.canonical
    far = (decrement > scale) & (model.steps < 8)
    information = np.where(far, Information.FLOORED, Information.OBSERVED)
    predicted = newton & (decrement <= 1e-3 * scale) & (decrement * ratio * ratio <= 0.25 * tolerance)
    near = well_conditioned & ((decrement <= np.fmax(tolerance, floor)) | predicted) & (model.wait <= 0)
    was_separated = model.outcome == Status.SEPARATED
    after_plain = model.slope < 2 * model.decrement * model.decrement  # the last step was not extrapolated
    if scheme.preconditioned:
        near = near & ((model.suspicions == 0) | was_separated | after_plain)

    # Separation. Its sign is a step that moves some rows towards a perfect fit at infinite eta, and hardly moves the
    # others.
    exhausted = model.steps >= control.max_iter
    # The weights of those rows are left to decay, so that the deviance is its limit, but not so far that X R^-1 loses
    # its digits. The decrement then falls linearly, whereas near a finite estimate its ratio tends to 0.
    linear_rate = (decrement <= 1e-2 * model.unit) & (ratio > 0.3)
    losing_digits = linear_rate & (sums.cancellation > MOST_CANCELLATION)
    decayed = decrement <= np.fmax(1e-6 * model.unit, floor)
    tolerated = np.where(
        losing_digits, 1e-3, np.where(decayed & linear_rate, 1e-6, np.where(exhausted | decayed, 1e-12, -1.0))
    )
    separates = (sums.separating > 0.01) & (sums.opposing <= tolerated * sums.separating)
    if isinstance(scheme.distribution, BinomialDistribution) and not scheme.has_offset:
        # A point that fits every row is a sign too, even if the steps keep drawing a far row back.
        separates = separates | (sums.loss <= 1e-30 * model.unit * model.unit)
    extrapolating = (model.wait > RECHECK_STEPS) & ~exhausted & ~losing_digits
    maybe_separated = (
        accepts & separates & tested & same_information & ~was_separated & ~extrapolating & scheme.preconditioned
    )
    # With any more cancellation, rounding error in the score could pass for a maximum.
    out_of_digits = (sums.cancellation > 10 * MOST_CANCELLATION) & (sums.cancellation < np.inf)
    unresolved = decayed & out_of_digits & ~was_separated & scheme.preconditioned
    finishes = accepts & ((near & ~unresolved) | maybe_separated | (was_separated & decayed))
    gives_up = stuck | (accepts & (exhausted | unresolved) & ~finishes)
    takes = accepts & ~exhausted
    # Long before that, each step divides the squared decrement by e. That is grounds to suspect separation.
    steady = (ratio > 0.5) & (ratio < 0.8) & same_information & scheme.separates_steadily
    due = (decrement * (1 + 3 * model.suspicions * model.suspicions) <= 4 * model.unit) & (
        model.suspicions < 4 * control.hurries
    )
    suspected = takes & steady & due & ~was_separated & ~decayed & ~finishes & ~gives_up
    # Where the mean is exponential in eta, a long step can lower the loss and yet land where the way back is slow.
    share = (
        np.fmin(LONGEST_STEP * np.sqrt(sums.signal_to_noise) / decrement, 1) if scheme.link.asymptotes[0] < 0 else 1.0
    )
    if scheme.preconditioned:
        # A Newton step divides the weight of a far outlier by only e, and the outlier limits the steps until its weight
        # is tiny. So extrapolate. That disturbs the other coefficients, so a plain step comes between.
        has_digits = sums.cancellation < 1e-7 * MOST_CANCELLATION
        share = np.where(extrapolating & separates & after_plain & has_digits, EXTRAPOLATION, share)
        # Where separation is suspected, hurry to where the weights have decayed.
        hurries = (model.suspicions > 0) & ~was_separated & (sums.opposing < 0.05 * sums.separating)
        to_decay = np.fmin(2 * np.log(decrement / (1e-6 * model.unit)), EXTRAPOLATION)
        share = np.where(hurries & after_plain & has_digits, np.fmax(to_decay, share), share)

    keep = np.where(repeats, 1.0, np.where(stuck, 0.0, share_after_cut(model)))

    outcome = np.where(gives_up, Status.NOT_CONVERGED, model.outcome)
    switches = ((repeats & (usable | ~observed)) | (accepts & ~near & linear_rate) | suspected) & (
        not scheme.preconditioned
    )
    waits = maybe_separated | (suspected & (control.wants_limits == 0))
    state = model._replace(
        phase=np.where(waits, Phase.DONE, np.where(finishes | gives_up, Phase.FINAL, Phase.STEP)),
        preconditioned=np.where(switches, 1.0, model.preconditioned),
        outcome=np.where(waits, MAYBE_SEPARATED, outcome),
        suspected=suspected,
        suspicions=model.suspicions + np.where(suspected, 1.0, 0.0),
        n_iter=model.n_iter + np.where(takes, 1.0, 0.0),
        steps=model.steps + np.where(takes, 1.0, 0.0),
        halvings=np.where(accepts | stuck, 0.0, model.halvings + 1),
        is_start=np.where(repeats, model.is_start, 0.0),
        negligible_signal=np.where(maybe_separated, 100 * decrement * decrement, model.negligible_signal),
        # Preconditioned sums round differently.
        loss=np.where(accepts, sums.loss, model.loss) + np.where(switches, noise, 0.0),
        slope=np.where(accepts, share * decrement * decrement, model.slope * keep),
        decrement=np.where(accepts, decrement, np.where(repeats, model.decrement, np.nan)),
        information=np.where(
            repeats & ~usable, Information.EXPECTED, np.where(accepts, information, model.information)
        ),
        same_information=np.where(
            accepts, information == model.information, np.where(repeats, 0.0, model.same_information)
        ),
        wait=np.where(accepts, model.wait - 1, model.wait),
    )
    restart, take = cuts & (model.is_start > 0), np.where(takes | waits, share, 0.0)
    return Decision(state, Action(accepts, restart, keep, take, accepts, maybe_separated, 0.0))


def after_final(
    scheme: Scheme, sums: FinalSums, solved: CholeskySummary, model: IrlsState, control: IrlsControl
) -> Decision:
    """Verify that the score equations hold at an interior point, and record the statistics; or resume stepping."""
    family, decrement = scheme.distribution, solved.decrement
    residual_floor, floor = floors(sums, solved)
    tolerance = control.tol * _scale(scheme, model, sums.pearson, control)
    valid = np.isfinite(sums.deviance)
    factored = valid & (solved.rank == model.rank) & np.isfinite(decrement)
    well_conditioned = factored & (solved.frobenius <= NORMAL_EQUATIONS_LIMIT)
    # At a finite estimate the next step would hardly move any mean. Near the boundary it moves some by a fixed share.
    interior = (decrement * decrement * sums.relative_variance <= 1e-4) | (decrement == 0)
    converged = decrement <= np.fmax(tolerance, floor) if scheme.preconditioned else decrement + floor <= tolerance
    verified = well_conditioned & converged & interior
    decided = model.outcome >= Status.NOT_CONVERGED
    preconditioned = np.where(verified, model.preconditioned, 1.0)

    # The last step was taken untested. If it gave invalid means, undo it and repeat the final pass.
    steps_back = ~valid & (model.halvings == 0)
    last_chance = (model.steps >= control.max_iter) & (preconditioned == model.preconditioned)
    fails = ~verified & ~decided & ~steps_back & (last_chance | ~valid)
    is_done = ~steps_back & (verified | decided | fails)

    exact = (sums.pearson <= residual_floor * residual_floor) & (model.outcome != Status.NOT_CONVERGED)
    deviance = np.where(exact, 0.0, np.fmax(sums.deviance, 0) + 0 * sums.deviance)
    state = model._replace(
        phase=np.where(is_done, Phase.DONE, np.where(steps_back, Phase.FINAL, Phase.STEP)),
        preconditioned=np.where(is_done, model.preconditioned, preconditioned),
        outcome=np.where(fails, Status.NOT_CONVERGED, model.outcome),
        halvings=np.where(steps_back, 1.0, 0.0),
        loss=np.inf,
        decrement=np.nan,
        same_information=0.0,
        wait=np.where(interior | (not scheme.preconditioned), 0.0, RECHECK_STEPS),
        deviance=deviance,
        null_deviance=sums.null_deviance,
        loglik=family.loglik(deviance, sums.constant, model.nobs, model.weight),
        dispersion=_dispersion(scheme, model, np.where(exact, 0.0, sums.pearson), control),
    )
    if scheme.estimates_theta:
        state = next_alpha(state, sums, control)
    noise = np.where(is_done & exact & (model.outcome <= Status.RANK_DEFICIENT), residual_floor, 0.0)
    return Decision(state, Action(~steps_back, 0.0, 0.0, 0.0, factored, 0.0, noise))
