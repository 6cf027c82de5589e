"""Exact products for many responses to one design, by matrix products that span the responses."""

from dataclasses import replace

import numpy as np

from gpuaurora._backend.numpy.compensated import two_product
from gpuaurora._backend.numpy.exact_gram import (
    NOBS,
    NOT_ONES,
    SUMS,
    TILE,
    WEIGHT,
    Products,
    combined,
    cut,
    is_weighted,
    padded,
    segment_length,
)
from gpuaurora._backend.numpy.stacks import BLOCK, Each
from gpuaurora._backend.numpy.tiles import clear_unused
from gpuaurora._records import packed_places, upper_places
from gpuaurora._rows import Rows
from gpuaurora._types import Array

MOST_ROWS, MOST_COLUMNS = 8192, 12  # for `gapped_products`, whose table must pay for itself in one run


def shared_products(rows: Rows) -> tuple[Products, Products, Products]:
    """For flat rows with one design: ``[X | 1]`` with itself, each y with ``[X | 1]``, and each y with itself."""
    count, p, length = rows.count, rows.p, segment_length(rows.n, rows.p)
    total, width = -(-rows.n // length), padded(p + 1)
    room, models = -(-count // BLOCK) * BLOCK, max(TILE // (2 * BLOCK * length), 1) * BLOCK
    design, responses = np.zeros((3, width, length)), np.zeros((3, min(models, room), length))
    xx, xy, yy = np.empty((2, 1, total, width, width)), np.empty((2, total, room, width)), np.empty((2, room, total))
    unit_x, unit_y = np.empty((1, total, p + 1)), np.empty((room, total))
    target = np.broadcast_to(rows.target, (count, rows.n))

    for segment in range(total):
        span = slice(segment * length, (segment + 1) * length)
        part = rows if total == 1 else rows.between(span.start, span.stop)
        X, X_whole, X_fraction = design[..., : part.n]
        X[:p], X[p] = part.X[0].T, 1
        # A gap in a response stays NaN, which sends that model on to a factor of its own.
        given = clear_unused([X[None]], part)
        weights = given[0] if given is not None and is_weighted(given) else None
        unit_x[0, segment] = cut(Each, X[: p + 1], weights, X_whole[: p + 1], X_fraction[: p + 1])
        xx[:, 0, segment] = X_whole @ X_whole.T, (X + X_whole) @ X_fraction.T
        for first in range(0, count, models):
            some = target[first : first + models, span]
            at, (y, whole, fraction) = slice(first, first + len(some)), responses[:, : len(some), : part.n]
            y[...] = some
            if given is not None:
                y[:, given[0] == 0] = 0
            unit_y[at, segment] = cut(Each, y, weights, whole, fraction)
            yy[:, at, segment] = np.vecdot(whole, whole), np.vecdot(y, fraction) + np.vecdot(whole, fraction)
            blocks = -(-len(some) // BLOCK)
            whole, fraction = responses.reshape(3, -1, BLOCK, length)[1:, :blocks, :, : part.n]
            hi, lo = (half[segment, first : first + blocks * BLOCK].reshape(blocks, BLOCK, width) for half in xy)
            np.matmul(whole, X_whole.T, out=hi)
            np.matmul(whole, X_fraction.T, out=lo)
            lo += fraction @ X.T

    xx, yy, unit_y = xx[..., : p + 1, : p + 1], yy[:, :count, :, None, None], unit_y[:count, :, None]
    xy = xy[:, :, :count, None, : p + 1].swapaxes(1, 2)
    of_design = combined(Products(xx[0], (xx[1] + xx[1].mT) / 2, unit_x, unit_x))
    of_response = combined(Products(yy[0], yy[1], unit_y, unit_y))
    both = combined(Products(xy[0], xy[1], unit_y, unit_x), of_response.unit_a, of_design.unit_a)
    return of_design, both, of_response


def complete_rows(rows: Rows) -> Array:
    """Flags for the rows of a shared design, in flat rows, that have no gap and some weight."""
    complete = ~np.isnan(rows.X[0]).any(axis=1)
    return complete if rows.weights is None else complete & (rows.weights[0] != 0) & ~np.isnan(rows.weights[0])


def takes_gaps(rows: Rows) -> bool:
    small = rows.n <= MOST_ROWS and rows.p <= MOST_COLUMNS
    return small and rows.omit and rows.weights is None and rows.pieces is None


def gapped_products(rows: Rows) -> tuple[Products, Array]:
    """As `own_products`, for flat rows whose models differ in their gaps but share X. The units are the whole X's.

    Each row's products are tabled in two pieces, both short enough to add up exactly. One matrix product with the
    flags of the rows that count then gives every model's sums.
    """
    count, p, complete = rows.count, rows.p, complete_rows(rows)
    y = np.array(np.broadcast_to(rows.target, (count, rows.n)), float)
    live = ~np.isnan(y) & complete
    y.view(np.int64)[...] &= np.negative(live, dtype=np.int64)
    design, both, response = shared_products(replace(rows, y=y, offset=None))

    unit = design.unit_a[0]
    columns = np.where(complete, np.vstack([rows.X[0].T, np.ones(rows.n)]), 0) * unit[:, None]
    left, right = np.divmod(upper_places(p + 1), p + 1)
    product, error = two_product(columns[left], columns[right])
    whole, offset = np.rint(product), 3.0 * 2 ** rows.n.bit_length()
    table = np.concatenate([whole, (product - whole + error + offset) - offset])
    sums = (table @ live.T.astype(float)).reshape(2, len(left), count)

    hi, lo = halves = sums[:, packed_places(p + 1)]  # with the ones, for now, in the place of y
    tallies, units = np.zeros((SUMS + p, count)), np.empty((p + 1, count))
    tallies[NOBS] = tallies[WEIGHT] = hi[p, p] / unit[p] ** 2
    tallies[NOT_ONES] = (rows.X[0, complete, 0] != 1).any()
    tallies[SUMS:] = (hi[p, :p] + lo[p, :p]) / (unit[:p, None] * unit[p])
    # Gaps that take nearly all of a column leave too few bits of it.
    hi[0, 0, ~(hi.diagonal()[:, :p] >= design.hi[0].diagonal()[:p] / 2**7).all(axis=1)] = np.nan
    for half, with_design, with_itself in zip(halves, both[:2], response[:2], strict=True):
        half[p, :p] = half[:p, p] = with_design[:, 0, :p].T
        half[p, p] = with_itself[:, 0, 0]
    units[:p], units[p] = unit[:p, None], response.unit_a[:, 0]
    return Products(hi.T, lo.T, units.T, units.T), tallies.T
