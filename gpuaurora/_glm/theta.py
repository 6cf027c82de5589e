"""The search for the negative binomial's ``alpha = 1 / theta``, on the likelihood with the coefficients refitted."""

import numpy as np

from gpuaurora._glm.state import CloseSums, Information, Limits, Phase, Progress
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value

MOST_ROUNDS = 60


def next_alpha(model: Progress, sums: CloseSums, limits: Limits) -> Progress:
    """Send a model that is done at its present alpha back to be refitted at a better one, if there is one.

    The search starts from Poisson's fit. The scoring step, `gap`, is nearly linear in alpha, so its root is found by
    secants, inside a bracket. Poisson's fit can be a maximum and yet not the highest, when a few large counts are
    fitted closely and the rest are overdispersed; the search comes down from 1, and the better of the two is kept.
    """
    alpha, gap = model.alpha, sums.alpha_score / sums.alpha_information
    searching = (model.phase == Phase.DONE) & (model.outcome != Status.NOT_CONVERGED) & (model.rounds >= 0)
    opening = model.rounds == 0
    rises = gap > 0
    rival = np.where(opening, np.where(rises, -np.inf, model.loglik), model.rival)
    lower: Value = np.where(rises, alpha, model.lower)
    upper: Value = np.where(opening, np.inf, np.where(rises, model.upper, alpha))

    secant = alpha - gap * (alpha - model.last_alpha) / (gap - model.last_gap)
    proposal = np.where((secant - alpha) * gap > 0, secant, alpha + gap)
    proposal = np.fmin(np.fmax(proposal, alpha / 16), 16 * alpha)
    # After ten rounds a wide bracket is bisected, in case the secants creep along one side.
    bracketed = (lower > 0) & (upper < np.inf)
    creeping = bracketed & (model.rounds > 10) & (upper > 1.01 * lower)
    inside = (proposal >= lower) & (proposal <= upper) & ~creeping
    proposal = np.where(inside, proposal, np.where(bracketed, np.sqrt(lower * upper), alpha / 4))
    proposal = np.where(opening, np.where(rises, gap, 1.0), proposal)

    error = 1 / np.sqrt(sums.alpha_information)
    found = ~opening & (abs(proposal - alpha) <= np.fmax(limits.tol, 1e-12) * np.fmax(alpha, 0.1 * error))
    overdispersed = ~(sums.pearson <= np.fmax(model.nobs - model.rank, 1e-6))
    is_poisson = opening & (~(rises | overdispersed) | (rises & (gap <= 1e-6 * error)))
    to_poisson = (
        ~opening & (rival > -np.inf) & np.where(found, model.loglik < rival, (lower == 0) & (alpha < 0.1 * error))
    )
    to_poisson = searching & (to_poisson > 0)
    goes_on = searching & ~is_poisson & ~found & ~to_poisson
    lost = goes_on & ((model.rounds >= MOST_ROUNDS) | np.isnan(gap))
    refits = (goes_on & ~lost) | to_poisson
    return model._replace(
        phase=np.where(refits, Phase.STEP, model.phase),
        outcome=np.where(lost, Status.NOT_CONVERGED, model.outcome),
        steps=np.where(refits, 0.0, model.steps),
        first=np.where(refits, 1.0, model.first),
        wait=np.where(refits, 0.0, model.wait),
        information=np.where(refits, Information.FLOORED, model.information),
        alpha=np.where(to_poisson, 0.0, np.where(refits, proposal, alpha)),
        rounds=np.where(to_poisson, -1.0, np.where(refits, model.rounds + 1, model.rounds)),
        lower=np.where(refits, lower, model.lower),
        upper=np.where(refits, upper, model.upper),
        last_alpha=np.where(refits, np.where(opening & ~rises, np.nan, alpha), model.last_alpha),
        last_gap=np.where(refits, gap, model.last_gap),
        rival=np.where(refits, rival, model.rival),
    )
