"""Every team shape and launch sequence gives LAPACK's answer, whatever order the lanes run in."""

import numpy as np
import pytest

import gpuaurora as ga
from tests import emulator
from tests.checks import assert_close, assert_digits, assert_equal, assert_same_fit
from tests.fitting import REAL_GPU, assert_matches_lapack, fit_on, problem
from tests.oracles import nist

# The widest model of each team shape, the narrowest of the next, and blocks whose scratch leaves shared memory.
# Compiling is the cost under the emulator, so it takes each shape once.
WIDTHS = (1, 8, 9, 10, 11, 18, 19, 22, 23, 38, 39, 64, 65, 130) if REAL_GPU else (8, 9, 18, 19, 38, 39, 65, 130)


def in_every_lane_order(compute, fields=("coef", "stderr", "rss", "status")):
    """The result of `compute`, once it has repeated bit for bit. A missing barrier would make the runs differ."""
    results = []
    for order in emulator.LANE_ORDERS:
        with emulator.configured(lane_order=order):
            results.append(compute())
    for result in results[1:]:
        assert_same_fit(result, results[0], fields)
    return results[0]


def assert_mixed_batch_is_right(gpu, n, p, weighted=False, **options):
    """Three good models, one with a dependent column and one with a NaN, side by side."""
    X, y, weights = problem((5,), n, p)
    weights = weights if weighted else None
    X[3, :, p // 2], y[4, -1] = 0 if p == 1 else 2 * X[3, :, 0], np.nan
    fit = in_every_lane_order(lambda: fit_on(gpu, X, y, weights, **options))
    assert_matches_lapack(fit[:3], X[:3], y[:3], weights[:3] if weighted else None)
    assert_equal(fit.status[3:], [ga.Status.RANK_DEFICIENT, ga.Status.INVALID_DATA])
    root = np.sqrt(weights[3]) if weighted else np.ones(n)
    rest = np.linalg.lstsq(np.delete(X[3], p // 2, axis=1) * root[:, None], y[3] * root)[0]
    assert_close(fit.coef[3], np.insert(rest, p // 2, 0), 1e-10, 1e-12)


@pytest.mark.parametrize("p", WIDTHS)
def test_each_team_shape(gpu, p):
    assert_mixed_batch_is_right(gpu, 2 * p + 37, p)


@pytest.mark.parametrize("p", WIDTHS if REAL_GPU else (18, 65))
def test_team_shapes_with_weights(gpu, p):
    assert_mixed_batch_is_right(gpu, 2 * p + 37, p, weighted=True)


@pytest.mark.parametrize("p", WIDTHS if REAL_GPU else (3, 39, 65))
def test_the_normal_equations(gpu, p):
    assert_mixed_batch_is_right(gpu, 2 * p + 37, p, method="cholesky")


@pytest.mark.parametrize("p", WIDTHS if REAL_GPU else (3, 39, 65))
def test_a_shared_design(gpu, p):
    X, y, _ = problem((5,), 2 * p + 37, p)
    assert_matches_lapack(in_every_lane_order(lambda: fit_on(gpu, X[0], y)), X[0], y)


@pytest.mark.parametrize("n", [4, 16, 17, 32, 33, 64, 65, 1024, 1025, 2049])
@pytest.mark.parametrize("method", ["qr", "cholesky"])
def test_lengths_around_tiles_and_segments(gpu, n, method):
    assert_mixed_batch_is_right(gpu, n, 3, method=method)


@pytest.mark.parametrize("p", (3, 9, 19, 39, 65) if REAL_GPU else (3, 39))
def test_several_segments(gpu, p):
    X, y, _ = problem((2,), 1100, p)
    assert_matches_lapack(in_every_lane_order(lambda: fit_on(gpu, X, y)), X, y)
    assert_matches_lapack(fit_on(gpu, X[0], y), X[0], y)


def test_segments_with_no_usable_rows(backend):
    X, y, weights = problem((2,), 9000)
    weights[0, :5000] = weights[1, 3000:] = 0
    assert_matches_lapack(fit_on(backend, X, y, weights), X, y, weights)


@pytest.mark.parametrize("models", [1, 15, 16, 17, 67])
def test_batches_that_leave_a_block_partly_idle(gpu, models):
    X, y, _ = problem((models,))
    assert_matches_lapack(in_every_lane_order(lambda: fit_on(gpu, X, y)), X, y)


def test_fused_multiply_adds_keep_the_compensated_sums(gpu):
    """NVRTC always contracts; the emulator does on request."""
    case = nist("Filip")
    with emulator.configured(fused=True):
        assert_digits(fit_on(gpu, case.X, case.y).coef, case.exact_coef)
