"""Cross products in two doubles, and the factor and the gradient that follow from them."""

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy.compensated import Pair, power_above, split, split_product, two_product, two_sum
from gpuaurora._backend.numpy.triangles import tallied_tile
from gpuaurora._records import LEAF_ROWS, Solution, layouts, packed_places, upper_places
from gpuaurora._rows import Rows
from gpuaurora._types import Array

_BITS, _LEVELS, _SEGMENT_ROWS = 20, 3, 4096  # of a scan's split products


def _add(a: Pair, b: Pair) -> Pair:
    hi, lost = two_sum(a[0], b[0])
    return hi, lost + (a[1] + b[1])


def _multiply(a: Pair, b: Pair) -> Pair:
    hi, lost = two_product(a[0], b[0])
    return hi, lost + (a[0] * b[1] + a[1] * b[0])


def _total(terms: Pair) -> Pair:
    """Over the first axis, normalised."""
    total = np.zeros(terms[0].shape[1:]), terms[1].sum(axis=0)
    for term in terms[0]:
        total = _add(total, (term, 0.0))
    return two_sum(*total)


def _entries(cross: Array, p: int) -> Pair:
    """The packed Gram matrices, with the models along the last axis."""
    layout = layouts(p)
    return cross[:, layout.triangle.entries].T.copy(), cross[:, layout.cross.lo].T.copy()


def _odd_ends(begin: Array, end: Array, unit: int, last: bool) -> tuple[Array, Array, Array, Array]:
    """The places outside whole units as ``(models, k)``, with flags for the real ones; and the whole units' range."""
    first, stop = -(-begin // unit), end // unit
    whole = (first < stop) & (not last)
    head_end, tail_begin = np.where(whole, first * unit, end), np.where(whole, stop * unit, end)
    head = np.maximum(head_end - begin, 0)
    k = np.arange((head + end - tail_begin).max(initial=0))
    places = np.where(k < head, begin + k, tail_begin + k - head)
    return places, places < end, np.where(whole, first, 0), np.where(whole, stop, 0)


def span_cross(rows: Rows, fan: int, levels: int) -> Array:
    layout, width = layouts(rows.p), rows.p + 2
    entries, tallies = layout.triangle.entries, slice(layout.triangle.entries.stop, layout.triangle.size)
    cross = np.zeros((rows.count, layout.cross.size))
    begin, end = (rows.per_model(np, rows.extras[name]) for name in ("begin", "end"))
    places, live, begin, end = _odd_ends(begin, end, LEAF_ROWS, levels == 0)
    tile, weights = tallied_tile(rows.gather(np, places, live), cross)
    left, right = np.divmod(upper_places(width), width)
    total: Pair = cross[:, entries], cross[:, layout.cross.lo]
    for k in range(tile.shape[2]):
        row = np.ascontiguousarray(tile[:, :, k])
        weighed = (row, np.zeros_like(row)) if weights is None else two_product(weights[:, k, None].copy(), row)
        total = _add(total, _multiply((weighed[0][:, left], weighed[1][:, left]), (row[:, right], 0.0)))

    tree, done = rows.extras["tree"], 0
    tree = tree.reshape(*tree.shape[:-1], -1, layout.cross.size)
    for level in range(levels):
        places, live, begin, end = _odd_ends(begin, end, fan, level == levels - 1)
        for k in range(places.shape[1]):
            nodes = rows.at_places(np, tree, done + np.where(live[:, k, None], places[:, k, None], 0), 2)[:, 0]
            nodes[~live[:, k]] = 0
            total = _add(total, (nodes[:, entries], nodes[:, layout.cross.lo]))
            cross[:, tallies] += nodes[:, tallies]
        done += rows.X.shape[-2] // (LEAF_ROWS * fan**level)
    cross[:, entries], cross[:, layout.cross.lo] = two_sum(*total)
    return cross


def _with_columns(vector: Pair, matrix: Array) -> Pair:
    """``vector @ matrix`` for ``(models or 1, k, m)`` matrices."""
    unit = power_above(abs(matrix).max(axis=1))
    pieces, left = split(matrix / unit[:, None], 1.0, _BITS, _LEVELS)
    hi, lo = split_product([*pieces, left[-1]], vector, power_above(abs(vector[0]).max(axis=1))[:, None], _BITS)
    return hi * unit, lo * unit


def scan_cross(rows: Rows, others: Array, weights: Array | None, shared: Array) -> Array:
    p, layout = rows.p, layouts(rows.p)
    with_others: Pair = (0.0, 0.0)
    with_itself: Pair = (0.0, 0.0)
    for first in range(0, rows.n, _SEGMENT_ROWS):
        part = slice(first, first + _SEGMENT_ROWS)
        column = rows.per_model(np, rows.column)[:, part].astype(float)
        column[column == rows.missing] = np.nan
        weighed: Pair = (column, 0.0)
        if weights is not None:
            column[:, weights[part] == 0] = 0
            weighed = two_product(weights[part], column)
        with_others = _add(with_others, _with_columns(weighed, others[None, :, part].mT))
        with_itself = _add(with_itself, _with_columns(weighed, column[:, :, None]))

    cross, places = np.empty((rows.count, layout.cross.size)), packed_places(p + 2)
    rest, known = np.delete(np.arange(p + 2), p - 1), layouts(p - 1)
    inherited = places[np.ix_(rest, rest)].flat[upper_places(p + 1)]
    cross[:, layout.triangle.entries.stop : layout.triangle.size] = shared[
        :, known.triangle.entries.stop : known.triangle.size
    ]
    for half, source in enumerate(_entries(shared, p - 1)):
        start = layout.cross.lo.start * half
        cross[:, start + inherited] = source.T
        cross[:, start + places[p - 1, rest]] = two_sum(*with_others)[half]
        cross[:, start + places[p - 1, p - 1]] = two_sum(*with_itself)[half][:, 0]
    cross[:, layout.triangle.tiny] += with_itself[0][:, 0] == 0
    return cross


def factor_cross(cross: Array, p: int) -> Array:
    width, places = p + 2, packed_places(p + 2)
    hi, lo = _entries(cross, p)
    original = hi[np.diagonal(places)]
    for k in range(width):
        row = places[k, k:] if k < p else places[k, k : k + 1]
        above, beside = places[: min(k, p), k, None], places[: min(k, p), k : k + len(row)]
        taken = _total(_multiply((hi[above], lo[above]), (hi[beside], lo[beside])))
        left = two_sum(*_add((hi[row], lo[row]), (-taken[0], -taken[1])))
        # One Newton step takes the reciprocal root to two doubles.
        pivot, rough = (left[0][0], left[1][0]), 1 / np.sqrt(left[0][0])
        square = _multiply(_multiply(pivot, (rough, 0.0)), (rough, 0.0))
        scaled = two_sum(*_multiply(left, (rough, rough * ((1 - square[0]) - square[1]) / 2)))
        vanishes = rules.resolved_square(pivot[0], np.sqrt(original[k]) / 4) == 0
        hi[row], lo[row] = (np.where(vanishes & np.isfinite(original[k]), 0, half) for half in scaled)
    hi[places[p, p + 1]] = 0
    triangles = cross[:, layouts(p).cross.hi].copy()
    triangles[:, layouts(p).triangle.entries] = hi.T
    return triangles


def cross_gradient(cross: Array, solution: Solution) -> Array:
    count, p = solution.coef.shape
    layout, places = layouts(p), packed_places(p + 2)
    hi, lo = _entries(cross, p)
    minus_b = -solution.coef.T[:, None]
    products = _multiply((hi[places[:p, : p + 1]], lo[places[:p, : p + 1]]), (minus_b, 0.0))
    left = np.add(*_add((hi[places[p, : p + 1]], lo[places[p, : p + 1]]), _total(products)))
    response, center = (solution.estimate[:, field] for field in (layout.estimate.response, layout.estimate.center))
    size = response + np.vecdot(abs(solution.coef), solution.factor[:, layout.factor.scale])

    def about_center(own: int, with_one: int) -> Array:
        return np.add(*_add((hi[own], lo[own]), _multiply((hi[with_one], lo[with_one]), (-center, 0.0))))

    sums = np.zeros((count, layout.sums.size))
    sums[:, layout.sums.gradient] = left[:p].T
    sums[:, layout.sums.squares] = rules.resolved_square(left[p] + (minus_b[:, 0] * left[:p]).sum(axis=0), size)
    sums[:, layout.sums.shifted] = shifted = about_center(places[p, p + 1], places[p + 1, p + 1])
    spread = about_center(places[p, p], places[p, p + 1]) - center * shifted
    sums[:, layout.sums.shifted_squares] = rules.resolved_square(spread, response)
    return sums
