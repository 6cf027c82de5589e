"""The result of `smooth`."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from gpuaurora._batch.arguments import as_array, broadcast_batch, whole_number
from gpuaurora._batch.broadcasting import batch_chunks, chunk_shape, cut, is_shared
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.lazy import accepts_dask
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._device.elementwise import elementwise
from gpuaurora._interop.boundary import any_library
from gpuaurora._pspline.basis import Grid
from gpuaurora._pspline.criteria import noise_floor
from gpuaurora._pspline.kernels import add_penalty, evaluate_splines, solve_penalised
from gpuaurora._pspline.records import NOBS, PEAK, BandedR, Basis
from gpuaurora._pspline.variance import unscaled_stderr
from gpuaurora._results import datasets
from gpuaurora._results.dates import takes_dates
from gpuaurora._results.fields import Batch, field
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array, ArrayLike

_NO_DF = 1e-9  # an empirical margin: fewer residual degrees of freedom than this are rounding error in `edf`


def _zero_if_rounding(rss: Value, weight: Value, peak: Value) -> Value:
    return np.where(rss <= noise_floor(weight, peak), 0, rss)


def _variance(rss: Value, df: Value) -> Value:
    return np.where(df > _NO_DF, rss / df, np.nan)


def _collapse_if_constant(values: Array) -> Array:
    """`values` cut to one entry if all are equal, so that the series can share one basis."""
    first = values[(*[slice(0, 1)] * values.ndim, ...)]
    return first if values.size > 1 and (values == first).all() else values


class SmoothFit(Batch):
    """A batch of P-splines, from `smooth`.

    Every array has the batch shape in front. A series that is ``TOO_FEW_ROWS`` or ``INVALID_DATA`` has NaN for every
    estimate.

    Attributes
    ----------
    degree, order : int
        The degree of the B-splines, and the order of the differences that are penalised.
    """

    order: int
    _grid: Grid
    _dataset_fields = ("fitted", "coef", "knots", "lam", "edf", "nobs", "rss", "dispersion")

    @property
    def degree(self) -> int:
        return self._grid.degree

    @property
    def origin(self) -> np.datetime64 | np.timedelta64 | None:
        """For dates as `x`, the one in UTC from which `knots` count days; None for numbers."""
        return self._axes.calendar.origin if self._axes and self._axes.calendar else None

    @field
    def coef(self) -> Array:
        """``(..., n_basis)``: the coefficients of the B-splines; 0 where aliased."""

    @field
    def fitted(self) -> Array:
        """``(..., n)``: the spline at every x, gaps included."""

    @field
    def lam(self) -> Array:
        """The smoothing parameter, as given or as chosen."""

    @field
    def status(self) -> Array:
        """The `Status` of each series, as integers."""

    @field
    def nobs(self) -> Array:
        """The number of rows that were used."""
        return self._stored["tally"][..., NOBS].astype(np.int64)

    @field
    def knots(self) -> Array:
        """``(..., n_basis + degree + 1)``: all the knots, as `BSplineBasis` and SciPy take them."""
        origin, span = self._stored["origin"][..., None], self._stored["span"][..., None]
        return origin + span * (self._backend.put(self._grid.knots) / self._grid.stretch)

    @field
    def aliased(self) -> Array:
        """``(..., n_basis)``: true for the coefficients that neither the data nor the penalty determine."""
        factor = solve_penalised(self._backend, *self._problem(), self.order, False).factor
        return (factor[..., 0] == 0).reshape(*self.shape, self._grid.n_basis)

    @field
    def edf(self) -> Array:
        """The effective degrees of freedom: the trace of the hat matrix."""
        return self._derivative_stat("edf")

    @field
    def rss(self) -> Array:
        """The weighted sum of squared residuals."""
        return self._in_units(self._scaled_rss())

    @field
    def dispersion(self) -> Array:
        """The estimate of the error variance, ``rss / (nobs - edf)``; NaN where the spline interpolates."""
        return self._in_units(self._scaled_variance())

    @any_library
    @takes_dates
    @accepts_dask
    def predict(self, x_new: ArrayLike, derivative: int = 0) -> Array:
        """The splines, or a derivative of them. Beyond the ends they go on as straight lines.

        Parameters
        ----------
        x_new : number, or (..., m) array
            Leading axes broadcast with the batch shape. They are dates if `x` was.
        derivative : int
            0 for the values, 1 for the slopes, and so on. Slopes along dates are per day.

        Returns
        -------
        array
            Of shape ``(..., m)``, or of the batch shape for a number.
        """
        if not (self._has("coef") and self._has("knots")):
            self._need("predict, which reads coef and knots,")
        derivative = whole_number("derivative", derivative, 0)
        coef = self._stored["coef"]
        return self._evaluate_in_chunks(x_new, derivative, evaluate_splines, (coef, 1))

    @any_library
    @takes_dates
    @accepts_dask
    def stderr(self, x_new: ArrayLike) -> Array:
        """The standard error of ``predict(x_new)``, from the covariance ``dispersion (B'WB + lam D'D)^-1``.

        That is the Bayesian covariance, which mgcv reports too. It takes `lam` as known.
        """
        self._need("stderr")
        with self._backend.activate():
            sigma = self._xp.sqrt(self._scaled_variance()) * self._stored["units"][..., 0]

        def compute(backend: Backend, basis: Basis, rows: Array, tally: Array, lam: Array, sigma: Array) -> Array:
            factor = solve_penalised(backend, BandedR(rows, tally), lam, self.order, False).factor
            return unscaled_stderr(backend, factor, basis) * sigma[:, None]

        stored = self._stored
        return self._evaluate_in_chunks(
            x_new, 0, compute, (stored["rows"], 2), (stored["tally"], 1), (stored["scaled_lam"], 0), (sigma, 0)
        )

    @any_library
    def to_dataset(self) -> Any:
        """An xarray Dataset of the fields, with the inputs' dimensions and coordinates."""
        return datasets.to_dataset(self, self, None, partial(datasets.on_host, self))

    def _dataset_terms(self) -> None:
        """The B-splines have no names."""

    def _key_columns(self) -> dict[str, Any]:
        return {}

    def __repr__(self) -> str:
        basis = f"{self._grid.n_basis} B-splines of degree {self.degree}"
        return f"<SmoothFit of shape {self.shape}: {basis}, on {self.device}>"

    # A series whose y or weights could overflow or underflow was fitted after dividing them by its "units". The stored
    # R factor, and all that is named "scaled", are in those units.

    def _in_units(self, squares: Array) -> Array:
        """Convert a weighted sum of squares back to the caller's units."""
        units = self._stored["units"]
        return squares * units[..., 0] * (units[..., 1] * units[..., 0])

    def _problem(self) -> tuple[BandedR, Array]:
        count, rows = math.prod(self.shape), self._stored["rows"]
        banded_r = BandedR(rows.reshape(count, *rows.shape[-2:]), self._stored["tally"].reshape(count, 5))
        return banded_r, self._stored["scaled_lam"].reshape(count)

    def _derivative_stat(self, name: str) -> Array:
        """The stored "edf" or "scaled_rss". If the fit did not compute them, both are computed and stored now."""
        if name not in self._stored:
            banded_r, lam = self._problem()
            stats = add_penalty(self._backend, banded_r, lam[None], self.order, True)
            derivatives = {"edf": stats.edf.reshape(self.shape), "scaled_rss": stats.rss.reshape(self.shape)}
            self._stored = self._stored | derivatives
        return self._stored[name]

    def _scaled_rss(self) -> Array:
        weight, peak = self._stored["floor_weight"], self._stored["tally"][..., PEAK]
        return elementwise(self._backend, _zero_if_rounding, self._derivative_stat("scaled_rss"), weight, peak)

    def _scaled_variance(self) -> Array:
        return elementwise(
            self._backend,
            _variance,
            self._scaled_rss(),
            self._stored["tally"][..., NOBS] - self._derivative_stat("edf"),
        )

    def _origin_and_span(self) -> tuple[Array, Array]:
        """The origin and the span of each series. A fit that was made with `keep` has them only in its knots."""
        if self._kept is None:
            return self._stored["origin"], self._stored["span"]
        with self._backend.activate():
            ends = self._stored["knots"][..., [self.degree, self._grid.n_basis]]
            origin, span = self._grid.frame(self._backend, ends.reshape(-1, 2))
            return origin.reshape(ends.shape[:-1]), span.reshape(ends.shape[:-1])

    def _evaluate_in_chunks(
        self, x_new: ArrayLike, derivative: int, compute: Callable[..., Array], *inputs: tuple[Array, int]
    ) -> Array:
        """``compute(backend, basis, *inputs)`` with the basis at `x_new`, for one batch chunk at a time.

        Each input is an array and its number of axes after the batch.
        """
        given = as_array(x_new, "x_new")
        x = given.reshape(1) if given.ndim == 0 else given
        batch, m = broadcast_batch(x_new=(x, 1), fit=(self._stored["status"], 0)), x.shape[-1]
        backend = destination_of([self._stored["status"], x])
        with backend.activate():
            xp = backend.xp
            points = [
                (backend.put(x), 1),
                *((_collapse_if_constant(backend.put(part)), 0) for part in self._origin_and_span()),
            ]
            own = [(backend.put(array), inner) for array, inner in inputs]

            def flat(array: Array, inner: int, chunk: tuple[slice, ...]) -> Array:
                shape, tail = chunk_shape(chunk), array.shape[array.ndim - inner :]
                return xp.broadcast_to(cut(array, inner, chunk), shape + tail).reshape(math.prod(shape), *tail)

            def basis_of(chunk: tuple[slice, ...]) -> Basis:
                x, origin, span = (flat(*operand, chunk) for operand in points)
                return self._grid.basis(backend, as_float64(x), origin, span, derivative)

            out = xp.empty((math.prod(batch), m))
            if out.size:
                one = tuple(slice(0, 1) for _ in batch)
                shared = basis_of(one) if all(is_shared(*operand) for operand in points) else None
                limit = 8 * backend.scratch_size // (m * (2 if shared else 16) + 16 * self._grid.n_basis)
                for places, chunk in batch_chunks(batch, limit):
                    out[places] = compute(
                        backend, shared or basis_of(chunk), *(flat(*operand, chunk) for operand in own)
                    )
            return out.reshape(batch + given.shape[-1:])[()]
