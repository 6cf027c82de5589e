"""What a smoother reads from its points, whether they are at hand or come a piece at a time."""

from dataclasses import dataclass, replace

import numpy as np

from gpuaurora._backend.protocol import Backend
from gpuaurora._bands import EMPTY, PEAK, RSS, Basis, Triangles
from gpuaurora._rows import Rows
from gpuaurora._spline.basis import Design, Grid
from gpuaurora._spline.search import log_shares
from gpuaurora._types import Array

Units = tuple[Array, Array] | None  # of each series' y and of its weights


class Series:
    """Series whose rows are on the device."""

    def __init__(self, backend: Backend, rows: Rows, grid: Grid, design: Design | None) -> None:
        self.backend, self.rows, self.k = backend, rows.flat(backend.xp), grid.n_basis
        self.design = design = Design.of(backend, self.rows.X[..., 0], grid) if design is None else design
        self.origin, self.span = design.origin, design.span
        self.y = design.in_order(backend, self.rows.y)
        self.weights = None if rows.weights is None else design.in_order(backend, self.rows.weights)

    def _values(self, units: Units) -> tuple[Array, Array | None]:
        if units is None:
            return self.y, self.weights
        weight_unit = self.backend.xp.broadcast_to(units[1][:, None], (self.rows.count, self.rows.n))
        return self.y / units[0][:, None], (1 if self.weights is None else self.weights) / weight_unit

    def fold(self, units: Units, first: int = 0, k: int | None = None) -> Triangles:
        """Of the `k` functions from the `first`, if the points reach no others."""
        basis = self.design.basis
        basis = basis._replace(first=basis.first - first) if first else basis
        return self.backend.bands.fold(basis, *self._values(units), self.rows.count, k or self.k, self.rows.omit)

    def log_shares(self, units: Units, total: Array) -> Array:
        return log_shares(self.backend, self.design.basis, *self._values(units), total)

    def fitted(self, coef: Array) -> Array:
        return self.design.as_given(self.backend, self.backend.bands.evaluate(self.design.basis, coef))


@dataclass(frozen=True)
class _Part:
    """The triangles of a piece, whose points reach only the functions from the `first`."""

    first: int
    triangles: Triangles


class TallSeries:
    """Series with one x, whose `pieces` are each sorted and folded alone. Their triangles are then folded as rows."""

    def __init__(self, backend: Backend, rows: Rows, grid: Grid) -> None:
        self.backend, self.rows, self.grid = backend, rows, grid
        self.points = replace(rows, y=np.broadcast_to(0.0, rows.n), weights=None)
        ends = rows.pieces.each(backend, self.points, lambda _, piece: grid.ends(backend, self._x(piece)))
        self.origin, self.span = grid.frame(backend, backend.xp.concatenate(ends, axis=1))

    def _x(self, piece: Rows) -> Array:
        return piece.X[(0,) * (piece.X.ndim - 2)].T.astype(float, copy=False)

    def _series(self, piece: Rows) -> Series:
        design = Design.of(self.backend, self._x(piece), self.grid, (self.origin, self.span))
        return Series(self.backend, piece, self.grid, design)

    def fold(self, units: Units) -> Triangles:
        def fold_piece(_: slice, piece: Rows) -> _Part:
            series = self._series(piece)
            first, last = int(series.design.basis.first.min()), int(series.design.basis.first.max())
            return _Part(first, series.fold(units, first, last - first + self.grid.degree + 1))

        return _merge(self.backend, self.rows.pieces.each(self.backend, self.rows, fold_piece), self.grid.n_basis)

    def log_shares(self, units: Units, total: Array) -> Array:
        each = self.rows.pieces.each
        return sum(each(self.backend, self.rows, lambda _, piece: self._series(piece).log_shares(units, total)))

    def fitted(self, coef: Array) -> Array:
        """On the host if y is, since it is as large."""
        backend = self.backend
        on_device = backend.holds(self.rows.y)
        out = (backend.xp if on_device else np).empty((len(coef), self.rows.n))

        def evaluate(span: slice, piece: Rows) -> None:
            values = backend.bands.evaluate(self.grid.basis(backend, self._x(piece), self.origin, self.span), coef)
            out[:, span] = values if on_device else backend.get(values)

        self.rows.pieces.each(backend, self.points, evaluate)
        return out


def _merge(backend: Backend, parts: list[_Part], k: int) -> Triangles:
    xp = backend.xp
    columns = np.concatenate([part.first + np.arange(part.triangles.rows.shape[1]) for part in parts])
    order = np.argsort(columns, kind="stable")
    rows = xp.concatenate([part.triangles.rows for part in parts], axis=1)[:, xp.asarray(order)]
    (count, n, _), width = rows.shape, rows.shape[2] - 1
    # A row that starts among the last functions is padded with zeros in front, to be as wide as the rest.
    first = np.minimum(columns[order], k - width)
    padded = xp.concatenate([xp.zeros((count, n, width - 1)), xp.ones((count, n, 1)), rows[..., 1:-1]], axis=2)
    places = np.arange(width) + (width - 1 - (columns[order] - first))[:, None]
    values = padded[:, xp.arange(n)[:, None], xp.asarray(places)].transpose(2, 0, 1)
    weights = xp.where(rows[..., 0] <= 2 * width * EMPTY, 0.0, rows[..., 0])
    basis = Basis(xp.broadcast_to(xp.asarray(first.astype(np.int32)), (count, n)), values)
    merged = backend.bands.merge(basis, rows[..., -1], weights, k)

    tallies = xp.stack([part.triangles.tally for part in parts], axis=2)
    tally = backend.dot(tallies)
    tally[:, PEAK] = tallies[:, PEAK].max(axis=1)
    tally[:, RSS] += merged.tally[:, RSS]
    return Triangles(merged.rows, tally)
