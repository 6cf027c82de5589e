"""Link functions, which tie a row's mean `mu` to its linear predictor `eta`.

Their methods take numbers or any library's arrays, and return float64 of the same kind. Nothing is clipped: the
ends of a range give infinities, and values beyond them NaN.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import ClassVar

from gpuaurora._batch.arguments import as_array
from gpuaurora._device.choice import destination_of
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm import means
from gpuaurora._interop.boundary import any_library
from gpuaurora._types import Array, ArrayLike

__all__ = ["CLogLog", "Cauchit", "Identity", "Inverse", "InverseSquared", "Link", "Log", "Logit", "Probit", "Sqrt"]


def _apply(function: Callable[[Array], Array], values: ArrayLike, name: str) -> Array:
    values = as_array(values, name)
    backend = destination_of([values])
    with backend.activate():
        return elementwise(backend, function, values)[()]


@dataclass(frozen=True)
class Link:
    """The base of the links that `gpuaurora.glm` takes. For a link of your own, use `gpuaurora.optimization.irls`.

    Examples
    --------
    >>> import gpuaurora as ga
    >>> ga.links.Logit().inverse([0, float("inf")])
    array([0.5, 1. ])
    """

    _mean: ClassVar[type[means.Mean]]

    @property
    def name(self) -> str:
        """The name by which `gpuaurora.glm` also takes it, such as ``"logit"``."""
        return self._mean.name

    @any_library
    def link(self, mu: ArrayLike) -> Array:
        """The linear predictor at the means `mu`."""
        return _apply(self._mean.link, mu, "mu")

    @any_library
    def inverse(self, eta: ArrayLike) -> Array:
        """The mean at the linear predictors `eta`."""
        return _apply(self._mean.inverse, eta, "eta")

    @any_library
    def derivative(self, mu: ArrayLike) -> Array:
        """d eta / d mu, at the means `mu`."""
        return _apply(self._mean.derivative, mu, "mu")


class Identity(Link):
    """``eta = mu``."""

    _mean = means.IdentityMean


class Log(Link):
    """``eta = log(mu)``."""

    _mean = means.LogMean


class Logit(Link):
    """``eta = log(mu / (1 - mu))``."""

    _mean = means.LogitMean


class Probit(Link):
    """`eta` is the normal quantile of `mu`."""

    _mean = means.ProbitMean


class CLogLog(Link):
    """``eta = log(-log(1 - mu))``."""

    _mean = means.CLogLogMean


class Cauchit(Link):
    """`eta` is the Cauchy quantile of `mu`."""

    _mean = means.CauchitMean


class Inverse(Link):
    """``eta = 1 / mu``."""

    _mean = means.InverseMean


class InverseSquared(Link):
    """``eta = 1 / mu^2``."""

    _mean = means.InverseSquaredMean


class Sqrt(Link):
    """``eta = sqrt(mu)``."""

    _mean = means.SqrtMean
