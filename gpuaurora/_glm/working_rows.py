"""What each kind of sweep takes from a row."""

from collections.abc import Callable
from typing import Any

import numpy as np

from gpuaurora._glm.distributions import Normal, OverdispersedCount, Slopes
from gpuaurora._glm.means import IdentityMean, Mean
from gpuaurora._glm.state import (
    CloseSums,
    Information,
    Limits,
    Observation,
    Phase,
    Progress,
    SandwichSums,
    Scheme,
    StartSums,
    StepSums,
)
from gpuaurora._least_squares.rules import discount
from gpuaurora._trace.tracer import Value, branch


def _mean(scheme: Scheme, row: Observation, linear: Value) -> Mean:
    return scheme.link(linear + row.offset if scheme.has_offset else linear)


def _rounding(scheme: Scheme, row: Observation, mean: Mean, slopes: Slopes, alpha: Value) -> dict[str, Value]:
    score = row.prior * slopes.score
    return {
        "rounding": row.prior * (scheme.distribution.signal(mean, alpha) + slopes.expected * mean.eta * mean.eta),
        "score_rounding": score * (score * row.reach) if scheme.preconditioned else 0.0,
    }


def _pull(scheme: Scheme, mean: Mean, slopes: Slopes) -> Value:
    """How much a change in eta matters. A row whose score has underflowed holds nothing while eta keeps its size."""
    pull = scheme.distribution.pull(mean)
    if not any(scheme.link.ends):
        return pull
    return np.where((slopes.score == 0) & (slopes.expected == 0), 1 / abs(mean.eta), pull)


def start_row(scheme: Scheme, row: Observation, model: Progress, limits: Limits) -> StartSums:
    family, prior = scheme.distribution, row.prior
    guess = family.guess(row.y, prior)
    eta = scheme.link.link(guess)
    if isinstance(family, Normal):  # the only family whose y can be outside the range of a usual link
        eta = np.where(np.isfinite(eta), eta, scheme.link.link(abs(guess)))
    eta = np.where(np.isfinite(eta), eta, 0.0)
    valid = family.supports(row.y) & (prior > 0) & np.isfinite(prior) & np.isfinite(row.linear + row.offset)
    square = row.offset * row.offset
    return StartSums(
        prior,
        prior * (eta - row.offset),
        nobs=1.0,
        invalid=np.where(valid, 0.0, 1.0),
        prior=prior,
        response=prior * row.y,
        signal=prior * family.signal(IdentityMean(guess), model.alpha),
        offset=prior * row.offset,
        offset_power=(square * square) * (square * square),
    )


def step_row(scheme: Scheme, row: Observation, model: Progress, limits: Limits) -> StepSums:
    family, y, prior, alpha = scheme.distribution, row.y, row.prior, model.alpha
    mean = _mean(scheme, row, row.linear)
    slopes, loss = family.slopes(y, mean, alpha), family.loss(y, mean, alpha)
    expected = prior * slopes.expected

    def null_loss() -> Value:
        null = _mean(scheme, row, model.level)
        return np.where(family.admits(null), prior * family.loss(y, null, alpha), np.nan)

    weight = expected
    if not scheme.canonical:
        least = np.where(model.information == Information.FLOORED, 0.2 * expected, -np.inf)
        weight = np.where(model.information == Information.EXPECTED, expected, np.fmax(prior * slopes.observed, least))
    score, signal = prior * slopes.score, prior * family.signal(mean, alpha)
    forward: Value = 0.0
    astray: Value = 0.0
    if scheme.preconditioned:
        # No row counts for more than 1, so that a far one cannot drown the others.
        moved = np.fmin(abs(row.change) * _pull(scheme, mean, slopes), 1)
        forward = np.where(family.side(y, scheme.link) * row.change > 0, moved, 0.0)
        astray = moved - forward
    if scheme.preconditioned and scheme.estimates_theta:
        # Refits at a new theta must not go on towards infinity, or the basis would lose its digits. More weight
        # holds the faded rows where they are; with no score, it does not move the answer.
        resting = (signal < model.faded) & (y == 0)
        score, loss = np.where(resting, 0.0, score), np.where(resting, 0.0, loss)
        weight = np.where(resting, np.fmin(1e-8 * model.unit * model.unit, 1e6 * expected), weight)
    return StepSums(
        weight,
        score,
        loss=np.where(family.admits(mean), prior * loss, np.nan),
        loss_size=prior * family.loss_size(y, mean, loss),
        null_loss=branch(model.first > 0, null_loss, lambda: 0.0),
        **_rounding(scheme, row, mean, slopes, alpha),
        pearson=prior * family.pearson(y, mean, alpha) if scheme.scales_by_pearson else 0.0,
        signal=signal,
        forward=forward,
        astray=astray,
        stretch=expected * row.extent * row.extent if scheme.preconditioned else 0.0,
    )


def close_row(scheme: Scheme, row: Observation, model: Progress, limits: Limits) -> CloseSums:
    family, y, prior, alpha = scheme.distribution, row.y, row.prior, model.alpha
    mean = _mean(scheme, row, row.linear)
    slopes, signal = family.slopes(y, mean, alpha), family.signal(mean, alpha)
    expected = prior * slopes.expected
    null_deviance = branch(
        model.constant > 0,
        # With an offset as well, the null model needs a fit of its own.
        lambda: np.nan if scheme.has_offset else family.deviance(y, IdentityMean(model.mean), alpha),
        lambda: family.deviance(y, _mean(scheme, row, 0 * y), alpha),
    )
    edge: Value = 0.0
    if not (isinstance(family, Normal) and scheme.canonical):
        pull = _pull(scheme, mean, slopes)
        edge = row.reach * pull * pull if scheme.preconditioned else 1 / (prior * signal)
    alpha_score = alpha_information = 0.0
    if scheme.estimates_theta and isinstance(family, OverdispersedCount):
        alpha_score, alpha_information = prior * family.alpha_score(y, mean, alpha), prior * signal * signal / 2
    return CloseSums(
        expected,
        prior * slopes.score,
        deviance=np.where(family.admits(mean), prior * family.deviance(y, mean, alpha), np.nan),
        null_deviance=prior * null_deviance,
        constant=0.0 if scheme.intercept_only else family.constant(y, prior, alpha),
        **_rounding(scheme, row, mean, slopes, alpha),
        pearson=prior * family.pearson(y, mean, alpha),
        edge=edge,
        alpha_score=alpha_score,
        alpha_information=alpha_information,
    )


def sandwich_row(scheme: Scheme, row: Observation, model: Progress, limits: Limits) -> SandwichSums:
    slopes = scheme.distribution.slopes(row.y, _mean(scheme, row, row.linear), model.alpha)
    score = row.prior * slopes.score / model.unit  # keeps the square in range
    weight = score * score * discount(row.prior * slopes.expected * row.reach, limits.leverage_power)
    return SandwichSums(np.where(model.dispersion == 0, 0.0, weight), 0.0)


ROWS: dict[Phase, Callable[..., Any]] = {
    Phase.START: start_row,
    Phase.STEP: step_row,
    Phase.CLOSE: close_row,
    Phase.SANDWICH: sandwich_row,
}
