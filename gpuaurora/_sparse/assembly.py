"""Forms the normal equations ``(B'WB + lambda S) beta = B'Wz``, and checks the numbers that go into them."""

import math
from typing import NamedTuple

import numpy as np

from gpuaurora._device.backend import Backend
from gpuaurora._sparse.formats import by_diagonals, entry_rows, from_library, max_norms, to_library
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora._sparse.storage import Csr, Diagonals, Symmetric
from gpuaurora._types import Array

WIDEST_STENCIL = 64  # nonzeros in a row of B: 4^3, those of a cubic tensor-product spline in three variables
ASYMMETRY = 1e-12  # an empirical margin for rounding: the largest |S - S'| allowed, relative to the largest |S|
_PADDING = 4  # storage by diagonals may take this many times the numbers of the nonzeros


class SparseNormalEquations(NamedTuple):
    """``gram = B'WB`` and ``matrix = gram + lam penalty`` as rounded, with the inputs that they were formed from."""

    matrix: Symmetric
    gram: Symmetric
    lam: float
    penalty: Csr
    B: Csr
    weights: Array


class Responses(NamedTuple):
    """The m responses, and their right-hand sides."""

    z: Array  # (m, n)
    d: Array  # (m, k): B'Wz

    def only(self, which: int) -> "Responses":
        return Responses(self.z[which : which + 1], self.d[which : which + 1])


def drop_unweighted(backend: Backend, B: Csr, weights: Array, z: Array) -> tuple[Csr, Array]:
    """Validate the weights, and return B and z without any NaN or infinity in the rows of weight 0."""
    xp = backend.xp
    least, most = sparse_primitives(backend).extremes(weights)[:, 0] if len(weights) else (0, 0)
    if not (least >= 0 and most < math.inf):
        row = int((~((weights >= 0) & (weights < math.inf))).argmax())
        raise ValueError(f"weights must be finite and not negative, but weights[{row}] is {float(weights[row])}")
    if most == 0:
        raise ValueError("there are no data to fit: no row has a positive weight")
    if least > 0:
        return B, z
    if not xp.isfinite(B.data).all():
        B = B._replace(data=xp.where(weights[entry_rows(backend, B)] > 0, B.data, 0.0))
    return B, xp.where(weights > 0, z, 0.0)


def normal_matrix(backend: Backend, B: Csr, weights: Array, penalty: Csr, lam: float) -> SparseNormalEquations:
    """Form ``B'WB + lam S``. It is stored by diagonals if it has few, as for spline curves and surfaces."""
    return _from_stencil(backend, B, weights, penalty, lam) or _from_product(backend, B, weights, penalty, lam)


def _from_stencil(backend: Backend, B: Csr, weights: Array, penalty: Csr, lam: float) -> SparseNormalEquations | None:
    """Assemble in one pass without sorting, if every row of B is a shift of one pattern of columns. Else None."""
    (n, k), (width, ragged) = B.shape, divmod(len(B.data), B.shape[0])
    if ragged or not 0 < width <= WIDEST_STENCIL:
        return None
    stencil = backend.get(B.indices[:width]).astype(np.int64)
    stencil -= stencil[0]
    if (np.diff(stencil) <= 0).any():
        return None
    distances = abs(stencil - stencil[:, None])
    room = _PADDING * (min(n, k) * width**2 + len(penalty.data) + k)
    halves = by_diagonals(backend, penalty, distances.ravel(), room)
    if halves is None:
        return None
    (upper, offsets), lower = halves
    _check_penalty(*max_norms(backend, upper.ravel(), (upper - lower).ravel()).tolist())
    gram = sparse_primitives(backend).stencil_gram(
        B, weights, stencil, np.searchsorted(offsets, distances), len(offsets)
    )
    if gram is None:
        return None
    return SparseNormalEquations(
        Diagonals(gram + lam * upper, offsets), Diagonals(gram, offsets), lam, penalty, B, weights
    )


def _from_product(backend: Backend, B: Csr, weights: Array, penalty: Csr, lam: float) -> SparseNormalEquations:
    """Assemble any pattern, by the sparse library's product ``A'A`` with ``A = sqrt(W) B``."""
    S = to_library(backend, penalty)
    parts = penalty.data, (S - S.T.tocsr()).data
    _check_penalty(*(max_norms(backend, part).item() if len(part) else 0.0 for part in parts))
    rooted = B.apply(lambda array: array.copy())
    rooted.data[...] *= backend.xp.sqrt(weights)[entry_rows(backend, B)]
    A = to_library(backend, rooted, copy=False)
    gram = A.T.tocsr() @ A
    matrix = from_library(backend, gram + S * lam)
    halves = by_diagonals(backend, matrix, np.zeros(1, int), _PADDING * (len(matrix.data) // 2 + B.shape[1]))
    return SparseNormalEquations(
        matrix if halves is None else halves[0], from_library(backend, gram), lam, penalty, B, weights
    )


def _check_penalty(largest: float, asymmetry: float) -> None:
    """Raise unless S is finite and symmetric, given the largest magnitudes in S and in ``S - S'``."""
    if not math.isfinite(largest + asymmetry):
        raise ValueError("penalty contains NaN or infinity")
    if asymmetry > ASYMMETRY * largest:
        raise ValueError(
            f"penalty must be symmetric, but differs from its transpose by {asymmetry:.3g}; "
            "for a difference matrix D, pass D.T @ D"
        )
