"""Regressions with standard errors, written once for NumPy, CuPy, PyTorch and JAX."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from types import ModuleType

import numpy as np

from bench.sweep.interfaces import as_library

# The order in which the axes of ``(models, n, p)`` lie in memory. Each is its own inverse.
LAYOUTS = {"C": (0, 1, 2), "transposed": (0, 2, 1), "Fortran": (2, 1, 0)}


@dataclass(frozen=True)
class Task:
    layout: str = "C"
    omit: bool = False  # y has NaN
    cov_type: str = "nonrobust"
    pvalue: bool = False
    upload: bool = False  # the inputs are on the host, and the results must return there


@dataclass
class Library:
    xp: ModuleType
    invert_gram: Callable
    invert_triangle: Callable
    triangle: Callable
    pvalue: Callable | None = None  # of t and its degrees of freedom. PyTorch has no such function


def viewed(X, layout):
    """A stored array, as ``(models, n, p)``."""
    return X if layout == "C" else X.swapaxes(1, 2) if layout == "transposed" else X.swapaxes(0, 2)


def library_named(name):
    if name == "PyTorch":
        import torch

        def invert_triangle(R):
            identity = torch.eye(R.shape[-1], dtype=R.dtype, device=R.device)
            return torch.linalg.solve_triangular(R, identity, upper=True)

        return Library(
            torch, lambda G: torch.linalg.inv_ex(G).inverse, invert_triangle, lambda A: torch.linalg.qr(A, "r").R
        )
    if name == "JAX":
        from bench.peers.with_jax import jnp as xp
    elif name == "CuPy":
        import cupy as xp
    else:
        xp = np

    def pvalue(t, df):
        special = {"JAX": "jax.scipy.special", "CuPy": "cupyx.scipy.special"}.get(name, "scipy.special")
        return import_module(special).betainc(df / 2, 0.5, df / (df + t * t))

    return Library(xp, xp.linalg.inv, xp.linalg.inv, lambda A: xp.linalg.qr(A, mode="r"), pvalue)


def whole(method, library, task, X, y, weights):
    """Weigh the rows, and fit. `X` is ``(n, p)`` if it is shared."""
    xp = library.xp
    X, nobs = viewed(X, task.layout), y.shape[-1]
    root = None if weights is None else xp.sqrt(weights)
    if task.omit:
        root = ~xp.isnan(y)
        y, nobs = xp.where(root, y, 0), root.sum(-1)
    if root is not None:
        X, y = X * root[..., None], y * root
    coef, inverse, rss, rank = method(library, X, y)
    if y.shape[-1] == X.shape[-1]:
        return (coef,)
    if task.cov_type == "nonrobust":
        stderr = xp.sqrt(xp.einsum("...jj->...j", inverse) * (rss / (nobs - rank))[..., None])
        return (coef, stderr, library.pvalue(coef / stderr, nobs - rank)) if task.pvalue else (coef, stderr)
    influence, residual = X @ inverse, y - (X @ coef[..., None])[..., 0]
    if task.cov_type == "HC3":
        residual = residual / (1 - xp.einsum("...nj,...nj->...n", influence, X))
    return coef, xp.sqrt(((residual * residual)[..., None, :] @ (influence * influence))[..., 0, :])


def bind(method, name, task, *arrays):
    """`arrays` are X, y and the weights or None, as NumPy's or CuPy's."""
    fit = partial(whole, method, library_named("NumPy" if name == "Dask" else name), task)
    if name == "Dask":
        return by_blocks(fit, arrays)
    if task.upload:
        import torch

        return lambda: [a.cpu().numpy() for a in fit(*(a if a is None else torch.from_numpy(a).cuda() for a in arrays))]
    return compiled(name, fit, [as_library(name, array) for array in arrays])


def compiled(name, function, arrays):
    """The call of `function` on the arrays of this library, which only JAX can compile."""
    if name == "JAX":
        import jax

        jitted = jax.jit(function)
        return lambda: jax.block_until_ready(jitted(*arrays))
    return partial(function, *arrays)


def by_blocks(fit, arrays):
    import dask.array as da

    X, y = (as_library("Dask", array) for array in arrays[:2])

    def block(X, y):
        return np.stack(fit(X, y, None), axis=1)

    def call():
        both = da.blockwise(block, "bfp", X, "bnp", y, "bn", new_axes={"f": 2}, concatenate=True, meta=arrays[0][:0])
        return tuple(both.compute().swapaxes(0, 1))

    return call


def _from_inverse(library, inverse, moment, y, rank):
    """`rss` is a difference of squares, which saves a pass and fails on close fits."""
    coef = moment @ inverse if inverse.ndim == 2 else (inverse @ moment[..., None])[..., 0]
    dot = partial(library.xp.einsum, "...j,...j->...")
    return coef, inverse, dot(y, y) - dot(coef, moment), rank


def _products(X, y):
    return X.swapaxes(-1, -2) @ X, y @ X if X.ndim == 2 else (y[..., None, :] @ X)[..., 0, :]


def normal(library, X, y):
    gram, moment = _products(X, y)
    return _from_inverse(library, library.invert_gram(gram), moment, y, X.shape[-1])


def fused_normal(library, X, y):
    """For a few columns: products and sums, which XLA fuses, in place of a batch of tiny matrix products."""
    gram, moment = (X[..., :, None] * X[..., None, :]).sum(-3), (X * y[..., None]).sum(-2)
    return _from_inverse(library, library.invert_gram(gram), moment, y, X.shape[-1])


def eigen(library, X, y):
    """The normal equations of a design that lacks rank. Gives the solution of least norm."""
    xp = library.xp
    gram, moment = _products(X, y)
    values, vectors = xp.linalg.eigh(gram)
    kept = values > 1e-13 * values[..., -1:]
    inverse = (vectors * (kept / xp.where(kept, values, 1))[..., None, :]) @ vectors.swapaxes(-1, -2)
    return _from_inverse(library, inverse, moment, y, kept.sum(-1))


def qr(library, X, y):
    """The triangle of ``[X | y]`` holds everything, so Q is formed only for a shared design."""
    xp, p = library.xp, X.shape[-1]
    if X.ndim == 2:
        Q, R = xp.linalg.qr(X)
        root, effects = library.invert_triangle(R), y @ Q
        residual = y - effects @ Q.T
        return effects @ root.T, root @ root.T, xp.einsum("bn,bn->b", residual, residual), p
    R = library.triangle(xp.concatenate([X, y[..., None]], axis=-1))
    root = library.invert_triangle(R[..., :p, :p])
    return (root @ R[..., :p, p:])[..., 0], root @ root.swapaxes(-1, -2), R[..., -1, -1] ** 2, p


def svd(library, X, y):
    """For a design that lacks rank: the SVD of its triangle. Gives the solution of least norm."""
    xp, p = library.xp, X.shape[-1]
    R = library.triangle(xp.concatenate([X, y[..., None]], axis=-1))
    U, values, Vt = xp.linalg.svd(R[..., :p, :p])
    kept = values > 1e-12 * values[..., :1]
    root = Vt.swapaxes(-1, -2) * (kept / xp.where(kept, values, 1))[..., None, :]
    effects = U.swapaxes(-1, -2) @ R[..., :p, p:]
    rss = R[..., p, p] ** 2 + (effects[..., 0] ** 2 * ~kept).sum(-1)
    return (root @ effects)[..., 0], root @ root.swapaxes(-1, -2), rss, kept.sum(-1)
