"""By default `smooth` follows the cycles of a series, however long it is and however it is padded."""

import dask.array as da
import numpy as np
import pytest
import scipy.stats

import gpuaurora as ga
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.execution.test_memory_and_chunks import limit_scratch
from tests.fitting import OnHost
from tests.pspline.helpers import dense_fit, series, smooth_on

FIELDS = ga.SmoothFit.field_names()


def error(fit, truth):
    return np.sqrt(np.mean((fit.fitted - truth) ** 2, axis=-1))


@pytest.mark.parametrize("lam", ["auto", "reml", "gcv"])
def test_twenty_seasons(backend, lam):
    t = np.arange(460) / 23
    truth = 0.5 + 0.2 * np.sin(2 * np.pi * t)
    y = truth + 0.02 * np.random.default_rng(0).normal(size=460)
    fit = smooth_on(backend, t, y, lam=lam)
    assert fit.status == ga.Status.OK
    assert error(fit, truth) < 0.012
    assert_equal(smooth_on(backend, t, y, lam=float(fit.lam)).fitted, fit.fitted)


@pytest.mark.parametrize(("n", "gaps"), [(120, 0), (365, 0.25), (800, 0)])
def test_cycles_of_any_length_in_noise(backend, n, gaps):
    """A line would be off by 0.71. REML alone gives one for several of these."""
    period, noise = np.array([(7, 0.01), (7, 0.3), (12, 0.1), (12, 0.5), (23, 0.6), (52, 0.01), (52, 0.8), (n, 1)]).T
    rng, t = np.random.default_rng(n), np.arange(n)
    truth = np.sin(2 * np.pi * (t / period[:, None] + rng.random((8, 1)))) + t / n
    y = np.where(rng.random((8, n)) < gaps, np.nan, truth + noise[:, None] * rng.normal(size=(8, n)))
    fit = smooth_on(backend, t, y)
    assert_equal(fit.status, ga.Status.OK)
    assert (error(fit, truth) < np.minimum(0.1 + 0.8 * noise, 0.4)).all(), error(fit, truth)


@pytest.mark.parametrize(("n", "most"), [(20, 0.15), (40, 0.15), (80, 0.15), (240, 0.15), (480, 0.25)])
def test_quarterly_seasons(backend, n, most):
    """A line would be off by 0.71."""
    rng, t = np.random.default_rng(n), np.arange(n)
    truth = np.sin(np.pi * t / 2 + rng.uniform(0, 7, (5, 1))) + t / n
    fit = smooth_on(backend, t, truth + 0.05 * rng.normal(size=(5, n)))
    assert_equal(fit.status, ga.Status.OK)
    assert (error(fit, truth) < most).all(), error(fit, truth)


@pytest.mark.parametrize("n", [20, 60])
def test_noise_is_seldom_taken_for_a_short_cycle(n):
    t = np.arange(n)
    y = np.sin(2 * np.pi * t / 12) + 0.3 * np.random.default_rng(0).normal(size=(1000, n))
    assert (ga.smooth(t, y).edf > 2 * n / 3).mean() < 0.02


@pytest.mark.parametrize(("n", "size", "noise"), [(5, 0, 1), (6, 1, 0.05), (8, 1, 0.05), (8, 1, 0.3), (12, 1, 0.05)])
def test_the_bands_of_short_series_cover_the_truth(n, size, noise):
    """REML alone interpolates up to all of these, and its bands then have no width."""
    t = np.linspace(0, 1, n)
    truth = size * np.sin(6 * t)
    fit = ga.smooth(t, truth + noise * np.random.default_rng(0).normal(size=(400, n)))
    band = scipy.stats.t.ppf(0.975, np.maximum(fit.nobs - fit.edf, 1))[:, None] * fit.stderr(t)
    assert (fit.nobs - fit.edf > 0.1).all()
    assert (abs(fit.fitted - truth) < band).mean() > 0.9
    assert error(fit, truth).mean() < 1.3 * noise


@pytest.mark.parametrize("x_batch", [(), (5,)])
def test_bends_that_the_default_knots_cannot_follow_are_marked(backend, x_batch):
    rng = np.random.default_rng(0)
    x = rng.permutation(np.append(np.arange(200.0), 1e5))
    wave, weights = np.sin(x / 8), np.ones((5, 201))
    y = np.array([wave, wave, wave, 0 * x, x]) + np.c_[[0.1, 0.1, 0.1, 0.1, 0]] * rng.normal(size=(5, 201))
    y[1, x % 2 == 1], weights[2, x.argmax()] = np.nan, 0
    fit = smooth_on(backend, np.tile(x, (*x_batch, 1)), y, weights=weights)
    assert_equal(fit.status, [ga.Status.NOT_CONVERGED] * 2 + [ga.Status.OK] * 3)
    assert_close(fit.fitted[2, x < 200], wave[x < 200], 0, 0.2)
    assert_equal(smooth_on(backend, x, y, n_basis=240).status, ga.Status.OK)
    with pytest.warns(ga.FitWarning, match="1 NOT_CONVERGED"):
        ga.smooth(x, y[0])


def test_replicates_are_no_crowd(backend):
    x = np.repeat(np.arange(6.0), 50)
    y = np.sin(x) + np.sort(np.random.default_rng(0).normal(size=(6, 50))).ravel()
    assert smooth_on(backend, x, y).status == ga.Status.OK


def test_the_default_is_reml_unless_that_misses_a_cycle(backend):
    rng, t = np.random.default_rng(1), np.arange(120)
    y = np.sin(t * rng.uniform(0, 0.2, (60, 1))) * rng.uniform(0, 3, (60, 1)) + rng.normal(size=(60, 120))
    y[0] = np.sin(2 * np.pi * t / 7) + 0.3 * rng.normal(size=120)
    fit, reml = smooth_on(backend, t, y), smooth_on(backend, t, y, lam="reml")
    assert_equal(fit.lam[1:], reml.lam[1:])
    lams = np.exp(np.arange(-8.0, 20, 0.5))
    fits = [dense_fit(t, y[0], lam, k=120) for lam in lams]
    assert reml.edf[0] < 3
    assert dense_fit(t, y[0], reml.lam[0], k=120).reml <= min(each.reml for each in fits) + 1e-6
    assert abs(np.log(fit.lam[0] / lams[np.argmin([each.gcv for each in fits])])) < 1
    assert_same_fit(OnHost(backend, fit.raw[0]), smooth_on(backend, t, y[0]), FIELDS)


@pytest.mark.parametrize(
    ("n", "order", "count"),
    [(0, 2, 20), (20, 2, 20), (21, 2, 30), (400, 2, 240), (401, 2, 320), (10**7, 2, 10**5), (10**4, 4, 1000)],
)
def test_the_default_basis_follows_from_the_shape(n, order, count):
    lazy = da.zeros((2, n), chunks=-1)
    for lam in "auto", 1.0:
        assert ga.smooth(lazy[0], lazy, lam=lam, order=order).coef.shape == (2, count)


@pytest.mark.parametrize("padding", ["a NaN in x", "a weight of 0"])
def test_padding_many_times_the_length_hardly_moves_the_curve(backend, padding):
    x, y, _ = series((3,), 50)
    pad = np.full(400, np.nan if "NaN" in padding else 1e6)
    weights = None if "NaN" in padding else np.arange(450) < 50
    fit = smooth_on(backend, np.append(x, pad), np.pad(y, ((0, 0), (0, 400))), weights=weights)
    assert_close(fit.fitted[:, :50], smooth_on(backend, x, y).fitted, 0, 0.03)  # the noise is 0.2


@pytest.mark.parametrize("lam", [2.0, "auto"])
@pytest.mark.parametrize("far", [0, 1e300, -np.inf, np.nan])
@pytest.mark.parametrize(("x_batch", "w_batch"), [((), ()), ((), (2,)), ((2,), ()), ((2,), (2,))])
def test_a_row_of_weight_zero_does_not_move_the_knots(backend, x_batch, w_batch, far, lam):
    x, y, w = series((2,), 32)
    x, w = np.tile(2000 + 2 * x, (*x_batch, 1)), w if w_batch else w[0]
    want = smooth_on(backend, x, y, weights=w, lam=lam)
    x, y, w = (np.insert(values, 7, pad, axis=-1) for values, pad in ((x, far), (y, 5), (w, 0)))
    fit = smooth_on(backend, x, y, weights=w, lam=lam)
    assert_equal(fit.status, ga.Status.OK)
    assert_equal(fit.knots, want.knots)
    assert_close(np.delete(fit.fitted, 7, axis=-1), want.fitted, 0, 1e-7)


def masked(n):
    """Series on one x, whose weights of 0 cover neither end, either, both, or everything."""
    x, y, w = series((2, 4), n, 0.1)
    w[0, 1, :5] = w[0, 2, -3:] = w[1, 0, :5] = w[1, 1, : n // 2] = w[1, 1, -1] = w[1, 2] = w[1, 3, 9] = 0
    y[1, 0] *= 1e100
    y[0, 0, :4] = np.nan
    order = np.random.default_rng(0).permutation(n)
    return x[order], y[..., order], w[..., order]


@pytest.mark.parametrize("lam", [2.0, "auto"])
def test_masked_ends_are_filled_and_each_series_keeps_its_bits(backend, lam, monkeypatch):
    x, y, w = masked(40)
    fit = smooth_on(backend, x, y, weights=w, lam=lam)
    assert fit.status[1, 2] == ga.Status.TOO_FEW_ROWS
    for i in set(np.ndindex(2, 4)) - {(1, 2)}:
        want = dense_fit(x, y[i], fit.lam[i], w[i], k=40).fitted
        assert_close(fit.fitted[i], want, 0, 1e-9 * abs(want).max())
        assert_same_fit(OnHost(backend, fit.raw[i]), smooth_on(backend, x, y[i], weights=w[i], lam=lam), FIELDS)
    kept = smooth_on(backend, x, y, weights=w, lam=lam, keep=("coef", "knots"))
    assert_close(kept.predict(x)[0], fit.fitted[0], 0, 1e-11)
    blocks = (da.from_array(values, (1, 3, 25)) for values in (y, w))
    assert_equal(ga.smooth(x, next(blocks), weights=next(blocks), lam=lam).fitted.compute(), fit.fitted)
    limit_scratch(monkeypatch, backend, 300)
    assert_same_fit(smooth_on(backend, x, y, weights=w, lam=lam), fit, FIELDS)


def test_masked_ends_of_series_that_are_read_in_row_chunks(backend, monkeypatch):
    x, y, w = masked(2100)
    whole = smooth_on(backend, x, y, weights=w, n_basis=8, lam=2.0)
    monkeypatch.setattr(backend.engine, "series_chunk", 1024)
    fit = ga.smooth(x, y, weights=w, n_basis=8, lam=2.0, on_status="ignore")
    assert_equal(fit.knots, whole.knots)
    assert_close(fit.fitted, whole.fitted, 1e-9)
    assert_equal(ga.smooth(x, y[1, 1], weights=w[1, 1], n_basis=8, lam=2.0).fitted, fit.fitted[1, 1])
