"""A model that starts from cross products keeps the digits of its small coefficients, and its zeros."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_digits, assert_equal
from tests.fitting import with_ones
from tests.layouts.separately import fit_over


def in_pairs(X, coef, rng):
    """Each row twice, with opposite residuals, so that every whole number of pairs has these coefficients."""
    noise = rng.integers(1, 9, len(X))
    return np.repeat(X, 2, axis=0), np.repeat(X @ coef, 2) + np.c_[noise, -noise].ravel()


@pytest.mark.parametrize("offset", [738_000, 8_000_000])
@pytest.mark.parametrize("coef", [[1, 1, -1], [1, -1, 0]], ids=str)
def test_a_small_intercept_beside_a_date(backend, offset, coef):
    rng = np.random.default_rng(0)
    X, y = in_pairs(with_ones(offset + rng.integers(-3, 4, 150), rng.integers(0, 3, 150)), coef, rng)
    windows = fit_over(backend, ga.lstsq, X, y, ga.Rolling(None))[41::2]
    scan = fit_over(backend, ga.lstsq, X[:, :2], y, ga.Scan(X[:, 2:].T))
    for found in backend.get(windows.coef), backend.get(scan.coef):
        assert_equal(found, np.broadcast_to(coef, found.shape))


def test_a_long_exact_scan_on_dates(backend):
    rng = np.random.default_rng(0)
    X, columns = with_ones(8e6 + rng.integers(-3, 4, 1100)), rng.integers(0, 3, (6, 1100))
    scan = fit_over(backend, ga.lstsq, X, X @ [2.0**-12, 1], ga.Scan(columns))
    assert_equal(backend.get(scan.coef), np.tile([2.0**-12, 1, 0], (6, 1)))


def test_nothing_explains_a_long_constant_run(backend):
    X = with_ones(*np.random.default_rng(0).integers(-3, 4, (3000, 4)).T[1:])
    fit = fit_over(backend, ga.lstsq, X, np.full(3000, 0.3), ga.Rolling(None))[1099:]
    assert_equal(backend.get(fit.coef), np.tile([0.3, 0, 0, 0], (1901, 1)))
    assert np.isnan(backend.get(fit.pvalue)[:, 1:]).all()


def test_a_baseline_of_zeros_has_an_intercept_of_zero(backend):
    rng = np.random.default_rng(0)
    treated = rng.integers(0, 2, 600)
    fit = fit_over(backend, ga.lstsq, with_ones(treated), treated * rng.standard_normal(600), ga.Rolling(300))
    assert_equal(backend.get(fit.coef)[299:, 0], 0)


def test_a_level_keeps_its_mean_beside_a_fill_value_in_another(backend):
    X, y = np.tile(np.eye(2), (150, 1)), np.tile([1.0, 2, 3, 4], 75)
    y[0] = 1e37
    fit = fit_over(backend, ga.lstsq, X, y, ga.Rolling(None))
    assert_digits(backend.get(fit.coef)[-1], [1e37 / 150, 3])


def test_the_rounding_of_y_makes_no_column_of_a_long_window_significant(backend):
    X = with_ones(*np.random.default_rng(0).normal(size=(2, 1110)))
    y = 0.1 * X[:, 1]
    window = fit_over(backend, ga.lstsq, X, y, ga.Rolling(1100))[-1]
    assert_equal(backend.get(window.coef), [0, 0.1, 0])
    assert_equal(backend.get(window.pvalue), [np.nan, 0, np.nan])
