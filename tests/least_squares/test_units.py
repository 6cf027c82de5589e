"""Neither the units of a column nor its storage type change the rank or cost digits."""

import numpy as np
import pytest

from gpuaurora import Status
from tests.checks import assert_close, assert_digits, assert_equal
from tests.fitting import METHODS, fit_on, with_ones
from tests.oracles import exact_fit

pytestmark = pytest.mark.parametrize("method", METHODS)


def test_a_huge_offset(backend, method):
    k = np.arange(5.0)
    fit = fit_on(backend, with_ones(2.0**60 + 2.0**40 * k), 3 + 2 * k, method=method)
    assert fit.status == Status.OK
    assert_equal(fit.coef, [-2097149, 2.0**-39])


def test_significance_is_the_same_in_any_unit(backend, method):
    units = np.array([1e-9, 1, 1e9, 1e-200, 1e200])
    fit = fit_on(backend, with_ones(units[:, None] * np.arange(4)), [1, 2, 2, 4], method=method)
    assert_equal(fit.status, Status.OK)
    assert_close(fit.coef[:, 1], 0.9 / units)
    assert_close(fit.stderr[:, 1], np.sqrt(0.07) / units)
    assert_close(fit.statistic[:, 1], 0.9 / np.sqrt(0.07))


@pytest.mark.parametrize("unit", [1e160, 1e-170, 1e300, 1e-300])
@pytest.mark.parametrize("shared", [False, True], ids=["alone", "shared"])
def test_a_norm_that_overflows_or_underflows(backend, method, unit, shared):
    k = np.arange(5.0)
    fit = fit_on(backend, with_ones(unit * k), np.tile(1 + 2 * k, (1 + shared, 1)), method=method)
    assert_equal(fit.status, Status.OK)
    assert_digits(fit.coef[-1], [1, 2 / unit], 14)


@pytest.mark.parametrize("exponent", [-900, 900])
def test_a_response_whose_squares_are_out_of_range(backend, method, exponent):
    y = np.ldexp([1.0, 2, 2, 4], [[0], [exponent]])
    fit = fit_on(backend, with_ones(np.arange(4)), y, method=method)
    assert_equal(fit.status, Status.OK)
    assert_digits(fit.coef, np.ldexp([0.9, 0.9], [[0], [exponent]]))
    assert_close(fit.statistic[:, 1], 0.9 / np.sqrt(0.07))
    assert_close(fit.r2, 1 - 0.7 / 4.75)


def test_a_cubic_in_the_calendar_year(backend, method):
    X, y = np.vander(np.arange(2005.0, 2021), 4, increasing=True), np.random.default_rng(0).normal(size=16)
    fit, want = fit_on(backend, X, y, method=method), exact_fit(X, y)
    assert fit.status == Status.OK
    assert_digits(fit.coef, want.coef)
    assert_digits(fit.rss, want.rss, 14)


def test_float32_keeps_the_intercept(backend, method):
    k = np.arange(6, dtype=np.float32)
    fit = fit_on(backend, with_ones(10000 + k).astype(np.float32), 3 + 2 * k, method=method)
    assert fit.coef.dtype == np.float64
    assert_equal(fit.coef, [-19997, 2])


def test_a_column_whose_weighted_norm_underflows_is_not_aliased(backend, method):
    fit = fit_on(backend, with_ones(1e-250 * np.arange(4)), [1, 2, 2, 4], np.full(4, 1e-200), method=method)
    assert_equal(fit.aliased, False)
    assert_close(fit.coef, [0.9, 0.9e250])
