"""Sparse penalised systems by cupyx."""

from functools import partial

import cupy as cp
import cupyx.scipy.sparse
import cupyx.scipy.sparse.linalg

from bench.peers.splines_cpu import solve_banded

bind = partial


def normal_equations(B, z, weights, S, lam):
    """Every row of B has the same number of entries."""
    weighted = B.copy()
    weighted.data.reshape(len(z), -1)[...] *= weights[:, None]
    transposed = weighted.T.tocsr()
    return transposed @ B + lam * S, transposed @ z


def jacobi_cg(C, d):
    inverse = 1 / C.diagonal()
    M = cupyx.scipy.sparse.linalg.LinearOperator(C.shape, matvec=lambda r: inverse * r, dtype=float)
    return (cupyx.scipy.sparse.linalg.cg(C, d, rtol=1e-8, M=M)[0][None],)


def cg(*problem):
    return jacobi_cg(*normal_equations(*problem))


def banded_on_host(*problem):
    C, d = normal_equations(*problem)
    return (cp.asarray(solve_banded(C.get(), d.get()))[None],)
