"""The distribution of a row in each family, at weight 1. All of this is traced.

`alpha` is the negative binomial's ``1 / theta``; the others ignore it.
"""

import math
from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import numpy as np

from gpuaurora._glm.means import Mean
from gpuaurora._trace.special import LOG_ROOT_TWO_PI, digamma_error, divergence, log1p_remainder, stirling_error, times
from gpuaurora._trace.tracer import Value, branch


class Slopes(NamedTuple):
    """Of the log-likelihood, in eta."""

    score: Value
    expected: Value  # information
    observed: Value


@dataclass(frozen=True)
class Distribution:
    """The defaults suit a positive mean whose variance is ``mu^2 / signal``."""

    known_dispersion: bool = False
    canonical: ClassVar[str | None] = None  # the link for which observed and expected information agree
    allows_zero: ClassVar[bool] = True

    def supports(self, y: Value) -> Value:
        return (y >= 0 if self.allows_zero else y > 0) & (y < np.inf)

    def admits(self, mean: Mean) -> Value:
        return mean.positive

    def inward(self, link: type[Mean]) -> int:
        """The direction in which eta makes an invalid mean valid, or 0."""
        return int(link.bounded_below)

    def side(self, y: Value, link: type[Mean]) -> Value:
        """The sign of the infinite eta at which this row would be fitted perfectly, or 0."""
        return np.where(y == 0, link.ends[0], 0.0)

    def guess(self, y: Value, weight: Value) -> Value:
        """A valid mean near y."""
        return y

    def signal(self, mean: Mean, alpha: Value) -> Value:
        """``mu^2 / variance``."""
        raise NotImplementedError

    def tilt(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        """``mu / variance``, and ``d log(variance) / d log(mu)``."""
        raise NotImplementedError

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        precision, power = self.tilt(mean, alpha)
        gain = mean.rate * precision
        score, expected = (y - mean.mu) * gain, mean.slope * gain
        return Slopes(score, expected, expected - score * (mean.bend - power * mean.rate))

    def pull(self, mean: Mean) -> Value:
        """How fast the mean moves with eta, relative to its distance from the edge of its range."""
        return abs(mean.rate)

    def residual(self, y: Value, mean: Mean) -> Value:
        return y - mean.mu

    def pearson(self, y: Value, mean: Mean, alpha: Value) -> Value:
        """The squared Pearson residual."""
        relative = np.where(y == 0, 1.0, (y - mean.mu) / mean.mu)
        return relative * relative * self.signal(mean, alpha)

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        raise NotImplementedError

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        """Half the deviance, up to a term without the mean. A family may have a cheaper form."""
        return self.deviance(y, mean, alpha) / 2

    def loss_size(self, y: Value, mean: Mean, loss: Value) -> Value:
        """The size of the terms of `loss`, which sets its rounding."""
        return abs(loss)

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        """This weighted row's part in the `total` that `loglik` takes."""
        return 0.0

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        """As R defines it; NaN where there is no likelihood."""
        return total - deviance / 2 if self.known_dispersion else np.nan


@dataclass(frozen=True)
class Normal(Distribution):
    canonical = "identity"

    def supports(self, y: Value) -> Value:
        return np.isfinite(y)

    def admits(self, mean: Mean) -> Value:
        return mean.defined

    def side(self, y: Value, link: type[Mean]) -> Value:
        return np.where(y <= 0 if link.ends[0] < 0 else y == 0, link.ends[0], 0.0)

    def signal(self, mean: Mean, alpha: Value) -> Value:
        return mean.mu * mean.mu

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        score, expected = (y - mean.mu) * mean.slope, mean.slope * mean.slope
        return Slopes(score, expected, expected - score * mean.bend)

    def pearson(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return (y - mean.mu) * (y - mean.mu)

    deviance = pearson

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return np.log(weight) / 2

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        return total - nobs * (np.log(2 * math.pi * deviance / nobs) + 1) / 2


@dataclass(frozen=True)
class Proportion(Distribution):
    """The binomial's: y is a proportion, and its weight the trials."""

    canonical = "logit"

    def supports(self, y: Value) -> Value:
        return (y >= 0) & (y <= 1)

    def admits(self, mean: Mean) -> Value:
        return mean.proportion

    def inward(self, link: type[Mean]) -> int:
        return -1 if link.ends == (-1, 0) else link.ends[0] > 0

    def side(self, y: Value, link: type[Mean]) -> Value:
        return np.where(y == 0, link.ends[0], np.where(y == 1, link.ends[1], 0.0))

    def guess(self, y: Value, weight: Value) -> Value:
        # A single trial gets a logit of 2, which makes the start Newton's first step from zero.
        trials = np.fmin(np.fmax(weight, 1), 1e12)
        return (trials * y + 0.157) / (trials + 0.314)

    def signal(self, mean: Mean, alpha: Value) -> Value:
        """About the smaller of ``mu^2 / variance`` and the same for ``1 - mu``."""
        return mean.mu * mean.complement

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        up, down = y * mean.rate, (1 - y) * mean.hazard
        observed = up * (mean.rate - mean.bend) + down * (mean.hazard + mean.bend)
        return Slopes(up - down, mean.rate * mean.hazard, observed)

    def pull(self, mean: Mean) -> Value:
        pull = abs(mean.rate) + abs(mean.hazard)
        # A row beyond this is fitted to the last bit, and a step that moves it further changes nothing.
        return np.fmin(pull, 100) if mean.ends[1] else pull

    def residual(self, y: Value, mean: Mean) -> Value:
        return y * mean.complement - (1 - y) * mean.mu

    def pearson(self, y: Value, mean: Mean, alpha: Value) -> Value:
        residual = self.residual(y, mean)
        return times(residual, residual / self.signal(mean, alpha))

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
class Count(Distribution):
    """Poisson's."""

    canonical: ClassVar[str | None] = "log"

    def guess(self, y: Value, weight: Value) -> Value:
        return y + 0.5

    def signal(self, mean: Mean, alpha: Value) -> Value:
        return mean.mu

    def tilt(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        return 1.0, 1.0

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return mean.mu - y * mean.log_mu

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        return 2 * divergence(y, mean.mu, y - mean.mu, mean.log_mu)

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return branch(y > 0, lambda: -weight * (stirling_error(y) + np.log(y) / 2 + LOG_ROOT_TWO_PI), lambda: 0.0)


def _theta(alpha: Value) -> Value:
    """Finite even for Poisson data, so that one set of formulas serves; they do not cancel."""
    return 1 / np.fmax(alpha, 1e-100)


@dataclass(frozen=True)
class OverdispersedCount(Count):
    """The negative binomial's, of variance ``mu + alpha mu^2``."""

    canonical = None

    def _share(self, mean: Mean, alpha: Value) -> Value:
        """The part of the variance that is Poisson's."""
        return 1 / (1 + alpha * mean.mu)

    def signal(self, mean: Mean, alpha: Value) -> Value:
        return mean.mu * self._share(mean, alpha)

    def tilt(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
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
        def saturated() -> Value:
            theta = _theta(alpha)
            errors = stirling_error(y + theta) - stirling_error(theta) - stirling_error(y)
            return weight * (errors - np.log(y * (1 + alpha * y)) / 2 - LOG_ROOT_TWO_PI)

        return branch(y > 0, saturated, lambda: 0.0)

    def alpha_score(self, y: Value, mean: Mean, alpha: Value) -> Value:
        """d loglik / d alpha, which tends to ``((y - mu)^2 - y) / 2``."""
        theta, share = _theta(alpha), self._share(mean, alpha)
        residual = (y - mean.mu) * share
        unscaled_stderr = residual * residual * log1p_remainder(residual * alpha, (1 + alpha * y) * share)
        return (
            -unscaled_stderr
            - y / (2 + 2 * alpha * y)
            - theta * theta * (digamma_error(y + theta) - digamma_error(theta))
        )


@dataclass(frozen=True)
class Waiting(Distribution):
    """The gamma's."""

    canonical, allows_zero = "inverse", False

    def signal(self, mean: Mean, alpha: Value) -> Value:
        return 1.0

    def tilt(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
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
class Passage(Distribution):
    """The inverse Gaussian's."""

    canonical, allows_zero = "inverse_squared", False

    def signal(self, mean: Mean, alpha: Value) -> Value:
        return 1 / mean.mu

    def tilt(self, mean: Mean, alpha: Value) -> tuple[Value, Value]:
        return (1 / mean.mu) * (1 / mean.mu), 3.0

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        relative = (y - mean.mu) * (1 / mean.mu)
        return relative * relative / y

    def constant(self, y: Value, weight: Value, alpha: Value) -> Value:
        return -1.5 * weight * np.log(y)

    def loglik(self, deviance: Value, total: Value, nobs: Value, weight: Value) -> Value:
        return total - weight * (np.log(2 * math.pi * deviance / weight) + 1) / 2


@dataclass(frozen=True)
class PowerVariance(Distribution):
    """Tweedie's, of variance ``mu^power``."""

    power: float = 1.5

    def supports(self, y: Value) -> Value:
        return (y >= 0 if self.power < 2 else y > 0) & (y < np.inf)

    def guess(self, y: Value, weight: Value) -> Value:
        return np.where(y == 0, 0.1, y)

    def signal(self, mean: Mean, alpha: Value) -> Value:
        return np.exp((2 - self.power) * mean.log_mu)

    def _relative(self, y: Value, mean: Mean) -> Value:
        return np.where(y == 0, -1.0, (y - mean.mu) / mean.mu)

    def loss(self, y: Value, mean: Mean, alpha: Value) -> Value:
        if not 1.05 <= self.power <= 1.95:  # where the terms that the deviance leaves out would hide its changes
            return super().loss(y, mean, alpha)
        return self.signal(mean, alpha) * (
            1 / (2 - self.power) + (self._relative(y, mean) + 1) * (1 / (self.power - 1))
        )

    def slopes(self, y: Value, mean: Mean, alpha: Value) -> Slopes:
        gain = mean.rate * self.signal(mean, alpha)
        score, expected = gain * self._relative(y, mean), gain * mean.rate
        return Slopes(score, expected, expected - score * (mean.bend - self.power * mean.rate))

    def deviance(self, y: Value, mean: Mean, alpha: Value) -> Value:
        def positive() -> Value:
            log_ratio = np.log(mean.mu / y)
            a, b = (np.expm1(k * log_ratio) / k if k else log_ratio for k in (2 - self.power, 1 - self.power))
            return np.exp((2 - self.power) * np.log(y)) * (a - b)

        if self.power >= 2:
            return 2 * positive()
        return 2 * branch(y > 0, positive, lambda: self.signal(mean, alpha) / (2 - self.power))
