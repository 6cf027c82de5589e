"""Whole fits from cross products of about 75 bits, which also give the exact gradient: no second pass is needed.

The work is in the products' units, where every column has a squared norm near 2^52. A model that the products cannot
settle is left REFINING, with its factor, or with RETRY, for QR.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy import exact_gram, shared_gram
from gpuaurora._backend.numpy.compensated import Pair, halves, shortened, two_sum
from gpuaurora._backend.numpy.exact_gram import LOG_WEIGHTS, NOBS, NOT_ONES, SUMS, WEIGHT
from gpuaurora._backend.numpy.gram_inverse import Inverse, invert
from gpuaurora._backend.numpy.stacks import OneMatrix, Stacks, for_width
from gpuaurora._backend.numpy.tiles import load, segments
from gpuaurora._pieces import across, added
from gpuaurora._records import Settings, Solution, layouts, unpack
from gpuaurora._rows import Rows
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array

SHARED_LIMIT = 1e3  # of the inverse's Frobenius norm; beyond, nearly every response would need a pass over its rows
_OK, _DEFICIENT, _RETRY, _REFINING = map(np.int8, (Status.OK, Status.RANK_DEFICIENT, Pending.RETRY, Pending.REFINING))


@dataclass(slots=True)
class Design:
    """Of each model, or one for all."""

    stacks: Stacks
    G: Pair
    squares: Array
    unit: Array
    kept: Array
    inverse: Inverse
    nobs: Array
    rank: Array


class Estimate(NamedTuple):
    coef: Array
    low: Array
    rss: Array
    size: Array  # the squared norm of y and of the terms of the fit


def estimate(stacks: Stacks, G: Pair, xy: Pair, yy: Pair, root: Array, squares: Array) -> Estimate:
    """Solve, and take a step of refinement."""
    coef = stacks.apply(root, stacks.apply(root.mT, xy[0] + xy[1]))
    short = shortened(coef, stacks.inner(abs(coef), np.ones(coef.shape[1]))[:, None] + 1)
    tail = coef - short
    gradient = xy[0] - stacks.apply(G[0], short)
    gradient += xy[1] - stacks.apply(G[1], coef) - stacks.apply(G[0], tail)
    left = (yy[0] - stacks.inner(xy[0], short)) + (yy[1] - stacks.inner(xy[1], coef) - stacks.inner(xy[0], tail))
    step = stacks.apply(root.mT, gradient)
    rss = left - stacks.inner(coef, gradient) - stacks.inner(step, step)
    return Estimate(*two_sum(coef, stacks.apply(root, step)), rss, stacks.inner(coef * coef, squares) + yy[0])


class Fitted:
    """An estimate, with the products of its y, and y's sum of squares about the `center`, which is in y's own units."""

    def __init__(self, found: Estimate, yy: Pair, unit: Array) -> None:
        self.coef, self.low, self.rss, self.size = found
        self.yy, self.unit, self.squares = yy, unit, yy[0] + yy[1]
        self.center, self.total = np.zeros(len(unit)), self.squares.copy()

    def centre(self, ones: Pair, with_y: Pair, unit: Array, chosen: Array = True) -> None:
        """Take the `chosen` models' totals about their means, from the products of a column of ones in this unit."""
        weight = ones[0] + ones[1]
        mean = halves((with_y[0] + with_y[1]) / weight)[0]
        shifted = (with_y[0] - mean * ones[0]) + (with_y[1] - mean * ones[1])
        squares = (self.yy[0] - mean * with_y[0]) + (self.yy[1] - mean * with_y[1])
        mean += shifted / weight
        np.copyto(self.center, mean * unit / self.unit, where=chosen)
        np.copyto(self.total, squares - mean * shifted, where=chosen)


def parts(stacks: Stacks, hi: Array, lo: Array) -> Pair:
    """Products as a multiple of 2^26, which has 27 bits, and the rest."""
    hi = stacks.arranged(hi)
    top = hi + 1.5 * 2.0**78
    top -= 1.5 * 2.0**78
    rest = hi - top
    rest += stacks.arranged(lo)
    return top, rest


def frobenius_limit(tol: float) -> float:
    """Beyond this, the products cannot correct the inverse, or `tol` might drop a column."""
    return min(rules.GRAM_LIMIT, 0.5 / max(tol, rules.EPS))


def is_in_range(squares: Array, unit: Array) -> Array:
    """`exact_gram.cut` has made NaN of the tiny columns, but tiny weights can make more."""
    own = squares / unit / unit
    return (own < rules.TINY_VALUE**-2) & ((own > rules.TINY_VALUE**2) | (squares == 0))


def _leftovers(_: Any, rows: Rows, center: Array, vectors: Array) -> Array:
    """Records of the weighted sums of ``y - center``, of its square, and of the squares of X times each vector.

    From the first of these products, 1 is taken.
    """
    sums = np.zeros((rows.count, 1, 2 + vectors.shape[1]))
    for segment in segments(rows):
        tile, weights = load(segment, ones=False)
        lefts = [tile[:, -1] - center[:, None]]
        lefts += [(vectors[:, k, None] @ tile[:, :-1])[:, 0] - (k == 0) for k in range(vectors.shape[1])]
        for k, left in enumerate(lefts):
            weighed = left if weights is None else weights * left
            sums[:, 0, 1 + k] += np.vecdot(weighed, left)
            if not k:
                sums[:, 0, 0] += weighed.sum(axis=1)
    return sums


def _null_vectors(design: Design, columns: Array) -> list[Array]:
    """For each of these columns, the combination of it and the kept ones before it that comes nearest to 0."""
    stacks, root, vectors = design.stacks, design.inverse.root, []
    for j in columns:
        effects = stacks.apply(root.mT, design.G[0][:, j] + design.G[1][:, j])
        effects[:, j:] = 0
        vectors.append(stacks.apply(root, effects))
        vectors[-1][:, j] = -1
    return vectors


def _settle(
    backend: Any, rows: Rows, design: Design, fitted: Fitted, tallies: Array, sound: Array, tol: float
) -> Array:
    """Flags for the models whose columns span a constant. Clears `sound` where QR might disagree, or on the rank.

    The products resolve a distance to only 11 digits, which can prove that columns are apart. That they are not is
    checked against the rows.
    """
    stacks, root, ones = design.stacks, design.inverse.root, np.sqrt(tallies[:, WEIGHT])
    constant, sums = tallies[:, NOT_ONES] == 0, tallies[:, SUMS:] * design.unit
    effects = stacks.apply(root.mT, sums)
    unsure = ~constant & rules.may_span_constant(stacks.inner(effects, effects), ones)
    left_out = ~design.kept & (design.squares > 0)
    doubtful = np.flatnonzero((sound & (unsure | left_out.any(axis=1)))[: rows.count])
    if backend is None or not len(doubtful):
        sound[doubtful] = False
        return constant

    mean = stacks.inner(sums, fitted.coef) / fitted.unit / tallies[:, WEIGHT]
    columns = np.flatnonzero(left_out[doubtful].any(axis=0))
    vectors = [stacks.apply(root, effects), *_null_vectors(design, columns)]
    sizes = np.stack([stacks.inner(v * v, design.squares)[doubtful] for v in vectors], axis=1)
    state = mean[doubtful], np.ascontiguousarray(np.stack([(v * design.unit)[doubtful] for v in vectors], axis=1))
    if len(doubtful) < rows.count:
        rows = rows.only(doubtful if rows.models is None else rows.models[doubtful])
    found = across(backend, rows, _leftovers, added, *state).sum(axis=1)

    aliased = rules.is_plainly_aliased(found[:, 3:], sizes[:, 1:], tol) | ~left_out[doubtful][:, columns]
    ones, unsure = ones[doubtful], unsure[doubtful]
    spans = rules.spans_constant(ones, 2 * np.sqrt(found[:, 2]), np.sqrt(sizes[:, 0]), rules.constant_noise(tol))
    sound[doubtful] = aliased.all(axis=1) & (spans | ~unsure)
    centred, total = doubtful[unsure], rules.sum_about_mean(found[:, 1], found[:, 0], ones, 1.0)[unsure]
    constant[centred], fitted.center[centred] = True, mean[centred]
    fitted.total[centred] = (total * fitted.unit[centred]) ** 2
    return constant


def conclude(rows: Rows, solution: Solution, design: Design, fitted: Fitted, status: Array, refine: bool) -> None:
    """Judge the estimates, and store them in the data's own units."""
    E, count, inverse, unit = layouts(rows.p).estimate, rows.count, design.inverse, fitted.unit
    at, df = slice(None) if rows.models is None else rows.models, design.nobs - design.rank
    # The least |coef| / spread. A column that is left out gives NaN, which fmin passes over.
    smallest = np.sqrt(np.fmin.reduce(fitted.coef * fitted.coef / inverse.variances, axis=1, initial=np.inf))
    precision = rules.gram_precision(np.minimum(design.nobs, exact_gram.segment_rows(rows.p)), rows.p)
    if rows.omit:  # a model may have only a part of the column that its unit was chosen for
        precision = precision * 2.0**50 / design.squares.min(axis=1, initial=2.0**50, where=design.kept)
    saturated = df == 0
    squares = np.where(saturated, fitted.total, fitted.rss) if saturated.any() else fitted.rss
    done = rules.gram_resolves(squares, smallest, fitted.size, inverse.frobenius, precision, refine)
    status = status if done.all() else np.where(done | (status == _RETRY), status, _REFINING)

    records, per_coef = design.stacks.empty((len(unit), E.size)), design.unit / unit[:, None]
    rss = abs(fitted.rss) * ~saturated / unit / unit
    records[:, E.low], records[:, E.moved], records[:, E.step] = fitted.low * per_coef, 0, np.inf
    records[:, E.rss], records[:, E.residual], records[:, E.center] = rss, np.sqrt(rss), fitted.center
    records[:, E.response], records[:, E.total] = np.sqrt(fitted.squares) / unit, np.sqrt(fitted.total) / unit
    stderr = np.sqrt(inverse.variances) * design.unit * np.sqrt(rss / df)[:, None]
    solution.coef[at], solution.estimate[at] = (fitted.coef * per_coef)[:count], records[:count]
    solution.stderr[at] = (stderr if design.kept.all() else np.where(design.kept, stderr, np.nan))[:count]
    solution.status[at] = status[:count]
    solution.seen[status[:count] if status.any() else Status.OK] = 1


def is_faster(rows: Rows) -> bool:
    """Than QR. Correcting a wide factor takes five products of matrices, which only many rows repay."""
    p = rows.p
    return rows.n >= (0 if p <= 4 else 2 * p if p <= 10 else 3 * p + p**2 // 24) or not rows.plain


def fit(backend: Any, rows: Rows, solution: Solution, settings: Settings, shares_design: bool) -> None:
    if shares_design and shared_gram.takes_gaps(rows):
        products, tallies = shared_gram.gapped_products(rows.flat(np))
    else:
        products, tallies = exact_gram.own_products(backend, rows)
    from_products(backend, rows, solution, settings, products, tallies)


def from_products(
    backend: Any, rows: Rows, solution: Solution, settings: Settings, products: exact_gram.Products, tallies: Array
) -> None:
    """With no `backend`, no row is read, and a model that would need a second look gets RETRY."""
    p, stacks, F = rows.p, for_width(rows.p), layouts(rows.p).factor
    lo, units, tallies = stacks.arranged(products.lo), stacks.arranged(products.unit_a), stacks.arranged(tallies)
    top, rest = parts(stacks, products.hi, (lo + lo.mT) * 0.5)
    squares = stacks.arranged(top.diagonal(0, 1, 2) + rest.diagonal(0, 1, 2))
    nobs, ones = tallies[:, NOBS], np.sqrt(tallies[:, WEIGHT])
    sound = (
        is_in_range(squares, units).all(axis=1) & (nobs >= max(p, settings.min_rows)) & (ones < 1 / rules.TINY_VALUE)
    )

    G, squares, unit = (top[:, :p, :p], rest[:, :p, :p]), squares[:, :p], units[:, :p]
    kept = (squares > 0) & sound[:, None]
    inverse = invert(stacks, G, squares, kept)
    sound &= inverse.frobenius <= frobenius_limit(settings.tol)
    if backend is not None and not sound.any():  # a layout may still want the tallies
        solution.status[slice(None) if rows.models is None else rows.models], solution.seen[_RETRY] = _RETRY, 1
        return
    full_rank = kept.all()
    design = Design(stacks, G, squares, unit, kept, inverse, nobs, p if full_rank else kept.sum(axis=1))
    xy, yy = (top[:, p, :p], rest[:, p, :p]), (top[:, p, p], rest[:, p, p])
    fitted = Fitted(estimate(stacks, G, xy, yy, inverse.root, squares), yy, units[:, p])
    constant = tallies[:, NOT_ONES] == 0
    if constant.any():
        fitted.centre((top[:, 0, 0], rest[:, 0, 0]), (top[:, p, 0], rest[:, p, 0]), unit[:, 0], constant)
    if not (full_rank and constant.all()):
        constant = _settle(backend, rows, design, fitted, tallies, sound, settings.tol)

    status = np.where(sound, _OK if full_rank else np.where(design.rank < p, _DEFICIENT, _OK), _RETRY)
    factor, root = stacks.empty((len(top), F.size)), inverse.root * unit[..., None]
    for i in range(p):
        factor[:, i * p - i * (i - 1) // 2 :][:, : p - i] = root[:, i, i:]
    fields = {"scale": np.sqrt(squares) / unit * kept, "spread": np.sqrt(inverse.variances) * unit, "status": status}
    fields |= {"rank": design.rank, "nobs": nobs, "log_weights": tallies[:, LOG_WEIGHTS], "ones": ones}
    fields |= {"constant": constant, "frobenius": inverse.frobenius}
    fields["contraction"] = rules.contraction_of(inverse.frobenius, 0.0)
    for field, values in fields.items():
        factor[:, getattr(F, field)] = values
    solution.factor[slice(None) if rows.models is None else rows.models] = factor[: rows.count]
    conclude(rows, solution, design, fitted, status, settings.refine)


def takes_shared(rows: Rows, factor: Array) -> bool:
    """Whether the factor record of a shared design suits `fit_shared`."""
    F = layouts(rows.p).factor
    norms = np.append(factor[F.scale][factor[F.scale] > 0], factor[F.ones])
    in_range = norms.min() > rules.TINY_VALUE and norms.max() < 1 / rules.TINY_VALUE
    sound = factor[F.status] <= Status.RANK_DEFICIENT and factor[F.frobenius] <= SHARED_LIMIT
    return rows.pieces is None and rows.count > 0 and sound and in_range


def fit_shared(rows: Rows, solution: Solution) -> None:
    p, stacks, F, factor, flat = rows.p, OneMatrix, layouts(rows.p).factor, solution.factor, rows.flat(np)
    if rows.omit and (gaps := (np.isnan(flat.y) & shared_gram.complete_rows(flat)).any(axis=1)).any():
        models = rows.numbers(np)
        solution.status[models], solution.seen[_RETRY] = _RETRY, 1
        if gaps.all():
            return
        rows = rows.only(models[~gaps])
        flat = rows.flat(np)
    of_design, both, response = shared_gram.shared_products(flat)
    top, rest = (half[:1] for half in parts(stacks, of_design.hi, of_design.lo))
    xy = parts(stacks, both.hi[:, 0], both.lo[:, 0])
    yy = parts(stacks, response.hi[:, 0, 0], response.lo[:, 0, 0])

    G, unit = (top[:, :p, :p], rest[:, :p, :p]), of_design.unit_a[:, :p]
    root = unpack(np, factor[:, F.inverse], p) / unit[..., None]
    inverse, kept = Inverse(root, (factor[:, F.spread] / unit) ** 2, factor[:, F.frobenius]), factor[:, F.scale] > 0
    design = Design(stacks, G, G[0].diagonal(0, 1, 2), unit, kept, inverse, factor[:, F.nobs], factor[:, F.rank])
    found = estimate(stacks, G, (xy[0][:, :p], xy[1][:, :p]), yy, root, design.squares)
    fitted = Fitted(found, yy, stacks.arranged(response.unit_a[:, 0]))
    if factor[0, F.constant]:
        fitted.centre((top[:, p, p], rest[:, p, p]), (xy[0][:, p], xy[1][:, p]), of_design.unit_a[:, p])
    sound = is_in_range(fitted.squares, fitted.unit) & np.isfinite(fitted.rss)
    conclude(rows, solution, design, fitted, np.where(sound, np.int8(factor[0, F.status]), _RETRY), True)
