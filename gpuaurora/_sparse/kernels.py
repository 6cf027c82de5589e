"""The `SparsePrimitives` for CuPy's arrays, by CUDA kernels and ``cupyx.scipy.sparse``.

cupyx is imported on use, since it loads cuBLAS, cuSPARSE and cuSOLVER, which dense fits do not need.
"""

from collections.abc import Callable
from functools import cache

import cupy
import numpy as np

from gpuaurora._device.cuda.launch import CudaKernel, address
from gpuaurora._device.kernel import Kernel, KernelSpec
from gpuaurora._device.source import c_type
from gpuaurora._device.structs import by_value, integers
from gpuaurora._sparse.storage import Csr, Diagonals, Operator, Symmetric
from gpuaurora._types import Array

# The launches and waits of one iteration of cupyx take about as long as 30 products with the matrix.
POLYNOMIAL_DEGREE = 24
WIDEST_BAND = 12  # a thread of `band_factor` holds a triangle of this size in registers
_ROWS_PER_THREAD = 32  # of `stencil_gram`
_SEGMENT, _MOST_ARRAYS = 1024, 5  # of `reductions`: entries to a warp, and arrays to a launch
_EXTREMES, _NORM, _DOT = range(3)
_STEP = "6q2d"  # the first argument of `sparse_product`


def product_cost(entries: int) -> float:
    return 3e5 + 0.05 * entries


@cache
def _compiled(device: int, name: str, team: int, **config: object) -> Kernel:
    return CudaKernel(KernelSpec(f"sparse/{name}", config, team, 128))


def _kernel(name: str, team: int, **config: object) -> Kernel:
    return _compiled(cupy.cuda.runtime.getDevice(), name, team, **config)


def _index_types(matrix: Csr) -> dict[str, str]:
    return {"ColumnIndex": c_type(matrix.indices.dtype), "Start": c_type(matrix.indptr.dtype)}


def _fields(matrix: Csr) -> tuple[int, ...]:
    return (*map(address, matrix[:3]), *matrix.shape)


def row_numbers(indptr: Array, entries: int) -> Array:
    return cupy.searchsorted(indptr[1:], cupy.arange(entries, dtype=indptr.dtype), side="right")


def _reduce(kind: int, arrays: tuple[Array, ...]) -> Array:
    """The reduction of each segment of the last axis, on the host. One launch replaces about a dozen of CuPy's."""
    held = [cupy.ascontiguousarray(array) for array in arrays]
    *batch, length = held[0].shape
    rows, segments = held[0].size // length, -(-length // _SEGMENT)
    jobs = len(held) * rows * segments
    out = cupy.empty((2 if kind == _EXTREMES else 1, len(held), *batch, segments))
    pointers = [*map(address, held), *[0] * (_MOST_ARRAYS - len(held))]
    kernel = _kernel("reductions", 32, KIND=kind, SEGMENT=_SEGMENT, MOST_ARRAYS=_MOST_ARRAYS)
    kernel(jobs, integers(jobs, rows, length, segments, *pointers), out)
    return out.get()


def extremes(*arrays: Array) -> Array:
    least, most = _reduce(_EXTREMES, arrays)
    return np.array([least.min(axis=-1), most.max(axis=-1)])


@np.errstate(all="ignore")
def norms(*arrays: Array) -> Array:
    parts = _reduce(_NORM, arrays)[0]
    return np.where(np.isnan(parts).any(axis=-1), np.nan, np.hypot.reduce(parts, axis=-1))  # hypot(inf, NaN) is inf


@np.errstate(all="ignore")
def dots(*vectors: Array) -> Array:
    return _reduce(_DOT, vectors)[0].sum(axis=-1)


def _diagonals_kernel(matrix: Csr, out: Array) -> Kernel:
    return _kernel("sparse_diagonals", 8, LANES=8, MARK=out.ndim == 1, Out=c_type(out.dtype), **_index_types(matrix))


def distances(matrix: Csr) -> Array:
    used = cupy.zeros(matrix.shape[0], bool)
    _diagonals_kernel(matrix, used)(len(used), integers(*_fields(matrix)), integers(0, 0), used)
    return np.flatnonzero(used.get())


def triangles(matrix: Csr, offsets: Array) -> Array:
    k, count = matrix.shape[0], len(offsets)
    halves = cupy.zeros((2, count, k))
    listed = cupy.asarray(offsets.astype(np.int64))
    _diagonals_kernel(matrix, halves)(k, integers(*_fields(matrix)), integers(address(listed), count), halves)
    return halves


def stencil_gram(B: Csr, weights: Array, stencil: Array, slots: Array, diagonals: int) -> Array | None:
    (n, k), (a, b) = B.shape, np.nonzero(stencil[:, None] <= stencil)
    pairs = cupy.asarray(np.column_stack([a, b, slots[a, b], stencil[a]]).astype(np.int64))
    sums = cupy.zeros(k * diagonals + 1)  # the last counts the rows that break the pattern
    kernel = _kernel("stencil_gram", 1, ROWS_PER_THREAD=_ROWS_PER_THREAD, **_index_types(B))
    sizes = integers(len(stencil), len(a), diagonals)
    kernel(-(-n // _ROWS_PER_THREAD) * len(a), integers(*_fields(B)), sizes, pairs, weights, sums)
    data = sums[:-1].reshape(k, diagonals).T.copy()  # queued before the wait for the count
    return None if sums[-1] else data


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
            self.k, self.lanes, self.types = matrix.data.shape[1], 1, {"ColumnIndex": "long long", "Start": "long long"}
            self.offsets = cupy.asarray(matrix.offsets.astype(np.int64))
        self.kernel, self.fields = self._bind(matrix.data, False)

    def _bind(self, data: Array, relax: bool) -> tuple[Kernel, tuple[int, ...]]:
        """The kernel for the matrix with these `data`, and the matrix's pointers and sizes. Keep `data` alive."""
        matrix = self.matrix._replace(data=data)
        compressed = isinstance(matrix, Csr)
        config = {"COMPRESSED": compressed, "RELAX": relax, "LANES": self.lanes, "Value": c_type(data.dtype)}
        if isinstance(matrix, Csr):
            fields = _fields(matrix)
        else:
            fields = address(data), address(self.offsets), len(matrix.offsets), self.k, self.k
        return _kernel("sparse_product", self.lanes, **config, **self.types), fields

    def __call__(self, x: Array) -> Array:
        out = cupy.empty(x.shape)
        self.kernel(x.size, by_value(_STEP, *self.fields, x.size, 0.0, 0.0), x, x, out)
        return out

    def polynomial(self, first_gain: float, steps: list[tuple[float, float]]) -> Operator:
        return _Polynomial(self, first_gain, steps)


class _Polynomial:
    """The polynomial preconditioner. Its steps are most of a solve's launches, so their arguments are packed once."""

    def __init__(self, product: _Product, first_gain: float, steps: list[tuple[float, float]]) -> None:
        self.product, self.first_gain = product, first_gain  # the steps point into the product's arrays
        # In float32, twice as much of the matrix fits in the L2 cache. A preconditioner need not be exact.
        self.rounded = product.matrix.data.astype(np.float32)
        self.kernel, fields = product._bind(self.rounded, True)
        self.steps = [by_value(_STEP, *fields, product.k, *step) for step in steps]

    def __call__(self, r: Array) -> Array:
        kernel, k = self.kernel, self.product.k
        previous, x = cupy.zeros(k), self.first_gain * r
        for step in self.steps:
            kernel(k, step, x, r, previous)
            previous, x = x, previous
        return x


product = _Product


def band_factor(matrix: Diagonals) -> Operator | None:
    k, bandwidth = matrix.data.shape[1], int(matrix.offsets[-1])
    band = matrix.data
    if len(band) <= bandwidth:
        band = cupy.zeros((bandwidth + 1, k))
        band[matrix.offsets] = matrix.data
    factor = cupy.empty((k, bandwidth + 1))
    _kernel("band_factor", 32, BANDWIDTH=bandwidth)(1, band, k, factor)

    def solve(b: Array) -> Array:
        x = b.T.copy()  # neighbouring threads take neighbouring right-hand sides
        _kernel("band_substitute", 32, BANDWIDTH=bandwidth)(-(-len(b) // 32), factor, k, len(b), x)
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
