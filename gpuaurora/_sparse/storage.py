"""Sparse and banded matrices as plain arrays, which either device can hold."""

from collections.abc import Callable
from typing import NamedTuple

from gpuaurora._types import Array


class Csr(NamedTuple):
    """A float64 matrix in compressed sparse rows. A row's entries may be in any order, and may repeat.

    The arrays may be the caller's. SciPy and cupyx sort and merge entries in place, so they must be given copies.
    """

    data: Array
    indices: Array
    indptr: Array
    shape: tuple[int, int]

    def apply(self, change: Callable[[Array], Array]) -> "Csr":
        return Csr(change(self.data), change(self.indices), change(self.indptr), self.shape)


class Diagonals(NamedTuple):
    """A symmetric matrix with few diagonals: ``data[d, i]`` is entry ``(i, i + offsets[d])``, or 0 past the edge."""

    data: Array
    offsets: Array  # on the host, rising from 0


Symmetric = Csr | Diagonals
Operator = Callable[[Array], Array]
