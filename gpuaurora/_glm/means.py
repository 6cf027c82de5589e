"""The links: the mean mu at a linear predictor eta, with the derivatives and logarithms that the families need.

All are traced, so they run on arrays and are printed for the kernels. A quantity has its own formula wherever forming
it from the others would lose accuracy in the tails.

A new link defines `name`, `asymptotes`, `mu`, `slope`, `relative_curvature`, `link` and `derivative`. If mu tends to 0
or 1, it also defines `complement`, `log_mu`, `log_complement`, `rate` and `hazard`, which must stay finite where mu
rounds to 0 or 1. The defaults do not.
"""

import math

import numpy as np
from scipy.special import erfcx, ndtri

from gpuaurora._trace.tracer import Value, branch, lazy


class Mean:
    """The inverse link, evaluated at `eta`."""

    name: str
    asymptotes = (0, 0)  # the signs of the infinite eta at which mu tends to 0 and to 1; 0 where it never does
    bounded_below = False  # whether a positive mean needs a positive eta

    mu: Value
    slope: Value  # d mu / d eta
    relative_curvature: Value  # mu'' / mu', with derivatives in eta

    def __init__(self, eta: Value) -> None:
        self.eta = eta

    @staticmethod
    def link(mu: Value) -> Value:
        """``eta = g(mu)``."""
        raise NotImplementedError

    @classmethod
    def inverse(cls, eta: Value) -> Value:
        return cls(eta).mu

    @staticmethod
    def derivative(mu: Value) -> Value:
        """d eta / d mu."""
        raise NotImplementedError

    @lazy
    def defined(self) -> Value:
        """Whether eta is in the domain of the inverse link."""
        return np.isfinite(self.eta)

    @lazy
    def positive(self) -> Value:
        """Whether mu is above 0, even if it underflows."""
        return self.defined if self.asymptotes[0] < 0 else self.defined & (self.mu > 0)

    @lazy
    def proportion(self) -> Value:
        """Whether mu is between 0 and 1."""
        return self.positive if self.asymptotes[1] else self.positive & (self.complement > 0)

    @lazy
    def complement(self) -> Value:
        return 1 - self.mu

    @lazy
    def log_mu(self) -> Value:
        return np.log(self.mu)

    @lazy
    def log_complement(self) -> Value:
        return np.log1p(-self.mu)

    @lazy
    def rate(self) -> Value:
        """d log(mu) / d eta."""
        return self.slope / self.mu

    @lazy
    def hazard(self) -> Value:
        """-d log(1 - mu) / d eta."""
        return self.slope / self.complement


class IdentityMean(Mean):
    name, bounded_below = "identity", True
    slope, relative_curvature = 1.0, 0.0

    @lazy
    def mu(self) -> Value:
        return self.eta

    @staticmethod
    def link(mu: Value) -> Value:
        return mu

    @staticmethod
    def derivative(mu: Value) -> Value:
        return np.where(np.isnan(mu), np.nan, 1.0)


class LogMean(Mean):
    name, asymptotes = "log", (-1, 0)
    relative_curvature, rate = 1.0, 1.0  # type: ignore[assignment]

    @lazy
    def mu(self) -> Value:
        return np.exp(self.eta)

    @lazy
    def slope(self) -> Value:
        return self.mu

    @lazy
    def complement(self) -> Value:
        return -np.expm1(self.eta)

    @lazy
    def log_mu(self) -> Value:
        return self.eta

    @lazy
    def log_complement(self) -> Value:
        return branch(self.eta < -1, lambda: np.log1p(-self.mu), lambda: np.log(self.complement))

    @staticmethod
    def link(mu: Value) -> Value:
        return np.log(mu)

    @staticmethod
    def derivative(mu: Value) -> Value:
        return 1 / mu


class InverseMean(Mean):
    name, asymptotes, bounded_below = "inverse", (1, 0), True

    @lazy
    def mu(self) -> Value:
        return 1 / self.eta

    @lazy
    def slope(self) -> Value:
        return -self.mu * self.mu

    @lazy
    def rate(self) -> Value:
        return -self.mu

    @lazy
    def relative_curvature(self) -> Value:
        return -2 * self.mu

    @staticmethod
    def link(mu: Value) -> Value:
        return 1 / mu

    @staticmethod
    def derivative(mu: Value) -> Value:
        return -(1 / mu) * (1 / mu)


class InverseSquaredMean(Mean):
    name, asymptotes, bounded_below = "inverse_squared", (1, 0), True

    @lazy
    def mu(self) -> Value:
        return 1 / np.sqrt(self.eta)

    @lazy
    def rate(self) -> Value:
        return -0.5 * self.mu * self.mu

    @lazy
    def slope(self) -> Value:
        return self.rate * self.mu

    @lazy
    def relative_curvature(self) -> Value:
        return 3 * self.rate

    @staticmethod
    def link(mu: Value) -> Value:
        return (1 / mu) * (1 / mu)

    @staticmethod
    def derivative(mu: Value) -> Value:
        return -2 * (1 / mu) * (1 / mu) * (1 / mu)


class SqrtMean(Mean):
    name, bounded_below = "sqrt", True

    @lazy
    def defined(self) -> Value:
        return self.eta > 0

    @lazy
    def mu(self) -> Value:
        return self.eta * self.eta

    @lazy
    def slope(self) -> Value:
        return 2 * self.eta

    @lazy
    def relative_curvature(self) -> Value:
        return 1 / self.eta

    @lazy
    def rate(self) -> Value:
        return 2 * self.relative_curvature

    @staticmethod
    def link(mu: Value) -> Value:
        return np.sqrt(mu)

    @staticmethod
    def derivative(mu: Value) -> Value:
        return 0.5 / np.sqrt(mu)


class SymmetricMean(Mean):
    """mu is the distribution function of a symmetric density. It is computed from the smaller tail, for accuracy."""

    asymptotes = (-1, 1)
    tail: Value  # min(mu, 1 - mu)

    @lazy
    def bulk(self) -> Value:
        return 1 - self.tail

    @lazy
    def log_tail(self) -> Value:
        return np.log(self.tail)

    @lazy
    def log_bulk(self) -> Value:
        return np.log1p(-self.tail)

    @lazy
    def upper(self) -> Value:
        return self.eta > 0

    @lazy
    def mu(self) -> Value:
        return np.where(self.upper, self.bulk, self.tail)

    @lazy
    def complement(self) -> Value:
        return np.where(self.upper, self.tail, self.bulk)

    @lazy
    def log_mu(self) -> Value:
        return np.where(self.upper, self.log_bulk, self.log_tail)

    @lazy
    def log_complement(self) -> Value:
        return np.where(self.upper, self.log_tail, self.log_bulk)


class LogitMean(SymmetricMean):
    name = "logit"

    @lazy
    def odds(self) -> Value:
        return np.exp(-abs(self.eta))

    @lazy
    def bulk(self) -> Value:
        return 1 / (1 + self.odds)

    @lazy
    def tail(self) -> Value:
        return self.odds * self.bulk

    @lazy
    def log_bulk(self) -> Value:
        return -np.log1p(self.odds)

    @lazy
    def log_tail(self) -> Value:
        return self.log_bulk - abs(self.eta)

    @lazy
    def slope(self) -> Value:
        return self.tail * self.bulk

    @lazy
    def rate(self) -> Value:
        return self.complement

    @lazy
    def hazard(self) -> Value:
        return self.mu

    @lazy
    def relative_curvature(self) -> Value:
        return self.complement - self.mu

    @staticmethod
    def link(mu: Value) -> Value:
        return branch(abs(mu - 0.5) < 0.25, lambda: np.log1p((2 * mu - 1) / (1 - mu)), lambda: np.log(mu / (1 - mu)))

    @staticmethod
    def derivative(mu: Value) -> Value:
        return 1 / (mu * (1 - mu))


class ProbitMean(SymmetricMean):
    name = "probit"

    @lazy
    def mills(self) -> Value:
        """Mills's ratio: the tail probability over the density."""
        return erfcx(abs(self.eta) * math.sqrt(0.5)) * math.sqrt(math.pi / 2)

    @lazy
    def slope(self) -> Value:
        return np.exp(-0.5 * self.eta * self.eta) * (1 / math.sqrt(2 * math.pi))

    @lazy
    def tail(self) -> Value:
        return self.mills * self.slope

    @lazy
    def log_tail(self) -> Value:
        return np.log(self.mills * (1 / math.sqrt(2 * math.pi))) - 0.5 * self.eta * self.eta

    @lazy
    def rate(self) -> Value:
        return np.where(self.upper, self.slope / self.bulk, 1 / self.mills)

    @lazy
    def hazard(self) -> Value:
        return np.where(self.upper, 1 / self.mills, self.slope / self.bulk)

    @lazy
    def relative_curvature(self) -> Value:
        return -self.eta

    @staticmethod
    def link(mu: Value) -> Value:
        return ndtri(mu)

    @staticmethod
    def derivative(mu: Value) -> Value:
        return 1 / ProbitMean(ndtri(mu)).slope


class CauchitMean(SymmetricMean):
    name = "cauchit"

    @lazy
    def tail(self) -> Value:
        return np.arctan2(1.0, abs(self.eta)) * (1 / math.pi)

    @lazy
    def slope(self) -> Value:
        return (1 / math.pi) / (1 + self.eta * self.eta)

    @lazy
    def relative_curvature(self) -> Value:
        return -2 * math.pi * self.eta * self.slope

    @staticmethod
    def link(mu: Value) -> Value:
        tail = np.where(mu > 0.5, 1 - mu, mu)
        outer = np.where(tail < 0, np.nan, np.copysign(1 / np.tan(math.pi * tail), mu - 0.5))
        return np.where(tail < 0.25, outer, np.tan(math.pi * (mu - 0.5)))

    @staticmethod
    def derivative(mu: Value) -> Value:
        return 1 / CauchitMean(CauchitMean.link(mu)).slope


class CLogLogMean(Mean):
    name, asymptotes = "cloglog", (-1, 1)

    @lazy
    def hazard(self) -> Value:
        # mu rounds to 1 and its complement to 0 long before eta = 600. The cap keeps `slope` from being inf * 0.
        return np.exp(np.where(self.eta > 600, 600.0, self.eta))

    @lazy
    def mu(self) -> Value:
        return -np.expm1(-self.hazard)

    @lazy
    def complement(self) -> Value:
        return np.exp(-self.hazard)

    @lazy
    def log_mu(self) -> Value:
        return branch(
            self.eta > 0,
            lambda: np.log1p(-self.complement),
            lambda: np.where(self.eta < -40, self.eta, np.log(self.mu)),  # there exp(eta) < EPS
        )

    @lazy
    def log_complement(self) -> Value:
        return -self.hazard

    @lazy
    def slope(self) -> Value:
        return self.hazard * self.complement

    @lazy
    def rate(self) -> Value:
        return np.where(self.eta < -40, 1.0, self.slope / self.mu)

    @lazy
    def relative_curvature(self) -> Value:
        return 1 - self.hazard

    @staticmethod
    def link(mu: Value) -> Value:
        return np.log(-np.log1p(-mu))

    @staticmethod
    def derivative(mu: Value) -> Value:
        return np.where(mu == 1, np.inf, -1 / ((1 - mu) * np.log1p(-mu)))
