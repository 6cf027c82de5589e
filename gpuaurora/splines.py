"""B-spline bases and difference penalties, for curves and surfaces.

Results are in the library and on the device of the inputs. Sparse ones are compressed rows: a ``csr_array`` of SciPy's
or CuPy's, a ``torch.sparse_csr`` tensor, or JAX's ``BCSR``.
"""

import math
from typing import Any

import numpy as np
import scipy

from gpuaurora._batch.arguments import as_array, one_of, whole_number
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._interop.boundary import Carrier, any_library, built_from_any_library, with_matrices
from gpuaurora._pspline.basis import basis_at, checked_knots
from gpuaurora._sparse.formats import as_csr, to_library
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora._sparse.storage import Csr
from gpuaurora._types import Array, ArrayLike

__all__ = ["BSplineBasis", "tensor_basis", "tensor_penalty"]

MOST_DENSE, MOST_SPARSE = 2**30, 2**32  # entries
MOST_BASIS_FUNCTIONS = 10**7
HIGHEST_BASIS_DEGREE = 25  # also the highest order: D'D has entries up to C(50, 25) < 2^53, so they are exact


@built_from_any_library
class BSplineBasis(Carrier):
    """The B-splines of one degree on given knots.

    Parameters
    ----------
    knots : (n_basis + degree + 1,) array
        In rising order. The basis spans the range from ``knots[degree]`` to ``knots[n_basis]``.
    degree : int
        0 for steps, 1 for broken lines, 3 for cubics; at most 25.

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
        self.degree = _at_most("degree", degree, 0, HIGHEST_BASIS_DEGREE)
        self._knots = checked_knots(knots, self.degree)
        self.n_basis = len(self._knots) - self.degree - 1
        backend = destination_of([knots])
        with backend.activate():
            self.knots = backend.put(self._knots)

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
            The number and the degree of the functions that the knots are for: at most 10 million, and 25.
        method : {"quantile", "uniform"}
            The inner knots are at quantiles of `x`, or equally spaced. Where ties would make quantiles coincide, they
            are those of the distinct values.
        """
        degree = _at_most("degree", degree, 0, HIGHEST_BASIS_DEGREE)
        n_basis = _at_most("n_basis", n_basis, degree + 1, MOST_BASIS_FUNCTIONS)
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
                breaks = _quantiles(backend, xp.sort(points), n_basis - degree + 1)
                if (np.diff(breaks) <= 0).any():
                    breaks = _quantiles(backend, xp.unique(points), n_basis - degree + 1)
            return backend.put(np.concatenate([[low] * (degree + 1), breaks[1:-1], [high] * (degree + 1)]))

    @any_library
    def basis_matrix(self, x: ArrayLike, sparse: bool = False) -> Any:
        """``(n, n_basis)``: each function at each of the points `x`. Rows sum to 1.

        Both ends belong to the range, and beyond them the functions go on as straight lines. A point that is not
        finite gives a row that is not. With `sparse`, a ``csr_array`` with ``degree + 1`` entries in every row.
        """
        backend, points = _points(x, self.knots)
        xp, n, width = backend.xp, len(points), self.degree + 1
        _refuse_large(n, self.n_basis, n * width if sparse else None)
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

        The order is at most 25. With `sparse`, it is a ``csr_array``.
        """
        order, k = _at_most("order", order, 0, HIGHEST_BASIS_DEGREE), self.n_basis
        if order >= k:
            raise ValueError(f"differences of order {order} need more than {k} functions")
        _refuse_large(k, k, k * (2 * order + 1) if sparse else None)
        D = scipy.sparse.eye_array(k, format="csr")
        for _ in range(order):
            D = D[1:] - D[:-1]
        S, backend = (D.T @ D).tocsr(), destination_of([self.knots])
        with backend.activate():
            return backend.scipy("sparse").csr_array(S) if sparse else backend.put(S.toarray())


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
    backend, A, B = _on_one_device(as_csr(B1, "B1"), as_csr(B2, "B2"))
    if A.shape[0] != B.shape[0]:
        raise ValueError(f"B1 has shape {A.shape} and B2 has shape {B.shape}, but each needs a row for every point")
    xp, n, k = backend.xp, A.shape[0], A.shape[1] * B.shape[1]
    with backend.activate():
        a_counts, b_counts = xp.diff(A.indptr), xp.diff(B.indptr)
        starts = xp.concatenate([xp.zeros(1, np.int64), xp.cumsum(a_counts.astype(np.int64) * b_counts)])
        entries = int(starts[-1])
        _refuse_large(n, k, entries)
        index = _index_type(max(entries, k))
        left, right = (A.data, A.indices.astype(index) * B.shape[1]), (B.data, B.indices.astype(index))
        if entries and (a_counts == a_counts[0]).all() and (b_counts == b_counts[0]).all():
            # NumPy repeats far faster than it broadcasts along so short an axis.
            data, columns = (part.repeat(int(b_counts[0])) for part in left)
            factors, offsets = (part.reshape(n, -1).repeat(int(a_counts[0]), axis=0).ravel() for part in right)
        else:
            rows = sparse_primitives(backend).row_numbers(starts, entries)
            place, across = xp.arange(entries) - starts[rows], b_counts[rows]
            a, b = A.indptr[rows] + place // across, B.indptr[rows] + place % across
            (data, columns), (factors, offsets) = (part[a] for part in left), (part[b] for part in right)
        data *= factors
        columns += offsets
        return to_library(backend, Csr(data, columns, starts.astype(index), (n, k)), False)


@with_matrices("S1", "S2")
def tensor_penalty(S1: ArrayLike, S2: ArrayLike) -> Any:
    """The penalty that goes with `tensor_basis`: ``kron(S1, I) + kron(I, S2)``, as a ``csr_array``.

    Parameters
    ----------
    S1, S2 : (k1, k1) and (k2, k2) matrices
        The penalties of the two coordinates, sparse or dense. Scale one to smooth its direction more than the other.
    """
    backend, A, B = _on_one_device(as_csr(S1, "S1"), as_csr(S2, "S2"))
    for name, (rows, columns) in ("S1", A.shape), ("S2", B.shape):
        if rows != columns:
            raise ValueError(f"{name} must be square, but has shape {(rows, columns)}")
    k1, k2, library = A.shape[0], B.shape[0], backend.scipy("sparse")
    _refuse_large(k1 * k2, k1 * k2, max(len(A.data) * k2 + len(B.data) * k1, k1 * k2))
    with backend.activate():
        return library.csr_array(library.kronsum(to_library(backend, B), to_library(backend, A), format="csr"))


def _points(x: ArrayLike, beside: Array | None = None) -> tuple[Backend, Array]:
    """The backend of `x` and the array `beside`, and `x` on it as a float64 vector."""
    points = as_array(x, "x")
    if points.ndim > 1:
        raise ValueError(f"x must be a vector, but has shape {points.shape}: pass x.ravel()")
    backend = destination_of([points, beside])
    with backend.activate():
        return backend, as_float64(backend.put(points)).reshape(points.size)


def _on_one_device(A: Csr, B: Csr) -> tuple[Backend, Csr, Csr]:
    backend = destination_of([A.data, B.data])
    with backend.activate():
        return backend, A.apply(backend.put), B.apply(backend.put)


def _index_type(largest: int) -> type:
    return np.int32 if largest < 2**31 else np.int64


def _quantiles(backend: Backend, rising: Array, count: int) -> Array:
    """`count` equally spaced quantiles of sorted values, on the host. NumPy's take quadratic time for many."""
    places = np.linspace(0, len(rising) - 1, count)
    below = places.astype(np.int64)
    low, high = backend.get(rising[backend.put(np.stack([below, np.minimum(below + 1, len(rising) - 1)]))])
    return low + (places - below) * (high - low)


def _at_most(name: str, value: int, least: int, most: int) -> int:
    if whole_number(name, value, least) > most:
        raise ValueError(f"{name} must be at most {most:,}, not {value:,}")
    return int(value)


def _refuse_large(rows: int, columns: int, entries: int | None) -> None:
    """Raise if a matrix would be too large. `entries` counts those of a sparse one, and is None for a dense one."""
    if entries is not None and entries > MOST_SPARSE:
        raise ValueError(
            f"a sparse {rows:,} × {columns:,} matrix with {entries:,} entries takes {entries / 2**26:,.0f} GiB, and "
            f"the limit is {MOST_SPARSE:,} entries: use fewer points or functions, and sparse inputs"
        )
    if entries is None and rows * columns > MOST_DENSE:
        raise ValueError(
            f"a dense {rows:,} × {columns:,} matrix takes {rows * columns / 2**27:,.0f} GiB: pass sparse=True"
        )
