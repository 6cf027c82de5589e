"""The negative binomial's theta: given, given for each model, and estimated. The dispersion is 1 throughout."""

from functools import partial

import mpmath as mp
import numpy as np
import pytest
from scipy import stats

from gpuaurora import Status
from gpuaurora.families import NegativeBinomial
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.fitting import with_ones
from tests.glm import fitting
from tests.glm.fitting import assert_is_maximum, assert_same_answer, lr_test, problem
from tests.glm.oracles import exact_theta, loglik

NB = "negative_binomial"
POISSON_FIELDS = ["coef", "stderr", "deviance", "null_deviance", "loglik"]
glm_on = partial(fitting.glm_on, dispersion=1)


def assert_joint_maximum(fit, X, y, link="log", weights=None, **options):
    """The coefficients are the best at the fit's theta, and theta is the best at their means."""
    want = assert_is_maximum(fit, X, y, NB, link, theta=fit.theta, weights=weights, **options)
    assert_close(fit.theta, exact_theta(y, want.mu, float(fit.theta), 1 if weights is None else weights), 1e-6)
    return want


def best_on_a_grid(backend, X, y):
    """The highest log-likelihood over a wide range of given thetas."""
    grid = glm_on(backend, X, y[..., None, :], NegativeBinomial(np.r_[np.geomspace(1e-3, 1e5, 25), np.inf]))
    assert_equal(grid.status, Status.OK)
    return grid.loglik.max(axis=-1)


def test_one_theta_for_each_model(backend):
    X, y, _ = problem(NB, batch=())
    theta = np.array([1e-3, 0.7, 40, 1e9])
    fit = glm_on(backend, X, y, NegativeBinomial(backend.put(theta)))
    assert_close(fit.theta, theta, 1e-15)
    assert_close(fit.aic, 6 - 2 * fit.loglik)
    for i in range(4):
        assert_is_maximum(fit[i], X, y, NB, theta=theta[i])


def test_an_infinite_theta_is_poissons_and_a_bad_one_spoils_only_its_model(backend):
    X, y, _ = problem(NB, batch=())
    fit = glm_on(backend, X, y, NegativeBinomial([np.inf, 0, -1, np.nan, -np.inf]))
    assert_equal(fit.status, [Status.OK] + [Status.INVALID_DATA] * 4)
    assert_equal(fit.theta, [np.inf] + [np.nan] * 4)
    assert_same_fit(fit[0], glm_on(backend, X, y, "poisson"), POISSON_FIELDS, 1e-8)


@pytest.mark.parametrize("link", ["log", "identity", "sqrt"])
def test_estimated_theta(backend, link):
    X, y, _ = problem(NB, link, batch=(2,))
    fit = glm_on(backend, X, y, NB, link)
    for i in range(2):
        want = assert_joint_maximum(fit[i], X[i], y[i], link)
        assert_close(fit.loglik[i], loglik(NB, y[i], want.mu, np.ones(40), want.deviance, fit.theta[i]))
    assert_close(fit.aic, 8 - 2 * fit.loglik)


def test_estimated_theta_with_weights_and_library_sizes(backend):
    X, y, weights = problem(NB, batch=())
    offset = np.log(np.linspace(1e6, 2e6, 40))
    assert_joint_maximum(
        glm_on(backend, X, y, NB, weights=weights, offset=offset), X, y, weights=weights, offset=offset
    )


@pytest.mark.parametrize(("mean", "theta"), [(0.5, 0.3), (30, 0.05), (1e4, 2e3), (1e9, 5), (1e12, 1e6)])
def test_estimated_theta_at_extreme_sizes(backend, mean, theta):
    rng, X = np.random.default_rng(2), problem(batch=())[0]
    y = rng.poisson(rng.gamma(theta, mean * np.exp(X[:, 1]) / theta)).astype(float)
    assert_joint_maximum(glm_on(backend, X, y, NB), X, y)


def test_data_that_vary_less_than_poissons_give_poissons_fit(backend):
    X = problem(batch=())[0]
    y = np.array([np.round(np.exp(2 + X[:, 1])), np.random.default_rng(0).binomial(10, 0.6, 40)])
    fit = glm_on(backend, X, y, NB)
    assert_equal(fit.status, Status.OK)
    assert_equal(fit.theta, np.inf)
    assert_same_fit(fit, glm_on(backend, X, y, "poisson"), POISSON_FIELDS, 1e-7)


@pytest.mark.parametrize("count", [1e3, 1e6, 1e10])
@pytest.mark.parametrize("own_column", [False, True])
def test_one_huge_count_does_not_hide_the_overdispersion_of_the_rest(backend, count, own_column):
    """With a column of its own the count is fitted exactly, which makes Poisson's fit a local maximum."""
    X, y, _ = problem(NB, batch=())
    y[0] = count
    if own_column:
        X[:, 2] = np.arange(40) == 0
    fit = glm_on(backend, X, y, NB)
    assert fit.theta < 20
    assert_joint_maximum(fit, X, y)
    assert fit.loglik >= best_on_a_grid(backend, X, y) - 1e-9


def test_no_given_theta_beats_the_estimate_on_many_problems(backend):
    rng, X = np.random.default_rng(3), problem(batch=(), n=12)[0]
    mean, theta = 10 ** rng.uniform(0.5, 4, (60, 1)), 10 ** rng.uniform(-0.3, 3, (60, 1))
    y = rng.poisson(rng.gamma(theta, mean * np.exp(2 * X[:, 1]) / theta)).astype(float)
    fit = glm_on(backend, X, y, NB)
    assert_equal(fit.status, Status.OK)
    assert 5 < np.isinf(fit.theta).sum() < 55
    assert_close(np.minimum(fit.loglik - best_on_a_grid(backend, X, y), 0), 0, 0, 1e-8)


def test_a_cell_of_zeros_leaves_theta_to_the_other_rows(backend):
    X, y, _ = problem(NB, batch=())
    X[:, 2] = np.arange(40) < 10
    y[:10] = 0
    fit, rest = glm_on(backend, X, y, NB), glm_on(backend, X[10:, :2], y[10:], NB)
    assert_joint_maximum(rest, X[10:, :2], y[10:])
    assert fit.status == Status.SEPARATED
    assert_close(fit.coef[:2], rest.coef, 1e-6)
    assert_close(fit.stderr, [*rest.stderr, np.nan], 1e-6)
    assert_same_fit(fit, rest, ["theta", "loglik", "deviance"], 1e-6)


def test_all_zero_counts_are_separated(backend):
    fit = glm_on(backend, problem(batch=())[0], np.zeros(40), NB)
    assert fit.status == Status.SEPARATED
    assert_equal(fit.stderr, np.nan)
    assert_close([fit.deviance, fit.loglik], 0, 0, 1e-8)


def test_lr_test_with_theta_estimated_in_both_models(backend):
    X, y, _ = problem(NB)
    full, reduced = glm_on(backend, X, y, NB), glm_on(backend, X[..., :2], y, NB)
    heights = [
        stats.nbinom.logpmf(y, theta := fit.theta[:, None], theta / (theta + fit.predict(design))).sum(axis=1)
        for fit, design in ((full, X), (reduced, X[..., :2]))
    ]
    assert_close(lr_test(full, reduced).pvalue, stats.chi2.sf(2 * (heights[0] - heights[1]), 1), 1e-9)


def test_the_estimate_given_back_as_theta_repeats_the_fit(backend):
    X, y, _ = problem(NB)
    fit = glm_on(backend, X, y, NB)
    assert_same_fit(glm_on(backend, X, y, NegativeBinomial(fit.raw.theta)), fit, [*POISSON_FIELDS, "theta"], 1e-7)
    assert_same_answer(glm_on(backend, X, y, NegativeBinomial()), fit)


@pytest.mark.parametrize(("y", "mean"), [(3, 2), (0, 1e-12), (10**9, 10**9 + 5000), (7, 1e8)])
def test_the_log_density_does_not_cancel(backend, y, mean):
    """A column of zeros leaves the mean to the offset."""
    theta, offset = np.array([1e-8, 0.1, 13.9, 1e4, 1e9, 1e14, 1e30]), np.log(mean)
    fit = glm_on(backend, 0 * with_ones([0], [0]), [y], NegativeBinomial(theta), offset=[offset])
    with mp.workdps(80):
        mu = mp.exp(offset)
        want = [
            mp.loggamma(y + t) - mp.loggamma(t) - mp.loggamma(y + 1) - t * mp.log1p(mu / t) + y * mp.log(mu / (mu + t))
            for t in map(mp.mpf, theta)
        ]
    assert_close(fit.loglik, want, 2e-13)
    if y == 3:
        assert_close(fit.loglik[5], -1.712317927548229, 0, 1e-14)
