"""REML and GCV find the lowest minimum of their criterion."""

import numpy as np
import pytest
import scipy.optimize

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.pspline.helpers import dense_fit, series, smooth_on

CRITERIA = ("reml", "gcv")
RHO = np.arange(-14, 20, 0.2)


def profile(x, y, criterion, rho=RHO, **options):
    return np.array([getattr(dense_fit(x, y, np.exp(point), **options), criterion) for point in rho])


def valleys(scores):
    return np.flatnonzero((scores[1:-1] < scores[:-2] - 1e-7) & (scores[1:-1] < scores[2:] - 1e-7)) + 1


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("order", [1, 2])
def test_lambda_is_the_minimiser(backend, criterion, order):
    x, y, w = series((3,), 100)
    fit = smooth_on(backend, x, y, weights=w, n_basis=20, lam=criterion.upper(), order=order)
    for i, rho in enumerate(np.log(fit.lam)):

        def slope(point, i=i):
            return np.diff(profile(x, y[i], criterion, [point - 1e-4, point + 1e-4], weights=w[i], order=order))[0]

        assert_close(rho, scipy.optimize.brentq(slope, rho - 0.2, rho + 0.2), 0, 1e-4)
    assert_equal(smooth_on(backend, x, y, weights=w, n_basis=20, lam=fit.lam, order=order).fitted, fit.fitted)


@pytest.mark.parametrize("criterion", CRITERIA)
def test_the_lower_of_two_local_minima_as_they_change_places(backend, criterion):
    """A slow wave, and a fast one that grows until it is worth fitting."""
    x = np.linspace(0, 1, 120)
    noise = 0.3 * np.random.default_rng(0).normal(size=120)
    sizes = np.linspace(0.25, 0.55, 13) if criterion == "reml" else np.linspace(0.134, 0.142, 13)
    y = np.sin(3 * x) + sizes[:, None] * np.sin(55 * x) + noise
    fit = smooth_on(backend, x, y, n_basis=30, lam=criterion)
    rho, winners = np.arange(-8, 8, 0.2), set()
    for values, lam in zip(y, fit.lam, strict=True):
        scores = profile(x, values, criterion, rho, k=30)
        assert profile(x, values, criterion, [np.log(lam)], k=30) <= scores.min() + 1e-7
        if len(found := valleys(scores)) > 1:
            winners.add("rough" if scores[found].argmin() == 0 else "smooth")
    assert winners == {"rough", "smooth"}


@pytest.mark.parametrize("criterion", CRITERIA)
def test_no_lambda_does_better_on_varied_series(backend, criterion):
    rng = np.random.default_rng(5)
    x = np.sort(rng.random((24, 40)) ** rng.uniform(1, 4, (24, 1)))
    y = np.sin(x * rng.uniform(0, 30, (24, 1))) + 10 ** rng.uniform(-3, 1, (24, 1)) * rng.normal(size=x.shape)
    y[rng.random(x.shape) < rng.uniform(0, 0.7, (24, 1))] = np.nan
    w = np.exp(rng.normal(size=x.shape) * rng.uniform(0, 2, (24, 1)))
    fit = smooth_on(backend, x, y, weights=w, n_basis=10, lam=criterion)
    assert_equal(fit.status, ga.Status.OK)
    for i in range(24):
        options = {"weights": w[i], "k": 10}
        best = profile(x[i], y[i], criterion, RHO[::2], **options).min()
        assert profile(x[i], y[i], criterion, [np.log(fit.lam[i])], **options) <= best + 1e-4


@pytest.mark.parametrize("criterion", CRITERIA)
def test_a_flat_criterion_gives_the_straight_line(backend, criterion):
    x = np.linspace(0, 1, 50)
    y = np.stack([0 * x, 7 + 0 * x, 1 - x, x + 0.1 * (-1) ** np.arange(50), x**2, x**2])
    y[4, 2:] = y[5, 3:] = np.nan  # with two or three points, the criteria do not depend on lambda
    fit = smooth_on(backend, x, y, lam=criterion)
    assert_equal(fit.status, ga.Status.OK)
    assert_close(fit.edf, 2, 1e-4)
    assert np.isfinite(fit.lam).all()
    assert_equal(fit.dispersion[[0, 1, 2, 4]], [0, 0, 0, np.nan])


@pytest.mark.parametrize("criterion", CRITERIA)
def test_data_without_noise_are_followed(backend, criterion):
    x = np.linspace(0, 1, 80)
    assert_close(smooth_on(backend, x, x**3, lam=criterion).fitted, x**3, 0, 1e-10)


@pytest.mark.parametrize("criterion", CRITERIA)
@pytest.mark.parametrize("level", [0, 1e6])
def test_a_row_pinned_by_a_huge_weight(backend, criterion, level):
    """Past 1e8 the pin is as good as exact, and more weight changes nothing until it hides the other rows."""
    x, y, _ = series((), 40, 0)
    options = {"lam": criterion, "n_basis": 20}
    w = np.ones((7, 40))
    w[:, 20] = [1, 1e8, 1e12, 1e16, 1e20, 1e24, 1e60]
    fit = smooth_on(backend, x, y + level, weights=w, **options)
    assert fit.status.tolist() == [ga.Status.OK] * 5 + [ga.Status.NOT_CONVERGED] * 2
    assert profile(x, y, criterion, np.log(fit.lam[1:2]), weights=w[1]) <= profile(x, y, criterion, weights=w[1]).min()
    want = dense_fit(x, y, fit.lam[1], w[1])
    assert_close(fit.lam[1:5], fit.lam[1], 1e-3)
    assert_close(fit.fitted[1:5] - level, np.tile(want.fitted, (4, 1)), 0, 1e-4)
    assert_close(fit.rss[1:5], want.rss, 1e-4)
    assert_close(smooth_on(backend, x, y + level, weights=w, lam=fit.lam, n_basis=20).rss[1:5], want.rss, 1e-4)
    for i in 0, 2:
        assert_equal(smooth_on(backend, x, y + level, weights=w[i], **options).coef, fit.coef[i])


@pytest.mark.parametrize("dtype", [np.float64, np.float32, bool])
def test_negligible_weights_and_those_of_gaps_do_not_hinder_the_search(backend, dtype):
    x, y, _ = series((2,))
    w = np.where(np.isnan(y), 1e30, np.where(np.arange(60) % 4, 1, 1e-300)).astype(dtype)
    fit = smooth_on(backend, x, y, weights=w, n_basis=20)
    assert_equal(fit.status, ga.Status.OK)
    options = {"weights": w[0].astype(float)}
    assert profile(x, y[0], "reml", np.log(fit.lam[:1]), **options) <= profile(x, y[0], "reml", **options).min()
