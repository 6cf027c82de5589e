"""QR factorisations, and sums of products."""

import math
from functools import partial

import numpy as np
import scipy.linalg

from bench.sweep.interfaces import as_library


def bind(function, library, *arrays):
    return partial(function, *(as_library(library, array) for array in arrays))


def geqrf(A):
    if isinstance(A, np.ndarray):
        reflectors, tau = np.linalg.qr(A, mode="raw")
        return reflectors.mT, tau
    return tuple(A.geqrf())


def geqp3(A):
    reflectors, pivot, tau, _, _ = zip(*map(scipy.linalg.lapack.dgeqp3, A), strict=True)
    return np.array(reflectors), np.array(tau), np.array(pivot) - 1


def plain_sum(x):
    return (x.sum(-1),)


def plain_residual(X, y, b):
    return (y - (X @ b[..., None])[..., 0],)


def plain_xtr(X, r):
    return ((r[..., None, :] @ X)[..., 0, :],)


def fsum(x):
    return (np.array([math.fsum(row) for row in x.tolist()]),)


def long_sum(x):
    return (x.sum(-1, dtype=np.longdouble).astype(float),)


def long_residual(X, y, b):
    return ((y - np.einsum("bnp,bp->bn", X, b, dtype=np.longdouble)).astype(float),)


def long_xtr(X, r):
    return (np.einsum("bnp,bn->bp", X, r, dtype=np.longdouble).astype(float),)
