"""Regressions by group from a frame, whose columns are "key", "y", the `terms` and perhaps "arm" and "time"."""

from functools import partial

import numpy as np
import pandas as pd

from bench.peers import irls, layouts, regression

bind = partial
NUMPY = regression.library_named("NumPy")


def _arrays(frame, terms):
    """Any of the libraries' frames gives up its columns in this way."""
    columns = [frame[name].to_numpy() for name in terms]
    if "arm" in frame.columns:
        codes, levels = pd.factorize(frame["arm"], sort=True)
        columns += [codes == level for level in range(1, len(levels))]
    y, key = frame["y"].to_numpy(), frame["key"]
    labels, distinct = pd.factorize(key if isinstance(key, pd.Series) else key.to_numpy(), sort=True)
    return np.array([np.ones(len(y)), *columns]).T, y, labels, len(distinct)


def counted(frame, terms):
    X, y, labels, count = _arrays(frame, terms)
    return layouts.group_sums(NUMPY, X, y, None, labels, bool(np.isnan(y).any()), count)


def _padded(frame, terms):
    X, y, labels, count = _arrays(frame, terms)
    return X, y, labels, ("groups", count, np.bincount(labels).max())


def padded_qr(frame, terms):
    X, y, labels, stack = _padded(frame, terms)
    return layouts.stacked_qr(NUMPY, X, y, labels, regression.Task(omit=True), stack)


def padded_logit(frame, terms):
    X, y, labels, stack = _padded(frame, terms)
    return irls.fit("NumPy", irls.Task(omit=True, stack=stack), X, y, None, None, labels)()


def aggregated(frame, terms):
    """Polars sums the products of a Polars frame."""
    import polars as pl

    columns = [None, *map(pl.col, [*terms, "y"])]
    sums = [(b if a is None else a * b).sum() for j, a in enumerate(columns) for b in columns[max(j, 1) :]]
    sums = [total.alias(str(place)) for place, total in enumerate([pl.len().cast(float), *sums])]
    found = frame.lazy().group_by("key").agg(sums).sort("key").drop("key").collect().to_numpy().T
    return layouts.from_sums(NUMPY, np.concatenate([found, found[:1]]), len(terms) + 1)


def rolling(frame, terms, window):
    """Differences of cumulative sums, in the order of the rows. A window that is still filling holds nonsense."""
    X, y, labels, _ = _arrays(frame, terms)
    order = np.lexsort([frame["time"].to_numpy(), labels])
    fields = layouts.cumulative_sums(NUMPY, X[order], y[order], None, False, window, window)
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - (window - 1)
    return tuple(field[places[frame["time"].to_numpy() >= window - 1]] for field in fields)
