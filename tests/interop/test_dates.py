"""`smooth` counts dates in days, whichever library holds them; and it includes Whittaker's smoother."""

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
import xarray as xr

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.dask.helpers import NothingRuns

rng = np.random.default_rng(0)
DAYS = rng.permutation(90)[:30]
DATES = np.datetime64("2024-02-01") + DAYS  # they span a leap day, and a change of the clocks
Y = np.sin(DAYS / 15 + rng.random((4, 1))) + rng.normal(0, 0.1, (4, 30))
KINDS = {
    **{unit: lambda dates, unit=unit: dates.astype(f"M8[{unit}]") for unit in ("D", "h", "15m", "s", "ns")},
    "durations": lambda dates: dates - np.datetime64("2000-01-01"),
    "dates": np.ndarray.tolist,
    "datetimes": lambda dates: dates.astype("M8[us]").tolist(),
    "text": lambda dates: dates.astype(str),
    "index": pd.DatetimeIndex,
    "series": pd.Series,
    "zone": lambda dates: pd.Series(dates).dt.tz_localize("UTC").dt.tz_convert("Europe/Paris"),
    "timestamps": lambda dates: list(pd.DatetimeIndex(dates, tz="UTC").tz_convert("Europe/Paris")),
    "polars": pl.Series,
    "polars zone": lambda dates: pl.Series(dates).cast(pl.Datetime("ms", "UTC")).dt.convert_time_zone("Europe/Paris"),
    "arrow": pa.array,
    "pandas of arrow": lambda dates: pd.Series(pa.array(dates), dtype="date32[pyarrow]"),
    "xarray": lambda dates: xr.DataArray(dates, dims="time"),
}


@pytest.fixture(autouse=True)
def without_compiling(monkeypatch, request):
    if not {"backend", "gpu"} & set(request.fixturenames):
        monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")


@pytest.mark.parametrize("kind", KINDS.values(), ids=KINDS)
def test_dates_count_in_days(kind):
    gap = np.arange(30) == 0
    fit = ga.smooth(kind(np.where(gap, np.datetime64("NaT"), DATES)), Y, lam=3.0)
    want = ga.smooth(np.where(gap, np.nan, DAYS), Y, lam=3.0)
    assert_equal(fit.nobs, 29)
    assert_close(fit.fitted, want.fitted, 1e-9)
    assert_close(fit.predict(kind(DATES + 3), derivative=1), want.predict(DAYS + 3, derivative=1), 1e-9)
    assert_close(fit[1].stderr(kind(DATES + 3)), want[1].stderr(DAYS + 3), 1e-9)


def test_single_dates_and_dates_for_each_series(backend):
    shifts = np.arange(4)[:, None]
    fit, want = ga.smooth(DATES + shifts, backend.put(Y), lam=3.0), ga.smooth(DAYS + shifts, Y, lam=3.0)
    for date in np.datetime64("2024-02-11T12"), pd.Timestamp("2024-02-11 12:00"), "2024-02-11T12:00":
        assert_close(backend.get(fit.predict(date)), want.predict(10.5), 1e-9)
    assert_close(
        backend.get(fit.knots), want.knots + (np.datetime64("2024-02-01") - fit.origin) / np.timedelta64(1, "D")
    )
    assert want.origin is None


def test_nanoseconds_and_months_lose_nothing():
    start, want = np.datetime64("2024-02-01T10:00:03.5", "ns"), ga.smooth(DAYS, Y, lam=3.0)
    fit = ga.smooth(start + DAYS * 1000, Y, lam=3.0)
    assert_close(fit.fitted, want.fitted, 0, 1e-9)
    assert_close(fit.predict(start.astype("M8[us]") + 7), want.predict(7), 0, 1e-9)
    assert_close(fit.predict(start.astype("M8[D]")), want.predict(-36003.5e6), 1e-8)
    months = np.datetime64("2020-01") + DAYS
    assert_close(ga.smooth(months, Y, lam=3.0).fitted, ga.smooth(months.astype("M8[D]").astype(int), Y, lam=3.0).fitted)


def test_knots_may_be_dates():
    knots = np.arange(-30, 121, 10)
    fit = ga.smooth(DATES, Y, lam=3.0, knots=np.datetime64("2024-02-01") + knots)
    assert_close(fit.fitted, ga.smooth(DAYS, Y, lam=3.0, knots=knots).fitted, 1e-9)
    assert_equal(ga.smooth(DATES, Y, lam=3.0, knots=fit.knots[0]).fitted, fit.fitted)


@pytest.mark.parametrize(
    ("x", "x_new", "words"),
    [
        (DATES, DAYS, "x_new holds no times"),
        (DAYS, DATES, "x holds numbers"),
        (DATES, DATES - DATES[0], "x_new holds durations"),
        (KINDS["zone"](DATES), DATES, "give both a time zone, or neither"),
        (DATES, KINDS["polars zone"](DATES), "give both a time zone, or neither"),
        (pd.PeriodIndex(DATES, freq="D"), DATES, "to_timestamp"),
    ],
)
def test_times_of_another_kind_are_refused(x, x_new, words):
    with pytest.raises(TypeError, match=words):
        ga.smooth(x, Y, lam=3.0).predict(x_new)


def test_lazy_fits_and_lazy_dates():
    cube, want = xr.DataArray(Y.T, {"time": DATES}, ("time", "site")), ga.smooth(DATES, Y, lam=3.0)
    with NothingRuns():
        fit = ga.smooth(cube.time, cube.chunk(site=2), lam=3.0, dim="time")
        of_lazy_dates = ga.smooth(da.from_array(DATES), Y, lam=3.0)
        results = fit.predict(DATES), fit.to_dataset().fitted, of_lazy_dates.fitted, want.predict(da.from_array(DATES))
    for values in (*results, fit.compute().predict(cube.time)):
        assert_close(np.asarray(values), want.fitted, 1e-12)
    assert fit.origin == want.origin


@pytest.mark.parametrize("order", [1, 2, 3])
def test_whittakers_smoother(order):
    y, weights = Y.copy(), rng.uniform(0.5, 2, 30)
    y[:, [0, 7, 8, 9, 29]] = np.nan
    fit = ga.smooth(DATES[0] + 8 * np.arange(30), y, weights=weights, n_basis=30, degree=1, order=order, lam=50.0)
    W, D = np.diag(weights * ~np.isnan(y[0])), np.diff(np.eye(30), order, axis=0)
    assert_close(fit.fitted, np.linalg.solve(W + 50 * D.T @ D, W @ np.nan_to_num(y).T).T, 0, 1e-10)


@pytest.mark.parametrize("index", [pd.RangeIndex(40), pd.date_range("2020-01-01", periods=40), pd.Index(np.r_[:4:0.1])])
def test_an_index_as_x_is_matched_with_the_same_labels_of_y(index):
    series, options = pd.Series(np.sin(np.arange(40) / 5), index), {"lam": 1.0, "device": "numpy"}
    want = ga.smooth(index, series, **options).fitted
    np.testing.assert_array_equal(ga.smooth(index, series.sort_values(), **options).fitted, want)
    assert abs(want - series).max() < 0.05
