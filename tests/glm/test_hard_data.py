"""Ill-conditioned designs, huge counts, slow links, extreme units and exact fits."""

import mpmath as mp
import numpy as np
import pytest
from scipy import special

from gpuaurora import Status
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.fitting import with_ones
from tests.glm.fitting import assert_is_maximum, glm_on, problem
from tests.glm.oracles import newton_decrement


@pytest.mark.parametrize("degree", [2, 3])
@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma"])
def test_polynomials_in_the_calendar_year(backend, family, degree):
    X, y = np.vander(np.arange(1981.0, 2021), degree + 1, increasing=True), problem(family, batch=())[1]
    assert_is_maximum(glm_on(backend, X, y, family), X, y, family, rtol=1e-6, error=1e-6)


@pytest.mark.parametrize("gap", [1e-2, 1e-3, 1e-4, 1e-7])
def test_nearly_dependent_columns_on_both_sides_of_the_limit_of_the_normal_equations(backend, gap):
    X, y, _ = problem(batch=())
    X[:, 2] = X[:, 1] + gap * X[:, 2]
    assert_is_maximum(glm_on(backend, X, y, "poisson"), X, y, "poisson")


@pytest.mark.parametrize("mean", [1e6, 1e9, 1e12, 1e15])
def test_huge_counts(backend, mean):
    X = problem(batch=())[0]
    y = np.random.default_rng(0).poisson(mean * np.exp(X[:, 1])).astype(float)
    fit = glm_on(backend, X, y, "poisson")
    want = assert_is_maximum(fit, X, y, "poisson", rtol=1e-6, error=2e-8 + 2e-14 * mean**0.5)
    with mp.workdps(50):
        saturated = sum(k * mp.log(k) - k - mp.loggamma(k + 1) for k in map(mp.mpf, y))
    assert_close(fit.loglik, float(saturated) - want.deviance / 2, 1e-8)


def test_counts_that_span_twelve_orders(backend):
    X = problem(batch=())[0]
    y = np.random.default_rng(0).poisson(np.exp(14 + 14 * X[:, 1])).astype(float)
    assert_is_maximum(glm_on(backend, X, y, "poisson"), X, y, "poisson", error=1e-7)


@pytest.mark.parametrize("count", [1e4, 1e6, 1e8, 1e10])
def test_one_outlying_count_that_drives_other_means_towards_zero(backend, count):
    X, y, _ = problem("negative_binomial", batch=())
    y[0] = count
    fit = glm_on(backend, X, y, "poisson")
    assert fit.status == Status.OK
    assert newton_decrement(X, y, fit.coef, "poisson", "log") < 2e-8 + 1e-12 * count**0.5
    eta = X @ fit.coef
    assert_close(fit.deviance, 2 * (special.xlogy(y, y) - y * eta - y + np.exp(eta)).sum(), 1e-8)


@pytest.mark.parametrize(
    ("family", "power"), [("poisson", 1), ("quasipoisson", 1), ("gamma", 2), ("inverse_gaussian", 3)]
)
def test_ok_is_a_maximum_with_outliers_of_many_sizes(backend, family, power):
    X, y, _ = problem(family, "log", batch=(60,))
    y[:, 0] = np.round(np.geomspace(1e2, 1e9, 60))
    fit = glm_on(backend, X, y, family, "log")
    good = fit.status == Status.OK
    assert good.all() if power < 3 else good.any()  # the inverse Gaussian's likelihood need not have a maximum
    X, y, mu = X[good], y[good], fit.predict(X)[good]
    score, size = (np.einsum("bn,bnp->bp", (y + k * mu) * mu ** (1 - power), A) for k, A in ((-1, X), (1, abs(X))))
    assert_close(score / size, 0, 0, 1e-4)
    assert (fit.deviance[good] > 0).all()


def test_huge_numbers_of_trials(backend):
    X, trials = problem(batch=())[0], np.full(40, 1e12)
    y = np.random.default_rng(0).binomial(10**12, special.expit(10 * X[:, 1])) / trials
    assert_is_maximum(glm_on(backend, X, y, "binomial", weights=trials), X, y, "binomial", weights=trials, error=1e-7)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        ("gamma", "identity"),
        ("gamma", "log"),
        ("inverse_gaussian", "log"),
        ("gaussian", "log"),
        ("binomial", "cauchit"),
    ],
)
def test_links_on_which_fisher_scoring_is_slow(backend, family, link):
    """Small samples with heavy tails, where the observed information is far from the expected."""
    X, y, _ = problem(family, link, batch=(12,), n=25)
    if family != "binomial":
        y *= np.exp(np.random.default_rng(0).normal(size=y.shape))
    fit = glm_on(backend, X, y, family, link)
    for i in range(len(y)):
        assert_is_maximum(fit[i], X[i], y[i], family, link)
    assert fit.n_iter.max() <= 40


@pytest.mark.parametrize("family", ["poisson", "binomial", "gamma", "negative_binomial"])
def test_the_units_of_a_column_change_only_its_coefficient(backend, family):
    X, y, _ = problem(family, batch=())
    units = np.array([[1, 1e-9, 1e9], [1e100, 1e-100, 1], [1, 1e160, 1], [1, 1, 1e-170]])
    fit, want = glm_on(backend, X * units[:, None], y, family), glm_on(backend, X, y, family)
    assert_equal(fit.status, Status.OK)
    for i, unit in enumerate(units):
        assert_close(fit.coef[i] * unit, want.coef, 1e-6)
        assert_same_fit(fit[i], want, ["statistic", "deviance", "null_deviance", "theta"], 1e-6)


@pytest.mark.parametrize("unit", [1e-30, 1e30])
@pytest.mark.parametrize(("family", "power"), [("gaussian", 1), ("gamma", -1), ("inverse_gaussian", -2)])
def test_the_unit_of_the_response_changes_no_test(backend, family, power, unit):
    X, y, _ = problem(family)
    fit, want = glm_on(backend, X, y * unit, family), glm_on(backend, X, y, family)
    assert_equal(fit.status, Status.OK)
    assert_close(fit.coef, want.coef * unit**power, 1e-7)
    assert_close(fit.statistic, want.statistic, 1e-7)


@pytest.mark.parametrize(
    ("family", "link", "mean"),
    [
        ("gaussian", "identity", lambda eta: eta),
        ("gaussian", "log", np.exp),
        ("gamma", "inverse", np.reciprocal),
        ("inverse_gaussian", "inverse_squared", lambda eta: eta**-0.5),
        ("quasipoisson", "log", np.exp),
        ("poisson", "log", np.exp),
        ("negative_binomial", "log", np.exp),
        ("binomial", "probit", special.ndtr),
    ],
)
def test_exact_fits_are_ok(backend, family, link, mean):
    X = problem(batch=())[0]
    fit = glm_on(backend, X, mean(X @ [2, 0.5, 0]), family, link)
    assert fit.status == Status.OK
    assert_close(fit.coef, [2, 0.5, 0], 0, 1e-8)
    assert_close(fit.deviance, 0, 0, 1e-15)
    if family not in ("poisson", "negative_binomial", "binomial"):
        assert_equal([fit.deviance, fit.dispersion, *fit.stderr, fit.coef[2]], 0)
        assert_equal(fit.pvalue, [0, 0, np.nan])


def test_a_saturated_model_has_errors_only_if_the_dispersion_is_known(backend):
    X, y = with_ones([0, 1, 0], [0, 0, 1]), [2, 8, 5]
    known, estimated = glm_on(backend, X, y, "poisson"), glm_on(backend, X, y, "quasipoisson")
    for fit in (known, estimated):
        assert (fit.status, fit.df_resid) == (Status.OK, 0)
        assert_close(fit.coef, np.log([2, 4, 2.5]), 1e-8)
    assert_close(known.stderr**2, [1 / 2, 1 / 2 + 1 / 8, 1 / 2 + 1 / 5], 1e-8)
    assert_equal([estimated.dispersion, *estimated.stderr, *estimated.pvalue], np.nan)


@pytest.mark.parametrize("tol", [1e-2, 1e-5, 1e-12, 0])
@pytest.mark.parametrize(("family", "link"), [("poisson", "log"), ("binomial", "cauchit"), ("gamma", "identity")])
def test_tol_bounds_the_error_in_standard_errors(backend, family, link, tol):
    X, y, _ = problem(family, link)
    fit = glm_on(backend, X, y, family, link, tol=tol)
    for i in range(3):
        assert_is_maximum(fit[i], X[i], y[i], family, link, rtol=tol + 1e-11, error=tol + 1e-12)
