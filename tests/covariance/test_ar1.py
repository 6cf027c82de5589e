"""AR(1) errors, against R's nlme and against dense generalised least squares."""

import dask.array as da
import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.covariance.dependence import DESIGN, FROM_R, GAPS, PANEL, dense_ar1, series
from tests.fitting import with_ones


def ar1(backend, X, y, weights, **more):
    return ga.lstsq(backend.put(X), backend.put(y), weights=backend.put(weights), errors="ar1", **GAPS, **more)


def assert_as_dense(backend, fit, models):
    rho, coef, stderr, loglik = map(np.array, zip(*(dense_ar1(*model) for model in models), strict=True))
    assert_close(backend.get(fit.rho), rho, 0, 2e-5)
    assert_close(backend.get(fit.coef), coef, 0, 1e-4 * stderr)
    assert_close(backend.get(fit.stderr), stderr, 2e-4)
    assert_close(backend.get(fit.loglik), loglik, 0, 1e-3)


def test_fits_are_those_of_gls(backend):
    names = "y", "alternating", "gappy", "weighted"
    y = np.array([PANEL[name] for name in (*names[:3], "y")])
    fit = ar1(backend, DESIGN, y, np.where(np.arange(4)[:, None] == 3, PANEL["w"], 1))
    for field in ("rho", "coef", "cov", "dispersion"):
        got = backend.get(getattr(fit, field)).reshape(4, -1)
        assert_close(got, [FROM_R[f"{name} {field}"] for name in names], 5e-5)
    residuals = y[0] - DESIGN @ backend.get(fit.coef)[0]
    assert_close(backend.get(fit.r2)[0], 1 - residuals @ residuals / (90 * y[0].var()), 1e-12)


def test_a_series_without_gaps(backend):
    fit = ga.lstsq(backend.put(DESIGN), backend.put(PANEL["y"]), errors="ar1")
    assert_close(backend.get(fit.cov).ravel(), FROM_R["y cov"], 5e-5)


def test_any_correlation_and_any_gaps(backend):
    X, _, weights = series((), n := 100)
    y = np.array([series((), n, rho, missing, seed=3)[1] for rho in (-0.95, 0, 0.9) for missing in (0.1, 0.7)])
    y[4, np.setdiff1d(np.arange(n), np.arange(14).cumsum())] = np.nan  # every gap has another length
    assert_as_dense(backend, ar1(backend, X, y, weights), [(X, each, weights) for each in y])


def test_every_layout(host):
    X, y, weights = series((), n := 90)
    groups, columns = np.arange(n) % 2, np.array([X[:, 2], X[::-1, 2]])
    parts = [(X[at], y[at], weights[at]) for at in (groups == 0, groups == 1, slice(10, 70), slice(30, 90))]
    assert_as_dense(host, ar1(host, X, y, weights, over=ga.Groups(groups)), parts[:2])
    assert_as_dense(host, ar1(host, X, y, weights, over=ga.Rolling(60, 10))[[69, 89]], parts[2:])
    scanned = ar1(host, X[:, :2], y, weights, over=ga.Scan(columns))
    assert_as_dense(host, scanned, [(with_ones(X[:, 1], column), y, weights) for column in columns])


def test_tests_of_a_trend_keep_their_level():
    _, y, _ = series((6000,), 200, 0.6, 0.3)
    X = series((), 200)[0]
    fit = ga.lstsq(X, y - X @ [1, 0.01, 1], weights=np.ones(200), errors="ar1", **GAPS)
    assert 0.04 < (fit.pvalue[:, 1] < 0.05).mean() < 0.07
    assert abs(np.median(fit.rho) - 0.6) < 0.01


def test_units_and_neighbours_change_nothing(kernels):
    X, y, weights = series((9,), 60, missing=0.5)
    fit = ar1(kernels, X, y, weights)
    assert_equal(kernels.get(ar1(kernels, X, y[4], weights).stderr), kernels.get(fit.stderr)[4])
    X[:, 1] = 1.7e9 + 86400 * X[:, 1]
    assert_close(
        kernels.get(ar1(kernels, X, y * 1e120, weights).statistic)[:, 1:], kernels.get(fit.statistic)[:, 1:], 1e-6
    )


def test_models_that_cannot_tell_rho(backend):
    X, y, _ = series((4,), 40, missing=0)
    X[:, 2] = X[:, 1] % 3
    y[0], y[1, 4:], y[2], y[3, 3] = X @ [1, 2, 3], np.nan, np.nan, np.inf
    fit = ar1(backend, X, y, np.ones(40))
    assert backend.get(fit.status).tolist() == [ga.Status.OK] * 2 + [ga.Status.TOO_FEW_ROWS, ga.Status.INVALID_DATA]
    assert np.isnan(backend.get(fit.rho)).all()
    assert_equal(backend.get(fit.stderr)[:, 0], [0, np.nan, np.nan, np.nan])
    assert_equal(backend.get(fit.coef)[0], [1, 2, 3])


def test_a_random_walk_and_an_aliased_column(host):
    (X, y, _), weights = series((6,), 60, 1.0), np.ones(60)
    fit = ar1(host, X, y, weights)
    assert (fit.rho > 0.9999).any()
    assert_close(fit.stderr[:, 1:], [dense_ar1(X, each, weights)[2][1:] for each in y], 1e-3)
    X[:, 2] = 2 * X[:, 1]
    assert_close(ar1(host, X, y[0], weights).stderr[1:], [dense_ar1(X[:, :2], y[0], weights)[2][1], np.nan], 1e-3)


def test_dask_joins_the_rows_of_each_series(host):
    X, y, weights = series((4,), 60)
    for responses, over in ((y, None), (y[0], None), (y[0], ga.Groups(np.arange(60) % 2))):
        got = ga.lstsq(X, da.from_array(responses, 25), weights=weights, over=over, errors="ar1", **GAPS)
        assert_same_fit(got, ar1(host, X, responses, weights, over=over), ("rho", "coef", "pvalue"), 1e-9)


def test_what_has_no_meaning_is_refused(host):
    X, y, weights = series((), 40)
    fit = ar1(host, X, y, weights)
    with pytest.raises(ValueError, match="use wald_test"):
        ga.lr_test(fit, fit)
    with pytest.raises(ValueError, match="no leverage"):
        fit.leverage(X, weights)
    with pytest.raises(ValueError, match="choose one"):
        ar1(host, X, y, weights, cov_type="HC1")
    with pytest.raises(ValueError, match="errors must be one of"):
        ga.lstsq(X, y, errors="AR2")
