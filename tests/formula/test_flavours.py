"""Neither the library, the dtypes, the index nor the order of the rows changes a fit."""

from decimal import Decimal

import numpy as np
import pandas as pd
import pytest
import statsmodels.formula.api as smf

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.formula.tables import in_each_library, to_arrow, to_pandas, to_polars, trial

FORMULA = "y ~ x + arm + C(dose) + smoker + center(day)"


def categorical(data):
    """With levels that no row has."""
    arms = pd.CategoricalDtype(["absent", "high", "low", "placebo"])
    return data.astype({"arm": arms, "site": pd.CategoricalDtype(["bath", "hull", "leeds", "york"])})


def as_they_appear(data):
    """With levels in the order of no declaration, as Arrow and Polars make them."""
    return data.astype({name: pd.CategoricalDtype(data[name].dropna().unique()[::-1]) for name in ("arm", "site")})


def padded(data):
    """With spaces at the ends of some of the text."""
    pads = np.resize(["", " ", "\t", "\xa0", "  "], len(data))
    return data.assign(site=data.site + pads, arm=pads[::-1] + data.arm)


def with_nan_for_null(data):
    pl = pytest.importorskip("polars")
    return to_polars(data).with_columns(pl.col("x", "y", "dose").fill_null(np.nan), pl.col("day").cast(pl.Date))


FLAVOURS = {
    "shuffled": lambda data: data.sample(frac=1, random_state=0),
    "repeated index": lambda data: data.set_axis([7] * len(data)),
    "two-level index": lambda data: data.set_index(["site", "day"], drop=False),
    "nullable": lambda data: data.convert_dtypes(),
    "arrow-backed": lambda data: to_arrow(data.convert_dtypes()).to_pandas(types_mapper=pd.ArrowDtype),
    "objects": lambda data: data.astype(object),
    "decimals": lambda data: data.assign(x=[None if np.isnan(x) else Decimal(x) for x in data.x]),
    "date objects": lambda data: data.assign(day=data.day.dt.date),
    "seconds": lambda data: data.astype({"day": "datetime64[s]"}),
    "time zone": lambda data: data.assign(day=data.day.dt.tz_localize("UTC").dt.tz_convert("Asia/Tokyo")),
    "categorical": categorical,
    "blank text": lambda data: data.fillna({"site": "", "arm": " "}),
    "blank category": lambda data: data.fillna({"site": "", "arm": ""}).astype({"site": "category", "arm": "category"}),
    "arrow": to_arrow,
    "arrow dates": lambda data: to_arrow(data.assign(day=data.day.dt.date)),
    "arrow chunks": lambda data: pytest.importorskip("pyarrow").concat_tables([(t := to_arrow(data))[:9], t[9:]]),
    "arrow dictionaries": lambda data: to_arrow(as_they_appear(data)),
    "polars": lambda data: to_polars(data.convert_dtypes()),
    "polars categorical": lambda data: to_polars(as_they_appear(data)),
    "spaces": padded,
    "spaces in categories": lambda data: to_arrow(padded(data).astype({"site": "category", "arm": "category"})),
    "spaces in polars": lambda data: to_polars(padded(data)),
    "polars NaN": with_nan_for_null,
}


@pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)
def test_a_flavour_gives_the_same_fit(flavour):
    data = trial()
    want, fit = (ga.fit(FORMULA, frame, by="site", weights="w") for frame in (data, flavour(data)))
    assert (fit.names, fit.groups.tolist()) == (want.names, want.groups.tolist())
    assert_same_fit(fit, want, ["coef", "stderr", "nobs", "status"], 1e-10)
    assert_close(fit.predict(data), want.predict(data), 1e-10)
    assert_close(np.sort(want.predict(flavour(data))), np.sort(want.predict(data)), 1e-10)
    assert list(to_pandas(fit.to_frame(wide=True)).site) == ["bath", "leeds", "york"]


@pytest.mark.parametrize("flavour", FLAVOURS.values(), ids=FLAVOURS)
@pytest.mark.parametrize("by", ["smoker", "dose", "day", ["day", "smoker", "site"]], ids=str)
def test_keys_of_any_kind_are_sorted_and_found_again(flavour, by):
    data = trial().assign(day=lambda data: data.day.dt.to_period("M").dt.start_time)
    fit = ga.fit("y ~ 1", flavour(data), by=by, on_status="ignore")
    assert_close(fit.coef[:, 0], data.groupby(by).y.mean())
    assert_close(fit.predict(data), data.groupby(by).y.transform("mean"))
    assert len(fit.to_frame()) == len(fit.groups)


@in_each_library
def test_large_integer_keys_stay_apart_beside_a_missing_one(convert):
    keys = [2**60 + 1, None, 2**60]
    data = convert(pd.DataFrame({"id": pd.array(keys, "Int64"), "y": [1, 2, 3]}))
    fit = ga.fit("y ~ 1", data, by="id")
    assert fit.groups.tolist() == [2**60, 2**60 + 1]
    assert_equal(fit.predict(data), [1, np.nan, 3])
    assert_equal(ga.fit("y ~ 0 + C(id)", data).coef, [3, 1])


@in_each_library
def test_time_is_in_days(convert):
    hours = pd.to_timedelta([0, 12, 36], unit="h")
    data = convert(pd.DataFrame({"t": pd.Timestamp("1970-01-03") + hours, "wait": hours, "y": [0, 1, 3]}))
    assert_equal(ga.fit("y ~ t", data).coef, [-4, 2])
    assert_equal(ga.fit("y ~ wait", data).coef, [0, 2])


@in_each_library
def test_ordered_categories_keep_their_order(convert):
    data = convert(trial().astype({"arm": pd.CategoricalDtype(["placebo", "absent", "low", "high"], ordered=True)}))
    if hasattr(data, "with_columns"):
        pl = pytest.importorskip("polars")
        data = data.cast({"arm": pl.String}).cast({"arm": pl.Enum(["placebo", "absent", "low", "high"])})
    assert ga.fit("y ~ arm", data).names == ["Intercept", "arm[T.low]", "arm[T.high]"]
    assert ga.fit("y ~ x", data, by="arm").groups.tolist() == ["placebo", "low", "high"]


def test_categories_of_pandas_keep_their_declared_order_though_unordered():
    data = trial(gaps=False).astype({"arm": pd.CategoricalDtype(["placebo", "absent", "low", "high"])})
    for formula in ("y ~ arm", "y ~ C(arm)"):
        fit, oracle = ga.fit(formula, data), smf.ols(formula, data.assign(arm=data.arm.cat.remove_unused_categories()))
        assert fit.names == oracle.exog_names
        assert_close(fit.coef, oracle.fit().params, 1e-12)
    assert ga.fit("y ~ x", data, by="arm").groups.tolist() == ["placebo", "low", "high"]


def test_windows_follow_declared_categories_and_refuse_those_sorted_by_their_letters():
    months, windows = ["Jan", "Feb", "Mar", "Apr"], {"order_by": "t", "over": ga.Rolling(None)}
    data = pd.DataFrame({"t": pd.Categorical(months[::-1], months), "y": [7, 5, 3, 1]})
    assert_equal(ga.fit("y ~ 1", data, **windows).coef[:, 0], [4, 3, 2, 1])
    dates = data.assign(t=pd.Categorical(["02/01/2024", "01/02/2024", "03/01/2024", "01/03/2024"]))
    for frame in (dates, to_polars(data), to_arrow(data)):
        with pytest.raises(TypeError, match="'t' holds text, but order_by"):
            ga.fit("y ~ 1", frame, **windows)


def test_bins_are_levels_and_keys():
    data = trial(gaps=False).assign(band=lambda data: pd.cut(data.x, [-9, 0, 9]))
    means = data.groupby("band", observed=True).y.mean()
    assert_close(ga.fit("y ~ 0 + band", data).coef, means)
    assert_close(ga.fit("y ~ 1", data, by="band").predict(data), means.to_numpy()[data.band.cat.codes])


def test_the_frame_is_neither_changed_nor_read_again():
    data = trial()
    fit = ga.fit(FORMULA, data, by="site", order_by="day", over=ga.Rolling(40, 20), on_status="ignore")
    pd.testing.assert_frame_equal(data, trial())
    before = fit.to_frame()
    data.loc[:, ["site", "x"]] = "hull", 0.0
    pd.testing.assert_frame_equal(fit.to_frame(), before)
