"""B-spline bases and sparse penalised systems, by SciPy or by cupyx as the inputs have it."""

from importlib import import_module

import numpy as np
import scipy.linalg
import scipy.sparse


def _scipy(array, name):
    return import_module(f"scipy.{name}" if isinstance(array, np.ndarray) else f"cupyx.scipy.{name}")


def on_host(value):
    return value.get() if hasattr(value, "get") else value


def design(x, knots, sparse=True):
    matrix = _scipy(x, "interpolate").BSpline.design_matrix(x, knots, 3)
    return matrix if sparse else matrix.toarray()


def tensor(A, B):
    """Every row of each has four entries."""
    data = A.data.reshape(-1, 4, 1) * B.data.reshape(-1, 1, 4)
    columns = A.indices.reshape(-1, 4, 1) * B.shape[1] + B.indices.reshape(-1, 1, 4)
    parts = data.ravel(), columns.ravel(), 4 * A.indptr
    return _scipy(data, "sparse").csr_matrix(parts, (A.shape[0], A.shape[1] * B.shape[1]))


def lower_band(C, height=None):
    entries = scipy.sparse.tril(C, format="coo")
    band = np.zeros((height or (entries.row - entries.col).max() + 1, C.shape[0]), order="F")
    band[entries.row - entries.col, entries.col] = entries.data
    return band


def normal_equations(B, z, weights, S, lam):
    """Every row of B has the same number of entries."""
    weighted = type(B)(((B.data.reshape(len(z), -1) * weights[:, None]).ravel(), B.indices, B.indptr), B.shape)
    transposed = weighted.T.tocsr()
    return transposed @ B + lam * S, transposed @ z


def banded(C, d):
    """On the host, wherever the system is."""
    return (scipy.linalg.solveh_banded(lower_band(on_host(C)), on_host(d), True, lower=True, check_finite=False)[None],)


def jacobi_cg(C, d, rtol=1e-8):
    linalg, inverse = _scipy(d, "sparse.linalg"), 1 / C.diagonal()
    M = linalg.LinearOperator(C.shape, matvec=lambda r: inverse * r, dtype=float)
    return (linalg.cg(C, d, rtol=rtol, M=M)[0][None],)


def assembled(solve, problem):
    return solve(*normal_equations(*problem))
