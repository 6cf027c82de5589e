"""Estimates and their statistics, against R, SciPy and the linear fits."""

from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from scipy import optimize, stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.curves.fitting import START, by_scipy, decay, decays, fit_on, jacobian

DATA = Path(__file__).parents[1] / "data" / "curves"
T, Y, W = np.loadtxt(DATA / "rows.csv", delimiter=",", skiprows=1).T
LINES = (line.split(",") for line in (DATA / "answers.csv").read_text().split())
R = {name: np.array(values, float) for name, *values in LINES}
FIXED_RATE = [-np.inf, 1, -np.inf], [np.inf, 1, np.inf]
CAPPED_RATE = [-np.inf] * 3, [np.inf, 1.05, np.inf]


def quadratic(t, a, b, c):
    return a + b * t + c * t**2


def test_a_batch_is_as_scipy_fits_each(backend):
    t, y, _ = decays(11)
    fit, want = fit_on(backend, t, y), np.array([by_scipy(t, each) for each in y])
    assert not fit.status.any()
    assert_close(fit.coef, want[:, 0], 1e-7)
    assert_close(fit.stderr, want[:, 1], 1e-7)


def test_the_fields_are_those_of_nls():
    fit = ga.curve_fit(decay, T, Y, START, weights=W)
    for name in "coef", "stderr", "pvalue", "cov", "rss", "dispersion", "loglik", "aic":
        assert_close(np.ravel(getattr(fit, name)), R[name], 1e-5 if name == "pvalue" else 1e-6)
    assert_close(fit.predict([0.1, 7]), R["predict"], 1e-7)
    assert_close(ga.curve_fit(decay, T, Y, START, weights=W, cov_type="HC0").stderr, R["hc0"], 1e-6)


@pytest.mark.parametrize("keep", [None, ("rank", "nobs", "rss")])
def test_nested_curves_compare_as_in_anova(keep):
    full, fixed = (ga.curve_fit(decay, T, Y, START, weights=W, bounds=each, keep=keep) for each in (None, FIXED_RATE))
    test = ga.lr_test(full, fixed)
    assert_close([test.statistic, test.pvalue, test.df], [*R["anova"], 1], 1e-7)


@pytest.mark.parametrize("is_lazy", [False, True])
@pytest.mark.parametrize("keep", [None, ("rank", "nobs", "rss", "aic")])
def test_a_free_parameter_at_a_bound_counts_in_tests_as_in_nls_port(keep, is_lazy):
    y = da.from_array(np.stack([Y, Y]), (1, -1)) if is_lazy else np.stack([Y, Y])
    capped, fixed = (
        ga.curve_fit(decay, T, y, START, weights=W, bounds=b, keep=keep) for b in (CAPPED_RATE, FIXED_RATE)
    )
    test = ga.lr_test(capped, fixed)
    assert_equal(np.asarray(capped.rank), [2, 2])
    assert_close(np.transpose([test.statistic, test.pvalue, test.df]), [[*R["capped_anova"], 1]] * 2, 1e-6)
    assert_close(np.transpose([capped.aic, fixed.aic]), [[*R["capped_aic"], *R["fixed_aic"]]] * 2, 1e-8)
    assert_equal(np.asarray(ga.lr_test(ga.curve_fit(decay, T, y, START, weights=W), capped).df), [0, 0])


def test_the_curves_errors_allow_for_a_free_parameter_at_a_bound():
    bounds = np.stack([CAPPED_RATE, FIXED_RATE], axis=1)
    fit, t = ga.curve_fit(decay, T, Y, START, weights=W, bounds=bounds), np.array([0.1, 7])
    J = jacobian(decay, t, fit.coef[0])
    assert_close(
        fit.predict_stderr(t)[0] ** 2, np.diag(J @ R["capped_cov"].reshape(3, 3) @ J.T) * fit.dispersion[0], 1e-5
    )
    J = jacobian(decay, t, fit.coef[1])[:, ::2]
    assert_close(fit.predict_stderr(t)[1] ** 2, np.diag(J @ fit.cov[1, ::2, ::2] @ J.T), 1e-9)
    robust = ga.curve_fit(lambda t, a: a * np.exp(-t), T, -Y, [1], bounds=(0, np.inf), cov_type="HC0")
    assert robust.coef == 0
    assert_close(robust.predict_stderr(0), np.linalg.norm(np.exp(-T) * Y) / np.exp(-2 * T).sum(), 1e-9)


def test_a_curve_compares_with_a_line_and_not_with_other_data():
    t, y, _ = decays()
    X = np.vander(t, 3, True)
    curve, line = ga.curve_fit(quadratic, t, y, START), ga.lstsq(X[:, :2], y)
    assert_close(ga.lr_test(curve, line).statistic, ga.lr_test(ga.lstsq(X, y), line).statistic, 1e-9)
    with pytest.warns(ga.FitWarning, match="different responses"):
        assert np.isnan(ga.lr_test(curve, ga.lstsq(X[:, :2], 2 * y)).pvalue).all()


def test_a_parameter_at_a_bound_counts_as_fixed():
    for bounds in FIXED_RATE, (-np.inf, [np.inf, 1, np.inf]):
        fit = ga.curve_fit(decay, T, Y, [3, 0.5, 0], weights=W, bounds=bounds)
        assert (fit.coef[1], fit.at_bound.tolist(), fit.df_resid) == (1, [False, True, False], 23)
        assert_close(fit.coef[::2], R["fixed_coef"], 1e-7)
        assert_close(fit.stderr, np.insert(R["fixed_stderr"], 1, np.nan), 1e-7)
        assert "(at a bound)" in fit.summary()


def test_a_linear_model_within_bounds_is_nnls(host):
    rng = np.random.default_rng(0)
    X, y = rng.normal(0.5, 1, (4, 12)), rng.normal(0.3, 1, (200, 12))
    fit = fit_on(host, tuple(X), y, rng.random((200, 4)), lambda x, *b: sum(map(np.multiply, x, b)), bounds=(0, None))
    want = np.array([optimize.nnls(X.T, each)[0] for each in y])
    assert not fit.status.any()
    assert_close(fit.coef, want, 1e-9)
    assert_equal(fit.at_bound, want == 0)


def test_bounds_on_both_sides_give_scipys_minimum(backend):
    (t, y, _), bounds = decays(11), ([0, 0.9, 1.3], [4.2, 1.2, 9])
    fit = fit_on(backend, t, y, bounds=bounds)
    assert not fit.status.any()
    assert fit.at_bound.any(axis=0).all()
    assert_close(fit.coef, [by_scipy(t, each, p0=[4, 1, 2], bounds=bounds)[0] for each in y], 1e-6)


@pytest.mark.parametrize("cov_type", ["nonrobust", "HC0", "HC1", "HC2", "HC3"])
def test_a_linear_model_has_the_statistics_of_lstsq(cov_type):
    t, y, w = decays()
    X, options = np.vander(t, 3, True), {"weights": w * (t != t[3]), "cov_type": cov_type}
    fit, want = ga.curve_fit(quadratic, t, y, START, **options), ga.lstsq(X, y, **options)
    for name in "coef", "stderr", "pvalue", "cov", "cov_unscaled", "loglik", "aic", "df_resid", "condition":
        assert_close(getattr(fit, name), getattr(want, name), 1e-8)
    assert_close(fit.conf_int(0.9), want.conf_int(0.9), 1e-9)
    assert_close(fit.leverage(t, options["weights"]), want.leverage(X, options["weights"]), 1e-9)
    assert_close(fit.residuals(t, y), want.residuals(X, y), 0, 1e-10)
    assert_close(fit.wald_test(["b", "c"]).pvalue, want.wald_test(np.eye(3)[1:]).pvalue, 1e-8)
    if cov_type == "nonrobust":
        assert_close(fit.moderate().pvalue, want.moderate().pvalue, 1e-8)


def test_the_sandwich_has_the_jacobian_as_its_design(host):
    t, y, _ = decays()
    fit = fit_on(host, t, y, cov_type="HC3")
    J = np.array([jacobian(decay, t, coef) for coef in fit.coef])
    assert_close(
        fit.stderr, ga.lstsq(J, y - decay(t, *fit.coef.T[..., None]), cov_type="HC3", device="numpy").stderr, 1e-7
    )


def test_intervals_follow_the_delta_method():
    fit, t = ga.curve_fit(decay, T, Y, START, weights=W), np.array([0.1, 7])
    J, quantile = jacobian(decay, t, R["coef"]), stats.t.ppf(0.95, 22) * np.array([[-1], [1]])
    variance = np.diag(J @ R["cov"].reshape(3, 3) @ J.T)
    assert_close(fit.predict_stderr(t), variance**0.5, 1e-6)
    assert_close(fit.predict_interval(t, 0.9), R["predict"] + quantile * variance**0.5, 1e-6)
    wider = R["predict"] + quantile * np.sqrt(variance + R["dispersion"] / [1, 4])
    assert_close(fit.predict_interval(t, 0.9, "prediction", weights=[1, 4]), wider, 1e-6)
    assert fit.predict(7) == fit.predict(t)[1]


def test_a_log_linear_poisson_curve_is_the_glm():
    t, y, w = decays()
    X, counts = np.vander(t, 3, True), np.random.default_rng(0).poisson(y)
    for cov_type in "HC1", "nonrobust":
        options = {"family": "poisson", "weights": w, "cov_type": cov_type}
        fit = ga.curve_fit(lambda t, *b: np.exp(quadratic(t, *b)), t, counts, [0, 0, 0], **options)
        want = ga.glm(X, counts, **options)
        for name in "coef", "stderr", "pvalue", "deviance", "loglik", "aic":
            assert_close(getattr(fit, name), getattr(want, name), 1e-6)
    options["keep"] = "rank", "nobs", "deviance"
    full = ga.curve_fit(lambda t, *b: np.exp(quadratic(t, *b)), t, counts, [0, 0, 0], **options)
    level = ga.curve_fit(lambda t, a: a, t, counts, [1], **options)
    assert_close(ga.lr_test(full, level).pvalue, stats.chi2.sf(want.null_deviance - want.deviance, 2), 1e-7)


def test_few_counts_reach_the_poisson_likelihoods_maximum_within_bounds(host):
    t = np.linspace(0, 5, 23)
    counts = np.random.default_rng(1).poisson(decay(t, 9, 1, 0.1), (12, 23)).astype(float)
    fit = fit_on(host, t, counts, family="poisson", bounds=(0, np.inf))
    assert not fit.status.any()
    assert 0 < fit.at_bound[:, 2].sum() < 12
    for y, coef, loglik in zip(counts, fit.coef, fit.loglik, strict=True):
        found = optimize.minimize(
            lambda b, y=y: -stats.poisson.logpmf(y, decay(t, *b)).sum(), coef, bounds=[(0, 99)] * 3
        )
        assert_close(loglik, -found.fun, 1e-9)
