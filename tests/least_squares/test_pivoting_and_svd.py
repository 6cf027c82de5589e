"""The two pivot rules, the tolerance, and the solution of least norm."""

import numpy as np
import pytest
from scipy import linalg

from gpuaurora import Status, lstsq
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit
from tests.fitting import fit_on, problem, with_ones
from tests.oracles import exact_fit, exact_minimum_norm

MIXING = np.array([[1.0, 0, 2], [0, 1, -1]])


def deficient(units=1.0):
    """X of rank 2 whose dependence is exact, its two factors, and y."""
    rng = np.random.default_rng(0)
    basis, mixing = rng.integers(-50, 50, (40, 2)).astype(float), MIXING * units
    return basis @ mixing, basis, mixing, rng.normal(size=40)


@pytest.mark.parametrize("pivoting", ["order", "norm"])
def test_of_a_repeated_column_the_later_is_dropped(backend, pivoting):
    fit = fit_on(backend, with_ones([2, 3, 5, 7], [2, 3, 5, 7]), [1, 2, 4, 5], tol=1e-7, pivoting=pivoting)
    assert fit.rank == 2
    assert_equal(fit.aliased, [False, False, True])


def test_order_moves_aliased_columns_to_the_end(backend):
    X, y, _ = problem(batch=())
    X[:, 1] = 7
    fit, want = fit_on(backend, X, y), exact_fit(X[:, ::2], y)
    assert_equal(fit.pivot, [0, 2, 1])
    assert_digits(fit.coef, np.insert(want.coef, 1, 0))
    assert_close(fit.cov_unscaled, np.insert(np.insert(want.cov_unscaled, 1, np.nan, 0), 1, np.nan, 1))


def test_norm_pivoting_follows_lapack_after_a_tie_for_first(backend):
    X, y, _ = problem(p=6)
    fit = fit_on(backend, X * 10.0 ** np.arange(6), y, pivoting="norm")
    unit = X / np.linalg.norm(X, axis=1, keepdims=True) * [2, 1, 1, 1, 1, 1]
    assert_equal(fit.pivot, [linalg.qr(A, pivoting=True)[2] for A in unit])
    assert_same_fit(fit, fit_on(backend, X * 10.0 ** np.arange(6), y), ["coef", "stderr", "cov", "r2"], 1e-12)


@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_norm_pivoting_drops_the_smallest_residual_norm(backend, shared):
    z, y = np.random.default_rng(0).integers(-9, 10, (2, 40)).astype(float)
    X = with_ones(64 + z, z)
    fit = fit_on(backend, X if shared else [X, X], [y, -y], pivoting="norm")[0]
    assert fit.status == Status.RANK_DEFICIENT
    assert_equal(fit.pivot, [0, 2, 1])
    assert_digits(fit.coef, np.insert(exact_fit(X[:, ::2], y).coef, 1, 0))


@pytest.mark.parametrize("options", [{}, {"pivoting": "norm"}, {"method": "cholesky"}], ids=str)
@pytest.mark.parametrize("n", [40, 1000])
def test_tol_bounds_the_gap_at_any_length_and_unit(backend, options, n):
    X, y, _ = problem((3,), n)
    X[..., 2] = 1e20 * (X[..., 1] + np.c_[[1e-5, 1e-11, 1e-13]] * X[..., 2])
    assert_equal(fit_on(backend, X, y, **options).rank, [3, 3, 2])
    assert_equal(fit_on(backend, X, y, tol=1e-8, **options).rank, [3, 2, 2])
    assert_equal(fit_on(backend, X, y, tol=1e-3, **options).rank, [2, 2, 2])


def test_float32_rounding_does_not_hide_a_dependence(backend):
    X, y, _ = problem()
    X[..., 2] = 0.3 * X[..., 1] + 0.1
    X = X.astype(np.float32)
    assert_equal(fit_on(backend, X, y).rank, 2)
    assert_equal(fit_on(backend, X, y, tol=1e-12).rank, 3)


def test_rank_is_decided_on_the_weighted_rows(backend):
    X, y, _ = problem(batch=())
    X[:, 2] = X[:, 1] + (np.arange(40) == 0)
    weights = np.ones((3, 40))
    weights[:, 0] = 1, 1e-30, 0
    assert_equal(fit_on(backend, X, y, weights).rank, [3, 2, 2])


def test_fewer_rows_than_columns(backend):
    X, y = with_ones([1, 2], [5, 3]), [3, 5]
    fit = fit_on(backend, X, y)
    assert (fit.status, fit.rank, fit.df_resid, fit.rss) == (Status.RANK_DEFICIENT, 2, 0, 0)
    assert_equal(fit.coef, [1, 2, 0])
    assert_close(fit_on(backend, X, y, method="svd").coef, np.linalg.pinv(X) @ y)


@pytest.mark.parametrize("tol", [None, 1e-10])
@pytest.mark.parametrize("shared", [False, True], ids=["own", "shared"])
def test_svd_gives_the_least_norm_and_the_pseudo_inverse(backend, tol, shared):
    X, basis, mixing, y = deficient()
    fit = fit_on(backend, X if shared else [X, X], [-y, y], method="svd", tol=tol)[1]
    assert (fit.status, fit.rank, fit.df_resid) == (Status.RANK_DEFICIENT, 2, 38)
    assert_close(fit.coef, exact_minimum_norm(basis, mixing, y))
    assert_close(fit.cov_unscaled, np.linalg.pinv(X) @ np.linalg.pinv(X).T)
    assert_close(fit.rss, exact_fit(basis, y).rss)
    assert_equal(fit.aliased, True)


@pytest.mark.parametrize("exponents", [(0, 30, -30), (-40, 0, 40), (40, -40, 0)], ids=str)
def test_svd_of_badly_scaled_columns(backend, exponents):
    X, basis, mixing, y = deficient(np.ldexp(1.0, exponents))
    fit = fit_on(backend, X, y, method="svd")
    assert fit.rank == 2
    want = exact_minimum_norm(basis, mixing, y)
    unseen = 2.0**-53 * np.minimum(np.linalg.norm(want), np.linalg.norm(y) / np.linalg.norm(X, axis=0))
    assert (abs(fit.coef - want) <= 1e-10 * abs(want) + 4 * unseen).all()  # in the norm, and in the fitted values


@pytest.mark.parametrize("tol", [None, 1e-10])
def test_svd_marks_only_what_is_not_estimable(backend, tol):
    X, y, _ = problem(batch=())
    X[:, 2] = X[:, 1]
    fit, want = fit_on(backend, X, y, method="svd", tol=tol), exact_fit(X[:, :2], y)
    assert_equal(fit.aliased, [False, True, True])
    assert_close(fit.coef, want.coef[[0, 1, 1]] / [1, 2, 2])
    assert_close(fit.stderr, [want.stderr[0], np.nan, np.nan])
    assert_close(fit.wald_test([0.0, 1, 1]).stderr, want.stderr[1])
    assert_equal(fit.wald_test([0.0, 1, 0]).pvalue, np.nan)


@pytest.mark.parametrize(("tol", "rank"), [(1e-9, 3), (1e-5, 2), (1e-1, 1)])
def test_svd_tol_is_numpys_rcond(backend, tol, rank):
    X, y, weights = problem()
    X *= [1, 1e-3, 1e-7]
    fit, root = fit_on(backend, X, y, weights, method="svd", tol=tol), np.sqrt(weights)
    want = np.array([np.linalg.lstsq(X[i] * root[i, :, None], y[i] * root[i], rcond=tol)[0] for i in range(5)])
    assert_equal(fit.rank, rank)
    assert_equal(fit.status, Status.OK if rank == 3 else Status.RANK_DEFICIENT)
    assert_close(fit.coef, want, 1e-7)
    assert_close(fit.rss, (weights * (y - np.vecdot(X, want[:, None])) ** 2).sum(axis=1), 1e-9)


@pytest.mark.parametrize("tol", [None, 1e-9])
def test_a_model_without_a_fit_has_no_aliased_columns(backend, tol):
    X = np.random.default_rng(0).standard_normal((40, 2, 4))
    X[:, :, 1], X[0, 0, 0] = 0, np.nan
    fit = lstsq(backend.put(X), np.ones(2), method="svd", tol=tol, min_rows=3, on_status="ignore")
    assert_equal(backend.get(fit.status), [Status.INVALID_DATA] + 39 * [Status.TOO_FEW_ROWS])
    assert_equal(backend.get(fit.aliased), False)


def test_rounding_makes_no_dependence_where_the_rows_are_as_few_as_the_rank(backend):
    rng = np.random.default_rng(0)
    X = rng.standard_normal((200, 2, 3))
    X[:, :, 1] = 3 * X[:, :, 0] * (1 + 2.0**-48 * rng.uniform(-1, 1, (200, 2)))  # several times QR's rounding
    fit = lstsq(backend.put(X), np.ones(2), method="svd", on_status="ignore")
    assert_equal(backend.get(fit.aliased), np.tile([True, True, False], (200, 1)))
