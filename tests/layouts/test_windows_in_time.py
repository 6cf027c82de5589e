"""Windows of a length of time hold the rows that pandas gives them, however the times are stored or ordered."""

import datetime as dt
import io
from zoneinfo import ZoneInfo

import dask.array as da
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.layouts.separately import assert_as_separate, fit_over, table, with_gaps

DAY = np.timedelta64(1, "D")
DATES = np.array(["2024-03-08", "2024-03-04", "NaT", "2024-03-11", "2024-03-08", "2024-03-05"], "M8[D]")
COUNTS = [2, 1, 0, 3, 3, 2]  # of the rows in windows of four days


def counts(window, times):
    over = ga.Rolling(window, times=times)
    return ga.lstsq(np.ones((len(times), 1)), np.zeros(len(times)), over=over, device="numpy").nobs


def calendar(n, seed=0):
    """Unsorted dates with ties, long gaps and missing ones; and groups, some of them missing too."""
    rng = np.random.default_rng(seed)
    days = rng.permutation(rng.choice([0, 1, 2, 200], n, p=[0.3, 0.4, 0.295, 0.005]).cumsum())
    dates = np.datetime64("2020-01-01") + days * DAY
    dates[rng.integers(0, n, 5)] = np.datetime64("NaT")
    return dates, rng.choice([0, 1, np.nan], n, p=[0.7, 0.28, 0.02])


def window_of(row, dates, labels, days):
    ages = dates[row] - dates
    earlier = (ages > 0 * DAY) | ((ages == 0 * DAY) & (np.arange(len(dates)) <= row))
    return np.flatnonzero((labels == labels[row]) & earlier & (ages < days * DAY))


@pytest.mark.parametrize("days", [150, 11])
def test_each_window_is_a_separate_call_on_its_rows(backend, days):
    X, y, _, weights = table(420)
    (X, y), (dates, labels) = with_gaps(X, y), calendar(420)
    options = {"weights": weights, "nan_policy": "omit"}
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(f"{days}D", groups=labels, times=dates), **options)
    windows = [window_of(row, dates, labels, days) for row in range(420)]
    usable = ~np.isnan(X.sum(axis=1) + y + weights) & (weights > 0)
    assert_equal(backend.get(fit.nobs), [usable[rows].sum() for rows in windows])
    models = ((row, X[rows], y[rows], rows) for row, rows in list(enumerate(windows))[::19])
    assert_as_separate(backend, fit, ga.lstsq, models, min_rows=3, **options)


def test_generalised_models():
    X, _, y, _ = table(90)
    dates, labels = calendar(90)
    fit = ga.glm(X, y, "poisson", over=ga.Rolling("60D", 20, labels, times=dates), on_status="ignore", device="numpy")
    fitted = np.flatnonzero(fit.status == ga.Status.OK)
    assert len(fitted) > 10
    for row in fitted[::5]:
        rows = window_of(row, dates, labels, 60)
        assert_close(fit.stderr[row], ga.glm(X[rows], y[rows], "poisson", device="numpy").stderr, 1e-6)


@pytest.mark.parametrize("seed", range(20))
def test_windows_are_those_of_pandas_across_daylight_saving(host, seed):
    rng = np.random.default_rng(seed)
    n, hours = int(rng.integers(1, 400)), int(rng.integers(1, 300))
    stamps = pd.Timestamp("2024-03-01", tz="America/New_York") + pd.to_timedelta(rng.integers(0, 4, n).cumsum(), "h")
    X, y, _, _ = table(n + 9)
    series = pd.Series(y[:n], stamps)
    fit = ga.lstsq(X[:n], y[:n], over=ga.Rolling(f"{hours}h", times=stamps), on_status="ignore")
    assert_equal(fit.nobs, series.rolling(f"{hours}h").count())


def test_a_week_of_local_midnights_is_168_hours_as_in_pandas():
    stamps = pd.date_range("2024-03-01", "2024-11-15", tz="Europe/Berlin")
    assert_equal(counts("7D", stamps), pd.Series(0.0, stamps).rolling("7D").count())


def test_the_hour_that_daylight_saving_repeats_counts_twice():
    twice = [dt.datetime(2024, 11, 3, 1, 30, tzinfo=ZoneInfo("America/New_York"), fold=fold) for fold in (1, 0)]
    assert_equal(counts("1h", twice), [1, 1])
    assert_equal(counts("61min", twice), [2, 1])


def test_times_may_be_held_in_any_way():
    stamps, objects = pd.Series(DATES.astype("M8[us]")), DATES.tolist()
    zoned = stamps.dt.tz_localize("UTC").dt.tz_convert("Asia/Kolkata")
    for times in (
        *(DATES.astype(dtype) for dtype in ("M8[D]", "M8[h]", "M8[15m]", ">M8[s]", "M8[ns]", str)),
        *(DATES - DATES[0], (DATES - DATES[0]).tolist(), np.repeat(DATES, 2)[::2], da.from_array(DATES, 2)),
        np.ma.masked_array(np.where(np.isnat(DATES), DATES[0], DATES), np.isnat(DATES)),
        *(objects, list(DATES), list(stamps), list(zoned), [each and f" {each}T09:00+02:00" for each in objects]),
        *(stamps, zoned, pd.DatetimeIndex(zoned), zoned.array, stamps.astype("category"), zoned.astype("category")),
        *(stamps.astype("timestamp[ms][pyarrow]"), pd.Series(objects, dtype="date32[pyarrow]")),
        *(pl.Series(objects), pl.from_pandas(zoned), pl.from_pandas(stamps - stamps[0])),
        *(pa.array(objects), pa.array(objects, pa.date64()), pa.chunked_array([pa.array(zoned)])),
    ):
        assert_equal(counts("4D", times), COUNTS)
    assert_equal(counts("31D", np.array(["2024-01", "2024-02", "2024-03"], "M8[M]")), [1, 1, 2])
    assert_equal(counts(2, DATES), [2, 1, 0, 2, 2, 2])


def test_lengths_may_be_written_in_any_way():
    offsets = pd.offsets.Day(4), pd.offsets.Hour(96), pd.offsets.Milli(4 * 86_400_000), 2 * pd.DateOffset(days=2)
    deltas = dt.timedelta(4), pd.Timedelta("4D"), 4 * DAY, np.timedelta64(73, "h"), pa.scalar(dt.timedelta(4))
    for window in ("4d", "4 days", "96H", "3D1ns", "3.5D", "0.5W", "3 days 90 min", *offsets, *deltas):
        assert_equal(counts(window, DATES), COUNTS)
    assert_equal(counts("D", DATES), [1, 1, 0, 1, 2, 1])
    assert_equal(counts("9" * 30 + "D", DATES.astype("M8[ns]")), [3, 1, 0, 5, 4, 2])


def test_a_nanosecond_counts_after_centuries():
    times = np.datetime64("1950-01-01", "ns") + np.array([0, 2**62, 2**62 + 1])
    assert_equal(counts(np.timedelta64(2**62 + 1, "ns"), times), [1, 2, 2])


def test_bad_lengths_and_times_name_their_cause():
    uneven = "3M", "1MS", "2ME", "1Y", "1y", "6mo", "3 months", "1Q", "20B", np.timedelta64(1, "M")
    for window in (*uneven, pd.DateOffset(months=1), pd.offsets.MonthEnd(), pd.offsets.BDay(5), pd.DateOffset(day=3)):
        with pytest.raises(ValueError, match="no fixed length"):
            ga.Rolling(window)
    zoned = dt.datetime(2024, 1, 1, tzinfo=dt.UTC)
    for window, times, message in (
        ("3m", DATES, "minutes or months"),
        ("60", DATES, "a positive number and a unit"),
        ("-3D", DATES, "a positive number and a unit"),
        ("3 fortnights", DATES, "its unit must be"),
        (dt.timedelta(0), DATES, "positive length"),
        (np.timedelta64("NaT", "D"), DATES, "positive length"),
        (np.timedelta64(3), DATES, "no unit"),
        ("3D", [20240101, 20240102], "int64, which has no unit: read dates such as 20240131 with"),
        ("3D", "date", "the times themselves, and not a name"),
        ("3D", ["01/02/2024"], "holds '01/02/2024'"),
        ("3D", ["2024-02-30"], "not a date"),
        ("3D", pd.period_range("2024", periods=2, freq="M"), "to_timestamp"),
        ("3D", [zoned, zoned.replace(tzinfo=None)], "time zone"),
        ("3D", DATES.reshape(2, 3), "one time for each row"),
        ("3D", np.array(["1700", "2200"], "M8[ns]"), "coarser unit"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            ga.Rolling(window, times=times)
    X, y, _, _ = table(9)
    for over, message in ((ga.Rolling("3D"), "times=.*order_by="), (ga.Rolling("3D", times=DATES), "6 times")):
        with pytest.raises(ValueError, match=message):
            ga.lstsq(X, y, over=over)


def panel(stocks=4, days=150):
    rng = np.random.default_rng(2)
    dates = pd.bdate_range("2024-01-01", periods=days, tz="Europe/London")
    frame = pd.MultiIndex.from_product([list("abcdefg")[:stocks], dates], names=["stock", "date"]).to_frame(index=False)
    frame["x"], frame["y"] = rng.normal(size=(2, len(frame)))
    return frame[rng.random(len(frame)) < 0.9].reset_index(drop=True)


@pytest.mark.parametrize("length", [{"window": "70D"}, {"window": 40}, {"halflife": 9}, {"halflife": "14D"}], ids=str)
def test_shuffling_a_frame_changes_no_result(host, length):
    frame, options = panel(), {"by": "stock", "order_by": "date", "over": ga.Rolling(**length)}
    fit = ga.fit("y ~ x", frame, **options)
    for other in (frame.sample(frac=1, random_state=0), frame.sort_values("date")):
        for given in (other, pl.from_pandas(other), pa.table(other)):
            again = ga.fit("y ~ x", given, **options)
            assert_same_fit(again, fit[other.index.to_numpy()])
            assert_equal(again.residuals(given, lag=2), fit.residuals(frame, lag=2)[other.index])
    yesterday = pd.DataFrame(fit.coef).groupby(frame.stock).shift()
    assert_close(fit.predict(frame, lag=1), yesterday[0] + yesterday[1] * frame.x, 1e-12, 1e-15)


def test_the_betas_of_a_frame_are_those_of_pandas(host):
    frame = panel()
    fit = ga.fit("y ~ x", frame, by="stock", order_by="date", over=ga.Rolling("70D", min_rows=5))
    cov = frame.set_index("date").groupby("stock")[["x", "y"]].rolling("70D", min_periods=5).cov().xs("x", level=2)
    assert_close(fit.coef[:, 1], cov.y / cov.x, 1e-9)


def test_the_times_of_a_frame_are_its_first_order_by():
    frame = pd.DataFrame({"y": 0.0, "date": DATES, "tie": [1, 0, 0, 0, 0, 0], "number": range(6)})

    def nobs(frame, order_by="date", **given):
        return ga.fit("y ~ 1", frame, order_by=order_by, over=ga.Rolling("4D", **given), device="numpy").nobs

    text = frame.date.dt.strftime("%Y-%m-%d")
    backwards = pd.Categorical(text, sorted(text.dropna().unique())[::-1], ordered=True)
    for dates in (frame.date, frame.date.dt.date, text, backwards, frame.date.astype("category"), DATES - DATES[0]):
        assert_equal(nobs(frame.assign(date=dates)), COUNTS)
    assert_equal(nobs(frame, ["date", "tie"]), [3, 1, 0, 3, 2, 2])
    for arguments, message in (
        ({"order_by": "number"}, "'number', the first of order_by, must hold dates"),
        ({"order_by": None}, "order_by="),
        ({"times": DATES}, "give Rolling no times"),
    ):
        with pytest.raises((TypeError, ValueError), match=message):
            nobs(frame, **arguments)


@pytest.mark.parametrize("zone", [None, "America/New_York"])
def test_times_that_a_csv_file_leaves_as_text_are_read(zone):
    """The zoned ones run through the hour that is repeated, where the order of the text is not that of time."""
    stamps = pd.date_range("2024-11-02 22:00", periods=24, freq="20min", tz=zone)
    frame = pd.DataFrame({"time": stamps, "y": np.random.default_rng(0).normal(size=24)})
    shuffled, options = frame.sample(frac=1, random_state=0), {"order_by": "time", "device": "numpy"}
    serial = ga.lstsq(np.ones((24, 1)), frame.y, cov_type="HAC", lags=2, device="numpy")
    saved = shuffled.to_csv(index=False).encode()
    text = pd.read_csv(io.BytesIO(saved))
    for read in text, pl.read_csv(saved), text.assign(time=pd.Categorical(text.time, text.time)):
        for window in "50min", 3:
            fit = ga.fit("y ~ 1", read, over=ga.Rolling(window), **options)
            means = frame.rolling(window, on="time").y.mean()
            assert_close(fit.coef[:, 0], means[shuffled.index], 1e-12)
        assert_close(fit.predict(read, lag=1), means.shift()[shuffled.index], 1e-12)
        assert_close(ga.fit("y ~ 1", read, cov_type="HAC", lags=2, **options).stderr, serial.stderr, 1e-12)
    in_order = np.argsort(shuffled.index)
    assert_close(fit[in_order[:-1]].predict(text.iloc[in_order[1:]]), means[:-1], 1e-12)
    with pytest.raises(TypeError, match="'unknown' among its dates"):
        ga.fit("y ~ 1", text.replace(text.time[0], "unknown"), over=ga.Rolling(3), **options)


def test_a_lag_warns_if_ties_leave_a_row_its_own_time():
    frame, options = panel(2, 30), {"over": ga.Rolling("9D"), "device": "numpy"}
    pooled = ga.fit("y ~ 1", frame, order_by="date", **options)
    arrays = ga.lstsq(frame[["x"]], frame.y, over=ga.Rolling("9D", times=frame.date), device="numpy")
    for fit, rows in (pooled, frame), (arrays, frame[["x"]]):
        with pytest.warns(UserWarning, match=f"tied, so {frame.date.duplicated().sum()} rows") as caught:
            fit.predict(rows, lag=1)
        assert caught[0].filename == __file__
    settled = ga.fit("y ~ 1", frame.assign(turn=frame.index), order_by=["date", "turn"], **options)
    assert np.isfinite(settled.predict(frame.assign(turn=frame.index), lag=1)).sum() == len(frame) - 1
    assert np.isfinite(pooled.predict(frame, lag=2)).sum() == len(frame) - 2


@pytest.mark.parametrize("seed", range(30))
def test_shuffled_panels_are_sorted_as_by_lexsort(seed):
    """Full and sparse ones, with and without ties, in small and large types."""
    rng = np.random.default_rng(seed)
    cells = rng.choice(200 * 5, rng.choice([30, 700, 1000]), replace=seed % 3 == 0)
    groups, days = (cells // 5 - 100).astype(rng.choice(["i1", "i8", "f8"])), cells % 5 - 2
    groups[:5], days[:5] = 101, [2, 1, 0, -1, -2]
    over = ga.Rolling(groups=groups, times=days * np.timedelta64(86400, "s"))
    fit = ga.lstsq(np.ones((len(cells), 1)), np.zeros(len(cells)), over=over, device="numpy")
    assert_equal(fit.nobs, pd.Series(days).groupby(groups).rank(method="first"))


def test_labelled_times_are_aligned_and_silence_the_warning_of_disorder():
    frame = panel(1).set_index("date", drop=False)[::-1]
    over = ga.Rolling("20D", times=frame.date.sample(frac=1, random_state=0))
    fit = ga.lstsq(frame[["x"]], frame.y, over=over, device="numpy")
    assert_equal(fit.nobs[::-1], frame.y[::-1].rolling("20D").count())
