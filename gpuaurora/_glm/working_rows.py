"""One row's working weight, score and other terms in each phase of IRLS. The records are described in state.py."""

import numpy as np

from gpuaurora._glm.distributions import GaussianDistribution, NegativeBinomialDistribution, Slopes
from gpuaurora._glm.means import IdentityMean, Mean
from gpuaurora._glm.state import FinalSums, Information, IrlsState, Observation, Scheme, StartSums, StepSums
from gpuaurora._trace.tracer import Value, branch


def mean_at(scheme: Scheme, row: Observation, linear: Value) -> Mean:
    return scheme.link(linear + row.offset if scheme.has_offset else linear)


def _rounding(scheme: Scheme, row: Observation, mean: Mean, slopes: Slopes, alpha: Value) -> dict[str, Value]:
    """The row's terms in the estimates of the decrement's rounding error."""
    score = row.prior * slopes.score
    return {
        "rounding": row.prior
        * (scheme.distribution.signal_to_noise(mean, alpha) + slopes.expected * mean.eta * mean.eta),
        "score_rounding": score * (score * row.eta_variance) if scheme.preconditioned else 0.0,
    }


def _sensitivity(scheme: Scheme, mean: Mean, slopes: Slopes) -> Value:
    """The relative change in the mean per unit of eta; or that in eta itself, if score and weight have underflowed."""
    sensitivity = scheme.distribution.sensitivity(mean)
    if not any(scheme.link.asymptotes):
        return sensitivity
    return np.where((slopes.score == 0) & (slopes.expected == 0), 1 / abs(mean.eta), sensitivity)


def start_row(scheme: Scheme, row: Observation, model: IrlsState) -> StartSums:
    """The terms of the regression of ``g(initial mean) - offset`` on X, with checks and totals of the data."""
    family, prior = scheme.distribution, row.prior
    initial_mean = family.initial_mean(row.y, prior)

    def linked() -> Value:
        eta = scheme.link.link(initial_mean)
        if isinstance(family, GaussianDistribution):  # the only family whose y can be outside the range of a usual link
            eta = np.where(np.isfinite(eta), eta, scheme.link.link(abs(initial_mean)))
        return np.where(np.isfinite(eta), eta, 0.0)

    eta = branch(model.is_start > 0, lambda: 0.0, linked)  # a start that is given needs no regression
    valid = family.supports(row.y) & (prior > 0) & np.isfinite(prior) & np.isfinite(row.linear + row.offset)
    square = row.offset * row.offset
    return StartSums(
        prior,
        prior * (eta - row.offset),
        nobs=1.0,
        invalid=np.where(valid, 0.0, 1.0),
        prior=prior,
        response=prior * row.y,
        signal_to_noise=prior * family.signal_to_noise(IdentityMean(initial_mean), model.alpha),
        offset=prior * row.offset,
        offset_power=(square * square) * (square * square),
    )


def step_row(scheme: Scheme, row: Observation, model: IrlsState) -> StepSums:
    """The terms of a Newton or scoring step from the trial point, and of the loss there."""
    family, y, prior, alpha = scheme.distribution, row.y, row.prior, model.alpha
    mean = mean_at(scheme, row, row.linear)
    slopes, loss = family.slopes(y, mean, alpha), family.loss(y, mean, alpha)
    expected = prior * slopes.expected

    def null_loss() -> Value:
        null = mean_at(scheme, row, model.null_eta)
        return np.where(family.admits(null), prior * family.loss(y, null, alpha), np.nan)

    weight = expected
    if not scheme.canonical:
        least = np.where(model.information == Information.FLOORED, 0.2 * expected, -np.inf)
        weight = np.where(model.information == Information.EXPECTED, expected, np.fmax(prior * slopes.observed, least))
    score, signal_to_noise = prior * slopes.score, prior * family.signal_to_noise(mean, alpha)
    separating: Value = 0.0
    opposing: Value = 0.0
    if scheme.preconditioned:
        # Capped at 1, so that one far row cannot dominate the sums.
        moved = np.fmin(abs(row.change) * _sensitivity(scheme, mean, slopes), 1)
        separating = np.where(family.separating_sign(y, scheme.link) * row.change > 0, moved, 0.0)
        opposing = moved - separating
    if scheme.preconditioned and scheme.estimates_theta:
        # Refits at a new theta must not take separated rows further towards infinity, or X R^-1 would lose its digits.
        # Extra weight holds those rows in place, and with a zero score it does not move the estimate. Its size
        # is empirical: small beside a typical row's weight, and at most a million times the row's own.
        resting = (signal_to_noise < model.negligible_signal) & (y == 0)
        score, loss = np.where(resting, 0.0, score), np.where(resting, 0.0, loss)
        weight = np.where(resting, np.fmin(1e-8 * model.unit * model.unit, 1e6 * expected), weight)
    return StepSums(
        weight,
        score,
        loss=np.where(family.admits(mean), prior * loss, np.nan),
        loss_size=prior * family.loss_size(y, mean, loss),
        null_loss=branch(model.is_start > 0, null_loss, lambda: 0.0),
        **_rounding(scheme, row, mean, slopes, alpha),
        pearson=prior * family.pearson(y, mean, alpha) if scheme.scales_by_pearson else 0.0,
        signal_to_noise=signal_to_noise,
        separating=separating,
        opposing=opposing,
        cancellation=expected * row.eta_bound * row.eta_bound if scheme.preconditioned else 0.0,
    )


def final_row(scheme: Scheme, row: Observation, model: IrlsState) -> FinalSums:
    """The terms of the expected information, the deviances and the log-likelihood, at the estimate."""
    family, y, prior, alpha = scheme.distribution, row.y, row.prior, model.alpha
    mean = mean_at(scheme, row, row.linear)
    slopes, signal_to_noise = family.slopes(y, mean, alpha), family.signal_to_noise(mean, alpha)
    expected, deviance = prior * slopes.expected, family.deviance(y, mean, alpha)

    def of_intercept() -> Value:
        if not scheme.has_offset:
            return family.deviance(y, IdentityMean(model.mean), alpha)
        # With an offset the null model needs a fit of its own. Firth's method compares its start with a rough one.
        return family.deviance(y, mean_at(scheme, row, model.null_eta), alpha) if scheme.firth else np.nan

    null_deviance = branch(
        model.constant > 0, of_intercept, lambda: family.deviance(y, mean_at(scheme, row, 0 * y), alpha)
    )
    relative_variance: Value = 0.0
    if not (isinstance(family, GaussianDistribution) and scheme.canonical):
        sensitivity = _sensitivity(scheme, mean, slopes)
        relative_variance = (
            row.eta_variance * sensitivity * sensitivity if scheme.preconditioned else 1 / (prior * signal_to_noise)
        )
    alpha_score = alpha_information = 0.0
    if scheme.estimates_theta and isinstance(family, NegativeBinomialDistribution):
        alpha_score, alpha_information = (
            prior * family.alpha_score(y, mean, alpha),
            prior * signal_to_noise * signal_to_noise / 2,
        )
    return FinalSums(
        expected,
        prior * slopes.score,
        deviance=np.where(family.admits(mean), prior * deviance, np.nan),
        null_deviance=prior * null_deviance,
        constant=0.0 if scheme.intercept_only else family.constant(y, prior, alpha),
        **_rounding(scheme, row, mean, slopes, alpha),
        pearson=prior * family.pearson(y, mean, alpha),
        relative_variance=relative_variance,
        alpha_score=alpha_score,
        alpha_information=alpha_information,
    )
