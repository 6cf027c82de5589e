"""Exponentially weighted windows, against their definition in high precision, pandas and statsmodels."""

import dask.array as da
import mpmath
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.layouts.separately import fit_over, table, with_gaps
from tests.layouts.test_windows_in_time import DAY, calendar, window_of
from tests.work import watch_passes


def by_definition(X, y, weights, ages, halflife):
    """The coefficients, their covariance and the dispersion."""
    used = ~np.isnan(X.sum(axis=1) + y + weights) & (weights > 0)
    with mpmath.workdps(120):
        X, y, w, ages = (np.vectorize(mpmath.mpf, "O")(values[used].astype(float)) for values in (X, y, weights, ages))
        d = mpmath.mpf(0.5) ** (ages / halflife)
        inverse = np.array(mpmath.inverse(mpmath.matrix((X.T * w * d) @ X)).tolist())
        coef, middle = inverse @ (X.T @ (w * d * y)), (X.T * w * d * d) @ X
        dispersion = (w * d * (y - X @ coef) ** 2).sum() / (d.sum() - np.trace(inverse @ middle))
        return coef.astype(float), (dispersion * inverse @ middle @ inverse).astype(float), float(dispersion)


def assert_as_defined(backend, fit, row, want, rtol=1e-13):
    coef, cov, dispersion = want
    stderr = np.sqrt(np.diag(cov))
    assert_close(backend.get(fit.coef)[row], coef, 3e-16, 1e-14 * stderr)
    assert_close(backend.get(fit.stderr)[row], stderr, rtol)
    assert_close(backend.get(fit.cov)[row], cov, 0, 2 * rtol * np.outer(stderr, stderr))
    assert_close(backend.get(fit.dispersion)[row], dispersion, rtol)


def test_in_time_with_groups_weights_gaps_and_a_batch(backend):
    X, y, _, weights = table(420)
    X[:, 1] = np.cos(np.arange(420))
    (X, y), (dates, labels) = with_gaps(X, y), calendar(420)
    over = ga.Rolling(halflife="40D", groups=labels, times=dates)
    fit = fit_over(backend, ga.lstsq, X, np.stack([y[::-1], y]), over, weights=weights, nan_policy="omit")[1]
    for row in np.flatnonzero(backend.get(fit.nobs) > 12)[::31]:
        rows = window_of(row, dates, labels, 10**6)
        want = by_definition(X[rows], y[rows], weights[rows], (dates[row] - dates[rows]) / DAY, 40)
        assert_as_defined(backend, fit, row, want)


def line(n, seed=0):
    rng = np.random.default_rng(seed)
    return np.c_[np.ones(n), rng.normal(size=n)], rng.normal(size=n)


@pytest.mark.parametrize("halflife", [63, 0.5, 7.3, 1e9])
def test_in_rows_at_any_halflife(backend, halflife):
    X, y = line(500)
    y[100:110] = np.nan
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(halflife=halflife), nan_policy="omit")
    for row in (5, 109, 130, 499):
        want = by_definition(X[: row + 1], y[: row + 1], np.ones(row + 1), np.arange(row, -1, -1), halflife)
        assert_as_defined(backend, fit, row, want, 1e-13 if halflife > 1 else 1e-11)
    cov = pd.DataFrame({"x": X[:, 1] + 0 * y, "y": y}).ewm(halflife=halflife).cov().xs("x", level=1)
    assert_close(backend.get(fit.coef)[1:, 1], (cov.y / cov.x)[1:], 1e-7)


@pytest.mark.parametrize("case", ["plain", "large mean", "epoch seconds"])
def test_long_windows_do_not_go_back_to_their_rows(host, monkeypatch, case):
    X, y = line(1200)
    X[:, 1], y = 1.7e9 + np.arange(1200) if case == "epoch seconds" else X[:, 1], y + 1.7e9 * (case == "large mean")
    passes = watch_passes(host, monkeypatch, ignoring=("span_cross", "windows"))
    fit = fit_over(host, ga.lstsq, X, y, ga.Rolling(halflife=300), nan_policy="omit")
    assert all(rows.per_model(np, rows.end).max() <= 1024 for rows in passes if rows.height)
    want = by_definition(X, y, np.ones(1200), np.arange(1199, -1, -1), 300)
    assert_as_defined(host, fit, 1199, want, 1e-8 if case == "epoch seconds" else 1e-13)


def test_a_column_that_falls_silent_keeps_its_estimate_for_300_halflives(host):
    X, y = line(400)
    X[20:, 1] = 0
    fit = fit_over(host, ga.lstsq, X, y, ga.Rolling(halflife=1), nan_policy="omit")
    for row in (120, 290):
        rescaled, ages = X[: row + 1] * [1, 2.0 ** (row // 2)], np.arange(row, -1, -1)
        want = by_definition(rescaled, y[: row + 1], np.ones(row + 1), ages, 1)
        assert_close(fit.coef[row] / [1, 2.0 ** (row // 2)], want[0], 1e-11)
        assert_close(fit.stderr[row] / [1, 2.0 ** (row // 2)], np.sqrt(np.diag(want[1])), 1e-11)
    assert_equal(fit.nobs[299:], 300)
    assert_equal(fit.status[318:320], [ga.Status.OK, ga.Status.RANK_DEFICIENT])
    assert_equal(np.isnan(fit.coef[399]), [False, True])


def test_after_a_long_gap_a_standard_error_is_right_or_missing(host):
    X, y = line(30)
    X[21] = X[20]
    known = []
    for gap in range(10, 80, 7):
        days = np.arange(30) + 3 * gap * (np.arange(30) >= 20)
        fit = fit_over(host, ga.lstsq, X, y, ga.Rolling(halflife="3D", times=days * DAY), nan_policy="omit")
        for row in (20, 21, 23):
            coef, cov, _ = by_definition(X[: row + 1], y[: row + 1], np.ones(row + 1), days[row] - days[: row + 1], 3)
            assert_close(fit.coef[row], coef, 1e-12 if gap < 50 else 1e-7)
            known.append(is_known := ~np.isnan(fit.stderr[row]))
            assert_close(fit.stderr[row][is_known], np.sqrt(np.diag(cov))[is_known], 1e-3)
    assert np.all(known[:12])
    assert np.all(known[2::3])


@pytest.mark.parametrize(("halflife", "least"), [(2, 0.01), (20, 0.042)])
def test_the_dispersion_is_unbiased_and_tests_keep_their_level(halflife, least):
    rng = np.random.default_rng(3)
    X, y = np.stack([np.ones((3000, 100)), rng.normal(size=(3000, 100))], axis=2), rng.normal(0, 3, (3000, 100))
    over = ga.Rolling(halflife=halflife)
    fit = ga.lstsq(X, y, over=over, nan_policy="omit", keep=("dispersion", "coef", "stderr"), device="cpu")[:, 9::30]
    assert_close(fit.dispersion.mean(axis=0), 9, 0.04)
    low, high = np.moveaxis(fit.conf_int(), -1, 0)
    assert least < ((low > 0) | (high < 0)).mean() < 0.056


def test_tests_have_the_effective_degrees_of_freedom():
    X, y = line(80)
    fit, d = ga.lstsq(X, y, over=ga.Rolling(halflife=4), device="numpy")[-1], 0.5 ** (np.arange(79, -1, -1) / 4)
    df = round(fit.rss / fit.dispersion * d.sum() / (d @ d), 2)
    assert_close(fit.pvalue, 2 * stats.t.sf(abs(fit.statistic), df), 1e-10)
    assert_close(fit.wald_test([0, 1]).pvalue, fit.pvalue[1], 1e-10)
    assert_close(fit.r2, sm.WLS(y, X, d).fit().rsquared, 1e-10)
    assert_equal([fit.loglik, fit.aic], np.nan)


@pytest.mark.parametrize("options", [{"cov_type": "HC3"}, {"method": "svd"}, {"pivoting": "norm"}], ids=str)
@pytest.mark.sampled
def test_other_options(backend, options):
    X, y = line(80)
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(halflife=9), nan_policy="omit", **options)[-1]
    ages = np.arange(79, -1, -1)
    robust = sm.WLS(y, X, 0.5 ** (ages / 9)).fit(cov_type="HC3").cov_params()
    assert_close(
        backend.get(fit.cov), robust if "cov_type" in options else by_definition(X, y, ages * 0 + 1, ages, 9)[1]
    )


@pytest.mark.parametrize("dispersion", ["estimate", None])
@pytest.mark.sampled
def test_generalised_models(backend, dispersion):
    X, _, y, weights = table(70)
    weights[weights == 0], y[50] = 1, np.nan
    options = {"family": "poisson", "dispersion": dispersion, "weights": weights, "nan_policy": "omit"}
    fit = fit_over(backend, ga.glm, X, y, ga.Rolling(halflife=25, min_rows=60), **options)[-1]
    used = ~np.isnan(y)
    X, d = X[used], 0.5 ** (np.arange(69, -1, -1)[used] / 25)
    want = sm.GLM(y[used], X, sm.families.Poisson(), var_weights=weights[used] * d).fit(tol=1e-13)
    working = weights[used] * want.mu
    inverse, middle = np.linalg.inv((X.T * working * d) @ X), (X.T * working * d * d) @ X
    scale = want.pearson_chi2 / (d.sum() - np.trace(inverse @ middle)) if dispersion else 1
    assert_close(backend.get(fit.coef), want.params, 1e-7)
    assert_close(backend.get(fit.dispersion), scale, 1e-7)
    assert_close(backend.get(fit.cov), scale * inverse @ middle @ inverse, 1e-6)


@pytest.mark.filterwarnings("ignore:lag= counts rows")  # the calendar has ties
def test_dask_gives_the_same_fit(host):
    X, y, _, weights = table(90)
    dates, labels = calendar(90)
    responses, options = np.stack([y, -y, y[::-1]]), {"weights": weights, "nan_policy": "omit", "on_status": "ignore"}
    for length in ({"halflife": "20D"}, {"window": "40D"}):
        options["over"] = ga.Rolling(**length, groups=labels, times=dates)
        lazy, fit = (ga.lstsq(X, given, **options) for given in (da.from_array(responses, (2, 50)), responses))
        assert_same_fit(lazy, fit, ("coef", "cov", "dispersion", "pvalue", "loglik"))
        assert_equal(lazy.predict(X, lag=1), fit.predict(X, lag=1))


def test_what_has_no_meaning_says_so():
    X, y = line(30)
    for arguments, message in (
        ({"window": 5, "halflife": 5}, "only one"),
        *(({"halflife": bad}, "positive number of rows") for bad in (0, -1, np.nan, np.inf, True, [3])),
        ({"halflife": 5, "times": np.arange(30) * DAY}, "needs a unit, as in '5D'"),
        ({"halflife": "1M"}, "no fixed length"),
    ):
        with pytest.raises(ValueError, match=message):
            ga.Rolling(**arguments)
    options = {"over": ga.Rolling(halflife=5), "device": "numpy"}
    fit = ga.lstsq(X, y, **options)
    for call in (
        lambda: ga.lr_test(fit, ga.lstsq(X[:, :1], y, **options)),
        fit.moderate,
        lambda: ga.lstsq(X, y, errors="ar1", **options),
        lambda: ga.lstsq(X, y, cov_type="cluster", cluster=np.arange(30) // 3, **options),
        lambda: ga.glm(X, y > 0, "binomial", firth=True, **options),
    ):
        with pytest.raises(ValueError, match="halflife"):
            call()
