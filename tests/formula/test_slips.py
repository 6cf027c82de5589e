"""Ordinary slips with frames give the right answer, a warning or an error, and never another's answer."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal

rng = np.random.default_rng(0)
DATA = pd.DataFrame({"g": np.repeat(list("abc"), [8, 12, 20]), "one": 1.0, "x": rng.normal(size=40)})
DATA["y"], DATA["w"] = DATA.x + rng.normal(size=40), rng.uniform(1, 2, 40)
DATA["day"] = pd.Timestamp("2024-01-01") + pd.to_timedelta(DATA.groupby("g").cumcount(), unit="D")
DESIGN = ["one", "x"]
DAYS = pd.date_range("2024", periods=40)
TIMES = {
    "dates": DAYS,
    "zoned": DAYS.tz_localize("Asia/Tokyo"),
    "periods": DAYS.to_period("D"),
    "objects": pd.Index(DAYS.date),
    "text": DAYS.astype(str),
}


def line(rows):
    return np.linalg.lstsq(rows[DESIGN].to_numpy(), rows.y.to_numpy())[0]


def both(data, over=None, by=None):
    """The same fit from a formula and from a frame's columns."""
    yield lambda: ga.fit("y ~ x", data, by=by, over=over and ga.Rolling(over))
    labels = data[by] if by else None
    yield lambda: ga.lstsq(data[DESIGN], data.y, over=ga.Rolling(over, groups=labels) if over else ga.Groups(labels))


@pytest.mark.parametrize("index", TIMES.values(), ids=TIMES)
def test_windows_warn_of_dates_that_go_back(index):
    data = DATA.set_axis(index)
    for fit in both(data, 5):
        assert_close(fit().coef[-1], line(data[-5:]))
    for fit in both(data[::-1], 5):
        with pytest.warns(UserWarning, match="back in time, from 2024-02-09.* to 2024-02-08") as caught:
            fit()
        assert caught[0].filename == __file__


@pytest.mark.parametrize("options", [{"over": ga.Rolling(5)}, {"cov_type": "HAC", "lags": 1}], ids=["windows", "HAC"])
def test_a_column_of_dates_out_of_order_warns_in_any_library(options):
    data = DATA[["g", "x", "y"]].assign(date=DAYS, listed=pd.Timestamp("2000"), note="2024-13-45 or so")
    options = options | {"by": "g", "device": "numpy"}
    texts = map(DAYS.tz_localize("Asia/Tokyo").strftime, ["%F", "%F %T%z", "%m/%d/%Y", "%d.%m.%Y", "%d %b %Y"])
    for dates in DAYS, DAYS.date, *texts:
        for library in pd.DataFrame, pl.from_pandas:
            frame = data.assign(date=dates)
            assert_close(
                ga.fit("y ~ x", library(frame), **options).coef[-1], line(DATA[-5 if "over" in options else 20 :])
            )
            with pytest.warns(UserWarning, match="column 'date' goes back in time, from .*2024") as caught:
                ga.fit("y ~ x", library(frame.sample(frac=1, random_state=0)), **options)
            assert caught[0].filename == __file__
    ga.fit("y ~ x", data.assign(due=DAYS[::-1]), **options)  # one column in order is enough
    with pytest.warns(UserWarning, match="the index goes back"):
        ga.fit("y ~ x", data.sample(frac=1, random_state=0).set_index("date"), **options)


def test_a_long_file_with_the_newest_month_first_warns():
    months = pd.period_range("1900", periods=1500, freq="M")
    data = pd.DataFrame({"g": np.tile([1, 2], 1500), "month": months.repeat(2), "y": np.arange(3000.0)})[::-1]
    with pytest.warns(UserWarning, match="'month' goes back in time, from 2024-12 to 2024-11"):
        ga.fit("y ~ 1", data, by="g", over=ga.Rolling(2), device="numpy")
    fit = ga.fit("y ~ 1", data.astype({"month": str}), by="g", order_by="month", over=ga.Rolling(2), device="numpy")
    assert_close(fit.coef[:-2, 0], data.y[:-2] - 1, 1e-12)


def test_windows_refuse_their_rows_in_another_order_without_the_keys():
    fit = ga.fit("y ~ x", DATA, by="g", order_by="day", over=ga.Rolling(5), device="numpy")
    assert_close(fit.predict(DATA[["x"]].set_axis(DATA.index + 7), lag=1), fit.predict(DATA, lag=1), 1e-12)
    with pytest.raises(ValueError, match="the index shows the fitted rows in another order"):
        fit.predict(DATA[["x"]].sample(frac=1, random_state=0), lag=1)


def test_each_series_of_a_panel_has_its_own_time():
    panel = DATA.set_axis(pd.MultiIndex.from_frame(DATA[["g", "day"]], names=["key", "time"]))
    for fit in both(panel, 5, "g"):
        assert_close(fit().coef[12], line(DATA[8:13]))
    for fit in both(panel, 5):
        with pytest.warns(UserWarning, match="several series"):
            fit()
    ordered = ga.fit("y ~ x", panel[::-1], by="g", order_by="day", over=ga.Rolling(5))
    assert_close(ordered.coef[0], line(DATA[-5:]))


def test_a_mask_finds_groups_by_its_index():
    for make in both(DATA, by="g"):
        fit = make()
        large = fit[DATA.g.value_counts() > 15]
        assert large.groups.tolist() == ["c"]
        assert_close(large.coef[0], line(DATA[20:]))
        assert fit[::-1][DATA.groupby("g").size() < 10].groups.tolist() == ["a"]


def test_a_mask_finds_keys_of_several_columns():
    data = DATA.assign(h=np.arange(40) % 2)
    mask = data.value_counts(["g", "h"]) == 4
    grouped = ga.lstsq(data[DESIGN], data.y, over=ga.Groups(list(zip(data.g, data.h, strict=True))))
    for fit in grouped, ga.fit("y ~ x", data, by=["g", "h"]):
        assert fit[mask].groups.tolist() == [("a", 0), ("a", 1)]


def test_a_mask_from_a_fits_own_frame_counts_its_models():
    for make in both(DATA.assign(g=DATA.g.map({"a": 0, "b": 1, "c": 2})), by="g"):
        part = make()[::-1]
        assert part[part.to_frame(wide=True).nobs == 20].groups.tolist() == [2]


def test_a_mask_finds_windows_and_responses_by_its_index():
    shuffled = DATA.sample(frac=1, random_state=0)
    for make in both(DATA.drop(columns="day"), 5):
        assert_close(make()[shuffled.x == DATA.x[30]].coef[0], line(DATA[26:31]))
    fit = ga.fit("y ~ x", shuffled, by="g", order_by="day", over=ga.Rolling(5))
    assert_close(fit[DATA.x == DATA.x[30]].coef[0], line(DATA[26:31]))
    responses, mask = DATA[["w", "y"]].T, pd.Series({"y": True, "w": False})
    assert_close(ga.lstsq(DATA[DESIGN], responses)[mask].coef[0], line(DATA))
    windows = ga.lstsq(DATA[DESIGN], responses, over=ga.Rolling(5))
    assert_close(windows[..., shuffled.x == DATA.x[30]].coef[1, 0], line(DATA[26:31]))


def test_terms_do_not_swap_names():
    for fit in ga.fit("y ~ 0 + one + x", DATA), ga.lstsq(DATA[DESIGN], DATA.y):
        for method in fit.summary, fit.to_frame:
            with pytest.raises(ValueError, match="would call 'one' 'x'"):
                method(["x", "one"])
        assert list(fit.to_frame(["level", "x"]).term) == ["level", "x"]
    assert list(ga.lstsq(DATA[DESIGN].to_numpy(), DATA.y).to_frame(["const", "x0"]).term) == ["const", "x0"]


@pytest.mark.parametrize(("read", "name"), [(pd.read_csv, "Unnamed: 0"), (pl.read_csv, "")])
def test_a_dot_warns_of_a_saved_index(read, name):
    data = read(io.StringIO(DATA[["y", "x"]].to_csv()))
    with pytest.warns(UserWarning, match="looks like an index"):
        ga.fit("y ~ .", data)
    assert_close(ga.fit(f"y ~ . - `{name}`", data).coef, line(DATA))
    assert ga.fit(f"y ~ . + `{name}`", data).rank == 3


def test_the_response_is_no_term():
    with pytest.raises(ValueError, match="the response y is also a term"):
        ga.fit("y ~ " + " + ".join(DATA[["x", "y"]]), DATA)


def test_the_advice_for_a_categorical_response_can_be_typed():
    with pytest.raises(TypeError, match=r"I\(o == 0\)"):
        ga.fit("o ~ x", DATA.assign(o=pd.Categorical(np.arange(40) % 2)), family="binomial")


@pytest.mark.parametrize("kind", [list, np.array, pd.Series, pl.Series, pa.array])
def test_a_blank_label_is_missing_as_in_a_formula(kind):
    labels = ["", " ", *DATA.g[2:]]
    fit = ga.lstsq(DATA[DESIGN], DATA.y, over=ga.Groups(kind(labels)))
    assert fit.groups.tolist() == ["a", "b", "c"]
    assert_close(fit.coef, ga.fit("y ~ x", DATA.assign(g=labels), by="g").coef)
    assert_close(fit.coef[0], line(DATA[2:8]))


def test_several_columns_of_labels_are_refused_with_advice():
    for labels in [DATA.g, DATA.day], DATA[["g", "day"]]:
        with pytest.raises(ValueError, match="zip"):
            ga.Groups(labels)


@pytest.mark.parametrize("kind", [lambda frame: frame[::-1], pl.from_pandas, pa.table])
def test_a_frame_of_one_column_is_a_vector(kind):
    X, y = DATA[DESIGN], kind(DATA[["y"]])
    fit = ga.lstsq(X, y, weights=kind(DATA[["w"]]))
    assert_equal(fit.coef, ga.lstsq(X, DATA.y, weights=DATA.w).coef)
    assert_equal(fit.residuals(X, y), fit.residuals(X, DATA.y))


def test_a_series_is_a_column_or_a_row_of_the_terms():
    slope = ga.lstsq(DATA.x, DATA.y[::-1])
    assert slope.names == ["x"]
    assert_close(slope.predict(DATA.x), (DATA.x * (DATA.x @ DATA.y) / (DATA.x @ DATA.x)).to_numpy())
    fit = ga.lstsq(DATA[DESIGN], DATA.y)
    with pytest.raises(ValueError, match="X comes first"):
        ga.lstsq(DATA.y, DATA[DESIGN])
    for row in DATA.iloc[3], DATA[DESIGN[::-1]].iloc[3]:
        assert_close(fit.predict(row), fit.predict(DATA)[3:4])


def test_labels_of_another_type_are_not_said_to_repeat():
    data = DATA.set_axis(DAYS)
    with pytest.raises(ValueError, match="they are of another type"):
        ga.lstsq(data[DESIGN], data.y.to_period("D"))
