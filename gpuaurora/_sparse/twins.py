"""The `SparsePrimitives` for arrays on the host, by NumPy and SciPy."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import numpy as np
import scipy

from gpuaurora._linalg.stacks import norm
from gpuaurora._sparse.storage import Csr, Diagonals, Operator, Symmetric
from gpuaurora._types import Array

# A polynomial saves iterations but not products, which are the whole cost on the host. Degree 1 is Jacobi's method.
POLYNOMIAL_DEGREE = 1
WIDEST_BAND = 2**31


def product_cost(entries: int) -> float:
    return 4e5 + 12 * entries


def row_numbers(indptr: Array, entries: int) -> Array:
    return np.repeat(np.arange(len(indptr) - 1, dtype=indptr.dtype), np.diff(indptr))


def extremes(*arrays: Array) -> Array:
    return np.array([[array.min(axis=-1) for array in arrays], [array.max(axis=-1) for array in arrays]])


def norms(*arrays: Array) -> Array:
    return norm(np, np.stack(arrays), -1)


def dots(*vectors: Array) -> Array:
    return np.array([vectors[0] @ vector for vector in vectors])


def distances(matrix: Csr) -> Array:
    used = np.zeros(matrix.shape[0], bool)
    used[abs(matrix.indices - row_numbers(matrix.indptr, len(matrix.data)))] = True
    return np.flatnonzero(used)


def triangles(matrix: Csr, offsets: Array) -> Array:
    k, count = matrix.shape[0], len(offsets)
    rows, columns = row_numbers(matrix.indptr, len(matrix.data)), matrix.indices
    slots = np.searchsorted(offsets, abs(columns - rows)) + count * (columns < rows)
    sums = np.bincount(slots * k + np.minimum(rows, columns), matrix.data, 2 * count * k)
    halves = sums.astype(float, copy=False).reshape(2, count, k)  # the sums of no entries are integers
    halves[1, 0] = halves[0, 0]
    return halves


def stencil_gram(B: Csr, weights: Array, stencil: Array, slots: Array, diagonals: int) -> Array | None:
    (n, k), width = B.shape, len(stencil)
    if not (np.diff(B.indptr) == width).all():
        return None
    values, columns = B.data.reshape(n, width), B.indices.reshape(n, width)
    # blocks[a][f, b] sums w B[i, f + stencil[a]] B[i, f + stencil[b]] over the rows i that start at column f.
    blocks = np.zeros((width, k, width))
    chunk_size = max(2**17 // width, 4 * k)
    for start in range(0, n, chunk_size):
        part, first = values[start : start + chunk_size], columns[start : start + chunk_size, 0].copy()
        if any((columns[start : start + chunk_size, a] - first != stencil[a]).any() for a in range(1, width)):
            return None
        starts = np.arange(len(part) + 1, dtype=first.dtype)
        for a in range(width):
            gather = scipy.sparse.csc_array(
                (part[:, a] * weights[start : start + chunk_size], first, starts), (k, len(part))
            )
            blocks[a] += gather @ part
    data = np.zeros((diagonals, k))
    for a in range(width):
        data[slots[a, a:], stencil[a] :] += blocks[a, : k - stencil[a], a:].T
    return data


def moments(B: Csr, weights: Array, z: Array) -> Array:
    transposed = scipy.sparse.csc_array(B[:3], B.shape[::-1])
    chunk_size = max(2**20 // B.shape[0], 1)
    sums = np.empty((len(z), B.shape[1]))
    for start in range(0, len(z), chunk_size):
        sums[start : start + chunk_size] = (transposed @ (z[start : start + chunk_size] * weights).T).T
    return sums


class _Product:
    def __init__(self, matrix: Symmetric) -> None:
        self.matrix = matrix

    @cached_property
    def A(self) -> Any:
        if isinstance(self.matrix, Csr):
            return scipy.sparse.csr_array(self.matrix[:3], self.matrix.shape)
        # SciPy indexes a diagonal by column, so by symmetry our upper diagonals are its lower ones, unshifted.
        lower, offsets = self.matrix
        upper = [np.roll(row, offset) for row, offset in zip(lower[1:], offsets[1:], strict=True)]
        return scipy.sparse.dia_array((np.vstack([lower, *upper]), [*-offsets, *offsets[1:]]), (lower.shape[1],) * 2)

    def __call__(self, x: Array) -> Array:
        return (self.A @ x.T).T

    def polynomial(self, first_gain: float, steps: list[tuple[float, float]]) -> Operator:
        def apply(r: Array) -> Array:
            previous, x = 0.0, first_gain * r
            for momentum, gain in steps:
                previous, x = x, x + momentum * (x - previous) + gain * (r - self.A @ x)
            return x

        return apply


product = _Product


def band_factor(matrix: Diagonals) -> Operator | None:
    band = np.zeros((matrix.offsets[-1] + 1, matrix.data.shape[1]), order="F")
    band[matrix.offsets] = matrix.data
    factor, failed_at = scipy.linalg.lapack.dpbtrf(band, lower=True, overwrite_ab=True)
    return None if failed_at else lambda b: scipy.linalg.lapack.dpbtrs(factor, b.T, lower=True)[0].T


def krylov(
    method: str, A: Operator, b: Array, M: Operator, tol: float, limit: int, callback: Callable[[Array], None]
) -> Array:
    linalg = scipy.sparse.linalg
    A, M = (linalg.LinearOperator((len(b), len(b)), matvec=operator, dtype=float) for operator in (A, M))
    return getattr(linalg, method)(A, b, rtol=tol, maxiter=limit, M=M, callback=callback)[0]
