"""Coefficients are those of the exact solution of the data as stored."""

import numpy as np
import pytest

from gpuaurora import Status
from tests.checks import assert_close, assert_digits, assert_equal
from tests.fitting import METHODS, conditioned, fit_on, problem, with_ones
from tests.oracles import NIST_SETS, exact_fit, nist, scaled_condition


def assert_nist_holds(fit, case, losses=1):
    """`stderr` is not refined: it loses the condition number's digits `losses` times."""
    assert_equal(fit.status, Status.OK)
    assert_equal(fit.rank, case.X.shape[1])
    assert_digits(fit.coef, case.exact_coef)
    digits = min(13, 14.5 - min(losses * np.log10(scaled_condition(case.X)), 10))
    if case.residual_sd:
        assert_digits(fit.stderr, case.exact_se, digits)
        assert_digits(np.sqrt(fit.dispersion), case.exact_residual_sd, 13)
    else:
        assert_close(fit.stderr, 0, atol=10**-digits)
    assert_close(fit.r2, case.exact_r_squared, atol=1e-13)


@pytest.mark.parametrize("name", NIST_SETS)
@pytest.mark.parametrize("method", METHODS)
def test_nist(backend, name, method):
    case = nist(name)
    fit = fit_on(backend, case.X, case.y, method=method)
    assert_nist_holds(fit, case, 2 if method == "cholesky" else 1)
    assert_digits(fit.coef, case.coef, 7.5 if name == "Filip" else 13)


@pytest.mark.parametrize("name", NIST_SETS)
def test_nist_as_a_shared_design(backend, name):
    case = nist(name)
    fit = fit_on(backend, case.X, [-4 * case.y, case.y])
    assert_nist_holds(fit[1], case)
    assert_digits(fit.coef[0], -4 * case.exact_coef)


@pytest.mark.parametrize("condition", [1e1, 1e4, 1e7, 1e9, 1e11])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
@pytest.mark.parametrize("p", [3, 6])
def test_fifteen_digits_on_random_designs(backend, p, weighted, condition):
    rng = np.random.default_rng([p, weighted, int(condition)])
    noises = [0, 1e-12, 1e-5, 1, 1e4]
    X = np.array([conditioned(rng, 40, p, condition) for _ in noises])
    signal = (X / np.linalg.norm(X, axis=1, keepdims=True)) @ rng.uniform(1, 2, p)
    y = signal + np.array(noises)[:, None] * rng.normal(size=signal.shape)
    weights = rng.uniform(0.2, 3, y.shape) if weighted else [None] * len(noises)
    want = [exact_fit(*model) for model in zip(X, y, weights, strict=True)]
    for method in ("auto", "qr", "cholesky"):
        fit = fit_on(backend, X, y, weights if weighted else None, method=method)
        assert_equal(fit.status, Status.OK)
        assert_digits(fit.coef, [model.coef for model in want])
        assert_digits(fit.rss[1:], [model.rss for model in want[1:]], 12)
        lost = np.log10(condition) * (2 if method == "cholesky" and condition <= 1e4 else 1)
        assert_digits(fit.stderr[1:], [model.stderr for model in want[1:]], min(12, 14 - lost))


@pytest.mark.parametrize("condition", [1e1, 1e6, 1e11])
@pytest.mark.parametrize("weighted", [False, True], ids=["plain", "weighted"])
def test_fifteen_digits_with_a_shared_design(backend, weighted, condition):
    rng = np.random.default_rng(int(condition))
    X = conditioned(rng, 40, 3, condition)
    y = X @ (1 / np.linalg.norm(X, axis=0)) + np.array([[0], [1e-8], [1], [1e4]]) * rng.normal(size=(4, 40))
    weights = rng.uniform(0.2, 3, 40) if weighted else None
    fit = fit_on(backend, X, y, weights)
    assert_equal(fit.status, Status.OK)
    assert_digits(fit.coef, [exact_fit(X, response, weights).coef for response in y])


def test_weights_of_very_different_sizes(backend):
    X, y, _ = problem()
    weights = 10.0 ** np.random.default_rng(1).uniform(-12, 12, y.shape)
    want = [exact_fit(*model).coef for model in zip(X, y, weights, strict=True)]
    assert_digits(fit_on(backend, X, y, weights).coef, want)


def test_a_tiny_coefficient_keeps_its_digits_beside_large_ones(backend):
    X, _, _ = problem()
    y = X @ [1e6, 1e-7, -3.0]
    assert_digits(fit_on(backend, X, y).coef, [exact_fit(*model).coef for model in zip(X, y, strict=True)])


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("condition", [1e1, 1e3, 1e8])
def test_without_refinement_the_error_follows_the_condition_number(backend, method, condition):
    rng = np.random.default_rng(2)
    X = conditioned(rng, 40, 3, condition)
    y = X @ (1 / np.linalg.norm(X, axis=0)) + rng.normal(size=40) / condition
    fit, want = fit_on(backend, X, y, method=method, refine=False), exact_fit(X, y)
    loss = condition**2 if method == "cholesky" and condition < 1e4 else condition
    assert fit.status == Status.OK
    assert_close(fit.coef, want.coef, 1e-13 * loss)
    assert_close(fit.stderr, want.stderr, 1e-13 * loss)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("refine", [True, False])
def test_an_exact_fit_has_no_error_and_an_idle_column_no_test(backend, method, refine):
    k = np.arange(40.0)
    fit = fit_on(backend, with_ones(k, np.sqrt(k)), 3 + 2 * k, method=method, refine=refine)
    assert fit.status == Status.OK
    assert_equal(fit.coef, [3, 2, 0])
    assert_equal([fit.rss, fit.dispersion, fit.r2], [0, 0, 1])
    assert_equal(fit.stderr, 0)
    assert_equal(fit.statistic, [np.inf, np.inf, np.nan])
    assert_equal(fit.pvalue, [0, 0, np.nan])


def test_a_line_through_three_points(backend):
    fit = fit_on(backend, with_ones([0, 1, 2]), [1, 3, 5], tol=1e-10)
    assert_equal(fit.coef, [1, 2])
    assert fit.rank == 2
    assert_digits(fit.cov_unscaled, np.array([[5, -3], [-3, 3]]) / 6)


def test_the_methods_agree_on_a_well_conditioned_problem(backend):
    X, y = with_ones([0.5, 1.5, 2.5, 3, 4.5], [2, -1, 0.5, 1.5, -2]), [1, 2, 2.5, 4, 4.5]
    want = exact_fit(X, y)
    for method, tol in zip(METHODS, (1e-10, 1e-10, 1e-10, 1e-15), strict=True):
        fit = fit_on(backend, X, y, method=method, tol=tol)
        assert_digits(fit.coef, want.coef)
        assert_digits(fit.cov_unscaled, want.cov_unscaled, 13)
