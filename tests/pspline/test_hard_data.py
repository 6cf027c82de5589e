"""Splines at their ends, under large penalties, in odd units, and at large sizes."""

import tracemalloc

import numpy as np
import pytest

import gpuaurora as ga
from gpuaurora.optimization import solve_sparse_penalized_ls
from gpuaurora.splines import BSplineBasis
from tests import emulator
from tests.checks import assert_close, assert_equal
from tests.fitting import REAL_GPU
from tests.pspline.helpers import curve, put_sparse, series, smooth_on

X11 = np.linspace(0, 1, 11)


@pytest.mark.parametrize("lam", [1e-9, 1.0, 1e8, 1e30, np.inf, "reml", "gcv"])
def test_a_line_is_kept_at_and_beyond_its_ends(backend, lam):
    fit = smooth_on(backend, X11, 1 + 2 * X11, lam=lam)
    assert fit.status == ga.Status.OK
    assert_close(fit.fitted, 1 + 2 * X11, 1e-11)
    assert_close(fit.predict([-1, 0, 1, 1.5]), [-1, 1, 3, 4], 1e-10)
    assert_equal(fit.rss, 0)


@pytest.mark.parametrize("method", ["quantile", "uniform"])
def test_basis_rows_sum_to_one_at_both_ends(backend, method):
    x = backend.put(X11)
    B = backend.get(BSplineBasis(BSplineBasis.create_knots(x, 7, method=method)).basis_matrix(x))
    assert_close(B.sum(axis=1), 1)
    assert_close(B[[0, -1]], np.eye(7)[[0, -1]], 0, 1e-15)


@pytest.mark.parametrize("lam", [1e17, 1e40, 1e300])
def test_a_huge_penalty_does_not_swamp_the_data(backend, lam):
    fit = smooth_on(backend, np.arange(4.0), [1, 2, 2, 4], n_basis=4, degree=1, lam=lam)
    assert fit.status == ga.Status.OK
    assert_close(fit.fitted, [0.9, 1.8, 2.7, 3.6], 1e-13)
    assert_close([fit.edf, fit.rss, fit.lam], [2, 0.7, lam], 1e-13)


@pytest.mark.parametrize("unit", [1, 1e-11, 1e200])
def test_a_basis_of_integers_or_in_any_unit(backend, unit):
    x, knots = np.arange(10), np.array([0, 0, 0, 0, 2, 5, 9, 9, 9, 9])
    want = BSplineBasis(knots.astype(float)).basis_matrix(x.astype(float))
    assert_close(backend.get(BSplineBasis(knots * unit).basis_matrix(backend.put(x * unit))), want, 0, 1e-14)
    assert_close(want[1], [1 / 8, 0.645, 0.21888888888888888, 1 / 90, 0, 0])


@pytest.mark.parametrize("lam", [3.0, "reml"])
@pytest.mark.parametrize(
    ("x_unit", "y_unit", "w_unit"), [(1e-11, 1e150, 1), (1e200, 1e-150, 1), (1, 1, 1e250), (1, 1e100, 1e-250)]
)
def test_smoothing_in_any_unit(backend, lam, x_unit, y_unit, w_unit):
    x, y, w = series((2,))
    want = smooth_on(backend, x, y, weights=w, lam=lam)
    y_units, w_units = np.array([y_unit, 1]), np.array([w_unit, 1])
    scaled = lam if isinstance(lam, str) else lam * w_units
    fit = smooth_on(backend, x * x_unit, y * y_units[:, None], weights=w * w_units[:, None], lam=scaled)
    assert_equal(fit.status, ga.Status.OK)
    assert_close(fit.fitted / y_units[:, None], want.fitted, 0, 1e-6)
    assert_close(fit.lam / w_units, want.lam, 1e-5)
    assert_close(fit.dispersion / y_units / (w_units * y_units), want.dispersion, 1e-6)
    assert_close(fit.stderr([x_unit]) / y_units[:, None], want.stderr([1]), 1e-5)


def peak_bytes(backend, call):
    """What `call` allocates at most, on the device if there is one."""
    if backend.name == "emulated":
        with emulator.metered() as meter:
            call()
        return meter.peak_bytes
    if backend.name == "cuda":
        pool = backend.xp.cuda.MemoryPool()
        with backend.xp.cuda.using_allocator(pool.malloc):
            call()
        return pool.total_bytes()
    tracemalloc.start()
    try:
        call()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def test_a_long_series_takes_memory_in_proportion(backend):
    n, rng = 10**7 if backend.name == "cuda" else 10**5, np.random.default_rng(0)
    x = rng.random(n)
    y = np.sin(40 * x) + 0.1 * rng.normal(size=n)
    points, values, fits = backend.put(x), backend.put(y), []
    assert peak_bytes(backend, lambda: fits.append(ga.smooth(points, values, n_basis=1000, lam=100.0))) < 600 * n
    assert_close(backend.get(fits[0].fitted), np.sin(40 * x), 0, 0.05)
    assert_close(backend.get(fits[0].dispersion), 0.01, 0.02)


def test_a_large_curve_takes_memory_in_proportion(backend):
    n, k = (2 * 10**7, 20_000) if backend.name == "cuda" else (40_000, 4000)
    xp = backend.xp
    x = xp.arange(n) * 0.6180339887498949 % 1
    basis, answers = BSplineBasis(xp.arange(-3, k + 1) / (k - 3)), []

    def fit():
        B, S = basis.basis_matrix(x, sparse=True), basis.penalty_matrix(sparse=True)
        answers.append(solve_sparse_penalized_ls(B, 1 + 2 * x, None, S, 10.0))

    assert peak_bytes(backend, fit) < 600 * n
    assert (answers[0][1]["method"], answers[0][1]["success"]) == ("direct", True)
    assert_close(backend.get(answers[0][0]), 1 + 2 * np.arange(-1, k - 1) / (k - 3), 1e-9)


if REAL_GPU:

    def test_a_non_blocking_stream(gpu):
        x, y, _ = series((1000,))
        want = smooth_on(gpu, x, y).fitted
        B, z, w, S = curve()
        beta = solve_sparse_penalized_ls(B, z, w, S, 1.0, device="cpu")[0]
        with gpu.xp.cuda.Stream(non_blocking=True):
            assert_equal(smooth_on(gpu, x, y).fitted, want)
            for method in "direct", "cg", "minres":
                got = solve_sparse_penalized_ls(put_sparse(gpu, B), z, w, S, 1.0, method)[0]
                assert_close(gpu.get(got), beta, 0, 1e-6)

else:

    def test_launches_do_not_grow_with_the_series(gpu):
        x, y, _ = series((1,))
        counts = []
        for copies in 2, 300:
            with emulator.metered() as meter:
                smooth_on(gpu, x, np.tile(y, (copies, 1)))
            counts.append(len(meter.launches))
        assert counts[0] == counts[1] < 80

    def test_the_second_device(gpu):
        (x, y, _), (B, z, w, S) = series(), curve()
        with gpu.xp.cuda.Device(1):
            values, response = gpu.put(y), gpu.put(z)
        fit = ga.smooth(x, values)
        beta = solve_sparse_penalized_ls(B, response, w, S, 1.0, "cg")[0]
        basis = BSplineBasis(np.arange(-9.0, 9)).basis_matrix(response)
        results = fit.fitted, fit.dispersion, fit.knots, fit.predict(x), fit.stderr(x), beta, basis
        assert {array.device.id for array in results} == {1}


@pytest.mark.parametrize(("degree", "order"), [(3, 0), (5, 0), (5, 1)])
def test_the_rss_of_tied_points_on_knots_under_a_narrow_penalty(backend, degree, order):
    """Entries cancel exactly there, for a few values of lambda, but their derivatives do not."""
    rng = np.random.default_rng(0)
    lam = 10 ** rng.uniform(-2, 2, 300)
    for k in range(8, 30, 2):
        x = rng.integers(0, 9, 40).astype(float)
        y = np.tile(np.sin(x) + 0.3 * rng.normal(size=40), (300, 1))
        fit = smooth_on(backend, x, y, n_basis=k + 1, degree=degree, order=order, lam=lam)
        assert_close(fit.rss, ((y - fit.fitted) ** 2).sum(axis=1), 1e-10)
