"""Groups and windows: either copied into a stack of models, or solved from sums of products."""

import numpy as np


def stacked(stack, fit, library, *arrays):
    """`fit` the models that `stack` makes of a layout. There, a row that a model lacks has NaN for y."""
    return fit(library, *stack(library, *arrays))


def padded_groups(count, height, library, X, y, labels):
    """Labels are the numbers up to `count`. Each group is padded to `height` rows."""
    xp, order = library.xp, library.xp.argsort(labels)
    bounds = xp.searchsorted(labels[order], xp.arange(count + 1))
    places = bounds[:-1, None] + xp.arange(height)
    rows = order[xp.minimum(places, len(y) - 1)]
    return X.take(rows, axis=0), xp.where(places < bounds[1:, None], y.take(rows), np.nan)


def full_windows(window, library, X, y):
    return library.windows(X, window).swapaxes(1, 2), library.windows(y, window)


def expanding_windows(first, library, X, y):
    """From that of `first` rows on. The design stays shared."""
    rows = library.xp.arange(len(y))
    return X, library.xp.where(rows <= rows[first - 1 :, None], y, np.nan)


def scanned_designs(library, X, y, columns):
    xp = library.xp
    designs = xp.concatenate([xp.broadcast_to(X, (len(columns), *X.shape)), columns[..., None]], axis=-1)
    return designs, xp.broadcast_to(y, columns.shape)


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
    inverse, moment = library.invert(gram[:, :p, :p]), gram[:, :p, p]
    coef = xp.einsum("bij,bj->bi", inverse, moment)
    rss = gram[:, p, p] - xp.einsum("bj,bj->b", coef, moment)
    return coef, xp.sqrt(xp.einsum("bjj->bj", inverse) * (rss / (sums[-1] - p))[:, None])


def group_sums(omit, count, library, X, y, weights, labels):
    return from_sums(library, library.sum_by(labels, products(library.xp, X, y, weights, omit), count), X.shape[1])


def cumulative_sums(omit, window, first, library, X, y, weights):
    """The windows from that of `first` rows on. One that does not expand is a difference of two sums."""
    xp = library.xp
    sums = xp.cumsum(products(xp, X, y, weights, omit), 1)
    if window:
        sums = xp.concatenate([sums[:, :window], sums[:, window:] - sums[:, :-window]], axis=1)
    return from_sums(library, sums[:, first - 1 :], X.shape[1])


def polars_ols_windows(X, y, window):
    """Return the call of the polars-ols plugin, on a frame that is made beforehand."""
    import polars as pl
    from polars_ols import RollingKwargs, compute_rolling_least_squares

    frame = pl.DataFrame({f"x{j}": column for j, column in enumerate(X.T)} | {"y": y})
    options = RollingKwargs(window_size=window, min_periods=window)
    fit = compute_rolling_least_squares("y", *frame.columns[:-1], mode="coefficients", rolling_kwargs=options)
    return lambda: (frame.select(fit.alias("coef"))["coef"].struct.unnest().to_numpy()[window - 1 :],)
