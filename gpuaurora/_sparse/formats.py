"""Conversions between callers' matrices, the sparse arrays of SciPy and cupyx, and `Csr` and `Diagonals`."""

from typing import Any

import numpy as np
import scipy

from gpuaurora._batch.arguments import as_array, is_sparse
from gpuaurora._batch.dtypes import as_float64
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora._sparse.storage import Csr, Diagonals, Symmetric
from gpuaurora._types import Array, ArrayLike


def as_csr(value: ArrayLike, name: str) -> Csr:
    """Any sparse or dense matrix, on the device where it is. Float64 compressed rows are not copied."""
    matrix: Any = value if is_sparse(value) else as_array(value, name)
    if len(matrix.shape) != 2:
        raise ValueError(f"{name} must be a matrix, but has shape {matrix.shape}")
    if matrix.dtype.kind not in "fiub":
        raise TypeError(f"{name} must hold real numbers, but is {matrix.dtype}")
    backend = destination_of([getattr(matrix, "data", None) if is_sparse(matrix) else matrix])
    with backend.activate():
        if not is_sparse(matrix):
            matrix = backend.scipy("sparse").csr_array(as_float64(matrix))
        return from_library(backend, matrix)


def from_library(backend: Backend, matrix: Any) -> Csr:
    rows = matrix.tocsr()
    contiguous = backend.xp.ascontiguousarray
    return Csr(contiguous(as_float64(rows.data)), contiguous(rows.indices), contiguous(rows.indptr), rows.shape)


def to_library(backend: Backend, matrix: Csr, copy: bool = True) -> Any:
    return backend.scipy("sparse").csr_array(matrix[:3], shape=matrix.shape, copy=copy)


def entry_rows(backend: Backend, matrix: Csr) -> Array:
    """The row index of each stored entry."""
    return sparse_primitives(backend).row_numbers(matrix.indptr, len(matrix.data))


def size_of(matrix: Symmetric) -> int:
    return matrix.shape[0] if isinstance(matrix, Csr) else matrix.data.shape[1]


def entries_of(matrix: Symmetric) -> int:
    return len(matrix.data) if isinstance(matrix, Csr) else 2 * matrix.data.size


def by_diagonals(backend: Backend, matrix: Csr, also: Array, room: int) -> tuple[Diagonals, Array] | None:
    """A square matrix's upper triangle as `Diagonals`, and the data of its lower triangle at the same offsets.

    The offsets include those in `also`. Returns None if a triangle would take over `room` numbers.
    """
    offsets = np.union1d(sparse_primitives(backend).distances(matrix), also)
    if len(offsets) * matrix.shape[0] > room:
        return None
    halves = sparse_primitives(backend).triangles(matrix, offsets)
    return Diagonals(halves[0], offsets), halves[1]


def padded_rows(backend: Backend, matrix: Csr) -> list[tuple[Array, Array, Array]]:
    """The rows in groups of similar length, each as (row indices, columns, entries) in padded ELLPACK form.

    At most half of a group is padding.
    """
    xp, lengths, groups = backend.xp, backend.xp.diff(matrix.indptr), []
    width = int(lengths.max())
    while width:
        rows = xp.flatnonzero((lengths <= width) & (lengths > width // 2))
        if len(rows):
            real = xp.arange(width) < lengths[rows][:, None]
            places = xp.where(real, matrix.indptr[rows][:, None] + xp.arange(width), 0)
            groups.append((rows, matrix.indices[places], xp.where(real, matrix.data[places], 0.0)))
        width //= 2
    return groups


def max_norms(backend: Backend, *arrays: Array) -> Array:
    """On the host, the largest magnitude along the last axis of each array. They share a shape."""
    return abs(sparse_primitives(backend).extremes(*arrays)).max(axis=0)


def main_diagonal(backend: Backend, matrix: Symmetric) -> Array:
    if isinstance(matrix, Diagonals):
        return matrix.data[0]
    return to_library(backend, matrix, copy=False).diagonal()  # it is canonical, so nothing is sorted in place


def scaled(backend: Backend, matrix: Symmetric, scale: Array) -> Symmetric:
    """``diag(scale) A diag(scale)``."""
    if isinstance(matrix, Csr):
        return matrix._replace(data=matrix.data * scale[entry_rows(backend, matrix)] * scale[matrix.indices])
    columns = backend.xp.arange(len(scale)) + backend.put(matrix.offsets)[:, None]
    return matrix._replace(data=matrix.data * scale * scale[backend.xp.minimum(columns, len(scale) - 1)])


def to_scipy(backend: Backend, matrix: Symmetric) -> Any:
    """The whole symmetric matrix on the host, as SciPy's ``csc_array``."""
    if isinstance(matrix, Csr):
        return scipy.sparse.csc_array(matrix.apply(backend.get)[:3], matrix.shape)  # by symmetry, CSR is CSC
    lower = scipy.sparse.dia_array((backend.get(matrix.data), -matrix.offsets), (size_of(matrix),) * 2)
    return (lower + scipy.sparse.tril(lower, -1).T).tocsc()
