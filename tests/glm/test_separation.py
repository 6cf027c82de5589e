"""SEPARATED means that no finite estimate exists, and OK that the score equations hold."""

from functools import cache

import numpy as np
import pytest
from scipy import linalg, special, stats

from gpuaurora import Status
from tests.checks import assert_close, assert_equal
from tests.fitting import with_ones
from tests.glm.fitting import assert_is_maximum, glm_on, lr_test, problem
from tests.glm.oracles import exact_glm, newton_decrement, vanishing_rows


@cache
def small_models(family, tied):
    """Models of 10 x 3, many of them separated, and their vanishing rows. Ties make separation quasi-complete."""
    rng = np.random.default_rng(int(tied))
    X = with_ones(*(rng.integers(-1, 2, (2, 120, 10)) if tied else rng.normal(size=(2, 120, 10))))
    X = X[np.linalg.matrix_rank(X) == 3]
    eta = (X @ rng.normal(size=(len(X), 3, 1)))[..., 0]
    y = 1.0 * (rng.binomial(1, special.expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta - 1)))
    return X, y, np.array([vanishing_rows(*model, family) for model in zip(X, y, strict=True)])


@pytest.mark.parametrize("tied", [False, True], ids=["continuous", "tied"])
@pytest.mark.parametrize(
    ("family", "link"),
    [
        *(("binomial", link) for link in ("logit", "probit", "cloglog", "cauchit")),
        ("quasibinomial", "logit"),
        *((family, "log") for family in ("poisson", "quasipoisson", "negative_binomial")),
    ],
)
@pytest.mark.sampled
def test_separated_agrees_with_a_linear_program(backend, family, link, tied):
    X, y, vanishing = small_models("poisson" if link == "log" else "binomial", tied)
    separated = vanishing.any(axis=1)
    assert 10 < separated.sum() < len(y) - 10
    assert_equal(glm_on(backend, X, y, family, link).status, np.where(separated, Status.SEPARATED, Status.OK))


@pytest.mark.parametrize("tied", [False, True], ids=["continuous", "tied"])
@pytest.mark.parametrize(("family", "link"), [("binomial", "logit"), ("poisson", "log")])
def test_a_separated_fit_is_the_fit_of_the_rows_that_remain(backend, family, link, tied):
    X, y, vanishing = small_models(family, tied)
    fit, finite_seen = glm_on(backend, X, y, family), 0
    for i in np.flatnonzero(vanishing.any(axis=1)):
        rest, deviance, stderr = ~vanishing[i], 0, np.full(3, np.nan)
        if rest.any():
            basis = linalg.orth(X[i, rest].T)
            want = exact_glm(X[i, rest] @ basis, y[i, rest], family, link, fit.coef[i] @ basis, constant=None)
            finite = np.linalg.norm(basis, axis=1) > 1 - 1e-12
            deviance, stderr = want.deviance, np.where(finite, np.sqrt((basis @ want.cov @ basis.T).diagonal()), np.nan)
            assert_close(fit.coef[i] * finite, basis @ want.coef * finite, 0, 1e-6)
            finite_seen += finite.sum()
        assert_close(fit.stderr[i], stderr, 1e-6)
        assert_equal(np.isnan(fit.pvalue[i]), np.isnan(stderr))
        assert_close(fit.deviance[i], deviance, 0, 1e-8)
    assert finite_seen > 5 or not tied


@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_lr_test_holds_under_separation(backend, family):
    X, y, _ = small_models(family, True)
    full, reduced = glm_on(backend, X, y, family), glm_on(backend, X[..., :2], y, family)
    density = stats.bernoulli if family == "binomial" else stats.poisson
    gain = 2 * (density.logpmf(y, full.predict(X)) - density.logpmf(y, reduced.predict(X[..., :2]))).sum(axis=1)
    test = lr_test(full, reduced)
    assert np.isfinite(test.pvalue).all()
    assert_close(test.statistic, gain, 0, 1e-8)
    assert_close(test.pvalue, stats.chi2.sf(test.statistic, 1), 1e-10)


@pytest.mark.parametrize(
    ("family", "link"),
    [
        *(("binomial", link) for link in ("logit", "probit", "cauchit", "log")),
        *(("poisson", link) for link in ("log", "identity", "sqrt")),
    ],
)
def test_ok_means_that_the_score_equations_hold(backend, family, link):
    X, y, _ = small_models(family, False)
    if link in ("identity", "sqrt"):
        y = y + np.random.default_rng(0).poisson(1.5, y.shape)
    if (family, link) == ("binomial", "log"):
        X, y, _ = problem(family, batch=(40,), n=20)
    fit = glm_on(backend, X, y, family, link)
    good = np.flatnonzero(fit.status == Status.OK)[:40]
    assert len(good) >= 10
    assert_close([newton_decrement(X[i], y[i], fit.coef[i], family, link) for i in good], 0, 0, 2e-8)


@pytest.mark.parametrize("link", ["logit", "probit", "cloglog"])
@pytest.mark.parametrize("overlap", [1e-2, 1e-5, 1e-9])
def test_the_slightest_overlap_gives_a_finite_estimate(backend, link, overlap):
    X, y = with_ones([-2, -1, overlap, -overlap, 1, 2]), np.repeat([0.0, 1], 3)
    fit = glm_on(backend, X, y, "binomial", link)
    assert fit.status == Status.OK
    assert newton_decrement(X, y, fit.coef, "binomial", link) < 2e-8
    assert np.isfinite(fit.stderr).all()


@pytest.mark.parametrize("size", [1e6, 1e12])
def test_one_event_among_very_many_is_finite(backend, size):
    X = with_ones([0, 0, 1, 1])
    counts = glm_on(backend, X, [size, size, 0, 1], "poisson")
    trials = glm_on(backend, X, [0.5, 0.5, 0, 1 / size], "binomial", weights=[2, 2, size, size])
    assert_equal([counts.status, trials.status], Status.OK)
    assert_close([counts.coef[1], trials.coef[1]], -np.log([2 * size, 2 * size - 1]), 0, 2e-8)


def test_rows_that_are_fitted_to_the_last_bit_are_not_separation(backend):
    X, y, _ = problem("binomial", batch=())
    X[:2, 1], y[:2] = (60, -60), (1, 0)
    fit = glm_on(backend, X, y, "binomial")
    assert_is_maximum(fit, X, y, "binomial")
    X[:2, 1] *= 1e6
    far = glm_on(backend, X, y, "binomial")
    assert far.status == Status.OK
    assert_close(far.coef, glm_on(backend, X[2:], y[2:], "binomial").coef, 1e-6)


@pytest.mark.parametrize(
    "move", [lambda x: x * 1e-100, lambda x: x * 1e100, lambda x: x + 2020], ids=["tiny", "huge", "years"]
)
@pytest.mark.parametrize("family", ["binomial", "poisson"])
def test_separation_does_not_depend_on_units_or_origin(backend, family, move):
    X, y, vanishing = small_models(family, True)
    fit = glm_on(backend, with_ones(move(X[..., 1]), X[..., 2]), y, family)
    assert_equal(fit.status, np.where(vanishing.any(axis=1), Status.SEPARATED, Status.OK))


def test_separated_wins_over_rank_deficient(backend):
    g = np.repeat([0, 1], 3)
    fit = glm_on(backend, with_ones(g, 1 - g), [2, 3, 4, 0, 0, 0], "poisson")
    assert (fit.status, fit.rank) == (Status.SEPARATED, 2)
    assert_equal(fit.aliased, [False, False, True])
    assert_close(fit.stderr, [1 / 3, np.nan, np.nan], 1e-8)


@pytest.mark.parametrize(
    ("family", "link", "y"),
    [
        ("poisson", "identity", [0, 0, 0, 1, 5, 9]),
        ("poisson", "sqrt", [0, 0, 0, 0, 5, 19]),
        ("binomial", "log", [0, 0, 1, 1, 1, 1]),
        ("binomial", "identity", [0, 0, 0, 1, 1, 1]),
    ],
)
def test_a_maximum_on_the_boundary_is_not_ok(backend, family, link, y):
    X = with_ones(np.arange(6))
    fit = glm_on(backend, X, y, family, link)
    assert fit.status == Status.NOT_CONVERGED
    mu = fit.predict(X)
    assert 0 <= mu.min() <= mu.max() <= (1 if family == "binomial" else np.inf)
    assert fit.deviance < fit.null_deviance


def test_complete_separation_whose_steps_draw_a_far_row_back(backend):
    first = [-585.2, -2.8264e-3, -8.6308e-5, -44.511, 0.080268, -2.0261, -2.7926e-4, -0.20487]
    second = [8.9017, 0.73305, 0.021357, -0.43269, 0.092091, -0.018465, 1.2275e-3, -16.378]
    fit = glm_on(backend, with_ones(first, second), [1, 1, 1, 0, 1, 0, 0, 0], "binomial", "probit")
    assert fit.status == Status.SEPARATED
    assert np.isnan(fit.stderr).all()
    assert fit.deviance < 1e-10


@pytest.mark.parametrize("link", ["logit", "probit"])
def test_an_outlier_that_alone_holds_a_coefficient_gives_no_wrong_status(backend, link):
    """Its pull can be e^-1000. The estimate is then finite but out of reach, and the rest of the fit is its limit."""
    X, y, _ = small_models("binomial", False)
    X = with_ones(X[..., 1] * np.r_[1000, np.ones(9)], X[..., 2] > 0.5)
    X, y = (array[np.linalg.matrix_rank(X) == 3] for array in (X, y))
    fit = glm_on(backend, X, y, "binomial", link)
    assert_equal(
        fit.status == Status.SEPARATED, [vanishing_rows(*model, "binomial").any() for model in zip(X, y, strict=True)]
    )
    unfinished = np.flatnonzero(fit.status == Status.NOT_CONVERGED)
    assert 0 < len(unfinished) < len(y) / 10
    for i in unfinished:
        assert fit.stderr[i].max() > 1e15
        assert newton_decrement(X[i], y[i], fit.coef[i], "binomial", link) < 1e-8
