"""What every regression fit has: coefficients, their covariance, and tests of them."""

import math
import numbers
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any, Self

import numpy as np
from scipy import special

from gpuaurora._batch.arguments import as_array, as_matrix, as_vector, broadcast_batch
from gpuaurora._batch.broadcasting import is_shared
from gpuaurora._batch.lazy import computed
from gpuaurora._device.elementwise import elementwise
from gpuaurora._interop.boundary import any_library, in_own_library
from gpuaurora._layouts.row_matching import ByGroup
from gpuaurora._least_squares.estimable import COEF, cannot_estimate, is_estimable
from gpuaurora._least_squares.records import EFFECTIVE_DF, inverse_factor, schemas
from gpuaurora._linalg.products import leverage, rows_times_coef
from gpuaurora._linalg.stacks import diagonal, kept_first, transposed
from gpuaurora._results import datasets, frames, moderation, summary, wald
from gpuaurora._results.fields import RECORD, Batch, field
from gpuaurora._results.prior import estimate_prior
from gpuaurora._status import Status
from gpuaurora._trace.tails import log_normal_tails, log_t_tails
from gpuaurora._types import Array, ArrayLike


def _largest_eigenvalue(xp: Any, A: Array) -> Array:
    """A lower bound on the largest eigenvalue of positive semidefinite matrices: ``trace(A^9) / trace(A^8)``."""
    power = A / diagonal(A).sum(axis=-1)[..., None, None]
    for _ in range(3):
        power = power @ power
    return (power * A).sum(axis=(-2, -1)) / diagonal(power).sum(axis=-1)


# The fields that the fit of a scanned term works out on use, from others that it may hold.
_DERIVED = {
    "statistic": ("coef", "stderr"),
    "df_resid": ("nobs", "rank"),
    "pvalue": ("statistic", "df_resid"),
    "log10_pvalue": ("statistic", "df_resid"),
    "dispersion": ("rss", "df_resid"),
}


class Fit(Batch):
    """The fields and methods that linear and generalised linear fits share.

    Every array has the batch shape in front. A model that is ``TOO_FEW_ROWS`` or ``INVALID_DATA`` has rank 0 and NaN
    for every estimate.

    Attributes
    ----------
    cov_type : str
        The kind of covariance that the call asked for.
    errors : str
        ``"independent"``, or ``"ar1"`` if `lstsq` was asked for that.
    """

    cov_type: str
    errors = "independent"
    _known_dispersion = False
    _weighted: bool
    _title: str
    _likelihood: str  # names the family and link, which nested fits must share
    _measures: tuple[str, ...]  # the per-model fields that summaries and frames show
    _names: tuple[str, ...] = ()
    _scanned_fields: tuple[str, ...]  # what a scan with terms="scanned" keeps by default
    _covariates = 0  # under terms="scanned", the number of the columns that it holds no results of
    _caption = ""  # the formula, if there was one
    _moderated = False
    _terms_are = "columns"

    @property
    def _width(self) -> int:
        """The columns of the X that its methods take."""
        return self._p

    @property
    def names(self) -> list[str]:
        """The names of the columns: a formula's terms, a frame's columns, or ``x0``, ``x1``, ..."""
        if self._covariates:
            return ["(scanned)"]
        given = self._names or (self._axes.names(self._p) if self._axes else ())
        return list(given) or [f"x{j}" for j in range(self._p)]

    @property
    @any_library
    def groups(self) -> Array:
        """The label of each model, for a fit over `Groups`."""
        if not isinstance(self._matching, ByGroup):
            raise AttributeError("only a fit made with over=ga.Groups(...) has groups")
        return self._matching.labels.reshape(self.shape).copy()[()]

    @property
    def _shown_measures(self) -> tuple[str, ...]:
        own = ["n_clusters"] * (self.cov_type == "cluster") + ["rho"] * (self.errors == "ar1")
        return *self._measures, *own, *["prior_df", "prior_dispersion"] * self._moderated

    @property
    def _discounted(self) -> bool:
        """Whether the models are windows with a half-life. Their weights are not those of a likelihood."""
        return EFFECTIVE_DF in self._stored

    @property
    def _normal_tests(self) -> bool:
        """Whether Wald tests are normal and chi-squared, and not t and F."""
        return self._known_dispersion and self.cov_type not in ("cluster", "HAC")

    @property
    def _df_tests(self) -> Array:
        """The degrees of freedom of Wald's t and F tests."""
        return self._xp.maximum(self.n_clusters - 1, 0) if self.cov_type == "cluster" else self._df_dispersion

    @property
    def _df_dispersion(self) -> Array:
        if self._moderated:
            return self._whole(self._stored["total df"])
        if self._discounted:  # rounded, so that `conf_int` has few quantiles to find
            return self._whole(self._stored[EFFECTIVE_DF]).round(2)
        return self.df_resid if self._has("df_resid") else self.nobs - self.rank

    def _has(self, name: str) -> bool:
        is_derived = self._covariates > 0 and name in _DERIVED and all(map(self._has, _DERIVED[name]))
        return is_derived or super()._has(name) or (name == "n_clusters" and self.cov_type == "cluster")

    def _need(self, what: str) -> None:
        if self._covariates and what in self.field_names():
            raise AttributeError(
                f'{what} is not available, because a scan with terms="scanned" holds only {self._kept!r} and what '
                "follows from them; fit again with it in keep"
            )
        self._need_all_terms(what)
        super()._need(what)

    def _need_all_terms(self, what: str) -> None:
        if self._covariates:
            raise AttributeError(f'{what} needs every term, and this scan was made with terms="scanned"')

    def _kept_arrays(self, names: Iterable[str]) -> dict[str, Array]:
        kept = super()._kept_arrays([*names, *["n_clusters"] * (self.cov_type == "cluster")])
        return kept | {EFFECTIVE_DF: self._stored[EFFECTIVE_DF]} if self._discounted else kept

    def _fingerprint(self) -> dict[str, Array]:
        """A statistic or two of each model's response and weights."""
        raise NotImplementedError

    def _last_term(self, kept: dict[str, Array]) -> dict[str, Array]:
        """Copies of these fields with only their entries for the last term, and what `lr_test` checks the data by."""
        axes, kept = len(self.shape), kept | self._fingerprint()
        return {name: values[(..., *[slice(-1, None)] * (values.ndim - axes))].copy() for name, values in kept.items()}

    def _of_factor(self, name: str) -> Array:
        """A field of the factor record, which depends on the design alone (see _least_squares/records.py)."""
        return self._stored["factor"][..., getattr(schemas(self._p).factor, name)]

    @property
    def _failed(self) -> Array:
        """A mask of the designs that have too few rows or invalid data."""
        status = self._of_factor("status")
        return (status == Status.TOO_FEW_ROWS.value) | (status == Status.INVALID_DATA.value)

    def _unless_failed(self, values: Array, otherwise: float = np.nan) -> Array:
        failed = self._failed
        return self._xp.where(failed[(..., *(None,) * (values.ndim - failed.ndim))], otherwise, values)

    @property
    def _root(self) -> Array:
        """A square root S of `cov_unscaled`, ``S S' = (X'WX)^-1``, with zero rows for aliased columns."""
        root = self._stored.get("root")
        return self._unless_failed(inverse_factor(self._xp, self._stored["factor"], self._p) if root is None else root)

    @property
    def _sigma(self) -> Array:
        """The square root of the dispersion."""
        raise NotImplementedError

    @property
    def _cov_root(self) -> Array:
        """A square root C of the covariance, ``C C' = cov``."""
        root = self._stored.get("cov_root")
        return self._root * self._sigma[..., None, None] if root is None else self._unless_failed(root)

    @property
    def _undefined(self) -> Array:
        """A mask of the coefficients that no contrast may involve: those aliased, unless they are `_inestimable`."""
        return (self._of_factor("scale") == 0) & ~self._inestimable

    @property
    def _inestimable(self) -> Array:
        """A mask of the coefficients that are estimable from the whole table, but not from the model's own rows."""
        if self._records is None:
            return self._xp.zeros((1,) * len(self.shape) + (self._p,), bool)
        return cannot_estimate(self._records)[self._stored[RECORD]]

    @property
    def _solution(self) -> Array:
        """`coef` without NaN for inestimable terms: a particular solution, which is valid for estimable functions."""
        if self._records is None or self._records.shape[1] <= COEF:
            return self.coef
        numbers = self._stored[RECORD]
        return self._xp.where(numbers[..., None] > 0, self._records[numbers, COEF], self.coef)

    def _times_coef(self, X: Array, **options: Any) -> Array:
        """``X @ coef`` for rows ``(..., m, p)``, NaN where a row is not estimable. `options` go to the primitive."""
        backend, xp = self._backend, self._xp
        values = rows_times_coef(backend, X, self._solution, **options)
        if self._records is None or not values.size:
            return values
        batch, flat = (1, *values.shape[:-1]), values.reshape(-1, values.shape[-1])
        numbers = xp.broadcast_to(self._stored[RECORD], batch).ravel()
        models, chunk_size = xp.flatnonzero(numbers), backend.scratch_size // math.prod(X.shape[-2:]) + 1
        for first in range(0, len(models), chunk_size):
            at = models[first : first + chunk_size]
            rows = xp.broadcast_to(X, batch + X.shape[-2:])[xp.unravel_index(at[:1] if is_shared(X, 2) else at, batch)]
            flat[at] = xp.where(is_estimable(backend, rows, self._records[numbers[at]]), flat[at], np.nan)
        return flat.reshape(values.shape)

    @property
    def _total_weight(self) -> Array:
        raise NotImplementedError

    def _must_match(self, other: "Fit") -> tuple[str, ...]:
        """The attributes that must be equal in two nested fits, of those that both have kept."""
        has_weight = (not fit._kept or "total weight" in fit._stored for fit in (self, other))
        return ("_total_weight",) if all(has_weight) else ()

    def _square(self, root: Array, undefined: Array) -> Array:
        """``root root'``, with NaN rows and columns for undefined coefficients, except in a minimum-norm fit."""
        square = root @ transposed(root)
        if "projector" in self._stored:
            return square
        undefined = undefined | self._inestimable
        return self._xp.where(undefined[..., None] | undefined[..., None, :], np.nan, square)

    @field
    def coef(self) -> Array:
        """``(..., p)``: the coefficients; 0 where a column was dropped, NaN where a group or window cannot tell."""

    @field
    def stderr(self) -> Array:
        """``(..., p)``: the standard errors of `coef`, of kind `cov_type`; NaN where aliased or not estimable."""

    @field
    def status(self) -> Array:
        """The `Status` of each model, as integers."""

    @field
    def statistic(self) -> Array:
        """``(..., p)``: ``coef / stderr``. It is t, or z with a known dispersion and independent errors."""
        return self.coef / self.stderr

    def _log_pvalue(self) -> Array:
        if self._normal_tests:
            return elementwise(self._backend, log_normal_tails, self.statistic)
        return elementwise(self._backend, log_t_tails, self.statistic, self._df_tests[..., None])

    @field
    def pvalue(self) -> Array:
        """``(..., p)``: the two-sided p-value of `statistic`, for each coefficient being 0."""
        logs = self._log_pvalue()
        return self._xp.exp(logs, out=logs)

    @field
    def log10_pvalue(self) -> Array:
        """``(..., p)``: the logarithm of `pvalue` to base 10, which stays finite far beyond where that underflows."""
        return self._log_pvalue() / math.log(10)

    @field
    def aliased(self) -> Array:
        """``(..., p)``: true where a column was dropped, or by ``"svd"`` where a coefficient is not estimable."""
        return (self._of_factor("scale") == 0) & ~self._failed[..., None]

    @field
    def pivot(self) -> Array:
        """``(..., p)``: the order in which the columns were taken; the first `rank` were kept."""
        return kept_first(self._xp, (self._of_factor("scale") == 0) & ~self._failed[..., None])

    @field
    def cov_unscaled(self) -> Array:
        """``(..., p, p)``: ``(X'WX)^-1``, with NaN rows and columns where a column was dropped."""
        return self._square(self._root, self._of_factor("scale") == 0)

    @field
    def cov(self) -> Array:
        """``(..., p, p)``: the covariance of `coef`, of kind `cov_type`."""
        return self._square(self._cov_root, self._undefined)

    @field
    def rank(self) -> Array:
        """The number of independent columns."""
        return self._unless_failed(self._of_factor("rank"), 0).astype(np.int64)

    @field
    def nobs(self) -> Array:
        """The number of rows used: those of non-zero weight that were not omitted."""
        return self._of_factor("nobs").astype(np.int64)

    @field
    def df_resid(self) -> Array:
        """The residual degrees of freedom, ``nobs - rank``."""
        return self.nobs - self.rank

    @field
    def n_clusters(self) -> Array:
        """The clusters that have a row that was used; `nobs` unless `cov_type` is ``"cluster"``."""
        return self.nobs

    @field
    def prior_df(self) -> Array:
        """The degrees of freedom that `moderate` gave the prior, which may be infinite; 0 without it."""
        return self._xp.zeros(self.shape)

    @field
    def prior_dispersion(self) -> Array:
        """The value towards which `moderate` shrank `dispersion`; NaN without it."""
        return self._xp.full(self.shape, np.nan)

    @field
    def condition(self) -> Array:
        """An estimate of the condition number of the kept, weighted columns, scaled to unit norm."""
        xp = self._xp
        inverse = inverse_factor(xp, self._stored["factor"], self._p) * self._of_factor("scale")[..., None]
        inverse = xp.where(xp.isfinite(inverse).all(axis=(-2, -1), keepdims=True), inverse, 0.0)
        padding = xp.eye(self._p) * (diagonal(inverse) == 0)[..., None]
        R = xp.linalg.inv(inverse + padding) - padding
        norms = xp.sqrt((R * R).sum(axis=-2))  # 1, unless the weights have changed since the scale was taken
        R, inverse = R / xp.where(norms > 0, norms, 1.0)[..., None, :], inverse * norms[..., None]
        square = _largest_eigenvalue(xp, R @ transposed(R)) * _largest_eigenvalue(xp, inverse @ transposed(inverse))
        return self._unless_failed(xp.sqrt(square))

    def _design(self, X: ArrayLike, name: str = "X") -> Array:
        """Validate a design matrix against the fit, and move it to the fit's device."""
        X = as_matrix(X, name) if name == "X" else as_array(X, name)
        if X.ndim < 2 or X.shape[-1] != self._p:
            mend = f"; for a single row, pass {name}[None]" if X.shape == (self._p,) else ""
            raise ValueError(f"{name} must have shape (..., n, {self._p}), but has shape {X.shape}{mend}")
        broadcast_batch(**{name: (X, 2), "the fit": (self._stored["status"], 0)})
        return self._backend.put(X)

    def _along_rows(self, values: ArrayLike | None, name: str, X: Array) -> Array | None:
        if values is None:
            return None
        values = as_vector(values, name, X)
        broadcast_batch(**{name: (values, 1), "X": (X, 2), "the fit": (self._stored["status"], 0)})
        return self._backend.put(values)

    def _need_weights(self, weights: ArrayLike | None, method: str) -> None:
        if weights is None and self._weighted:
            raise ValueError(f"the fit had weights, so {method} needs them too: pass weights=, with ones for none")

    def _leverage(self, X: Array, weights: Array | None) -> Array:
        values = leverage(self._backend, X, weights, self._xp.ascontiguousarray(self._root))
        shape = (*np.broadcast_shapes(self.shape, values.shape[:-1]), values.shape[-1])
        return values if values.shape == shape else self._xp.broadcast_to(values, shape).copy()

    def _quantile(self, level: float) -> Array:
        """The standard errors in half an interval of this confidence: a number, or ``(..., 1)``."""
        if not isinstance(level, numbers.Real) or not 0 < level < 1:
            raise ValueError(f"level must be between 0 and 1, such as 0.95, not {level!r}")
        if self._normal_tests:
            return -float(special.ndtri((1 - level) / 2))
        backend, xp = self._backend, self._xp
        dfs = xp.unique(df := xp.asarray(self._df_tests))  # a batch has few, so SciPy finds their quantiles
        return backend.put(-special.stdtrit(backend.get(dfs), (1 - level) / 2))[xp.searchsorted(dfs, df)][..., None]

    @any_library
    def conf_int(self, level: float = 0.95) -> Array:
        """Two-sided Wald intervals of confidence `level`, ``(..., p, 2)``, from the distribution that `pvalue` uses."""
        with self._backend.activate():
            half_width = self._quantile(level) * self.stderr
            return self._xp.stack([self.coef - half_width, self.coef + half_width], axis=-1)

    @any_library
    def wald_test(self, L: ArrayLike | str | Sequence[str], value: ArrayLike = 0.0) -> wald.WaldTest:
        """Test ``L @ coef == value`` in each model, with the covariance of kind `cov_type`.

        Parameters
        ----------
        L : (p,) or (..., q, p) array, or a name, or a list of names
            One contrast gives a t (or z) test. A matrix gives the joint F (or chi-squared) test of its rows, of
            which redundant ones do not count. The result is NaN where a row is not estimable; where it involves a
            column that diverges, or that the design itself drops (except by ``"svd"``); and where the hypotheses
            contradict one another. A name stands for that column of `names`, or for all the columns of that term of
            a formula, such as a factor or a spline. A list, or a term of several columns, gives the joint test.
        value : number or (..., q) array
            What each contrast equals under the hypothesis.

        Returns
        -------
        WaldTest
            The estimates of the contrasts, and the test.
        """
        self._need("wald_test")
        with self._backend.activate():
            return wald.test(self, L, value)

    @in_own_library
    def moderate(self, trend: ArrayLike | None = None) -> Self:
        """Shrink each model's dispersion towards a prior that is estimated from the whole batch, as limma does.

        The fit must have estimated its dispersions, with no robust `cov_type` and no theta estimated for each model.
        Models without an estimate take no part in the prior, which needs at least three that have one.

        Parameters
        ----------
        trend : array of the batch shape, optional
            A number for each model, such as its mean log count, with which the prior varies smoothly.

        Returns
        -------
        LinearFit or GLMFit
            A new fit, with `prior_df` and `prior_dispersion`. Its standard errors, intervals and tests use the shrunk
            `dispersion`, on ``df_resid + prior_df`` degrees of freedom, or the batch's total if that is less.

        Examples
        --------
        >>> import gpuaurora as ga
        >>> fit = ga.lstsq([[1], [1]], [[0, 2], [0, 4], [0, 4], [0, 2]])
        >>> fit.dispersion, fit.moderate().dispersion
        (array([2., 8., 8., 2.]), array([5., 5., 5., 5.]))
        """
        moderation.check(self)
        with self._backend.activate():
            if trend is not None:
                trend = self._backend.put(
                    moderation.as_trend(computed(moderation.in_models_order(self, trend)), self.shape)
                )
            return moderation.with_prior(self, estimate_prior(moderation.evidence(self), trend))

    @any_library
    def summary(self, terms: Sequence[str] | None = None) -> str:
        """R's table of coefficients for one model, or a digest of a batch. `terms` names the columns."""
        return summary.as_text(self, frames.term_names(terms, self.names))

    @any_library
    def to_frame(self, terms: Sequence[str] | None = None, wide: bool = False) -> Any:
        """A frame with a row for each model and term, or if `wide` for each model. `terms` names the columns."""
        return self._frame(frames.term_names(terms, self.names), wide)

    @any_library
    def to_dataset(self, terms: Sequence[str] | None = None) -> Any:
        """An xarray Dataset of the fields of `to_frame`, or those in `keep`. `terms` names the columns.

        It has the inputs' dimensions and coordinates, and one named ``term``.
        """
        return datasets.to_dataset(self, self, self._dataset_terms(terms), partial(datasets.on_host, self))

    @property
    def _dataset_fields(self) -> tuple[str, ...]:
        return *frames.PER_TERM, *self._shown_measures

    def _dataset_terms(self, terms: Sequence[str] | None = None) -> list[str]:
        return frames.term_names(terms, self.names)

    def _key_columns(self) -> dict[str, Any]:
        """The columns of a formula's frame that name the models."""
        return {}

    def _frame(self, terms: list[str], wide: bool) -> Any:
        return frames.to_frame(self, terms, wide)

    def _on_host(self, name: str) -> Array:
        with self._backend.activate():
            return np.asarray(self._backend.get(getattr(self, name)))

    @any_library
    def __repr__(self) -> str:
        models = summary.count_models(self.shape)
        title = type(self).__name__ + (f" of {self._caption}" if self._caption else "")
        columns = self._p + self._covariates
        return f"<{title}: {models}, {columns} {self._terms_are}, on {self.device}; {summary.count_statuses(self)}>"

    @any_library
    def _repr_html_(self) -> str:
        return summary.as_html(self, self.names)
