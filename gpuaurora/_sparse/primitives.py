"""The operations on sparse matrices that depend on where the arrays live: SciPy's on the host, kernels on a GPU."""

from collections.abc import Callable
from typing import Protocol

from gpuaurora._device.backend import Backend
from gpuaurora._sparse import twins
from gpuaurora._sparse.storage import Csr, Diagonals, Operator, Symmetric
from gpuaurora._types import Array


class Product(Protocol):
    """Products with one symmetric matrix A."""

    def __call__(self, x: Array) -> Array:
        """``A x``, for C-contiguous vectors ``(k,)`` or ``(m, k)``."""

    def polynomial(self, first_gain: float, steps: list[tuple[float, float]]) -> Operator:
        """The map from one vector r to x, which starts as ``first_gain r``, with 0 before it.

        Each step then makes it ``x + momentum (x - previous) + gain (r - A x)``. A may be rounded to float32.
        """


class SparsePrimitives(Protocol):
    POLYNOMIAL_DEGREE: int  # of the Chebyshev preconditioner
    WIDEST_BAND: int  # the most diagonals above the main one that `band_factor` takes

    def product_cost(self, entries: int) -> float:
        """The time of one product with the matrix in CG, in floating-point operations of LAPACK on the host."""

    def row_numbers(self, indptr: Array, entries: int) -> Array:
        """The row of each entry of a compressed matrix."""

    def extremes(self, *arrays: Array) -> Array:
        """On the host, the least and the greatest entries along the last axis: ``(2, len(arrays), ...)``.

        Here and in `norms` and `dots`, up to five float64 arrays share a shape whose last axis is not empty, and NaN
        spreads to the result.
        """

    def norms(self, *arrays: Array) -> Array:
        """On the host, the Euclidean norms along the last axis, with no overflow or underflow on the way."""

    def dots(self, *vectors: Array) -> Array:
        """On the host, the inner product of the first vector with each vector, itself included."""

    def distances(self, matrix: Csr) -> Array:
        """On the host, the sorted distinct values of ``|i - j|`` over the entries of a square matrix."""

    def triangles(self, matrix: Csr, offsets: Array) -> Array:
        """The data, as `Diagonals`, of the upper triangle and of the lower one. `offsets` includes all `distances`."""

    def stencil_gram(self, B: Csr, weights: Array, stencil: Array, slots: Array, diagonals: int) -> Array | None:
        """The data of ``B'WB`` as `Diagonals`, or None unless each row's columns are its first plus `stencil`.

        A row's entries a and b meet on diagonal ``slots[a, b]``. Both tables are on the host.
        """

    def moments(self, B: Csr, weights: Array, z: Array) -> Array:
        """``B'Wz`` as ``(m, k)``, for ``z (m, n)``."""

    def product(self, matrix: Symmetric) -> Product: ...

    def band_factor(self, matrix: Diagonals) -> Operator | None:
        """Cholesky factorisation of a band, as a solver for right-hand sides ``(m, k)``.

        If a pivot is not positive, it is None or a solver that gives NaN.
        """

    def krylov(
        self, method: str, A: Operator, b: Array, M: Operator, tol: float, limit: int, callback: Callable[[Array], None]
    ) -> Array:
        """The library's "cg" or "minres", from zero, for at most ``limit >= 1`` iterations. `b` is not zero."""


def sparse_primitives(backend: Backend) -> SparsePrimitives:
    if backend.on_host:
        return twins
    from gpuaurora._sparse import kernels  # on use, since it needs CuPy

    return kernels
