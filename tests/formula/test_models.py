"""`ga.fit` against statsmodels' formula interface, and against the calls on arrays."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
import statsmodels.formula.api as smf

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.formula.tables import in_each_library, trial


def assert_agrees(fit, oracle, rtol=1e-9):
    assert sorted(fit.names) == sorted(oracle.params.index)
    for ours, theirs in [("coef", "params"), ("stderr", "bse"), ("pvalue", "pvalues")]:
        assert_close(getattr(fit, ours), getattr(oracle, theirs)[fit.names], rtol, atol=1e-12)
    assert (fit.nobs, fit.df_resid) == (oracle.nobs, oracle.df_resid)


@pytest.mark.parametrize(
    "formula",
    ["y ~ x + C(arm)", "y ~ x * arm", "y ~ 0 + arm + I(x ** 2)", "np.exp(y) ~ np.log(w) + x:dose", "y ~ 1"],
)
def test_each_group_agrees_with_statsmodels(backend, formula):
    data = trial()
    fit = ga.fit(formula, data, by="site")
    assert fit.groups.tolist() == ["bath", "leeds", "york"]
    assert fit.device == backend.device
    for model, (_, rows) in zip(fit, data.groupby("site"), strict=True):
        oracle = smf.ols(formula, rows).fit()
        assert_agrees(model, oracle)
        assert_close(model.r2, oracle.rsquared, 1e-9, atol=1e-12)


def test_weights_offsets_and_families_agree_with_statsmodels(backend):
    data = trial()
    known = data.dropna(subset=["site", "x", "arm", "w", "y"])
    linear = ga.fit("y ~ x + arm", data, by="site", weights="w", offset="exposure", cov_type="HC1")
    counts = ga.fit("count ~ x + arm", known, by="site", family="poisson", weights="w", offset="exposure")
    predicted = linear.predict(known), counts.predict(known), counts.residuals(known, kind="deviance")
    for i, (site, rows) in enumerate(known.groupby("site")):
        wls = smf.wls("I(y - exposure) ~ x + arm", rows, weights=rows.w).fit(cov_type="HC1", use_t=True)
        assert_agrees(linear[i], wls)
        poisson = smf.glm(
            "count ~ x + arm", rows, family=sm.families.Poisson(), var_weights=rows.w, offset=rows.exposure
        )
        assert_agrees(counts[i], oracle := poisson.fit(tol=1e-13), 1e-5)
        for ours, theirs in zip(
            predicted, [wls.fittedvalues + rows.exposure, oracle.mu, oracle.resid_deviance], strict=True
        ):
            assert_close(ours[known.site == site], theirs, 1e-6, atol=1e-8)
        assert_close(linear.residuals(known)[known.site == site], wls.resid, 1e-9)
    assert_close(linear.leverage(known).sum(), 3 * 4)
    assert_close(counts.leverage(known).sum(), 3 * 4, 1e-6)


def test_terms_are_the_intercept_and_then_in_the_formulas_order():
    data = trial()
    assert ga.fit("y ~ x:w + arm + dose", data).names == ["Intercept", "x:w", "arm[T.low]", "arm[T.placebo]", "dose"]
    assert ga.fit("y ~ 0 + x + 1", data).names == ["Intercept", "x"]
    assert ga.fit("y ~ .", data[["x", "y", "site", "w"]], by="site", weights="w").names == ["Intercept", "x"]
    assert ga.fit("y ~ C(dose) + C(smoker)", data).names[1:] == ["C(dose)[T.2]", "C(dose)[T.3]", "C(smoker)[T.True]"]
    assert ga.fit("y ~ C(arm, Treatment('low'))", data).names[1].endswith("[T.high]")


def test_a_level_absent_from_a_group_is_aliased_there(backend):
    data = trial().query("not (site == 'leeds' and arm == 'low')")
    with pytest.warns(ga.FitWarning, match="1 RANK_DEFICIENT") as caught:
        fit = ga.fit("y ~ arm + x", data, by="site")
    assert caught[0].filename == __file__
    assert_equal(fit.aliased, [[0, 0, 0, 0], [0, 1, 0, 0], [0, 0, 0, 0]])
    assert_close(fit.coef[1, [0, 2, 3]], smf.ols("y ~ arm + x", data[data.site == "leeds"]).fit().params, 1e-9)


def test_a_level_only_in_dropped_rows_is_no_level():
    data = trial(gaps=False)
    data.loc[0, ["arm", "y"]] = "aaa", np.nan
    assert_same_fit(ga.fit("y ~ arm + C(arm):x", data), ga.fit("y ~ arm + C(arm):x", data[1:]), ["coef"], 1e-13)


def test_a_group_without_a_complete_row_keeps_its_place(backend):
    data = trial()
    fit = ga.fit("y ~ x", data.assign(x=data.x.mask(data.site == "leeds")), by="site", on_status="ignore")
    assert_equal(fit.status, [ga.Status.OK, ga.Status.TOO_FEW_ROWS, ga.Status.OK])


@in_each_library
def test_frames_without_rows(convert):
    fit = ga.fit("y ~ x", convert(trial()[:0]), by="site")
    assert (fit.shape, len(fit.to_frame())) == ((0,), 0)
    assert_equal(fit.predict(convert(trial(5))), np.full(5, np.nan))
    assert ga.fit("y ~ x + arm", convert(trial()), by="site").predict(convert(trial()[:0])).shape == (0,)
    apart = convert(trial().assign(w=lambda data: data.w.where(data.x.isna())))
    for terms in ("x + w", "x + arm + poly(w, 2)"):
        fit = ga.fit(f"y ~ {terms}", apart, on_status="ignore")
        assert fit.status == ga.Status.TOO_FEW_ROWS
        assert_equal(fit.predict(convert(trial(5))), np.full(5, np.nan))


@in_each_library
@pytest.mark.parametrize("window", [12, None])
def test_windows_follow_order_by_within_each_group_and_keep_the_rows_order(backend, convert, window):
    data = trial(70)
    data.loc[3, "day"], data.loc[4, "site"] = pd.NaT, None
    fit = ga.fit("y ~ x", convert(data), by="site", order_by="day", over=ga.Rolling(window, min_rows=5))
    want = np.full((len(data), 2), np.nan)
    for _, series in data.dropna(subset="day").sort_values("day").groupby("site"):
        for end, row in enumerate(series.index, 1):
            rows = series[:end].tail(window or end).dropna(subset=["x", "y"])
            if len(rows) >= 5:
                want[row] = np.polyfit(rows.x, rows.y, 1)[::-1]
    assert_close(fit.coef, want, 1e-9)
    assert_close(fit.predict(convert(data)), want[:, 0] + want[:, 1] * data.x, 1e-9)


def test_windows_follow_the_rows_without_order_by_and_among_ties(backend):
    data = trial(30, gaps=False).assign(one=1).drop(columns="day")
    plain = ga.glm(data[["one", "x"]], data["count"], "poisson", over=ga.Rolling(10))
    for order_by in (None, "one"):
        fit = ga.fit("count ~ x", data, family="poisson", order_by=order_by, over=ga.Rolling(10))
        assert_same_fit(fit, plain, ["coef", "status"], 1e-10)


def test_a_scan_takes_its_covariates_from_the_formula(backend):
    data = trial()
    columns = np.random.default_rng(1).integers(3, size=(4, len(data)), dtype=np.int8)
    fit, alone = ga.fit("y ~ arm", data, over=ga.Scan(columns)), ga.fit("y ~ arm + g", data.assign(g=columns[2]))
    assert fit.names == [*alone.names[:-1], "(scanned)"]
    assert_same_fit(fit[2], alone, ["coef", "stderr"], 1e-10)
    assert_close(fit.predict(data, columns=columns)[2], alone.predict(data.assign(g=columns[2])), 1e-10)
    assert list(fit.to_frame(wide=True).model) == [0, 1, 2, 3]


def test_the_rank_of_float32_columns_is_found_at_their_precision():
    data = trial().astype({"x": "float32"}).assign(z=lambda d: d.x * np.float32(3))
    assert_equal(ga.fit("y ~ x + z", data, on_status="ignore").aliased, [0, 0, 1])


@pytest.mark.parametrize("family", [None, "poisson"])
@pytest.mark.parametrize("terms", ["0 + one + a + b + c", "w + a + b + c", "a + center(b) + c"])
@pytest.mark.sampled
def test_float32_columns_keep_their_precision_beside_float64_ones(terms, family):
    data = trial(gaps=False).assign(one=1.0, a=lambda d: d.x.astype("f4"), b=lambda d: d.y.astype("f4"))
    fit = ga.fit(f"count ~ {terms}", data.assign(c=data.a + data.b), family=family, on_status="ignore")
    assert fit.status == ga.Status.RANK_DEFICIENT
    assert fit.aliased.tolist() == [name == "c" for name in fit.names]


def test_float32_columns_do_not_round_the_others():
    data = trial(gaps=False).astype({"x": "f4", "w": "f4"}).assign(t=1.7e9 + np.arange(150))
    assert_same_fit(ga.fit("y ~ t + x + w", data), ga.fit("y ~ t + x + w", data.astype({"x": float, "w": float})))


def test_arithmetic_is_in_floats_and_gaps_stay_gaps():
    data = trial()
    narrow = data.assign(k=np.arange(len(data), dtype=np.uint8), positive=(data.x > 0).where(data.x.notna()))
    wide = narrow.assign(k2=np.arange(len(data)) ** 2)
    assert_same_fit(ga.fit("y ~ I(k * k) + I(x > 0)", narrow), ga.fit("y ~ k2 + positive", wide))


def test_odd_names_and_the_callers_own_functions():
    data = trial().rename(columns={"x": "Sepal.Length", "w": "body mass", "dose": "scale"})
    fit = ga.fit("y ~ Sepal.Length + f(`body mass`, k) + scale", data, context={"f": np.power, "k": 3})
    assert_same_fit(fit, ga.fit("y ~ x + I(w ** 3) + dose", trial()), ["coef"], 1e-12)
    assert_equal(ga.fit("y ~ Q('body mass')", data).coef, ga.fit("y ~ w", trial()).coef)


@in_each_library
def test_windows_never_predict_the_rows_of_another_group(convert):
    data = pd.DataFrame({"site": list("aaabbb"), "day": 2 * [1, 2, 3], "y": [1.0, 3, 5, 10, 30, 50]})
    fit = ga.fit("y ~ 1", convert(data), by="site", order_by="day", over=ga.Rolling(2, min_rows=1))
    assert_equal(fit.predict(data), [1, 2, 4, 10, 20, 40])
    assert_equal(fit[:-1].predict(convert(data[1:])), [1, 2, np.nan, 10, 20])
    for order, name in (([0, 3, 1, 4, 2, 5], "site"), ([1, 0, 2, 3, 4, 5], "day")):
        with pytest.raises(ValueError, match=f"'{name}' in row"):
            fit.residuals(convert(data.iloc[order]))


@in_each_library
@pytest.mark.parametrize("lag", [0, 1, 3])
@pytest.mark.parametrize("family", [None, "poisson"])
def test_a_lag_follows_time_within_each_group_in_a_frame_of_any_order(backend, convert, lag, family):
    data = trial(60)
    windows = {"by": "site", "order_by": "day", "over": ga.Rolling(8, 5), "offset": "exposure", "on_status": "ignore"}
    fit = ga.fit("count ~ x", convert(data), family=family, **windows)
    coef = data.assign(a=fit.coef[:, 0], b=fit.coef[:, 1]).dropna(subset="day").sort_values("day")
    coef = coef.groupby("site")[["a", "b"]].shift(lag).reindex(data.index)
    want = coef.a + coef.b * data.x + data.exposure
    want = np.exp(want) if family else want
    assert want.count() > 25
    assert_close(fit.predict(convert(data), lag=lag), want, 1e-12)
    assert_close(fit.residuals(convert(data), lag=lag), data["count"] - want, 1e-10)


@in_each_library
@pytest.mark.parametrize(
    "times",
    [
        {"t": [4, 3, 2, 1]},
        {"t": pd.date_range("2024-01-01", periods=4)[::-1]},
        {"t": ["2024-02-01", "2024-01-31", "2024-01-30", "2023-12-31"]},
        {"year": [2024, 2024, 2023, 2023], "month": [2, 1, 12, 11]},
    ],
    ids=["numbers", "dates", "text", "two columns"],
)
def test_no_row_is_forecast_from_a_later_window(convert, times):
    data = convert(pd.DataFrame({"y": [7, 5, 3, 1], **times}))
    fit = ga.fit("y ~ 1", data, order_by=list(times), over=ga.Rolling(None))
    with pytest.raises(ValueError, match=r"row 0 .* ends after it.*lag=1"):
        fit[:-1].predict(data[1:])
    with pytest.raises(ValueError, match="no such column"):
        fit[:-1].predict(convert(pd.DataFrame({"y": [5, 3, 1]})))
    assert_equal(fit[1:].predict(data[:3]), [3, 2, 1])
    assert_equal(fit[1:].predict(data[1:]), [3, 2, 1])
    assert_equal(fit.predict(data, lag=1), [3, 2, 1, np.nan])


@pytest.mark.parametrize("terms", ["a + b", "0 + b + a", "a + `c d` + flag + day - 1", "1"])
def test_bare_columns_give_what_formulaic_makes_of_them(terms):
    rng = np.random.default_rng(5)
    data = pd.DataFrame(rng.standard_normal((40, 3)), columns=["y", "a", "c d"])
    data["b"], data["flag"] = pd.array(rng.integers(0, 9, 40), "Int64"), rng.random(40) < 0.5
    data["day"] = pd.to_datetime(rng.integers(0, 99, 40), unit="D")
    data.loc[3, "a"], data.loc[5, "b"], data.loc[7, "day"] = np.nan, pd.NA, pd.NaT
    plain = ga.fit(f"y ~ {terms}", data)
    general = ga.fit(f"y ~ {terms} + I(0 * y)", data, on_status="ignore")
    assert plain.names == general.names[:-1]
    assert_close(plain.coef, general.coef[:-1], 1e-14)
    assert_close(plain.predict(data[:9]), general.predict(data[:9]), 1e-12)
