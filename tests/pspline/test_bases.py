"""`BSplineBasis`, `tensor_basis` and `tensor_penalty`."""

import numpy as np
import pytest
import scipy.sparse

from gpuaurora.splines import BSplineBasis, tensor_basis, tensor_penalty
from tests.checks import assert_close, assert_equal
from tests.pspline.helpers import differences, get_sparse, put_sparse


def cox_de_boor(x, knots, degree):
    """The recursion as it is defined, for points inside the range."""
    x = x[:, None]
    B = ((knots[:-1] <= x) & (x < knots[1:])).astype(float)
    for p in range(1, degree + 1):
        spans = knots[p:] - knots[:-p]
        rise = (x - knots[:-p]) / np.where(spans > 0, spans, np.inf)
        B = rise[:, :-1] * B[:, :-1] + (1 - rise[:, 1:]) * B[:, 1:]
    return B


@pytest.mark.parametrize(("degree", "k"), [(0, 5), (1, 2), (3, 12), (7, 9), (3, 300)])
def test_basis_matrix(backend, degree, k):
    x = np.random.default_rng(0).normal(size=400)
    knots = BSplineBasis.create_knots(backend.put(x), k, degree)
    basis, t = BSplineBasis(knots, degree), backend.get(knots)
    assert_close(t, np.pad(np.quantile(x, np.linspace(0, 1, k - degree + 1)), degree, "edge"), 1e-12, 1e-14)
    x = np.concatenate([x[x < x.max()], t[: -degree - 1]])
    want = cox_de_boor(x, t, degree)
    assert_close(backend.get(basis.basis_matrix(x)), want, 0, 1e-14)
    sparse = get_sparse(backend, basis.basis_matrix(x, sparse=True))
    assert_close(sparse.toarray(), want, 0, 1e-14)
    assert (basis.n_basis, sparse.nnz) == (k, len(x) * (degree + 1))


def test_beyond_the_ends_missing_points_and_none(backend):
    basis = BSplineBasis(backend.put(np.array([0, 0, 0, 1, 1, 1])), degree=2)
    B = backend.get(basis.basis_matrix([-1, 2, np.nan]))
    assert_close(B, [[3, -2, 0], [0, -2, 3], [np.nan] * 3])
    assert basis.basis_matrix([]).shape == basis.basis_matrix([], sparse=True).shape == (0, 3)
    assert repr(basis) == "<BSplineBasis: 3 functions of degree 2 on [0, 1]>"


def test_knots_with_ties_and_gaps(backend):
    x = backend.put(np.array([0, np.nan, 1, 2, 3, *[8] * 50]))
    assert_close(backend.get(BSplineBasis.create_knots(x, 5, 1)), [0, 0, 1, 2, 3, 8, 8])
    assert_close(backend.get(BSplineBasis.create_knots(x, 5, 1, "uniform")), [0, 0, 2, 4, 6, 8, 8])


@pytest.mark.parametrize("order", [0, 1, 2, 3])
def test_penalty_matrix(backend, order):
    basis, D = BSplineBasis(backend.put(np.arange(12.0) ** 2)), differences(8, order)
    assert_equal(backend.get(basis.penalty_matrix(order)), D.T @ D)
    assert_equal(get_sparse(backend, basis.penalty_matrix(order, sparse=True)).toarray(), D.T @ D)


@pytest.mark.parametrize("density", [0, 0.4, 1])
def test_tensor_basis(backend, density):
    rng = np.random.default_rng(0)
    A, B = (rng.normal(size=(30, k)) * (rng.random((30, k)) < density) for k in (4, 5))
    want = np.array([np.kron(a, b) for a, b in zip(A, B, strict=True)])
    assert_equal(get_sparse(backend, tensor_basis(put_sparse(backend, A), scipy.sparse.coo_array(B))).toarray(), want)
    assert_equal(get_sparse(backend, tensor_basis(A, backend.put(B))).toarray(), want)


def test_as_many_quantiles_as_points(backend):
    x = np.random.default_rng(0).permutation(200_001) ** 2.0
    knots = backend.get(BSplineBasis.create_knots(backend.put(x), 100_003))
    assert_close(knots[3:-3], np.sort(x)[::2], 1e-12)


def test_tensor_penalty(backend):
    S1, S2 = (D.T @ D for D in (differences(4), differences(6, 1)))
    got = get_sparse(backend, tensor_penalty(backend.put(S1), put_sparse(backend, S2)))
    assert_equal(got.toarray(), np.kron(S1, np.eye(6)) + np.kron(np.eye(4), S2))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: BSplineBasis([0, 1, 2]), "at least 8"),
        (lambda: BSplineBasis([0, 2, 1, 3], 1), "rising"),
        (lambda: BSplineBasis([0, 1, 2, np.inf], 1), "finite"),
        (lambda: BSplineBasis([0, 0, 1, 1, 1], 1), "at most 2 times"),
        (lambda: BSplineBasis.create_knots([1, 1]), "two distinct"),
        (lambda: BSplineBasis.create_knots([]), "two distinct"),
        (lambda: BSplineBasis.create_knots([0, 1], 3), "at least 4"),
        (lambda: BSplineBasis.create_knots([0, 1], method="random"), "'quantile', 'uniform'"),
        (lambda: BSplineBasis(np.arange(8)).basis_matrix(np.ones((3, 1))), r"x\.ravel"),
        (lambda: BSplineBasis(np.arange(8)).penalty_matrix(4), "more than 4"),
        (lambda: BSplineBasis(np.arange(10**5)).penalty_matrix(), "sparse=True"),
        (lambda: BSplineBasis(np.arange(10**5)).basis_matrix(np.ones(10**5)), "sparse=True"),
        (lambda: BSplineBasis.create_knots([0, 1], 10**12), "n_basis must be at most 10,000,000"),
        (lambda: BSplineBasis.create_knots([0, 1], 10**6, 10**5), "degree must be at most 25"),
        (lambda: BSplineBasis(np.arange(10**5), 10**4), "degree must be at most 25"),
        (lambda: BSplineBasis(np.arange(10**5)).penalty_matrix(10**4, sparse=True), "order must be at most 25"),
        (lambda: BSplineBasis(np.arange(8)).basis_matrix(np.broadcast_to(0.0, 10**10), sparse=True), "the limit is"),
        (lambda: tensor_basis(*[np.ones((1, 10**5))] * 2), "10,000,000,000 entries"),
        (lambda: tensor_penalty(*[scipy.sparse.eye_array(10**5)] * 2), "20,000,000,000 entries"),
        (lambda: tensor_basis(np.eye(3), np.eye(4)), r"\(3, 3\) and B2 has shape \(4, 4\)"),
        (lambda: tensor_penalty(np.eye(3), np.ones((2, 3))), "S2 must be square"),
    ],
)
def test_bad_arguments(call, message):
    with pytest.raises(ValueError, match=message):
        call()
