"""The result of `glm`."""

from collections.abc import Callable, Iterable
from functools import cache
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import one_of
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.elementwise import elementwise
from gpuaurora._glm.distributions import NegativeBinomialDistribution
from gpuaurora._glm.state import Scheme, irls_schemas
from gpuaurora._layouts.row_matching import matches_rows
from gpuaurora._results.fields import field
from gpuaurora._results.fit import Fit
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array, ArrayLike


@cache
def _per_row(scheme: Scheme, kind: str) -> Callable[..., Value]:
    """A traced function of one row. `kind` is "weight", for its working weight, or a kind of residual."""
    family = scheme.distribution

    def of_row(eta: Value, y: Value, prior: Value, alpha: Value) -> Value:
        mean = scheme.link(eta)
        if kind == "weight":
            return np.where(prior == 0, 0.0, prior * family.slopes(mean.mu, mean, alpha).expected)
        residual = family.residual(y, mean)
        if kind == "response":
            return residual
        square = family.pearson(y, mean, alpha) if kind == "pearson" else family.deviance(y, mean, alpha)
        scaled = np.where(family.supports(y), np.copysign(np.sqrt(prior * abs(square)), residual), np.nan)
        return np.where(prior == 0, 0.0, scaled)

    return of_row


class GLMFit(Fit):
    """A batch of generalised linear fits, from `glm` or `fit`. At a given `dispersion`, every statistic is as in R.

    What `LinearFit` says of arrays, failed models and methods holds here too. W stands for the working weights.

    Attributes
    ----------
    family, link : str
        The names of the family and of the link.
    """

    family: str
    _scheme: Scheme
    _given_dispersion: float  # 1, unless the call gave another
    _may_penalise: bool  # whether the call asked for Firth's method

    @property
    def link(self) -> str:
        return self._scheme.link.name

    @property
    def _known_dispersion(self) -> bool:  # type: ignore[override]
        return self._scheme.knows_dispersion

    @property
    def _likelihood(self) -> str:  # type: ignore[override]
        power = getattr(self._scheme.distribution, "power", None)
        return f"{self.family}{'' if power is None else f' of power {power:g}'} with the {self.link} link"

    @property
    def _title(self) -> str:  # type: ignore[override]
        return f"Generalised linear model, {self._likelihood}"

    _scanned_fields = ("coef", "stderr", "aliased", "deviance", "dispersion", "loglik", "nobs", "rank", "status")

    @property
    def _has_theta(self) -> bool:
        return isinstance(self._scheme.distribution, NegativeBinomialDistribution)

    @property
    def _measures(self) -> tuple[str, ...]:  # type: ignore[override]
        theta = ("theta",) if self._has_theta else ()
        last = ("loglik", "aic", "n_iter", *["firth"] * self._may_penalise)
        return "nobs", "rank", "df_resid", "deviance", "null_deviance", "dispersion", *theta, *last

    def _of_iterate(self, name: str) -> Array:
        """A field of the final IRLS state (see _glm/state.py); NaN for models without a fit."""
        return self._unless_failed(self._stored["estimate"][..., getattr(irls_schemas(self._p).iterate, name)])

    @property
    def _sigma(self) -> Array:
        return self._xp.sqrt(self.dispersion)

    @property
    def _root_deviance(self) -> Array:
        return self._xp.sqrt(self.deviance)

    @property
    def _undefined(self) -> Array:
        return super()._undefined | (self._of_iterate("diverges") > 0)

    @property
    def _total_weight(self) -> Array:
        return self._stored["total weight"] if self._kept else self._of_iterate("weight")

    def _fingerprint(self) -> dict[str, Array]:
        return {"response mean": self._of_iterate("mean"), "total weight": self._total_weight}

    def _kept_arrays(self, names: Iterable[str]) -> dict[str, Array]:
        kept = super()._kept_arrays(names)
        if not (self._has_theta and "dispersion" in kept):
            return kept
        with self._backend.activate():  # for `moderate`
            return kept | {"response mean": self._of_iterate("mean")}

    def _must_match(self, other: Any) -> tuple[str, ...]:
        both_free = not self._has_theta or (self._scheme.estimates_theta and other._scheme.estimates_theta)
        return super()._must_match(other) + (() if both_free else ("theta",))

    @field
    def deviance(self) -> Array:
        """Twice the log-likelihood that a perfect fit would gain, at dispersion 1."""
        return self._of_iterate("deviance")

    @field
    def null_deviance(self) -> Array:
        """`deviance` of an intercept and the offset, at the same `theta`; of the offset if X spans no constant."""
        return self._of_iterate("null_deviance")

    @field
    def dispersion(self) -> Array:
        """What multiplies the family's variance: fixed, or Pearson's chi-squared over `df_resid`, as `glm` says."""
        return self._of_iterate("dispersion")

    @field
    def loglik(self) -> Array:
        """The log-likelihood, with all its constants. NaN for the quasi families, Tweedie's, and with a `halflife`."""
        exists = (self.nobs > self.rank) | self._scheme.distribution.known_dispersion
        return self._xp.where(exists & (not self._discounted), self._of_iterate("loglik"), np.nan)

    @field
    def aic(self) -> Array:
        """Akaike's criterion. It counts `rank` parameters, and 1 more for a variance or `theta` that `loglik` fits."""
        extra = self._scheme.estimates_theta or self._scheme.distribution.loglik_fits_dispersion
        return 2 * (self.rank + int(extra)) - 2 * self.loglik

    @field
    def theta(self) -> Array:
        """The negative binomial's shape; infinite if the data vary no more than Poisson's. NaN for other families."""
        return 1 / self._of_iterate("alpha") if self._has_theta else self._xp.full(self.shape, np.nan)

    @field
    def n_iter(self) -> Array:
        """The steps taken from the start, over every `theta` that was tried."""
        return self._unless_failed(self._of_iterate("n_iter"), 0).astype(np.int64)

    @field
    def firth(self) -> Array:
        """True where Firth's penalty was used. `deviance` and `loglik` are then at that estimate, unpenalised."""
        return self._xp.zeros(self.shape, bool)

    def _linear(self, X: Array, offset: ArrayLike | None, method: str) -> Array:
        """The linear predictor ``eta = X @ coef + offset``. `method` names the calling method."""
        if offset is None and self._scheme.has_offset:
            raise ValueError(f"the fit had an offset, so {method} needs one too: pass offset=, with zeros for none")
        linear = self._times_coef(X, exact=method != "predict")
        return linear if offset is None else linear + as_float64(self._along_rows(offset, "offset", X))

    def _map_rows(self, kind: str, X: Array, y: Array, weights: ArrayLike | None, eta: Array) -> Array:
        prior = 1.0 if weights is None else self._along_rows(weights, "weights", X)
        alpha = 1 / self.theta[..., None] if self._has_theta and kind != "response" else 0.0
        return elementwise(self._backend, _per_row(self._scheme, kind), eta, y, prior, alpha)

    @matches_rows
    def predict(
        self,
        X_new: ArrayLike,
        offset: ArrayLike | None = None,
        which: str = "mean",
        *,
        groups: ArrayLike | None = None,
        columns: ArrayLike | None = None,
        lag: int | None = None,
    ) -> Array:
        """The predictions, of shape ``(..., m)``.

        Parameters
        ----------
        X_new : (..., m, p) array
            Leading axes broadcast with the batch.
        offset : (..., m) array, optional
            Needed if the fit had an offset.
        which : {"mean", "linear"}
            The mean of the response, or the linear predictor.
        groups, columns, lag
            As for `LinearFit.predict`.
        """
        one_of("which", which, ("mean", "linear"))
        with self._backend.activate():
            eta = self._linear(self._design(X_new, "X_new"), offset, "predict")
            return eta if which == "linear" else elementwise(self._backend, self._scheme.link.inverse, eta)

    @matches_rows
    def residuals(
        self,
        X: ArrayLike,
        y: ArrayLike,
        kind: str = "response",
        *,
        weights: ArrayLike | None = None,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        columns: ArrayLike | None = None,
        lag: int | None = None,
    ) -> Array:
        """The residuals, of shape ``(..., n)``.

        Parameters
        ----------
        X, y : (..., n, p) and (..., n) arrays
            The rows that were fitted, or others.
        kind : {"response", "pearson", "deviance"}
            ``y - mu``, or the signed root of the row's part in Pearson's chi-squared or in the deviance.
        weights : (..., n) array, optional
            Needed if the fit had weights, unless `kind` is ``"response"``.
        offset : (..., n) array, optional
            Needed if the fit had an offset.
        groups, columns, lag
            As for `LinearFit.predict`.
        """
        one_of("kind", kind, ("response", "pearson", "deviance"))
        if kind != "response":
            self._need_weights(weights, "residuals")
        with self._backend.activate():
            X = self._design(X)
            return self._map_rows(kind, X, self._along_rows(y, "y", X), weights, self._linear(X, offset, "residuals"))

    @matches_rows
    def leverage(
        self,
        X: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        offset: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        columns: ArrayLike | None = None,
    ) -> Array:
        """The hat values, in the working weights, of shape ``(..., n)``.

        Parameters
        ----------
        X : (..., n, p) array
            The rows that were fitted.
        weights, offset : (..., n) arrays, optional
            Each is needed if the fit had it.
        groups, columns
            As for `LinearFit.predict`.
        """
        self._need("leverage")
        self._need_weights(weights, "leverage")
        with self._backend.activate():
            X = self._design(X)
            return self._leverage(X, self._map_rows("weight", X, 0.0, weights, self._linear(X, offset, "leverage")))
