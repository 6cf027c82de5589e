"""Least squares over groups, windows and scanned columns, with standard errors."""

from functools import partial

import numpy as np

from bench.peers import regression, stacking
from bench.sweep.interfaces import as_library


def bind(function, name, options, *arrays):
    """`options` are the arguments after the arrays, which JAX builds into what it compiles."""
    library = regression.library_named(name)
    arrays = [as_library(name, array) for array in arrays]
    return regression.compiled(name, lambda *arrays: function(library, *arrays, *options), arrays)


def _stacked(method, library, X, y, *rest):
    *more, task, (stack, *options) = rest
    X, y = getattr(stacking, stack)(library.xp, X, y, *more, *options)
    return regression.whole(method, library, task, X, y, None)


stacked_normal, stacked_qr = partial(_stacked, regression.normal), partial(_stacked, regression.qr)


def products(xp, X, y, weights, omit):
    """Each row's packed triangle of ``[X | y]`` products, along the first axis, and then 1 if the row counts."""
    columns, present = xp.concatenate([X.T, y[None]]), xp.ones_like(y)
    if omit:
        columns, present = xp.where(xp.isnan(y), 0, columns), xp.where(xp.isnan(y), 0, present)
    weighed = columns if weights is None else columns * weights
    return xp.concatenate([*(weighed[j] * columns[j:] for j in range(len(columns))), present[None]])


def from_sums(library, sums, p):
    """The normal equations, from sums of `products`."""
    xp, places = library.xp, np.zeros((p + 1, p + 1), int)
    places[np.triu_indices(p + 1)] = range(len(sums) - 1)
    gram = sums.T[:, np.maximum(places, places.T)]
    inverse, moment = library.invert_gram(gram[:, :p, :p]), gram[:, :p, p]
    coef = xp.einsum("bij,bj->bi", inverse, moment)
    rss = gram[:, p, p] - xp.einsum("bj,bj->b", coef, moment)
    return coef, xp.sqrt(xp.einsum("bjj->bj", inverse) * (rss / (sums[-1] - p))[:, None])


def group_sums(library, X, y, weights, labels, omit, count):
    xp, terms = library.xp, products(library.xp, X, y, weights, omit)
    if xp.__name__ == "jax.numpy":
        sums = xp.zeros((count, len(terms))).at[labels].add(terms.T).T
    else:
        sums = xp.stack([xp.bincount(labels, values, minlength=count) for values in terms])
    return from_sums(library, sums, X.shape[1])


def cumulative_sums(library, X, y, weights, omit, window, first):
    """The windows from that of `first` rows on. One that does not expand is a difference of two sums."""
    xp = library.xp
    sums = xp.cumsum(products(xp, X, y, weights, omit), 1)
    if window:
        sums = xp.concatenate([sums[:, :window], sums[:, window:] - sums[:, :-window]], axis=1)
    return from_sums(library, sums[:, first - 1 :], X.shape[1])


def _last_term(xp, along, square, rss, df):
    coef = along / square
    return coef[:, None], xp.sqrt((rss - coef * along) / (df * square))[:, None]


def residualised(library, X, y, weights, columns, explicit):
    """Only the scanned term. Unless `explicit`, what the covariates leave of a column is a difference of squares."""
    xp, columns = library.xp, library.xp.asarray(columns, dtype=X.dtype)
    if weights is not None:
        root = xp.sqrt(weights)
        X, y, columns = X * root[:, None], y * root, columns * root
    Q, dot = xp.linalg.qr(X)[0], partial(xp.einsum, "bn,bn->b")
    y, effects = y - Q @ (y @ Q), columns @ Q
    left = columns - effects @ Q.T if explicit else columns
    square = dot(left, left) if explicit else dot(left, left) - dot(effects, effects)
    return _last_term(xp, left @ y, square, y @ y, len(y) - X.shape[1] - 1)


def masked_products(library, X, y, columns, missing):
    """Only the scanned term. Each column's own rows give its cross products, through two matrix products."""
    xp, (n, p) = library.xp, X.shape
    present = xp.asarray(columns != missing, dtype=X.dtype)
    columns, both = columns * present, xp.concatenate([X, y[:, None]], axis=1)
    gram = (present @ (both[:, :, None] * both[:, None, :]).reshape(n, -1)).reshape(-1, p + 1, p + 1)
    crossed = columns @ both
    sides = xp.stack([gram[:, :p, p], crossed[:, :p]], axis=-1)
    explained = sides.swapaxes(1, 2) @ xp.linalg.solve(gram[:, :p, :p], sides)
    square = xp.einsum("bn,bn->b", columns, columns) - explained[:, 1, 1]
    along, rss = crossed[:, p] - explained[:, 0, 1], gram[:, p, p] - explained[:, 0, 0]
    return _last_term(xp, along, square, rss, present.sum(-1) - p - 1)
