"""Contrasts, comparisons and indices that look usable but must not give a quietly wrong number."""

import numpy as np
import pandas as pd
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal

X = np.column_stack([np.ones(12), np.arange(12.0)])
y = X[:, 1] + np.random.default_rng(0).standard_normal((4, 12))


def test_rows_of_a_design_with_dates_are_independent_contrasts(backend):
    dated = X + np.array([0, 20240101])
    fit = ga.lstsq(dated, y)
    ends, both = fit.wald_test(dated[[0, 11]]), fit.wald_test(np.eye(2))
    assert_equal(ends.df, 2)
    assert_close(ends.statistic, both.statistic, 1e-6)


def test_contradictory_hypotheses_have_no_pvalue(backend):
    fit, twice = ga.lstsq(X, y), [[0, 1], [0, 2]]
    assert np.isnan(fit.wald_test(twice, [1, 5]).pvalue).all()
    assert_close(fit.wald_test(twice, [1, 2]).pvalue, fit.wald_test([0, 1], 1).pvalue, 1e-10)


def test_a_large_estimable_term_does_not_hide_one_that_is_not(backend):
    g = np.arange(12) % 2
    fit = ga.lstsq(np.c_[np.ones(12), g, 1 - g, X[:, 1] * 1e9], y[0], method="svd", on_status="ignore")
    assert np.isnan(fit.wald_test([0, 1, 0, 1e9]).statistic)
    assert np.isfinite(fit.wald_test([0, 1, -1, 1e9]).statistic)


def test_fits_with_other_weights_or_other_fixed_thetas_are_not_compared(backend):
    with pytest.warns(ga.FitWarning, match="weights"):
        assert np.isnan(ga.lr_test(ga.lstsq(X, y), ga.lstsq(X[:, :1], y, weights=np.full(12, 4))).pvalue).all()
    counts = np.random.default_rng(1).negative_binomial(2, 0.1, (4, 12))
    full = ga.glm(X, counts, "negative_binomial", dispersion=1)
    other, same = (ga.glm(X[:, :1], counts, ga.families.NegativeBinomial(theta)) for theta in (0.5, full.theta))
    with pytest.warns(ga.FitWarning, match="thetas"):
        assert np.isnan(ga.lr_test(full, other).pvalue).all()
    assert_close(ga.lr_test(full, same).statistic, same.deviance - full.deviance, 1e-8)


def test_masks_survive_nested_lists(backend):
    masked = np.ma.masked_array(y[0], np.arange(12) < 3)
    assert_equal(ga.lstsq(X, [[masked, masked]], nan_policy="omit").nobs, [[9, 9]])


def test_a_series_indexes_as_an_array_does(backend):
    fit = ga.lstsq(backend.put(X), backend.put(y))
    assert_equal(backend.get(fit[pd.Series([True, False, True, False])].coef), backend.get(fit.coef)[::2])
