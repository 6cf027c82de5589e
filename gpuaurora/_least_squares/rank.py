"""Rank decisions, by column pivoting or in the columns' given order."""

from dataclasses import replace

from gpuaurora._batch.rows import Rows
from gpuaurora._device.backend import Backend
from gpuaurora._least_squares.exact import solve_exactly
from gpuaurora._least_squares.records import Settings, schemas
from gpuaurora._least_squares.rescale import r_factors
from gpuaurora._linalg.householder import qr
from gpuaurora._linalg.stacks import diagonal, norm
from gpuaurora._types import Array

_SINGLE = {"e", "f"}  # float16 and float32


def default_tol(*columns: Array | None) -> float:
    """The rank tolerance: about the rounding of float32 if any array is that coarse, else about 1e4 unit roundoffs."""
    return 1e-7 if _SINGLE & {part.dtype.char for part in columns if part is not None} else 1e-12


def pivot_by_norm(backend: Backend, rows: Rows, tol: float) -> tuple[Array, Array]:
    """QR with column pivoting on unit-norm columns: the permutation, and flags for the columns beyond the rank."""
    xp, p = backend.xp, rows.p
    R = r_factors(backend, rows)[:, :p, :p]
    norms = norm(xp, R, axis=1)
    reflectors, _, pivot = qr(backend, R / xp.where(norms > 0, norms, 1.0)[:, None], by_norm=True)
    sizes = abs(diagonal(reflectors))
    rank = (sizes > tol * sizes[:, :1]).sum(axis=1, keepdims=True)
    return pivot, xp.argsort(pivot, axis=1) >= rank


def factor_columns(backend: Backend, A: Array, settings: Settings) -> Array:
    """The factor records (rank, ``R^-1`` and so on) of matrices ``(..., n, p)``, with the batch flattened."""
    xp = backend.xp
    rows = Rows(A, xp.broadcast_to(xp.zeros(1), A.shape[-2:-1]), None, A.shape[:-2])
    return solve_exactly(backend, rows, replace(settings, refine=False))[0].factor


def aliased_in_order(backend: Backend, A: Array, tol: float) -> Array:
    """Flags for the columns of ``(..., n, p)`` matrices that are linear combinations of earlier ones."""
    p = A.shape[-1]
    return (factor_columns(backend, A, Settings(tol))[:, schemas(p).factor.scale] == 0).reshape(*A.shape[:-2], p)
