"""Dependent columns are found and reported, and always the same one is dropped."""

import numpy as np
import pytest

from gpuaurora import Status
from tests.checks import assert_close, assert_digits, assert_equal
from tests.fitting import fit_on, with_ones
from tests.oracles import exact_fit

pytestmark = pytest.mark.parametrize("method", ["qr", "cholesky"])
K, Y = np.arange(4.0), [1, 2, 2, 4]


def test_a_doubled_column_alone_or_in_a_batch(backend, method):
    X = with_ones(K, 2 * K)
    alone = fit_on(backend, X, Y, method=method)
    batch = fit_on(backend, [with_ones(K, K**2), X], Y, method=method)
    shared = fit_on(backend, X, [K, Y], method=method)
    assert batch.status[0] == Status.OK
    for fit in (alone, batch[1], shared[1]):
        assert fit.status == Status.RANK_DEFICIENT
        assert_digits(fit.coef, [0.9, 0.9, 0])
        assert_close(fit.rss, 0.7)
        assert (fit.rank, fit.df_resid) == (2, 2)
        assert_equal(fit.aliased, [False, False, True])


def test_a_redundant_dummy_gets_no_pvalue(backend, method):
    g = np.repeat([0.0, 1.0], 3)
    fit = fit_on(backend, with_ones(g, 1 - g), [9, 10, 11, 9, 11, 10], method=method)
    assert_equal(fit.coef, [10, 0, 0])
    assert_close(fit.stderr, np.sqrt([1 / 3, 2 / 3, np.nan]))
    assert_close(fit.pvalue[1:], [1, np.nan])


def test_a_design_of_zeros(backend, method):
    fit = fit_on(backend, np.zeros((3, 2)), [1, 2, 2], method=method)
    assert (fit.status, fit.rank, fit.df_resid) == (Status.RANK_DEFICIENT, 0, 3)
    assert_equal(fit.coef, [0, 0])
    assert_close(fit.rss, 9)


@pytest.mark.parametrize("kind", ["multiple", "sum"])
def test_rounding_does_not_pick_the_column(backend, method, kind):
    rng = np.random.default_rng(0)
    x, z, y = rng.normal(size=(3, 16))
    X = with_ones(x, 3 * x) if kind == "multiple" else with_ones(x, z, x + z)
    orders = np.array([rng.permutation(16) for _ in range(50)])
    fit, want = fit_on(backend, X[orders], y[orders], method=method), exact_fit(X[:, :-1], y)
    assert_equal(fit.status, Status.RANK_DEFICIENT)
    assert_digits(fit.coef, np.tile([*want.coef, 0], (50, 1)))
    assert_close(fit.stderr, np.tile([*want.stderr, np.nan], (50, 1)))
