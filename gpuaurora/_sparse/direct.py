"""Solves sparse normal equations by Cholesky factorisation, with iterative refinement if they are ill conditioned.

A band that the backend's `band_factor` takes is factored where it is. Any other matrix is copied to the host, for
LAPACK or SuperLU. The limits below are empirical.
"""

import math

import numpy as np
import scipy

from gpuaurora._sparse import twins
from gpuaurora._sparse.assembly import Responses
from gpuaurora._sparse.formats import entries_of, max_norms, to_scipy
from gpuaurora._sparse.primitives import sparse_primitives
from gpuaurora._sparse.storage import Diagonals, Operator
from gpuaurora._sparse.system import NOT_DEFINITE, SparseSolution, System, UnsolvableError, least_eigenvalue
from gpuaurora._types import Array

NARROW = 32  # up to this bandwidth (diagonals above the main one), factoring is taken to be faster than iterating
MOST_WORK = 2e12  # the floating-point operations above which a factorisation is refused
MOST_FILL = 16  # band storage may take this many times the matrix's entries; past that, sparse elimination is used
BACKWARD_ERROR = 1e-12  # the largest normwise backward error of a success, at a unit diagonal
ILL_CONDITIONED = 1e-5  # refine if the least eigenvalue at a unit diagonal is below this, which costs five digits
MOST_REFINEMENTS = 40
# Errors relative to the largest coefficient: below the first, refinement does not read the rows of B again; above the
# second, a solution is no success.
NEGLIGIBLE, MOST_ERROR = 1e-10, 1e-6
_SPARSE_SLOWNESS = 4  # the time of sparse elimination over that of a band with the same envelope


def bandwidth_of(system: System) -> int | None:
    """The number of diagonals above the main one, if the matrix is best factored as a band. Else None."""
    matrix = system.matrix
    if not isinstance(matrix, Diagonals):
        return None
    bandwidth = int(matrix.offsets[-1])
    return bandwidth if bandwidth <= NARROW or bandwidth * system.k <= MOST_FILL * entries_of(matrix) else None


def is_narrow(system: System) -> bool:
    bandwidth = bandwidth_of(system)
    return bandwidth is not None and bandwidth <= NARROW


def work(system: System, count: int) -> float:
    """An estimate of the floating-point operations of a factorisation and `count` solves."""
    bandwidth = bandwidth_of(system)
    if bandwidth is not None:
        return float(system.k) * bandwidth * (bandwidth + 4 * count)
    # Fill-in stays within the envelope, here that of the reverse Cuthill-McKee ordering.
    matrix = to_scipy(system.backend, system.matrix)
    place = np.argsort(scipy.sparse.csgraph.reverse_cuthill_mckee(matrix, symmetric_mode=True))
    heights = (place - np.minimum.reduceat(place[matrix.indices], matrix.indptr[:-1])).astype(float)
    return _SPARSE_SLOWNESS * float(heights @ (heights + 4 * count))


def _factor_on_host(system: System) -> Operator | None:
    backend, matrix = system.backend, system.matrix
    if isinstance(matrix, Diagonals) and bandwidth_of(system) is not None:
        return twins.band_factor(matrix._replace(data=backend.get(matrix.data)))
    try:
        # With diagonal pivots, LU of a symmetric matrix is LDL', and D > 0 shows that it is positive definite.
        factor = scipy.sparse.linalg.splu(
            to_scipy(backend, matrix), "MMD_AT_PLUS_A", diag_pivot_thresh=0, options={"SymmetricMode": True}
        )
    except RuntimeError:  # SuperLU's way to report a pivot of zero
        return None
    definite = np.array_equal(factor.perm_r, factor.perm_c) and (factor.U.diagonal() > 0).all()
    return (lambda b: factor.solve(b.T).T) if definite else None


def _factor(system: System) -> Operator | None:
    backend, bandwidth = system.backend, bandwidth_of(system)
    if (
        isinstance(system.matrix, Diagonals)
        and bandwidth is not None
        and bandwidth <= sparse_primitives(backend).WIDEST_BAND
    ):
        return sparse_primitives(backend).band_factor(system.matrix)
    solver = _factor_on_host(system)
    return None if solver is None else lambda b: backend.put(np.ascontiguousarray(solver(backend.get(b))))


def factor_and_solve(system: System, d: Array) -> tuple[Operator, Array, float]:
    """A solver, its solutions for right-hand sides ``(m, k)``, and an estimate of the least scaled eigenvalue.

    Raises `UnsolvableError` unless the matrix is positive definite.
    """
    solver, probe = _factor(system), system.probe()
    if solver is None:
        raise UnsolvableError(NOT_DEFINITE)
    solved = solver(system.backend.xp.concatenate([d, (probe / system.scale)[None]]))
    # Rounding can leave a singular matrix with positive pivots of any size. One step of inverse iteration shows it.
    least = least_eigenvalue(system.backend, probe, solved[-1] / system.scale)
    if not least > system.eigenvalue_floor:
        raise UnsolvableError(NOT_DEFINITE)
    return solver, solved[:-1], least


def _refined(system: System, solver: Operator, responses: Responses, beta: Array, least: float) -> tuple[Array, Array]:
    """Iterative refinement of `beta`, until each correction is negligible or stops shrinking.

    Also returns, on the host, an estimate of each solution's error relative to its largest entry.
    """
    backend, from_rows = system.backend, system.gram_rounding(least) > NEGLIGIBLE

    def relative(change: Array) -> Array:
        moved, size = max_norms(backend, change, beta)
        return moved / np.where(size > 0, size, 1.0)

    last, going = np.full(len(beta), math.inf), np.ones(len(beta), bool)
    error = np.zeros(len(beta))
    for _ in range(MOST_REFINEMENTS):
        residual, rounding = system.accurate_residual(responses, beta, from_rows)
        change = solver(residual)
        error = np.where(going, relative(change), error)
        going &= error < last
        beta = backend.xp.where(backend.put(going)[:, None], beta + change, beta)
        going, last = going & (error >= 1e-13), error
        if not going.any():
            break
    return beta, error + relative(solver(rounding * system.probe())) if from_rows else error


def refuse_if_large(system: System) -> None:
    if system.k**3 > MOST_WORK and not is_narrow(system) and (needed := work(system, 0)) > MOST_WORK:
        raise ValueError(
            f'method="direct" would take some {needed:.0e} operations on this matrix, and the limit is '
            f'{MOST_WORK:.0e}: pass method="cg" or "auto"'
        )


def solve_direct(system: System, responses: Responses) -> SparseSolution:
    """Solve by factorisation. Success needs a small backward error, and after refinement a small forward error.

    The relative residual is no test: at a large lambda it is large even for the correctly rounded solution.
    """
    scale, d = system.scale, responses.d
    (solver, beta, least), error = factor_and_solve(system, d), np.zeros(len(d))
    if least < ILL_CONDITIONED * system.imbalance and len(d):
        beta, error = _refined(system, solver, responses, beta, least)
    r = d - system.times(beta)
    norms = sparse_primitives(system.backend).norms(r, d, r * scale, d * scale, beta / scale)
    residual = norms[0] / np.where(norms[1] == 0, 1.0, norms[1])
    success = (norms[2] <= BACKWARD_ERROR * (norms[3] + norms[4])) & (norms[4] < math.inf)
    message = "" if success.all() else "the solution overflows, or the factorisation lost its accuracy"
    if success.all() and not (error <= MOST_ERROR).all():
        message = (
            f"beta may be off by {error.max():.1g} of its size, since the system is ill conditioned: a few weights "
            "dwarf the rest, or lambda_ does, or columns of B are nearly dependent"
        )
    success &= error <= MOST_ERROR
    return SparseSolution("direct", beta, success, np.zeros(len(d), int), residual, message)
