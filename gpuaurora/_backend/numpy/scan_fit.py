"""Scans by the Gram route. The covariates are factored once, and each column only borders that factor."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy import cross_fit, gram_fit
from gpuaurora._backend.numpy import exact_gram as gram
from gpuaurora._backend.numpy.compensated import Pair, power_above, shortened, two_product, two_sum
from gpuaurora._backend.numpy.gram_inverse import Inverse
from gpuaurora._backend.numpy.shared_gram import shared_products
from gpuaurora._backend.numpy.sliding import row_products
from gpuaurora._backend.numpy.stacks import Stacks, for_width
from gpuaurora._records import Settings, Solution, layouts, packed_places, unpack, upper_places
from gpuaurora._rows import Rows
from gpuaurora._status import Pending
from gpuaurora._types import Array

_LARGEST_TABLE = 2**23  # of the covariates' products in each row, which columns with gaps need
_TILE = 2**18  # entries of the columns that are marked at a time


def _less(stacks: Stacks, total: Pair, products: Pair, coef: Pair) -> Pair:
    """``total - products @ coef``. The first two are as `gram_fit.parts` gives them."""
    short = shortened(coef[0], stacks.inner(abs(coef[0]), np.ones(coef[0].shape[1]))[:, None] + 1)
    rest = total[1] - stacks.inner(products[1], coef[0]) - stacks.inner(products[0], (coef[0] - short) + coef[1])
    return two_sum(total[0] - stacks.inner(products[0], short), rest)


def _less_product(a: Pair, b: Pair, c: Pair) -> Pair:
    """``a - b c``."""
    product, lost = two_product(b[0], c[0])
    hi, lo = two_sum(a[0], -product)
    return two_sum(hi, lo + (a[1] - lost) - (b[0] * c[1] + b[1] * c[0]))


class Scanner:
    """What the models of a scan share. `base` is the fit of y to the covariates alone, to two doubles."""

    def __init__(self, rows: Rows, base: Solution) -> None:
        self.p, self.factor, self.stacks = rows.p, base.factor, for_width(rows.p)
        self.coef = base.coef, base.estimate[:, layouts(rows.p - 1).estimate.low]
        table = np.column_stack([rows.X, rows.y]).astype(float, copy=False)
        self.others = Rows(table, rows.y, rows.weights, (), rows.omit)
        self.counted = ~np.isnan(table).any(axis=1) & (rows.weights is None or rows.weights > 0)

    def _products(self, columns: Array) -> tuple[gram.Products, gram.Products, gram.Products]:
        return shared_products(replace(self.others, y=columns, batch=columns.shape[:1]).flat(np))

    def _beside(self, shared: Array, own: Array) -> Array:
        """The covariates' values, and then the scanned column's."""
        joined = self.stacks.empty((len(own), self.p))
        joined[:, :-1], joined[:, -1] = shared, own
        return joined

    def _whole(self, rows: Rows, columns: Array, solution: Solution, settings: Settings) -> None:
        """Fit columns that have no gaps of their own. Any other gets RETRY."""
        m, stacks, factor, F = self.p - 1, self.stacks, self.factor, layouts(self.p - 1).factor
        design, both, own = self._products(columns)
        shared = tuple(half[:1] for half in gram_fit.parts(stacks, design.hi, design.lo))
        crossed = gram_fit.parts(stacks, both.hi[:, 0], both.lo[:, 0])
        square = gram_fit.parts(stacks, own.hi[:, 0, 0], own.lo[:, 0, 0])
        unit, unit_y, own_unit = design.unit_a[:, :m], design.unit_a[:, m], stacks.arranged(own.unit_a[:, 0])

        def each(value: Array) -> Array:
            return np.broadcast_to(value, own_unit.shape)

        def take(halves: Any, *index: Any) -> Pair:
            return halves[0][:, *index], halves[1][:, *index]

        # The column's own regression on the covariates gives the last column of the inverse factor.
        corner, border = take(shared, slice(m), slice(m)), take(crossed, slice(m))
        root = unpack(np, factor[:, F.inverse], m) / unit[..., None]
        diagonal = (corner[0] + corner[1]).diagonal(0, 1, 2)
        left = gram_fit.estimate(stacks, corner, border, square, root, diagonal)
        last = 1 / np.sqrt(left.rss)
        column = left.coef * -last[:, None]
        variances = self._beside((factor[:, F.spread] / unit) ** 2 + column * column, last * last)
        squares = self._beside(diagonal, square[0] + square[1])
        inverse = Inverse(root, variances, np.sqrt(stacks.inner(variances, squares)))

        # Its coefficient is that of y's residuals on its own, and the others give way to it.
        base = tuple(half * unit_y / unit for half in self.coef)
        yy = take(shared, m, m)
        along, remainder = _less(stacks, take(crossed, m), border, base), _less(stacks, square, border, left[:2])
        rough = along[0] / remainder[0]
        slope = two_sum(rough, _less_product(along, remainder, (rough, 0.0))[0] / remainder[0])
        others = _less_product(base, left[:2], (slope[0][:, None], slope[1][:, None]))
        rss = _less_product(_less(stacks, yy, take(shared, m, slice(m)), base), along, slope)[0]
        # Only the part of the fit that the column adds has its errors magnified by the whole inverse.
        base_size, own_size = stacks.inner(base[0] * base[0], diagonal) + yy[0], slope[0] * slope[0] * left.size
        errors = 2 * inverse.frobenius * np.sqrt(own_size) + np.sqrt(squares[:, m] * base_size) * last
        coef, low = map(self._beside, others, slope)
        found = gram_fit.Estimate(coef, low, rss, base_size + own_size)

        response, ones, nobs, rank = yy[0] + yy[1], factor[:, F.ones], factor[:, F.nobs], factor[:, F.rank] + 1
        sound = gram_fit.is_in_range(squares[:, m], own_unit) & gram_fit.is_in_range(response, unit_y)
        sound &= inverse.frobenius <= gram_fit.frobenius_limit(settings.tol)
        sound &= (nobs >= max(self.p, settings.min_rows)) & np.isfinite(found.rss)
        fitted, unit_ones = gram_fit.Fitted(found, (each(yy[0]), each(yy[1])), each(unit_y)), design.unit_a[0, -1]
        if factor[0, F.constant]:
            fitted.centre(take(shared, -1, -1), take(shared, m, -1), unit_ones)
        else:
            sums = np.add(*take(shared, -1, slice(m))) / unit_ones
            effects = stacks.apply(root.mT, sums)
            effect = stacks.inner(column, sums) + last * np.add(*take(crossed, -1)) / unit_ones
            sound &= ~rules.may_span_constant(stacks.inner(effects, effects) + effect * effect, ones)

        units, status = self._beside(unit, own_unit), np.where(sound, int(factor[0, F.status]), Pending.RETRY.value)
        kept = np.broadcast_to(np.append(factor[0, F.scale] > 0, True), units.shape)
        fields = {"scale": self._beside(factor[:, F.scale], np.sqrt(squares[:, m]) / own_unit), "status": status}
        fields |= {"spread": np.sqrt(variances) * units, "rank": rank, "frobenius": inverse.frobenius}
        fields["contraction"] = rules.contraction_of(inverse.frobenius, 0.0)
        self._store(solution.factor, self._beside(column, last), units, fields)
        inverse = inverse._replace(frobenius=errors / np.sqrt(found.size))
        whole = gram_fit.Design(stacks, corner, squares, units, kept, inverse, nobs, rank)
        gram_fit.conclude(rows, solution, whole, fitted, status, settings.refine)

    def _store(self, factors: Array, column: Array, units: Array, fields: dict[str, Array]) -> None:
        """Fill in factor records: the covariates' own, with the last `column` of the inverse and these `fields`."""
        p, count, F, known = self.p, len(factors), layouts(self.p).factor, layouts(self.p - 1).factor
        record, places = np.zeros(F.size), packed_places(p)
        record[places[:-1, :-1].flat[upper_places(p - 1)]] = self.factor[0, known.inverse]
        record[F.status :] = self.factor[0, known.status :]
        factors[...] = record
        factors[:, places[-1]] = (column * units)[:count]
        for field, values in fields.items():
            factors[:, getattr(F, field)] = values[:count]

    @cached_property
    def _table(self) -> tuple[Array, Array]:
        """Each row's triangle record as two whole numbers, which add up exactly in any order; and their units."""
        rows = self.others
        weights = None if rows.weights is None else rows.weights.astype(float)[None]
        hi, lo = (half[0] for half in row_products(rows.X.T[None].copy(), weights, None, True))
        unit, finer = power_above(abs(hi).sum(axis=1))[:, None] * 2.0**-52, 2.0 ** (51 - rows.n.bit_length())
        whole = np.rint(hi / unit)
        rest = np.rint(((hi / unit - whole) + lo / unit) * finer)
        return np.concatenate([whole, rest]), np.concatenate([unit, unit / finer])

    def _gapped(self, rows: Rows, columns: Array, solution: Solution, settings: Settings) -> None:
        """Fit columns whose gaps leave each model its own products of the covariates."""
        p, (table, units), count = self.p, self._table, len(columns)
        layout, known, places = layouts(p), layouts(p - 1).triangle, packed_places(p + 2)
        sums, run = np.empty((len(table), count)), max(_TILE // rows.n, 16)
        for first in range(0, count, run):
            some = columns[first : first + run]
            present = some == some
            np.matmul(table, present.astype(float).T, out=sums[:, first : first + run])
            some.view(np.int64)[...] *= present
        sums *= units
        _, both, own = self._products(columns)

        cross, others = np.empty((layout.cross.size, count)), np.delete(np.arange(p + 2), p - 1)
        inherited = places[np.ix_(others, others)].flat[upper_places(p + 1)]
        for half, start in enumerate((0, layout.triangle.size)):
            cross[start + inherited] = sums[half * known.size :][known.entries]
            cross[start + places[p - 1, others]] = (both[half][:, 0] / both.unit_a / both.unit_b).T
            cross[start + places[p - 1, p - 1]] = (own[half][:, 0] / own.unit_a / own.unit_a)[:, 0]
        cross[layout.triangle.nobs : layout.triangle.size] = sums.reshape(2, -1, count)[:, known.nobs :].sum(axis=0)
        # Products are known relative to the covariates' whole norms, so the gaps must leave most of each.
        diagonal = np.diagonal(packed_places(p + 1))
        whole = table[diagonal].sum(axis=1, keepdims=True) * units[diagonal]
        cross[layout.triangle.tiny] += ~(sums[diagonal] >= whole / 4).all(axis=0)
        cross_fit.fit_by_gram(rows, solution, settings, cross.T)

    def fit(self, rows: Rows, solution: Solution, settings: Settings) -> None:
        """As the primitive `fit_by_gram`, for a run of the scan's models."""
        columns, has_gaps = rows.column, np.zeros(rows.count, bool)
        assert columns is not None
        if not np.isnan(rows.missing) and (gaps := columns == rows.missing).any():
            columns = columns + np.array([0, np.nan]).take(gaps.view(np.uint8))
        if rows.omit and columns.dtype.kind == "f" and rows.n * layouts(self.p).cross.size <= _LARGEST_TABLE:
            has_gaps = (np.isnan(columns) & self.counted).any(axis=1)
        if not has_gaps.all():
            self._whole(rows, columns, solution, settings)
        if len(models := np.flatnonzero(has_gaps)):
            self._gapped(rows.only(models), np.ascontiguousarray(columns[models], float), solution, settings)
        solution.seen[...] = 0
        solution.seen[solution.status] = 1
