"""The dispersion: each family's own, given, and estimated; and the level of the negative binomial's tests."""

import dask.array as da
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats

import gpuaurora as ga
from bench import calibration
from gpuaurora.families import NegativeBinomial
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.fitting import with_ones
from tests.glm.fitting import glm_on, lr_test, problem

NB = "negative_binomial"
UNCHANGED = ["coef", "theta", "deviance", "null_deviance", "loglik", "aic"]


@pytest.mark.parametrize(
    ("family", "dispersion"), [("poisson", "estimate"), ("poisson", 2.5), ("gamma", 0.04), ("gamma", 1)]
)
@pytest.mark.sampled
def test_a_chosen_dispersion_sets_the_errors_and_the_tests_alone(backend, family, dispersion):
    X, y, _ = problem(family, batch=())
    fit, reduced = (glm_on(backend, design, y, family, dispersion=dispersion) for design in (X, X[:, :1]))
    assert_same_fit(fit, glm_on(backend, X, y, family), UNCHANGED, 1e-8)

    variance, estimated = (mu := fit.predict(X)) ** (1 if family == "poisson" else 2), dispersion == "estimate"
    phi = ((y - mu) ** 2 / variance).sum() / 37 if estimated else dispersion
    cov = phi * np.linalg.inv(X.T * variance @ X)  # both links are canonical
    single, joint, divisor = (stats.t(37), stats.f(2, 37), 2) if estimated else (stats.norm, stats.chi2(2), 1)
    assert_close(fit.dispersion, phi, 1e-9)
    assert_close(fit.cov, cov, 1e-7)
    assert_close(fit.pvalue, 2 * single.sf(abs(fit.coef) / np.sqrt(cov.diagonal())), 1e-5)
    assert_close(fit.conf_int()[:, 1], fit.coef + single.isf(0.025) * np.sqrt(cov.diagonal()), 1e-7)
    wald = fit.coef[1:] @ np.linalg.solve(cov[1:, 1:], fit.coef[1:])
    for test, statistic in (
        (fit.wald_test(np.eye(3)[1:]), wald / divisor),
        (lr_test(fit, reduced), (reduced.deviance - fit.deviance) / phi / divisor),
    ):
        assert_close([test.statistic, test.pvalue], [statistic, joint.sf(statistic)], 1e-5)


def test_an_estimated_theta_brings_a_dispersion_of_at_least_one_with_t_and_f_tests(backend):
    X, y, _ = problem(NB, batch=(12,), n=9)
    y[0] = np.round(np.exp(2 + X[0, :, 1]))
    fit, reduced, plain = (glm_on(backend, A, y, NB, dispersion=d) for A, d in ((X, None), (X[..., :1], None), (X, 1)))
    assert_same_fit(fit, plain, UNCHANGED, 1e-12)
    mu = fit.predict(X)
    pearson = ((y - mu) ** 2 / (mu + mu**2 / fit.theta[:, None])).sum(axis=1) / 6
    assert pearson.min() < 1 < pearson.max()
    assert_close(fit.dispersion, np.maximum(pearson, 1), 1e-7)
    assert_close(fit.stderr, plain.stderr * np.sqrt(fit.dispersion)[:, None])
    assert_close(fit.pvalue, 2 * stats.t.sf(abs(fit.statistic), 6), 1e-9)

    ratio = 2 * (fit.loglik - reduced.loglik)
    test, statistic = lr_test(fit, reduced), np.expm1(ratio / 9) * 6 / 2
    assert_close([test.statistic, test.pvalue], [statistic, stats.f.sf(statistic, 2, 6)], 1e-9)
    assert_close(lr_test(plain, reduced).pvalue, stats.chi2.sf(ratio, 2), 1e-9)

    free = glm_on(backend, X, y, NB, dispersion="estimate")
    assert_close(free.dispersion, pearson, 1e-6)
    assert_close(lr_test(free, reduced).statistic, statistic, 1e-6)

    at_the_same_theta = glm_on(backend, X[..., :1], y, NegativeBinomial(fit.raw.theta))
    assert_equal(at_the_same_theta.dispersion, 1)
    fall = at_the_same_theta.deviance - fit.deviance
    assert_close(lr_test(fit, at_the_same_theta).statistic, fall / fit.dispersion / 2, 1e-9)


def test_without_replicates_an_estimated_theta_gives_a_likelihood_and_no_test(backend):
    X, y = with_ones([0, 1, 0], [0, 0, 1]), np.array([20.0, 800, 5])
    fit = glm_on(backend, X, y, NB)
    assert_equal([fit.dispersion, *fit.pvalue, lr_test(fit, glm_on(backend, X[:, :1], y, NB)).pvalue], np.nan)
    assert_close(fit.loglik, stats.poisson.logpmf(y, y).sum(), 1e-9)


def test_a_robust_covariance_does_not_depend_on_the_dispersion_but_its_tests_do(backend):
    X, y, _ = problem(batch=())
    want = sm.GLM(y, X, sm.families.Poisson()).fit(cov_type="HC0", tol=1e-13)
    for dispersion, distribution in (2.5, stats.norm), ("estimate", stats.t(37)):
        fit = glm_on(backend, X, y, "poisson", dispersion=dispersion, cov_type="HC0")
        assert_close(fit.stderr, want.bse, 1e-7)
        assert_close(fit.pvalue, 2 * distribution.sf(abs(want.tvalues)), 1e-4)


def test_tol_is_in_the_standard_errors_of_a_given_dispersion(backend):
    X, y, _ = problem()
    fit, exact = (glm_on(backend, X, y, "poisson", dispersion=1e-14, tol=tol) for tol in (0.1, 0))
    assert_close(fit.coef, exact.coef, 0, 0.1 * exact.stderr)


@pytest.mark.parametrize(
    ("family", "dispersion", "needs"),
    [(NB, None, ["loglik"]), ("poisson", 2.5, ["loglik"]), ("poisson", "estimate", ["deviance", "dispersion"])],
)
@pytest.mark.sampled
def test_keep_dask_groups_and_formulas_give_the_same_tests(family, dispersion, needs):
    X, y, _ = problem(NB, batch=(4,), n=12)
    frame = pd.DataFrame({"y": y.ravel(), "a": X[..., 1].ravel(), "b": X[..., 2].ravel(), "g": np.arange(48) // 12})
    options = {"family": family, "dispersion": dispersion, "device": "cpu"}
    routes = [
        lambda p: ga.glm(X[..., :p], y, **options),
        lambda p: ga.glm(X[..., :p], y, keep=["pvalue", "rank", "nobs", *needs], **options),
        lambda p: ga.glm(X[..., :p], da.from_array(y, (3, -1)), **options),
        lambda p: ga.glm(X[..., :p].reshape(48, p), y.ravel(), over=ga.Groups(frame.g), **options),
        lambda p: ga.fit("y ~ a + b" if p == 3 else "y ~ a", frame, by="g", **options),
    ]
    want, *others = [np.c_[(full := fit(3)).pvalue, ga.lr_test(full, fit(2)).pvalue] for fit in routes]
    for got in others:
        assert_close(got, want, 1e-7)


@pytest.mark.parametrize("value", [0, -1, np.nan, np.inf, True, "pearson", [1, 2], np.ones(3), 1j])
def test_a_dispersion_is_one_positive_number(value):
    with pytest.raises(ValueError, match='dispersion must be None, "estimate", or one positive number'):
        ga.glm(*problem()[:2], "poisson", dispersion=value)


def test_null_genes_are_rejected_at_the_level_of_the_test_and_none_is_discovered():
    cells = [*calibration.grid([(2, 2), (3, 3), (5, 5)], (5, 200), [2]), calibration.Cell((30, 30), 200, 10, True)]
    found = np.array([[*map(calibration.errors, calibration.pvalues(c, 1500, device="cpu"))] for c in cells])
    rates, discoveries = found[..., 0], found[..., 1]
    assert rates.max() < 0.065 + 2 * np.sqrt(0.065 / 1500)
    plenty = [cell.mean == 200 and cell.arms > (2, 2) for cell in cells]
    assert_close(rates[plenty].mean(axis=0), [0.05, 0.05], 0, 0.008)
    assert discoveries.max() <= 2


def test_three_against_three_with_a_batch_term_discovers_nothing_unless_the_dispersion_is_fixed():
    cell = calibration.Cell((3, 3), 200, 10, batch=True)
    for pvalue in calibration.pvalues(cell, 15_000, device="cpu"):
        rate, discoveries = calibration.errors(pvalue)
        assert 0.04 < rate < 0.06 and discoveries == 0
    assert calibration.errors(calibration.pvalues(cell, 2000, device="cpu", dispersion=1)[0])[1] > 100


@pytest.mark.parametrize("keep", [None, ("coef", "pvalue", "loglik", "nobs", "rank")])
def test_weights_count_repeated_rows_where_theta_is_estimated(monkeypatch, keep):
    monkeypatch.setenv("GPUAURORA_DEVICE", "numpy")
    X, y, weights = problem(NB, batch=(), n=12)
    again = np.repeat(np.arange(12), weights.astype(int))
    weighted = [ga.glm(X[:, :p], y, NB, weights=weights, keep=keep) for p in (3, 2)]
    repeated = [ga.glm(X[again, :p], y[again], NB) for p in (3, 2)]
    assert_same_fit(weighted[0], repeated[0], ["coef", "pvalue", "df_resid"], 1e-5)
    assert_close(ga.lr_test(*weighted).pvalue, ga.lr_test(*repeated).pvalue, 1e-5)
    assert ga.glm(X, y, NB, weights=weights / 100).df_resid == 9
    assert ga.glm(X, y, NB, weights=weights, dispersion=1).df_resid == 9
