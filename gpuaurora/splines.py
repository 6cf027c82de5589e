"""B-spline bases and difference penalties, for curves and surfaces.

Results are in the library and on the device of the inputs. Sparse ones are compressed rows: a ``csr_array`` of SciPy's
or CuPy's, a ``torch.sparse_csr`` tensor, or JAX's ``BCSR``.
"""

import math
from typing import Any

import numpy as np
import scipy

from gpuaurora._arrays import as_array, one_of, whole_number
from gpuaurora._backend.protocol import Backend
from gpuaurora._compressed import Csr
from gpuaurora._dispatch import home_of
from gpuaurora._interop.boundary import Carrier, any_library, built_from_any_library, with_matrices
from gpuaurora._sparse.formats import as_csr, to_library
from gpuaurora._spline.basis import basis_at, checked_knots
from gpuaurora._types import Array, ArrayLike

__all__ = ["BSplineBasis", "tensor_basis", "tensor_penalty"]

MOST_DENSE = 2**30  # entries


@built_from_any_library
class BSplineBasis(Carrier):
    """The B-splines of one degree on given knots.

    Parameters
    ----------
    knots : (n_basis + degree + 1,) array
        In rising order. The basis spans the range from ``knots[degree]`` to ``knots[n_basis]``.
    degree : int
        0 for steps, 1 for broken lines, 3 for cubics.

    Attributes
    ----------
    knots : array
        As given, in float64.
    degree : int
        As given.
    n_basis : int
        The number of functions.

    Examples
    --------
    >>> from gpuaurora.splines import BSplineBasis
    >>> basis = BSplineBasis(BSplineBasis.create_knots([0, 1, 2], n_basis=3, degree=1), degree=1)
    >>> basis.basis_matrix([0, 0.5, 2])
    array([[1. , 0. , 0. ],
           [0.5, 0.5, 0. ],
           [0. , 0. , 1. ]])
    """

    _shown = ("knots",)

    def __init__(self, knots: ArrayLike, degree: int = 3) -> None:
        self.degree = whole_number("degree", degree, 0)
        self._knots = checked_knots(knots, self.degree)
        self.n_basis = len(self._knots) - self.degree - 1
        home = home_of([knots])
        with home.activate():
            self.knots = home.put(self._knots)

    def __repr__(self) -> str:
        low, high = self._knots[[self.degree, self.n_basis]]
        return f"<BSplineBasis: {self.n_basis} functions of degree {self.degree} on [{low:g}, {high:g}]>"

    @staticmethod
    @any_library
    def create_knots(x: ArrayLike, n_basis: int = 10, degree: int = 3, method: str = "quantile") -> Array:
        """``n_basis + degree + 1`` knots over the range of `x`, with each end repeated ``degree + 1`` times.

        Parameters
        ----------
        x : (n,) array
            The points. NaN is ignored.
        n_basis, degree : int
            The number and the degree of the functions that the knots are for.
        method : {"quantile", "uniform"}
            The inner knots are at quantiles of `x`, or equally spaced. Where ties would make quantiles coincide, they
            are those of the distinct values.
        """
        degree = whole_number("degree", degree, 0)
        n_basis = whole_number("n_basis", n_basis, degree + 1)
        one_of("method", method, ("quantile", "uniform"))
        backend, points = _points(x)
        xp = backend.xp
        with backend.activate():
            points = points[~xp.isnan(points)]
            low, high = (float(points.min()), float(points.max())) if len(points) else (0, 0)
            if not 0 < high - low < math.inf:
                raise ValueError("knots need an x that is finite and has at least two distinct values")
            if method == "uniform":
                breaks = np.linspace(low, high, n_basis - degree + 1)
            else:
                shares = xp.linspace(0, 1, n_basis - degree + 1)
                breaks = backend.get(xp.quantile(points, shares))
                if (np.diff(breaks) <= 0).any():
                    breaks = backend.get(xp.quantile(xp.unique(points), shares))
            return backend.put(np.concatenate([[low] * (degree + 1), breaks[1:-1], [high] * (degree + 1)]))

    @any_library
    def basis_matrix(self, x: ArrayLike, sparse: bool = False) -> Any:
        """``(n, n_basis)``: each function at each of the points `x`. Rows sum to 1.

        Both ends belong to the range, and beyond them the functions go on as straight lines. A point that is not
        finite gives a row that is not. With `sparse`, a ``csr_array`` with ``degree + 1`` entries in every row.
        """
        backend, points = _points(x, self.knots)
        xp, n, width = backend.xp, len(points), self.degree + 1
        _refuse_dense(sparse, n, self.n_basis)
        with backend.activate():
            first, values = basis_at(backend, points[None], self._knots, self.degree)
            index = _index_type(n * width)
            columns = first.reshape(n, 1) + xp.arange(width, dtype=index)
            if not sparse:
                dense = xp.zeros((n, self.n_basis))
                dense[xp.arange(n)[:, None], columns] = values[:, 0].T
                return dense
            starts = xp.arange(n + 1, dtype=index) * width
            return to_library(backend, Csr(values[:, 0].T.ravel(), columns.ravel(), starts, (n, self.n_basis)), False)

    @any_library
    def penalty_matrix(self, order: int = 2, sparse: bool = False) -> Any:
        """``(n_basis, n_basis)``: ``D'D``, where D takes plain differences of the coefficients, `order` times.

        With `sparse`, it is a ``csr_array``.
        """
        order, k = whole_number("order", order, 0), self.n_basis
        if order >= k:
            raise ValueError(f"differences of order {order} need more than {k} functions")
        _refuse_dense(sparse, k, k)
        D = scipy.sparse.eye_array(k, format="csr")
        for _ in range(order):
            D = D[1:] - D[:-1]
        S, backend = (D.T @ D).tocsr(), home_of([self.knots])
        with backend.activate():
            return backend.sparse.library().csr_array(S) if sparse else backend.put(S.toarray())


@with_matrices("B1", "B2")
def tensor_basis(B1: ArrayLike, B2: ArrayLike) -> Any:
    """The basis of a surface: row i is ``kron(B1[i], B2[i])``.

    Parameters
    ----------
    B1, B2 : (n, k1) and (n, k2) matrices
        The bases of the two coordinates at the same n points, sparse or dense.

    Returns
    -------
    csr_array
        Of shape ``(n, k1 * k2)``. Coefficients that go with it reshape to ``(k1, k2)``.
    """
    backend, A, B = _together(as_csr(B1, "B1"), as_csr(B2, "B2"))
    if A.shape[0] != B.shape[0]:
        raise ValueError(f"B1 has shape {A.shape} and B2 has shape {B.shape}, but each needs a row for every point")
    xp, n, k = backend.xp, A.shape[0], A.shape[1] * B.shape[1]
    with backend.activate():
        a_counts, b_counts = xp.diff(A.indptr), xp.diff(B.indptr)
        starts = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(a_counts.astype(np.int64) * b_counts)])
        entries = int(starts[-1])
        if entries and (a_counts == a_counts[0]).all() and (b_counts == b_counts[0]).all():
            A, B = (
                M._replace(data=M.data.reshape(shape), indices=M.indices.reshape(shape))
                for M, shape in ((A, (n, -1, 1)), (B, (n, 1, -1)))
            )
            a = b = ...
        else:
            rows = backend.sparse.row_numbers(starts, entries)
            place, across = xp.arange(entries) - starts[rows], b_counts[rows]
            a, b = A.indptr[rows] + place // across, B.indptr[rows] + place % across
        index = _index_type(max(entries, k))
        columns = (A.indices[a].astype(index) * B.shape[1] + B.indices[b].astype(index)).ravel()
        return to_library(backend, Csr((A.data[a] * B.data[b]).ravel(), columns, starts.astype(index), (n, k)), False)


@with_matrices("S1", "S2")
def tensor_penalty(S1: ArrayLike, S2: ArrayLike) -> Any:
    """The penalty that goes with `tensor_basis`: ``kron(S1, I) + kron(I, S2)``, as a ``csr_array``.

    Parameters
    ----------
    S1, S2 : (k1, k1) and (k2, k2) matrices
        The penalties of the two coordinates, sparse or dense. Scale one to smooth its direction more than the other.
    """
    backend, A, B = _together(as_csr(S1, "S1"), as_csr(S2, "S2"))
    for name, (rows, columns) in ("S1", A.shape), ("S2", B.shape):
        if rows != columns:
            raise ValueError(f"{name} must be square, but has shape {(rows, columns)}")
    library = backend.sparse.library()
    with backend.activate():
        return library.csr_array(library.kronsum(to_library(backend, B), to_library(backend, A), format="csr"))


def _points(x: ArrayLike, beside: Array | None = None) -> tuple[Backend, Array]:
    points = as_array(x, "x")
    if points.ndim > 1:
        raise ValueError(f"x must be a vector, but has shape {points.shape}: pass x.ravel()")
    backend = home_of([points, beside])
    with backend.activate():
        return backend, backend.put(points).astype(float, copy=False).reshape(points.size)


def _together(A: Csr, B: Csr) -> tuple[Backend, Csr, Csr]:
    backend = home_of([A.data, B.data])
    with backend.activate():
        return backend, A.apply(backend.put), B.apply(backend.put)


def _index_type(largest: int) -> type:
    return np.int32 if largest < 2**31 else np.int64


def _refuse_dense(sparse: bool, rows: int, columns: int) -> None:
    if not sparse and rows * columns > MOST_DENSE:
        raise ValueError(
            f"a dense {rows:,} × {columns:,} matrix takes {rows * columns / 2**27:,.0f} GiB: pass sparse=True"
        )
