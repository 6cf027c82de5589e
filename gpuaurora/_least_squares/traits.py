"""The scanned term for pairs of many traits and many columns, by matrix products.

By the Frisch-Waugh-Lovell theorem, the slope of column v is ``v'We / s``, where e is the trait's residual on the
covariates, and s is the residual sum of squares of v on them. BLAS or cuBLAS gives ``v'We`` for all pairs, and a
kernel for chosen ones. To make that exact, each factor is split into a head of 26 bits below its norm and a tail, as in
Ozaki, Ogita, Oishi and Rump's scheme: the heads' product has no rounding error, and that of the others is 2^-26 times
smaller than usual.
"""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.elementwise import elementwise
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.basis import Basis
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.fit import LinearOptions, SharedDesign, factor_design
from gpuaurora._least_squares.kernels.projection import project
from gpuaurora._least_squares.passes import fit_by_qr
from gpuaurora._least_squares.projection import Projector
from gpuaurora._least_squares.rank import default_tol
from gpuaurora._least_squares.records import cross_words, inverse_factor, packed_places, schemas
from gpuaurora._linalg.products import added, paired_products, rows_times_coef
from gpuaurora._linalg.rules import EPS
from gpuaurora._status import Status
from gpuaurora._trace.tracer import Value
from gpuaurora._types import Array

_TILE_ROWS = 8192  # of the columns' float64 copy, which is made a tile at a time
# The error of v'We over |v| |We|. A tail's entries are under 2^-25 of the norm, and BLAS sums blocks of a few hundred
# terms, so that 8 EPS of that is about four standard deviations, if roundings are independent.
_SPLIT_ERROR = 2.0**-22 * EPS
_SUM_ERROR = 16 * rules.CROSS_ROUNDING  # of a quantity that is formed from cross products; an empirical margin
_LEAST_LEFT = 1 / 16  # of a trait's residual sum of squares. The subtraction then costs `rss` at most four bits


def _head(value: Value, norm: Value) -> Value:
    """`value`, rounded to a multiple of a power of two that is between 2^-26 and 2^-24 of `norm`."""
    offset = norm * 2.0**28  # exact, so that a fused multiply-add changes nothing
    return (value + offset) - offset


def _split_column(value: Value, weight: Value, norm: Value) -> tuple[Value, Value]:
    value = _used(value, weight)
    return (head := _head(value, norm)), value - head


def _used(value: Value, weight: Value) -> Value:
    return np.where((weight != 0) & np.isfinite(value), value, 0.0)


def _split_residual(hi: Value, lo: Value, weight: Value, norm: Value) -> tuple[Value, Value]:
    """The head and the tail of ``weight (hi + lo)``. The product of two numbers' own heads is exact."""
    weight_head, hi_head = _head(weight, weight / 2), _head(hi, hi / 2)
    head = _head(weight * hi, norm)
    rest = weight_head * (hi - hi_head) + (weight - weight_head) * hi + weight * lo
    return _used(head, weight), _used((weight_head * hi_head - head) + rest, weight)


def _fit_pair(
    head: Value,
    tail: Value,
    s: Value,
    s_low: Value,
    aliased: Value,
    scale: Value,
    null_rss: Value,
    error: Value,
    df: Value,
) -> tuple[Value, Value, Value]:
    """The slope, its standard error and the residual sum of squares, from ``v'We = head + tail``.

    ``error * scale`` bounds the error of that. The slope is NaN unless it is right to rounding.
    """
    product = head + tail
    kept = product - head
    product_low = (head - (product - kept)) + (tail - kept)  # Knuth's TwoSum
    inverse = 1 / s
    rough = _head(product * inverse, product * inverse / 2)
    s_head = _head(s, s / 2)
    slope = rough + (((product - rough * s_head) - rough * (s - s_head)) + (product_low - rough * s_low)) * inverse
    rss = null_rss - product * slope
    is_sure = (error * scale <= EPS / 4 * abs(product)) & (rss >= _LEAST_LEFT * null_rss)
    slope = np.where(aliased > 0, 0 * null_rss, np.where(is_sure, slope, np.nan))
    return slope, np.sqrt(rss * inverse / df), np.where(aliased > 0, null_rss, rss)


Pairs = tuple[Array, Array]  # on the host: the number of each pair's trait, and that of its column


class _Block(NamedTuple):
    """The pairs that have one range of the columns."""

    columns: slice
    places: Any  # indexes the results
    of_traits: Any  # indexes a value of each trait, to give that of each pair
    of_columns: Any  # the same, for a value of each column of the range

    def multiply(self, backend: Backend, residuals: Array, columns: Array) -> Array:
        """Each pair's products, for ``(words, T, n)`` residuals."""
        if not isinstance(self.of_columns, slice):
            return paired_products(backend, residuals, columns, self.of_traits, self.of_columns)
        words, traits, n = residuals.shape
        return (residuals.reshape(-1, n) @ columns.astype(float, copy=False).T).reshape(words, traits, -1)


def _blocks(backend: Backend, count: int, width: int, pairs: Pairs | None) -> Iterator[_Block]:
    ranges = [slice(first, min(first + width, count)) for first in range(0, count, width)]
    if pairs is None:
        yield from (_Block(at, np.s_[:, at], np.s_[:, None], np.s_[:]) for at in ranges)
        return
    numbers = pairs[1] // width
    in_ranges = np.split(np.argsort(numbers, kind="stable"), np.bincount(numbers).cumsum()[:-1])
    for at, places in zip(ranges, in_ranges, strict=True):
        yield _Block(at, *map(backend.put, (places, pairs[0][places], pairs[1][places] - at.start)))


class _Traits(NamedTuple):
    """Some traits' fits on the covariates alone."""

    residuals: Array  # (1, T, n) or, if they are split, the heads and the tails: (2, T, n). They include the weights
    rss: Array  # NaN for a trait with gaps, a fault, an exact fit or an extreme scale
    response: Array  # the norm of the trait
    error: Array  # bounds the error of v'We, over |v|


class _Columns(NamedTuple):
    """Some columns' fits on the covariates."""

    s: Array  # the residual sum of squares. NaN unless it is right to rounding, and the column is certainly not aliased
    s_low: Array
    aliased: Array  # whether the covariates certainly explain it
    norm: Array  # bounds the unweighted norm


class TraitScan:
    """What all pairs share: the factor and the Gram matrix of the covariates."""

    def __init__(self, backend: Backend, covariates: Rows, shared: SharedDesign, options: LinearOptions) -> None:
        xp, p = backend.xp, covariates.p
        self.backend, self.covariates, self.shared, self.options = backend, covariates, shared, options
        self.of_traits = Projector.of(backend, covariates)
        self.of_columns = Basis.of(xp, replace(covariates, column=covariates.y))
        weights, schema = self.of_columns.weights, schemas(p).factor
        self.weights = xp.ones(covariates.n) if weights is None else weights
        self.least_root, self.greatest_root = (
            math.sqrt(float(weight))
            for weight in (xp.where(self.weights > 0, self.weights, np.inf).min(), self.weights.max())
        )
        self.inverse, self.scale = inverse_factor(xp, shared.factor[0], p), shared.factor[0, schema.scale]
        self.nobs, self.rank, self.frobenius, self.contraction = backend.get(shared.factor)[
            0, [schema.nobs, schema.rank, schema.frobenius, schema.contraction]
        ].tolist()
        places = backend.put(packed_places(p + 2)[:p, :p].copy())
        self.gram = [word[0][places] for word in cross_words(self.of_traits.known[None], p)]

    @classmethod
    def of(cls, backend: Backend, rows: Rows, options: LinearOptions) -> "TraitScan | None":
        """None if the covariates have no fit of their own, or leave a column no degrees of freedom."""
        xp, schema = backend.xp, schemas(rows.p - 1).factor
        weights = None if rows.weights is None else backend.put(rows.weights)
        covariates = Rows(backend.put(rows.X), xp.zeros(rows.n), weights, (1,), rows.omit)
        tol = default_tol(rows.X) if options.tol is None else options.tol
        shared = factor_design(backend, covariates, replace(options, tol=tol, refine=True))
        if shared is None:
            return None
        status, nobs, rank = backend.get(shared.factor)[0, [schema.status, schema.nobs, schema.rank]]
        return (
            cls(backend, covariates, shared, options) if status <= Status.RANK_DEFICIENT and nobs > rank + 1 else None
        )

    def _fit_traits(self, y: Array) -> _Traits:
        backend, xp, E = self.backend, self.backend.xp, schemas(self.covariates.p).estimate
        rows = replace(self.covariates, y=y, batch=(len(y),))
        first_pass = partial(self.of_traits.fit, own_rows=fit_by_qr)
        null, _ = solve_exactly(backend, rows, self.shared.settings, first_pass, self.shared.factor)
        rss, residual, response = (null.estimate[:, field] for field in (E.rss, E.residual, E.response))
        usable = (null.status <= Status.RANK_DEFICIENT.value) & (residual >= rules.LOWEST_NORM)
        usable &= (response <= rules.HIGHEST_NORM) & (null.factor[:, schemas(rows.p).factor.nobs] == self.nobs)
        rss = xp.where(usable, rss, np.nan)
        hi, lo = rows_times_coef(backend, rows.X, null.coef, low=null.estimate[:, E.low], minus_from=y, in_two=True)
        norm = self.greatest_root * residual
        head, tail = elementwise(backend, _split_residual, hi, lo, self.weights, norm[:, None])
        if not self.options.refine:  # then the slopes need only be as accurate as Householder QR's
            return _Traits((head + tail)[None], rss, response, xp.zeros_like(rss))
        size = response + (abs(null.coef) * self.scale).sum(axis=1)
        precision = self.frobenius * max(_SUM_ERROR, EPS**2 * min(self.frobenius, rules.ONE_STEP_LIMIT))  # of the fit
        error = _SPLIT_ERROR * norm + precision * self.greatest_root * size
        return _Traits(xp.stack([head, tail]), rss, response, error)

    def _fit_columns(self, columns: Array, missing: float) -> _Columns:
        """For any b, with ``g = X'Wv - X'WX b``, s is ``v'Wv - b'(X'Wv + g) - |R^-T g|^2``. A close b makes g small."""
        backend, xp, p = self.backend, self.backend.xp, self.covariates.p
        rows, schema = replace(self.covariates, batch=(len(columns),), column=columns, missing=missing), schemas(p + 1)
        sums = added(backend, project(backend, rows, self.of_columns))
        (cross, cross_low), (square, square_low) = sums[..., :p].transpose(1, 0, 2), sums[..., p].T
        b = cross @ self.inverse @ self.inverse.T
        gradient = rows_times_coef(backend, self.gram[0], b, minus_from=cross) + (cross_low - b @ self.gram[1])
        gain = ((gradient @ self.inverse) ** 2).sum(axis=1)
        small = square_low - (b * (cross_low + gradient)).sum(axis=1) - gain
        large, lost = rows_times_coef(backend, cross[:, None], b, minus_from=square[:, None], in_two=True)[..., 0]
        s = large + (lost + small)

        size, tol = xp.sqrt(square) + abs(b) @ self.scale, self.shared.settings.tol
        error = _SUM_ERROR * size * size + self.contraction * gain + 4 * EPS * (abs(b) * abs(gradient)).sum(axis=1)
        complete = sums[:, 0, schema.projection.gaps] == 0
        in_range = complete & (square >= rules.LOWEST_NORM**2) & (square <= rules.HIGHEST_NORM**2)
        # The rank rule compares the root of s with `tol` times a length between size / sqrt(p + 1) and size.
        aliased = in_range & (4 * (p + 1) * (abs(s) + error) <= (tol * size) ** 2)
        aliased |= complete & (sums[:, 0, schema.projection.magnitude] == 0)
        usable = in_range & (error <= EPS / 4 * s) & (s >= (2 * tol * size) ** 2)
        s_low = (large - s) + (lost + small)
        return _Columns(xp.where(usable, s, np.nan), s_low, aliased, xp.sqrt(square) / self.least_root)

    def _products(self, traits: _Traits, columns: Array, norm: Array, block: _Block) -> tuple[Array, Array]:
        """``v'We`` for each pair, as a head and a tail."""
        backend, total = self.backend, None
        for first in range(0, columns.shape[1], _TILE_ROWS):
            at = slice(first, first + _TILE_ROWS)
            residuals, tile = traits.residuals[..., at], (columns[:, at], self.weights[at])
            if columns.dtype.itemsize == 1:  # a byte is finite, and its own head
                product = block.multiply(backend, residuals, tile[0])
            elif not self.options.refine:
                product = block.multiply(backend, residuals, elementwise(backend, _used, *tile))
            else:
                head, tail = elementwise(backend, _split_column, *tile, norm[:, None])
                product = block.multiply(backend, residuals, head)
                if tail.any():
                    product[1:] += block.multiply(backend, residuals[:1] + residuals[1:], tail)
            total = product if total is None else total + product
        products: Array = total
        return products[0], products[1] if self.options.refine else 0.0

    def fit(
        self, y: Array, count: int, columns_at: Callable[[slice], Array], missing: float, pairs: Pairs | None
    ) -> dict[str, Array]:
        """The fields of a scanned term, as ``(T, count)`` arrays, or for `pairs` that use all `count` columns.

        `columns_at` gives a range of the columns. `coef` is NaN for each pair that must be fitted another way.
        """
        backend, xp, traits = self.backend, self.backend.xp, self._fit_traits(y)
        shape = (len(y), count) if pairs is None else pairs[0].shape
        coef, stderr, rss, response = xp.empty((4, *shape))
        aliased, df = xp.empty(shape, bool), self.nobs - self.rank - 1
        width = max(backend.scratch_size // max(min(y.shape[1], _TILE_ROWS), 2 * len(y)), 1024)
        for block in _blocks(backend, count, width, pairs):
            columns, at = columns_at(block.columns), block.places
            own = self._fit_columns(columns, missing)
            known = [field[block.of_columns] for field in own]
            known += traits.rss[block.of_traits], traits.error[block.of_traits]
            products = self._products(traits, columns, own.norm, block)
            coef[at], stderr[at], rss[at] = elementwise(backend, _fit_pair, *products, *known, df)
            aliased[at], response[at] = own.aliased[block.of_columns], traits.response[block.of_traits]
        is_deficient = aliased | (self.rank < self.covariates.p)
        return {
            "coef": coef,
            "stderr": stderr,
            "rss": rss,
            "aliased": aliased,
            "rank": xp.subtract(int(self.rank) + 1, aliased, dtype=np.int64),
            "status": is_deficient * np.int8(Status.RANK_DEFICIENT),
            "nobs": xp.full(shape, int(self.nobs)),
            "response norm": response,
        }
