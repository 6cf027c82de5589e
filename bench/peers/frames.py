"""Regressions by group from a frame, whose columns are "key", "y", the `terms` and perhaps "arm" and "time"."""

import numpy as np
import pandas as pd

from bench.peers import layouts
from bench.peers.libraries import Library

NUMPY = Library()


def _arrays(frame, terms):
    """Any of the libraries' frames gives up its columns in this way."""
    columns = [frame[name].to_numpy() for name in terms]
    if "arm" in frame.columns:
        codes, levels = pd.factorize(frame["arm"], sort=True)
        columns += [codes == level for level in range(1, len(levels))]
    y, key = frame["y"].to_numpy(), frame["key"]
    labels, distinct = pd.factorize(key if isinstance(key, pd.Series) else key.to_numpy(), sort=True)
    return np.array([np.ones(len(y)), *columns]).T, y, labels, len(distinct)


def group_sums(frame, terms):
    X, y, labels, count = _arrays(frame, terms)
    return layouts.group_sums(bool(np.isnan(y).any()), count, NUMPY, X, y, None, labels)


def padded(fit, frame, terms):
    X, y, labels, count = _arrays(frame, terms)
    return fit(NUMPY, *layouts.padded_groups(count, np.bincount(labels).max(), NUMPY, X, y, labels))


def cumulative_sums(frame, terms, window):
    """The full windows, in the order of the rows."""
    X, y, labels, _ = _arrays(frame, terms)
    order = np.lexsort([frame["time"].to_numpy(), labels])
    fields = layouts.cumulative_sums(False, window, window, NUMPY, X[order], y[order], None)
    places = np.empty_like(order)
    places[order] = np.arange(len(order)) - (window - 1)
    return tuple(field[places[frame["time"].to_numpy() >= window - 1]] for field in fields)


def polars_sums(frame, terms):
    """Polars sums the products. A pandas frame is converted on the clock."""
    import polars as pl

    frame = pl.from_pandas(frame) if isinstance(frame, pd.DataFrame) else frame
    columns = [None, *map(pl.col, [*terms, "y"])]
    sums = [(b if a is None else a * b).sum() for j, a in enumerate(columns) for b in columns[max(j, 1) :]]
    sums = [total.alias(str(place)) for place, total in enumerate([pl.len().cast(float), *sums])]
    found = frame.lazy().group_by("key").agg(sums).sort("key").drop("key").collect().to_numpy().T
    return layouts.from_sums(NUMPY, np.concatenate([found, found[:1]]), len(terms) + 1)


def pandas_betas(frame, window, halflife):
    """Slopes on the market, as a table of dates by stocks. To pivot is far faster than to roll by group."""
    returns = frame.pivot(index="date", columns="stock", values="y")
    market = frame.drop_duplicates("date").set_index("date")["market"].sort_index()
    moving = [each.rolling(window) if window else each.ewm(halflife=halflife) for each in (returns, market)]
    return (moving[0].cov(market).div(moving[1].var(), axis=0).to_numpy(),)


def polars_ols_betas(frame, window, halflife, in_order):
    """Return the call of the polars-ols plugin, on a frame that is converted beforehand."""
    import polars as pl
    import polars_ols  # noqa: F401

    data, fits = pl.from_pandas(frame), pl.col("y").least_squares
    options = {"add_intercept": True, "mode": "coefficients"}
    if window:
        fit = fits.rolling_ols("market", window_size=window, min_periods=window, **options)
    else:
        fit = fits.rls("market", half_life=halflife, initial_state_covariance=1e6, **options)
    fit = fit.over("stock", order_by=None if in_order else "date").struct.field("market")
    return lambda: (data.select(fit).to_series().to_numpy(),)
