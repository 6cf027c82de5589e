"""Maximises the negative binomial's profile likelihood in ``alpha = 1 / theta``. Thresholds are empirical margins."""

import numpy as np

from gpuaurora._glm.state import FinalSums, Information, IrlsControl, IrlsState, Phase
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value

MOST_ROUNDS = 60


def next_alpha(model: IrlsState, sums: FinalSums, control: IrlsControl) -> IrlsState:
    """Give a model that has converged at its present alpha a better one to be refitted at, if there is one.

    The search starts from the Poisson fit, alpha = 0. The scoring step, score / information, is nearly linear in alpha,
    so its root is found by the secant method, safeguarded by a bracket. Alpha = 0 can be a local maximum and yet not
    the highest, when a few large counts are fitted closely and the rest are overdispersed. The search then comes down
    from alpha = 1, and keeps the higher of the two.
    """
    alpha, alpha_step = model.alpha, sums.alpha_score / sums.alpha_information
    searching = (model.phase == Phase.DONE) & (model.outcome != Status.NOT_CONVERGED) & (model.rounds >= 0)
    opening = model.rounds == 0
    rises = alpha_step > 0
    poisson_loglik = np.where(opening, np.where(rises, -np.inf, model.loglik), model.poisson_loglik)
    lower: Value = np.where(rises, alpha, model.lower)
    upper: Value = np.where(opening, np.inf, np.where(rises, model.upper, alpha))

    secant = alpha - alpha_step * (alpha - model.last_alpha) / (alpha_step - model.last_alpha_step)
    proposal = np.where((secant - alpha) * alpha_step > 0, secant, alpha + alpha_step)
    proposal = np.fmin(np.fmax(proposal, alpha / 16), 16 * alpha)
    # After ten rounds a wide bracket is bisected, in case the secants creep along one side.
    bracketed = (lower > 0) & (upper < np.inf)
    creeping = bracketed & (model.rounds > 10) & (upper > 1.01 * lower)
    inside = (proposal >= lower) & (proposal <= upper) & ~creeping
    proposal = np.where(inside, proposal, np.where(bracketed, np.sqrt(lower * upper), alpha / 4))
    proposal = np.where(opening, np.where(rises, alpha_step, 1.0), proposal)

    error = 1 / np.sqrt(sums.alpha_information)
    found = ~opening & (abs(proposal - alpha) <= np.fmax(control.tol, 1e-12) * np.fmax(alpha, 0.1 * error))
    overdispersed = ~(sums.pearson <= np.fmax(model.nobs - model.rank, 1e-6))
    is_poisson = opening & (~(rises | overdispersed) | (rises & (alpha_step <= 1e-6 * error)))
    to_poisson = (
        ~opening
        & (poisson_loglik > -np.inf)
        & np.where(found, model.loglik < poisson_loglik, (lower == 0) & (alpha < 0.1 * error))
    )
    to_poisson = searching & (to_poisson > 0)
    goes_on = searching & ~is_poisson & ~found & ~to_poisson
    lost = goes_on & ((model.rounds >= MOST_ROUNDS) | np.isnan(alpha_step))
    refits = (goes_on & ~lost) | to_poisson
    return model._replace(
        phase=np.where(refits, Phase.STEP, model.phase),
        outcome=np.where(lost, Status.NOT_CONVERGED, model.outcome),
        steps=np.where(refits, 0.0, model.steps),
        is_start=np.where(refits, 1.0, model.is_start),
        wait=np.where(refits, 0.0, model.wait),
        information=np.where(refits, Information.FLOORED, model.information),
        alpha=np.where(to_poisson, 0.0, np.where(refits, proposal, alpha)),
        rounds=np.where(to_poisson, -1.0, np.where(refits, model.rounds + 1, model.rounds)),
        lower=np.where(refits, lower, model.lower),
        upper=np.where(refits, upper, model.upper),
        last_alpha=np.where(refits, np.where(opening & ~rises, np.nan, alpha), model.last_alpha),
        last_alpha_step=np.where(refits, alpha_step, model.last_alpha_step),
        poisson_loglik=np.where(refits, poisson_loglik, model.poisson_loglik),
    )
