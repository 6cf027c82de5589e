"""Robust covariances, tests, intervals and the other methods of a GLMFit."""

import numpy as np
import pytest
from scipy import stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.fitting import with_ones
from tests.glm.fitting import assert_is_maximum, glm_on, lr_test, problem
from tests.glm.oracles import exact_glm

COV_TYPES = ("HC0", "HC1", "HC2", "HC3")


def sandwich(X, want, cov_type):
    n, p = X.shape
    inflation = {"HC0": 1, "HC1": n / (n - p), "HC2": 1 / (1 - want.leverage), "HC3": (1 - want.leverage) ** -2}
    return want.cov_unscaled @ (X.T * want.scores**2 * inflation[cov_type]) @ X @ want.cov_unscaled


@pytest.mark.parametrize("cov_type", COV_TYPES)
@pytest.mark.parametrize(("family", "link"), [("binomial", "probit"), ("gamma", "log"), ("negative_binomial", "log")])
def test_robust_covariances(backend, family, link, cov_type):
    X, y, weights = problem(family, link, batch=(), trials=True)
    weights[:4] = 0
    fit = glm_on(backend, X, y, family, link, weights=weights, cov_type=cov_type)
    want = exact_glm(X[4:], y[4:], family, link, fit.coef, weights[4:], theta=fit.theta, constant=None)
    cov = sandwich(X[4:], want, cov_type)
    assert_close(fit.cov, cov, 1e-6)
    assert_close(fit.statistic, want.coef / np.sqrt(cov.diagonal()), 1e-6)
    assert_close(fit.wald_test([0, 1, 1]).stderr, np.sqrt(cov[1:, 1:].sum()), 1e-6)
    assert_close(fit.cov_unscaled, want.cov_unscaled, 1e-6)


def test_robust_errors_beside_aliased_separated_and_invalid_models(backend):
    X, y, _ = problem(batch=())
    rest = exact_glm(X[10:, :2], y[10:], "poisson", "log", [2, 0.5])
    whole = exact_glm(X[:, :2], y, "poisson", "log", [2, 0.5])
    X, y = np.array([X] * 3), np.array([y] * 3)
    X[0, :, 2], X[1, :, 2], y[1, :10], y[2, 0] = X[0, :, 1], np.arange(40) < 10, 0, -1
    fit = glm_on(backend, X, y, "poisson", cov_type="HC3")
    assert_close(fit.stderr[0] ** 2, [*sandwich(X[0, :, :2], whole, "HC3").diagonal(), np.nan], 1e-6)
    assert_close(fit.stderr[1] ** 2, [*sandwich(X[1, 10:, :2], rest, "HC3").diagonal(), np.nan], 1e-6)
    assert_equal(fit.stderr[2], np.nan)


def test_rows_of_a_fit_with_an_offset(backend):
    X, y, _ = problem()
    offset = np.linspace(-1, 1, 40)
    fit = glm_on(backend, X[0], y, "poisson", offset=offset)
    want = assert_is_maximum(fit[1], X[0], y[1], "poisson", offset=offset)
    assert_close(fit.predict(X[0], offset)[1], want.mu, 1e-8)
    assert_close(fit.predict(X[0, :5], offset[:5], which="linear")[1], want.eta[:5], 1e-8)
    assert_close(fit.residuals(X[0], y, offset=offset)[1], want.response_residuals, 0, 1e-7)
    assert_close((fit.residuals(X[0], y, "deviance", offset=offset) ** 2).sum(axis=1), fit.deviance)
    assert_close(fit.leverage(X[0], offset=offset)[1], want.leverage, 1e-7)
    for call in (lambda: fit.predict(X[0]), lambda: fit.residuals(X[0], y), lambda: fit.leverage(X[0])):
        with pytest.raises(ValueError, match="had an offset"):
            call()


def test_row_methods_refuse_what_they_cannot_answer(backend):
    X, y, weights = problem()
    fit = glm_on(backend, X, y, "poisson", weights=weights)
    for call, message in [
        (lambda: fit.residuals(X, y, "pearson"), "had weights"),
        (lambda: fit.leverage(X), "had weights"),
        (lambda: fit.residuals(X, y, "working"), "kind"),
        (lambda: fit.predict(X, which="link"), "which"),
        (lambda: fit.predict(X[..., :2]), "X_new must have shape"),
        (lambda: fit.predict(X, offset=np.zeros(39)), "offset has shape"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()


@pytest.mark.parametrize("family", ["poisson", "quasipoisson"])
def test_tests_are_normal_where_the_dispersion_is_known_and_otherwise_students(backend, family):
    X, y, _ = problem(family, batch=())
    fit, reduced = glm_on(backend, X, y, family), glm_on(backend, X[:, :1], y, family)
    want, known = assert_is_maximum(fit, X, y, family), family == "poisson"
    single, joint, divisor = (stats.norm, stats.chi2(2), 1) if known else (stats.t(37), stats.f(2, 37), 2)
    assert_close(fit.conf_int(0.9), want.coef[:, None] + np.outer(want.stderr, single.interval(0.9)), 1e-7)

    contrast = np.array([0, 1, -1])
    z = (contrast @ want.coef - 0.5) / np.sqrt(contrast @ want.cov @ contrast)
    test = fit.wald_test(contrast, 0.5)
    assert_close([test.statistic, test.pvalue], [z, 2 * single.sf(abs(z))], 1e-6)

    wald = want.coef[1:] @ np.linalg.solve(want.cov[1:, 1:], want.coef[1:]) / divisor
    ratio = (want.null_deviance - want.deviance) / want.dispersion / divisor
    for test, statistic in ((fit.wald_test(np.eye(3)[1:]), wald), (lr_test(fit, reduced), ratio)):
        assert_close([test.statistic, test.pvalue, test.df], [statistic, joint.sf(statistic), 2], 1e-6)


def test_nothing_is_claimed_about_a_diverging_coefficient(backend):
    fit = glm_on(backend, with_ones([0, 0, 0, 1, 1, 1]), [2, 3, 4, 0, 0, 0], "poisson")
    assert_equal(np.isnan(fit.conf_int()), [[False, False], [True, True]])
    assert_equal([fit.wald_test([0, 1]).pvalue, fit.wald_test(np.eye(2)).pvalue], np.nan)
    assert_close(fit.wald_test([1, 0]).statistic, 3 * np.log(3), 1e-8)


def test_lr_test_is_nan_for_other_rows_or_no_convergence(backend):
    X, y, weights = problem()
    reduced = glm_on(backend, X[..., :2], y, "poisson", weights=weights)
    assert_equal(lr_test(glm_on(backend, X, y, "poisson", weights=weights, max_iter=1), reduced).pvalue, np.nan)
    weights[0, 0], y[1, 0] = 0, -1
    with pytest.warns(ga.FitWarning, match="Of 3, 1 were fitted to different numbers of rows"):
        test = lr_test(glm_on(backend, X, y, "poisson", weights=weights), reduced)
    assert_equal(np.isnan(test.pvalue), [True, True, False])


def test_lr_test_refuses_different_likelihoods(backend):
    X, y, _ = problem()
    full = glm_on(backend, X, y, "poisson")
    for other in (glm_on(backend, X, y, "quasipoisson"), glm_on(backend, X, y, "poisson", "sqrt")):
        with pytest.raises(ValueError, match="not nested"):
            lr_test(full, other)


def test_log10_pvalue_goes_far_beyond_underflow(backend):
    X, y, _ = problem(batch=())
    fit = glm_on(backend, X, 1e4 * y, "poisson")
    assert_equal(fit.pvalue, 0)
    assert_close(fit.log10_pvalue, (stats.norm.logsf(abs(fit.statistic)) + np.log(2)) / np.log(10))
