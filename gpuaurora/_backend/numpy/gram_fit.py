"""Whole fits from cross products of about 75 bits, which leave no need for a second pass over the rows.

Cholesky in one double gives a first inverse factor W. The products then show how far ``W' G W`` is from the identity,
and W is corrected until it is as good as Householder's. They also give the exact gradient, for one step of refinement.
All of this is in the products' units, where every column has a squared norm near 2^52.
"""

from typing import Any, NamedTuple

import numpy as np

from gpuaurora import _rules as rules
from gpuaurora._backend.numpy import exact_gram as gram
from gpuaurora._backend.numpy.compensated import Pair, halves, power_above, two_sum
from gpuaurora._backend.numpy.stacks import Across, Stacks, for_width
from gpuaurora._pieces import across, added
from gpuaurora._records import Settings, Solution, layouts, unpack, upper_places
from gpuaurora._rows import Rows
from gpuaurora._status import Pending, Status
from gpuaurora._types import Array

MOST_CORRECTIONS = 4


class Inverse(NamedTuple):
    root: Array  # W, with zeros for the columns that are left out
    variances: Array  # the squared norms of its rows
    frobenius: Array  # infinite if W could not be found


class Estimate(NamedTuple):
    coef: Array
    low: Array
    rss: Array
    size: Array  # the squared norm of y and of the terms of the fit


def parts(stacks: Stacks, hi: Array, lo: Array) -> Pair:
    """Products as a multiple of 2^26, which has 27 bits, and the rest."""
    hi = stacks.arranged(hi)
    top = hi + 1.5 * 2.0**78
    top -= 1.5 * 2.0**78
    rest = hi - top
    rest += stacks.arranged(lo)
    return top, rest


def rounded(values: Array, bound: Array) -> Array:
    """To so few bits that any of them whose sizes add up to `bound` give an exact inner product with a top part."""
    offset = power_above(bound) * (1.5 * 2.0**26)
    rounded = values + offset
    rounded -= offset
    return rounded


def _measured(stacks: Stacks, root: Array, squares: Array) -> Inverse:
    variances = stacks.inner(root, root)
    return Inverse(root, variances, np.sqrt(stacks.inner(variances, squares)))


def _first_inverse(stacks: Stacks, G: Array, squares: Array, kept: Array) -> Inverse:
    if kept.all():
        return _measured(stacks, stacks.inverse_root(G), squares)
    masked = np.where(kept[:, None] & kept[..., None], G, np.eye(G.shape[-1]))
    root = stacks.inverse_root(stacks.arranged(masked))
    root *= kept[:, None]
    return _measured(stacks, root, squares)


def _correct(stacks: Stacks, G: Pair, inverse: Inverse, kept: Array, due: Array) -> Array:
    """One Newton step on ``W' G W = I``, in place, for the models that are due. Returns its squared size."""
    root, p = inverse.root, kept.shape[1]
    short = rounded(root, np.sqrt(p * stacks.inner(inverse.variances, np.ones(p)))[:, None, None])
    product = stacks.times(G[0], root - short)
    product += stacks.times(G[1], root)
    product += stacks.times(G[0], short)
    error = stacks.times(root.mT, product)
    np.einsum("mii->mi", error)[...] -= kept
    error *= np.tri(p).T - np.eye(p) / 2
    if not due.all():
        error[~due] = 0
    root -= stacks.times(root, error)
    return stacks.inner(stacks.inner(error, error), np.ones(p))


def _invert(stacks: Stacks, G: Pair, squares: Array, kept: Array) -> Inverse:
    """The inverse factor. Columns that seem to be aliased are cleared in `kept`."""
    whole = G[0] + G[1]
    inverse = _first_inverse(stacks, whole, squares, kept)
    if not inverse.frobenius.max() <= rules.GRAM_LIMIT:
        lengths = stacks.apply((inverse.root * inverse.root).mT, squares)
        kept &= lengths <= rules.GRAM_LIMIT**2
        inverse = _first_inverse(stacks, whole, squares, kept)
    due = inverse.frobenius <= rules.GRAM_LIMIT
    if stacks is Across:  # which raises no pivot of a sound model
        due &= ~rules.gram_suffices(inverse.frobenius, kept.sum(axis=1))
    if not due.any():
        return inverse
    for _ in range(MOST_CORRECTIONS):
        due &= ~(_correct(stacks, G, inverse, kept, due) <= rules.EPS * inverse.frobenius / 4)
        if not due.any():
            break
    inverse = _measured(stacks, inverse.root, squares)
    inverse.frobenius[due] = np.inf
    return inverse


def _solve(stacks: Stacks, root: Array, right: Array) -> Array:
    return stacks.apply(root, stacks.apply(root.mT, right))


def estimate(stacks: Stacks, G: Pair, xy: Pair, yy: Pair, root: Array, squares: Array) -> Estimate:
    """Solve, and take a step of refinement."""
    moment = xy[0] + xy[1]
    coef = _solve(stacks, root, moment)
    short = rounded(coef, stacks.inner(abs(coef), np.ones(coef.shape[1]))[:, None] + 1)
    tail = coef - short
    gradient = xy[0] - stacks.apply(G[0], short)
    gradient += xy[1] - stacks.apply(G[1], coef) - stacks.apply(G[0], tail)
    left = (yy[0] - stacks.inner(xy[0], short)) + (yy[1] - stacks.inner(xy[1], coef) - stacks.inner(xy[0], tail))
    step = stacks.apply(root.mT, gradient)
    rss = left - stacks.inner(coef, gradient) - stacks.inner(step, step)
    size = stacks.inner(coef * coef, squares) + yy[0]
    return Estimate(*two_sum(coef, stacks.apply(root, step)), rss, size)


def about_mean(ones: Pair, with_y: Pair, yy: Pair) -> Pair:
    """The mean of y and its sum of squares about that, from the products of y and a column of ones."""
    weight = ones[0] + ones[1]
    center = halves((with_y[0] + with_y[1]) / weight)[0]
    shifted = (with_y[0] - center * ones[0]) + (with_y[1] - center * ones[1])
    squares = (yy[0] - center * with_y[0]) + (yy[1] - center * with_y[1])
    center += shifted / weight
    return center, squares - center * shifted


def is_in_range(squares: Array, unit: Array) -> Array:
    norms = np.sqrt(squares) / unit
    return (norms < 1 / rules.TINY_VALUE) & ((norms > rules.TINY_VALUE) | (squares == 0))


def _second_look(
    backend: Any, rows: Rows, stacks: Stacks, design: tuple[Array, ...], doubtful: Array, center: Array, tol: float
) -> tuple[Array, ...]:
    """Checks against the rows what the products are too coarse to prove, for the models that are `doubtful`.

    Returns whether the columns that were left out are aliased; whether X spans a constant; and two sums about `center`.
    """
    G, root, kept, norms, unit, of_ones, ones = design
    models = np.flatnonzero(doubtful[: rows.count])
    left_out = ~kept & (norms > 0)
    columns, vectors = np.flatnonzero(left_out[models].any(axis=0)), [of_ones]
    for j in columns:
        effects = stacks.apply(root.mT, G[:, j])
        effects[:, j:] = 0  # only the columns before it may explain it
        vectors.append(stacks.apply(root, effects))
        vectors[-1][:, j] = -1
    sizes = np.stack([stacks.inner(v * norms, v * norms) for v in vectors], axis=1)[models]
    state = np.ascontiguousarray(np.stack([(v * unit)[models] for v in vectors], axis=1))
    targets = np.broadcast_to(np.eye(1, len(vectors)), sizes.shape)
    if len(models) < rows.count:
        rows = rows.only(models if rows.models is None else rows.models[models])
    sums = across(backend, rows, gram.leftovers, added, state, targets, center[models]).sum(axis=1)
    proved = rules.is_plainly_aliased(sums[:, 3:], sizes[:, 1:], tol) | ~left_out[models][:, columns]
    constant = rules.spans_constant(
        ones[models], 2 * np.sqrt(sums[:, 2]), np.sqrt(sizes[:, 0]), rules.constant_noise(tol)
    )
    return models, proved.all(axis=1), constant, sums[:, 0], sums[:, 1]


def conclude(
    rows: Rows,
    solution: Solution,
    stacks: Stacks,
    found: Estimate,
    inverse: Inverse,
    kept: Array,
    units: Pair,
    facts: dict[str, Array],
    refine: bool,
) -> None:
    """Judge the estimates, and store them in the data's own units."""
    E, (unit, unit_y), count = layouts(rows.p).estimate, units, rows.count
    at = slice(None) if rows.models is None else rows.models
    df, total = facts["df"], facts["total"]
    # The least |coef| / spread. A column that is left out gives NaN, which fmin passes over.
    smallest = np.sqrt(np.fmin.reduce(found.coef * found.coef / inverse.variances, axis=1, initial=np.inf))
    precision = rules.gram_precision(np.minimum(facts["nobs"], gram.segment_rows(rows.p)), rows.p)
    squares = np.where(df > 0, found.rss, total)
    done = rules.gram_resolves(squares, smallest, found.size, inverse.frobenius, precision, refine)
    status = np.where(done | (facts["status"] == Pending.RETRY.value), facts["status"], Pending.REFINING.value)

    estimate, per_coef = stacks.empty((len(df), E.size)), unit / unit_y[:, None]
    residual = np.sqrt(np.maximum(found.rss, 0) * (df > 0)) / unit_y
    estimate[:, E.low], estimate[:, E.moved], estimate[:, E.step] = found.low * per_coef, 0, np.inf
    estimate[:, E.residual], estimate[:, E.rss] = residual, np.maximum(found.rss, 0) * (df > 0) / unit_y / unit_y
    estimate[:, E.response], estimate[:, E.center] = facts["response"], facts["center"]
    estimate[:, E.total] = np.sqrt(total) / unit_y
    stderr = facts["spread"] * (residual / np.sqrt(df))[:, None]
    solution.coef[at], solution.estimate[at] = (found.coef * per_coef)[:count], estimate[:count]
    solution.stderr[at] = (stderr if kept.all() else np.where(kept, stderr, np.nan))[:count]
    solution.status[at] = status[:count]
    solution.seen[status] = 1


def fit(backend: Any, rows: Rows, solution: Solution, settings: Settings) -> None:
    from_products(backend, rows, solution, settings, *gram.own_products(backend, rows))


def from_products(
    backend: Any, rows: Rows, solution: Solution, settings: Settings, products: gram.Products, tallies: Array
) -> None:
    """With no `backend`, no row is read, and a model that would need a second look gets RETRY."""
    p, stacks, F = rows.p, for_width(rows.p), layouts(rows.p).factor
    top, rest = parts(stacks, products.hi, products.lo)
    units, tallies = stacks.arranged(products.unit_a), stacks.arranged(tallies)
    G, xy, yy = (
        (top[:, :p, :p], rest[:, :p, :p]),
        (top[:, p, :p], rest[:, p, :p]),
        (top[:, p, p], rest[:, p, p]),
    )
    all_squares = stacks.arranged(top.diagonal(0, 1, 2) + rest.diagonal(0, 1, 2))
    squares, unit, unit_y, nobs = all_squares[:, :p], units[:, :p], units[:, p], tallies[:, gram.NOBS]
    ones = np.sqrt(tallies[:, gram.WEIGHT])
    sound = is_in_range(all_squares, units).all(axis=1) & (nobs >= max(p, settings.min_rows))
    sound &= ones < 1 / rules.TINY_VALUE
    kept = (squares > 0) & sound[:, None]
    inverse = _invert(stacks, G, squares, kept)
    sound &= inverse.frobenius <= min(rules.GRAM_LIMIT, 0.5 / max(settings.tol, rules.EPS))
    found = estimate(stacks, G, xy, yy, inverse.root, squares)

    constant = tallies[:, gram.NOT_ONES] == 0
    center, total = np.zeros(len(top)), all_squares[:, p].copy()
    if constant.any():
        mean, about = about_mean((top[:, 0, 0], rest[:, 0, 0]), (top[:, p, 0], rest[:, p, 0]), yy)
        center, total = np.where(constant, mean * unit[:, 0] / unit_y, 0), np.where(constant, about, total)
    rank = np.full(len(top), p) if kept.all() else kept.sum(axis=1)
    doubtful = (rank < p) & (~kept & (squares > 0)).any(axis=1)
    norms = np.sqrt(squares)
    if doubtful.any() or not constant.all():
        sums = tallies[:, gram.SUMS :] * unit
        effects = stacks.apply(inverse.root.mT, sums)
        unsure = ~constant & rules.may_span_constant(stacks.inner(effects, effects), ones)
        if backend is None:
            sound &= ~(doubtful | unsure)
        elif (doubtful := sound & (doubtful | unsure)).any():
            mean = stacks.inner(sums, found.coef) / unit_y / tallies[:, gram.WEIGHT]
            design = G[0] + G[1], inverse.root, kept, norms, unit, stacks.apply(inverse.root, effects), ones
            models, aliased, spans, *about = _second_look(backend, rows, stacks, design, doubtful, mean, settings.tol)
            sound[models] = aliased & (spans | ~unsure[models])
            summed = rules.sum_about_mean(about[1], about[0], ones[models], 1.0) * unit_y[models]
            total[models] = np.where(unsure[models], summed * summed, total[models])
            center[unsure], constant = mean[unsure], constant | unsure
            sound[rows.count :] = sound[0]

    status = np.where(sound, np.where(rank < p, Status.RANK_DEFICIENT.value, Status.OK.value), Pending.RETRY.value)
    factor, spread = stacks.empty((len(top), F.size)), np.sqrt(inverse.variances) * unit
    factor[:, F.inverse] = (inverse.root * unit[..., None])[:, *np.divmod(upper_places(p), p)]
    fields = {"scale": np.where(kept, norms / unit, 0), "spread": spread, "status": status, "rank": rank, "nobs": nobs}
    fields |= {"log_weights": tallies[:, gram.LOG_WEIGHTS], "ones": ones, "constant": constant}
    fields |= {"frobenius": inverse.frobenius, "contraction": rules.contraction_of(inverse.frobenius, 0.0)}
    for field, values in fields.items():
        factor[:, getattr(F, field)] = values
    solution.factor[slice(None) if rows.models is None else rows.models] = factor[: rows.count]
    facts = {"status": status, "nobs": nobs, "df": nobs - rank, "spread": spread, "total": total, "center": center}
    facts["response"] = np.sqrt(all_squares[:, p]) / unit_y
    conclude(rows, solution, stacks, found, inverse, kept, (unit, unit_y), facts, settings.refine)


def takes_shared(rows: Rows, factor: Array) -> bool:
    """Whether a shared design is sound, and so well conditioned that most responses will need no more passes."""
    F = layouts(rows.p).factor
    norms = np.append(factor[F.scale][factor[F.scale] > 0], factor[F.ones])
    in_range = norms.min() > rules.TINY_VALUE and norms.max() < 1 / rules.TINY_VALUE
    return rows.pieces is None and factor[F.status] <= Status.RANK_DEFICIENT and factor[F.frobenius] <= 1e3 and in_range


def fit_shared(rows: Rows, solution: Solution) -> None:
    p, stacks, F, factor = rows.p, for_width(rows.p), layouts(rows.p).factor, solution.factor
    design, both, response = gram.shared_products(rows.flat(np))
    top, rest = (half[:1] for half in parts(stacks, design.hi, design.lo))
    xy, yy = parts(stacks, both.hi[:, 0], both.lo[:, 0]), parts(stacks, response.hi[:, 0, 0], response.lo[:, 0, 0])
    unit, unit_y, kept = design.unit_a[:, :p], stacks.arranged(response.unit_a[:, 0]), factor[:, F.scale] > 0
    root = unpack(np, factor[:, F.inverse], p) / unit[..., None]
    inverse = Inverse(root, (factor[:, F.spread] / unit) ** 2, factor[:, F.frobenius])
    G = top[:, :p, :p], rest[:, :p, :p]
    found = estimate(stacks, G, (xy[0][:, :p], xy[1][:, :p]), yy, root, G[0].diagonal(0, 1, 2))

    squares = yy[0] + yy[1]
    center, total = 0.0, squares
    if factor[0, F.constant]:
        center, total = about_mean((top[:, p, p], rest[:, p, p]), (xy[0][:, p], xy[1][:, p]), yy)
    sound = is_in_range(squares, unit_y) & np.isfinite(found.rss)
    df = np.broadcast_to(factor[:, F.nobs] - factor[:, F.rank], sound.shape)
    facts = {"status": np.where(sound, int(factor[0, F.status]), Pending.RETRY.value), "nobs": factor[:, F.nobs]}
    facts |= {"df": df, "spread": factor[:, F.spread], "total": total, "response": np.sqrt(squares) / unit_y}
    facts["center"] = center * design.unit_a[0, p] / unit_y
    conclude(rows, solution, stacks, found, inverse, kept, (unit, unit_y), facts, True)
