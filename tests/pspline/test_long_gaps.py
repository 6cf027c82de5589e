"""Across a very long gap, the default curve stays near the data, or the series is marked."""

import dask.array as da
import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.pspline.helpers import dense_fit, smooth_on

DAY = np.arange(400.0)


def seasons():
    """Cycles of 20 days that are seen at both ends, only at the first, only at the last, and throughout."""
    rng = np.random.default_rng(0)
    y = np.sin(2 * np.pi * DAY / 20 + rng.uniform(0, 7, (4, 1))) + 0.1 * rng.normal(size=(4, 400))
    y[0, 60:340] = y[1, 60:] = y[2, :340] = np.nan
    return y


def test_a_gap_of_many_cycles_is_filled_near_the_range_of_the_data(backend):
    y = seasons()
    fit = smooth_on(backend, DAY, y)
    assert_equal(fit.status, ga.Status.OK)
    assert abs(fit.fitted).max() < 2
    for i, seen in enumerate(~np.isnan(y)):
        plain = dense_fit(DAY, y[i], fit.lam[i], k=240)
        assert abs(plain.fitted).max() > 10 or seen.all()
        assert_close(fit.fitted[i, seen], plain.fitted[seen], 0, 1e-9)
        assert_close(fit.edf[i], plain.edf, 1e-8)
        assert_equal(smooth_on(backend, DAY, y[i]).fitted, fit.fitted[i])
    assert_equal(smooth_on(backend, DAY, y, lam=fit.lam).fitted, fit.fitted)


@pytest.mark.parametrize("power", [1, 2])
def test_a_trend_is_carried_across_a_gap_and_beyond_an_end(power):
    truth = ((DAY - 150) / 100) ** power
    y = truth + 1e-3 * np.random.default_rng(1).normal(size=400)
    y[60:240] = y[300 if power == 1 else 400 :] = np.nan
    assert_close(ga.smooth(DAY, y).fitted, truth, 0, 0.1)


@pytest.mark.parametrize("n", [40, 200])
@pytest.mark.parametrize("gap", [3, 30, 1e3, 1e5])
def test_clumps_far_apart_are_followed_or_marked(n, gap):
    rng, within = np.random.default_rng(2), np.tile(np.linspace(0, 1, n // 2), 2)
    x, truth = within + (1 + gap) * (np.arange(n) >= n // 2), np.sin(2 * np.pi * (within + rng.random((30, 1))))
    fit = ga.smooth(x, truth + 0.1 * rng.normal(size=(30, n)), on_status="ignore")
    ok = fit.status == ga.Status.OK
    assert ok.all() or gap > 3
    assert (np.sqrt(((fit.fitted - truth) ** 2).mean(1))[ok] < 0.1).all()
    assert (abs(fit.predict(np.linspace(1, 1 + gap, 50)))[ok] < 3).all()
    assert_equal(ga.smooth(x, x + 0.1 * rng.normal(size=n)).status, ga.Status.OK)


def test_a_series_that_is_read_in_row_chunks_is_marked_too(backend, monkeypatch):
    monkeypatch.setattr(backend.engine, "series_chunk", 1024)
    monkeypatch.setattr("gpuaurora._api.smooth._LONGEST_ROW_CHUNK", 1024)
    x = np.append(np.linspace(0, 1, 2099), 1e5)
    y = np.array([np.sin(20 * x), 0 * x]) + 0.1 * np.random.default_rng(3).normal(size=(2, 2100))
    assert_equal(ga.smooth(x, y, on_status="ignore").status, [ga.Status.NOT_CONVERGED, ga.Status.OK])
    if backend.name == "numpy":
        lazy = ga.smooth(x, da.from_array(y, (2, 700)), on_status="ignore")
        assert_equal(lazy.status.compute(), [ga.Status.NOT_CONVERGED, ga.Status.OK])
