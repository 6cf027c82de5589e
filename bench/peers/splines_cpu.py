"""Penalised splines by SciPy."""

from functools import partial

import numpy as np
import scipy.linalg
import scipy.sparse
import scipy.sparse.linalg

bind = partial


def lower_band(C):
    entries = scipy.sparse.tril(C, format="coo")
    band = np.zeros(((entries.row - entries.col).max() + 1, C.shape[0]), order="F")
    band[entries.row - entries.col, entries.col] = entries.data
    return band


def banded_loop(B, y, penalty):
    """One banded solve a series. The products of the shared basis are formed once, and applied as sparse matrices."""
    k, band = B.shape[1], np.pad(lower_band(penalty), ((0, 1), (0, 0)))
    products = scipy.sparse.csr_array(
        np.hstack([np.pad(B[:, d:] * B[:, : k - d], ((0, 0), (0, d))) for d in range(4)]).T
    )
    fitted = np.empty(y.shape)
    for i, values in enumerate(y):
        present = ~np.isnan(values)
        gram = (products @ present.astype(float)).reshape(4, k) + band
        moment = np.where(present, values, 0) @ B
        fitted[i] = B @ scipy.linalg.solveh_banded(gram, moment, True, True, lower=True, check_finite=False)
    return (fitted,)


def normal_equations(B, z, weights, S, lam):
    weighted = scipy.sparse.csr_array((B.data * np.repeat(weights, np.diff(B.indptr)), B.indices, B.indptr), B.shape)
    return B.T.tocsr() @ weighted + lam * S, z @ weighted


def solve_banded(C, d):
    return scipy.linalg.solveh_banded(lower_band(C), d, True, lower=True, check_finite=False)


def banded(*problem):
    return (solve_banded(*normal_equations(*problem))[None],)


def cg(*problem):
    C, d = normal_equations(*problem)
    return (scipy.sparse.linalg.cg(C, d, rtol=1e-8, M=scipy.sparse.diags_array(1 / C.diagonal()))[0][None],)
