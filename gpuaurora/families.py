"""The families of `gpuaurora.glm`: how a row's variance depends on its mean."""

import numbers
from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from gpuaurora._batch.arguments import as_array
from gpuaurora._batch.lazy import dask_array
from gpuaurora._glm import distributions
from gpuaurora._interop.boundary import Carrier, built_from_any_library
from gpuaurora._types import ArrayLike

__all__ = [
    "Binomial",
    "Family",
    "Gamma",
    "Gaussian",
    "InverseGaussian",
    "NegativeBinomial",
    "Poisson",
    "QuasiBinomial",
    "QuasiPoisson",
    "Tweedie",
]


@dataclass(frozen=True, eq=False)
class Family:
    """The base of the families that `gpuaurora.glm` takes. For a variance of your own, use `optimization.irls`.

    Attributes
    ----------
    name : str
        What a fit reports as its `family`.
    default_link : str
        The name of the link that is used if none is given.
    """

    name: ClassVar[str]
    default_link: ClassVar[str]
    _formulas: ClassVar[distributions.Distribution]

    @property
    def _distribution(self) -> distributions.Distribution:
        return self._formulas


class Gaussian(Family):
    """Constant variance, with an estimated dispersion. The default link is the identity."""

    name, default_link, _formulas = "gaussian", "identity", distributions.GaussianDistribution()


class Binomial(Family):
    """Variance ``mu (1 - mu)``. y is a proportion, and its weight the number of trials. The default link is logit."""

    name, default_link, _formulas = "binomial", "logit", distributions.BinomialDistribution(known_dispersion=True)


class QuasiBinomial(Family):
    """The binomial, with an estimated dispersion and no likelihood."""

    name, default_link, _formulas = "quasibinomial", "logit", distributions.BinomialDistribution()


class Poisson(Family):
    """Variance ``mu``, for ``y >= 0``. The default link is log."""

    name, default_link, _formulas = "poisson", "log", distributions.PoissonDistribution(known_dispersion=True)


class QuasiPoisson(Family):
    """Poisson's, with an estimated dispersion and no likelihood."""

    name, default_link, _formulas = "quasipoisson", "log", distributions.PoissonDistribution()


class Gamma(Family):
    """Variance ``mu^2``, for ``y > 0``, with an estimated dispersion. The default link is the inverse."""

    name, default_link, _formulas = "gamma", "inverse", distributions.GammaDistribution()


class InverseGaussian(Family):
    """Variance ``mu^3``, for ``y > 0``, with an estimated dispersion. The default link is the inverse square."""

    name, default_link, _formulas = "inverse_gaussian", "inverse_squared", distributions.InverseGaussianDistribution()


@built_from_any_library
@dataclass(frozen=True, eq=False)
class NegativeBinomial(Family, Carrier):
    """Variance ``mu + mu^2 / theta``, for ``y >= 0``. The default link is log.

    Parameters
    ----------
    theta : number or (...) array, optional
        Positive, for all the models or for each; infinity gives Poisson's. By default each model's is estimated by
        maximum likelihood.
    """

    theta: ArrayLike | None = None
    _shown = ("theta",)
    name, default_link, _formulas = (
        "negative_binomial",
        "log",
        distributions.NegativeBinomialDistribution(known_dispersion=True),
    )
    _lazy_input = "theta"

    def __post_init__(self) -> None:
        if self.theta is None or dask_array(self.theta) is not None:
            return
        if (theta := as_array(self.theta, "theta")).ndim == 0 and not theta > 0:
            raise ValueError(f"theta must be positive, not {self.theta!r}")


@dataclass(frozen=True, eq=False)
class Tweedie(Family):
    """Variance ``mu^power``, with an estimated dispersion and no likelihood. The default link is log.

    Parameters
    ----------
    power : float
        At least 1. y may be 0 if it is under 2, and must otherwise be positive.
    """

    power: float = 1.5
    name, default_link = "tweedie", "log"

    def __post_init__(self) -> None:
        if not isinstance(self.power, numbers.Real) or not 1 <= self.power < np.inf:
            raise ValueError(f'power must be a number of at least 1, not {self.power!r}; for 0, use "gaussian"')

    @property
    def _distribution(self) -> distributions.Distribution:
        return distributions.TweedieDistribution(power=float(self.power))
