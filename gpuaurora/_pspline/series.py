"""The passes over the data of a P-spline fit, for series that are on the device whole or are read in row chunks."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from gpuaurora._batch.broadcasting import chunk_at
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._linalg.products import dot
from gpuaurora._linalg.rules import EPS
from gpuaurora._pspline.basis import Grid, SortedPoints
from gpuaurora._pspline.kernels import band_qr, evaluate_splines, merge_bands
from gpuaurora._pspline.records import EMPTY, PEAK, RSS, BandedR, Basis
from gpuaurora._pspline.search import log_shares
from gpuaurora._types import Array

Units = tuple[Array, Array] | None  # what each series' y and its weights are divided by; None for no rescaling

CROWD = 5  # a knot interval is crowded if it holds over this many times ``n / k`` points (an empirical margin)
# The lag-1 autocorrelation of residuals that shows underfitting must exceed the first, and the second times its
# standard error under white noise (empirical margins).
CORRELATED, BEYOND_CHANCE = 0.15, 3
WILD = 10  # times the range of y: coefficients that span more show a single piece bent to fit a narrow clump


class Series:
    """Series whose rows are on the device."""

    def __init__(self, backend: Backend, rows: Rows, grid: Grid, design: SortedPoints) -> None:
        self.backend, self.rows, self.k, self.design = backend, rows.flat(backend.xp), grid.n_basis, design
        self.origin, self.span = design.origin, design.span
        self.y = design.in_order(backend, self.rows.y)
        self.weights = None if rows.weights is None else design.in_order(backend, self.rows.weights)

    def _values(self, units: Units) -> tuple[Array, Array | None]:
        if units is None:
            return self.y, self.weights
        weight_unit = self.backend.xp.broadcast_to(units[1][:, None], (self.rows.count, self.rows.n))
        weights = 1 if self.weights is None else as_float64(self.weights)
        return as_float64(self.y) / units[0][:, None], weights / weight_unit

    def factorise(self, units: Units, first: int = 0, k: int | None = None) -> BandedR:
        """The banded R factors. Given `first` and `k`, of those columns alone, which must hold all nonzeros."""
        basis = self.design.basis
        basis = basis._replace(first=basis.first - first) if first else basis
        return band_qr(self.backend, basis, *self._values(units), self.rows.count, k or self.k, self.rows.omit)

    def log_shares(self, units: Units, total: Array) -> Array:
        return log_shares(self.backend, self.design.basis, *self._values(units), total)

    def fitted(self, coef: Array) -> Array:
        return self.design.as_given(self.backend, evaluate_splines(self.backend, self.design.basis, coef))

    def crowded(self, n: int) -> Array:
        """Which rows begin a crowd of distinct points within one knot interval, in a series of `n` points in all."""
        x, first, crowd = self.design.x, self.design.basis.first, CROWD * max(-(-n // self.k), 2)
        return (first[:, crowd:] == first[:, :-crowd]) & (x[:, crowd:] > x[:, :-crowd])

    def underfitted(self, coef: Array, peak: Array, n: int | None = None) -> Array:
        """Which series the basis is too coarse for: where points crowd, residuals correlate or the curve goes wild.

        `n` is the length of the whole series, if this is a row chunk.
        """
        xp, x, crowded = self.backend.xp, self.design.x, self.crowded(n or self.rows.n)
        crowd = self.rows.n - crowded.shape[1]
        if not crowded.any():
            return xp.zeros(len(coef), bool)
        residual = (self.y - evaluate_splines(self.backend, self.design.basis, coef)) / peak[:, None]
        usable = xp.isfinite(residual) & (True if self.weights is None else self.weights > 0)
        y = as_float64(self.y)
        extent = xp.where(usable, y, -np.inf).max(axis=1) - xp.where(usable, y, np.inf).min(axis=1)
        wild = (n is None) & (coef.max(axis=1) - coef.min(axis=1) > WILD * extent + 1e-6 * peak)
        # Keep row i if one of rows i - crowd, ..., i starts a crowded stretch.
        begun = xp.cumsum(xp.pad(crowded, ((0, 0), (crowd + 1, crowd))), axis=1)
        usable &= begun[:, crowd + 1 :] > begun[:, : -crowd - 1]
        order = xp.argsort(xp.arange(self.rows.n) + self.rows.n * ~usable, axis=1)  # the usable rows come first
        residual, usable, x = (
            xp.take_along_axis(xp.broadcast_to(values, order.shape), order, 1) for values in (residual, usable, x)
        )
        pairs = usable[:, 1:] & (x[:, 1:] > x[:, :-1])
        one, other = xp.where(pairs, residual[:, 1:], 0), xp.where(pairs, residual[:, :-1], 0)
        count, square = pairs.sum(axis=1), (one * one + other * other).sum(axis=1) / 2
        least = xp.fmax(CORRELATED, BEYOND_CHANCE / xp.sqrt(xp.fmax(count, 1)))
        return (((one * other).sum(axis=1) > least * square) & (square > EPS * count)) | (wild & (count > 0))


@dataclass(frozen=True)
class _RowChunkR:
    """The R factors of a row chunk, whose columns are the B-splines from `first` on."""

    first: int
    banded_r: BandedR
    crowded: bool


class TallSeries:
    """Series with one x that are read in row chunks. Each chunk is sorted and factorised, and TSQR merges them."""

    def __init__(self, backend: Backend, rows: Rows, grid: Grid, frame: tuple[Array, Array]) -> None:
        self.backend, self.rows, self.grid, (self.origin, self.span) = backend, rows, grid, frame
        self.crowded = True  # until `factorise` has looked

    def _series(self, row_chunk: Rows) -> Series:
        design = SortedPoints.of(self.backend, _shared_x(row_chunk), self.grid, (self.origin, self.span))
        return Series(self.backend, row_chunk, self.grid, design)

    def factorise(self, units: Units) -> BandedR:
        def factorise_chunk(_: slice, row_chunk: Rows) -> _RowChunkR:
            series = self._series(row_chunk)
            first, last = int(series.design.basis.first.min()), int(series.design.basis.first.max())
            banded_r = series.factorise(units, first, last - first + self.grid.degree + 1)
            return _RowChunkR(first, banded_r, bool(series.crowded(self.rows.n).any()))

        parts = self.rows.reader.each(self.backend, self.rows, factorise_chunk)
        self.crowded = any(part.crowded for part in parts)
        return _merge(self.backend, parts, self.grid.n_basis)

    def log_shares(self, units: Units, total: Array) -> Array:
        each = self.rows.reader.each
        return sum(each(self.backend, self.rows, lambda _, row_chunk: self._series(row_chunk).log_shares(units, total)))

    def underfitted(self, coef: Array, peak: Array) -> Array:
        """Flags the series that are underfitted in any row chunk."""
        if not self.crowded:
            return self.backend.xp.zeros(len(coef), bool)
        each, n = self.rows.reader.each, self.rows.n
        return sum(each(self.backend, self.rows, lambda _, chunk: self._series(chunk).underfitted(coef, peak, n))) > 0

    def fitted(self, coef: Array) -> Array:
        """The fitted values, on the host if y is, since they take as much memory."""
        backend = self.backend
        on_device = backend.holds(self.rows.y)
        out = (backend.xp if on_device else np).empty((len(coef), self.rows.n))

        def evaluate(span: slice, row_chunk: Rows) -> None:
            values = evaluate_splines(
                backend, self.grid.basis(backend, _shared_x(row_chunk), self.origin, self.span), coef
            )
            out[:, span] = values if on_device else backend.get(values)

        self.rows.reader.each(backend, replace(_without_y(self.rows), weights=None), evaluate)
        return out


def _shared_x(rows: Rows) -> Array:
    return as_float64(rows.X[(0,) * (rows.X.ndim - 2)].T)


def _without_y(rows: Rows) -> Rows:
    return replace(rows, y=np.broadcast_to(0.0, rows.n))


@dataclass(frozen=True)
class TrimmedSeries:
    """Series with one x, of which some have zero weights at an end of it, and so knots over a range of their own.

    All series are first computed with the shared knots of `whole`. The results of those few are then overwritten.
    """

    whole: Series | TallSeries
    origin: Array
    span: Array
    # Yields the indices of such series, and the series with their own knots.
    own_knots: Callable[[], Iterator[tuple[Array | slice, Series | TallSeries]]]

    def factorise(self, units: Units) -> BandedR:
        banded_r = self.whole.factorise(units)
        for which, series in self.own_knots():
            banded_r.rows[which], banded_r.tally[which] = series.factorise(units and (units[0][which], units[1][which]))
        return banded_r

    def log_shares(self, units: Units, total: Array) -> Array:
        sums = self.whole.log_shares(units, total)
        for which, series in self.own_knots():
            sums[which] = series.log_shares(units and (units[0][which], units[1][which]), total[which])
        return sums

    def fitted(self, coef: Array) -> Array:
        values = self.whole.fitted(coef)
        for which, series in self.own_knots():
            values[which] = series.fitted(coef[which])
        return values

    def underfitted(self, coef: Array, peak: Array) -> Array:
        flags = self.whole.underfitted(coef, peak)
        for which, series in self.own_knots():
            flags[which] = series.underfitted(coef[which], peak[which])
        return flags


def read_series(
    backend: Backend, rows: Rows, grid: Grid, shared: SortedPoints | None
) -> Series | TallSeries | TrimmedSeries:
    """Prepare `rows` for the passes. `shared` holds the sorted points and the basis, if all series have the same x."""
    if rows.reader is not None:
        return _read_tall(backend, rows, grid)
    rows, design = rows.flat(backend.xp), shared
    if design is None:
        x = as_float64(rows.X[..., 0])
        design = SortedPoints.of(backend, x, grid, grid.frame(backend, x, rows.weights if len(x) > 1 else None))
    whole = Series(backend, rows, grid, design)
    return _trimmed(backend, whole, grid) if len(design.x) == 1 and grid.follows_x else whole


def _trimmed(backend: Backend, whole: Series, grid: Grid) -> Series | TrimmedSeries:
    """Give knots of their own to the series whose first or last finite point has weight 0."""
    xp, rows, weights, (x, _, order, origin, span) = backend.xp, whole.rows, whole.weights, whole.design
    if weights is None or not weights.size:
        return whole
    finite = xp.isfinite(x[0])
    at_ends = weights[:, xp.stack([finite.argmax(), rows.n - 1 - finite[::-1].argmax()])]
    numbers = xp.flatnonzero((at_ends == 0).any(axis=1))
    if not len(numbers):
        return whole
    if len(weights) == 1:
        frame = grid.frame(backend, x, weights)
        return Series(backend, rows, grid, SortedPoints(x, grid.basis(backend, x, *frame), order, *frame))
    chunk_size = max(backend.scratch_size // (4 * rows.n), 1)
    chunks = [numbers[start : start + chunk_size] for start in range(0, len(numbers), chunk_size)]
    origin, span = xp.repeat(origin, rows.count), xp.repeat(span, rows.count)
    for which in chunks:
        origin[which], span[which] = grid.frame(backend, x, weights[which])

    def own_knots() -> Iterator[tuple[Array, Series]]:
        for which in chunks:
            # Many series tend to have the same range, so the basis is evaluated once for each distinct one.
            origins, spans = (xp.unique(values[which], return_inverse=True)[1] for values in (origin, span))
            _, firsts, copies = xp.unique(origins * len(which) + spans, return_index=True, return_inverse=True)
            first, values = grid.basis(backend, x, origin[which[firsts]], span[which[firsts]])
            design = SortedPoints(x, Basis(first[copies], values[:, copies]), order, origin[which], span[which])
            yield which, Series(backend, rows.only(which), grid, design)

    return TrimmedSeries(whole, origin, span, own_knots)


def _read_tall(backend: Backend, rows: Rows, grid: Grid) -> TallSeries | TrimmedSeries:
    """Find each series' range of x in one pass over the row chunks."""
    xp = backend.xp

    def ends(_: slice, row_chunk: Rows) -> Array:
        return grid.ends(backend, _shared_x(row_chunk), row_chunk.flat(xp).weights)

    # A row chunk with no usable point has infinite ends, which `frame` ignores.
    origin, span = grid.frame(backend, xp.concatenate(rows.reader.each(backend, _without_y(rows), ends), axis=1))
    whole = TallSeries(backend, rows, grid, (origin[:1], span[:1]))
    others = backend.get(xp.flatnonzero((origin != origin[:1]) | (span != span[:1]))).tolist()

    def own_knots() -> Iterator[tuple[slice, TallSeries]]:
        for number in others:
            which, chunk = slice(number, number + 1), chunk_at(rows.batch, number, 1)[1]
            yield which, TallSeries(backend, rows.within(chunk), grid, (origin[which], span[which]))

    return TrimmedSeries(whole, origin, span, own_knots) if others else whole


def _merge(backend: Backend, parts: list[_RowChunkR], k: int) -> BandedR:
    """The R factors of whole series: `merge_bands` of the rows of the chunks' R factors, sorted by first column."""
    xp = backend.xp
    columns = np.concatenate([part.first + np.arange(part.banded_r.rows.shape[1]) for part in parts])
    order = np.argsort(columns, kind="stable")
    rows = xp.concatenate([part.banded_r.rows for part in parts], axis=1)[:, xp.asarray(order)]
    (count, n, _), width = rows.shape, rows.shape[2] - 1
    # A row that starts within `width` of the last column starts earlier, with leading zeros, to stay within k columns.
    first = np.minimum(columns[order], k - width)
    padded = xp.concatenate([xp.zeros((count, n, width - 1)), xp.ones((count, n, 1)), rows[..., 1:-1]], axis=2)
    places = np.arange(width) + (width - 1 - (columns[order] - first))[:, None]
    values = padded[:, xp.arange(n)[:, None], xp.asarray(places)].transpose(2, 0, 1)
    weights = xp.where(rows[..., 0] <= 2 * width * EMPTY, 0.0, rows[..., 0])
    basis = Basis(xp.broadcast_to(xp.asarray(first.astype(np.int32)), (count, n)), values)
    merged = merge_bands(backend, basis, rows[..., -1], weights, k)

    tallies = xp.stack([part.banded_r.tally for part in parts], axis=2)
    tally = dot(backend, tallies)
    tally[:, PEAK] = tallies[:, PEAK].max(axis=1)
    tally[:, RSS] += merged.tally[:, RSS]
    return BandedR(merged.rows, tally)
