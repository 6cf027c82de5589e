"""Turns a layout into a stack of models, for peers that take only stacks. A row that is not there has NaN for y."""

import numpy as np


def groups(xp, X, y, labels, count, height):
    """Labels are the numbers up to `count`. Each group is padded to `height` rows."""
    order = xp.argsort(labels)
    bounds = xp.searchsorted(labels[order], xp.arange(count + 1))
    places = bounds[:-1, None] + xp.arange(height)
    rows = order[xp.minimum(places, len(y) - 1)]
    return X.take(rows, axis=0), xp.where(places < bounds[1:, None], y.take(rows), np.nan)


def windows(xp, X, y, window):
    """Only those that are full."""
    if xp.__name__ == "torch":
        return X.unfold(0, window, 1).mT, y.unfold(0, window, 1)
    if xp.__name__ == "jax.numpy":
        rows = xp.arange(len(y) - window + 1)[:, None] + xp.arange(window)
        return X[rows], y[rows]
    view = xp.lib.stride_tricks.sliding_window_view
    return view(X, window, axis=0).swapaxes(1, 2), view(y, window)


def expanding(xp, X, y, first):
    """The design stays shared."""
    rows = xp.arange(len(y))
    return X, xp.where(rows <= rows[first - 1 :, None], y, np.nan)


def scan(xp, X, y, columns, missing):
    y = xp.broadcast_to(y, columns.shape)
    y = y if missing is None else xp.where(columns == missing, np.nan, y)
    return xp.concatenate([xp.broadcast_to(X, (len(columns), *X.shape)), columns[..., None]], axis=-1), y
