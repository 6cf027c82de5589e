"""Properties at the sizes that people run: a million models, and ten million rows."""

import numpy as np
import pytest

import gpuaurora as ga
from tests.checks import assert_close, assert_equal
from tests.conftest import CPU, GPU

MODELS, ROWS = 10**6 + 3, 10**7 + 6

pytestmark = pytest.mark.parametrize(
    "backend", [CPU] + [GPU] * (GPU.name == "cuda"), indirect=True, ids=lambda b: b.name
)


def with_known_answer(rng, shape, coef):
    """Whole numbers. Each row comes twice, with opposite errors, so `coef` is the exact solution."""
    *batch, n, p = shape
    X = rng.integers(-99, 100, (*batch, n // 2, p), np.int16).astype(float).repeat(2, axis=-2)
    X[..., 0] = 1
    errors = rng.integers(1, 50, (*batch, n // 2, 1), np.int16) * np.array([1.0, -1.0])
    errors = errors.reshape(*batch, n)
    return X, np.einsum("...np,...p->...n", X, coef) + errors, errors


def test_a_million_models_with_bad_ones_among_them(backend):
    rng = np.random.default_rng(0)
    coef = rng.integers(1, 1000, (MODELS, 3)).astype(float)
    X, y, errors = with_known_answer(rng, (MODELS, 12, 3), coef)
    status = rng.choice(np.array([0, 1, 3]), MODELS, p=[0.98, 0.01, 0.01])
    X[status == 1, :, 2], y[status == 3, 5] = X[status == 1, :, 1], np.nan
    fit = ga.lstsq(X, y, on_status="ignore")
    assert_equal(fit.status, status)
    assert_equal(fit.coef[status == 0], coef[status == 0])
    assert_close(fit.rss[status == 0], (errors[status == 0] ** 2).sum(axis=1), 1e-15)
    some = rng.integers(0, MODELS, 1001)
    assert_equal(ga.lstsq(X[some], y[some], on_status="ignore").stderr, fit.stderr[some])


def test_a_million_generalised_models(backend):
    """With two arms, Poisson's estimates are the logarithms of their means."""
    y, X = np.random.default_rng(1).integers(1, 30, (MODELS, 2, 4)), np.c_[np.ones(8), np.arange(8) // 4]
    fit, sums = ga.glm(X, y.reshape(MODELS, 8), "poisson"), y.sum(axis=2)
    assert_close(fit.coef.cumsum(axis=1), np.log(sums / 4), 0, 1e-8)
    assert_close(fit.stderr[:, 1], np.sqrt((1 / sums).sum(axis=1)), 1e-7)


@pytest.fixture(scope="module")
def table():
    return with_known_answer(np.random.default_rng(2), (ROWS, 3), np.array([1.7e9, -3, 5]))


def test_one_model_of_ten_million_rows(backend, table):
    X, y, errors = table
    fit = ga.lstsq(X, y)
    assert_equal(fit.coef, [1.7e9, -3, 5])
    assert_close(fit.stderr, np.sqrt(np.linalg.inv(X.T @ X).diagonal() * (errors @ errors) / (ROWS - 3)), 1e-12)


def test_ten_million_rows_in_uneven_groups(backend, table):
    X, y, errors = table
    labels = (np.random.default_rng(3).random(ROWS // 2) ** 3 * 50_000).astype(np.int32).repeat(2)
    fit = ga.lstsq(X, y, over=ga.Groups(labels))
    assert_equal(fit.coef, np.tile([1.7e9, -3, 5], (50_000, 1)))
    assert_equal(fit.nobs, np.bincount(labels))
    assert_close(fit.rss, np.bincount(labels, errors**2), 1e-14)


@pytest.mark.parametrize("window", [40, 400, None])
def test_a_million_windows(backend, table, window):
    X, y, errors = (array[: MODELS + 1] for array in table)
    fit = ga.lstsq(X, y, over=ga.Rolling(window), keep=("coef", "rss"), on_status="ignore")
    ends, squares = np.arange(402, MODELS + 2, 2), np.append(0, (errors**2).cumsum())
    assert_close(fit.coef[ends - 1], np.tile([1.7e9, -3, 5], (len(ends), 1)), 2.3e-16)
    assert_close(fit.rss[ends - 1], squares[ends] - squares[ends - window if window else 0], 1e-13)
