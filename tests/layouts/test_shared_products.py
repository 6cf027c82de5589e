"""Windows and scans start from products that their models share. They must stay exact and independent."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal


def problem(seed, n, p):
    """Columns off centre and in any unit, with one that hardly matters; the intercept is not always first."""
    rng = np.random.default_rng(seed)
    X = (rng.standard_normal((n, p)) + rng.uniform(0, 20, p)) * 10 ** rng.uniform(-3, 3, p)
    X[:, [0, 0, p - 1, 0][seed % 4]] = 1 if seed % 4 < 3 else rng.random(n)
    y = X[:, :-1] @ (1 / abs(X[:, :-1]).max(axis=0)) + rng.standard_normal(n) * 10 ** rng.uniform(-4, 0)
    return rng, X, y, rng.uniform(0.1, 3, n) * (rng.random(n) > 0.1) if seed % 2 else None


def assert_as_by_qr(fit, X, y, weights):
    """Two correct roundings of one exact solution differ by at most an ulp."""
    want = ga.lstsq(X, y, weights=weights, nan_policy="omit", method="qr", device="numpy", on_status="ignore")
    assert_equal(fit.status, want.status)
    assert_equal(fit.nobs, want.nobs)
    assert_close(fit.coef, want.coef, 2.3e-16)
    for name in ("stderr", "rss", "r2", "loglik", "cov_unscaled"):
        scale = abs(getattr(want, name)).max() if name in ("r2", "cov_unscaled") else 0
        assert_close(getattr(fit, name), getattr(want, name), 1e-10, 1e-13 * scale)


@pytest.mark.parametrize(
    ("seed", "p", "window"), [(0, 2, 9), (1, 3, 25), (2, 4, 61), (3, 5, 97), (4, 11, 400), (5, 3, 997)]
)
def test_every_window_is_exact(backend, seed, p, window):
    _, X, y, weights = problem(seed, window + 300, p)
    y[::17] = np.nan
    options = {"weights": weights, "nan_policy": "omit", "on_status": "ignore"}
    fit = ga.lstsq(X, y, over=ga.Rolling(window, 1), **options)[window - 1 :]
    rows = np.arange(301)[:, None] + np.arange(window)
    assert_as_by_qr(fit, X[rows], y[rows], None if weights is None else weights[rows])


@pytest.mark.parametrize("window", [20, 70, None])
def test_a_window_has_the_same_bits_whatever_the_chunks_and_the_rows_outside_it(backend, window, monkeypatch):
    rng, X, y, weights = problem(1, 900, 3)
    labels = rng.integers(0, 3, 900).astype(float)
    labels[::50] = np.nan

    def fields():
        over = ga.Rolling(window, 5, labels)
        fit = ga.lstsq(X, np.stack([y, y * y]), weights=weights, over=over, on_status="ignore")
        return np.concatenate([fit.coef, fit.stderr, fit.nobs[..., None]], axis=-1)

    whole = fields()
    assert_equal(whole[:, ::50, -1], 0)
    monkeypatch.setattr(backend.engine, "scratch_size", 2**11)
    X[labels == 1] *= 1e30
    X[800:] = np.nan
    untouched = (labels != 1) & (np.arange(900) < 800)
    assert_equal(fields()[:, untouched], whole[:, untouched])


@pytest.mark.parametrize(
    ("seed", "n", "p"), [(0, 30, 1), (1, 90, 3), (2, 200, 8), (3, 1500, 4), (4, 300, 12), (5, 120, 40)]
)
def test_every_scanned_column_is_exact_and_independent_of_the_others(backend, seed, n, p):
    rng, X, y, weights = problem(seed, n, p + 1)
    X, columns = X[:, 1:] if seed % 4 == 2 else X[:, :-1], rng.standard_normal((200, n)) + rng.uniform(0, 50, (200, 1))
    columns[:40] += y * 10 ** rng.uniform(-1, 4, (40, 1))
    columns[20:120][rng.random((100, n)) < 0.2] = np.nan
    options = {"weights": weights, "nan_policy": "omit", "on_status": "ignore"}
    fit = ga.lstsq(X, y, over=ga.Scan(columns), **options)
    assert_as_by_qr(fit, np.concatenate([np.broadcast_to(X, (200, n, p)), columns[..., None]], axis=2), y, weights)
    for some in (np.s_[:1], np.s_[70:71], np.s_[115:126], np.s_[199:]):
        alone = ga.lstsq(X, y, over=ga.Scan(columns[some]), **options)
        assert_equal(alone.coef, fit.coef[some])
        assert_equal(alone.stderr, fit.stderr[some])


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
@pytest.mark.parametrize("outlier", [1, 1e6, 1e13])
def test_columns_of_the_largest_bytes_are_exact(backend, dtype, outlier):
    """Their products with a covariate of one sign are as large as the kernel's exact sums allow."""
    rng, X, y, _ = problem(0, 1100, 4)
    X[:, 1], X[::100, 2] = 1.99 + rng.random(1100) / 100, outlier * X[::100, 2]
    largest = np.iinfo(dtype).min or np.iinfo(dtype).max
    columns = (largest - np.sign(largest) * rng.integers(0, 2, (9, 1100))).astype(dtype)
    columns[5:, ::33] = 7
    fit = ga.lstsq(X, y, over=ga.Scan(columns, missing=7), nan_policy="omit")
    own = np.where(columns == 7, np.nan, columns)[..., None]
    assert_as_by_qr(fit, np.concatenate([np.broadcast_to(X, (9, 1100, 4)), own], axis=-1), y, None)
