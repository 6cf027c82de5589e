"""Least squares on a stack of models.

A method takes a library, `X` and `y`, and returns the coefficients, the inverse of ``X'X`` and the rss; or else the
coefficients alone. `X` is ``(n, p)`` if it is shared. A design that is `aliased` gets the solution of least norm.
"""

import ctypes
from functools import cache

import numpy as np
import scipy.linalg

from bench.case import CLUSTER_ROWS, LAGS
from bench.peers.libraries import thread_pools

# The order in which the axes of ``(models, n, p)`` lie in memory. Each is its own inverse.
LAYOUTS = {"C": (0, 1, 2), "transposed": (0, 2, 1), "Fortran": (2, 1, 0)}


def viewed(X, layout):
    """A stored array, as ``(models, n, p)``."""
    return X if layout == "C" else X.swapaxes(1, 2) if layout == "transposed" else X.swapaxes(0, 2)


def fit(method, task, library, X, y, weights=None):
    """Weigh the rows, apply the method, and work out the standard errors."""
    xp = library.xp
    X, nobs = viewed(X, task.layout), y.shape[-1]
    root = None if weights is None else xp.sqrt(weights)
    if task.omit:
        root = ~xp.isnan(y)
        y, nobs = xp.where(root, y, 0), root.sum(-1)
    if root is not None:
        X, y = X * root[..., None], y * root
    coef, *more = method(library, X, y)
    if not more or y.shape[-1] == X.shape[-1]:
        return (coef,)
    inverse, rss = more
    if task.cov_type != "nonrobust":
        return coef, xp.sqrt(sandwich(xp, task, X, inverse, y - (X @ coef[..., None])[..., 0], nobs))
    df = nobs - X.shape[-1] + task.aliased
    stderr = xp.sqrt(xp.einsum("...jj->...j", inverse) * (rss / df)[..., None])
    if task.pvalue:
        return coef, stderr, library.special().betainc(df / 2, 0.5, df / (df + (coef / stderr) ** 2))
    return coef, stderr


def sandwich(xp, task, X, inverse, score, nobs, weights=1):
    """The variances of a robust covariance. Every cluster has a row."""
    if task.cov_type in ("cluster", "HAC"):
        meat, scale = (_clustered if task.cov_type == "cluster" else _newey_west)(X * score[..., None], nobs)
        return ((inverse @ meat) * inverse).sum(-1) * xp.asarray(scale / (nobs - X.shape[-1]))[..., None]
    influence = X @ inverse
    if task.cov_type == "HC3":
        score = score / (1 - weights * xp.einsum("...nj,...nj->...n", influence, X))
    return ((score * score)[..., None, :] @ (influence * influence))[..., 0, :]


def _clustered(scores, nobs):
    """There is a whole number of clusters."""
    totals = scores.reshape(len(scores), -1, CLUSTER_ROWS, scores.shape[-1]).sum(-2)
    return totals.swapaxes(-1, -2) @ totals, (nobs - 1) * totals.shape[1] / (totals.shape[1] - 1)


def _newey_west(scores, nobs):
    half = scores.swapaxes(-1, -2) @ scores / 2
    for k in range(1, LAGS + 1):
        half = half + (1 - k / (LAGS + 1)) * (scores[:, k:].swapaxes(-1, -2) @ scores[:, :-k])
    return half + half.swapaxes(-1, -2), nobs


def ar1(library, X, y):
    """REML without gaps. The whitened Gram matrix is a quadratic in rho, which a golden-section search chooses."""
    xp, (n, p), ratio = library.xp, X.shape[-2:], (5**0.5 - 1) / 2
    both = xp.concatenate([X, y[..., None]], axis=-1)
    gram, lagged = both.swapaxes(1, 2) @ both, both[:, 1:].swapaxes(1, 2) @ both[:, :-1]
    ends = both[:, :: n - 1]
    linear, square = lagged + lagged.swapaxes(1, 2), gram - ends.swapaxes(1, 2) @ ends

    def whitened(rho):
        return gram + rho[:, None, None] * (rho[:, None, None] * square - linear)

    def score(rho):
        logs = 2 * xp.log(xp.einsum("bjj->bj", xp.linalg.cholesky(whitened(rho))))
        return logs[:, :p].sum(-1) + (n - p) * logs[:, p] - xp.log(1 - rho * rho)

    near, far = 0 * y[:, 0] - 1, 0 * y[:, 0] + 1
    least = score(best := far - ratio * (far - near))
    for _ in range(20):
        better = (value := score(trial := far - ratio * (far - best))) < least
        near, far = xp.where(better, best, trial), xp.where(better, far, near)
        best, least = xp.where(better, trial, best), xp.where(better, value, least)
    gram = whitened(best)
    coef = ((inverse := library.invert(gram[:, :p, :p])) @ gram[:, :p, p:])[..., 0]
    return coef, inverse, gram[:, p, p] - (coef * gram[:, :p, p]).sum(-1)


def pseudo_inverse(xp, gram, cutoff):
    values, vectors = xp.linalg.eigh(gram)
    kept = values > cutoff * values[..., -1:]
    return (vectors * (kept / xp.where(kept, values, 1))[..., None, :]) @ vectors.swapaxes(-1, -2)


def normal(library, X, y, aliased=False, fused=False, bare=False):
    """`rss` is a difference of squares, which saves a pass and fails on close fits."""
    if fused:  # for a few columns: products and sums, which XLA fuses, in place of a batch of tiny matrix products
        gram, moment = (X[..., :, None] * X[..., None, :]).sum(-3), (X * y[..., None]).sum(-2)
    else:
        gram, moment = X.swapaxes(-1, -2) @ X, y @ X if X.ndim == 2 else (y[..., None, :] @ X)[..., 0, :]
    if bare:
        return (library.solve(gram, moment),)
    inverse = pseudo_inverse(library.xp, gram, 1e-13) if aliased else library.invert(gram)
    coef = moment @ inverse if X.ndim == 2 else (inverse @ moment[..., None])[..., 0]
    return coef, inverse, library.squares(y) - library.xp.einsum("...j,...j->...", coef, moment)


def masked_products(library, X, y):
    """For a shared design with gaps: every model's X'X comes from one large matrix product."""
    xp, (n, p), present = library.xp, X.shape, ~library.xp.isnan(y)
    y, pairs = xp.where(present, y, 0), (X[:, :, None] * X[:, None, :]).reshape(n, -1)
    inverse, moment = library.invert((xp.asarray(present, dtype=X.dtype) @ pairs).reshape(-1, p, p)), y @ X
    coef = (inverse @ moment[..., None])[..., 0]
    variance = (library.squares(y) - (coef * moment).sum(-1)) / (present.sum(-1) - p)
    return coef, xp.sqrt(xp.einsum("...jj->...j", inverse) * variance[..., None])


def qr(library, X, y, aliased=False):
    """The triangle of ``[X | y]`` holds everything, so Q and the residuals are formed only for a shared design."""
    xp, p = library.xp, X.shape[-1]
    if X.ndim == 2:
        Q, R = xp.linalg.qr(X)
        root, effects = library.invert_triangle(R), y @ Q
        return effects @ root.T, root @ root.T, library.squares(library.less_product(y, effects, Q.T))
    both = library.triangle(xp.concatenate([X, y[..., None]], axis=-1))
    R, effects, rss = both[..., :p, :p], both[..., :p, p:], both[..., -1, -1] ** 2
    root = xp.linalg.pinv(R, 1e-12) if aliased else library.invert_triangle(R)
    coef = root @ effects
    rss = rss + library.squares((effects - R @ coef)[..., 0]) if aliased else rss
    return coef[..., 0], root @ root.swapaxes(-1, -2), rss


def lapack_gels(library, X, y):
    """For one model. LAPACK leaves the triangle in its copy of X, and the residual's effects below `coef`."""
    (_, n, p), lapack = X.shape, scipy.linalg.lapack
    factors, effects, _ = lapack.dgels(X[0], y[0], lwork=int(lapack.dgels_lwork(n, p, 1)[0]))
    root = np.triu(lapack.dtrtri(factors[:p])[0])
    return effects[None, :p], (root @ root.T)[None], library.squares(effects[None, p:])


def torch_gels(library, X, y):
    return (library.xp.linalg.lstsq(X, y[..., None], driver="gels").solution[..., 0],)


@cache
def _cublas(cp):
    """The library and CuPy's handle to it. CuPy does not wrap gelsBatched."""
    handle = cp.cuda.device.get_cublas_handle()  # loads the library, so that its name finds the same copy
    return ctypes.CDLL(f"libcublas.so.{cp.cuda.runtime.runtimeGetVersion() // 1000}"), ctypes.c_void_p(handle)


def cublas_gels(library, X, y):
    """cuBLAS wants column-major matrices and overwrites its inputs, so the copies are part of the job."""
    cp, (models, n, p) = library.xp, X.shape
    cublas, handle = _cublas(cp)
    routine = cublas.cublasDgelsBatched if X.dtype == cp.float64 else cublas.cublasSgelsBatched
    designs, solutions = X.transpose(0, 2, 1).copy(), y.copy()
    steps = cp.arange(models, dtype=cp.uint64)
    pointers = [stack.data.ptr + steps * stack.strides[0] for stack in (designs, solutions)]
    A, C = (ctypes.c_void_p(array.data.ptr) for array in pointers)
    no_transpose, info = 0, ctypes.c_int(0)
    status = routine(handle, no_transpose, n, p, 1, A, n, C, n, ctypes.byref(info), None, models)
    if status or info.value:
        raise RuntimeError(f"gelsBatched returned status {status} and info {info.value}")
    return (solutions[:, :p],)


def regress_out(library, X, Y):
    Q = library.xp.linalg.qr(X)[0]
    return (library.less_product(Y, Y @ Q, Q.T),)


def dask_normal(library, X, y):
    """For one model, whose rows are in chunks."""
    with thread_pools().limit(limits=1):
        gram, moment, squares = library.finished(X.T @ X, y @ X, y @ y)
    inverse = np.linalg.inv(gram)
    return (inverse @ moment)[None], inverse, (squares - moment @ inverse @ moment)[None]


def dask_qr(library, X, y):
    """For one model, whose rows are in chunks."""
    with thread_pools().limit(limits=1):
        R = library.da.linalg.tsqr(np.concatenate([X, y[:, None]], axis=1).rechunk({1: -1}))[1].compute()
    root = np.linalg.inv(R[:-1, :-1])
    return (root @ R[:-1, -1])[None], root @ root.T, R[-1:, -1] ** 2
