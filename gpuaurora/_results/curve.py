"""The result of `curve_fit`."""

from collections.abc import Iterable
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import broadcast_batch, is_sparse, one_of
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.predictors import is_several, predictor_names, spread
from gpuaurora._curves.columns import as_columns, check_rows, without_labels
from gpuaurora._curves.state import BOUNDED, FREE_COV_ROOT, FREE_INVERSE, Curve, Data
from gpuaurora._curves.tangent import WorkingRow, model_inputs
from gpuaurora._curves.twins import differentiated
from gpuaurora._device.elementwise import elementwise
from gpuaurora._interop.boundary import any_library
from gpuaurora._layouts.row_matching import ByGroup, matches_rows
from gpuaurora._least_squares.records import unpack_triangle
from gpuaurora._linalg.products import leverage
from gpuaurora._results.fields import field
from gpuaurora._results.fit import Fit
from gpuaurora._types import Array, ArrayLike, Shape


class CurveFit(Fit):
    """A batch of nonlinear fits, from `curve_fit`. Its statistics are those of R's ``nls``, from the tangent plane.

    What `LinearFit` says of arrays, failed models and methods holds here too, with the Jacobian at `coef` in place of
    X. A parameter at a bound counts as fixed: it is not in `rank`, and its `stderr` is NaN. But in `aic`, in
    `lr_test` and in the errors of the curve, only equal bounds fix a parameter.

    Attributes
    ----------
    family : str
        ``"gaussian"`` or ``"poisson"``.
    """

    family: str
    _curve: Curve
    _terms_are = "parameters"

    @property
    def _width(self) -> int:
        return self._curve.formula.predictors

    @property
    def _known_dispersion(self) -> bool:  # type: ignore[override]
        return self.family == "poisson"

    @property
    def _likelihood(self) -> str:  # type: ignore[override]
        return f"{self.family} with the identity link"

    @property
    def _title(self) -> str:  # type: ignore[override]
        return "Nonlinear Poisson regression" if self._known_dispersion else "Nonlinear least squares"

    @property
    def _measures(self) -> tuple[str, ...]:  # type: ignore[override]
        misfit = ("deviance",) if self._known_dispersion else ("rss", "dispersion")
        return "nobs", "rank", "df_resid", *misfit, "loglik", "aic", "n_iter"

    def _of_data(self, name: str) -> Array:
        return self._unless_failed(self._stored["data"][..., Data._fields.index(name)])

    def _kept_arrays(self, names: Iterable[str]) -> dict[str, Array]:
        kept = super()._kept_arrays(names)
        return kept | {BOUNDED: self._stored[BOUNDED]} if "rank" in kept else kept

    @property
    def _n_estimated(self) -> Array:
        """`rank`, and the parameters that ended at a bound but were free to leave it."""
        return self.rank + self._stored[BOUNDED]

    @property
    def _sigma(self) -> Array:
        return self._xp.sqrt(self.dispersion if self._has("dispersion") else self._estimated_dispersion)

    @property
    def _estimated_dispersion(self) -> Array:
        df = self.nobs - self.rank
        if self._known_dispersion:
            return 1 + 0 * self.deviance
        return self._root_deviance**2 / self._xp.where(df > 0, df, np.nan)

    @property
    def _root_deviance(self) -> Array:
        return self._xp.sqrt(self.deviance if self._has("deviance") or self._known_dispersion else self.rss)

    @property
    def _total_weight(self) -> Array:
        return self._of_data("total_weight")

    @property
    def _undefined(self) -> Array:
        return super()._undefined | self.aliased

    def _square(self, root: Array, undefined: Array) -> Array:
        return super()._square(root, undefined | self.aliased)

    @field
    def at_bound(self) -> Array:
        """``(..., p)``: true where a parameter equals one of its bounds."""

    @field
    def aliased(self) -> Array:
        """``(..., p)``: true for the parameters that the data do not determine. Their `stderr` is NaN."""

    @field
    def n_iter(self) -> Array:
        """The steps that were tried from the start."""

    @field
    def deviance(self) -> Array:
        """What the fit minimises: `rss`, or Poisson's deviance."""

    @field
    def rss(self) -> Array:
        """The weighted residual sum of squares. NaN for the Poisson family."""
        return self.deviance * (np.nan if self._known_dispersion else 1.0)

    @field
    def dispersion(self) -> Array:
        """The estimate of the error variance, ``rss / df_resid``, unless `moderate` has shrunk it; 1 for Poisson."""
        return self._estimated_dispersion

    @field
    def loglik(self) -> Array:
        """The log-likelihood at its maximum, as R's ``logLik``."""
        sums = self.deviance, *map(self._of_data, ("constant", "nobs", "total_weight"))
        loglik = elementwise(self._backend, self._curve.distribution.loglik, *map(self._xp.asarray, sums))
        return self._xp.where((self.df_resid > 0) | self._known_dispersion, loglik, np.nan)

    @field
    def aic(self) -> Array:
        """Akaike's criterion. It counts `rank`, the free parameters at a bound, and the variance of least squares."""
        return 2 * (self._n_estimated + int(not self._known_dispersion)) - 2 * self.loglik

    def _mean(self, X: Array) -> Array:
        (mean,) = elementwise(self._backend, self._curve.formula, *self._inputs(X))
        # A model without a fit has no curve, nor has a row without x, even where the formula would not read them.
        return self._xp.where(self._xp.isnan(X).any(axis=-1) | self._xp.isnan(self.coef[..., :1]), np.nan, mean)

    def _inputs(self, X: Array) -> list[Array | float]:
        return model_inputs(self._curve, X, self.coef)

    def _quadratic(self, X: Array, columns: list[Array], root: Array) -> Array:
        """``|root' j|^2`` for each row j of a Jacobian, over the parameters that `root` has."""
        xp = self._xp
        J = xp.where((root != 0).any(axis=-1)[..., None, :], xp.stack(columns, axis=-1), 0.0)
        return leverage(self._backend, J, None, xp.ascontiguousarray(root)) + 0 * self._mean(X)

    def _stderr_of_curve(self, X: Array) -> Array:
        _, *slopes = elementwise(self._backend, differentiated(self._curve.formula, 1), *self._inputs(X))
        if (root := self._stored.get(FREE_COV_ROOT)) is None:
            root = unpack_triangle(self._xp, self._stored[FREE_INVERSE], self._p) * self._sigma[..., None, None]
        stderr = self._xp.sqrt(self._quadratic(X, slopes, self._unless_failed(root)))
        return self._xp.where(self.aliased.any(axis=-1)[..., None], np.nan, stderr)

    @matches_rows
    def _of_columns(
        self,
        X: Array,
        y: Array = None,
        weights: Array = None,
        *,
        what: str,
        level: float = 0.95,
        kind: str = "confidence",
        groups: ArrayLike | None = None,
        lag: int | None = None,
    ) -> Array:
        """What a method gives for each row, with the predictors as the columns of X."""
        backend, xp, curve = self._backend, self._xp, self._curve
        with backend.activate():
            broadcast_batch(x=(X, 2), **{"the fit": (self._stored["status"], 0)})
            X = backend.put(X)
            y, weights = self._along_rows(y, "y", X), self._along_rows(weights, "weights", X)
            weights = 1.0 if weights is None else as_float64(weights)
            if what == "stderr":
                return self._stderr_of_curve(X)
            if what == "leverage":
                row = WorkingRow(curve.formula, curve.distribution)
                return self._quadratic(X, elementwise(backend, row, 0.0, weights, *self._inputs(X))[1:], self._root)
            if what == "mean":
                return self._mean(X) if y is None else as_float64(y) - self._mean(X)
            quantile, stderr = self._quantile(level), self._stderr_of_curve(X)
            if kind == "prediction":
                stderr = xp.sqrt(stderr**2 + self.dispersion[..., None] / weights)
            return self._mean(X) + (quantile if what == "upper" else -quantile) * stderr

    @any_library
    def _aligned(self, x_new: ArrayLike, options: dict[str, Any], **given: Any) -> Array:
        """Each predictor, y and the weights are arguments here, so that they are converted and matched by labels."""
        others = [given.pop(name) for name in predictor_names("x_new", self._width)[1:]]
        vectors = {name: given.pop(name, None) for name in ("y", "weights")}
        vectors = {name: without_labels(each, name) for name, each in vectors.items() if each is not None}
        X = as_columns([x_new, *others], "x")
        for name, each in vectors.items():
            check_rows(each.shape, name, X.shape[:-1])
        self._check_groups(X.shape[:-1], given.get("groups"))
        return self._of_columns(X, **vectors, **options, **given)

    def _check_groups(self, x: Shape, groups: Any) -> None:
        if not isinstance(self._matching, ByGroup) or not self.shape:
            return
        if len(x) != 1 or (groups is None and x[0] != self._matching.rows):
            raise ValueError(
                f"x has shape {x}, but a grouped fit takes the rows that were fitted, or a vector with a label for "
                "each row in groups=. For every group's curve on one grid, use fit[None].predict(grid)[0]"
            )

    def _at(self, x: Any, options: dict[str, Any], **given: Any) -> Array:
        predictors = x if is_several(x) or (self._width > 1 and isinstance(x, tuple)) else (x,)
        if len(predictors) != self._width:
            raise ValueError(
                f"the curve has {self._width} predictors and x has {len(predictors)}: give several as a tuple"
            )
        values = self._aligned(options=options, **spread(predictors, "x_new"), **given)
        return values if any(map(np.ndim, predictors)) else values[..., 0][()]

    def predict(self, x_new: ArrayLike, *, groups: ArrayLike | None = None, lag: int | None = None) -> Array:
        """The fitted curves, of shape ``(..., m)``.

        Parameters
        ----------
        x_new : (..., m) array or number, or a tuple of them as in the fit
            Leading axes broadcast with the batch. For a fit over `Rolling`, row i goes with window i.
        groups, lag
            As for `LinearFit.predict`.
        """
        return self._at(x_new, {"what": "mean"}, groups=groups, lag=lag)

    def predict_stderr(self, x_new: ArrayLike, *, groups: ArrayLike | None = None, lag: int | None = None) -> Array:
        """The standard errors of `predict`, by the delta method. NaN for a model with undetermined parameters.

        They allow for the error of a parameter that ended at a bound, unless the curve's slope in it is 0 or infinite.

        Parameters
        ----------
        x_new, groups, lag
            As for `predict`.
        """
        self._need("predict_stderr")
        return self._at(x_new, {"what": "stderr"}, groups=groups, lag=lag)

    def predict_interval(
        self,
        x_new: ArrayLike,
        level: float = 0.95,
        kind: str = "confidence",
        *,
        weights: ArrayLike | None = None,
        groups: ArrayLike | None = None,
        lag: int | None = None,
    ) -> tuple[Array, Array]:
        """The lower and the upper ends of pointwise intervals about `predict`, each of its shape.

        Parameters
        ----------
        x_new, groups, lag
            As for `predict`.
        level : float
            The confidence of each interval.
        kind : {"confidence", "prediction"}
            For the curve, or for a new observation with a normal error.
        weights : (..., m) array, optional
            Those of the new observations. Needed for ``"prediction"`` if the fit had weights.
        """
        self._need("predict_interval")
        one_of("kind", kind, ("confidence", "prediction"))
        if kind == "prediction":
            if self._known_dispersion:
                raise ValueError("a count is not normal: for its prediction interval, use scipy.stats.poisson.interval")
            self._need_weights(weights, "a prediction interval")
        elif weights is not None:
            raise ValueError('weights are those of new observations, so they need kind="prediction"')
        lower, upper = (
            self._at(x_new, {"what": end, "level": level, "kind": kind}, weights=weights, groups=groups, lag=lag)
            for end in ("lower", "upper")
        )
        return lower, upper

    def residuals(
        self, x: ArrayLike, y: ArrayLike, *, groups: ArrayLike | None = None, lag: int | None = None
    ) -> Array:
        """``y - predict(x)``, unweighted, of shape ``(..., n)``.

        Parameters
        ----------
        x, y : (..., n) arrays
            The rows that were fitted, or others.
        groups, lag
            As for `LinearFit.predict`.
        """
        dense: Any = y
        return self._at(x, {"what": "mean"}, y=dense.toarray() if is_sparse(y) else y, groups=groups, lag=lag)

    def leverage(self, x: ArrayLike, weights: ArrayLike | None = None, *, groups: ArrayLike | None = None) -> Array:
        """The hat values of the tangent plane, of shape ``(..., n)``.

        Parameters
        ----------
        x : (..., n) array
            The rows that were fitted.
        weights : (..., n) array, optional
            Needed if the fit had weights.
        groups
            As for `LinearFit.predict`.
        """
        self._need("leverage")
        self._need_weights(weights, "leverage")
        return self._at(x, {"what": "leverage"}, weights=weights, groups=groups)
