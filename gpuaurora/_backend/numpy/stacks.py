"""Linear algebra on stacks of small matrices, whose models lie along the first axis.

A call into BLAS for each model costs more than the arithmetic of a tiny matrix. So those stacks are stored with the
models adjacent, and each operation runs across them. Either way, a model's sums are taken in an order that does not
depend on the other models.
"""

import numpy as np

from gpuaurora._rules import EPS
from gpuaurora._types import Array, Shape

NARROW = 12  # columns; the widest matrices that are worked on across the models
# The models in a product that spans models. The last few are made up: given always one shape, which its register
# tiles divide evenly, BLAS treats every model alike.
BLOCK = 24


def lost_pivot(p: int) -> float:
    """The share of a diagonal entry that rounding may make up in a pivot."""
    return 16 * p * EPS


class Across:
    """For stacks in Fortran's order. They must have two models or more, or NumPy would sum along another axis."""

    @staticmethod
    def empty(shape: Shape) -> Array:
        return np.empty(shape, order="F")

    @staticmethod
    def arranged(stack: Array) -> Array:
        return np.asfortranarray(stack if len(stack) > 1 else stack.repeat(2, axis=0))

    @staticmethod
    def times(A: Array, B: Array, out: Array | None = None) -> Array:
        return np.einsum("...ij,...jk->...ik", A, B, out=out)

    @staticmethod
    def apply(A: Array, v: Array) -> Array:
        return np.einsum("...ij,...j->...i", A, v)

    @staticmethod
    def inner(a: Array, b: Array) -> Array:
        return np.einsum("...j,...j->...", a, b)

    @staticmethod
    def inverse_root(G: Array) -> Array:
        """The upper triangular W with ``W' G W = I``. A pivot that is lost in rounding is raised to that level."""
        count, p = G.shape[:2]
        rows = np.zeros((p, 2 * p, count))  # [G | I] becomes [R | W']
        rows[:, :p] = G.T
        rows.reshape(-1, count)[p :: 2 * p + 1] = 1
        floors = G.diagonal(0, 1, 2).T * lost_pivot(p)
        for k in range(p):
            row = rows[k, k : p + k + 1]
            if k:
                row -= np.einsum("im,ijm->jm", rows[:k, k], rows[:k, k : p + k + 1])
            row *= 1 / np.sqrt(np.maximum(row[0], floors[k]))
        return rows[:, p:].T


class OneMatrix(Across):
    """For a stack of vectors of any length that all meet the same matrix, which is a product of two matrices."""

    @staticmethod
    def apply(A: Array, v: Array) -> Array:
        count, p = v.shape
        both = np.zeros((2, p, -(-count // BLOCK) * BLOCK))
        both[0, :, :count] = v.T
        given, result = both.reshape(2, p, -1, BLOCK).swapaxes(1, 2)
        np.matmul(np.ascontiguousarray(A[0]), given, out=result)
        return both[1, :, :count].T


class Each:
    """For stacks in C's order."""

    arranged = staticmethod(np.ascontiguousarray)
    times = staticmethod(np.matmul)
    inner = staticmethod(np.vecdot)

    @staticmethod
    def empty(shape: Shape) -> Array:
        return np.empty(shape)

    @staticmethod
    def apply(A: Array, v: Array) -> Array:
        return (A @ v[..., None])[..., 0]

    @staticmethod
    def inverse_root(G: Array) -> Array:
        """As `Across` has it, but of a G whose whole diagonal is raised, since LAPACK stops at a lost pivot."""
        p = G.shape[-1]
        raised = G.copy()
        raised.reshape(len(G), -1)[:, :: p + 1] *= 1 + lost_pivot(p)
        return invert_triangles(cholesky_or_nan(raised).mT)


Stacks = type[Across] | type[Each]


def for_width(p: int) -> Stacks:
    return Across if p <= NARROW else Each


def cholesky_or_nan(G: Array) -> Array:
    """NaN for a matrix that has no factor. NumPy does not say which that is."""
    try:
        return np.linalg.cholesky(G)
    except np.linalg.LinAlgError:
        return G * np.nan if len(G) == 1 else np.concatenate([cholesky_or_nan(half) for half in np.array_split(G, 2)])


def invert_triangles(R: Array) -> Array:
    """The inverses of upper triangles. The two halves of each diagonal are inverted together, as a taller stack."""
    count, p = R.shape[:2]
    if p <= 5:
        columns, inverse = np.ascontiguousarray(R.transpose(1, 2, 0)), np.zeros((p, p, count))
        for i in reversed(range(p)):
            inverse[i, i] = 1
            inverse[i, i:] /= columns[i, i]
            inverse[:i, i:] -= columns[:i, i, None] * inverse[i, i:]
        return np.ascontiguousarray(inverse.transpose(2, 0, 1))
    half, rest = (p + 1) // 2, p // 2
    corners = np.zeros((2, count, half, half))
    corners[1, :, -1, -1] = 1
    corners[0], corners[1, :, :rest, :rest] = R[:, :half, :half], R[:, half:, half:]
    corners = invert_triangles(corners.reshape(-1, half, half))
    first, second = corners[:count], corners[count:, :rest, :rest]
    inverse = np.zeros((count, p, p))
    inverse[:, :half, :half], inverse[:, half:, half:] = first, second
    np.matmul(first, -(R[:, :half, half:] @ second), out=inverse[:, :half, half:])
    return inverse
