"""What must hold of any `lstsq` when its columns are reordered or dependent, and its weights scaled or whole."""

import numpy as np
import pytest

from gpuaurora import Status
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit
from tests.drawing import seeds
from tests.fitting import conditioned, fit_on
from tests.oracles import exact_fit, fractions

pytestmark = [pytest.mark.parametrize("seed", seeds(2)), pytest.mark.parametrize("method", ["qr", "cholesky"])]


def random_batch(seed):
    """Twelve models of any condition up to 1e9, with whole weights."""
    rng = np.random.default_rng(seed)
    n = rng.integers(33, 200)
    X = np.array([conditioned(rng, n, 6, 10 ** rng.uniform(0, 9)) for _ in range(12)])
    return rng, X, rng.normal(size=(12, n)), rng.integers(0, 4, (12, n)).astype(float)


def test_the_order_of_rows_and_columns_does_not_matter(backend, method, seed):
    rng, X, y, weights = random_batch(seed)
    rows, columns = rng.permutation(y.shape[1]), rng.permutation(6)
    shuffled = fit_on(backend, X[:, rows][..., columns], y[:, rows], weights[:, rows], method=method)
    assert_equal(shuffled.status, Status.OK)
    assert_digits(shuffled.coef, fit_on(backend, X, y, weights, method=method).coef[:, columns])


def test_powers_of_two_pass_through(backend, method, seed):
    rng, X, y, weights = random_batch(seed)
    of_X, of_y, of_weights = (rng.integers(-450, 450, (12, size)) for size in (6, 1, 1))
    scaled = fit_on(
        backend, np.ldexp(X, of_X[:, None]), np.ldexp(y, of_y), np.ldexp(weights, of_weights), method=method
    )
    fit = fit_on(backend, X, y, weights, method=method)
    assert_equal(scaled.status, Status.OK)
    assert_digits(np.ldexp(scaled.coef, of_X - of_y), fit.coef)
    assert_same_fit(scaled, fit, ["statistic", "r2", "condition", "nobs"], 1e-5)
    assert_close(scaled.loglik, fit.loglik - fit.nobs * of_y[:, 0] * np.log(2), 1e-10)


def test_whole_weights_repeat_rows(backend, method, seed):
    _, X, y, weights = random_batch(seed)
    rows = np.arange(y.shape[1]).repeat(weights[0].astype(int))
    weighted = fit_on(backend, X, y, weights[0], method=method)
    assert_same_fit(fit_on(backend, X[:, rows], y[:, rows], method=method), weighted, ["coef", "rss"], 1e-13)


def first_independent(X):
    """The columns that those before them do not span, by exact elimination."""
    left, kept = fractions(X), []
    for j in range(X.shape[1]):
        if len(rows := np.flatnonzero(left[:, j])):
            left = left - np.outer(left[:, j], left[rows[0]] / left[rows[0], j])
            kept.append(j)
    return kept


def test_random_dependences_keep_the_first_independent_columns(backend, method, seed):
    rng = np.random.default_rng(seed)
    X = rng.integers(-9, 10, (12, 40, 4)) @ rng.choice([0.0, 0, 1, -2], (12, 4, 6))
    X, y = np.ldexp(X, rng.integers(-40, 40, (12, 1, 6))), rng.normal(size=(12, 40))
    fit = fit_on(backend, X, y, method=method)
    for i in range(12):
        kept = first_independent(X[i])
        assert_equal(np.flatnonzero(~fit.aliased[i]), kept)
        assert_digits(fit.coef[i, kept], exact_fit(X[i][:, kept], y[i]).coef)
