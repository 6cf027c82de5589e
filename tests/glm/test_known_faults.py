"""Small inputs on which other tools fail."""

import numpy as np
import pytest

from gpuaurora import Status
from tests.checks import assert_close, assert_equal
from tests.fitting import with_ones
from tests.glm.fitting import assert_is_maximum, glm_on, lr_test, problem

K = np.arange(4.0)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
def test_quasi_complete_separation_is_not_convergence(backend, link):
    fit = glm_on(backend, with_ones([-2, -1, 0, 0, 1, 2]), [0, 0, 0, 1, 1, 1], "binomial", link)
    assert fit.status == Status.SEPARATED
    assert_equal([fit.stderr[1], fit.pvalue[1], fit.log10_pvalue[1]], np.nan)
    assert_close(fit.deviance, 4 * np.log(2), 1e-8)
    assert fit.stderr[0] > 0


def test_a_cell_of_zero_counts_has_no_fold_change(backend):
    X, y = with_ones([0, 0, 0, 1, 1, 1]), [2, 3, 4, 0, 0, 0]
    fit = glm_on(backend, X, y, "poisson")
    assert fit.status == Status.SEPARATED
    assert_close(fit.coef[0], np.log(3), 1e-9)
    assert_close(fit.stderr, [1 / 3, np.nan], 1e-8)
    assert_close(fit.cov, [[1 / 9, np.nan], [np.nan, np.nan]], 1e-8)
    assert_close(fit.null_deviance - fit.deviance, 18 * np.log(2), 1e-9)
    assert_close(lr_test(fit, glm_on(backend, X[:, :1], y, "poisson")).statistic, 18 * np.log(2), 1e-9)


@pytest.mark.parametrize("unit", [1, 1e7, 1e-7, 1e60, 1e-60])
def test_gamma_means_stay_positive_in_any_unit(backend, unit):
    fit = glm_on(backend, with_ones(K), np.array([1, 1, 50, 2]) * unit, "gamma")
    assert fit.status == Status.OK
    assert_close(fit.coef * unit, [0.135043400323, -0.030769566518], 1e-8)


def test_binomial_counts_are_not_proportions(backend):
    fit = glm_on(backend, with_ones(K), [0, 3, 1, 2], "binomial")
    assert fit.status == Status.INVALID_DATA
    assert_equal(fit.coef, np.nan)


def test_large_counts_from_a_start_of_zero(backend):
    X = problem(batch=())[0]
    y = np.random.default_rng(0).poisson(1e4 * np.exp(X[:, 1])).astype(float)
    assert_is_maximum(glm_on(backend, X, y, "poisson", start=[0, 0, 0]), X, y, "poisson")


@pytest.mark.parametrize("constant", [True, False], ids=["intercept", "none"])
def test_a_logit_from_a_start_where_the_weights_vanish(backend, constant):
    X, y, _ = problem("binomial", batch=())
    X[:, 0] = 1 if constant else np.linspace(1, 3, 40)
    fit = glm_on(backend, X, y, "binomial", start=[10, 10, 10])
    assert_is_maximum(fit, X, y, "binomial", constant=constant)


def test_a_long_column_does_not_overflow_the_first_step(backend):
    fit = glm_on(backend, with_ones(1000 * K), [1, 2, 4, 8], "poisson", start=[0, 0])
    assert fit.status == Status.OK
    assert_close(fit.coef, [0, np.log(2) / 1000], 1e-8, 1e-9 * np.array([1, 0]))


def test_the_null_model_keeps_the_offset(backend):
    fit = glm_on(backend, np.ones((3, 1)), [2, 20, 200], "poisson", offset=np.log([1, 10, 100]))
    assert fit.status == Status.OK
    assert_close(fit.coef, [np.log(2)], 1e-9)
    assert_close([fit.deviance, fit.null_deviance], 0, 0, 1e-12)


def test_a_row_of_weight_zero_is_not_counted(backend):
    fit = glm_on(backend, with_ones(np.arange(5)), [1, 2, 2, 4, 99], "gaussian", weights=[1, 1, 1, 1, 0])
    assert (fit.status, fit.df_resid) == (Status.OK, 2)
    assert_close(fit.coef, [0.9, 0.9])
    assert_close(fit.stderr, [0.494975, 0.264575], 1e-6)
    assert_close(fit.loglik, -2 * (np.log(2 * np.pi * 0.7 / 4) + 1))
