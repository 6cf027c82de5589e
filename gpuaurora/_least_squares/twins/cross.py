"""Cross products in two doubles, and the factor and the gradient that follow from them."""

from collections.abc import Iterable
from dataclasses import replace
from itertools import pairwise

import numpy as np

from gpuaurora._batch.rows import Rows
from gpuaurora._least_squares import rules
from gpuaurora._least_squares.records import (
    Settings,
    Solution,
    Tree,
    cross_words,
    packed_places,
    schemas,
    upper_places,
)
from gpuaurora._least_squares.twins import refine, solver
from gpuaurora._least_squares.twins.tiles import load
from gpuaurora._least_squares.twins.tsqr import tally
from gpuaurora._linalg.twins.compensated import Pair, add, multiply, times, total, two_product, two_sum
from gpuaurora._types import Array


def _entries(cross: Array, p: int, places: Array) -> Pair:
    """The high and low parts of the entries at these places of each packed Gram matrix."""
    return cross.take(places, axis=1), cross.take(schemas(p).cross.lo.start + places, axis=1)


def _store(cross: Array, p: int, places: Array, values: Pair) -> None:
    cross[:, places], cross[:, schemas(p).cross.lo.start + places] = values


def _tallies(p: int) -> slice:
    return slice(schemas(p).triangle.entries.stop, schemas(p).triangle.size)


def _odd_ends(begin: Array, end: Array, unit: int, last: bool) -> tuple[Array, Array, Array, Array]:
    """Split each span into aligned blocks of `unit` and the elements left at its ends; all are left if `last`.

    Returns the indices of those left, padded to ``(models, k)``; flags for the real ones; and the range of the blocks.
    """
    first, stop = -(-begin // unit), end // unit
    whole = (first < stop) & (not last)
    head_end, tail_begin = np.where(whole, first * unit, end), np.where(whole, stop * unit, end)
    head = np.maximum(head_end - begin, 0)
    k = np.arange((head + end - tail_begin).max(initial=0))
    places = np.where(k < head, begin + k, tail_begin + k - head)
    return places, places < end, np.where(whole, first, 0), np.where(whole, stop, 0)


def _add_into(words: list[Array], *terms: Array) -> None:
    """Add to a sum of several doubles. Term k goes to word k, and each word's rounding error to the next word."""
    for first, term in enumerate(terms):
        for word in words[first:-1]:
            word[...], term = two_sum(word, term)  # noqa: PLW2901
        words[-1] += term


def _add_product(words: list[Array], parts: Iterable[Array], factor: Array) -> None:
    """Add the product of `factor` and a number in several doubles."""
    for order, part in enumerate(parts):
        _add_into(words[order:], *two_product(part, factor))


def span_cross(rows: Rows, tree: Tree) -> Array:
    p, size, logs = rows.p, schemas(rows.p).cross_size(tree.words), schemas(rows.p).triangle.log_weights
    cross = np.zeros((rows.count, size))
    sums, undiscounted = cross_words(cross, p), replace(rows, halflife=np.inf)
    begin, end = rows.per_model(np, rows.begin), rows.per_model(np, rows.end)
    places, live, begin, end = _odd_ends(begin, end, tree.leaf, tree.levels == 0)
    left, right = np.divmod(upper_places(p + 2), p + 2)
    for k in range(places.shape[1]):
        place, before = np.where(live[:, k], places[:, k], 0)[:, None], cross[:, logs].copy()
        row = load(undiscounted.gather(np, place, live[:, k, None]))
        tally(row, cross)
        if rows.is_discounted:
            discount = rows.discount(np, place)
            cross[:, logs] = before + (discount * (row.weights != 0))[:, 0]
            row.weights[...] *= discount
        weighed = two_product(row.weights, row.columns[..., 0])
        _add_product(sums, (part[:, left] for part in weighed), row.columns[:, right, 0])

    stored, done = rows.tree.reshape(*rows.tree.shape[:-1], -1, size), 0
    for level in range(tree.levels):
        places, live, begin, end = _odd_ends(begin, end, tree.fan, level == tree.levels - 1)
        length = tree.leaf * tree.fan**level
        for k in range(places.shape[1]):
            place = np.where(live[:, k], places[:, k], 0)[:, None]
            nodes = rows.at_places(np, stored, done + place, 2)[:, 0]
            nodes[~live[:, k]] = 0
            if not rows.is_discounted:
                _add_into(sums, *cross_words(nodes, p))
            else:
                discount = rows.discount(np, (place + 1) * length - 1)
                _add_product(sums, cross_words(nodes, p), discount)
                nodes[:, logs] *= discount[:, 0]
            cross[:, _tallies(p)] += nodes[:, _tallies(p)]
        done += rows.X.shape[-2] // length
    for upper, lower in pairwise(sums):
        upper[...], lower[...] = two_sum(upper, lower)
    return cross


def factor_cross(cross: Array, p: int) -> Array:
    R, places = cross.copy(), packed_places(p + 2)
    for k in range(p + 2):
        columns = slice(k, p + 2 if k < p else k + 1)  # of y and the ones, only the residual norms are kept
        above, beside = (_entries(R, p, places[: min(k, p), at]) for at in (slice(k, k + 1), columns))
        taken = total(multiply((-above[0], -above[1]), beside), axis=-2)
        left = two_sum(*add(_entries(R, p, places[k, columns]), taken))
        # One Newton step takes the reciprocal root to two doubles.
        pivot, rough = (left[0][:, :1], left[1][:, :1]), 1 / np.sqrt(left[0][:, :1])
        square = times(times(pivot, rough), rough)
        hi, lo = two_sum(*multiply(left, (rough, rough * ((1 - square[0]) - square[1]) / 2)))
        original = cross[:, places[k, k], None]
        # The 4 is an empirical margin: a pivot is 0 under 2^-96 of the column's squared norm.
        vanishes = np.isfinite(original) & (rules.resolved_square(pivot[0], np.sqrt(original) / 4) == 0)
        _store(R, p, places[k, columns], (np.where(vanishes, 0, hi), np.where(vanishes, 0, lo)))
    R[:, places[p, p + 1]] = 0
    return R[:, schemas(p).cross.hi].copy()


def cross_gradient(cross: Array, solution: Solution, size: Array) -> Array:
    """The sums records, with ``X'Wy - X'WX coef`` for the gradient that a pass over the rows would give."""
    count, p = solution.coef.shape
    E, S, places = schemas(p).estimate, schemas(p).sums, packed_places(p + 2)
    response, center = solution.estimate[:, E.response], solution.estimate[:, E.center]

    def with_combination(columns: slice, factors: Array) -> Array:
        """``[X | y | 1]' W (y - C factors)``, where C is these `columns` of ``[X | y | 1]``."""
        taken = total(times(_entries(cross, p, places[columns]), -factors[..., None]), axis=-2)
        return np.add(*add(_entries(cross, p, places[p]), taken))

    with_residual = with_combination(slice(p), solution.coef)
    with_distance = with_combination(slice(p + 1, None), center[:, None])
    sums = np.zeros((count, S.size))
    sums[:, S.gradient], sums[:, S.shifted] = with_residual[:, :p], with_distance[:, p + 1]
    squares = with_residual[:, p] - np.vecdot(solution.coef, with_residual[:, :p])
    sums[:, S.squares] = rules.resolved_square(squares, size)
    sums[:, S.shifted_squares] = rules.resolved_square(with_distance[:, p] - center * sums[:, S.shifted], response)
    return sums


def fit_cross(cross: Array, solution: Solution, settings: Settings, overlapping: bool) -> None:
    p = solution.coef.shape[1]
    F, E = schemas(p).factor, schemas(p).estimate
    solver.solve_from_r(factor_cross(cross, p), solution, None, replace(settings, refine=True))
    size = solution.estimate[:, E.response] + np.vecdot(abs(solution.coef), solution.factor[:, F.scale])
    refine.correct(cross_gradient(cross, solution, size), solution, None, rules.Level.CROSS)
    facts = solution.estimate[:, E.rss], size, solution.factor[:, F.nobs], np.float64(overlapping)
    solution.status[...], solution.seen[...] = rules.final_cross_status(solution.status, *facts), 0
    solution.seen[solution.status] = 1
