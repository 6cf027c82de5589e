"""Copies the vectors of some models out of the matrices that hold them: sparse ones, or those that pairs index."""

from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from gpuaurora._batch.arguments import as_array, is_sparse
from gpuaurora._batch.rows import Deferred, Rows
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import destination_of
from gpuaurora._device.host import to_host
from gpuaurora._types import Array


class Entries(NamedTuple):
    """Sparse vectors as compressed rows. The indices of each one rise."""

    values: Array
    indices: Array
    bounds: Array  # int64


def values_of(matrix: Any) -> Array:
    """The dense array that holds a matrix's entries."""
    return matrix.data if is_sparse(matrix) else matrix


def rows_of_matrix(backend: Backend, matrix: Any, index: Array | slice) -> Array:
    """``matrix[index]``, dense and on `backend`. A dense matrix there is not copied for a slice."""
    source = destination_of([values_of(matrix)])
    with source.activate():
        if not isinstance(index, slice):
            index = to_host(index)
            is_range = len(index) > 0 and (np.diff(index) == 1).all()
            index = slice(int(index[0]), int(index[-1]) + 1) if is_range else source.put(index)
        part = as_array(matrix[index].toarray(), "the matrix") if is_sparse(matrix) else matrix[index]
    return backend.put(part)


def own_matrix(rows: Rows) -> Any:
    """The deferred matrix of the scanned columns if there are any, or else of the responses."""
    deferred = cast(Deferred, rows.deferred)
    return deferred.y if rows.column is None else deferred.column


def stored_entries(backend: Backend, rows: Rows) -> Entries:
    """The selected models' rows of their sparse `own_matrix`, on `backend`."""
    matrix = own_matrix(rows)
    index = rows.per_model(backend.xp, rows.y_row if rows.column is None else rows.column_row)[:, 0]
    source = destination_of([matrix.data])
    with source.activate():
        part = matrix[source.put(index)]  # a copy, so the caller's matrix stays as it is
        part.sum_duplicates()
    return Entries(backend.put(part.data), backend.put(part.indices), backend.put(part.indptr).astype(np.int64))


def in_memory(backend: Backend, rows: Rows) -> Rows:
    """A batch chunk, with its deferred vectors as ordinary arrays."""
    if rows.deferred is None:
        return rows
    arrays = {}
    for name, matrix in rows.deferred._asdict().items():
        if matrix is not None:
            index = (rows.column_row if name == "column" else rows.y_row)[..., 0]
            arrays[name] = rows_of_matrix(backend, matrix, index.ravel()).reshape(*index.shape, rows.n)
    return replace(rows, deferred=None, y_row=None, column_row=None, **arrays)
