"""`solve_sparse_penalized_ls` gives the answer of the dense normal equations, or says why it cannot."""

import numpy as np
import pytest
import scipy.sparse

import gpuaurora as ga
from gpuaurora._device.choice import destination_of
from gpuaurora._sparse import direct
from gpuaurora._sparse.formats import as_csr, by_diagonals
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora.optimization import solve_sparse_penalized_ls
from tests.checks import assert_close, assert_equal
from tests.pspline.helpers import (
    curve,
    differences,
    library,
    normal_equations,
    put_sparse,
    scattered,
    solve_on,
    surface,
)

METHODS = ("direct", "cg", "minres", "auto")
PROBLEMS = (curve, surface, scattered)


def assert_solves(beta, info, problem, lam, tolerance=1e-6):
    __tracebackhide__ = True
    C, d = normal_equations(*problem, lam)
    want = np.linalg.solve(C, d[..., None])[..., 0]
    assert np.all(info.success), info.message
    assert_close(beta, want, 0, tolerance * abs(want).max())
    assert_close(info.residual, np.linalg.norm(d - beta @ C, axis=-1) / np.linalg.norm(d, axis=-1), 1e-3, 1e-13)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("make", PROBLEMS)
def test_each_method_on_each_pattern(backend, make, method):
    problem = make()
    beta, info = solve_on(backend, *problem, 2.0, method)
    assert_solves(beta, info, problem, 2.0, 1e-6 if method in ("cg", "minres") else 1e-12)
    assert info.method == ("direct" if method == "auto" else method)
    assert (type(info.success), type(info.iterations), type(info.residual)) == (bool, int, float)
    assert (info.iterations > 0) == (info.method != "direct")
    assert info.residual <= 1e-8
    assert info.device == backend.device


def test_a_program_for_aurora(backend):
    x = np.linspace(0, 10, 100)
    basis = ga.splines.BSplineBasis(ga.splines.BSplineBasis.create_knots(x, n_basis=15, degree=3), degree=3)
    B, S = basis.basis_matrix(x, sparse=True), basis.penalty_matrix(order=2)
    z = np.sin(x) + 0.1 * np.random.default_rng(42).normal(size=100)
    beta, info = solve_sparse_penalized_ls(B, z, np.ones(100), S, lambda_=0.1, method="auto")
    assert (info["method"], info["success"]) == ("direct", True)
    assert_close(B @ beta, np.sin(x), 0, 0.2)


@pytest.mark.parametrize("form", ["csr", "csc", "coo", "lil", "dok", "bsr", "dia"])
def test_host_formats(backend, form):
    B, z, w, S = curve(40, 8)
    for kind in "array", "matrix":
        convert = getattr(scipy.sparse, f"{form}_{kind}")
        beta, info = solve_sparse_penalized_ls(convert(B), z.tolist(), w, convert(S.astype(int)), 1)
        assert info["success"]
        assert_close(beta, np.linalg.solve(*normal_equations(B, z, w, S, 1)), 1e-10)


@pytest.mark.parametrize("form", ["csc", "coo", "dense", "mixed"])
def test_device_formats(backend, form):
    B, z, _, S = curve(40, 8)
    convert = {"dense": lambda M: backend.put(np.asfortranarray(M.toarray())), "mixed": lambda M: M}.get(form)
    convert = convert or getattr(library(backend), f"{form}_array")
    beta, _ = solve_sparse_penalized_ls(convert(B), backend.put(np.repeat(z, 2))[::2], None, convert(S), 1)
    assert_close(backend.get(beta), np.linalg.solve(*normal_equations(B, z, np.ones(40), S, 1)), 1e-10)


def test_unsorted_and_repeated_entries_are_summed_and_left_alone(backend):
    B, z, w, S = curve(60, 10)
    data, columns = (np.tile(array.reshape(60, 4)[:, ::-1], 2).ravel() for array in (B.data / 2, B.indices))
    parts = [backend.put(part) for part in (data, columns, 2 * B.indptr)]
    messy = library(backend).csr_array(tuple(parts), shape=B.shape)
    beta, _ = solve_sparse_penalized_ls(messy, z, w, S, 1.0)
    assert_close(backend.get(beta), np.linalg.solve(*normal_equations(B, z, w, S, 1)), 1e-10)
    assert_equal(backend.get(parts[0]), data)
    assert_equal(backend.get(parts[1]), columns)


@pytest.mark.parametrize("change", ["a column", "the row lengths"])
def test_rows_that_only_start_like_a_stencil(backend, change):
    B, z, w, S = curve(300, 20)
    if change == "a column":
        B.indices[-4:] = [0, 1, 2, 19]
    else:
        B.indices[-8:], B.indptr[-2] = [0, 1, 2, 3, 4, 5, 6, 7], B.indptr[-2] + 1
    assert_solves(*solve_on(backend, B, z, w, S, 1.0), (B, z, w, S), 1.0, 1e-12)


@pytest.mark.parametrize("offsets", [[], [1, 12], [13], [149]], ids=str)
def test_bands_with_holes_and_corners(backend, offsets):
    k, rng = 150, np.random.default_rng(0)
    S = sum((np.diag(rng.uniform(-1, 1, k - offset), offset) for offset in offsets), 2 * np.eye(k))
    problem = scipy.sparse.eye_array(k), rng.normal(size=(3, k)), np.ones(k), S + S.T
    assert_solves(*solve_on(backend, *problem, 1.0), problem, 1.0, 1e-13)


@pytest.mark.parametrize(("method", "batch"), [("direct", (5, 29)), ("cg", (2, 1))])
def test_many_responses(backend, method, batch):
    B, z, w, S = curve(100, 40)
    z = z + np.random.default_rng(0).normal(size=(*batch, 100))
    beta, info = solve_on(backend, B, z, w, S, 1.0, method)
    assert info.success.shape == info.iterations.shape == info.residual.shape == batch
    assert_solves(beta, info, (B, z, w, S), 1.0)


@pytest.mark.parametrize("method", METHODS)
def test_no_responses_a_zero_and_a_bad_one(backend, method):
    B, z, w, S = curve(100, 12)
    beta, info = solve_on(backend, B, np.zeros((0, 100)), w, S, 1.0, method)
    assert (beta.shape, info.success.shape) == ((0, 12), (0,))
    responses = np.stack([z, z, 0 * z, z])
    responses[0, 3], responses[3, 5] = np.nan, np.inf
    beta, info = solve_on(backend, B, responses, w, S, 1.0, method)
    assert info.success.tolist() == [False, True, True, False]
    assert "NaN" in info.message
    assert_close(beta[1], np.linalg.solve(*normal_equations(B, z, w, S, 1)), 0, 1e-6)
    assert_equal(beta[[0, 3]], np.nan)
    assert_equal([*beta[2], info.residual[2]], 0)


@pytest.mark.parametrize("make", [curve, scattered])
def test_rows_of_weight_zero_count_nowhere(backend, make):
    B, z, w, S = make()
    w[::7] = 0
    spoiled, spoiled_z = B.copy(), np.where(w == 0, np.nan, z)
    spoiled.data[np.repeat(w == 0, np.diff(B.indptr))] = np.inf
    assert_solves(*solve_on(backend, spoiled, spoiled_z, w, S, 1.0), (B, z, w, S), 1.0, 1e-12)


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize(("z_unit", "w_unit"), [(1e170, 1), (1e-170, 1), (1, 1e200), (1, 1e-200)])
def test_units_do_not_matter(backend, method, z_unit, w_unit):
    B, z, w, S = curve(200, 12)
    beta, info = solve_on(backend, B, z * z_unit, w * w_unit, S, w_unit, method)
    assert info.success
    assert_close(beta / z_unit, np.linalg.solve(*normal_equations(B, z, w, S, 1)), 0, 1e-6)


@pytest.mark.parametrize("lam", [1e8, 1e11, 1e14])
@pytest.mark.parametrize("make", [curve, surface])
@pytest.mark.parametrize("stencil", [True, False], ids=["stencil", "ragged"])
def test_a_large_penalty_costs_no_digits(backend, make, stencil, lam):
    """The data come from coefficients that the penalty leaves alone, so those are the answer at any lambda."""
    B, _, w, S = make()
    want = 1 + np.arange(50) / 7 if make is curve else np.outer(1 + np.arange(9) / 7, np.arange(14) - 3.3).ravel()
    if not stencil:
        B.data[0] = 0
        B.eliminate_zeros()
    beta, info = solve_on(backend, B, np.stack([B @ want, np.zeros(len(w))]), 3 * w, S, lam)
    assert info.success.all()
    assert_close(beta, [want, 0 * want], 0, 1e-12 * abs(want).max())


def singular_systems():
    B, z, w, S = curve()
    yield "an empty column", (B[:, [*range(49), 0]] @ scipy.sparse.diags_array([1.0] * 49 + [0]), z, w, S, 0.0)
    yield "one point for a line", (B, z, np.arange(1000) == 5, S, 1.0)
    yield "a swamping penalty", (B, z, w, S, 1e19)
    yield "a negative penalty", (B, z, w, -S, 1.0)
    yield "a negative diagonal", (B, z, w, -S, 1e3)
    B, z, w, S = surface()
    yield "three points for a bilinear surface", (B, z, np.arange(600) < 3, S, 1.0)
    yield "an indefinite surface", (B, z, w, S - 3 * scipy.sparse.eye_array(126), 1.0)
    B, z, w, S = scattered()
    summed = scipy.sparse.hstack([B[:, 1:], 0.1 * B[:, [1]] + 0.7 * B[:, [2]]])
    yield "a summed column", (summed, z, w, S, 0.0)


@pytest.mark.parametrize("method", METHODS[:3])
@pytest.mark.parametrize("problem", [pytest.param(problem, id=name) for name, problem in singular_systems()])
def test_a_singular_or_indefinite_system_is_no_success(backend, problem, method):
    beta, info = solve_on(backend, *problem, method)
    assert info.success is False
    assert "singular" in info.message or "indefinite" in info.message
    assert_equal(beta, np.nan)


def test_auto_iterates_where_that_is_cheaper_and_factors_if_it_falls_short(backend, monkeypatch):
    problem = surface(1500, 15, 15)
    monkeypatch.setattr(direct, "work", lambda system, count: 1e10)
    for options, method in ({}, "cg"), ({"tol": 1e-18}, "direct"), ({"maxiter": 1}, "direct"):
        beta, info = solve_on(backend, *problem, 1.0, **options)
        assert info.method == method
        assert_solves(beta, info, problem, 1.0)


def test_a_factorisation_that_would_fill_in_is_refused_and_auto_avoids_it():
    k, rng = 40_000, np.random.default_rng(0)
    parts = rng.normal(size=3 * k), rng.integers(0, k, 3 * k), 3 * np.arange(k + 1)
    problem = scipy.sparse.csr_array(parts, (k, k)), rng.normal(size=k), None, scipy.sparse.eye_array(k), 1.0
    with pytest.raises(ValueError, match=r'limit is 2e\+12: pass method="cg"'):
        solve_sparse_penalized_ls(*problem, "direct", device="cpu")
    info = solve_sparse_penalized_ls(*problem, device="cpu")[1]
    assert (info["method"], info["success"]) == ("cg", True)


def test_results_go_where_the_inputs_are(gpu):
    B, z, w, S = curve(40, 8)
    on_gpu, info = solve_sparse_penalized_ls(put_sparse(gpu, B), z[None], w, S, 1.0, device="cpu")
    assert (info["device"], gpu.get(info["success"]).tolist()) == ("cpu", [True])
    on_host, info = solve_sparse_penalized_ls(B, z[None], w, S, 1.0)
    assert (info["device"], type(on_host)) == ("cuda:0", np.ndarray)
    assert_close(gpu.get(on_gpu), on_host, 1e-11)


B8, S8 = np.eye(8), differences(8).T @ differences(8)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"z": np.ones(7)}, ValueError, r"z has shape \(7,\) and B has shape \(8, 8\)"),
        ({"z": np.ones((8, 1))}, ValueError, r"z\.ravel\(\)"),
        ({"z": np.ones((8, 3))}, ValueError, r"z\.T"),
        ({"z": np.ones(8, complex)}, TypeError, "complex"),
        ({"weights": np.ones(3)}, ValueError, "weights has shape"),
        ({"weights": np.ones((2, 8))}, ValueError, "share one set"),
        ({"weights": [1, 1, np.nan, 1, 1, 1, 1, 1]}, ValueError, r"weights\[2\] is nan"),
        ({"penalty": np.eye(7)}, ValueError, r"penalty must be \(8, 8\)"),
        ({"penalty": np.triu(S8)}, ValueError, "symmetric"),
        ({"penalty": np.triu(S8), "B": np.tri(8)}, ValueError, "symmetric"),
        ({"penalty": np.where(S8 == 1, np.nan, S8)}, ValueError, "penalty contains NaN"),
        ({"B": np.where(np.arange(8) == 3, np.nan, B8)}, ValueError, "B contains NaN"),
        ({"B": np.ones(8)}, ValueError, "must be a matrix"),
        ({"B": scipy.sparse.csr_array(B8 * 1j)}, TypeError, "real numbers"),
        ({"B": np.ones((8, 0)), "penalty": np.ones((0, 0))}, ValueError, "no columns"),
        ({"B": np.ones((0, 8)), "z": [], "weights": []}, ValueError, "no data"),
        ({"lambda_": -1}, ValueError, "lambda_"),
        ({"lambda_": np.nan}, ValueError, "lambda_"),
        ({"lambda_": [1, 2]}, ValueError, "lambda_"),
        ({"method": "gmres"}, ValueError, "method must be one of"),
        ({"tol": -1}, ValueError, "tol"),
        ({"maxiter": 1.5}, ValueError, "maxiter"),
    ],
)
def test_bad_arguments(backend, change, error, message):
    arguments = {"B": B8, "z": np.arange(8), "weights": np.ones(8), "penalty": S8, "lambda_": 1.0}
    with pytest.raises(error, match=message):
        solve_sparse_penalized_ls(**arguments | change)


@pytest.mark.parametrize("length", [1, 33, 1024, 2100])
def test_reductions_span_segments_and_keep_nan(backend, length):
    plain = np.random.default_rng(length).normal(size=(2, 6, length))
    units = np.array([1, 1e300, 1e-300, 0, 1, 1])
    values, want = plain * units[:, None], np.linalg.norm(plain, axis=-1) * units
    values[:, 4:, 0], values[:, 5, -1], want[:, 4:] = -np.inf, np.nan, [np.inf, np.nan]
    arrays = [backend.put(values[0]), backend.put(np.asfortranarray(values[1]))]
    sparse = sparse_primitives(destination_of(arrays))
    assert_equal(sparse.extremes(*arrays), [values.min(axis=-1), values.max(axis=-1)])
    assert_close(sparse.dots(arrays[0][0], arrays[1][0]), plain[:, 0] @ plain[0, 0], 1e-12)
    with np.errstate(over="ignore"):
        norms = sparse.norms(*arrays)
    assert_close(norms[:, :4], want[:, :4], 1e-13, 0)
    assert_equal(norms[:, 4:], want[:, 4:])


def test_repeated_and_unsorted_entries_reach_their_diagonals(backend):
    k, rng = 37, np.random.default_rng(0)
    columns = (np.arange(k)[:, None] + rng.choice([-9, -2, 0, 1, 5], (k, 20))) % k
    parts = rng.integers(1, 9, 20 * k).astype(float), columns.ravel(), 20 * np.arange(k + 1)
    dense = scipy.sparse.csr_array(parts, (k, k)).toarray()
    matrix = as_csr(scipy.sparse.csr_array(parts, (k, k)), "S").apply(backend.put)
    (upper, offsets), lower = by_diagonals(destination_of([matrix.data]), matrix, np.array([0, 3]), k * k)
    assert offsets.tolist() == sorted({3, *abs(np.subtract(*dense.nonzero()))})
    for half, want in (upper, dense), (lower, dense.T):
        assert_equal(backend.get(half), [np.pad(want.diagonal(offset), (0, offset)) for offset in offsets])


def test_empty_matrices(backend):
    nothing = scipy.sparse.csr_array((8, 8))
    assert_close(solve_on(backend, B8, np.arange(8.0), np.ones(8), nothing, 1.0)[0], np.arange(8.0))
    assert_close(solve_on(backend, np.tri(8), np.arange(1.0, 9), np.ones(8), nothing, 1.0)[0], 1.0)
    assert_equal(solve_on(backend, nothing, np.ones(8), np.ones(8), B8, 1.0)[0], 0)
    assert solve_on(backend, nothing, np.ones(8), np.ones(8), nothing, 1.0)[1].success is False


@pytest.mark.parametrize("method", ["cg", "minres"])
@pytest.mark.parametrize("pin", [1e9, 1e13])
def test_a_heavy_row_does_not_hide_the_others(backend, method, pin):
    """It fills |d|, so the residual meets tol as soon as that one row is fitted."""
    B, z, w, S = curve(200, 15)
    want = np.linalg.solve(*normal_equations(B, z, np.append(1e8, w[1:]), S, 1))
    beta, info = solve_on(backend, B, z, np.append(pin, w[1:]), S, 1, method)
    if pin < 1e12 or info.success:
        assert info.success
        assert_close(beta, want, 0, 1e-4)
    else:
        assert "ill conditioned" in info.message


def test_auto_is_right_on_a_pinned_surface(monkeypatch):
    monkeypatch.setattr(direct, "work", lambda *_: direct.MOST_WORK)  # so that CG is tried first
    B, z, w, S = surface(900, 12, 20)
    want = np.linalg.solve(*normal_equations(B, z, np.append(1e8, w[1:]), S, 1))
    beta, info = solve_sparse_penalized_ls(B, z, np.append(1e11, w[1:]), S, 1, device="cpu")
    assert info["success"]
    assert_close(beta, want, 0, 1e-4)
