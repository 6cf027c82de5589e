"""Firth's method: maximises the log-likelihood plus half the log-determinant of X'WX, for a canonical link.

The penalty's score needs each row's leverage, and so the factor of X'WX at the same coefficients. A trial point
therefore takes two passes. The first is the FINAL pass of maximum likelihood, which gives that factor, the penalised
loss and the statistics. If the loss has not risen, a STEP pass solves for the next step.

These are traced functions, like their namesakes in steps.py and working_rows.py. Thresholds are empirical margins.
"""

import numpy as np

from gpuaurora._glm import steps, working_rows
from gpuaurora._glm.distributions import BinomialDistribution
from gpuaurora._glm.state import (
    Action,
    CholeskySummary,
    Decision,
    FinalSums,
    IrlsControl,
    IrlsState,
    Observation,
    Phase,
    Scheme,
    StartSums,
    StepSums,
)
from gpuaurora._linalg.rules import EPS
from gpuaurora._status import Status

MOST_STRETCH = 1e4  # the longest multiple of a scoring step


def step_row(scheme: Scheme, row: Observation, model: IrlsState) -> StepSums:
    """The terms of a scoring step in which a row of leverage h has h / 2 more events, and h more binomial trials."""
    plain = working_rows.step_row(scheme, row, model)
    mean, leverage = working_rows.mean_at(scheme, row, row.linear), plain.weight * row.eta_variance
    return StepSums._make([0.0] * len(plain))._replace(
        weight=plain.weight + leverage * mean.slope
        if isinstance(scheme.distribution, BinomialDistribution)
        else plain.weight,
        score=plain.score + 0.5 * leverage * mean.relative_curvature,
        rounding=plain.rounding + leverage,
        score_rounding=plain.score_rounding,
        signal_to_noise=plain.signal_to_noise + leverage,
        cancellation=plain.cancellation,
    )


def after_start(
    scheme: Scheme, sums: StartSums, solved: CholeskySummary, model: IrlsState, control: IrlsControl
) -> Decision:
    state, action = steps.after_start(scheme, sums, solved, model, control)
    return Decision(state._replace(phase=np.where(state.phase == Phase.STEP, Phase.FINAL, state.phase)), action)


def after_final(
    scheme: Scheme, sums: FinalSums, solved: CholeskySummary, model: IrlsState, control: IrlsControl
) -> Decision:
    """Keep the trial point, with its factor and its statistics, or cut the step."""
    deviance = np.fmax(sums.deviance, 0) + 0 * sums.deviance
    loss = (deviance - solved.log_determinant) / 2
    size = deviance + abs(solved.log_determinant) + solved.frobenius * solved.frobenius
    noise = 16 * EPS * size + steps.floors(sums, solved)[0] * np.sqrt(deviance)
    factored = (solved.rank == model.rank) & np.isfinite(loss + noise)
    poor_start = (model.is_start > 0) & (model.constant > 0) & (deviance > sums.null_deviance)
    better = factored & (loss <= model.loss + noise) & ~poor_start
    keeps = better & (solved.frobenius <= steps.NORMAL_EQUATIONS_LIMIT)

    # An ill-conditioned pass is repeated, with the newest factor that can be trusted as its preconditioner.
    nowhere_else = (model.is_start == 0) & (model.loss == np.inf)
    repeats = ~keeps & (better | ((nowhere_else | (~factored & np.isfinite(deviance))) & (not scheme.preconditioned)))
    stuck = ~keeps & ((nowhere_else & ~repeats) | (model.halvings >= steps.MOST_STEP_CUTS))
    state = model._replace(
        phase=np.where(model.outcome == Status.NOT_CONVERGED, Phase.DONE, np.where(keeps, Phase.STEP, Phase.FINAL)),
        preconditioned=np.where(repeats, 1.0, model.preconditioned),
        outcome=np.where(stuck, Status.NOT_CONVERGED, model.outcome),
        halvings=np.where(keeps, 0.0, model.halvings + 1),
        is_start=np.where(repeats, model.is_start, 0.0),
        loss=np.where(keeps, loss + noise, model.loss),
        deviance=deviance,
        null_deviance=sums.null_deviance,
        loglik=scheme.distribution.loglik(deviance, sums.constant, model.nobs, model.weight),
        dispersion=1.0,
    )
    keep = np.where(stuck, 0.0, np.where(keeps | repeats, 1.0, steps.share_after_cut(model)))
    restart = ~keeps & ~repeats & (model.is_start > 0)
    commit = better if scheme.preconditioned else keeps
    return Decision(state._replace(slope=keep * model.slope), Action(0.0, restart, keep, 0.0, commit, 0.0, 0.0))


def after_step(
    scheme: Scheme, sums: StepSums, solved: CholeskySummary, model: IrlsState, control: IrlsControl
) -> Decision:
    """Move the base to the trial point, and stop there or take the next step."""
    decrement = solved.decrement
    # Scoring ignores how the leverages change, so it falls short and converges linearly. Each step is stretched by the
    # multiple that would have been best for the last one, as the slopes at its ends tell (Barzilai and Borwein).
    last = model.slope / (model.decrement * model.decrement)
    best = last * model.slope / np.fmax(model.slope - solved.slope, 0)
    stretch = np.where(model.steps > 1, np.fmin(np.fmax(best, 1), MOST_STRETCH), 1.0)

    of_leverages = np.sqrt(sums.cancellation) if scheme.preconditioned else solved.frobenius * solved.frobenius
    floor = steps.floors(sums, solved)[1] + 8 * EPS * of_leverages
    # The slower the convergence, the more the remaining error exceeds the next step.
    tolerance = control.tol * model.unit / np.fmax(2 * stretch, model.steps)
    solvable = (solved.rank == model.rank) & np.isfinite(decrement)
    near = solvable & (decrement <= np.fmax(tolerance, floor))
    converged = near if scheme.preconditioned else near & (decrement + floor <= tolerance)
    switches = ~converged & (~solvable | (decrement <= floor)) & (not scheme.preconditioned)
    fails = ~converged & ~switches & (~solvable | (model.steps >= control.max_iter))
    takes = ~converged & ~switches & ~fails
    share = np.where(takes, np.fmin(stretch, steps.LONGEST_STEP * np.sqrt(sums.signal_to_noise) / decrement), 0.0)
    state = model._replace(
        phase=np.where(converged | fails, Phase.DONE, Phase.FINAL),
        preconditioned=np.where(switches, 1.0, model.preconditioned),
        outcome=np.where(fails, Status.NOT_CONVERGED, model.outcome),
        n_iter=model.n_iter + np.where(takes, 1.0, 0.0),
        steps=model.steps + np.where(takes, 1.0, 0.0),
        loss=np.where(takes, model.loss + floor, np.inf),
        slope=share * decrement * decrement,
        decrement=decrement,
    )
    return Decision(state, Action(1.0, 0.0, 0.0, share, 0.0, 0.0, 0.0))
