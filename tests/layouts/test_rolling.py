"""`Rolling` gives the fits of separate calls, for short windows read directly and long ones summed from a tree."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.layouts.separately import assert_as_separate, fit_over, table, with_gaps
from tests.work import watch_passes


def each_window(X, y, window, ends, labels=None):
    for end in ends:
        rows = np.arange(end + 1) if labels is None else np.flatnonzero(labels[: end + 1] == labels[end])
        rows = rows[-window:] if window else rows
        yield end, X[rows], y[rows], rows


@pytest.mark.parametrize("window", [12, 300, None])
@pytest.mark.parametrize("options", [{}, {"method": "svd"}, {"pivoting": "norm"}, {"cov_type": "HC0"}], ids=str)
def test_least_squares_with_weights_gaps_and_absent_levels(backend, window, options):
    X, y, _, weights = table(420)
    X, y = with_gaps(X, y)
    X[20:340, 1] = 0
    options = {"weights": weights, "nan_policy": "omit", **options}
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(window, min_rows=2), **options)
    ends = [*range(9), *range(9, 420, 13), 419]
    assert_as_separate(backend, fit, ga.lstsq, each_window(X, y, window, ends), min_rows=2, **options)


@pytest.mark.parametrize("window", [10, 260, None])
def test_windows_stay_within_their_group_and_series_broadcast(backend, window):
    X, y, _, _ = table(600)
    labels, responses = np.random.default_rng(1).integers(0, 2, 600), np.stack([y, y[::-1]])
    fit = fit_over(backend, ga.lstsq, X, responses, ga.Rolling(window, groups=labels))
    assert fit.shape == (2, 600)
    models = each_window(X, responses[1], window, range(0, 600, 23), labels)
    assert_as_separate(backend, fit[1], ga.lstsq, models, min_rows=window or 3)


@pytest.mark.parametrize("window", [25, None])
def test_generalised_models(backend, window):
    X, _, y, weights = table(70)
    options = {"family": "poisson", "weights": weights, "offset": weights / 9}
    fit = fit_over(backend, ga.glm, X, y, ga.Rolling(window, 15), **options)
    assert_as_separate(backend, fit, ga.glm, each_window(X, y, window, range(0, 70, 5)), 1e-6, min_rows=15, **options)


@pytest.mark.parametrize(("window", "n"), [(4, 12), (300, 400)])
@pytest.mark.parametrize("outlier", [1e9, 1e200, np.nan])
def test_an_outlier_leaves_no_trace(backend, window, n, outlier):
    x = np.arange(n) % 4.0
    y = 1 - 3 * x
    x[1] = outlier
    fit = fit_over(backend, ga.lstsq, np.c_[np.ones(n), x], y, ga.Rolling(window))[window + 1 :]
    assert_equal(backend.get(fit.coef), np.tile([1.0, -3.0], (n - window - 1, 1)))
    assert_equal(backend.get(fit.rss), 0)


def test_long_windows_on_dates_and_close_fits_are_still_exact(backend):
    t = np.arange(330.0)
    X = np.c_[np.ones(330), 1.7e9 + t, t % 2]
    y = np.stack([np.sin(t), 5 + t + 1e-11 * np.sin(t)])
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(300))
    for series in range(2):
        models = each_window(X, y[series], 300, range(299, 330, 10))
        assert_as_separate(backend, fit[series], ga.lstsq, models, 1e-6, min_rows=300)


@pytest.mark.parametrize("noise", [0, 1])
def test_expanding_windows_do_not_read_their_rows_again(backend, monkeypatch, noise):
    X, y, _, _ = table(3000)
    y = X @ [2, 0, 3] + noise * y
    passes = watch_passes(backend, monkeypatch, ignoring=("span_cross", "windows"))
    last = fit_over(backend, ga.lstsq, X, y, ga.Rolling(None))[-1]
    assert max((rows.n for rows in passes), default=0) <= 1024
    assert_close(backend.get(last.coef), ga.lstsq(X, y).coef, 1e-14, 1e-15)


def test_filling_windows_do_not_warn_but_full_ones_do(backend):
    X, y, _, _ = table(40, p=4)
    X = X[:, [0, 2, 3]]
    for over, filling in ((ga.Rolling(10), 9), (ga.Rolling(None), 2)):
        assert_equal(ga.lstsq(X, y, over=over).status, np.where(np.arange(40) < filling, ga.Status.TOO_FEW_ROWS, 0))
    y[30] = np.nan
    with pytest.warns(ga.FitWarning, match=r"10 INVALID_DATA.*fit\[30\]"):
        ga.lstsq(X, y, over=ga.Rolling(10))


def test_rows_are_matched_with_their_own_window(backend):
    X, y, _, _ = table(40)
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(20))
    want = (X * backend.get(fit.coef)).sum(axis=1)
    assert_close(backend.get(fit.predict(X)), want, 1e-12)
    assert_close(backend.get(fit[25:].residuals(X[25:], y[25:])), (y - want)[25:], 1e-10)
    assert_close(backend.get(fit[-1].predict(X[:3])), X[:3] @ backend.get(fit.coef)[-1], 1e-12)
    with pytest.raises(ValueError, match="needs 40 rows"):
        fit.predict(X[:3])


@pytest.mark.parametrize("lag", [0, 1, 4, 10**30])
@pytest.mark.parametrize("labels", [None, np.repeat([0, 1], 20), np.resize([2, 0, np.nan, 0, 2], 40)], ids=range(3))
def test_a_lag_gives_each_row_an_earlier_window_of_its_own_series(backend, lag, labels):
    X, y, _, _ = table(40)
    responses = np.stack([y, y[::-1]])
    fit = fit_over(backend, ga.lstsq, X, responses, ga.Rolling(8, groups=labels))
    coef, want = backend.get(fit.coef), np.full((2, 40), np.nan)
    for row in range(40):
        series = np.arange(row + 1) if labels is None else np.flatnonzero(labels[: row + 1] == labels[row])
        if lag < len(series):
            want[:, row] = coef[:, series[-1 - lag]] @ X[row]
    assert_close(backend.get(fit.predict(X, lag=lag)), want, 1e-12)
    assert_close(backend.get(fit[1, :].residuals(X, responses[1], lag=lag)), responses[1] - want[1], 1e-10)


def test_a_lag_needs_all_the_windows_and_looks_only_back():
    X, y, _, _ = table(20)
    fit = ga.lstsq(X, y, over=ga.Rolling(12), keep="coef", on_status="ignore")
    assert_equal(fit.predict(X, lag=1)[1:], fit[:-1].predict(X[1:]))
    for call, message in (
        (lambda: fit.predict(X, lag=-1), "lag must be a whole number"),
        (lambda: fit[::-1].predict(X, lag=1), "whole fit"),
        (lambda: fit[5:].residuals(X[5:], y[5:], lag=1), "whole fit"),
        (lambda: ga.lstsq(X, y).predict(X, lag=1), "over=ga.Rolling"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("groups", [None, np.arange(100) % 5])
def test_windows_that_never_fill_warn(backend, groups):
    X, y, _, _ = table(100)
    over = ga.Rolling(1000 if groups is None else 21, groups=groups)
    with pytest.warns(ga.FitWarning, match=rf"100 TOO_FEW_ROWS.*Rolling\({over.window}\)"):
        assert_equal(ga.lstsq(X, y, over=over).status, ga.Status.TOO_FEW_ROWS)


def test_gaps_that_leave_windows_without_a_fit_name_min_rows(backend):
    X, y, _, _ = table(100)
    y[::25] = np.nan
    with pytest.warns(ga.FitWarning, match="71 TOO_FEW_ROWS.*min_rows=30"):
        ga.lstsq(X, y, over=ga.Rolling(30), nan_policy="omit")


def test_short_series_and_bad_arguments(backend):
    X, y, _, _ = table(5)
    assert ga.lstsq(X[:0], y[:0], over=ga.Rolling(3)).coef.shape == (0, 3)
    with pytest.raises(ValueError, match="both"):
        ga.lstsq(X, y, over=ga.Rolling(3, min_rows=2), min_rows=2)
    with pytest.raises(ValueError, match="never reach"):
        ga.lstsq(X, y, over=ga.Rolling(3), min_rows=4)
    with pytest.raises(ValueError, match="window"):
        ga.Rolling(0)


def test_a_window_warns_once_it_is_long_enough_to_fit():
    X, y, _, _ = table(40, p=4)
    X = X[:, [0, 2, 3]]
    assert_equal(ga.lstsq(X, y, over=ga.Rolling(10**30, min_rows=1)).nobs, np.arange(1, 41))
    y[30] = np.nan
    with pytest.raises(ga.FitError, match=r"10 INVALID_DATA.*fit\[30\]"):
        ga.lstsq(X, y, over=ga.Rolling(100, min_rows=5), on_status="raise")


def test_windows_stay_matched_under_masks_and_lists(backend):
    X, y, _, _ = table(30)
    fit = fit_over(backend, ga.lstsq, X, np.stack([y, -y]), ga.Rolling(20))
    want = backend.get(fit.predict(X))
    for rows in (np.arange(30) > 24, [29, 21]):
        assert_close(backend.get(fit[1][rows].predict(X[rows])), want[1, rows], 1e-12)
        assert_close(backend.get(fit[:, rows].predict(X[rows])), want[:, rows], 1e-12)
    assert fit[[1, 0], -1].predict(X).shape == (2, 30)
