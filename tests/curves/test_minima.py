"""OK means a minimum, from near starts and from far ones, in any units."""

import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from scipy import optimize

import gpuaurora as ga
from bench.catalogue.curves import biexponentials, logistics, spots
from tests.checks import assert_close, assert_equal
from tests.curves.fitting import START, decay, decays, fit_on

OK, DEFICIENT, STOPPED = ga.Status.OK, ga.Status.RANK_DEFICIENT, ga.Status.NOT_CONVERGED


def rss(model, x, y, coef):
    with np.errstate(all="ignore"):
        return ((y - model(x, *np.moveaxis(coef, -1, 0)[..., None])) ** 2).sum(axis=-1)


@pytest.mark.sampled
@pytest.mark.parametrize(("problems", "noise"), [(logistics, 10), (biexponentials, 0.02), (spots, 15)])
def test_noisy_fits_are_minima_and_as_low_as_scipys(host, problems, noise):
    model, x, y, p0 = problems(200, noise=noise)
    fit = fit_on(host, x, y, p0, model)
    with warnings.catch_warnings(action="ignore"):
        theirs = np.array([optimize.curve_fit(model, x, *own, maxfev=9999)[0] for own in zip(y, p0, strict=True)])
    assert (rss(model, x, y, fit.coef) <= rss(model, x, y, theirs) * (1 + 1e-7)).mean() >= 0.99
    good, y = fit[fit.status == OK], y[fit.status == OK]
    assert len(good) >= 180
    axes = np.linalg.cholesky(good.cov).swapaxes(1, 2)
    steps = 1e-4 * np.random.default_rng(0).standard_normal((30, len(y), 1, p0.shape[1])) @ axes
    assert (rss(model, x, y, good.coef + steps[:, :, 0]) >= good.rss * (1 - 1e-13)).all()


@pytest.mark.parametrize(
    ("model", "x", "truth", "start"),
    [
        # A narrow, curved valley; a parameter that a first step would strand; a peak that is far off; overflow.
        (lambda x, a, b, c: a * np.exp(b / (x + c)), np.arange(50, 130, 5), [0.006, 6000, 350], [1, 3e5, 2e4]),
        (
            lambda x, c, a, b, k, m: c + a * np.exp(-k * x) + b * np.exp(-m * x),
            np.arange(0, 330, 10),
            [0.4, 2, -1.5, 0.013, 0.022],
            [50, 150, -100, 1, 2],
        ),
        (
            lambda x, a, s, m: a / s * np.exp(-(((x - m) / s) ** 2) / 2),
            np.arange(400, 500, 3),
            [1.5, 4, 450],
            [1, 10, 490],
        ),
        (lambda x, a, b: a * (1 - np.exp(-b * x)), np.arange(1, 11), [200, 0.5], [1, 1]),
        (lambda x, a, b: a * np.exp(b * x), np.arange(0, 100, 5), [2, 0.1], [1e-3, -0.01]),
        (lambda x, a, b: a * np.log(x - b), np.arange(1, 11), [2, 0.99], [1, -20]),
    ],
)
def test_far_starts_reach_the_truth(model, x, truth, start):
    fit = ga.curve_fit(model, x, model(x, *truth), start)
    assert fit.status == OK
    assert_close(np.sort(abs(fit.coef)), np.sort(np.abs(truth)), 1e-8)


@pytest.mark.parametrize(("of_t", "of_y"), [(2.0**-40, 2.0**70), (1e9, 1e-12), (1e-7, 1e90), (1e5, 1e-90)])
def test_units_change_nothing_else(backend, of_t, of_y):
    (t, y, _), units = decays(), np.array([of_y, 1 / of_t, of_y])
    fit, want = fit_on(backend, t * of_t, y * of_y, START * units), fit_on(backend, t, y)
    assert_equal([fit.status, fit.n_iter], [want.status, want.n_iter])
    assert_close(fit.coef / units, want.coef, 1e-11)
    assert_close(fit.stderr / units, want.stderr, 1e-11)


def test_starts_with_no_slope_in_some_parameter_are_left(backend):
    t, y, _ = decays(1)
    fit = fit_on(backend, t, y.repeat(4, axis=0), [START, [0, 1, 0], [1e9, 1, 0], [1e-9, 3, 1e4]])
    assert not fit.status.any()
    assert_close(fit.coef, fit.coef[[0] * 4], 1e-7)


def test_a_saddle_or_a_maximum_is_not_taken_for_a_minimum(host):
    t = np.linspace(0, 1, 20)
    y = np.cos(2 * t) + 0.01 * np.sin(50 * t)
    bounds = [[-9, -9], [-9, 0], [-9, -9]], [[9, 9], [9, 9], [9, 0]]
    fit = fit_on(host, t, y, [y.mean(), 0], lambda t, a, w: a * np.cos(w * t), bounds=bounds)
    assert not fit.status.any()
    assert_close(fit.coef, [[1, 2], [1, 2], [1, -2]], 0.01)
    fit = ga.curve_fit(lambda t, a, b: a * b * t + a - b, t, np.ones(20) * (t - t.mean()), [0, 0], on_status="ignore")
    assert fit.status != OK or fit.rss < 1e-20


TIMES = np.linspace(0, 5, 20)
NOISE = np.random.default_rng(0).normal(0, 0.05, 20)


def stretched(t, a, k):
    return a * np.exp(-((k * t) ** 3))


@pytest.mark.parametrize(
    ("model", "start"),
    [
        (lambda t, a, k: a * (1 - np.exp(-k * t)), [0, 0]),
        (lambda t, a, k: a * np.exp(-np.maximum(0, k) * t), [1, 0]),
        (lambda t, a, k: a + k**3 * t, [0, 0]),
    ],
)
def test_a_bound_that_no_slope_presses_on_is_not_taken_for_a_minimum(model, start):
    fit = ga.curve_fit(model, TIMES, model(TIMES, 3, 1) + NOISE, start, bounds=(0, np.inf), on_status="ignore")
    assert (fit.status, fit.coef[1], fit.aliased[1]) == (DEFICIENT, 0, True)


def test_a_bound_without_slope_is_reached_only_if_it_is_the_minimum(host):
    y = np.stack([stretched(TIMES, 3, 0.3), 1 + TIMES / 10]) + NOISE
    fit = fit_on(host, TIMES, y, np.array([[3, 5], [1, 2], [1, 5], [3, 0.2]])[:, None], stretched, bounds=(0, np.inf))
    assert not fit.status.any()
    assert_close(fit.coef, [[optimize.curve_fit(stretched, TIMES, y[0], [3, 0.3])[0], [y[1].mean(), 0]]] * 4, 1e-6)


@pytest.mark.parametrize(
    ("model", "bounds", "end"),
    [
        (lambda t, a, k: a + np.sqrt(k * t), (0, np.inf), 0),
        (lambda t, a, k: a + (2 - k) ** 0.3 * t, (0, 2), 2),
        (lambda t, a, k: a + k**2 * t, (0, np.inf), 0),
    ],
)
def test_a_minimum_at_a_bound_is_ok_whatever_the_slope_there(model, bounds, end):
    y = np.stack([1 - TIMES / 10, model(TIMES, 1, 0.5)]) + NOISE
    fit = ga.curve_fit(model, TIMES, y, [1, 1], bounds=bounds)
    assert_equal(fit.at_bound, [[False, True], [False, False]])
    assert_close([fit.coef[0], fit.stderr[0]], [[y[0].mean(), end], [y[0].std(ddof=1) / 20**0.5, np.nan]], 1e-9)
    assert_equal(ga.lr_test(fit, ga.lstsq(np.ones((20, 1)), y)).df, [1, 1])


def test_the_manuals_choice_among_starts_passes_over_one_that_failed():
    t, y, _ = decays(200)
    tries = ga.curve_fit(decay, t, y, [[[1, -1e4, 0]], [START]], on_status="ignore")
    (choice,) = re.findall("best = (.*)", (Path(__file__).parents[2] / "docs" / "curves.md").read_text())
    assert np.isnan(tries.rss[0]).all()
    assert_equal(eval(choice, {"np": np, "tries": tries}).coef, tries.coef[1])


def test_parameters_that_the_data_do_not_determine_have_no_standard_errors(backend):
    t, y, _ = decays(3)
    fit = fit_on(backend, np.stack([t, 0 * t + 1, 0 * t]), y)
    assert fit.status.tolist() == [OK, DEFICIENT, DEFICIENT]
    assert_equal(fit.aliased, [[0, 0, 0], [1, 1, 1], [1, 1, 1]])
    assert_equal(np.isnan(fit.stderr), fit.aliased)
    assert_close(fit.rss[1:], y[1:].var(axis=1) * 23, 1e-12)


def test_a_redundant_pair_leaves_the_other_standard_errors():
    t, y, _ = decays()
    fit = ga.curve_fit(lambda t, a, b, k, c: decay(t, a * b, k, c), t, y, [1, 2, 1, 0], on_status="ignore")
    assert (fit.status == DEFICIENT).all()
    assert np.isnan(fit.stderr[:, :2]).all()
    assert_close(fit.stderr[:, 2:], ga.curve_fit(decay, t, y, START).stderr[:, 1:], 1e-6)


def test_a_curve_without_a_finite_minimum_is_not_ok(backend):
    t, *_ = decays()
    wiggle = 0.01 * (-1) ** np.arange(23)
    fit = fit_on(
        backend, t, np.stack([1 + 3 * (t == 0) + wiggle, 9 - t]), max_iter=80
    )  # the rate tends to infinity, and to 0
    assert fit.status[0] in (DEFICIENT, STOPPED)
    assert fit.status[1] != OK


def test_the_limit_on_steps_gives_the_best_point_so_far(backend):
    t, y, _ = decays()
    fit = fit_on(backend, t, y, max_iter=2)
    assert_equal([fit.status, fit.n_iter], np.tile([[STOPPED], [2]], 5))
    assert_close(fit.rss, rss(decay, t, y, fit.coef))
    assert (fit.rss < rss(decay, t, y, START)).all()


def test_tol_bounds_the_error_in_standard_errors():
    t, y, _ = decays(50)
    rough, exact = (ga.curve_fit(decay, t, y, START, tol=tol) for tol in (0.1, 0))
    assert (abs(rough.coef - exact.coef) < 0.1 * exact.stderr).all()
    assert rough.n_iter.sum() < exact.n_iter.sum()
