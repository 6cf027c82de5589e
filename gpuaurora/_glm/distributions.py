"""Each family's formulas for one observation of prior weight 1: deviance, score, information, log-likelihood.

All are traced, so they run on arrays and are printed for the kernels. V(mu) is the variance function, and `mean` gives
mu and its derivatives under the link. `alpha` is the negative binomial's ``1 / theta``; the other families ignore it.

A new family defines `signal_to_noise`, `variance_terms` and `deviance`, and for a likelihood `constant` and `loglik`.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gpuaurora._glm.means import Mean
from gpuaurora._glm.scoring import score_and_weight
from gpuaurora._trace.special import (
    LOG_ROOT_TWO_PI,
    digamma_error,
    divergence,
    log1p_remainder,
    log_unless_zero,
    stirling_error,
    stirling_error_of_count,
    times,
)
from gpuaurora._trace.tracer import Value, branch


class Slopes(NamedTuple):
    """Derivatives of one observation's log-likelihood in eta, at dispersion 1."""

    score: Value  # the first derivative
    expected: Value  # Fisher's information, which is the working weight of IRLS
    observed: Value  # minus the second derivative


@dataclass(frozen=True)
class Distribution:
    """An exponential dispersion family. The defaults suit one whose mean is positive."""

    known_dispersion: bool = False
    canonical: ClassVar[str | None] = None  # the link for which observed and expected information agree
    allows_zero: ClassVar[bool] = True
    loglik_fits_dispersion: ClassVar[bool] = False  # whether `loglik` estimates it, so that AIC counts it

    def supports(self, y: Value) -> Value:
        """Whether y is in the support."""
        return (y >= 0 if self.allows_zero else y > 0) & (y < np.inf)

    def admits(self, mean: Mean) -> Value:
        """Whether mu is in the family's range of means."""
        return mean.positive

    def valid_direction(self, link: type[Mean]) -> int:
        """The sign of a change in eta that makes an invalid mean valid, or 0 if there is no such sign."""
        return int(link.bounded_below)

    def separating_sign(self, y: Value, link: type[Mean]) -> Value:
        """The sign of the infinite eta at which mu tends to y, or 0. Only such rows can be separated."""
        return np.where(y == 0, link.asymptotes[0], 0.0)

    def initial_mean(self, y: Value, weight: Value) -> Value:
        """A valid mean near y, to start from."""
        return y

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        """``mu^2 / V(mu)``, the squared signal-to-noise ratio."""
        raise NotImplementedError

    def variance_terms(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        """``mu / V(mu)``, and ``d log V / d log mu``."""
        raise NotImplementedError

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        precision, power = self.variance_terms(mean, alpha)
        score, expected = score_and_weight(y - mean.mu, mean.slope, mean.rate * precision)
        return Slopes(score, expected, expected - score * (mean.relative_curvature - power * mean.rate))

    def sensitivity(self, mean: Mean) -> Value:
        """``|d mu / d eta|``, relative to the distance of mu from the boundary of its range."""
        return abs(mean.rate)

    def residual(self, y: Value, mean: Mean) -> Value:
        return y - mean.mu

    def pearson(self, y: Value, mean: Mean, alpha: Value) -> Value:
        """The squared Pearson residual."""
        relative = np.where(y == 0, 1.0, (y - mean.mu) / mean.mu)
        return relative * relative * self.signal_to_noise(mean, alpha)

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        raise NotImplementedError

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        """The objective of IRLS: half the deviance, up to a term that is free of the mean."""
        return self.deviance(y, mean, alpha) / 2

    def loss_size(self, y: Value, mean: Mean, loss: Value) -> Value:
        """The magnitude of the terms of `loss`, to which its rounding error is proportional."""
        return abs(loss)

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        """The row's term, with its prior weight, in the `total` that `loglik` takes. It is free of the mean."""
        return 0.0

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        """The model's log-likelihood as R defines it, or NaN if it has none. `weight` sums the prior weights."""
        return total - deviance / 2 if self.known_dispersion else np.nan


@dataclass(frozen=True)
class GaussianDistribution(Distribution):
    """``V(mu) = 1``."""

    canonical, loglik_fits_dispersion = "identity", True

    def supports(self, y: Value) -> Value:
        return np.isfinite(y)

    def admits(self, mean: Mean) -> Value:
        return mean.defined

    def separating_sign(self, y: Value, link: type[Mean]) -> Value:
        return np.where(y <= 0 if link.asymptotes[0] < 0 else y == 0, link.asymptotes[0], 0.0)

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        return mean.mu * mean.mu

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        score, expected = score_and_weight(y - mean.mu, mean.slope, mean.slope)
        return Slopes(score, expected, expected - score * mean.relative_curvature)

    def pearson(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return (y - mean.mu) * (y - mean.mu)

    deviance = pearson

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return np.log(weight) / 2

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        return total - nobs * (np.log(2 * math.pi * deviance / nobs) + 1) / 2


@dataclass(frozen=True)
class BinomialDistribution(Distribution):
    """``V(mu) = mu (1 - mu)``. y is a proportion, and its prior weight the number of trials."""

    canonical = "logit"

    def supports(self, y: Value) -> Value:
        return (y >= 0) & (y <= 1)

    def admits(self, mean: Mean) -> Value:
        return mean.proportion

    def valid_direction(self, link: type[Mean]) -> int:
        return -1 if link.asymptotes == (-1, 0) else link.asymptotes[0] > 0

    def separating_sign(self, y: Value, link: type[Mean]) -> Value:
        return np.where(y == 0, link.asymptotes[0], np.where(y == 1, link.asymptotes[1], 0.0))

    def initial_mean(self, y: Value, weight: Value) -> Value:
        # A single trial gets a logit of +-2, which makes the start equal Newton's first step from eta = 0.
        trials = np.fmin(np.fmax(weight, 1), 1e12)
        return (trials * y + 0.157) / (trials + 0.314)

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        """V(mu), which is within a factor of 4 of the lesser of ``mu^2 / V`` and ``(1 - mu)^2 / V``."""
        return mean.mu * mean.complement

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        up, down = y * mean.rate, (1 - y) * mean.hazard
        observed = up * (mean.rate - mean.relative_curvature) + down * (mean.hazard + mean.relative_curvature)
        return Slopes(up - down, mean.rate * mean.hazard, observed)

    def sensitivity(self, mean: Mean) -> Value:
        sensitivity = abs(mean.rate) + abs(mean.hazard)
        # Capped, since a row this far into a tail is fitted to the last bit, and moving it further changes nothing.
        return np.fmin(sensitivity, 100) if mean.asymptotes[1] else sensitivity

    def residual(self, y: Value, mean: Mean) -> Value:
        return y * mean.complement - (1 - y) * mean.mu

    def pearson(self, y: Value, mean: Mean, alpha: Value) -> Value:
        residual = self.residual(y, mean)
        return times(residual, residual / self.signal_to_noise(mean, alpha))

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return -(y * mean.log_mu + (1 - y) * mean.log_complement)

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        def between() -> Value:
            residual = self.residual(y, mean)
            successes = divergence(y, mean.mu, residual, mean.log_mu)
            return successes + divergence(1 - y, mean.complement, -residual, mean.log_complement)

        return 2 * branch((y > 0) & (y < 1), between, lambda: np.where(y > 0, -mean.log_mu, -mean.log_complement))

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        def saturated() -> Value:
            errors = stirling_error(weight) - stirling_error(weight * y) - stirling_error(weight * (1 - y))
            return errors - np.log(weight * y * (1 - y)) / 2 - LOG_ROOT_TWO_PI

        return branch((y > 0) & (y < 1), saturated, lambda: 0.0)


@dataclass(frozen=True)
class PoissonDistribution(Distribution):
    """``V(mu) = mu``."""

    canonical: ClassVar[str | None] = "log"

    def initial_mean(self, y: Value, weight: Value) -> Value:
        return y + 0.5

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        return mean.mu

    def variance_terms(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        return 1.0, 1.0

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return mean.mu - y * mean.log_mu

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return 2 * divergence(y, mean.mu, y - mean.mu, mean.log_mu)

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return np.where(y > 0, -weight * (stirling_error_of_count(y) + log_unless_zero(y) / 2 + LOG_ROOT_TWO_PI), 0.0)


def _theta(alpha: Value) -> Value:
    """``1 / alpha``, kept finite so that the same formulas serve at alpha = 0, which is the Poisson family."""
    return 1 / np.fmax(alpha, 1e-100)


@dataclass(frozen=True)
class NegativeBinomialDistribution(PoissonDistribution):
    """``V(mu) = mu + alpha mu^2``."""

    canonical = None

    def _share(self, mean: Mean, alpha: Value) -> Value:
        """``mu / V(mu)``, the Poisson share of the variance."""
        return 1 / (1 + alpha * mean.mu)

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        return mean.mu * self._share(mean, alpha)

    def variance_terms(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        share = self._share(mean, alpha)
        return share, 2 - share

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return (y + _theta(alpha)) * np.log1p(mean.mu * np.fmax(alpha, 1e-100)) - y * mean.log_mu

    def loss_size(self, y: Value, mean: Mean, loss: Value) -> Value:
        return abs(loss) + abs(y * mean.log_mu)

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        theta, share = _theta(alpha), self._share(mean, alpha)
        ratio, residual = (1 + alpha * y) * share, (y - mean.mu) * share
        log_ratio = np.log(ratio)
        first = divergence(y, mean.mu * ratio, residual, mean.log_mu + log_ratio)
        return 2 * (first + theta * divergence(1.0, ratio, -residual / theta, log_ratio))

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        theta = _theta(alpha)
        errors = stirling_error(y + theta) - stirling_error(theta) - stirling_error_of_count(y)
        return np.where(y > 0, weight * (errors - log_unless_zero(y * (1 + alpha * y)) / 2 - LOG_ROOT_TWO_PI), 0.0)

    def alpha_score(self, y: Value, mean: Mean, alpha: Value) -> Value:
        """d loglik / d alpha, which tends to ``((y - mu)^2 - y) / 2`` as alpha tends to 0."""
        theta, share = _theta(alpha), self._share(mean, alpha)
        residual = (y - mean.mu) * share
        quadratic = residual * residual * log1p_remainder(residual * alpha, (1 + alpha * y) * share)
        return -quadratic - y / (2 + 2 * alpha * y) - theta * theta * (digamma_error(y + theta) - digamma_error(theta))


@dataclass(frozen=True)
class GammaDistribution(Distribution):
    """``V(mu) = mu^2``."""

    canonical, allows_zero, loglik_fits_dispersion = "inverse", False, True

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        return 1.0

    def variance_terms(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        return 1 / mean.mu, 2.0

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return y * (1 / mean.mu) + mean.log_mu

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        ratio = y / mean.mu
        return 2 * divergence(1.0, ratio, (mean.mu - y) / mean.mu, np.log(ratio))

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return -weight * np.log(y)

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        shape = weight / deviance
        return total + weight * (np.log(shape) / 2 - LOG_ROOT_TWO_PI - stirling_error(shape) - 0.5)


@dataclass(frozen=True)
class InverseGaussianDistribution(Distribution):
    """``V(mu) = mu^3``."""

    canonical, allows_zero, loglik_fits_dispersion = "inverse_squared", False, True

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        return 1 / mean.mu

    def variance_terms(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        return (1 / mean.mu) * (1 / mean.mu), 3.0

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        relative = (y - mean.mu) * (1 / mean.mu)
        return relative * relative / y

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return -1.5 * weight * np.log(y)

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        return total - weight * (np.log(2 * math.pi * deviance / weight) + 1) / 2


@dataclass(frozen=True)
class TweedieDistribution(Distribution):
    """``V(mu) = mu^power``."""

    power: float = 1.5

    def supports(self, y: Value) -> Value:
        return (y >= 0 if self.power < 2 else y > 0) & (y < np.inf)

    def initial_mean(self, y: Value, weight: Value) -> Value:
        return np.where(y == 0, 0.1, y)

    def signal_to_noise(self, mean: Mean, alpha: Value) -> Value:
        return np.exp((2 - self.power) * mean.log_mu)

    def _relative(self, y: Value, mean: Mean) -> Value:
        return np.where(y == 0, -1.0, (y - mean.mu) / mean.mu)

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        # Near powers 1 and 2 the short form below has large terms, whose rounding would hide the changes in the loss.
        if not 1.05 <= self.power <= 1.95:
            return super().loss(y, mean, alpha)
        return self.signal_to_noise(mean, alpha) * (
            1 / (2 - self.power) + (self._relative(y, mean) + 1) * (1 / (self.power - 1))
        )

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        gain = mean.rate * self.signal_to_noise(mean, alpha)
        score, expected = score_and_weight(self._relative(y, mean), mean.rate, gain)
        return Slopes(score, expected, expected - score * (mean.relative_curvature - self.power * mean.rate))

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        def positive() -> Value:
            log_ratio = np.log(mean.mu / y)
            a, b = (np.expm1(k * log_ratio) / k if k else log_ratio for k in (2 - self.power, 1 - self.power))
            return np.exp((2 - self.power) * np.log(y)) * (a - b)

        if self.power >= 2:
            return 2 * positive()
        return 2 * branch(y > 0, positive, lambda: self.signal_to_noise(mean, alpha) / (2 - self.power))
