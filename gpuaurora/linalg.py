"""Batched QR, and sums that are right to one ulp.

Leading axes are the batch. Results are float64, in the library and on the device of the inputs.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from gpuaurora._batch.arguments import as_array, as_matrix, as_vector, broadcast_batch, one_of
from gpuaurora._device.backend import Backend
from gpuaurora._device.choice import choose, destination_of
from gpuaurora._device.crossover import Workload
from gpuaurora._execution.gather import move
from gpuaurora._interop.boundary import Carrier, any_library, built_from_any_library
from gpuaurora._least_squares.rank import aliased_in_order, default_tol
from gpuaurora._linalg import householder
from gpuaurora._linalg.products import dot
from gpuaurora._linalg.stacks import kept_first, transposed
from gpuaurora._types import Array, ArrayLike

__all__ = ["QR", "exact_residual", "exact_xtr", "fsum", "qr"]


def _compute(work: Callable[..., tuple[Array, ...]], device: str | None, *arrays: Array, columns: int = 1) -> Any:
    """Run ``work(backend, *arrays)`` on the chosen device, and move its results to the device of the inputs."""
    destination = destination_of(arrays)
    backend = choose(device, destination, Workload(max(array.size for array in arrays), columns))
    with backend.activate():
        results = work(backend, *map(backend.put, arrays))
    return [move(result, backend, destination) for result in results]


@built_from_any_library
@dataclass(frozen=True)
class QR(Carrier):
    """What `qr` returns: ``A[..., pivot] = q @ r`` for each matrix, with ``k = min(n, p)``.

    Attributes
    ----------
    reflectors : (..., n, p) array
        As LAPACK's ``geqrf`` leaves it: R on and above the diagonal, and each reflector, less its leading 1, below.
    tau : (..., k) array
        The factor of each reflection ``I - tau v v'``.
    pivot : (..., p) array of int
        The order in which the columns were taken.
    """

    reflectors: Array
    tau: Array
    pivot: Array
    _shown = ("reflectors", "tau", "pivot")

    @cached_property
    @any_library
    def r(self) -> Array:
        """``(..., k, p)``: the upper triangular factor."""
        backend = destination_of([self.tau])
        with backend.activate():
            return backend.xp.triu(self.reflectors[..., : self.tau.shape[-1], :])

    @cached_property
    @any_library
    def q(self) -> Array:
        """``(..., n, k)``: the thin factor with orthonormal columns."""
        backend = destination_of([self.tau])
        with backend.activate():
            basis = backend.xp.eye(self.tau.shape[-1], self.reflectors.shape[-2])
            return transposed(
                householder.apply_q(backend, self.reflectors[..., None, :, :], self.tau[..., None, :], basis, False)
            )

    @any_library
    def apply_q(self, v: ArrayLike) -> Array:
        """The full ``n x n`` Q times vectors `v` of shape ``(..., n)``."""
        return self._apply(v, transpose=False)

    @any_library
    def apply_qt(self, v: ArrayLike) -> Array:
        """The full ``Q'`` times vectors `v` of shape ``(..., n)``. The entries after the first k are the residual's."""
        return self._apply(v, transpose=True)

    def _apply(self, v: ArrayLike, transpose: bool) -> Array:
        v = as_vector(v, "v", self.reflectors, matrix="A")
        broadcast_batch(A=(self.reflectors, 2), v=(v, 1))

        def multiply(backend: Backend, reflectors: Array, tau: Array, v: Array) -> tuple[Array]:
            return (householder.apply_q(backend, reflectors, tau, v, transpose),)

        return _compute(multiply, None, self.reflectors, self.tau, v)[0]


@any_library
def qr(A: ArrayLike, pivoting: str | None = "norm", *, device: str | None = None) -> QR:
    """Householder QR of a batch of matrices, with column pivoting by default.

    Parameters
    ----------
    A : (..., n, p) array
        The matrices.
    pivoting : {"norm", "order", None}
        ``"norm"`` takes the column of largest remaining norm, unscaled, with ties to the lower index. ``"order"``
        moves to the end the columns that `lstsq` would find aliased. None keeps the order.
    device : {"cpu", "cuda", "cuda:N", "numpy"}, optional
        As for `gpuaurora.lstsq`.

    Returns
    -------
    QR
        The factors, and the order of the columns.

    Examples
    --------
    >>> from gpuaurora import linalg
    >>> factors = linalg.qr([[1, 3], [0, 4]])
    >>> factors.pivot, abs(factors.r).round(12)
    (array([1, 0]), array([[5. , 0.6],
           [0. , 0.8]]))
    """
    one_of("pivoting", pivoting, ("norm", "order", None))
    A = as_matrix(A, "A")

    def factor(backend: Backend, A: Array) -> tuple[Array, ...]:
        order = None
        if pivoting == "order" and A.size:
            order = kept_first(backend.xp, aliased_in_order(backend, A, default_tol(A)))
        return householder.qr(backend, A, pivoting == "norm", order)

    return QR(*_compute(factor, device, A, columns=A.shape[-1] if pivoting == "order" else 1))


@any_library
def fsum(x: ArrayLike, axis: int | None = -1, *, device: str | None = None) -> Array:
    """The sum, within one ulp of the exact value while the terms cancel by less than a factor of 1e25.

    Parameters
    ----------
    x : array
        The terms.
    axis : int or None
        The axis to sum along, or None for all.
    device : {"cpu", "cuda", "cuda:N", "numpy"}, optional
        As for `gpuaurora.lstsq`.

    Examples
    --------
    >>> from gpuaurora import linalg
    >>> float(linalg.fsum([1e16, 1.0, -1e16]))
    1.0
    """
    x = as_array(x, "x")
    x, axis = (x.ravel(), 0) if axis is None else (x, normalize_axis_index(axis, x.ndim))
    return _compute(lambda backend, x: (dot(backend, x),), device, np.moveaxis(x, axis, -1))[0][()]


@any_library
def exact_residual(X: ArrayLike, y: ArrayLike, b: ArrayLike, *, device: str | None = None) -> Array:
    """``y - X @ b``, of shape ``(..., n)``, as accurate as `fsum`.

    Parameters
    ----------
    X, y, b : (..., n, p), (..., n) and (..., p) arrays
        Leading axes broadcast.
    device : {"cpu", "cuda", "cuda:N", "numpy"}, optional
        As for `gpuaurora.lstsq`.
    """
    X = as_matrix(X)
    y, b = as_vector(y, "y", X), as_vector(b, "b", X, axis=-1)
    broadcast_batch(X=(X, 2), y=(y, 1), b=(b, 1))
    return _compute(lambda backend, X, y, b: (dot(backend, X, b[..., None, :], minus_from=y),), device, X, y, b)[0]


@any_library
def exact_xtr(X: ArrayLike, r: ArrayLike, *, device: str | None = None) -> Array:
    """``X' @ r``, of shape ``(..., p)``, as accurate as `fsum`.

    Parameters
    ----------
    X, r : (..., n, p) and (..., n) arrays
        Leading axes broadcast.
    device : {"cpu", "cuda", "cuda:N", "numpy"}, optional
        As for `gpuaurora.lstsq`.
    """
    X = as_matrix(X)
    r = as_vector(r, "r", X)
    broadcast_batch(X=(X, 2), r=(r, 1))
    return _compute(lambda backend, X, r: (dot(backend, transposed(X), r[..., None, :]),), device, X, r)[0]
