"""Sparse solvers that claim success without earning it, or give up too soon."""

import mpmath
import numpy as np
import pytest
import scipy.sparse

from gpuaurora.splines import BSplineBasis
from tests.checks import assert_close
from tests.pspline.helpers import curve, normal_equations, scattered, solve_on, surface

ITERATIVE = ("cg", "minres")


def true_residual(C, d, beta):
    return np.linalg.norm(d - C @ beta) / np.linalg.norm(d)


@pytest.mark.parametrize("method", ITERATIVE)
@pytest.mark.parametrize("turned", [False, True], ids=["diagonal", "turned"])
def test_eigenvalues_ten_orders_apart(backend, method, turned):
    """Scaling cures the diagonal matrix. The turned one has the same spectrum, and no cure."""
    Q = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0] if turned else np.eye(8)
    w = np.logspace(0, -10, 8)
    problem = Q, 1 / w, w, np.zeros((8, 8)), 0.0
    beta, info = solve_on(backend, *problem, method, 1e-8)
    residual = true_residual(*normal_equations(*problem), beta)
    assert info.success == (info.residual <= 1e-8)
    assert residual < 1e-5
    assert turned or (info.success and residual <= 1e-8)


@pytest.mark.parametrize("method", ITERATIVE)
def test_the_running_residual_does_not_drift_in_float32(backend, method):
    B = (np.eye(101, 100) - np.eye(101, 100, -1)).astype(np.float32)  # B'B is the second-difference matrix
    z = -np.cumsum(np.sqrt(np.arange(101))).astype(np.float32)
    problem = scipy.sparse.csr_array(B), z, np.ones(101, np.float32), np.zeros((100, 100), np.float32), 0.0
    C, d = normal_equations(problem[0], z.astype(float), *problem[2:])
    assert_close(d, np.sqrt(np.arange(1, 101)), 1e-4)
    beta, info = solve_on(backend, *problem, method, 1e-6)
    assert (info.success, beta.dtype) == (True, np.float64)
    assert true_residual(C, d, beta) <= 1e-6
    assert_close(info.residual, true_residual(C, d, beta), 1e-3, 1e-12)


@pytest.mark.parametrize("lam", [1e4, 1e6, 1e8])
def test_a_stiff_spline_converges_and_auto_factors_it(backend, lam):
    problem = *curve(4000, 200), lam
    want = np.linalg.solve(*normal_equations(*problem))
    for method, used in ("cg", "cg"), ("auto", "direct"):
        beta, info = solve_on(backend, *problem, method)
        assert (info.method, info.success) == (used, True)
        assert_close(beta, want, 0, 1e-6)


@pytest.mark.parametrize("method", [*ITERATIVE, "direct"])
def test_tiny_weights_meet_no_hidden_ridge(backend, method):
    B, z, _, S = curve()
    beta, info = solve_on(backend, B, z, np.full(1000, 1e-10), S, 0.0, method)
    assert info.success
    assert_close(beta, np.linalg.lstsq(B.toarray(), z)[0], 0, 1e-5)


@pytest.mark.parametrize("method", [*ITERATIVE, "direct", "auto"])
def test_bad_data_are_never_a_success(backend, method):
    B, z, w, S = curve(100, 10)
    assert solve_on(backend, B, np.where(np.arange(100) == 7, np.nan, z), w, S, 1.0, method)[1].success is False
    with pytest.raises(ValueError, match=r"not negative, but weights\[7\] is -1"):
        solve_on(backend, B, z, np.where(np.arange(100) == 7, -1, w), S, 1.0, method)
    with pytest.raises(ValueError, match="no row has a positive weight"):
        solve_on(backend, B, z, 0 * w, np.eye(10), 1.0, method)


@pytest.mark.parametrize("method", ITERATIVE)
@pytest.mark.parametrize("maxiter", [0, 2])
def test_too_few_iterations_are_never_a_success(backend, method, maxiter):
    problem = *curve(), 100.0
    beta, info = solve_on(backend, *problem, method, maxiter=maxiter)
    assert (info.success, info.iterations) == (False, maxiter)
    assert "raise maxiter" in info.message
    assert_close(info.residual, true_residual(*normal_equations(*problem), beta), 1e-9)


@pytest.mark.parametrize("method", ITERATIVE)
def test_a_tolerance_below_rounding_ends_soon(backend, method):
    _, info = solve_on(backend, *curve(200, 12), 1.0, method, 0.0)
    assert info.success is False
    assert "rounding" in info.message
    assert info.residual < 1e-14
    assert info.iterations < 300


def exact_solution(B, z, w, S):
    with mpmath.workdps(80):
        C, d = mpmath.matrix(S.toarray().tolist()), mpmath.zeros(B.shape[1], 1)
        for row, response, weight in zip(B.toarray(), z, w, strict=True):
            entries = [(int(j), mpmath.mpf(row[j])) for j in np.flatnonzero(row)]
            for a, left in entries:
                d[a] += left * weight * response
                for b, right in entries:
                    C[a, b] += left * weight * right
        return np.array(list(mpmath.lu_solve(C, d)), float)


def pinned_near_a_knot():
    """The heavy row has one entry far above its others, so the matrix looks well conditioned at a unit diagonal."""
    x, basis = np.append(1e-11, np.linspace(0.01, 1, 59)), BSplineBasis(BSplineBasis.create_knots([0, 1], 10))
    return basis.basis_matrix(x, sparse=True), np.cos(5 * x), np.ones(60), basis.penalty_matrix(sparse=True)


@pytest.mark.parametrize("duplicate", [None, 0.0, 1.0], ids=["alone", "repeated", "contradicted"])
@pytest.mark.parametrize(
    "make",
    [lambda: curve(400, 15), lambda: surface(60, 4, 5), lambda: scattered(80, 20), pinned_near_a_knot],
    ids=["curve", "surface", "scattered", "knot"],
)
@pytest.mark.sampled
def test_a_heavy_row_gives_the_answer_or_no_success(backend, make, duplicate):
    B, z, w, S = make()
    heavy = [0]
    if duplicate is not None:
        B, z, w, heavy = scipy.sparse.vstack([B, B[[0]]]), np.append(z, z[0] + duplicate), np.append(w, 1), [0, -1]
    # To give up takes thousands of iterations, which the emulator is slow at.
    few = backend.name == "emulated" and (make is not pinned_near_a_knot or duplicate is not None)
    for weight in 1e8, 1e13, 1e15, 1e16, 1e23:
        w[heavy] = weight
        want = exact_solution(B, z, w, S)
        for method in ("auto", *ITERATIVE)[: 1 if few else 3]:
            beta, info = solve_on(backend, B, z, w, S, 1.0, method)
            assert info.success or weight > (1e13 if method == "auto" and not duplicate else 1e8), info.message
            if info.success:
                assert_close(beta, want, 0, (1e-6 if method == "auto" else 2e-4) * abs(want).max())
            else:
                assert any(cause in info.message for cause in ("weights", "ill conditioned", "rounding"))


def test_each_response_is_refined_and_checked_alone(backend):
    B, z, w, S = curve(400, 15)
    B, w = scipy.sparse.vstack([B, B[[0]]]), np.append(w, 1e15)
    w[0], z = 1e15, np.stack([np.append(z, z[0]), np.append(z, z[0] + 1), np.full(401, np.nan)])
    beta, info = solve_on(backend, B, z, w, S, 1.0, "direct")
    assert info.success.tolist() == [True, False, False]
    assert_close(beta[0], exact_solution(B, z[0], w, S), 0, 1e-12)
