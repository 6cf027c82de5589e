"""`linalg.qr` against LAPACK."""

import numpy as np
import pytest
from scipy import linalg

import gpuaurora as ga
from tests import emulator
from tests.checks import assert_close, assert_equal, assert_same_fit
from tests.fitting import OnHost

SHAPES = [(1, 1), (6, 4), (4, 4), (3, 7), (64, 8), (100, 33), (1100, 3), (70, 200)]


def qr_on(backend, A, pivoting):
    return OnHost(backend, ga.linalg.qr(backend.put(A), pivoting))


def random(*shape):
    return np.random.default_rng(shape).normal(size=shape)


def assert_factors(factors, A):
    """Each column is reproduced to its own scale, by an orthonormal Q and a triangular R."""
    q, r, k = factors.q, factors.r, min(A.shape[-2:])
    ordered = np.take_along_axis(A.astype(float), factors.pivot[..., None, :], axis=-1)
    assert_close(q @ r, ordered, atol=1e-13 * abs(ordered).max(axis=-2, keepdims=True))
    assert_close(q.mT @ q - np.eye(k), 0, atol=1e-13)
    assert_equal(np.tril(r, -1), 0)


@pytest.mark.parametrize("shape", SHAPES, ids=str)
@pytest.mark.parametrize("pivoting", ["norm", None])
def test_reflectors_tau_and_pivot_are_lapacks(backend, shape, pivoting):
    A = random(2, *shape) * np.linspace(1, 2, shape[1])
    factors = qr_on(backend, A, pivoting)
    assert_factors(factors, A)
    for i, k in enumerate([min(shape)] * 2):
        (reflectors, tau), _, *pivot = linalg.qr(A[i], mode="raw", pivoting=bool(pivoting))
        assert_equal(factors.pivot[i, :k], pivot[0][:k] if pivoting else np.arange(k))
        assert_close(factors.reflectors[i, :, :k], reflectors[:, :k], atol=1e-11)
        assert_close(factors.tau[i], tau, atol=1e-12)


@pytest.mark.parametrize("shape", [(6, 4), (100, 33), (1100, 3)], ids=str)
def test_lane_order_does_not_matter(gpu, shape):
    first = qr_on(gpu, random(3, *shape), "norm")
    for order in emulator.LANE_ORDERS:
        with emulator.configured(lane_order=order):
            assert_same_fit(qr_on(gpu, random(3, *shape), "norm"), first, ["reflectors", "tau", "pivot"])


def test_order_moves_dependent_columns_to_the_end(backend):
    A = random(3, 6, 4)
    A[1, :, 1], A[2, :, 0], A[2, :, 2] = 3 * A[1, :, 0], 0, 1e9 * A[2, :, 1]
    factors = qr_on(backend, A, "order")
    assert_equal(factors.pivot, [[0, 1, 2, 3], [0, 2, 3, 1], [1, 3, 0, 2]])
    assert_factors(factors, A)


def test_ties_in_norm_go_to_the_lower_index(backend):
    A = np.linalg.qr(random(20, 6, 4))[0] * [1, 1, 2, 1]
    assert_equal(qr_on(backend, A, "norm").pivot, [[2, 0, 1, 3]] * 20)


@pytest.mark.parametrize("pivoting", ["norm", "order", None])
@pytest.mark.parametrize("units", [1e-300, 1e300, [1e-200, 1e200, 1, 1e-100], [1, 0, 0, 1], 0], ids=str)
def test_extreme_scales(backend, pivoting, units):
    A = random(2, 6, 4) * units
    factors = qr_on(backend, A, pivoting)
    assert_factors(factors, A)
    if pivoting == "norm":
        assert (np.diff(abs(factors.r.diagonal(axis1=1, axis2=2))) <= 0).all()


@pytest.mark.parametrize("shape", [(6, 4), (3, 7), (100, 33)], ids=str)
def test_apply_q_is_the_full_q(backend, shape):
    A, v = random(2, *shape), random(3, 1, shape[0])
    factors, Q = qr_on(backend, A, None), np.linalg.qr(A, "complete")[0]
    assert_close(factors.apply_q(backend.put(v)), (Q @ v[..., None])[..., 0], atol=1e-12)
    assert_close(factors.apply_qt(v), (Q.mT @ v[..., None])[..., 0], atol=1e-12)


def test_apply_q_to_long_vectors(backend):
    A = random(5000, 3)
    factors = qr_on(backend, A, None)
    rotated = factors.apply_qt(A[:, 2])
    assert_close(rotated, np.pad(np.linalg.qr(A, "r")[:, 2], (0, 4997)), atol=1e-12)
    assert_close(factors.apply_q(rotated), A[:, 2], atol=1e-12)


def test_a_strided_float32_batch_is_factored_in_float64_and_left_alone(backend):
    A = random(2, 3, 4, 6).astype(np.float32)
    stored = backend.put(A)
    assert_factors(OnHost(backend, ga.linalg.qr(stored[:, ::2].swapaxes(-1, -2))), A[:, ::2].mT)
    assert_equal(backend.get(stored), A)


@pytest.mark.parametrize("pivoting", ["norm", "order", None])
def test_a_bad_matrix_harms_no_other(backend, pivoting):
    A = random(4, 6, 4)
    clean = qr_on(backend, A, pivoting)
    A[1, 2, 1], A[3, 0, 0] = np.nan, np.inf
    factors = qr_on(backend, A, pivoting)
    assert_equal(factors.reflectors[::2], clean.reflectors[::2])
    assert_equal(np.isfinite(factors.r).all(axis=(1, 2)), [True, False, True, False])
    assert_equal(np.sort(factors.pivot), [range(4)] * 4)


@pytest.mark.parametrize("pivoting", ["norm", "order", None])
@pytest.mark.parametrize(("count", "n", "p"), [(0, 6, 4), (2, 0, 4), (2, 6, 0)])
def test_empty_matrices_and_batches(backend, pivoting, count, n, p):
    factors, k = qr_on(backend, np.ones((count, n, p)), pivoting), min(n, p)
    assert (factors.q.shape, factors.r.shape, factors.tau.shape) == ((count, n, k), (count, k, p), (count, k))
    assert_equal(factors.pivot, np.tile(np.arange(p), (count, 1)))
