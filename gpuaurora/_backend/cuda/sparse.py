"""The primitives of sparse systems, by our kernels and ``cupyx.scipy.sparse``.

cupyx is imported on use, since it loads cuBLAS, cuSPARSE and cuSOLVER, which dense fits do without.
"""

from collections.abc import Callable
from functools import cache, cached_property
from typing import Any

import cupy
import numpy as np

from gpuaurora._backend.cuda.launch import Kernel, address, integers
from gpuaurora._backend.cuda.source import c_type
from gpuaurora._backend.sparse_protocol import Operator
from gpuaurora._matrices import Csr, Diagonals, Symmetric
from gpuaurora._types import Array

# The library's iteration costs as much in launches and waiting as some 30 products do.
POLYNOMIAL_DEGREE = 24
WIDEST_BAND = 12  # a thread holds this triangle in registers
_RUN = 32  # rows that a thread of `stencil_gram` sums before it must write


def library() -> Any:
    import cupyx.scipy.sparse

    return cupyx.scipy.sparse


def product_cost(entries: int) -> float:
    return 3e5 + 0.05 * entries


@cache
def _compiled(device: int, name: str, team: int, **config: object) -> Kernel:
    return Kernel(name, config, team, 128)


def _kernel(name: str, team: int, **config: object) -> Kernel:
    return _compiled(cupy.cuda.runtime.getDevice(), name, team, **config)


def _index_types(matrix: Csr) -> dict[str, str]:
    return {"Index": c_type(matrix.indices.dtype), "Start": c_type(matrix.indptr.dtype)}


def _fields(matrix: Csr) -> tuple[int, ...]:
    return (*map(address, matrix[:3]), *matrix.shape)


def row_numbers(indptr: Array, entries: int) -> Array:
    return cupy.searchsorted(indptr[1:], cupy.arange(entries, dtype=indptr.dtype), side="right")


def stencil_gram(B: Csr, weights: Array, stencil: Array, slots: Array, diagonals: int) -> Array | None:
    (n, k), (a, b) = B.shape, np.triu_indices(len(stencil))
    pairs = cupy.asarray(np.column_stack([a, b, slots[a, b], stencil[a]]).astype(np.int64))
    sums = cupy.zeros(k * diagonals + 1)  # the last counts the rows that break the pattern
    kernel = _kernel("stencil_gram", 1, RUN=_RUN, **_index_types(B))
    sizes = integers(len(stencil), len(a), diagonals)
    kernel(-(-n // _RUN) * len(a), integers(*_fields(B)), sizes, pairs, weights, sums)
    return None if sums[-1] else sums[:-1].reshape(k, diagonals).T.copy()


def moments(B: Csr, weights: Array, z: Array) -> Array:
    n, k = B.shape
    lanes = 4 if len(B.data) <= 8 * n else 16
    sums = cupy.zeros((len(z), k))
    kernel = _kernel("moments", lanes, LANES=lanes, **_index_types(B))
    kernel(z.size, integers(*_fields(B)), weights, z, len(z), sums)
    return sums


class _Product:
    def __init__(self, matrix: Symmetric) -> None:
        self.matrix = matrix
        if isinstance(matrix, Csr):
            self.k, self.lanes, self.types = matrix.shape[0], 8, _index_types(matrix)
        else:
            self.k, self.lanes, self.types = matrix.data.shape[1], 1, {"Index": "long long", "Start": "long long"}
            self.offsets = cupy.asarray(matrix.offsets.astype(np.int64))

    def _bind(self, data: Array, relax: bool) -> tuple[Kernel, Array, Array]:
        """The kernel, its matrix argument, and the array that must outlive that argument."""
        matrix = self.matrix._replace(data=data)
        compressed = isinstance(matrix, Csr)
        config = {"COMPRESSED": compressed, "RELAX": relax, "LANES": self.lanes, "Value": c_type(data.dtype)}
        if isinstance(matrix, Csr):
            fields = _fields(matrix)
        else:
            fields = address(data), address(self.offsets), len(matrix.offsets), self.k, self.k
        return _kernel("sparse_product", self.lanes, **config, **self.types), integers(*fields), data

    @cached_property
    def exact(self) -> tuple[Kernel, Array, Array]:
        return self._bind(self.matrix.data, False)

    @cached_property
    def rounded(self) -> tuple[Kernel, Array, Array]:
        # Half the bytes stay in the L2 cache, and a preconditioner need only be the same each time.
        return self._bind(self.matrix.data.astype(np.float32), True)

    def __call__(self, x: Array) -> Array:
        kernel, matrix, _ = self.exact
        out = cupy.empty(x.shape)
        kernel(x.size, matrix, x.size, x, x, x, 0.0, 0.0, out)
        return out

    def relax(self, x: Array, previous: Array, r: Array, momentum: float, gain: float) -> Array:
        kernel, matrix, _ = self.rounded
        out = cupy.empty(self.k)
        kernel(self.k, matrix, self.k, x, previous, r, momentum, gain, out)
        return out


product = _Product


def band_factor(matrix: Diagonals) -> Operator | None:
    k, reach = matrix.data.shape[1], int(matrix.offsets[-1])
    band = matrix.data
    if len(band) <= reach:
        band = cupy.zeros((reach + 1, k))
        band[matrix.offsets] = matrix.data
    factor = cupy.empty((k, reach + 1))
    _kernel("band_factor", 32, REACH=reach)(1, band, k, factor)

    def solve(b: Array) -> Array:
        x = b.T.copy()  # neighbouring threads take neighbouring right-hand sides
        _kernel("band_substitute", 32, REACH=reach)(-(-len(b) // 32), factor, k, len(b), x)
        return cupy.ascontiguousarray(x.T)

    return solve


def krylov(
    method: str, A: Operator, b: Array, M: Operator, tol: float, limit: int, callback: Callable[[Array], None]
) -> Array:
    from cupyx.scipy.sparse import linalg

    A, M = (linalg.LinearOperator((len(b), len(b)), matvec=operator, dtype=float) for operator in (A, M))
    if method == "cg":
        return linalg.cg(A, b, rtol=tol, maxiter=limit, M=M, callback=callback)[0]
    return linalg.minres(A, b, tol=tol, maxiter=limit, M=M, callback=callback)[0]
