"""Dates as predictors give the fits of their centred versions, and hard curves still converge."""

import numpy as np
import pytest
from scipy.optimize import least_squares

from gpuaurora import Status
from gpuaurora.families import Tweedie
from tests.checks import assert_close, assert_equal
from tests.glm.fitting import glm_on


@pytest.mark.parametrize("family", ["negative_binomial", Tweedie(1.5), "gaussian"], ids=["nb", "tweedie", "gaussian"])
def test_epoch_seconds_fit_as_well_as_seconds_from_the_start(backend, family):
    rng, t = np.random.default_rng(0), np.arange(20.0)
    y = rng.poisson(np.exp(1 + 0.05 * t) * rng.gamma(2, 0.5, (24, 20)))
    near, far = (glm_on(backend, np.c_[np.ones(20), t % 2, t + origin], y, family) for origin in (0, 1.7e9))
    assert_equal([near.status, far.status], Status.OK)
    assert_close(far.coef[:, 1:], near.coef[:, 1:], 1e-6, 1e-9)
    assert_close(far.deviance, near.deviance, 1e-7)


def test_a_separated_negative_binomial_in_calendar_years_keeps_its_finite_part(backend):
    t = np.array([0, 6, 2, 7, 1, 0, 7, 0, 6, 2, 6, 3, 7, 6.0])
    g, y = [0, 1, 0, 1, 0, 1, 0, 0, 1, 1, 1, 1, 1, 0], [0, 1, 0, 11, 0, 0, 15, 0, 12, 0, 10, 0, 8, 1]
    near, far = (glm_on(backend, np.c_[np.ones(14), x, g, x * x], y, "negative_binomial") for x in (t, t + 2010))
    assert_equal([near.status, far.status], Status.SEPARATED)
    assert_close([far.deviance, far.coef[2], far.stderr[2]], [near.deviance, near.coef[2], near.stderr[2]], 1e-5)


def test_a_decay_over_seven_decades_by_the_gaussian_with_a_log_link(backend):
    t = np.arange(30.0) - 15
    X = np.c_[np.ones(30), np.arange(30) % 2, t, t * t, t**3]
    y = np.exp(0.3 - 0.55 * t + 0.3 * np.random.default_rng(1).standard_normal(30))
    fit = glm_on(backend, X, y, "gaussian", "log")
    assert fit.status == Status.OK
    polished = least_squares(lambda b: np.exp(X @ b) - y, fit.coef, method="lm", xtol=1e-14, ftol=1e-14)
    assert_close(fit.deviance, 2 * polished.cost, 1e-9)


def test_squares_that_underflow_are_not_taken_for_an_exact_fit(backend):
    X, y = np.c_[np.ones(4), np.arange(4)], np.array([1, 2, 2, 4])
    assert glm_on(backend, X, y * 1e-200, "gaussian").status == Status.NOT_CONVERGED
    small, unit = (glm_on(backend, X, y, "gaussian", weights=np.full(4, w), cov_type="HC0") for w in (1e-170, 1.0))
    assert_close(small.stderr, unit.stderr, 1e-9)


def test_the_limit_under_separation_does_not_depend_on_the_units_of_y(backend):
    X, y = np.c_[np.ones(6), [0, 0, 0, 1, 1, 1]], np.array([[2, 3, 4, 0, 0, 0]]) * [[1], [1e-12]]
    fit = glm_on(backend, X, y, "quasipoisson")
    assert_equal(fit.status, Status.SEPARATED)
    assert_close(fit.stderr[:, 0], np.full(2, np.sqrt(1 / 54)), 1e-7)
