"""The polars-ols plugin, which returns coefficients only."""

from functools import partial

import polars as pl
import polars_ols


def bind(function, columns, *options):
    return partial(function, pl.DataFrame({name: columns[name].to_numpy() for name in columns}), *options)


def groups(frame, terms):
    fit = polars_ols.compute_least_squares("y", *terms, add_intercept=True, mode="coefficients")
    fits = frame.group_by("key").agg(fit.alias("coef")).sort("key")
    return (fits["coef"].struct.unnest().select("const", *terms).to_numpy(),)


def rolling(frame, terms, window):
    options = polars_ols.RollingKwargs(window_size=window, min_periods=window)
    fit = polars_ols.compute_rolling_least_squares("y", *terms, mode="coefficients", rolling_kwargs=options)
    return (frame.select(fit.alias("coef"))["coef"].struct.unnest().to_numpy()[window - 1 :],)
