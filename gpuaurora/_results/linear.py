"""The result of `lstsq`."""

import math
from collections.abc import Iterable

import numpy as np

from gpuaurora._layouts.row_matching import matches_rows
from gpuaurora._least_squares.records import schemas
from gpuaurora._results.fields import field
from gpuaurora._results.fit import Fit
from gpuaurora._types import Array, ArrayLike


class LinearFit(Fit):
    """A batch of least-squares fits, from `lstsq` or `fit`.

    Every array has the batch shape in front, and is worked out on first use, on the device that holds `coef`. A model
    that is ``TOO_FEW_ROWS`` or ``INVALID_DATA`` has rank 0 and NaN for every estimate. A fit keeps none of its inputs,
    so its methods take the rows again: as arrays, or as one frame if the fit came from a formula.
    """

    _title = "Linear least squares"
    _likelihood = "gaussian with the identity link"
    _scanned_fields = ("coef", "stderr", "aliased", "rss", "nobs", "rank", "status")
    _measures = ("nobs", "rank", "df_resid", "rss", "dispersion", "r2", "loglik", "aic")

    def _of_estimate(self, name: str) -> Array:
        """A field of the estimate record (see _least_squares/records.py); NaN for models without a fit."""
        return self._unless_failed(self._stored["estimate"][..., getattr(schemas(self._p).estimate, name)])

    def _given_df(self, values: Array) -> Array:
        """`values`, with NaN where there are no residual degrees of freedom."""
        return self._xp.where(self.df_resid > 0, values, np.nan)

    @property
    def _sigma(self) -> Array:
        if self._moderated:
            return self._xp.sqrt(self.dispersion)
        df = self.nobs - self.rank
        return self._xp.where(df > 0, self._root_deviance / self._xp.sqrt(df), np.nan)

    @property
    def _root_deviance(self) -> Array:
        return self._of_estimate("residual") if self._kept is None else self._xp.sqrt(self.rss)

    @property
    def _total_weight(self) -> Array:
        return self._of_factor("ones") ** 2

    @property
    def _uncentred(self) -> Array:
        """A mask of the models whose `r2` is uncentred, because X spans no constant. A fit with `keep` stores it."""
        stored = self._stored.get("uncentred")
        return self._whole((self._of_factor("constant") == 0) & ~self._failed) if stored is None else stored

    def _fingerprint(self) -> dict[str, Array]:
        return {"response norm": self._of_estimate("response")}

    def _kept_arrays(self, names: Iterable[str]) -> dict[str, Array]:
        kept = super()._kept_arrays(names)
        with self._backend.activate():
            return kept | {"uncentred": self._uncentred} if "r2" in kept else kept

    @field
    def rss(self) -> Array:
        """The weighted residual sum of squares; 0 for an exact fit."""
        return self._of_estimate("rss")

    @field
    def dispersion(self) -> Array:
        """The estimate of the error variance, ``rss / df_resid``, unless `moderate` or a `halflife` changes it."""
        return self._given_df(self.rss / (self._stored["divisor"] if self._discounted else self.df_resid))

    @field
    def r2(self) -> Array:
        """R squared: centred if the columns span a constant, else about 0. NaN if y has nothing to explain."""
        total = self._of_estimate("total")
        return self._xp.where(total > 0, self._xp.maximum(1 - (self._of_estimate("residual") / total) ** 2, 0), np.nan)

    @field
    def loglik(self) -> Array:
        """The Gaussian log-likelihood at its maximum, as R's ``logLik``. NaN with a `halflife`."""
        xp, nobs = self._xp, self._of_factor("nobs")
        per_row = 2 * xp.log(self._of_estimate("residual")) - xp.log(nobs) + math.log(2 * math.pi) + 1
        logs = np.nan if self._discounted else self._of_factor("log_weights")
        return self._given_df((logs - nobs * per_row) / 2)

    @field
    def aic(self) -> Array:
        """Akaike's criterion, ``2 (rank + 1) - 2 loglik``: the variance counts as a parameter, as does any `rho`."""
        return 2 * (self.rank + 1 + (self.errors == "ar1")) - 2 * self.loglik

    @field
    def rho(self) -> Array:
        """The correlation of adjacent rows' errors, by REML, if `errors` is ``"ar1"``; otherwise 0."""
        return self._xp.zeros(self.shape)

    @matches_rows
    def predict(
        self,
        X_new: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        columns: ArrayLike | None = None,
        lag: int | None = None,
    ) -> Array:
        """The predictions ``X_new @ coef``, of shape ``(..., m)``. They are NaN for rows that are not estimable.

        Parameters
        ----------
        X_new : (..., m, p) array
            Leading axes broadcast with the batch. For a fit over `Rolling`, row i goes with window i.
        groups : (m,) array, optional
            For a fit over `Groups`, the label of each row. By default the rows are those that were fitted.
        columns : (B, m) array, optional
            For a fit over `Scan`, each model's scanned column at these rows.
        lag : int, optional
            For a fit over `Rolling`, each row goes with the window that ended this many rows before it, in its group.
        """
        with self._backend.activate():
            return self._times_coef(self._design(X_new, "X_new"), exact=False)

    @matches_rows
    def residuals(
        self,
        X: ArrayLike,
        y: ArrayLike,
        *,
        groups: ArrayLike | None = None,
        columns: ArrayLike | None = None,
        lag: int | None = None,
    ) -> Array:
        """``y - X @ coef``, unweighted and without cancellation, of shape ``(..., n)``.

        Parameters
        ----------
        X, y : (..., n, p) and (..., n) arrays
            The rows that were fitted, or others. A row with a NaN gives NaN.
        groups, columns, lag
            As for `LinearFit.predict`.
        """
        with self._backend.activate():
            X = self._design(X)
            low = None if self._kept else self._stored["estimate"][..., schemas(self._p).estimate.low]
            return self._times_coef(X, low=low, minus_from=self._along_rows(y, "y", X))

    @matches_rows
    def leverage(
        self,
        X: ArrayLike,
        weights: ArrayLike | None = None,
        *,
        groups: ArrayLike | None = None,
        columns: ArrayLike | None = None,
    ) -> Array:
        """The hat values ``w x' cov_unscaled x``, of shape ``(..., n)``.

        Parameters
        ----------
        X : (..., n, p) array
            The rows that were fitted.
        weights : (..., n) array, optional
            Needed if the fit had weights.
        groups, columns
            As for `LinearFit.predict`.
        """
        self._need("leverage")
        if self.errors == "ar1":
            raise ValueError(
                'with errors="ar1" a fitted value depends on a row\'s neighbours too, so it has no leverage'
            )
        self._need_weights(weights, "leverage")
        with self._backend.activate():
            X = self._design(X)
            return self._leverage(X, self._along_rows(weights, "weights", X))
